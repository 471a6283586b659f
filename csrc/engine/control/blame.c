#include "engine/control/blame.h"

// This traces who waits for whom. Its sets are masks of ranks, or of places in a rank's report.
struct search {
    const struct jaccl_world *world;
    uint64_t reported;
    uint64_t suspended;                 // These have reported, but only just woke.
    uint32_t reached[JACCL_MAX_RANKS];  // These calls keep the overdue one waiting.
    uint32_t followed[JACCL_MAX_RANKS]; // The search has looked at whom these wait for.
    uint64_t silent;                    // These have not reported.
    uint64_t absent;                    // These are in no call, and have not made the awaited one.
    uint64_t elsewhere;                 // These are in a call, but not in the awaited one.
    uint64_t slow;                      // These have made it, and wait for nobody.
    uint64_t cycle;                     // These wait for each other, and for nobody who is late.
    bool held_back;                     // One of the calls is a send that waits for its receive.
};

static_assert(JACCL_REPORT_CALLS <= 32, "calls are marked in 32-bit masks");

static bool find_mismatch(const struct jaccl_world *world, uint64_t reported,
                          struct jaccl_failure *failure) {
    const struct jaccl_report *ours = &world->diagnosis.reports[world->rank];
    for (unsigned own = ours->count; own-- > 0;) {
        for (uint64_t ranks = reported & ~jaccl_rank_bit(world->rank); ranks != 0;) {
            const struct jaccl_report *theirs = &world->diagnosis.reports[jaccl_ranks_pop(&ranks)];
            for (unsigned other = 0; other < theirs->count; other++) {
                struct jaccl_made_call here = {ours->rank, &ours->calls[own]};
                struct jaccl_made_call there = {theirs->rank, &theirs->calls[other]};
                if (jaccl_calls_correspond(here, there) &&
                    jaccl_calls_differ(here, there, failure)) {
                    return true;
                }
            }
        }
    }
    return false;
}

// Gives the first relay on the way between two ranks that has not reported, as a mask. Whatever
// lies behind it may be running well, and only cut off.
static uint64_t find_silent_relay(const struct search *search, unsigned from, unsigned to) {
    const struct jaccl_map *map = &search->world->map;
    for (unsigned hop = map->next[from][to]; hop != to && hop != JACCL_NO_HOP;
         hop = map->next[hop][to]) {
        if ((search->reported & jaccl_rank_bit(hop)) == 0) {
            return jaccl_rank_bit(hop);
        }
    }
    return 0;
}

// Finds what keeps `peer` from the call that `rank` waits in.
static void follow(struct search *search, unsigned rank, const struct jaccl_call_info *waiting,
                   unsigned peer) {
    uint64_t bit = jaccl_rank_bit(peer);
    // The way back may lead through other relays.
    uint64_t silent = find_silent_relay(search, rank, peer);
    silent = silent != 0 ? silent : find_silent_relay(search, peer, rank);
    if (silent == 0 && (search->reported & bit) == 0) {
        silent = find_silent_relay(search, search->world->rank, peer); // Its report may be stuck.
    }
    if (silent != 0) {
        search->silent |= silent;
        return;
    }
    if ((search->reported & bit) == 0) {
        // A rank that has left owes no report, and has sent all that it ever will.
        *(search->world->map.view.left & bit ? &search->slow : &search->silent) |= bit;
        return;
    }
    const struct jaccl_report *report = &search->world->diagnosis.reports[peer];
    uint32_t blocked = 0;
    uint32_t blocked_in_stream = 0;
    bool made_call = false;
    for (unsigned index = 0; index < report->count; index++) {
        const struct jaccl_call_info *other = &report->calls[index];
        uint32_t mark = other->state != JACCL_REMEMBERED && other->waits_for != 0 ? 1U << index : 0;
        blocked |= mark;
        struct jaccl_made_call here = {rank, waiting};
        struct jaccl_made_call there = {peer, other};
        if (jaccl_calls_share_stream(here, there)) {
            blocked_in_stream |= mark;
            made_call = made_call || jaccl_calls_correspond(here, there);
        }
    }
    // If the rank or a relay has just woken, the peer may have done its part long ago.
    const struct jaccl_map *map = &search->world->map;
    uint64_t way = jaccl_rank_bit(rank) | jaccl_map_relays(map, rank, peer, NULL) |
                   jaccl_map_relays(map, peer, rank, NULL);
    bool is_stale = (search->suspended & way) != 0 && !report->was_suspended;
    if (blocked_in_stream != 0) {
        search->reached[peer] |= blocked_in_stream;
    } else if (made_call || is_stale) {
        search->slow |= bit;
    } else if (blocked != 0) {
        search->reached[peer] |= blocked;
        search->elsewhere |= bit;
    } else {
        search->absent |= bit;
    }
}

// Follows one more call, and tells whether there was one.
static bool widen(struct search *search) {
    const struct jaccl_world *world = search->world;
    for (unsigned rank = 0; rank < world->size; rank++) {
        uint64_t fresh = search->reached[rank] & ~search->followed[rank];
        if (fresh != 0) {
            unsigned index = jaccl_ranks_pop(&fresh);
            const struct jaccl_call_info *call = &world->diagnosis.reports[rank].calls[index];
            search->followed[rank] |= 1U << index;
            search->held_back = search->held_back || call->state == JACCL_HELD_BACK;
            for (uint64_t peers = call->waits_for & jaccl_ranks_below(world->size); peers != 0;) {
                follow(search, rank, call, jaccl_ranks_pop(&peers));
            }
            return true;
        }
    }
    return false;
}

static void describe_rank(const struct search *search, unsigned rank, char *text) {
    const size_t capacity = JACCL_MESSAGE_BYTES;
    if ((search->reported & jaccl_rank_bit(rank)) == 0) {
        const struct jaccl_endpoint *endpoint = &search->world->wires[0].endpoints[rank];
        jaccl_text_append(text, capacity, "rank %u does not answer, so it is suspended or gone",
                          rank);
        if (endpoint->has_latest_call) {
            jaccl_text_append(text, capacity, "; the last call heard of was %s",
                              jaccl_call_describe(&endpoint->latest_call).text);
        }
        return;
    }
    const struct jaccl_report *report = &search->world->diagnosis.reports[rank];
    if (report->was_suspended) {
        jaccl_text_append(text, capacity, "rank %u was suspended until just now", rank);
        return;
    }
    if (report->count == 0) {
        jaccl_text_append(text, capacity, "rank %u is late, and has made no call yet", rank);
        return;
    }
    jaccl_text_append(text, capacity, "rank %u is late, and %s %s", rank,
                      report->calls[0].state != JACCL_REMEMBERED ? "is in"
                                                                 : "is in no call; its last was",
                      jaccl_call_describe(&report->calls[0]).text);
}

static void word_timeout(const struct search *search, const struct jaccl_report *waiter,
                         uint64_t ranks, struct jaccl_failure *failure) {
    jaccl_failure_set(failure, JACCL_PEER_TIMEOUT, ranks,
                      "rank %u waited %.1f s in %s: ", waiter->rank,
                      (double)waiter->waited_ns / (double)JACCL_SECOND,
                      jaccl_call_describe(&waiter->calls[0]).text);
    while (ranks != 0) {
        describe_rank(search, jaccl_ranks_pop(&ranks), failure->message);
        jaccl_text_append(failure->message, sizeof failure->message, "%s", ranks ? "; " : ".");
    }
    if (search->cycle != 0) {
        jaccl_text_append(failure->message, sizeof failure->message,
                          " There is a cycle of waits among %s.",
                          jaccl_ranks_describe(search->cycle).text);
    }
    if (search->silent == 0 && search->held_back) {
        jaccl_text_append(
            failure->message, sizeof failure->message,
            " A send waits for its receive, because messages may be only %zu MiB ahead of their "
            "receives. Start the receive sooner, or send with async_op=True.",
            search->world->tuning.budget_bytes >> 20);
    } else if (search->silent == 0) {
        // PyTorch's tests of a backend look for the word "timeout" between two spaces.
        jaccl_text_append(failure->message, sizeof failure->message,
                          " If it is meant to take this long, set a longer timeout for the call.");
    }
}

// Gives this rank's report if it has an overdue call, else the first other that has.
static const struct jaccl_report *find_waiter(const struct jaccl_world *world, uint64_t reported) {
    uint64_t ranks = world->diagnosis.overdue.overdue ? jaccl_rank_bit(world->rank) : reported;
    while (ranks != 0) {
        const struct jaccl_report *report = &world->diagnosis.reports[jaccl_ranks_pop(&ranks)];
        if (report->count > 0 && report->calls[0].overdue) {
            return report;
        }
    }
    return NULL;
}

bool jaccl_blame(const struct jaccl_world *world, uint64_t reported, uint64_t quiet, bool final,
                 struct jaccl_failure *failure) {
    JACCL_ASSERT(jaccl_world_is_locked(world) && jaccl_lock_is_held(&world->map_lock));
    if (find_mismatch(world, reported, failure)) {
        return true;
    }
    if (world->diagnosis.mismatch.status != JACCL_OK) {
        *failure = world->diagnosis.mismatch;
        return final || reported == jaccl_ranks_below(world->size);
    }
    const struct jaccl_report *waiter = find_waiter(world, reported);
    if (waiter == NULL) {
        // Nothing is overdue, so the rank that began the diagnosis saw a frame out of turn.
        jaccl_failure_set(failure, JACCL_MISMATCH, 0, "ranks disagree on the order of their calls");
        return final;
    }
    struct search search = {.world = world, .reported = reported & ~quiet};
    for (uint64_t ranks = reported; ranks != 0;) {
        unsigned rank = jaccl_ranks_pop(&ranks);
        search.suspended |= world->diagnosis.reports[rank].was_suspended ? jaccl_rank_bit(rank) : 0;
    }
    search.reached[waiter->rank] = 1;
    while (widen(&search)) {
    }
    // Anything but plain absence may yet turn out to be a slow answer or a silent cable.
    if (!final && (search.silent != 0 || search.absent == 0)) {
        return false;
    }
    uint64_t ranks = search.silent | search.absent;
    // A rank that woke too late seems to wait for others, whose frames have in fact come.
    ranks = ranks != 0 ? ranks : search.suspended;
    ranks = ranks != 0 ? ranks : search.slow;
    // What is left is a deadlock, in which the waiter is as much elsewhere as the others.
    for (unsigned rank = 0; ranks == 0 && rank < world->size; rank++) {
        search.cycle |= search.reached[rank] != 0 ? jaccl_rank_bit(rank) : 0;
    }
    ranks = ranks != 0 ? ranks : search.elsewhere & ~jaccl_rank_bit(waiter->rank);
    ranks = ranks != 0 ? ranks : waiter->calls[0].waits_for & jaccl_ranks_below(world->size);
    word_timeout(&search, waiter, ranks, failure);
    failure->silent = search.silent;
    return true;
}
