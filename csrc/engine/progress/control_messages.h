// Control messages are the frames that are not data. They travel outside the streams' windows, and
// are acted on as soon as they reach the head of a link. Acting mostly means recording what one
// says, for the executor or the watchdog to find.
#ifndef JACCL_ENGINE_PROGRESS_CONTROL_MESSAGES_H
#define JACCL_ENGINE_PROGRESS_CONTROL_MESSAGES_H

#include "engine/core/world.h"

// These act on the frame whose header is in `endpoint`, and need the wire's lock.
void jaccl_control_message_take(struct jaccl_wire *wire, struct jaccl_endpoint *endpoint,
                                const void *payload);
void jaccl_credits_take(struct jaccl_wire *wire, struct jaccl_endpoint *endpoint);

// Fails the world if this rank has made the frame's call too, but differently. That catches ranks
// that never read each other's frames, such as two roots of one broadcast.
void jaccl_compare_with_history(struct jaccl_wire *wire, const struct jaccl_endpoint *endpoint);

#endif
