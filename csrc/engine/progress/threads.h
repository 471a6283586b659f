// Three kinds of thread drive a wire.
//
// A caller that starts a small call drives the first wire for a few microseconds, which is often
// enough. A caller that waits polls the first wire until its call ends. The wire's own thread does
// the rest: background calls, the other parts of a large call, and relaying.
//
// A waiting caller first spins, by default until the wire has been idle for 2 ms. Meanwhile it also
// polls its call's other wires, if the plan found that quicker than waking their threads. Only the
// latest caller to come spins, and it drives for all. The others sleep for 20 us for each sleeper,
// and then take its place or make one pass if it has stopped. After 250 ms the sleeps grow, up to
// 5 ms. Whoever ends a call wakes its sleepers.
//
// No wait needs a deadline of its own, since the watchdog fails the world when one passes, and that
// ends every call.
#ifndef JACCL_ENGINE_PROGRESS_THREADS_H
#define JACCL_ENGINE_PROGRESS_THREADS_H

#include "engine/core/call.h"

// Any status but JACCL_OK means that the call was not started.
enum jaccl_status jaccl_call_start(struct jaccl_call *call);

// Waits until the call is done, or for `duration_ns`, and tells which.
bool jaccl_call_wait(struct jaccl_call *call, uint64_t duration_ns);

// This is a wire's thread, which is given the wire.
void *jaccl_wire_run(void *argument);

#endif
