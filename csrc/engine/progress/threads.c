#include "engine/progress/threads.h"

#include "engine/progress/driver.h"
#include "engine/progress/receiving.h"
#include "engine/progress/waited.h"

enum {
    // After 250 ms, each sleep grows by this fraction of the further time waited, so that a long
    // wait costs almost nothing.
    SLEEP_DIVISOR = 16,
    MOST_PARTS_AT_A_START = 8,
};

#define SHORT_SLEEPS_FOR_NS (250 * JACCL_MILLISECOND)
#define SHORTEST_SLEEP_NS (20 * JACCL_MICROSECOND)
#define LONGEST_SLEEP_NS (5 * JACCL_MILLISECOND)
// A wire's thread shares the cores with the program's own computation.
#define LONGEST_THREAD_SPIN_NS (100 * JACCL_MICROSECOND)

// A wait this long sets aside even the frames that unblock_peers leaves. Only a peer with several
// calls under way can be stuck behind those.
#define DRAIN_AFTER_NS (2 * JACCL_MILLISECOND)

// Follows a pass in which nothing moved. A peer may be stuck behind frames that nobody here looks
// for, so this sets them aside. The running call's own frames usually get their turn sooner than
// they could be copied. They stay, unless the call is itself stuck on a full link.
static void unblock_peers(struct jaccl_wire *wire) {
    for (uint64_t peers = wire->working & ~wire->found_empty; peers != 0;) {
        struct jaccl_endpoint *endpoint = &wire->endpoints[jaccl_ranks_pop(&peers)];
        if (wire->parts != NULL && jaccl_endpoint_look(wire, endpoint) &&
            (wire->lacks_room || endpoint->header.stream != wire->parts->call->header.stream ||
             jaccl_header_is_message(&endpoint->header))) {
            (void)jaccl_endpoint_set_aside(wire, endpoint);
        }
    }
}

// Tells whether anything moved. A driver `spins` for many passes only if it polls no other wire.
static bool take_turn(struct jaccl_wire *wire, const struct jaccl_call *call, uint64_t idle_ns,
                      bool spins) {
    JACCL_CHECK(jaccl_wire_is_locked(wire));
    // No parked part looks at a link, so draining is how its frame is found.
    if (idle_ns >= DRAIN_AFTER_NS || (idle_ns > 0 && wire->parked != NULL)) {
        if (jaccl_wire_advance(wire)) {
            return true;
        }
        jaccl_wire_drain(wire);
    }
    bool moved = spins ? jaccl_wire_drive(wire, call, idle_ns == 0 ? jaccl_wire_spins(wire) : 0)
                       : jaccl_wire_advance(wire);
    if (!moved && (spins || idle_ns > 0)) {
        unblock_peers(wire);
    }
    return moved;
}

// Gives how long to sleep after this much idleness. Several sleepers poll for each other, so each
// of them can sleep for longer.
static uint64_t sleep_ns_after(uint64_t idle_ns, unsigned sleepers) {
    uint64_t sleep_ns =
        (SHORTEST_SLEEP_NS * sleepers) +
        (idle_ns > SHORT_SLEEPS_FOR_NS ? (idle_ns - SHORT_SLEEPS_FOR_NS) / SLEEP_DIVISOR : 0);
    return sleep_ns < LONGEST_SLEEP_NS ? sleep_ns : LONGEST_SLEEP_NS;
}

static void keep_core(const struct jaccl_world *world) {
    if (world->oversubscribed) {
        jaccl_yield();
    } else {
        jaccl_pause();
    }
}

// A caller that starts

// Leaves the wires that a caller was to poll to their threads, from `first` on.
static void leave_wires(const struct jaccl_call *call, unsigned first) {
    for (unsigned index = first; index < call->polled_wires; index++) {
        struct jaccl_wire *wire = &call->group->world->wires[index];
        if (jaccl_wire_try_lock(wire)) {
            jaccl_wire_hand_over(wire);
        } else if (!jaccl_wire_has_spinner(wire)) {
            jaccl_event_signal(&wire->event); // Waiting for the lock could take a long turn.
        }
    }
}

// Driving runs every call's steps, so a caller in a hurry may drive only a few short ones.
static bool is_quick_to_drive(const struct jaccl_wire *wire) {
    const struct jaccl_part *part = wire->parts;
    while (part != NULL && part->call->small && wire->part_count <= MOST_PARTS_AT_A_START) {
        part = part->next;
    }
    return part == NULL;
}

enum jaccl_status jaccl_call_start(struct jaccl_call *call) {
    struct jaccl_wire *wire = &call->group->world->wires[0];
    jaccl_wire_lock(wire);
    // A caller polls the wires of one call only, and may wait for this one before an earlier one.
    if (wire->part_count == 1) {
        leave_wires(wire->parts->call, 1);
    }
    enum jaccl_status status =
        jaccl_group_refuses_calls(call->group) ? JACCL_CLOSED : jaccl_call_queue(call);
    if (status == JACCL_OK && call->polled_wires == 1 && call->small && is_quick_to_drive(wire)) {
        call->starting = true;
        (void)jaccl_wire_drive(wire, call, call->background ? 0 : jaccl_wire_spins(wire));
        call->starting = false;
    }
    if (status == JACCL_OK && !call->background && !jaccl_call_done(call)) {
        jaccl_wire_unlock(wire); // The caller is about to drive the wire itself.
    } else {
        jaccl_wire_hand_over(wire);
    }
    return status;
}

// A caller that waits

// Gives each of the first `count` wires a turn, and tells whether anything moved.
static bool poll_wires(const struct jaccl_call *call, unsigned count, uint64_t now_ns,
                       uint64_t idle_ns) {
    bool moved = false;
    for (unsigned index = 0; index < count; index++) {
        struct jaccl_wire *wire = &call->group->world->wires[index];
        if (jaccl_wire_try_lock(wire)) {
            jaccl_wire_count_wait(wire, now_ns, idle_ns);
            moved = take_turn(wire, call, idle_ns, count == 1) || moved;
            jaccl_call_unlock_wire(call, wire);
        }
    }
    return moved;
}

// Each of these two is one round of a wait, and tells whether anything moved.
static bool spin_once(const struct jaccl_call *call, uint64_t now_ns, uint64_t idle_ns) {
    const struct jaccl_world *world = call->group->world;
    unsigned count = call->polled_wires;
    if (jaccl_world_is_alert(world) && (call->small || count > 1)) {
        // A short call's packets may come and go by any wire.
        count = world->wire_count + world->wires[world->wire_count].is_served;
    }
    bool moved = poll_wires(call, count, now_ns, idle_ns);
    if (!moved) {
        keep_core(world);
    }
    return moved;
}

static bool sleep_once(struct jaccl_call *call, uint64_t now_ns, uint64_t idle_ns,
                       uint64_t left_ns) {
    struct jaccl_world *world = call->group->world;
    if (!jaccl_wire_has_spinner(world->wires) && poll_wires(call, 1, now_ns, idle_ns)) {
        return true;
    }
    leave_wires(call, 0);
    uint64_t sleep_ns = sleep_ns_after(idle_ns, atomic_fetch_add(&world->sleepers, 1) + 1);
    jaccl_event_await(&call->done, sleep_ns < left_ns ? sleep_ns : left_ns);
    atomic_fetch_sub(&world->sleepers, 1);
    return false;
}

// Takes the right to spin if it is free, or gives it up. Tells whether `caller` now has it.
static bool claim_spinning(struct jaccl_world *world, const void *caller, bool wanted) {
    const void *spinner = atomic_load(&world->spinner);
    if (spinner != (wanted ? NULL : caller)) {
        return spinner == caller;
    }
    return atomic_compare_exchange_strong(&world->spinner, &spinner, wanted ? caller : NULL) &&
           wanted;
}

// An awaited part looks for its own frames, which is quicker than being woken.
static void wake(struct jaccl_call *call) {
    struct jaccl_wire *wires = call->group->world->wires;
    jaccl_wire_lock(wires);
    jaccl_part_wake(wires, call->parts);
    for (unsigned index = 1; index < call->part_count; index++) {
        jaccl_wire_lock(&wires[index]);
        jaccl_part_wake(&wires[index], &call->parts[index]);
        jaccl_wire_hand_over(&wires[index]);
    }
    jaccl_wire_unlock(wires);
}

bool jaccl_call_wait(struct jaccl_call *call, uint64_t duration_ns) {
    if (jaccl_call_done(call)) {
        return true;
    }
    struct jaccl_world *world = call->group->world;
    uint64_t start_ns = jaccl_clock_ns();
    uint64_t now_ns = start_ns;
    // A long wait comes here many times, and must not become young again each time.
    uint64_t moved_at_ns = atomic_load_explicit(&call->moved_at_ns, memory_order_relaxed);
    moved_at_ns = moved_at_ns != 0 && moved_at_ns < now_ns ? moved_at_ns : now_ns;
    atomic_fetch_add(&call->pollers, 1);
    if (call->background && jaccl_header_is_message(&call->header)) {
        wake(call);
    }
    const void *caller = &start_ns; // Any address on its own stack tells it from the others.
    if (now_ns - moved_at_ns < world->spin_ns) {
        atomic_store(&world->spinner, caller);
    }
    while (!jaccl_call_done(call) && now_ns - start_ns < duration_ns) {
        uint64_t idle_ns = now_ns - moved_at_ns;
        bool moved = claim_spinning(world, caller, idle_ns < world->spin_ns)
                         ? spin_once(call, now_ns, idle_ns)
                         : sleep_once(call, now_ns, idle_ns, duration_ns - (now_ns - start_ns));
        if (!jaccl_call_done(call)) {
            now_ns = jaccl_clock_ns();
            moved_at_ns = moved ? now_ns : moved_at_ns;
        }
    }
    atomic_store_explicit(&call->moved_at_ns, moved_at_ns, memory_order_relaxed);
    atomic_fetch_sub(&call->pollers, 1);
    (void)claim_spinning(world, caller, false);
    leave_wires(call, 0);
    return jaccl_call_done(call);
}

// A wire's thread

// Tells whether frames that no queued part looks for may come on any link.
static bool must_poll(const struct jaccl_wire *wire) {
    return jaccl_world_is_alert(wire->world) ||
           atomic_load_explicit(&wire->has_parked, memory_order_relaxed);
}

// Gives the thread's turn at the wire, if it is needed. Tells whether it still is.
static bool serve(struct jaccl_wire *wire, uint64_t now_ns, uint64_t idle_ns, bool *moved) {
    if (jaccl_wire_has_spinner(wire)) {
        // A thread that must poll goes on looking, so that no call has to spend time on waking it.
        return must_poll(wire);
    }
    if (!jaccl_wire_try_lock(wire)) {
        return true;
    }
    // A caller that is only between two of its waits knows better since when it has been idle.
    if (wire->index != 0 || wire->parts == NULL || !jaccl_call_is_awaited(wire->parts->call)) {
        jaccl_wire_count_wait(wire, now_ns, idle_ns);
    }
    *moved =
        (must_poll(wire) || jaccl_wire_needs_thread(wire)) && take_turn(wire, NULL, idle_ns, true);
    bool needed = must_poll(wire) || jaccl_wire_needs_thread(wire);
    jaccl_wire_unlock(wire);
    return needed;
}

void *jaccl_wire_run(void *argument) {
    struct jaccl_wire *wire = argument;
    const struct jaccl_world *world = wire->world;
    uint64_t spin_ns =
        world->spin_ns < LONGEST_THREAD_SPIN_NS ? world->spin_ns : LONGEST_THREAD_SPIN_NS;
    uint64_t moved_at_ns = jaccl_clock_ns();
    uint64_t idle_ns = 0;
    uint64_t packets = 0;
    while (!atomic_load(&wire->stopping)) {
        bool moved = false;
        if (!serve(wire, moved_at_ns + idle_ns, idle_ns, &moved)) {
            jaccl_event_wait(&wire->event, JACCL_SECOND);
            moved = true; // Whatever woke it is new work.
        }
        uint64_t now_ns = jaccl_clock_ns();
        uint64_t seen = packets;
        packets = atomic_load_explicit(&world->packets, memory_order_relaxed);
        if (moved) {
            moved_at_ns = now_ns;
        } else if (seen != packets) {
            moved_at_ns = now_ns - spin_ns; // Another thread relayed, and more may follow.
        }
        idle_ns = now_ns - moved_at_ns;
        if (!moved && idle_ns < spin_ns) {
            keep_core(world);
        } else if (!moved) {
            jaccl_event_wait(&wire->event, sleep_ns_after(idle_ns, 1));
        }
    }
    return NULL;
}
