// Notices are the frames that are not data. They travel outside the streams' windows, and are
// acted on as soon as they reach the head of a link.
#ifndef JACCL_ENGINE_NOTICE_H
#define JACCL_ENGINE_NOTICE_H

#include "engine/port.h"

struct jaccl_world;

// Both act on the frame whose header is in `port`, and need the wire's lock.
void jaccl_notice_handle(struct jaccl_wire *wire, struct jaccl_port *port, const void *payload);

// Fails the world if this rank has made the frame's call too, but differently. That catches
// ranks that never read each other's frames, such as two roots of one broadcast.
void jaccl_notice_compare_call(struct jaccl_wire *wire, struct jaccl_port *port);

// Tells each peer of the world's failure, once. Takes the locks itself.
void jaccl_notice_failure(struct jaccl_world *world);

#endif
