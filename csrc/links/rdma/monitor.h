// Posting and polling stay in user space, but every other verb enters the kernel, where a wedged
// driver can block it for ever. So each link has a thread of its own, the monitor, which makes
// those calls once the link is connected. It asks about a link that has gone quiet, renews one
// that has failed, and releases the link's objects at the end. The link never waits for an answer:
// it reads the latest from an atomic.
#ifndef JACCL_LINKS_RDMA_MONITOR_H
#define JACCL_LINKS_RDMA_MONITOR_H

#include <stdatomic.h>

#include "base/platform.h"
#include "links/link.h"

struct jaccl_rdma_link;

struct jaccl_rdma_monitor {
    pthread_t thread;
    struct jaccl_event wake;     // The monitor sleeps on this.
    struct jaccl_event finished; // The closing thread sleeps on this.
    atomic_bool asked;           // A question has been put and is not yet answered.
    atomic_bool found_error;     // A queue pair is in its error state, or behaves so.
    atomic_bool found_unplugged; // The latest answer about the port was that it is down.
    bool (*task)(struct jaccl_rdma_link *rdma);
    // While this is JACCL_OPENING or JACCL_CONNECTING, the monitor runs the task, and owns the
    // device and the queue pairs. It then sets the next stage, or JACCL_RESTING if the task failed.
    atomic_uint stage;
    atomic_bool closing;
    // The monitor sets this when it has released everything, and the closing thread when it stops
    // waiting for that. Whichever of the two comes second frees the link.
    atomic_bool one_side_done;
};

// This is the thread, which is given the link.
void *jaccl_rdma_monitor_run(void *argument);

static inline bool jaccl_rdma_monitor_is_busy(struct jaccl_rdma_monitor *monitor) {
    unsigned stage = atomic_load(&monitor->stage);
    return stage == JACCL_OPENING || stage == JACCL_CONNECTING;
}

// Has the monitor ask the driver about the link. The answers appear above, and in the device's
// `down`.
void jaccl_rdma_monitor_ask(struct jaccl_rdma_link *rdma);

// Has the monitor run a task that tells whether it succeeded. There is one task at a time.
void jaccl_rdma_monitor_begin(struct jaccl_rdma_link *rdma, enum jaccl_repair_stage stage,
                              bool (*task)(struct jaccl_rdma_link *));

// For a task. Releases the queue pairs and the device if that is safe, and otherwise leaves them.
void jaccl_rdma_monitor_release(struct jaccl_rdma_link *rdma);

// Releases the link's objects and frees it. If the driver takes more than a second, this returns,
// and the monitor finishes the work whenever the driver lets it.
void jaccl_rdma_monitor_close(struct jaccl_link *link);

#endif
