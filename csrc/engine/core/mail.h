// Each wire has a lock of its own, but a packet may have to go on over another wire, and news goes
// out on all of them. Such frames are left in that wire's mail, for whoever drives it next. The
// map's lock guards the map and all mail. It is the last lock to be taken, so any wire may take it.
//
// News is mailed in the same hold of that lock in which it is learnt. So on every cable it goes
// ahead of each packet whose path was chosen with it, and no relay knows less than the packet's
// sender did.
#ifndef JACCL_ENGINE_CORE_MAIL_H
#define JACCL_ENGINE_CORE_MAIL_H

#include "engine/core/world.h"

// Takes in news, from this rank or another, and passes it on if it is new.
void jaccl_world_tell(struct jaccl_world *world, const struct jaccl_news *news);
void jaccl_world_tell_departure(struct jaccl_world *world, unsigned rank,
                                enum jaccl_departure departure);

// Leaves a copy of a frame for a wire. A packet goes on to `hop`, which may be this rank. It needs
// the map's lock, and wakes a thread to read the mail.
void jaccl_wire_mail(struct jaccl_wire *wire, unsigned hop, const struct jaccl_header *header,
                     const void *payload);

// These take the map's lock themselves.
struct jaccl_view jaccl_world_view(struct jaccl_world *world);
struct jaccl_news jaccl_wire_cable_news(struct jaccl_wire *wire, unsigned peer);

// Leaves a line for the program's log, which the engine cannot write itself.
void jaccl_world_notify(struct jaccl_world *world, bool is_warning, const char *format, ...)
    JACCL_PRINTF(3, 4);

#endif
