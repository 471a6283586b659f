#include "engine/progress/route.h"

#include <string.h>

#include "engine/core/mail.h"
#include "engine/progress/sending.h"
#include "kernels/kernels.h"

enum {
    WINDOW_FRAMES = 64,
    CONFIRMATION_BATCH = 16,
};

static struct jaccl_endpoint *endpoint_of(struct jaccl_link *route) {
    return (struct jaccl_endpoint *)((char *)route - offsetof(struct jaccl_endpoint, route));
}

// The sender

static void keep(struct jaccl_endpoint *endpoint, struct jaccl_frame *frame) {
    JACCL_CHECK(jaccl_wire_is_locked(endpoint->wire) && endpoint->link == &endpoint->route);
    JACCL_CHECK(endpoint->unconfirmed.first == NULL ||
                endpoint->unconfirmed.last->header.sequence + 1 == frame->header.sequence);
    frame->header.has_sequence = true;
    jaccl_queue_add(&endpoint->unconfirmed, frame);
    endpoint->unsent = endpoint->unsent != NULL ? endpoint->unsent : frame;
    endpoint->wire->routes_due |= jaccl_rank_bit(endpoint->route.peer);
}

void jaccl_route_add(struct jaccl_endpoint *endpoint, const struct jaccl_header *header,
                     const void *payload) {
    struct jaccl_frame *frame = jaccl_frame_copy(header, payload);
    if (frame != NULL) {
        keep(endpoint, frame);
    } else {
        jaccl_world_fail_for_memory(endpoint->wire->world);
    }
}

static void *route_reserve(struct jaccl_link *route, uint32_t length, bool urgent) {
    struct jaccl_endpoint *endpoint = endpoint_of(route);
    (void)urgent;
    // Once the direct link works again, the route only finishes the frames that it has.
    if (endpoint->unconfirmed.length >= WINDOW_FRAMES || jaccl_endpoint_works(endpoint)) {
        return NULL;
    }
    if (endpoint->reserved == NULL || endpoint->reserved->header.length != length) {
        jaccl_free(endpoint->reserved);
        endpoint->reserved = jaccl_frame_allocate(length);
    }
    if (endpoint->reserved == NULL) {
        jaccl_world_fail_for_memory(endpoint->wire->world);
        return NULL;
    }
    return endpoint->reserved->payload;
}

// The step may still hold room on the route's first hop, so the frame leaves only at the flush.
static void route_commit(struct jaccl_link *route, const struct jaccl_header *header,
                         const void *payload) {
    struct jaccl_endpoint *endpoint = endpoint_of(route);
    struct jaccl_frame *frame = endpoint->reserved;
    JACCL_CHECK(frame != NULL && frame->header.length == header->length);
    if (payload != frame->payload) {
        jaccl_copy(frame->payload, payload, header->length, false);
    }
    frame->header = *header;
    endpoint->reserved = NULL;
    keep(endpoint, frame);
}

void jaccl_route_init(struct jaccl_wire *wire, unsigned peer) {
    static const struct jaccl_link_operations operations = {
        .reserve = route_reserve,
        .commit = route_commit,
    };
    struct jaccl_endpoint *endpoint = &wire->endpoints[peer];
    endpoint->wire = wire;
    endpoint->route.operations = &operations;
    endpoint->route.peer = peer;
    jaccl_text_append(endpoint->route.name, sizeof endpoint->route.name,
                      "the route between ranks %u and %u", wire->world->rank, peer);
}

void jaccl_route_clear(struct jaccl_endpoint *endpoint) {
    jaccl_queue_clear(&endpoint->unconfirmed);
    jaccl_free(endpoint->reserved);
    endpoint->unsent = endpoint->reserved = NULL;
}

void jaccl_route_flush(struct jaccl_wire *wire, struct jaccl_endpoint *endpoint) {
    JACCL_CHECK(jaccl_wire_is_locked(wire));
    uint64_t peer = jaccl_rank_bit(endpoint->route.peer);
    wire->routes_due &= ~peer;
    wire->routes_in_use |= peer;
    for (; endpoint->unsent != NULL; endpoint->unsent = endpoint->unsent->next) {
        struct jaccl_header header = jaccl_packet_header(endpoint, endpoint->unsent->header);
        jaccl_packet_pass(wire, &header, endpoint->unsent->payload);
    }
    if (endpoint->confirmation_due) {
        struct jaccl_header header = {.kind = JACCL_FRAME_CONFIRMATION};
        header.sequence = endpoint->accepted - endpoint->inbox.length;
        header = jaccl_packet_header(endpoint, header);
        endpoint->confirmation_due = false;
        endpoint->unconfirmed_by_us = 0;
        jaccl_packet_pass(wire, &header, NULL);
    }
    // Nothing is on its way now, so no frame on the direct link can overtake one.
    if (jaccl_endpoint_works(endpoint) && endpoint->unconfirmed.first == NULL) {
        endpoint->link = endpoint->direct;
        wire->routed &= ~peer;
    }
}

// False if the peer confirms a frame that was never sent.
static bool take_confirmation(struct jaccl_endpoint *endpoint, uint32_t sequence) {
    struct jaccl_queue *kept = &endpoint->unconfirmed;
    if (jaccl_sequence_is_before(endpoint->sent, sequence)) {
        return false;
    }
    while (kept->first != NULL &&
           jaccl_sequence_is_before(kept->first->header.sequence, sequence)) {
        endpoint->unsent = endpoint->unsent == kept->first ? kept->first->next : endpoint->unsent;
        jaccl_queue_drop_first(kept);
    }
    endpoint->wire->routes_due |= jaccl_rank_bit(endpoint->route.peer);
    return true;
}

// The receiver

void jaccl_route_release(struct jaccl_endpoint *endpoint) {
    JACCL_CHECK(endpoint->payload_is_in_inbox);
    jaccl_queue_drop_first(&endpoint->inbox);
    if (++endpoint->unconfirmed_by_us >= CONFIRMATION_BATCH || jaccl_endpoint_works(endpoint)) {
        jaccl_route_confirm_soon(endpoint);
    }
}

static bool take_attempt(struct jaccl_endpoint *endpoint, const struct jaccl_header *header,
                         const void *payload) {
    struct jaccl_attempt attempt;
    struct jaccl_attempt *heard = &endpoint->repair.heard;
    if (header->length != sizeof attempt) {
        return false;
    }
    memcpy(&attempt, payload, sizeof attempt);
    if (attempt.version > heard->version ||
        (attempt.version == heard->version && attempt.stage > heard->stage)) {
        *heard = attempt;
        jaccl_event_signal(&endpoint->wire->world->event);
    }
    return true;
}

static bool accept(struct jaccl_endpoint *endpoint, struct jaccl_header header,
                   const void *payload) {
    header.source = header.destination = header.wire = 0;
    if (header.kind == JACCL_FRAME_CONFIRMATION) {
        return take_confirmation(endpoint, header.sequence);
    }
    if (header.kind == JACCL_FRAME_REPAIR) {
        return take_attempt(endpoint, &header, payload);
    }
    if (!jaccl_header_is_numbered(&header)) {
        return false;
    }
    // A frame that comes twice may mean that a confirmation was lost. One that comes early will be
    // sent again, once its sender hears what became of those before it.
    if (header.sequence != endpoint->accepted) {
        jaccl_route_confirm_soon(endpoint);
    } else if (jaccl_queue_add_copy(&endpoint->inbox, &header, payload)) {
        endpoint->accepted++;
        endpoint->wire->inboxes |= jaccl_rank_bit(endpoint->route.peer);
        jaccl_traffic_count_received(&endpoint->traffic, &header);
    } else {
        jaccl_world_fail_for_memory(endpoint->wire->world);
    }
    return true;
}

// Every rank on the way

void jaccl_packet_dispatch(struct jaccl_wire *wire, unsigned hop, const struct jaccl_header *header,
                           const void *payload) {
    JACCL_CHECK(jaccl_wire_is_locked(wire) && jaccl_header_is_packet(header));
    if (hop != wire->world->rank) {
        jaccl_direct_post(wire, &wire->endpoints[hop], header, payload);
        return;
    }
    struct jaccl_endpoint *endpoint = &wire->endpoints[header->source];
    endpoint->heard = wire->stirred = true;
    if (endpoint->link == NULL || !accept(endpoint, *header, payload)) {
        jaccl_world_fail(wire->world, JACCL_LINK_FAILED,
                         jaccl_rank_bit(header->source) | jaccl_rank_bit(hop),
                         "%s delivered a frame that makes no sense", endpoint->route.name);
        return;
    }
    wire->routes_in_use |= jaccl_rank_bit(header->source);
}

void jaccl_packet_pass(struct jaccl_wire *wire, const struct jaccl_header *header,
                       const void *payload) {
    struct jaccl_world *world = wire->world;
    JACCL_CHECK(header->wire < world->wire_count && header->destination < world->size);
    if (header->kind != JACCL_FRAME_KEEP_ALIVE && header->kind != JACCL_FRAME_CONFIRMATION) {
        atomic_fetch_add_explicit(&world->packets, 1, memory_order_relaxed);
        jaccl_world_become_alert(world);
    }
    jaccl_lock_take(&world->map_lock);
    bool has_arrived = header->destination == world->rank;
    unsigned hop = has_arrived ? world->rank : world->map.next[world->rank][header->destination];
    struct jaccl_wire *onward = NULL;
    if (hop != JACCL_NO_HOP) {
        unsigned wanted = header->wire;
        onward =
            &world->wires[has_arrived ? wanted
                                      : jaccl_map_wire_to(&world->map, world->rank, hop, wanted)];
    }
    // A packet must not overtake the news in this wire's own mail.
    bool goes_now = onward == wire && wire->mail.first == NULL;
    if (onward != NULL && !goes_now) {
        jaccl_wire_mail(onward, hop, header, payload);
    }
    jaccl_lock_release(&world->map_lock);
    if (goes_now) {
        jaccl_packet_dispatch(wire, hop, header, payload);
    }
}
