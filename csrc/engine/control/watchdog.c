#include "engine/control/watchdog.h"

#include "engine/control/cycles.h"
#include "engine/control/diagnosis.h"
#include "engine/control/group_shutdown.h"
#include "engine/control/repair.h"
#include "engine/control/shutdown.h"
#include "engine/core/mail.h"
#include "engine/progress/driver.h"
#include "engine/progress/failover.h"
#include "engine/progress/receiving.h"
#include "engine/progress/sending.h"

#define TICK_NS (50 * JACCL_MILLISECOND)
#define SHORTEST_TICK_NS (50 * JACCL_MICROSECOND)
#define LONGEST_KEEP_ALIVE_NS (500 * JACCL_MILLISECOND)

// After this long without a packet, a rank that carries no detour leaves the next to the watchdog.
#define ALERT_NS (60 * JACCL_SECOND)

enum {
    // A cable has failed if it misses this many keep-alives that the peer's other links bring.
    MOST_MISSED_KEEP_ALIVES = 4,
};

struct watchdog {
    struct jaccl_world *world;
    struct jaccl_tick tick;
    struct jaccl_shutdown shutdown;
    uint64_t keep_alive_every_ns;
    uint64_t keep_alive_at_ns;
    uint64_t checked_at_ns;
    bool keep_alive_due;
    uint64_t heard_at_ns[JACCL_MAX_RANKS]; // Some link last heard from each peer then.
    uint64_t packets;
    uint64_t packet_at_ns;
};

// The links

// A link finds most of its own faults, but not a silence both ways, which a frozen peer shows too.
static void time_silence(struct watchdog *watchdog, struct jaccl_wire *wire, unsigned peer) {
    struct jaccl_endpoint *endpoint = &wire->endpoints[peer];
    struct jaccl_tick *tick = &watchdog->tick;
    uint64_t period_ns = watchdog->keep_alive_every_ns;
    if (endpoint->heard) {
        endpoint->heard = false;
        endpoint->silent_ns = endpoint->silent_alone_ns = 0;
        watchdog->heard_at_ns[peer] = tick->now_ns;
        return;
    }
    endpoint->silent_ns += tick->elapsed_ns;
    uint64_t quiet_ns = tick->now_ns - watchdog->heard_at_ns[peer];
    tick->quiet |= quiet_ns >= JACCL_SECOND ? wire->neighbours & jaccl_rank_bit(peer) : 0;
    bool is_running = quiet_ns < 2 * period_ns + TICK_NS;
    endpoint->silent_alone_ns = is_running ? endpoint->silent_alone_ns + tick->elapsed_ns : 0;
    if (endpoint->silent_alone_ns < MOST_MISSED_KEEP_ALIVES * (period_ns + TICK_NS) ||
        !jaccl_wire_carries_data(wire) ||
        (wire->working & ~wire->ended & jaccl_rank_bit(peer)) == 0) {
        return;
    }
    // Giving up a socket would fail the world, and it may only be waiting to send a packet again.
    if (endpoint->direct->operations->recall != NULL ||
        jaccl_world_health(wire->world) == JACCL_DIAGNOSING) {
        jaccl_failure_set(&endpoint->direct->failure, JACCL_LINK_FAILED,
                          jaccl_rank_bit(wire->world->rank) | jaccl_rank_bit(peer),
                          "%s has gone silent, although rank %u is running. Check the cable",
                          endpoint->direct->name, peer);
    }
}

static void keep_alive(struct jaccl_wire *wire, struct jaccl_endpoint *endpoint) {
    JACCL_ASSERT(jaccl_wire_is_locked(wire));
    const struct jaccl_history *history = &wire->world->history;
    const struct jaccl_call_info *latest =
        wire->index == 0 && history->count > 0 ? jaccl_history_at(history, 0) : NULL;
    struct jaccl_header header = {
        .kind = JACCL_FRAME_KEEP_ALIVE,
        .length = latest != NULL ? sizeof *latest : 0,
    };
    (void)jaccl_link_offer(wire, endpoint, endpoint->link, &header, latest);
}

static void tend_links(struct watchdog *watchdog, struct jaccl_wire *wire) {
    JACCL_ASSERT(jaccl_wire_is_locked(wire));
    struct jaccl_tick *tick = &watchdog->tick;
    bool has_failed = jaccl_world_health(wire->world) == JACCL_FAILED;
    uint64_t linked = wire->working | (wire->routed & (wire->neighbours | wire->routes_in_use));
    // A neighbour that has left may still be relaying, and must know that this rank is running.
    uint64_t listening = ~tick->view.left | (wire->working & ~tick->view.gone);
    for (uint64_t peers = linked; peers != 0;) {
        unsigned peer = jaccl_ranks_pop(&peers);
        struct jaccl_endpoint *endpoint = &wire->endpoints[peer];
        time_silence(watchdog, wire, peer);
        if (watchdog->keep_alive_due && !has_failed && (listening & jaccl_rank_bit(peer))) {
            keep_alive(wire, endpoint);
        }
        if (endpoint->unconfirmed_by_us > 0) {
            jaccl_route_confirm_soon(endpoint);
        }
        if (jaccl_endpoint_works(endpoint)) {
            (void)jaccl_direct_flush(wire, endpoint, tick->check_due);
        }
    }
    jaccl_wire_flush(wire);
    for (uint64_t stopped = wire->neighbours & ~wire->working; stopped != 0 && !has_failed;) {
        jaccl_cable_repair(wire, &wire->endpoints[jaccl_ranks_pop(&stopped)], tick);
    }
}

// The calls

// This lets ranks that only wait for each other find that they disagree, whatever their timeout.
static void say_waiting(struct jaccl_wire *wire, const struct jaccl_call *call, uint64_t peers) {
    const struct jaccl_group *group = call->group;
    for (unsigned rank = 0; rank < group->layout.size; rank++) {
        if (peers & jaccl_rank_bit(group->members[rank])) {
            struct jaccl_endpoint *endpoint = &wire->endpoints[group->members[rank]];
            struct jaccl_header header = call->header;
            header.kind = JACCL_FRAME_WAITING;
            header.stream = jaccl_group_stream_at(group, rank, header.stream);
            (void)jaccl_link_offer(wire, endpoint, endpoint->link, &header, NULL);
        }
    }
}

static bool is_overdue(const struct watchdog *watchdog, const struct jaccl_wire *wire,
                       const struct jaccl_part *part, uint64_t peers) {
    uint64_t silence_ns = watchdog->world->silence_ns;
    bool overdue = part->stalled_ns >= part->call->timeout_ns;
    while (!overdue && peers != 0 && part->stalled_ns >= silence_ns) {
        // The peer may have been running until just before its next keep-alive was due.
        uint64_t silent_ns = wire->endpoints[jaccl_ranks_pop(&peers)].silent_ns;
        overdue = silent_ns >= silence_ns + watchdog->keep_alive_every_ns;
    }
    return overdue;
}

// A call's own timeout always counts. The group's counts for a receive or a probe while it is
// awaited, and for any other call once it is the oldest of its stream.
static bool is_timed(const struct jaccl_part *part) {
    const struct jaccl_call *call = part->call;
    return call->has_own_timeout ||
           (jaccl_call_listens(call) ? jaccl_call_is_awaited(call) : part->oldest);
}

static void time_stream(struct watchdog *watchdog, struct jaccl_wire *wire,
                        struct jaccl_part *oldest) {
    JACCL_CHECK(oldest->oldest && !oldest->ended);
    struct jaccl_tick *tick = &watchdog->tick;
    bool stalled = !oldest->moved && oldest->waits_for != 0;
    tick->moved = tick->moved || oldest->moved;
    oldest->moved = false;
    for (struct jaccl_part *part = oldest; part != NULL; part = part->successor) {
        bool counts = stalled && is_timed(part);
        part->stalled_ns = counts ? part->stalled_ns + tick->elapsed_ns : 0;
        tick->has_timed_calls =
            tick->has_timed_calls || (counts && part->call->timeout_ns != JACCL_FOREVER);
        if (counts && is_overdue(watchdog, wire, part, oldest->waits_for)) {
            jaccl_diagnosis_begin_on_timeout(watchdog->world, jaccl_call_info_of_part(part),
                                             oldest->waits_for, part->stalled_ns);
            return;
        }
        if (counts) {
            wire->routes_in_use |= oldest->waits_for & wire->routed; // They need keep-alives now.
        }
        if (part->stalled_ns >= wire->world->silence_ns && jaccl_call_holds_up(part->call)) {
            tick->lasting_waits |= oldest->waits_for;
        }
    }
    if (stalled && watchdog->keep_alive_due && wire->index == 0 &&
        !jaccl_header_is_message(&oldest->call->header)) {
        say_waiting(wire, oldest->call, oldest->waits_for);
    }
}

static void tend_wire(struct watchdog *watchdog, struct jaccl_wire *wire) {
    jaccl_wire_lock(wire);
    jaccl_wire_flush(wire);
    jaccl_wire_drain(wire);
    if (jaccl_world_health(watchdog->world) == JACCL_HEALTHY) {
        if (atomic_load(&watchdog->world->leaving)) {
            jaccl_wire_wake_parts(wire);
        }
        for (struct jaccl_part *part = NULL; (part = jaccl_wire_next_part(wire, part));) {
            time_stream(watchdog, wire, part);
        }
    } else {
        (void)jaccl_wire_advance(wire);
    }
    tend_links(watchdog, wire);
    watchdog->tick.has_calls = watchdog->tick.has_calls || jaccl_wire_next_part(wire, NULL) != NULL;
    // This also covers a caller that started a call and never came to wait.
    jaccl_wire_hand_over(wire);
}

// The world

static void begin_tick(struct watchdog *watchdog) {
    struct jaccl_tick *tick = &watchdog->tick;
    uint64_t gap_ns = jaccl_clock_ns() - tick->clock_ns;
    tick->clock_ns += gap_ns;
    tick->elapsed_ns = jaccl_running_ns(gap_ns);
    tick->now_ns += tick->elapsed_ns;
    tick->woke_at_ns = tick->elapsed_ns != gap_ns ? tick->now_ns : tick->woke_at_ns;
    tick->check_due = tick->now_ns - watchdog->checked_at_ns >= TICK_NS / 2;
    if (tick->check_due) {
        watchdog->checked_at_ns = tick->now_ns;
    }
    watchdog->keep_alive_due =
        tick->now_ns - watchdog->keep_alive_at_ns >= watchdog->keep_alive_every_ns;
    if (watchdog->keep_alive_due) {
        watchdog->keep_alive_at_ns = tick->now_ns;
    }
    tick->view = jaccl_world_view(watchdog->world);
    tick->moved = tick->has_calls = tick->has_timed_calls = tick->is_repairing = false;
    tick->lasting_waits = tick->quiet = 0;
}

static void time_alertness(struct watchdog *watchdog) {
    struct jaccl_world *world = watchdog->world;
    uint64_t packets = atomic_load_explicit(&world->packets, memory_order_relaxed);
    if (packets != watchdog->packets || watchdog->tick.view.has_detours || world->uncabled != 0) {
        watchdog->packets = packets;
        watchdog->packet_at_ns = watchdog->tick.now_ns;
        jaccl_world_become_alert(world);
    } else if (watchdog->tick.now_ns - watchdog->packet_at_ns >= ALERT_NS) {
        atomic_store(&world->alert, false);
    }
}

// Tells whether the links may now be closed.
static bool run_tick(struct watchdog *watchdog) {
    struct jaccl_world *world = watchdog->world;
    struct jaccl_tick *tick = &watchdog->tick;
    bool leaving = atomic_load(&world->leaving);
    begin_tick(watchdog);
    for (unsigned index = 0; index <= world->wire_count; index++) {
        tend_wire(watchdog, &world->wires[index]);
    }
    if (atomic_load(&world->groups_closing)) {
        jaccl_groups_sweep(world, false);
    }
    tick->view = jaccl_world_view(world);
    time_alertness(watchdog);
    if (jaccl_world_health(world) != JACCL_FAILED) {
        jaccl_world_check_paths(world, tick);
    }
    if (jaccl_world_health(world) == JACCL_HEALTHY) {
        jaccl_world_look_for_cycle(world, tick->lasting_waits);
    } else if (jaccl_world_health(world) == JACCL_DIAGNOSING) {
        jaccl_diagnosis_continue(world, tick);
    }
    if (jaccl_world_health(world) == JACCL_FAILED && tick->failed_at_ns == 0) {
        tick->failed_at_ns = tick->now_ns;
        jaccl_world_announce_failure(world);
    }
    return leaving && jaccl_shutdown_continue(world, &watchdog->shutdown, tick);
}

// Ticks are short while answers are expected at any moment.
static uint64_t tick_length_ns(const struct watchdog *watchdog) {
    uint64_t length_ns = TICK_NS;
    if (jaccl_world_health(watchdog->world) == JACCL_DIAGNOSING || watchdog->tick.is_repairing) {
        length_ns = TICK_NS / 10;
    } else if (watchdog->shutdown.since_ns != 0) {
        length_ns = SHORTEST_TICK_NS + (watchdog->tick.now_ns - watchdog->shutdown.since_ns) / 4;
    }
    return length_ns < TICK_NS ? length_ns : TICK_NS;
}

void *jaccl_watchdog_run(void *argument) {
    struct jaccl_world *world = argument;
    uint64_t often_ns = world->silence_ns / 8;
    struct watchdog watchdog = {
        .world = world,
        .tick.clock_ns = world->started_at_ns,
        .keep_alive_every_ns = often_ns < LONGEST_KEEP_ALIVE_NS ? often_ns : LONGEST_KEEP_ALIVE_NS,
    };
    do {
        jaccl_event_wait(&world->event, tick_length_ns(&watchdog));
    } while (!run_tick(&watchdog));
    jaccl_world_close_links(world);
    return NULL;
}
