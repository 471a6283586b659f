#include "links/rdma/monitor.h"

#include <unistd.h>

#include "base/memory.h"
#include "links/rdma/state.h"

// A pull puts the queue pairs in error, and the port may say that it is down only afterwards.
// Nobody has published how long afterwards, so this is a guess.
#define SETTLING_NS (100 * JACCL_MILLISECOND)
#define IDLE_NS (3600 * JACCL_SECOND)

// Closing waits in many short sleeps, so that a time in which the process was suspended counts as
// only one of them.
#define CLOSING_SLEEP_NS (20 * JACCL_MILLISECOND)
enum {
    CLOSING_SLEEPS = 50,
};

static bool port_is_up(struct jaccl_rdma_link *rdma) {
    enum jaccl_rdma_answer answer = jaccl_rdma_device_ask(&rdma->device);
    atomic_store(&rdma->monitor.found_unplugged, answer == JACCL_RDMA_DOWN);
    return answer == JACCL_RDMA_UP;
}

static void ask_driver(struct jaccl_rdma_link *rdma) {
    struct jaccl_rdma_device *device = &rdma->device;
    (void)port_is_up(rdma);
    for (unsigned index = 0; index < rdma->pair_count && !device->down; index++) {
        if (jaccl_rdma_queue_pair_is_in_error(&rdma->pairs[index], device)) {
            (void)port_is_up(rdma); // The cable may have been pulled just now.
            atomic_store(&rdma->monitor.found_error, true);
        }
    }
}

// Sets the device's `down` unless it is safe to release anything.
static void check_before_release(struct jaccl_rdma_link *rdma) {
    ask_driver(rdma);
    if (!rdma->device.down && atomic_load(&rdma->monitor.found_error)) {
        jaccl_sleep(SETTLING_NS);
        rdma->device.down = !port_is_up(rdma);
    }
}

void jaccl_rdma_monitor_release(struct jaccl_rdma_link *rdma) {
    struct jaccl_rdma_device *device = &rdma->device;
    if (device->domain != NULL) {
        check_before_release(rdma);
    }
    // A pull ends Thunderbolt's queue pairs, whereas other devices' may go on when the port is
    // back.
    bool pulled = device->down && device->port.link_layer == JACCL_VERBS_THUNDERBOLT;
    for (unsigned index = 0; index < JACCL_RDMA_PAIRS && !device->down; index++) {
        device->down = jaccl_rdma_queue_pair_destroy(&rdma->pairs[index], device) != 0;
    }
    // The other links get the pool's buffers back only if this one can never send them.
    if (pulled || !device->down) {
        jaccl_rdma_pool_let_go(rdma->pool, rdma->held_buffers);
    }
    rdma->held_buffers = 0;
    atomic_store(&rdma->monitor.found_error, false);
    jaccl_rdma_device_close(device);
}

void *jaccl_rdma_monitor_run(void *argument) {
    struct jaccl_rdma_link *rdma = argument;
    struct jaccl_rdma_monitor *monitor = &rdma->monitor;
    while (!atomic_load(&monitor->closing)) {
        if (atomic_load(&monitor->asked)) {
            ask_driver(rdma);
            atomic_store(&monitor->asked, false);
        }
        if (jaccl_rdma_monitor_is_busy(monitor)) {
            unsigned next = atomic_load(&monitor->stage) + 1;
            atomic_store(&monitor->stage, monitor->task(rdma) ? next : JACCL_RESTING);
        }
        jaccl_event_wait(&monitor->wake, IDLE_NS);
    }
    jaccl_rdma_monitor_release(rdma);
    jaccl_rdma_pool_release(rdma->pool);
    if (atomic_exchange(&monitor->one_side_done, true)) {
        jaccl_free(rdma);
    } else {
        jaccl_event_signal(&monitor->finished);
    }
    return NULL;
}

void jaccl_rdma_monitor_ask(struct jaccl_rdma_link *rdma) {
    if (!atomic_exchange(&rdma->monitor.asked, true)) {
        jaccl_event_signal(&rdma->monitor.wake);
    }
}

void jaccl_rdma_monitor_begin(struct jaccl_rdma_link *rdma, enum jaccl_repair_stage stage,
                              bool (*task)(struct jaccl_rdma_link *)) {
    JACCL_ASSERT(!rdma->usable && !jaccl_rdma_monitor_is_busy(&rdma->monitor));
    rdma->monitor.task = task;
    atomic_store(&rdma->monitor.stage, stage);
    jaccl_event_signal(&rdma->monitor.wake);
}

void jaccl_rdma_monitor_close(struct jaccl_link *link) {
    struct jaccl_rdma_link *rdma = jaccl_rdma_of(link);
    struct jaccl_rdma_monitor *monitor = &rdma->monitor;
    if (rdma->process != getpid()) {
        // A forked child has no monitor, and must not touch its parent's device.
        rdma->device.down = true;
        if (!jaccl_rdma_monitor_is_busy(monitor)) {
            jaccl_rdma_device_close(&rdma->device); // A task may have unmapped the slab already.
        }
        jaccl_rdma_pool_release(rdma->pool);
        jaccl_free(rdma);
        return;
    }
    atomic_store(&monitor->closing, true);
    jaccl_event_signal(&monitor->wake);
    for (unsigned sleeps = 0; sleeps < CLOSING_SLEEPS && !monitor->one_side_done; sleeps++) {
        jaccl_event_wait(&monitor->finished, CLOSING_SLEEP_NS);
    }
    pthread_t thread = monitor->thread;
    if (atomic_exchange(&monitor->one_side_done, true)) {
        jaccl_thread_join(thread);
        jaccl_free(rdma);
    } else {
        (void)pthread_detach(thread); // It fails only for a thread that was joined or detached.
    }
}
