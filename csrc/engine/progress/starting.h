// A call starts by joining the first wire's queue. A small one is also driven for a few
// microseconds, which is often enough, and then its caller never has to wait.
#ifndef JACCL_ENGINE_PROGRESS_STARTING_H
#define JACCL_ENGINE_PROGRESS_STARTING_H

#include "engine/core/call.h"

// Any status but JACCL_OK means that the call was not started.
enum jaccl_status jaccl_call_start(struct jaccl_call *call);

#endif
