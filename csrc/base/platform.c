#include "base/platform.h"

#include <assert.h>
#include <errno.h>
#include <sched.h>
#include <signal.h>
#include <time.h>
#include <unistd.h>

#if defined(__APPLE__)
#include <pthread/qos.h>
#else
#include <linux/futex.h>
#include <sys/syscall.h>
#endif

// This is for calls that can fail only through a bug of ours, such as a corrupted mutex.
static void expect_success(int result) {
    assert(result == 0);
    (void)result;
}

static struct timespec to_timespec(uint64_t time_ns) {
    return (struct timespec){
        .tv_sec = (time_t)(time_ns / JACCL_SECOND),
        .tv_nsec = (long)(time_ns % JACCL_SECOND),
    };
}

#if defined(__APPLE__)

uint64_t jaccl_clock_ns(void) {
    return clock_gettime_nsec_np(CLOCK_UPTIME_RAW);
}

// libSystem exports these for libc++, but declares them in no header. Their public form needs macOS
// 14.4. The numbers are from XNU's bsd/sys/ulock.h.
int ulock_wait(uint32_t operation, void *word, uint64_t value,
               uint32_t timeout_us) __asm__("___ulock_wait");
int ulock_wake(uint32_t operation, void *word, uint64_t value) __asm__("___ulock_wake");

enum {
    UL_COMPARE_AND_WAIT = 1,
    ULF_WAKE_ALL = 0x100,
};

static bool address_wait(void *word, uint32_t value, uint64_t timeout_ns) {
    // A timeout of 0 would mean for ever.
    uint32_t timeout_us = (uint32_t)(timeout_ns / JACCL_MICROSECOND) + 1;
    return ulock_wait(UL_COMPARE_AND_WAIT, word, value, timeout_us) >= 0;
}

void jaccl_address_wake(_Atomic uint32_t *word) {
    // This fails if no thread is sleeping, which does no harm.
    (void)ulock_wake(UL_COMPARE_AND_WAIT | ULF_WAKE_ALL, word, 0);
}

static bool set_quality_of_service(pthread_attr_t *attributes) {
    return pthread_attr_set_qos_class_np(attributes, QOS_CLASS_USER_INITIATED, 0) == 0;
}

#else

uint64_t jaccl_clock_ns(void) {
    struct timespec now;
    expect_success(clock_gettime(CLOCK_MONOTONIC, &now));
    return (uint64_t)now.tv_sec * JACCL_SECOND + (uint64_t)now.tv_nsec;
}

static bool address_wait(void *word, uint32_t value, uint64_t timeout_ns) {
    struct timespec duration = to_timespec(timeout_ns);
    return syscall(SYS_futex, word, FUTEX_WAIT_PRIVATE, value, &duration, NULL, 0) == 0;
}

void jaccl_address_wake(_Atomic uint32_t *word) {
    // If this is refused, the sleeper's own timeout wakes it.
    (void)syscall(SYS_futex, word, FUTEX_WAKE_PRIVATE, INT32_MAX, NULL, NULL, 0);
}

static bool set_quality_of_service(pthread_attr_t *attributes) {
    (void)attributes;
    return true;
}

#endif

size_t jaccl_page_bytes(void) {
    return (size_t)sysconf(_SC_PAGESIZE);
}

void jaccl_yield(void) {
    expect_success(sched_yield());
}

void jaccl_sleep(uint64_t duration_ns) {
    struct timespec duration = to_timespec(duration_ns);
    if (nanosleep(&duration, NULL) != 0) {
        assert(errno == EINTR); // A signal only shortens the sleep.
    }
}

void jaccl_address_wait(_Atomic uint32_t *word, uint32_t value, uint64_t timeout_ns) {
    // A system that refuses to wait must not turn the caller's loop into a spin, nor leave it deaf.
    if (!address_wait((void *)word, value, timeout_ns) && errno != ETIMEDOUT && errno != EINTR &&
        errno != EAGAIN) {
        jaccl_sleep(timeout_ns < JACCL_MILLISECOND ? timeout_ns : JACCL_MILLISECOND);
    }
}

bool jaccl_mutex_init(struct jaccl_mutex *mutex) {
    return pthread_mutex_init(&mutex->mutex, NULL) == 0;
}

void jaccl_mutex_lock(struct jaccl_mutex *mutex) {
    expect_success(pthread_mutex_lock(&mutex->mutex));
}

void jaccl_mutex_unlock(struct jaccl_mutex *mutex) {
    expect_success(pthread_mutex_unlock(&mutex->mutex));
}

void jaccl_mutex_destroy(struct jaccl_mutex *mutex) {
    expect_success(pthread_mutex_destroy(&mutex->mutex));
}

bool jaccl_thread_start(pthread_t *thread, void *(*run)(void *), void *argument) {
    pthread_attr_t attributes;
    if (pthread_attr_init(&attributes) != 0) {
        return false;
    }
    sigset_t blocked;
    sigset_t previous;
    expect_success(sigfillset(&blocked));
    // A fault must still reach whoever reports crashes.
    expect_success(sigdelset(&blocked, SIGSEGV));
    expect_success(sigdelset(&blocked, SIGBUS));
    expect_success(pthread_sigmask(SIG_SETMASK, &blocked, &previous));
    bool started = set_quality_of_service(&attributes) &&
                   pthread_create(thread, &attributes, run, argument) == 0;
    expect_success(pthread_sigmask(SIG_SETMASK, &previous, NULL));
    expect_success(pthread_attr_destroy(&attributes));
    return started;
}

void jaccl_thread_join(pthread_t thread) {
    expect_success(pthread_join(thread, NULL));
}
