// macOS and Linux differ in their clocks, and in how a thread sleeps and is woken. This module
// gives those one form, so that the engine and the links need no #ifdef, and so that the simulator
// can replace them. Times are in nanoseconds, and every sleep has a limit.
#ifndef JACCL_BASE_PLATFORM_H
#define JACCL_BASE_PLATFORM_H

#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define JACCL_MICROSECOND UINT64_C(1000)
#define JACCL_MILLISECOND UINT64_C(1000000)
#define JACCL_SECOND UINT64_C(1000000000)
#define JACCL_FOREVER UINT64_MAX

// This clock never goes back, and is the same in every process of a machine.
uint64_t jaccl_clock_ns(void);
size_t jaccl_page_bytes(void);

// Gives how much of the time between two readings of the clock counts as running time, for a thread
// that reads it several times a second. A longer gap means that the process was suspended.
static inline uint64_t jaccl_running_ns(uint64_t gap_ns) {
    return gap_ns < 250 * JACCL_MILLISECOND ? gap_ns : 250 * JACCL_MILLISECOND;
}

// Tells the processor that this thread is polling.
static inline void jaccl_relax(void) {
#if defined(JACCL_SIMULATED)
    void jaccl_relax_simulated(void);
    jaccl_relax_simulated();
#elif defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
}

void jaccl_yield(void);
void jaccl_sleep(uint64_t duration_ns);

// Waits a moment without giving up the core for long. Linux yields, which lets a peer that shares
// the core run. macOS does not, since a yield there lowers the thread's priority for up to 10 ms.
static inline void jaccl_pause(void) {
#if defined(__APPLE__)
    jaccl_relax();
#else
    jaccl_yield();
#endif
}

// The first sleeps while a word holds `value`, until the second is called on it or the time is up.
// It may also return early. Waking a word that has been freed does no harm.
void jaccl_address_wait(_Atomic uint32_t *word, uint32_t value, uint64_t timeout_ns);
void jaccl_address_wake(_Atomic uint32_t *word);

struct jaccl_mutex {
    pthread_mutex_t mutex;
};

bool jaccl_mutex_init(struct jaccl_mutex *mutex);
void jaccl_mutex_lock(struct jaccl_mutex *mutex);
void jaccl_mutex_unlock(struct jaccl_mutex *mutex);
void jaccl_mutex_destroy(struct jaccl_mutex *mutex);

// An event wakes the threads that sleep on it, and a signal that comes first is kept. It starts as
// zeros and holds no resource, so it is neither made nor destroyed.
struct jaccl_event {
    _Atomic uint32_t state;
};

enum {
    JACCL_QUIET,
    JACCL_SLEPT_ON,
    JACCL_SIGNALLED,
};

// Whoever sees the signal may free the event at once.
static inline void jaccl_event_signal(struct jaccl_event *event) {
    if (atomic_exchange(&event->state, JACCL_SIGNALLED) == JACCL_SLEPT_ON) {
        jaccl_address_wake(&event->state);
    }
}

// Sleeps unless there is a signal, and leaves the signal for other threads to see.
static inline void jaccl_event_await(struct jaccl_event *event, uint64_t timeout_ns) {
    uint32_t state = JACCL_QUIET;
    (void)atomic_compare_exchange_strong(&event->state, &state, JACCL_SLEPT_ON);
    if (state != JACCL_SIGNALLED && timeout_ns > 0) {
        jaccl_address_wait(&event->state, JACCL_SLEPT_ON, timeout_ns);
    }
}

// This takes the signal away, so only one thread may use it.
static inline void jaccl_event_wait(struct jaccl_event *event, uint64_t timeout_ns) {
    jaccl_event_await(event, timeout_ns);
    (void)atomic_exchange(&event->state, JACCL_QUIET); // Acquires what a late signal released.
}

// The new thread blocks signals, so that Ctrl-C reaches Python's own threads. On macOS it has a
// quality of service that keeps it on the performance cores.
bool jaccl_thread_start(pthread_t *thread, void *(*run)(void *), void *argument);
void jaccl_thread_join(pthread_t thread);

#endif
