#include "engine/control/shutdown.h"

#include <string.h>

#include "engine/control/diagnosis.h"
#include "engine/control/group_shutdown.h"
#include "engine/core/mail.h"
#include "engine/progress/control_messages.h"
#include "engine/progress/driver.h"
#include "engine/progress/failover.h"
#include "engine/progress/route.h"
#include "engine/progress/sending.h"

// Nobody can confirm a last word. So a rank waits only this long for one to be answered or to
// leave, and this long for a peer to show that it has heard of a failure.
#define LINGER_NS (200 * JACCL_MILLISECOND)
#define FAILED_LINGER_NS (500 * JACCL_MILLISECOND)

void jaccl_world_announce_failure(struct jaccl_world *world) {
    JACCL_ASSERT(jaccl_world_health(world) == JACCL_FAILED);
    struct jaccl_abort failure = {.ranks = world->failure.ranks,
                                  .status = world->failure.status,
                                  .cable = world->failure.cable,
                                  .silent = world->failure.silent};
    memcpy(failure.message, world->failure.message, sizeof failure.message);
    struct jaccl_header header = {.kind = JACCL_FRAME_ABORT, .length = sizeof failure};
    for (unsigned index = 0; index <= world->wire_count; index++) {
        struct jaccl_wire *wire = &world->wires[index];
        jaccl_wire_lock(wire);
        for (uint64_t peers = wire->working; peers != 0;) {
            struct jaccl_endpoint *endpoint = &wire->endpoints[jaccl_ranks_pop(&peers)];
            if (!jaccl_endpoint_sent(endpoint, JACCL_FRAME_ABORT)) {
                jaccl_queue_clear(&endpoint->outbox);
                jaccl_direct_post(wire, endpoint, &header, &failure);
                endpoint->kinds_sent |= jaccl_kind_bit(JACCL_FRAME_ABORT);
            }
        }
        jaccl_wire_unlock(wire);
    }
}

// Each of these is asked of every link in turn, and tells whether the stage still waits for it.
typedef bool link_test(struct jaccl_wire *wire, struct jaccl_endpoint *endpoint,
                       const struct jaccl_tick *tick, uint64_t stage_ns);

static uint64_t find_links(struct jaccl_world *world, link_test *test,
                           const struct jaccl_tick *tick, uint64_t stage_ns) {
    uint64_t found = 0;
    for (unsigned index = 0; index <= world->wire_count; index++) {
        struct jaccl_wire *wire = &world->wires[index];
        jaccl_wire_lock(wire);
        jaccl_wire_flush(wire);
        for (uint64_t peers = (wire->working | wire->routed) & ~tick->view.gone; peers != 0;) {
            unsigned peer = jaccl_ranks_pop(&peers);
            found |= test(wire, &wire->endpoints[peer], tick, stage_ns) ? jaccl_rank_bit(peer) : 0;
        }
        jaccl_wire_flush(wire);
        jaccl_wire_hand_over(wire);
    }
    return found;
}

static bool is_working(const struct jaccl_wire *wire, const struct jaccl_endpoint *endpoint) {
    return (wire->working & jaccl_rank_bit(endpoint->route.peer)) != 0;
}

// Only a thorough pump tells whether a socket still holds bytes that closing it could lose.
static bool has_not_flushed(struct jaccl_wire *wire, struct jaccl_endpoint *endpoint,
                            const struct jaccl_tick *tick, uint64_t stage_ns) {
    (void)tick, (void)stage_ns;
    return is_working(wire, endpoint) && !jaccl_direct_flush(wire, endpoint, true);
}

// On a cable, a send's completion is no delivery. The end of a socket needs no such care.
static bool may_lack_last_word(struct jaccl_wire *wire, struct jaccl_endpoint *endpoint,
                               const struct jaccl_tick *tick, uint64_t stage_ns) {
    return has_not_flushed(wire, endpoint, tick, stage_ns) ||
           (is_working(wire, endpoint) && endpoint->direct->operations->recall != NULL &&
            (wire->world->controlled & jaccl_rank_bit(endpoint->route.peer)) == 0);
}

// A route that has carried none of this rank's data needs no goodbye, since news will do. A peer
// that is leaving too uses nothing more, and a control connection may be silent for good.
static bool awaits_answer(struct jaccl_wire *wire, struct jaccl_endpoint *endpoint,
                          const struct jaccl_tick *tick, uint64_t stage_ns) {
    uint64_t peer = jaccl_rank_bit(endpoint->route.peer);
    if ((tick->view.left & peer) != 0 ||
        (!endpoint->direct && endpoint->traffic.frames_sent == 0)) {
        return false;
    }
    jaccl_endpoint_announce(wire, endpoint, JACCL_FRAME_GOODBYE);
    bool is_optional =
        !jaccl_wire_carries_data(wire) || (atomic_load(&wire->world->goodbyes) & peer);
    return !jaccl_endpoint_received(endpoint, JACCL_FRAME_GOODBYE_ACK) &&
           !(is_optional && stage_ns >= LINGER_NS);
}

static bool has_unconfirmed_data(const struct jaccl_endpoint *endpoint) {
    const struct jaccl_frame *frame = endpoint->unconfirmed.first;
    while (frame != NULL && frame->header.kind != JACCL_FRAME_DATA) {
        frame = frame->next;
    }
    return frame != NULL;
}

// What has left a direct link lies in the peer's memory, even if the peer is suspended.
static bool holds_data(struct jaccl_wire *wire, struct jaccl_endpoint *endpoint,
                       const struct jaccl_tick *tick, uint64_t stage_ns) {
    bool holds =
        has_unconfirmed_data(endpoint) ||
        (has_not_flushed(wire, endpoint, tick, stage_ns) && endpoint->traffic.frames_sent > 0);
    return holds && awaits_answer(wire, endpoint, tick, stage_ns);
}

// A relay that dies just as this rank says goodbye to it seems to have left in good order.
static bool lost_its_relay(struct jaccl_wire *wire, struct jaccl_endpoint *endpoint,
                           const struct jaccl_tick *tick, uint64_t stage_ns) {
    (void)stage_ns;
    uint64_t stranded = tick->view.stranded & ~atomic_load(&wire->world->goodbyes);
    return (stranded & jaccl_rank_bit(endpoint->route.peer)) != 0 && has_unconfirmed_data(endpoint);
}

// A call that waits for that rank has the shorter limit, since its error says more.
static bool is_frozen(struct jaccl_wire *wire, struct jaccl_endpoint *endpoint,
                      const struct jaccl_tick *tick, uint64_t stage_ns) {
    (void)stage_ns;
    uint64_t peer = jaccl_rank_bit(endpoint->route.peer);
    // While a peer's cable is being rebuilt, only its control connection can bring keep-alives.
    bool should_hear = wire->index == 0 || (tick->view.reachable & peer) == 0;
    return should_hear && is_working(wire, endpoint) && (tick->view.left & peer) == 0 &&
           endpoint->silent_ns / 2 >= wire->world->silence_ns;
}

static bool may_not_know_failure(struct jaccl_wire *wire, struct jaccl_endpoint *endpoint,
                                 const struct jaccl_tick *tick, uint64_t stage_ns) {
    const struct jaccl_failure *failure = &wire->world->failure;
    // A failed world's relays forward nothing. But a failure that is about this rank's own leaving
    // is for those who needed more of it to raise.
    bool is_missed =
        failure->status == JACCL_PEER_LOST && failure->ranks == jaccl_rank_bit(wire->world->rank);
    if (!is_missed && has_unconfirmed_data(endpoint) &&
        (wire->ended & jaccl_rank_bit(endpoint->route.peer)) == 0) {
        atomic_store(&wire->world->lost_a_call, true);
    }
    bool is_dead = failure->status == JACCL_PEER_LOST && endpoint->silent_ns > 0 &&
                   (failure->ranks & jaccl_rank_bit(endpoint->route.peer)) != 0 &&
                   !jaccl_endpoint_received(endpoint, JACCL_FRAME_GOODBYE);
    if (!is_working(wire, endpoint) || (is_dead && endpoint->direct->descriptor < 0) ||
        endpoint->direct->failure.status == JACCL_PEER_LOST ||
        jaccl_endpoint_received(endpoint, JACCL_FRAME_ABORT)) {
        return false;
    }
    return has_not_flushed(wire, endpoint, tick, stage_ns) ||
           (!is_dead && endpoint->direct->failure.status == JACCL_OK);
}

// A call with a timeout ends by itself. One with none gets the world's, or closing might never end.
static bool finish_calls(struct jaccl_world *world, const struct jaccl_tick *tick,
                         uint64_t stuck_ns) {
    if (tick->has_calls && !tick->has_timed_calls && stuck_ns >= world->silence_ns) {
        jaccl_world_fail(world, JACCL_ABORTED, jaccl_rank_bit(world->rank),
                         "rank %u closed its group while a call was still waiting", world->rank);
    }
    return !tick->has_calls;
}

static bool say_goodbye(struct jaccl_world *world, const struct jaccl_tick *tick,
                        uint64_t stage_ns) {
    if (find_links(world, awaits_answer, tick, stage_ns) != 0 && stage_ns < world->silence_ns) {
        return false;
    }
    uint64_t stranded = find_links(world, lost_its_relay, tick, stage_ns);
    if (stranded != 0) {
        atomic_store(&world->lost_a_call, true);
        jaccl_world_fail(world, JACCL_PEER_LOST, jaccl_rank_bit(tick->view.stranded_by),
                         "rank %u has exited, but it had yet to relay what rank %u sent to %s",
                         tick->view.stranded_by, world->rank, jaccl_ranks_describe(stranded).text);
        return false;
    }
    uint64_t deprived = find_links(world, holds_data, tick, stage_ns);
    if (deprived != 0) {
        atomic_store(&world->lost_a_call, true);
        // The rank at fault may be a relay. A rank that has sent data has made a call.
        jaccl_wire_lock(world->wires);
        struct jaccl_call_info last = *jaccl_history_at(&world->history, 0);
        last.state = JACCL_IN_PROGRESS;
        jaccl_diagnosis_begin_on_timeout(world, last, deprived, stage_ns);
        jaccl_wire_unlock(world->wires);
    }
    return deprived == 0;
}

// A rank that is cut off until a repair may then need this one.
static bool has_to_relay(struct jaccl_world *world, const struct jaccl_tick *tick) {
    struct jaccl_view view = jaccl_world_view(world);
    bool is_needed = view.relays || (view.hopeful & ~view.reachable & ~view.left) != 0;
    uint64_t frozen = is_needed ? find_links(world, is_frozen, tick, 0) : 0;
    if (frozen != 0) {
        jaccl_world_fail(
            world, JACCL_PEER_TIMEOUT, frozen,
            "rank %u has closed its group and is only relaying, but hears nothing from "
            "%s, which may be suspended or gone",
            world->rank, jaccl_ranks_describe(frozen).text);
    }
    return is_needed;
}

static void enter(struct jaccl_shutdown *shutdown, enum jaccl_stage stage,
                  const struct jaccl_tick *tick) {
    JACCL_ASSERT(stage == shutdown->stage + 1);
    *shutdown = (struct jaccl_shutdown){stage, tick->now_ns};
}

bool jaccl_shutdown_continue(struct jaccl_world *world, struct jaccl_shutdown *shutdown,
                             const struct jaccl_tick *tick) {
    JACCL_ASSERT(atomic_load(&world->leaving));
    if (shutdown->stage == JACCL_RUNNING) {
        enter(shutdown, JACCL_FINISHING_CALLS, tick);
    }
    shutdown->since_ns = tick->moved ? tick->now_ns : shutdown->since_ns;
    if (tick->failed_at_ns != 0) {
        return !tick->has_calls && (find_links(world, may_not_know_failure, tick, 0) == 0 ||
                                    tick->now_ns - tick->failed_at_ns >= FAILED_LINGER_NS);
    }
    if (jaccl_world_health(world) != JACCL_HEALTHY) {
        return false;
    }
    if (shutdown->stage == JACCL_FINISHING_CALLS &&
        finish_calls(world, tick, tick->now_ns - shutdown->since_ns)) {
        enter(shutdown, JACCL_SAYING_GOODBYE, tick);
    }
    if (shutdown->stage == JACCL_SAYING_GOODBYE &&
        say_goodbye(world, tick, tick->now_ns - shutdown->since_ns)) {
        atomic_store(&world->delivered, true);
        jaccl_world_tell_departure(world, world->rank, JACCL_LEFT);
        enter(shutdown, JACCL_RELAYING, tick);
    }
    if (shutdown->stage == JACCL_RELAYING && !has_to_relay(world, tick)) {
        jaccl_world_tell_departure(world, world->rank, JACCL_GONE);
        enter(shutdown, JACCL_FLUSHING, tick);
    }
    return shutdown->stage == JACCL_FLUSHING &&
           (find_links(world, may_lack_last_word, tick, 0) == 0 ||
            tick->now_ns - shutdown->since_ns >= LINGER_NS);
}

static void close_wire(struct jaccl_wire *wire) {
    if (wire->has_thread) {
        atomic_store(&wire->stopping, true);
        jaccl_event_signal(&wire->event);
        jaccl_thread_join(wire->thread);
        wire->has_thread = false;
    }
    jaccl_wire_lock(wire);
    // Only a world whose threads never started can still have calls.
    jaccl_wire_end_parts(wire, JACCL_CLOSED);
    struct jaccl_link *links[JACCL_MAX_RANKS];
    unsigned count = 0;
    for (unsigned peer = 0; peer < wire->world->size; peer++) {
        struct jaccl_endpoint *endpoint = &wire->endpoints[peer];
        if (endpoint->direct != NULL) {
            links[count++] = endpoint->direct;
        }
        endpoint->link = endpoint->direct = NULL;
        endpoint->payload = NULL;
        jaccl_queue_clear(&endpoint->outbox);
        jaccl_queue_clear(&endpoint->inbox);
        jaccl_route_clear(endpoint);
    }
    wire->neighbours = wire->working = wire->routed = wire->routes_in_use = 0;
    wire->backlog = wire->routes_due = wire->inboxes = 0;
    jaccl_wire_unlock(wire);
    // A driver may be slow to release a device, and nobody must wait for the lock meanwhile.
    for (unsigned index = 0; index < count; index++) {
        links[index]->operations->close(links[index]);
    }
}

void jaccl_world_close_links(struct jaccl_world *world) {
    JACCL_ASSERT(atomic_load(&world->leaving) && !atomic_load(&world->links_closed));
    for (unsigned index = 0; index <= world->wire_count; index++) {
        close_wire(&world->wires[index]);
    }
    jaccl_groups_sweep(world, true);
    atomic_store(&world->links_closed, true);
    jaccl_event_signal(&world->notice_event);
}
