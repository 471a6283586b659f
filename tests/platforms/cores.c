// A thread notices that it shares its core, and changes core without changing the set that it may
// use. This is for Linux.
#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>

#include "base/platform.h"
#include "support/check.h"

#if defined(__linux__)

enum {
    MOVES = 100,
};

static cpu_set_t allowed_cores(void) {
    cpu_set_t cores;
    CHECK(sched_getaffinity(0, sizeof cores, &cores) == 0, "no affinity");
    return cores;
}

// Gives how many of the moves ended on another core.
static unsigned move_about(void) {
    cpu_set_t before = allowed_cores();
    unsigned changes = 0;
    for (unsigned move = 0; move < MOVES; move++) {
        int core = sched_getcpu();
        jaccl_thread_change_core();
        changes += sched_getcpu() != core;
        cpu_set_t after = allowed_cores();
        CHECK(CPU_EQUAL(&before, &after), "move %u changed the thread's cores", move);
    }
    return changes;
}

static void *spin(void *stop) {
    while (!atomic_load((atomic_bool *)stop)) {
        jaccl_pause();
    }
    return NULL;
}

// The rival inherits this thread's binding, and never sleeps, so the two must take turns.
static void share_the_core(void) {
    atomic_bool stop = false;
    pthread_t rival;
    CHECK(jaccl_thread_start(&rival, spin, &stop), "the rival did not start");
    long preemptions = jaccl_thread_preemptions();
    uint64_t deadline_ns = jaccl_clock_ns() + 10 * JACCL_SECOND;
    while (jaccl_thread_preemptions() == preemptions) {
        CHECK(jaccl_clock_ns() < deadline_ns, "losing the core was not counted");
    }
    atomic_store(&stop, true);
    jaccl_thread_join(rival);
}

int main(void) {
    // Linux is free to move the thread back at once, but seldom does.
    CHECK(move_about() > MOVES / 2, "the thread stayed where it was");

    cpu_set_t one;
    CPU_ZERO(&one);
    CPU_SET((size_t)sched_getcpu(), &one);
    CHECK(sched_setaffinity(0, sizeof one, &one) == 0, "the thread cannot be bound");
    CHECK(move_about() == 0, "a bound thread left its core");
    share_the_core();
    return puts("ok") < 0;
}

#endif
