// A thread changes its core without changing the set of cores that it may use. This is for Linux.
#include <sched.h>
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

int main(void) {
    long preemptions = jaccl_thread_preemptions();
    // Linux is free to move the thread back at once, but seldom does.
    CHECK(move_about() > MOVES / 2, "the thread stayed where it was");
    CHECK(jaccl_thread_preemptions() > preemptions, "losing a core was not counted");

    cpu_set_t one;
    CPU_ZERO(&one);
    CPU_SET((size_t)sched_getcpu(), &one);
    CHECK(sched_setaffinity(0, sizeof one, &one) == 0, "the thread cannot be bound");
    CHECK(move_about() == 0, "a bound thread left its core");
    return puts("ok") < 0;
}

#endif
