#include "simulator/seeds/judge.h"

#include <math.h>

#include "base/platform.h"
#include "simulator/seeds/cluster.h"
#include "simulator/seeds/faults.h"

// Whatever needs no timeout is promised within a second, and the rest two seconds after it.
#define PROMPT_NS (1.0 * JACCL_SECOND)
#define DIAGNOSIS_NS (2.0 * JACCL_SECOND)
#define FAILED_LINGER_NS (0.5 * JACCL_SECOND)
// A cable that is silent one way is found within the first of these, and both ways the second.
#define MISSED_REPORTS_NS (0.2 * JACCL_SECOND)
#define MISSED_KEEP_ALIVES_NS (2.5 * JACCL_SECOND)
#define REBUILDINGS 6

// The watchdog finds whatever was overlooked within 50 ms, and so hides a lost wake-up. But without
// a fault, and with no relay to wake, nothing needs it, and the ranks never all stand still for
// long.
#define LONGEST_STILLNESS_NS (20.0 * JACCL_MILLISECOND)

struct verdict {
    enum jaccl_status status;
    uint64_t ranks;
};

static struct verdict first_errors[SIM_MAX_RANKS];
static enum jaccl_status first_status;
static uint64_t ranks_in_step[MAX_STEPS];
static uint64_t ranks_leaving;
static uint64_t ranks_closed_failed;
static double last_left_at;
static double last_closed_at;

const char *status_name(enum jaccl_status status) {
    static const char *const names[JACCL_STATUS_COUNT] = {
        [JACCL_OK] = "exact",
        [JACCL_PEER_TIMEOUT] = "PeerTimeoutError",
        [JACCL_PEER_LOST] = "PeerLostError",
        [JACCL_MISMATCH] = "MismatchError",
        [JACCL_LINK_FAILED] = "LinkError",
        [JACCL_ABORTED] = "AbortedError",
    };
    return names[status] != NULL ? names[status] : "another error";
}

// Which errors are right

static bool is_pair_with(uint64_t ranks, unsigned rank) {
    return __builtin_popcountll(ranks) == 2 && (ranks & jaccl_rank_bit(rank)) != 0;
}

// Tells whether a struck fault may have put this cable out of use for good. Most faults can be
// repaired, if the ends have a control connection on which to agree, and their drivers answer.
static bool may_be_out(unsigned rank, unsigned peer, int cable) {
    uint64_t ends = jaccl_rank_bit(rank) | jaccl_rank_bit(peer);
    for (const struct fault *fault = faults.list; fault < faults.list + faults.count; fault++) {
        bool is_on_it =
            fault_is_on_a_cable(fault)
                ? ends == (jaccl_rank_bit(fault->rank) | jaccl_rank_bit(fault->peer)) &&
                      (fault->cable == cable || fault->cable == JACCL_FABRIC_EVERY_CABLE)
                : fault->kind == FAULT_FAIL_COMPLETION && is_pair_with(ends, fault->rank);
        bool lasts = fault->kind == FAULT_UNPLUG || fault->kind == FAULT_REPLUG ||
                     fault->kind == FAULT_DEAD_DIRECTION || fault->passes_for_a_pull ||
                     !cluster.has_control_connections;
        if (is_on_it && fault_has_struck(fault) && lasts) {
            return true;
        }
    }
    return false;
}

// Tells whether there may be no way round between two ranks. One that may have gone is no way.
static bool may_be_cut(uint64_t ends) {
    uint64_t rest = ends;
    uint64_t reached = jaccl_rank_bit(jaccl_ranks_pop(&rest));
    unsigned size = program.cabling.size;
    for (unsigned step = 0; step < size * size * size; step++) {
        unsigned rank = step / size % size;
        unsigned peer = step % size;
        bool leads_on = cluster.has_network;
        for (int cable = 0; cable < program.cabling.cables[rank][peer]; cable++) {
            leads_on = leads_on || !may_be_out(rank, peer, cable);
        }
        bool is_there = (ranks_leaving & jaccl_rank_bit(peer)) == 0 && !sim_host_is_dead(peer);
        if (leads_on && (reached & jaccl_rank_bit(rank)) &&
            (is_there || (ends & jaccl_rank_bit(peer)))) {
            reached |= jaccl_rank_bit(peer);
        }
    }
    return (reached & ends) != ends;
}

static bool has_struck(enum fault_kind kind) {
    bool found = false;
    for (const struct fault *fault = faults.list; fault < faults.list + faults.count; fault++) {
        found = found || (fault->kind == kind && fault_has_struck(fault));
    }
    return found;
}

static bool silences(const struct fault *fault) {
    return fault->kind == FAULT_BREAK_DIRECTION || fault->kind == FAULT_DEAD_DIRECTION;
}

static bool is_silenced_both_ways(const struct fault *fault) {
    for (const struct fault *other = faults.list; silences(fault) && other < fault; other++) {
        if (silences(other) && other->rank == fault->peer && other->peer == fault->rank) {
            return true;
        }
    }
    return false;
}

// A direction that stays dead is found again after each rebuilding, until the ends give up.
static double delay_for(const struct fault *fault) {
    if (fault->kind == FAULT_DEAD_DIRECTION) {
        return REBUILDINGS *
               (is_silenced_both_ways(fault) ? MISSED_KEEP_ALIVES_NS : MISSED_REPORTS_NS);
    }
    if (is_silenced_both_ways(fault)) {
        return MISSED_KEEP_ALIVES_NS;
    }
    return fault->kind != FAULT_REPLUG ? fault->duration : 0;
}

static bool cable_excuses(const struct fault *fault, struct verdict error) {
    uint64_t ends = jaccl_rank_bit(fault->rank) | jaccl_rank_bit(fault->peer);
    if (error.status == JACCL_PEER_TIMEOUT && delay_for(fault) >= (double)faults.timeout_ns) {
        return true;
    }
    if (error.status == JACCL_PEER_TIMEOUT) {
        // An end that can be told nothing finds only silence, and a stuck driver holds up a repair.
        bool is_stuck = has_struck(FAULT_BLOCK_DRIVER);
        bool is_silent = !cluster.has_control_connections || is_stuck;
        for (unsigned peer = 0; is_silent && peer < program.cabling.size; peer++) {
            uint64_t pair = fault_is_on_a_cable(fault)
                                ? ends
                                : jaccl_rank_bit(fault->rank) | jaccl_rank_bit(peer);
            if (is_pair_with(pair, fault->rank) && (error.ranks & pair) != 0 &&
                (is_stuck || may_be_cut(pair))) {
                return true;
            }
        }
    }
    return error.status == JACCL_LINK_FAILED &&
           (fault->kind == FAULT_FAIL_COMPLETION ? is_pair_with(error.ranks, fault->rank)
                                                 : error.ranks == ends) &&
           may_be_cut(error.ranks);
}

// A timeout may name several ranks, if several are at fault.
static bool excuses(const struct fault *fault, struct verdict error) {
    bool names_it = (error.ranks & jaccl_rank_bit(fault->rank)) != 0;
    bool names_only_it = error.ranks == jaccl_rank_bit(fault->rank);
    bool timed_out =
        error.status == JACCL_PEER_TIMEOUT && (faults.count > 1 ? names_it : names_only_it);
    bool lost = error.status == JACCL_PEER_LOST && names_only_it;
    switch (fault->kind) {
    case FAULT_BLOCK_DRIVER:
        return false;
    case FAULT_STALL:
        // A rank that has failed waits only so long for its reason to leave a full socket.
        return error.status == JACCL_PEER_LOST && sim_host() == fault->rank &&
               fault->duration > FAILED_LINGER_NS && (error.ranks & ~ranks_closed_failed) == 0;
    case FAULT_KILL:
        return lost || (timed_out && !cluster.has_control_connections);
    case FAULT_SUSPEND:
        // A rank that wakes may find the others gone, and their last words lost with their sockets.
        return timed_out || (error.status == JACCL_PEER_LOST && sim_host() == fault->rank);
    case FAULT_POWER_LOSS:
    case FAULT_ABSENT:
        return timed_out;
    case FAULT_ABORT:
        return error.status == JACCL_ABORTED && names_only_it;
    case FAULT_LEAVE:
        // Nobody can know which rank a call from any rank was waiting for.
        return lost || (error.status == JACCL_PEER_TIMEOUT && fault->strands_a_call);
    case FAULT_SKIP:
        // If the ranks then wait for each other, any of them may seem to be the late one.
        return (error.status == JACCL_MISMATCH && names_it) || error.status == JACCL_PEER_TIMEOUT;
    case FAULT_MISMATCH:
        return error.status == JACCL_MISMATCH && is_pair_with(error.ranks, fault->rank);
    default:
        return cable_excuses(fault, error);
    }
}

static void require_excuse(const struct jaccl_error *error) {
    struct verdict verdict = {error->status, error->ranks};
    for (const struct fault *fault = faults.list; fault < faults.list + faults.count; fault++) {
        if (fault_has_struck(fault) && excuses(fault, verdict)) {
            return;
        }
    }
    sim_fail("rank %u got the wrong error, %s with ranks %#lx: %s", sim_host(),
             status_name(error->status), error->ranks, error->text);
}

// How long anything may take

static double longest_wait(void) {
    bool needs_timeout = faults.timeout_ns < 10 * JACCL_SECOND;
    double limit = needs_timeout ? (double)faults.timeout_ns + DIAGNOSIS_NS : PROMPT_NS;
    limit += faults.step_length * program.step_count;
    for (const struct fault *fault = faults.list; fault < faults.list + faults.count; fault++) {
        limit += fault_has_struck(fault) ? delay_for(fault) : 0;
    }
    return limit;
}

// The RDMA link lets the port of a pulled cable settle for 0.1 s, and links close one by one.
static double longest_closing(void) {
    double limit = longest_wait();
    for (const struct fault *fault = faults.list; fault < faults.list + faults.count; fault++) {
        if (fault->kind == FAULT_UNPLUG || fault->kind == FAULT_REPLUG) {
            limit += 0.1 * JACCL_SECOND * program.cabling.cables[fault->rank][fault->peer];
        }
    }
    return limit;
}

// Calls

void judge_start(struct call *call) {
    call->started_after_failure = first_errors[sim_host()].status != JACCL_OK;
    ranks_in_step[call->place] |= jaccl_rank_bit(sim_host());
}

void judge_wait(const struct call *call, double since) {
    if (sim_now() - since > longest_wait()) {
        sim_fail("rank %u has waited too long for step %u: %.3f s", sim_host(), call->place,
                 (sim_now() - since) / JACCL_SECOND);
    }
}

void judge_result(const struct call *call, bool is_right) {
    const char *name = jaccl_traits_of(call->operation)->name;
    if (!is_right) {
        sim_fail("rank %u got a wrong result from step %u, %s", sim_host(), call->place, name);
    }
    if (call->started_after_failure) {
        sim_fail("rank %u ran step %u, %s, after its world had failed", sim_host(), call->place,
                 name);
    }
    if (faults.count == 0 && !program.uses_routes && sim_longest_stillness > LONGEST_STILLNESS_NS) {
        sim_fail("all ranks stood still for %.0f ms before rank %u ended step %u, %s",
                 sim_longest_stillness / JACCL_MILLISECOND, sim_host(), call->place, name);
    }
    if (call->operation == JACCL_BARRIER &&
        (unsigned)__builtin_popcountll(ranks_in_step[call->place]) != call->step->team->size) {
        sim_fail("rank %u left the barrier of step %u too early", sim_host(), call->place);
    }
}

void judge_error(const struct call *call, const struct jaccl_error *error) {
    sim_event("fails step %ld with status %ld and ranks %ld", call->place, error->status,
              (long)error->ranks);
    struct verdict *first = &first_errors[sim_host()];
    if (first->status == JACCL_OK) {
        sim_remark("    %s", error->text);
        require_excuse(error);
        *first = (struct verdict){error->status, error->ranks};
        first_status = first_status != JACCL_OK ? first_status : error->status;
    } else if (first->status != error->status || first->ranks != error->ranks) {
        sim_fail("rank %u got a second cause, after %s: %s", sim_host(), status_name(first->status),
                 error->text);
    }
}

// Leaving

void judge_repairs(double since) {
    if (sim_now() - since > PROMPT_NS * faults.count) {
        sim_fail("rank %u has not taken its cables back", sim_host());
    }
}

void judge_leaving(void) {
    // A rank must stay as the way round a cable that was pulled before, even if nobody knew yet.
    bool must_stay = faults.count == 1 && (has_struck(FAULT_UNPLUG) || has_struck(FAULT_REPLUG));
    ranks_leaving |= must_stay ? 0 : jaccl_rank_bit(sim_host());
    last_left_at = sim_now();
}

void judge_closed(const struct jaccl_error *failure) {
    last_closed_at = sim_now();
    if (failure != NULL) {
        sim_remark("    %s", failure->text);
        require_excuse(failure);
        ranks_closed_failed |= jaccl_rank_bit(sim_host());
        first_status = first_status != JACCL_OK ? first_status : failure->status;
    }
}

static void require_nothing_held(unsigned rank) {
    if (sim_threads_alive(rank) > 0) {
        sim_fail("%u threads of rank %u never ended", sim_threads_alive(rank), rank);
    }
    if (sim_memory_held(rank) != 0 || sim_sockets_open(rank) != 0) {
        sim_fail("rank %u leaked %ld allocations and %u sockets", rank, sim_memory_held(rank),
                 sim_sockets_open(rank));
    }
    if (sim_fabric != NULL) {
        jaccl_fabric_end_host(sim_fabric, rank);
    }
}

enum jaccl_status judge_end(void) {
    for (unsigned rank = 0; rank < program.cabling.size; rank++) {
        if (!sim_host_is_dead(rank)) {
            require_nothing_held(rank);
        }
    }
    sim_memory_check();
    sim_fabric_check();
    if (last_closed_at - last_left_at > longest_closing()) {
        sim_fail("closing took too long: %.3f s", (last_closed_at - last_left_at) / JACCL_SECOND);
    }
    if (faults.count == 1 && faults.list[0].kind == FAULT_MISMATCH && first_status == JACCL_OK) {
        sim_fail("no rank noticed the mismatch");
    }
    return first_status;
}
