#include "engine/progress/sending.h"

#include "engine/core/mail.h"
#include "engine/progress/route.h"

void jaccl_direct_check(struct jaccl_wire *wire, struct jaccl_endpoint *endpoint) {
    JACCL_CHECK(jaccl_wire_is_locked(wire) && endpoint->direct != NULL);
    struct jaccl_world *world = wire->world;
    const struct jaccl_link *direct = endpoint->direct;
    const struct jaccl_failure *failure = &direct->failure;
    if (failure->status == JACCL_OK) {
        return;
    }
    // A peer that has this rank's goodbye need not wait for it to read the answer.
    bool parting =
        (atomic_load(&world->goodbyes) & jaccl_rank_bit(direct->peer)) != 0 ||
        ((wire->ended | jaccl_world_view(world).left) & jaccl_rank_bit(direct->peer)) != 0 ||
        endpoint->sent_goodbye;
    if (failure->status == JACCL_PEER_LOST && parting) {
        jaccl_world_tell_departure(world, direct->peer, JACCL_GONE);
    } else if (failure->status == JACCL_LINK_FAILED &&
               (direct->operations->recall != NULL || !jaccl_wire_carries_data(wire))) {
        struct jaccl_news news = jaccl_wire_cable_news(wire, direct->peer);
        bool repairable = direct->operations->renew && failure->cable.kind != JACCL_PORT_DOWN;
        news.version = jaccl_cable_next(endpoint->cable_version,
                                        repairable ? JACCL_CABLE_BROKEN : JACCL_CABLE_OUT);
        news.value = failure->cable.kind;
        jaccl_world_tell(world, &news);
    } else {
        jaccl_world_adopt_failure(world, failure);
    }
}

void jaccl_endpoint_reject(struct jaccl_wire *wire, struct jaccl_endpoint *endpoint,
                           const char *what) {
    uint64_t ends = jaccl_rank_bit(wire->world->rank) | jaccl_rank_bit(endpoint->link->peer);
    jaccl_world_fail(wire->world, JACCL_LINK_FAILED, ends, "%s delivered %s", endpoint->link->name,
                     what);
}

bool jaccl_link_offer(struct jaccl_wire *wire, struct jaccl_endpoint *endpoint,
                      struct jaccl_link *link, const struct jaccl_header *header,
                      const void *payload) {
    bool urgent = !jaccl_header_is_packet(header) &&
                  (header->kind == JACCL_FRAME_ABORT || header->kind == JACCL_FRAME_GOODBYE);
    void *room = link->operations->reserve(link, header->length, urgent);
    if (room != NULL) {
        struct jaccl_header copy = *header;
        jaccl_link_commit(wire, endpoint, link, &copy, header->length > 0 ? payload : room);
    }
    return room != NULL;
}

void jaccl_direct_post(struct jaccl_wire *wire, struct jaccl_endpoint *endpoint,
                       const struct jaccl_header *header, const void *payload) {
    JACCL_CHECK(jaccl_wire_is_locked(wire));
    if (!jaccl_endpoint_works(endpoint) || endpoint->sent_abort ||
        (endpoint->outbox.first == NULL &&
         jaccl_link_offer(wire, endpoint, endpoint->direct, header, payload))) {
        return;
    }
    if (jaccl_queue_add_copy(&endpoint->outbox, header, payload)) {
        wire->backlog |= jaccl_rank_bit(endpoint->route.peer);
    } else {
        jaccl_world_fail_for_memory(wire->world);
    }
}

void jaccl_endpoint_post(struct jaccl_wire *wire, struct jaccl_endpoint *endpoint,
                         const struct jaccl_header *header, const void *payload) {
    JACCL_CHECK(jaccl_header_is_numbered(header) && header->kind != JACCL_FRAME_DATA);
    if (endpoint->link == endpoint->direct) {
        jaccl_direct_post(wire, endpoint, header, payload);
    } else if (jaccl_world_health(wire->world) != JACCL_FAILED) {
        struct jaccl_header numbered = *header;
        numbered.sequence = endpoint->sent++;
        jaccl_route_add(endpoint, &numbered, payload);
    }
}

bool jaccl_direct_flush(struct jaccl_wire *wire, struct jaccl_endpoint *endpoint, bool thorough) {
    struct jaccl_link *link = endpoint->direct;
    struct jaccl_queue *outbox = &endpoint->outbox;
    JACCL_CHECK(jaccl_wire_is_locked(wire) && jaccl_endpoint_works(endpoint));
    bool gives_way = endpoint->step_wants_room && !endpoint->step_sent_last;
    endpoint->step_wants_room = false;
    while (outbox->first != NULL && !gives_way &&
           jaccl_link_offer(wire, endpoint, link, &outbox->first->header, outbox->first->payload)) {
        jaccl_queue_drop_first(outbox);
        endpoint->step_sent_last = false;
    }
    bool flushed = link->operations->pump(link, thorough) && outbox->first == NULL;
    jaccl_direct_check(wire, endpoint);
    bool pending = link->needs_pump || outbox->first != NULL;
    wire->backlog &= ~jaccl_rank_bit(link->peer);
    if (pending && link->failure.status == JACCL_OK) {
        wire->backlog |= jaccl_rank_bit(link->peer);
    }
    return flushed;
}
