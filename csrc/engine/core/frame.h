// Everything that ranks send each other is a frame: a header and a payload. A data frame carries a
// chunk of some call. Every other kind is a control message, which the engine acts on as soon as it
// arrives, whatever calls are in progress.
//
// A frame normally lives inside a link. The queues here hold the ones that cannot: those that came
// before their call, and those for which a link has no room yet.
#ifndef JACCL_ENGINE_CORE_FRAME_H
#define JACCL_ENGINE_CORE_FRAME_H

#include <stdalign.h>

#include "base/assert.h"
#include "links/link.h"

// These numbers travel between ranks.
enum jaccl_frame_kind {
    JACCL_FRAME_DATA,
    JACCL_FRAME_CREDIT,       // Reopens a stream's window when there is no data to carry the news.
    JACCL_FRAME_WAITING,      // Has the header of a collective that is waiting for the receiver.
    JACCL_FRAME_LEFT_GROUP,   // The sender has closed this stream's group.
    JACCL_FRAME_KEEP_ALIVE,   // Has the sender's latest call, if it has made one.
    JACCL_FRAME_REPORT,       // Has some rank's calls, for a diagnosis.
    JACCL_FRAME_ABORT,        // Has the world's jaccl_failure.
    JACCL_FRAME_GOODBYE,      // The sender has made its last call.
    JACCL_FRAME_GOODBYE_ACK,  // All that came before the goodbye has arrived.
    JACCL_FRAME_ANNOUNCEMENT, // Has the header of a message whose data waits at the sender.
    JACCL_FRAME_GRANT,        // Asks for that data.
    JACCL_FRAME_REFUND,       // Returns as many bytes as its signature says to the sender's budget.
    JACCL_FRAME_NEWS,         // Has a change to the map.
    JACCL_FRAME_CONFIRMATION, // The frames before its sequence number need not be kept.
    JACCL_FRAME_REPAIR,       // Has the sender's jaccl_attempt to rebuild this wire's cable.
    JACCL_FRAME_KIND_COUNT,
};

static inline bool jaccl_header_is_packet(const struct jaccl_header *header) {
    return header->source != header->destination;
}

// Tells whether a frame belongs to the sequence of the link that it is on. The others either pass
// through, or may be lost with a cable because they are also sent in other ways.
static inline bool jaccl_header_is_numbered(const struct jaccl_header *header) {
    const unsigned unnumbered = 1U << JACCL_FRAME_ABORT | 1U << JACCL_FRAME_NEWS |
                                1U << JACCL_FRAME_CONFIRMATION | 1U << JACCL_FRAME_REPAIR;
    return header->kind < JACCL_FRAME_KIND_COUNT && (unnumbered >> header->kind & 1U) == 0 &&
           !jaccl_header_is_packet(header);
}

// Sequence numbers wrap.
static inline bool jaccl_sequence_is_before(uint32_t one, uint32_t other) {
    return (int32_t)(one - other) < 0;
}

// A header's stream is twice the receiver's number for the group, plus one of these.
enum jaccl_stream_kind {
    JACCL_COLLECTIVES,
    JACCL_MESSAGES,
    JACCL_STREAM_KINDS,
};

static inline bool jaccl_header_is_message(const struct jaccl_header *header) {
    return header->stream % JACCL_STREAM_KINDS == JACCL_MESSAGES;
}

// Collectives count as having the tag 0.
static inline uint32_t jaccl_header_tag(const struct jaccl_header *header) {
    return jaccl_header_is_message(header) ? header->signature.tag : 0;
}

static_assert(sizeof(struct jaccl_failure) <= JACCL_MAX_URGENT_BYTES, "an abort always finds room");

// This is the payload of JACCL_FRAME_ANNOUNCEMENT.
struct jaccl_announcement {
    uint64_t cost_bytes;
    uint32_t stream; // This is the sender's own id for it.
    uint32_t zero;
};

struct jaccl_frame {
    struct jaccl_frame *next;
    struct jaccl_header header;
    unsigned hop; // A packet in a wire's mail goes on to this rank.
    alignas(16) char payload[];
};

struct jaccl_queue {
    struct jaccl_frame *first;
    struct jaccl_frame *last;
    unsigned length;
};

// Each gives NULL if there is no memory.
struct jaccl_frame *jaccl_frame_allocate(uint32_t length);
struct jaccl_frame *jaccl_frame_copy(const struct jaccl_header *header, const void *payload);

// These take the frame over.
void jaccl_queue_add(struct jaccl_queue *queue, struct jaccl_frame *frame);
void jaccl_queue_add_first(struct jaccl_queue *queue, struct jaccl_frame *frame);
// Tells whether there was memory for the copy.
bool jaccl_queue_add_copy(struct jaccl_queue *queue, const struct jaccl_header *header,
                          const void *payload);
void jaccl_queue_drop_first(struct jaccl_queue *queue);
void jaccl_queue_clear(struct jaccl_queue *queue);

#endif
