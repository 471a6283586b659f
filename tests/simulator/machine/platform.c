// This takes the place of base/platform.c and of the locks, and of the few functions of the C
// library by which the emulator and the links tell threads and processes apart.
#define JACCL_SIMULATED 1 // The linter does not get this from the Makefile.

#include "base/platform.h"

#include <errno.h>
#include <math.h>
#include <sys/types.h>

#include "base/lock.h"
#include "simulator/machine/machine.h"
#include "simulator/machine/steps.h"

enum {
    // This is Apple silicon's.
    PAGE_BYTES = 16384,
    FIRST_PROCESS = 1000,
};

uint64_t jaccl_clock_ns(void) {
    sim_step();
    return (uint64_t)sim_now();
}

size_t jaccl_page_bytes(void) {
    return PAGE_BYTES;
}

static void spin(double time, double longest) {
    if (longest > 0) {
        sim_rest(time, NULL, longest);
    } else {
        sim_spend(SIM_WAITING, time);
    }
}

void jaccl_relax_simulated(void) {
    spin(sim_costs.relax, sim_scheduling.longest_spin);
}

void jaccl_yield(void) {
    spin(sim_costs.yield, sim_scheduling.longest_oversleep);
}

void jaccl_sleep(uint64_t duration_ns) {
    sim_rest((double)duration_ns, NULL, sim_scheduling.longest_oversleep);
}

void jaccl_address_wait(_Atomic uint32_t *word, uint32_t value, uint64_t timeout_ns) {
    if (atomic_load(word) == value) {
        sim_rest((double)timeout_ns, (const void *)word, sim_scheduling.longest_oversleep);
    }
}

void jaccl_address_wake(_Atomic uint32_t *word) {
    sim_step();
    sim_wake((const void *)word, sim_costs.wake);
}

// Locks

bool jaccl_lock_try(struct jaccl_lock *lock) {
    sim_step();
    if (lock->holder != 0) {
        return false;
    }
    lock->holder = sim_thread();
    return true;
}

bool jaccl_lock_is_held(const struct jaccl_lock *lock) {
    return lock->holder == sim_thread();
}

void jaccl_lock_release(struct jaccl_lock *lock) {
    JACCL_ASSERT(jaccl_lock_is_held(lock));
    sim_step();
    bool awaited = lock->awaited;
    *lock = (struct jaccl_lock){0};
    if (awaited) {
        sim_wake(lock, sim_costs.yield);
    }
    sim_step();
}

void jaccl_lock_await(struct jaccl_lock *lock) {
    JACCL_ASSERT(!jaccl_lock_is_held(lock));
    while (!jaccl_lock_try(lock)) {
        lock->awaited = true;
        sim_sleep(INFINITY, lock);
    }
}

// Threads and processes

bool jaccl_thread_start(pthread_t *thread, void *(*run)(void *), void *argument) {
    *thread = sim_thread_start(sim_host(), run, argument);
    sim_step();
    return true;
}

void jaccl_thread_join(pthread_t thread) {
    sim_thread_join((unsigned)thread);
}

int SUBSTITUTE(pthread_detach)(pthread_t thread) {
    (void)thread;
    return 0;
}

pthread_t SUBSTITUTE(pthread_self)(void) {
    return sim_thread();
}

// No simulated process forks.
int SUBSTITUTE(pthread_atfork)(void (*before)(void), void (*parent)(void), void (*child)(void)) {
    (void)before, (void)parent, (void)child;
    return 0;
}

pid_t SUBSTITUTE(getpid)(void) {
    return FIRST_PROCESS + (pid_t)sim_host();
}

// The emulator asks in this way whether a process is alive.
int SUBSTITUTE(kill)(pid_t process, int signal) {
    JACCL_ASSERT(signal == 0);
    errno = ESRCH;
    return sim_host_is_dead((unsigned)(process - FIRST_PROCESS)) ? -1 : 0;
}
