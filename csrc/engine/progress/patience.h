// When many threads make calls, two ranks are seldom in the same call at once. Nearly every call
// would then put its thread to sleep, and have its frames set aside. So the lowest rank of a call
// is patient: it waits for the call as it starts it, for long enough that its peers can wake the
// matching thread. Python does not switch threads meanwhile. The peers' other threads soon run out
// of calls that can end, and sleep. From then on, all ranks follow the lowest from one thread to
// the next.
//
// Patience is wasted on a peer that is busy or far away. So the time that it loses, compared
// with sleeping, counts as a debt. Too much debt ends patience until later calls have paid it off.
#ifndef JACCL_ENGINE_PROGRESS_PATIENCE_H
#define JACCL_ENGINE_PROGRESS_PATIENCE_H

#include "engine/core/call.h"

// Tells whether this rank should be patient with a call that it has just queued. Needs the first
// wire's lock.
bool jaccl_call_is_patient(const struct jaccl_call *call);

// Waits until the call is done, for a millisecond at most.
void jaccl_call_wait_patiently(struct jaccl_call *call);

#endif
