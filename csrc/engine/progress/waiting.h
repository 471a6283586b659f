// The only code that waits for a call. It needs no deadline of its own, since the watchdog fails
// the world when one passes, and that ends every call.
//
// A wait has three ages. At first the thread keeps its core and polls. While the wait is young it
// takes short sleeps, so that a pipeline stage still wakes within microseconds of its data. After
// that its sleeps grow, until waiting costs next to nothing. Where a link can block until data
// comes, the thread sleeps in the link, and wakes at once at any age. Among many waiting threads,
// the one that drives also sleeps for as long as other threads' calls keep ending.
#ifndef JACCL_ENGINE_PROGRESS_WAITING_H
#define JACCL_ENGINE_PROGRESS_WAITING_H

#include "engine/core/call.h"

// Waits until the call is done, or for `duration_ns`, and tells which.
bool jaccl_call_wait(struct jaccl_call *call, uint64_t duration_ns);

// This is a wire's thread, which is given the wire.
void *jaccl_wire_run(void *argument);

#endif
