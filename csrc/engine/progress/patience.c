#include "engine/progress/patience.h"

#include "engine/progress/waiting.h"

enum {
    // A longer call would seldom end within the time below.
    MOST_PATIENT_BYTES = 1024 * 1024,
    // Each call pays off this fraction of its time below, which bounds what patience can waste.
    PAYMENT_DIVISOR = 16,
    // Ranks that share a core wait in every other call, so waits further apart are not in a row.
    MOST_CALLS_BETWEEN_WAITS = 4,
};

// This leaves time for a peer to wake a thread, and then for the call itself.
#define PATIENCE_NS JACCL_MILLISECOND
// It takes many patient calls in a row for a peer's crowd to fall asleep.
#define MOST_DEBT_NS (100 * JACCL_MILLISECOND)
// A call that sleeps among a crowd takes about this long, and a nanosecond for each byte.
#define SLEEPING_CALL_NS (40 * JACCL_MICROSECOND)

static bool is_lowest_rank(const struct jaccl_call *call) {
    const struct jaccl_group *group = call->group;
    unsigned own = group->world->rank;
    if (jaccl_header_is_message(&call->header)) {
        return own < call->peer && call->peer != JACCL_ANY_PEER;
    }
    bool lowest = true;
    for (unsigned rank = 0; lowest && rank < group->layout.size; rank++) {
        lowest = own <= group->members[rank];
    }
    return lowest;
}

// A wait drives every call on the wire, and one turn at a long call would outlast its limit.
static bool has_only_short_calls(const struct jaccl_wire *wire) {
    const struct jaccl_part *part = wire->parts;
    while (part != NULL && part->call->array_bytes <= MOST_PATIENT_BYTES) {
        part = part->next;
    }
    return part == NULL;
}

bool jaccl_call_is_patient(const struct jaccl_call *call) {
    struct jaccl_world *world = call->group->world;
    // The caller of a send may be about to start the receive that its peer needs first.
    if (world->oversubscribed || call->pattern.operation == JACCL_SEND || !is_lowest_rank(call) ||
        call->array_bytes > MOST_PATIENT_BYTES || !has_only_short_calls(&world->wires[0])) {
        return false;
    }
    struct jaccl_patience *patience = &world->patience;
    uint64_t calls_ns = (call->serial - patience->serial) * SLEEPING_CALL_NS + call->array_bytes;
    int64_t debt_ns = patience->debt_ns + atomic_exchange(&patience->lost_ns, 0) -
                      (int64_t)(calls_ns / PAYMENT_DIVISOR);
    patience->debt_ns = debt_ns > 0 ? debt_ns : 0;
    if (call->serial - patience->serial > MOST_CALLS_BETWEEN_WAITS) {
        atomic_store(&patience->shared_waits, 0);
    }
    patience->serial = call->serial;
    patience->exhausted = debt_ns > (patience->exhausted ? 0 : (int64_t)MOST_DEBT_NS);
    return !patience->exhausted;
}

// Linux may wake a peer's thread on this very core, and leave it there for milliseconds although
// another is idle. Small calls then take tens of times as long. Moves become ever rarer while they
// do not help, since all the cores may be busy.
static void leave_shared_core(struct jaccl_patience *patience, bool shared) {
    if (!shared) {
        atomic_store(&patience->shared_waits, 0);
        return;
    }
    unsigned waits = atomic_fetch_add(&patience->shared_waits, 1) + 1;
    if (waits > 1 && (waits & (waits - 1)) == 0) {
        jaccl_thread_change_core();
    }
}

void jaccl_call_wait_patiently(struct jaccl_call *call) {
    struct jaccl_world *world = call->group->world;
    uint64_t limit_ns = world->spin_ns < PATIENCE_NS ? world->spin_ns : PATIENCE_NS;
    uint64_t start_ns = jaccl_clock_ns();
    // A small call waits only if something is amiss. Others always do, and would feel the counting.
    long preemptions = call->small ? jaccl_thread_preemptions() : 0;
    call->patient = true;
    bool done = jaccl_call_wait(call, limit_ns);
    call->patient = false;
    // Any time beyond the limit is time in which this thread did not run.
    uint64_t waited_ns = jaccl_clock_ns() - start_ns;
    waited_ns = waited_ns < limit_ns ? waited_ns : limit_ns;
    uint64_t saved_ns = done ? SLEEPING_CALL_NS + call->array_bytes : 0;
    atomic_fetch_add(&world->patience.lost_ns, (int64_t)waited_ns - (int64_t)saved_ns);
    if (call->small) {
        leave_shared_core(&world->patience, done && jaccl_thread_preemptions() != preemptions);
    }
}
