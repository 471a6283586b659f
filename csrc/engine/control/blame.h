// Finds from the ranks' reports who is at fault, and words the error. It starts at the overdue call
// and follows whom each call waits for, until it comes to ranks that wait for nobody.
#ifndef JACCL_ENGINE_CONTROL_BLAME_H
#define JACCL_ENGINE_CONTROL_BLAME_H

#include "engine/core/world.h"

// Fills in `failure` if the reports so far settle it, which with `final` they must. A rank
// that is `quiet` may have reported, but does not answer now.
bool jaccl_blame(const struct jaccl_world *world, uint64_t reported, uint64_t quiet, bool final,
                 struct jaccl_failure *failure);

#endif
