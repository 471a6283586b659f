// Sends the frames that no step sends: control messages, and packets. These cannot wait for their
// next attempt as a step does, so an endpoint keeps them until there is room. Each function needs
// the wire's lock, and records a failure in the world.
#ifndef JACCL_ENGINE_PROGRESS_SENDING_H
#define JACCL_ENGINE_PROGRESS_SENDING_H

#include "engine/core/world.h"

// Commits the frame that has been reserved on `link`, and gives it its number if it takes one.
static inline void jaccl_link_commit(struct jaccl_wire *wire, struct jaccl_endpoint *endpoint,
                                     struct jaccl_link *link, struct jaccl_header *header,
                                     const void *payload) {
    JACCL_CHECK(jaccl_wire_is_locked(wire));
    if (jaccl_header_is_numbered(header)) {
        JACCL_CHECK(link == endpoint->link);
        header->sequence = endpoint->sent++;
        header->has_sequence = true;
    }
    link->operations->commit(link, header, payload);
    if (header->kind == JACCL_FRAME_DATA) {
        endpoint->traffic.frames_sent++;
        endpoint->traffic.bytes_sent += header->length;
    }
    if (link->needs_pump || link->failure.status != JACCL_OK) {
        wire->backlog |= wire->working & jaccl_rank_bit(link->peer);
    }
}

// Sends a frame on `link` if there is room now, and tells whether there was.
bool jaccl_link_offer(struct jaccl_wire *wire, struct jaccl_endpoint *endpoint,
                      struct jaccl_link *link, const struct jaccl_header *header,
                      const void *payload);

// Sends a numbered control message, by whatever carries the link, after those before it.
void jaccl_endpoint_post(struct jaccl_wire *wire, struct jaccl_endpoint *endpoint,
                         const struct jaccl_header *header, const void *payload);

// Sends a frame on the direct link as soon as there is room, or drops it if that link is not in
// use.
void jaccl_direct_post(struct jaccl_wire *wire, struct jaccl_endpoint *endpoint,
                       const struct jaccl_header *header, const void *payload);

// Pushes out what waits for the direct link, and tells whether all of it has left.
bool jaccl_direct_flush(struct jaccl_wire *wire, struct jaccl_endpoint *endpoint, bool thorough);

// Acts on a failure of the direct link, if it has one. That becomes news if there may be a way
// round it or the peer was leaving, and otherwise fails the world.
void jaccl_direct_check(struct jaccl_wire *wire, struct jaccl_endpoint *endpoint);

// Fails the world over a frame that no rank of this version would send.
void jaccl_endpoint_reject(struct jaccl_wire *wire, struct jaccl_endpoint *endpoint,
                           const char *what);

#endif
