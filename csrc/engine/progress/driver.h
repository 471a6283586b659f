// Driving a wire means giving each of its parts a turn, again and again, and clearing away whatever
// frames are in their way. A function that is given a wire needs its lock, and does not block.
#ifndef JACCL_ENGINE_PROGRESS_DRIVER_H
#define JACCL_ENGINE_PROGRESS_DRIVER_H

#include "engine/core/call.h"

// Makes one pass over the parts, and tells whether anything moved. In a failed world it ends them.
bool jaccl_wire_advance(struct jaccl_wire *wire);

void jaccl_wire_end_parts(struct jaccl_wire *wire, enum jaccl_status status);

// Advances until `call` (if any) is done, the lock is wanted, a fair number of passes is over, or
// nothing has moved `spins` times in a row. Tells whether anything moved.
bool jaccl_wire_drive(struct jaccl_wire *wire, const struct jaccl_call *call, unsigned spins);

// Each look goes through every part, so more parts get fewer looks in the same time.
static inline unsigned jaccl_wire_spins(const struct jaccl_wire *wire) {
    unsigned spins = wire->world->spins;
    return wire->part_count > 1 ? spins / wire->part_count : spins;
}

#endif
