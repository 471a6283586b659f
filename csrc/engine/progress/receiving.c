#include "engine/progress/receiving.h"

#include "engine/core/mail.h"
#include "engine/progress/arrivals.h"
#include "engine/progress/control_messages.h"
#include "engine/progress/sending.h"

enum {
    // A peer that never stops sending must not keep a thread here.
    MAX_FRAMES_AT_ONCE = 1024,
};

static bool is_valid_packet(const struct jaccl_world *world, const struct jaccl_header *header) {
    return header->source < world->size && header->destination < world->size &&
           header->wire < world->wire_count && header->length <= world->max_payload_bytes;
}

// Deals with the frame at the head of the direct link unless it is the link's next, and tells
// whether it did.
static bool dispose_of(struct jaccl_wire *wire, struct jaccl_endpoint *endpoint,
                       const void *payload) {
    const struct jaccl_header *header = &endpoint->header;
    if (jaccl_header_is_numbered(header) && header->sequence == endpoint->accepted) {
        endpoint->accepted++;
        return false;
    }
    if (jaccl_header_is_numbered(header)) {
        // A frame that came too late has already been sent again on the route.
        if (!jaccl_sequence_is_before(header->sequence, endpoint->accepted)) {
            jaccl_endpoint_reject(wire, endpoint, "a frame out of sequence");
        }
    } else if (!jaccl_header_is_packet(header)) {
        jaccl_control_message_take(wire, endpoint, payload);
    } else if (!is_valid_packet(wire->world, header)) {
        jaccl_endpoint_reject(wire, endpoint, "a packet that makes no sense");
    } else if (jaccl_world_health(wire->world) != JACCL_FAILED) {
        jaccl_packet_pass(wire, header, payload);
        wire->stirred = true;
    }
    return true;
}

// Gives the payload of the link's oldest frame, whose header is then in `endpoint`, or NULL.
static const void *peek(struct jaccl_wire *wire, struct jaccl_endpoint *endpoint) {
    struct jaccl_link *direct = endpoint->direct;
    for (unsigned count = 0; count < MAX_FRAMES_AT_ONCE; count++) {
        endpoint->payload_is_in_inbox = endpoint->inbox.first != NULL;
        if (endpoint->payload_is_in_inbox) {
            endpoint->header = endpoint->inbox.first->header;
            return endpoint->inbox.first->payload;
        }
        wire->inboxes &= ~jaccl_rank_bit(endpoint->route.peer);
        if (!jaccl_endpoint_works(endpoint)) {
            break;
        }
        const void *payload = direct->operations->peek(direct, &endpoint->header);
        if (payload == NULL) {
            if (direct->failure.status != JACCL_OK) {
                jaccl_direct_check(wire, endpoint);
            }
            break;
        }
        endpoint->heard = true;
        jaccl_traffic_count_received(&endpoint->traffic, &endpoint->header);
        if (!dispose_of(wire, endpoint, payload)) {
            return payload;
        }
        direct->operations->release(direct);
    }
    return NULL;
}

bool jaccl_endpoint_look(struct jaccl_wire *wire, struct jaccl_endpoint *endpoint) {
    JACCL_CHECK(jaccl_wire_is_locked(wire));
    const struct jaccl_header *header = &endpoint->header;
    for (unsigned count = 0; endpoint->payload == NULL && count < MAX_FRAMES_AT_ONCE; count++) {
        const void *payload = peek(wire, endpoint);
        if (payload == NULL) {
            break;
        }
        // Credits count on arrival, since the frame that carries them may wait long for its call.
        if (header->credits != 0) {
            jaccl_credits_take(wire, endpoint);
        }
        if (header->kind == JACCL_FRAME_DATA) {
            endpoint->payload = payload;
        } else {
            jaccl_control_message_take(wire, endpoint, payload);
            jaccl_endpoint_release(endpoint);
        }
    }
    return endpoint->payload != NULL;
}

// Tells whether the collective's frame at the head has been copied or dropped. One that cannot be
// kept stays where it is, so that no call can mistake the next one for it.
static bool keep(struct jaccl_wire *wire, struct jaccl_endpoint *endpoint) {
    JACCL_CHECK(endpoint->payload != NULL && endpoint->header.kind == JACCL_FRAME_DATA);
    struct jaccl_group *group = jaccl_group_find(wire, endpoint->header.stream);
    if (group == NULL || jaccl_world_health(wire->world) == JACCL_FAILED) {
        return true;
    }
    struct jaccl_window *window = &group->wires[wire->index].peers[endpoint->link->peer].window;
    jaccl_compare_with_history(wire, endpoint);
    if (window->set_aside.length + window->owed >= JACCL_WINDOW_FRAMES) {
        jaccl_endpoint_reject(wire, endpoint, "more frames than the stream's window allows");
        return false;
    }
    if (!jaccl_queue_add_copy(&window->set_aside, &endpoint->header, endpoint->payload)) {
        jaccl_world_fail_for_memory(wire->world);
        return false;
    }
    return true;
}

bool jaccl_endpoint_set_aside(struct jaccl_wire *wire, struct jaccl_endpoint *endpoint) {
    if (!jaccl_endpoint_look(wire, endpoint)) {
        return false;
    }
    bool taken = jaccl_header_is_message(&endpoint->header)
                     ? jaccl_message_set_aside(wire, endpoint)
                     : keep(wire, endpoint);
    if (taken) {
        jaccl_endpoint_release(endpoint);
    }
    return taken;
}

static void drain(struct jaccl_wire *wire, uint64_t peers) {
    while (peers != 0) {
        struct jaccl_endpoint *endpoint = &wire->endpoints[jaccl_ranks_pop(&peers)];
        for (unsigned count = 0;
             count < MAX_FRAMES_AT_ONCE && jaccl_endpoint_set_aside(wire, endpoint); count++) {
        }
    }
}

void jaccl_wire_drain(struct jaccl_wire *wire) {
    drain(wire, wire->working);
    drain(wire, wire->inboxes); // Their frames arrive on the neighbours' links.
}

void jaccl_fail_for_leaver(struct jaccl_wire *wire, const struct jaccl_call *call, unsigned peer) {
    struct jaccl_call_info info = jaccl_call_info_of(call);
    struct jaccl_view view = jaccl_world_view(wire->world);
    // Only a goodbye on this very link shows that nothing which the peer sent was lost on the way.
    if ((view.stranded & jaccl_rank_bit(peer)) != 0 && !wire->endpoints[peer].has_goodbye) {
        jaccl_world_fail(wire->world, JACCL_PEER_LOST, jaccl_rank_bit(view.stranded_by),
                         "rank %u has exited, but it has to relay between ranks %u and %u for %s",
                         view.stranded_by, wire->world->rank, peer,
                         jaccl_call_describe(&info).text);
        return;
    }
    jaccl_world_fail(wire->world, JACCL_PEER_LOST, jaccl_rank_bit(peer),
                     "rank %u %s, but rank %u still needs it for %s", peer,
                     wire->ended & jaccl_rank_bit(peer) ? "closed its group or exited"
                                                        : "closed this subgroup",
                     wire->world->rank, jaccl_call_describe(&info).text);
}
