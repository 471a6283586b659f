// Closing a link discards whatever it has not delivered, so a rank leaves in stages. It lets its
// calls finish. It says goodbye on each link and waits for the answers, which the peers' watchdogs
// give without their programs' help, and which show that all that it sent has arrived. It tells
// every rank that it has left, and goes on relaying until each path through it has lost an end.
// Last it tells that it is gone. A failed world skips all of this, and only passes on its failure.
#ifndef JACCL_ENGINE_CONTROL_SHUTDOWN_H
#define JACCL_ENGINE_CONTROL_SHUTDOWN_H

#include "engine/control/tick.h"
#include "engine/core/world.h"

enum jaccl_stage {
    JACCL_FINISHING_CALLS,
    JACCL_SAYING_GOODBYE,
    JACCL_RELAYING,
    JACCL_FLUSHING,
};

// This starts as zeros, and belongs to the watchdog.
struct jaccl_shutdown {
    enum jaccl_stage stage;
    uint64_t since_ns; // The stage began then, or a call last moved.
};

// Takes the shutdown one stage further if it can, and tells whether the links may be closed.
bool jaccl_shutdown_continue(struct jaccl_world *world, struct jaccl_shutdown *shutdown,
                             const struct jaccl_tick *tick);

// Tells each neighbour of the world's failure, once. This takes the locks itself.
void jaccl_world_announce_failure(struct jaccl_world *world);

// Stops the wires' threads, closes the links and sets `links_closed`.
void jaccl_world_close_links(struct jaccl_world *world);

#endif
