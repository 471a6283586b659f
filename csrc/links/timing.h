// Times a link for `jaccl doctor`, which works out the cost model's constants from the results. The
// loop is in C because a frame takes less time than a call from Python does.
#ifndef JACCL_LINKS_TIMING_H
#define JACCL_LINKS_TIMING_H

#include "links/link.h"

// A move sends or receives one frame.
struct jaccl_move {
    int64_t length;    // A frame of this many bytes is sent. If it is negative, one is received.
    uint64_t tried_ns; // The attempt that succeeded began and ended at these times.
    uint64_t done_ns;
};

// Makes the moves in order, on a link that no world has taken over, and notes their times. Gives
// false if the link has failed, which it does once a move has waited for `patience_ns`.
bool jaccl_link_time(struct jaccl_link *link, struct jaccl_move *moves, size_t count,
                     const void *payload, uint64_t patience_ns);

#endif
