// Finds from an inquest's reports who is at fault, and words the error.
#include "engine/world.h"

// Who waits for whom, starting from the overdue call.
struct search {
    const struct jaccl_world *world;
    uint64_t reported;
    uint32_t reached[JACCL_MAX_RANKS];  // each rank's records, as a mask
    uint32_t followed[JACCL_MAX_RANKS]; // those whose waits have been looked at
    uint64_t silent;                    // have not reported
    uint64_t absent;                    // are in no call, and have not made the one waited for
    uint64_t elsewhere;                 // are in a call, but not in the one waited for
    uint64_t slow;                      // have made it, and wait for nobody
};

static_assert(JACCL_REPORT_RECORDS <= 32, "records are marked in 32-bit masks");

static bool find_mismatch(const struct jaccl_world *world, uint64_t reported,
                          struct jaccl_failure *verdict) {
    const struct jaccl_report *ours = &world->inquest.reports[world->rank];
    for (unsigned own = ours->count; own-- > 0;) {
        for (uint64_t ranks = reported & ~jaccl_rank_bit(world->rank); ranks != 0;) {
            const struct jaccl_report *theirs = &world->inquest.reports[jaccl_ranks_pop(&ranks)];
            for (unsigned other = 0; other < theirs->count; other++) {
                if (jaccl_records_disagree(ours->rank, &ours->records[own], theirs->rank,
                                           &theirs->records[other], verdict)) {
                    return true;
                }
            }
        }
    }
    return false;
}

// Finds what keeps `peer` from the call that `rank` waits in.
static void follow(struct search *search, unsigned rank, const struct jaccl_record *waiting,
                   unsigned peer) {
    uint64_t bit = jaccl_rank_bit(peer);
    if ((search->reported & bit) == 0) {
        search->silent |= bit;
        return;
    }
    const struct jaccl_report *report = &search->world->inquest.reports[peer];
    uint32_t blocked = 0;
    uint32_t blocked_in_stream = 0;
    bool made_call = false;
    for (unsigned index = 0; index < report->count; index++) {
        const struct jaccl_record *other = &report->records[index];
        uint32_t mark = other->running && other->waits_for != 0 ? 1U << index : 0;
        blocked |= mark;
        if (jaccl_records_share_stream(rank, waiting, peer, other)) {
            blocked_in_stream |= mark;
            made_call = made_call || other->number == waiting->number;
        }
    }
    if (blocked_in_stream != 0) {
        search->reached[peer] |= blocked_in_stream;
    } else if (made_call) {
        search->slow |= bit;
    } else if (blocked != 0) {
        search->reached[peer] |= blocked;
        search->elsewhere |= bit;
    } else {
        search->absent |= bit;
    }
}

// Follows one more record, and tells whether there was one.
static bool widen(struct search *search) {
    const struct jaccl_world *world = search->world;
    for (unsigned rank = 0; rank < world->size; rank++) {
        uint64_t fresh = search->reached[rank] & ~search->followed[rank];
        if (fresh != 0) {
            unsigned index = jaccl_ranks_pop(&fresh);
            const struct jaccl_record *record = &world->inquest.reports[rank].records[index];
            search->followed[rank] |= 1U << index;
            for (uint64_t peers = record->waits_for & jaccl_ranks_below(world->size); peers != 0;) {
                follow(search, rank, record, jaccl_ranks_pop(&peers));
            }
            return true;
        }
    }
    return false;
}

static void describe_rank(const struct search *search, unsigned rank, char *text) {
    const size_t capacity = JACCL_MESSAGE_BYTES;
    if ((search->reported & jaccl_rank_bit(rank)) == 0) {
        const struct jaccl_port *port = &search->world->wires[0].ports[rank];
        jaccl_text_append(text, capacity, "rank %u does not answer, so it is suspended or gone",
                          rank);
        if (port->has_latest_call) {
            jaccl_text_append(text, capacity, "; the last call heard of was %s",
                              jaccl_record_describe(&port->latest_call).text);
        }
        return;
    }
    const struct jaccl_report *report = &search->world->inquest.reports[rank];
    if (report->count == 0) {
        jaccl_text_append(text, capacity, "rank %u is late, and has made no call yet", rank);
        return;
    }
    jaccl_text_append(text, capacity, "rank %u is late, and %s %s", rank,
                      report->records[0].running ? "is in" : "is in no call; its last was",
                      jaccl_record_describe(&report->records[0]).text);
}

static void blame(const struct search *search, const struct jaccl_report *waiter, uint64_t ranks,
                  struct jaccl_failure *verdict) {
    jaccl_failure_set(verdict, JACCL_PEER_TIMEOUT, ranks,
                      "rank %u waited %.1f s in %s: ", waiter->rank,
                      (double)waiter->waited_ns / (double)JACCL_SECOND,
                      jaccl_record_describe(&waiter->records[0]).text);
    while (ranks != 0) {
        describe_rank(search, jaccl_ranks_pop(&ranks), verdict->message);
        jaccl_text_append(verdict->message, sizeof verdict->message, "%s", ranks ? "; " : ".");
    }
    if (search->silent == 0) {
        jaccl_text_append(verdict->message, sizeof verdict->message,
                          " If it is meant to take this long, raise the timeout.");
    }
}

// This rank's report if it has an overdue call, else the first other that has.
static const struct jaccl_report *find_waiter(const struct jaccl_world *world, uint64_t reported) {
    uint64_t ranks = world->inquest.overdue.overdue ? jaccl_rank_bit(world->rank) : reported;
    while (ranks != 0) {
        const struct jaccl_report *report = &world->inquest.reports[jaccl_ranks_pop(&ranks)];
        if (report->count > 0 && report->records[0].overdue) {
            return report;
        }
    }
    return NULL;
}

bool jaccl_verdict_reach(const struct jaccl_world *world, uint64_t reported, bool final,
                         struct jaccl_failure *verdict) {
    if (find_mismatch(world, reported, verdict)) {
        return true;
    }
    if (world->inquest.mismatch.status != JACCL_OK) {
        *verdict = world->inquest.mismatch;
        return final || reported == jaccl_ranks_below(world->size);
    }
    const struct jaccl_report *waiter = find_waiter(world, reported);
    if (waiter == NULL) {
        // Nothing is overdue, so the rank that opened the inquest saw a frame out of turn.
        jaccl_failure_set(verdict, JACCL_MISMATCH, 0, "ranks disagree on the order of their calls");
        return final;
    }
    struct search search = {.world = world, .reported = reported};
    search.reached[waiter->rank] = 1;
    while (widen(&search)) {
    }
    // Anything but plain absence may yet turn out to be a slow answer or a silent cable.
    if (!final && (search.silent != 0 || search.absent == 0)) {
        return false;
    }
    uint64_t ranks = search.silent | search.absent;
    ranks = ranks != 0 ? ranks : search.slow;
    // What is left is a deadlock, in which the waiter is as much elsewhere as the others.
    ranks = ranks != 0 ? ranks : search.elsewhere & ~jaccl_rank_bit(waiter->rank);
    ranks = ranks != 0 ? ranks : waiter->records[0].waits_for & jaccl_ranks_below(world->size);
    blame(&search, waiter, ranks, verdict);
    return true;
}
