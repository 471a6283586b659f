// The streams and windows of messages whose tag is not 0. A program may use any number of tags over
// time, so each gets an entry when it is first used, and loses it some time after it falls idle.
//
// The two ends forget a tag at different times. Such messages therefore carry no number, and each
// frame's credit goes back at once. All the tags between two ranks also share one allowance of
// early data, since a window for each would put no bound on the total.
#ifndef JACCL_ENGINE_CORE_TAGS_H
#define JACCL_ENGINE_CORE_TAGS_H

#include "engine/core/stream.h"

enum {
    // A rank may have calls in progress on this many tagged streams.
    JACCL_MAX_TAGS_IN_USE = 4096,
    // A group's tagged frames that were sent over one link, and not yet used, may count this much.
    JACCL_EARLY_BYTES = 64 * 1024 * 1024,
    // The last of that is kept for the oldest send. Younger ones could otherwise take it all, and
    // keep back the message that the peer wants first.
    JACCL_KEPT_EARLY_BYTES = 2 * 1024 * 1024,
    // A frame counts as at least this, which bounds the number of entries too.
    JACCL_LEAST_EARLY_BYTES = 8 * 1024,
};

static inline uint32_t jaccl_early_bytes(uint32_t length) {
    return length > JACCL_LEAST_EARLY_BYTES ? length : JACCL_LEAST_EARLY_BYTES;
}

// Only the first wire's entry uses the streams, since they span all wires.
struct jaccl_tag {
    struct jaccl_tag *next;
    unsigned peer;
    uint32_t value;
    struct jaccl_window window;
    struct jaccl_stream sends;
    struct jaccl_stream receives;
};

// One group's tags on one wire, whose lock guards them. The table starts as zeros.
struct jaccl_tags {
    struct jaccl_tag **buckets;
    uint32_t bytes_unreturned[JACCL_MAX_RANKS]; // Both count early bytes, by world rank.
    uint32_t bytes_set_aside[JACCL_MAX_RANKS];
};

// Gives NULL if the tag has no entry.
struct jaccl_tag *jaccl_tags_find(const struct jaccl_tags *tags, unsigned peer, uint32_t value);

// Makes the entry if need be, which may free idle ones. Gives NULL if there is no memory.
struct jaccl_tag *jaccl_tags_get(struct jaccl_tags *tags, unsigned peer, uint32_t value);

// Frees every entry. No call may be using one.
void jaccl_tags_clear(struct jaccl_tags *tags);

#endif
