#include "engine/control/shutdown.h"

#include "engine/control/diagnosis.h"
#include "engine/control/group_shutdown.h"
#include "engine/core/mail.h"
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
    struct jaccl_header header = {.kind = JACCL_FRAME_ABORT, .length = sizeof world->failure};
    for (unsigned index = 0; index <= world->wire_count; index++) {
        struct jaccl_wire *wire = &world->wires[index];
        jaccl_wire_lock(wire);
        for (uint64_t peers = wire->working; peers != 0;) {
            struct jaccl_endpoint *endpoint = &wire->endpoints[jaccl_ranks_pop(&peers)];
            if (!endpoint->sent_abort) {
                jaccl_queue_clear(&endpoint->outbox);
                jaccl_direct_post(wire, endpoint, &header, &world->failure);
                endpoint->sent_abort = true;
            }
        }
        jaccl_wire_unlock(wire);
    }
}

// What the links show in one tick. Each member is a mask of peers that are not gone.
struct survey {
    uint64_t unanswered;  // These have yet to answer a goodbye,
    uint64_t deprived;    // and of those, these may lack data that was sent to them.
    uint64_t unconfirmed; // Data is on a route to these, and they have said no goodbye.
    uint64_t frozen;      // These neighbours should be sending keep-alives, and are not.
    uint64_t unflushed;   // Closing now could cost these the last that was sent to them.
    uint64_t uninformed;  // These may not know of the world's failure.
};

static bool has_unconfirmed_data(const struct jaccl_endpoint *endpoint) {
    const struct jaccl_frame *frame = endpoint->unconfirmed.first;
    while (frame != NULL && frame->header.kind != JACCL_FRAME_DATA) {
        frame = frame->next;
    }
    return frame != NULL;
}

static void survey_link(struct survey *survey, struct jaccl_endpoint *endpoint,
                        const struct jaccl_shutdown *shutdown, const struct jaccl_tick *tick) {
    struct jaccl_wire *wire = endpoint->wire;
    const struct jaccl_world *world = wire->world;
    const struct jaccl_link *direct = endpoint->direct;
    uint64_t peer = jaccl_rank_bit(endpoint->route.peer);
    uint64_t staying = peer & ~tick->view.left;
    bool has_sent = endpoint->traffic.frames_sent > 0;
    bool is_leaving = (atomic_load(&world->goodbyes) & peer) != 0;
    uint64_t stage_ns = tick->now_ns - shutdown->since_ns;
    // A route that has carried none of this rank's data needs no goodbye, since news will do.
    if (shutdown->stage == JACCL_SAYING_GOODBYE && jaccl_world_health(world) == JACCL_HEALTHY &&
        staying != 0 && (direct != NULL || has_sent) && !endpoint->sent_goodbye) {
        endpoint->sent_goodbye = true;
        jaccl_endpoint_post(wire, endpoint, &(struct jaccl_header){.kind = JACCL_FRAME_GOODBYE},
                            NULL);
    }
    // Only a thorough pump shows the bytes that a socket holds, but it is too dear for every tick.
    bool is_ending = tick->failed_at_ns != 0 || shutdown->stage == JACCL_FLUSHING ||
                     stage_ns >= world->silence_ns;
    bool holds_output =
        jaccl_endpoint_works(endpoint) && !jaccl_direct_flush(wire, endpoint, is_ending);
    bool is_unconfirmed = has_unconfirmed_data(endpoint);
    survey->unconfirmed |= is_unconfirmed && !is_leaving ? peer : 0;

    // A peer that is leaving too uses nothing more, and a control connection may never answer.
    bool is_excused = (is_leaving || !jaccl_wire_carries_data(wire)) && stage_ns >= LINGER_NS;
    if (endpoint->sent_goodbye && !endpoint->has_goodbye_answer && !is_excused) {
        survey->unanswered |= staying;
        // What has left a direct link lies in the peer's memory, even if the peer is suspended.
        survey->deprived |= is_unconfirmed || (holds_output && has_sent) ? staying : 0;
    }
    if (!jaccl_endpoint_works(endpoint)) {
        return;
    }
    // While a peer's cable is being rebuilt, only its control connection can bring keep-alives.
    bool should_hear = wire->index == 0 || (tick->view.reachable & peer) == 0;
    // The limit is doubled so that a call which waits for that rank fails first, and says more.
    survey->frozen |= should_hear && endpoint->silent_ns / 2 >= world->silence_ns ? staying : 0;

    // On a cable, a send's completion is no delivery. The end of a socket needs no such care.
    bool is_bare_cable = direct->operations->recall != NULL && (world->controlled & peer) == 0;
    survey->unflushed |= holds_output || is_bare_cable ? peer : 0;

    if (tick->failed_at_ns != 0 && !endpoint->has_abort &&
        direct->failure.status != JACCL_PEER_LOST) {
        bool is_dead = world->failure.status == JACCL_PEER_LOST &&
                       (world->failure.ranks & peer) != 0 && endpoint->silent_ns > 0 &&
                       !endpoint->has_goodbye;
        bool may_hear = is_dead ? holds_output && direct->descriptor >= 0
                                : holds_output || direct->failure.status == JACCL_OK;
        survey->uninformed |= may_hear ? peer : 0;
    }
}

// While the stage is to say goodbye, this also does so on each link that needs one.
static struct survey survey_links(struct jaccl_world *world, const struct jaccl_shutdown *shutdown,
                                  const struct jaccl_tick *tick) {
    struct survey survey = {0};
    for (unsigned index = 0; index <= world->wire_count; index++) {
        struct jaccl_wire *wire = &world->wires[index];
        jaccl_wire_lock(wire);
        jaccl_wire_flush(wire);
        for (uint64_t peers = (wire->working | wire->routed) & ~tick->view.gone; peers != 0;) {
            survey_link(&survey, &wire->endpoints[jaccl_ranks_pop(&peers)], shutdown, tick);
        }
        jaccl_wire_flush(wire);
        jaccl_wire_hand_over(wire);
    }
    return survey;
}

// Each of these four is a stage, and tells whether it is over.

// A call with a timeout ends by itself. One with none gets the world's, or closing might never end.
static bool finish_calls(struct jaccl_world *world, const struct jaccl_tick *tick,
                         uint64_t stuck_ns) {
    if (tick->has_calls && !tick->has_timed_calls && stuck_ns >= world->silence_ns) {
        jaccl_world_fail(world, JACCL_ABORTED, jaccl_rank_bit(world->rank),
                         "rank %u closed its group while a call was still waiting", world->rank);
    }
    return !tick->has_calls;
}

static bool say_goodbye(struct jaccl_world *world, struct survey survey,
                        const struct jaccl_view *view, uint64_t stage_ns) {
    if (survey.unanswered != 0 && stage_ns < world->silence_ns) {
        return false;
    }
    // A relay that dies just as this rank says goodbye to it seems to have left in good order.
    uint64_t stranded = survey.unconfirmed & view->stranded;
    if (stranded == 0 && survey.deprived == 0) {
        atomic_store(&world->delivered, true);
        jaccl_world_tell_departure(world, world->rank, JACCL_LEFT);
        return true;
    }
    atomic_store(&world->lost_a_call, true);
    if (stranded != 0) {
        jaccl_world_fail(world, JACCL_PEER_LOST, jaccl_rank_bit(view->stranded_by),
                         "rank %u has exited, but it had yet to relay what rank %u sent to %s",
                         view->stranded_by, world->rank, jaccl_ranks_describe(stranded).text);
    } else {
        // The rank at fault may be a relay. A rank that has sent data has made a call.
        jaccl_wire_lock(world->wires);
        struct jaccl_call_info last = *jaccl_history_at(&world->history, 0);
        last.state = JACCL_IN_PROGRESS;
        jaccl_diagnosis_begin_on_timeout(world, last, survey.deprived, stage_ns);
        jaccl_wire_unlock(world->wires);
    }
    return false;
}

static bool finish_relaying(struct jaccl_world *world, uint64_t frozen,
                            const struct jaccl_view *view, uint64_t stage_ns) {
    // A rank that is cut off until a repair may then need this one.
    bool is_needed = view->relays || (view->hopeful & ~view->reachable & ~view->left) != 0;
    // So may two that stay, if their cable has just been pulled and they have yet to find that.
    bool stays = is_needed || (world->direct_path == JACCL_PATH_CABLE && stage_ns < LINGER_NS &&
                               __builtin_popcountll(view->hopeful & ~view->left) >= 2);
    if (!stays) {
        jaccl_world_tell_departure(world, world->rank, JACCL_GONE);
    } else if (is_needed && frozen != 0) {
        jaccl_world_fail(
            world, JACCL_PEER_TIMEOUT, frozen,
            "rank %u has closed its group and is only relaying, but hears nothing from "
            "%s, which may be suspended or gone",
            world->rank, jaccl_ranks_describe(frozen).text);
    }
    return !stays;
}

static bool pass_on_failure(struct jaccl_world *world, struct survey survey,
                            const struct jaccl_tick *tick) {
    // A failed world's relays forward nothing. But a failure that is about this rank's own leaving
    // is for those who needed more of it to raise.
    bool is_missed = world->failure.status == JACCL_PEER_LOST &&
                     world->failure.ranks == jaccl_rank_bit(world->rank);
    if (!is_missed && (survey.unconfirmed & ~tick->view.left) != 0) {
        atomic_store(&world->lost_a_call, true);
    }
    return survey.uninformed == 0 || tick->now_ns - tick->failed_at_ns >= FAILED_LINGER_NS;
}

bool jaccl_shutdown_continue(struct jaccl_world *world, struct jaccl_shutdown *shutdown,
                             const struct jaccl_tick *tick) {
    JACCL_ASSERT(atomic_load(&world->leaving));
    shutdown->since_ns = tick->moved || shutdown->since_ns == 0 ? tick->now_ns : shutdown->since_ns;
    uint64_t stage_ns = tick->now_ns - shutdown->since_ns;
    struct survey survey = survey_links(world, shutdown, tick);
    enum jaccl_stage stage = shutdown->stage;
    if (jaccl_world_health(world) != JACCL_HEALTHY) {
        return tick->failed_at_ns != 0 && !tick->has_calls && pass_on_failure(world, survey, tick);
    }
    if ((stage == JACCL_FINISHING_CALLS && finish_calls(world, tick, stage_ns)) ||
        (stage == JACCL_SAYING_GOODBYE && say_goodbye(world, survey, &tick->view, stage_ns)) ||
        (stage == JACCL_RELAYING && finish_relaying(world, survey.frozen, &tick->view, stage_ns))) {
        *shutdown = (struct jaccl_shutdown){stage + 1, tick->now_ns};
    }
    return stage == JACCL_FLUSHING && (survey.unflushed == 0 || stage_ns >= LINGER_NS);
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
