#include "engine/progress/failover.h"

#include "engine/core/call.h"
#include "engine/core/mail.h"
#include "engine/progress/route.h"
#include "engine/progress/sending.h"

static void warn(struct jaccl_wire *wire, const struct jaccl_endpoint *endpoint) {
    struct jaccl_world *world = wire->world;
    unsigned peer = endpoint->route.peer;
    bool uses_network = false;
    jaccl_lock_take(&world->map_lock);
    struct jaccl_view view = world->map.view;
    uint64_t relays = jaccl_map_relays(&world->map, world->rank, peer, &uses_network);
    jaccl_lock_release(&world->map_lock);
    if ((view.hopeful & ~atomic_load(&world->goodbyes) & jaccl_rank_bit(peer)) == 0) {
        return; // Either the cable is not needed, or the world is about to fail.
    }
    char path[JACCL_MESSAGE_BYTES] = "";
    if (relays != 0) {
        jaccl_text_append(path, sizeof path, "through %s", jaccl_ranks_describe(relays).text);
    }
    if (uses_network) {
        jaccl_text_append(path, sizeof path, "%sover the network", path[0] ? " and " : "");
    } else if (path[0] == '\0') {
        jaccl_text_append(path, sizeof path, "%s",
                          view.reachable & jaccl_rank_bit(peer) ? "over another cable"
                                                                : "once the cable is rebuilt");
    }
    jaccl_world_notify(world, true, "%s. Rank %u goes on, and reaches rank %u %s",
                       endpoint->repair.cause.message, world->rank, peer, path);
}

// The frame that has been looked at counts as delivered, so it must outlast the cable's memory.
static void rescue_head(struct jaccl_wire *wire, struct jaccl_endpoint *endpoint) {
    if (endpoint->payload == NULL || endpoint->payload_is_in_inbox) {
        return;
    }
    struct jaccl_frame *frame = jaccl_frame_copy(&endpoint->header, endpoint->payload);
    if (frame == NULL) {
        jaccl_world_fail_for_memory(wire->world);
        endpoint->payload = NULL;
        return;
    }
    jaccl_queue_add_first(&endpoint->inbox, frame);
    endpoint->payload = frame->payload;
    endpoint->payload_is_in_inbox = true;
    wire->inboxes |= jaccl_rank_bit(endpoint->route.peer);
}

// Packets that were passing through are dropped, since their own senders have kept them.
static void take_to_route(struct jaccl_wire *wire, struct jaccl_endpoint *endpoint) {
    struct jaccl_link *cable = endpoint->direct;
    JACCL_ASSERT(endpoint->link != cable || endpoint->unconfirmed.first == NULL);
    rescue_head(wire, endpoint);
    endpoint->link = &endpoint->route;
    wire->routed |= jaccl_rank_bit(cable->peer);
    struct jaccl_header header;
    for (const void *payload = NULL; (payload = cable->operations->recall(cable, &header));) {
        // The link may also have carried frames before the engine had it.
        if (header.has_sequence && !jaccl_header_is_packet(&header)) {
            jaccl_route_add(endpoint, &header, payload);
        }
    }
    for (const struct jaccl_frame *frame = endpoint->outbox.first; frame; frame = frame->next) {
        if (jaccl_header_is_numbered(&frame->header)) {
            jaccl_endpoint_post(wire, endpoint, &frame->header, frame->payload);
        }
    }
}

static void stop(struct jaccl_wire *wire, struct jaccl_endpoint *endpoint,
                 const struct jaccl_news *news) {
    JACCL_ASSERT(jaccl_wire_is_locked(wire) && news->version > endpoint->cable_version);
    struct jaccl_link *direct = endpoint->direct;
    uint64_t peer = jaccl_rank_bit(direct->peer);
    struct jaccl_failure *failure = &endpoint->repair.cause;
    *failure = direct->failure;
    endpoint->repair.found_fault = failure->status != JACCL_OK;
    if (!endpoint->repair.found_fault) {
        bool is_down = news->value == JACCL_PORT_DOWN;
        failure->cable.wire = (uint16_t)wire->index;
        failure->cable.kind = news->value < JACCL_CABLE_FAULT_KINDS ? (uint16_t)news->value : 0;
        jaccl_failure_set(failure, JACCL_LINK_FAILED, peer | jaccl_rank_bit(wire->world->rank),
                          "%s %s, as rank %u found", direct->name,
                          is_down ? "is down" : "has failed", direct->peer);
    }
    // There may be no other way to tell the other end, and this direction may still work.
    struct jaccl_header header = {.kind = JACCL_FRAME_NEWS, .length = sizeof *news};
    (void)jaccl_link_offer(wire, endpoint, direct, &header, news);
    wire->working &= ~peer;
    wire->backlog &= ~peer;
    if (direct->operations->recall != NULL) {
        take_to_route(wire, endpoint);
        warn(wire, endpoint);
    }
    jaccl_queue_clear(&endpoint->outbox);
}

static void resume(struct jaccl_wire *wire, struct jaccl_endpoint *endpoint, uint32_t version) {
    struct jaccl_world *world = wire->world;
    JACCL_ASSERT(endpoint->outbox.first == NULL && endpoint->link == &endpoint->route);
    endpoint->cable_version = version;
    endpoint->repair.own.stage = JACCL_RESTING;
    endpoint->repair.said_unrepaired = false;
    endpoint->silent_alone_ns = 0;
    wire->working |= jaccl_rank_bit(endpoint->route.peer);
    wire->routes_due |= jaccl_rank_bit(endpoint->route.peer);
    // The peer may have had no way to hear any news while the cable was out.
    struct jaccl_header header = {.kind = JACCL_FRAME_NEWS, .length = sizeof(struct jaccl_news)};
    for (size_t index = 0; index < world->map.news_count; index++) {
        jaccl_lock_take(&world->map_lock);
        struct jaccl_news news = world->map.news[index];
        jaccl_lock_release(&world->map_lock);
        if (news.version != 0) {
            jaccl_direct_post(wire, endpoint, &header, &news);
        }
    }
    jaccl_world_notify(world, false, "%s is in use again", endpoint->direct->name);
}

static void follow_cable(struct jaccl_wire *wire, struct jaccl_endpoint *endpoint,
                         struct jaccl_news news) {
    if (news.version == endpoint->cable_version) {
        return;
    }
    if (jaccl_endpoint_works(endpoint)) {
        stop(wire, endpoint, &news);
    }
    if (jaccl_cable_state_of(news.version) != JACCL_CABLE_WORKS) {
        return;
    }
    const struct jaccl_attempt *own = &endpoint->repair.own;
    if (own->stage == JACCL_CONNECTED &&
        jaccl_cable_next(own->version, JACCL_CABLE_WORKS) == news.version) {
        resume(wire, endpoint, news.version);
    } else {
        // The other end finished an attempt that this one has given up.
        news.version = jaccl_cable_next(news.version, JACCL_CABLE_BROKEN);
        jaccl_world_tell(wire->world, &news);
    }
}

static void send_again(struct jaccl_wire *wire, uint64_t left) {
    for (uint64_t peers = wire->routes_in_use | wire->routed; peers != 0;) {
        unsigned peer = jaccl_ranks_pop(&peers);
        struct jaccl_endpoint *endpoint = &wire->endpoints[peer];
        endpoint->unsent = endpoint->unconfirmed.first;
        if (left & jaccl_rank_bit(peer)) {
            endpoint->unsent = NULL;
        } else if (endpoint->unsent != NULL || (wire->routes_in_use & jaccl_rank_bit(peer)) != 0) {
            jaccl_route_confirm_soon(endpoint);
        }
    }
}

static void read_mail(struct jaccl_wire *wire) {
    JACCL_ASSERT(jaccl_wire_is_locked(wire));
    struct jaccl_world *world = wire->world;
    struct jaccl_news cables[JACCL_MAX_RANKS];
    // The mail was addressed by this very map, so the two are taken together.
    jaccl_lock_take(&world->map_lock);
    struct jaccl_queue mail = wire->mail;
    struct jaccl_view view = world->map.view;
    wire->mail = (struct jaccl_queue){0};
    atomic_store(&wire->has_mail, false);
    uint64_t changed = view.generation != wire->generation ? wire->neighbours : 0;
    for (uint64_t peers = changed; peers != 0;) {
        unsigned peer = jaccl_ranks_pop(&peers);
        cables[peer] = jaccl_map_cable(&world->map, wire->index, peer);
    }
    jaccl_lock_release(&world->map_lock);

    // A failed world keeps its cables as they are, to tell the peers why.
    while (changed != 0 && jaccl_world_health(world) != JACCL_FAILED) {
        unsigned peer = jaccl_ranks_pop(&changed);
        follow_cable(wire, &wire->endpoints[peer], cables[peer]);
    }
    for (; mail.first != NULL; jaccl_queue_drop_first(&mail)) {
        const struct jaccl_frame *frame = mail.first;
        if (jaccl_header_is_packet(&frame->header)) {
            jaccl_packet_dispatch(wire, frame->hop, &frame->header, frame->payload);
            continue;
        }
        for (uint64_t peers = wire->working & ~view.gone; peers != 0;) {
            jaccl_direct_post(wire, &wire->endpoints[jaccl_ranks_pop(&peers)], &frame->header,
                              frame->payload);
        }
    }
    if (view.generation != wire->generation) {
        wire->generation = view.generation;
        jaccl_wire_note_ended(wire, view.left);
        send_again(wire, view.left);
    }
}

void jaccl_wire_flush_all(struct jaccl_wire *wire) {
    JACCL_CHECK(jaccl_wire_is_locked(wire));
    if (atomic_load_explicit(&wire->has_mail, memory_order_relaxed)) {
        read_mail(wire);
    }
    for (uint64_t peers = wire->routes_due; peers != 0;) {
        jaccl_route_flush(wire, &wire->endpoints[jaccl_ranks_pop(&peers)]);
    }
    for (uint64_t peers = wire->backlog; peers != 0;) {
        (void)jaccl_direct_flush(wire, &wire->endpoints[jaccl_ranks_pop(&peers)], false);
    }
}
