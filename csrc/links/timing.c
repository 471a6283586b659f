#include "links/timing.h"

#include <stdatomic.h>
#include <stdlib.h>

#include "base/memory.h"
#include "base/platform.h"

enum {
    WAKINGS = 21,
};

// A wait that has lasted this long pauses between tries, as the peer may need its core.
#define SPIN_NS (20 * JACCL_MICROSECOND)
// It also makes the link's slow checks this often.
#define CHECK_EVERY_NS JACCL_MILLISECOND

struct end {
    struct jaccl_link *link;
    const struct jaccl_trial *trial;
    struct jaccl_failure *failure;
    const void *zeros;
    uint64_t busy_ns; // The time that the tries which succeeded have taken.
};

static bool try_send(const struct end *end, uint32_t length) {
    struct jaccl_link *link = end->link;
    if (link->operations->reserve(link, length, false) == NULL) {
        return false;
    }
    link->operations->commit(link, &(struct jaccl_header){.length = length}, end->zeros);
    return true;
}

static bool try_receive(const struct end *end) {
    struct jaccl_header header;
    if (end->link->operations->peek(end->link, &header) == NULL) {
        return false;
    }
    end->link->operations->release(end->link);
    return true;
}

// Sends one frame of this length, or receives one.
static bool move(struct end *end, bool sends, uint32_t length) {
    struct jaccl_link *link = end->link;
    uint64_t start_ns = jaccl_clock_ns();
    uint64_t checked_ns = start_ns;
    uint64_t now_ns = start_ns;
    while (!(sends ? try_send(end, length) : try_receive(end))) {
        bool check_due = now_ns - checked_ns > CHECK_EVERY_NS;
        if (check_due || link->needs_pump) {
            (void)link->operations->pump(link, check_due);
            checked_ns = check_due ? now_ns : checked_ns;
        }
        if (link->failure.status != JACCL_OK) {
            *end->failure = link->failure;
            return false;
        }
        if (now_ns - start_ns > end->trial->patience_ns) {
            jaccl_failure_set(end->failure, JACCL_LINK_FAILED, 0, "nothing moved for %g s",
                              (double)end->trial->patience_ns / JACCL_SECOND);
            return false;
        }
        if (now_ns - start_ns > SPIN_NS) {
            jaccl_pause();
        }
        now_ns = jaccl_clock_ns();
    }
    end->busy_ns += jaccl_clock_ns() - now_ns;
    return true;
}

static int compare_times(const void *first, const void *second) {
    uint64_t one = *(const uint64_t *)first;
    uint64_t other = *(const uint64_t *)second;
    return (one > other) - (one < other);
}

static uint64_t median(uint64_t *times, size_t count) {
    qsort(times, count, sizeof *times, compare_times);
    return times[count / 2];
}

// The follower starts by receiving, so the leader ends with one more frame.
static bool time_round_trips(struct end *end, struct jaccl_timing *timing) {
    const struct jaccl_trial *trial = end->trial;
    uint64_t times[JACCL_MAX_TIMED_TRIPS];
    if (!trial->leads && !move(end, false, 0)) {
        return false;
    }
    for (unsigned trip = 0; trip < trial->trips; trip++) {
        uint64_t start_ns = jaccl_clock_ns();
        if (!move(end, true, trial->trip_bytes) || !move(end, false, 0)) {
            return false;
        }
        times[trip] = jaccl_clock_ns() - start_ns;
    }
    timing->round_trip_ns = median(times, trial->trips);
    return !trial->leads || move(end, true, trial->trip_bytes);
}

// The receiver confirms the last frame with an empty one.
static bool time_stream(struct end *end, bool sends, struct jaccl_timing *timing) {
    uint64_t start_ns = jaccl_clock_ns();
    end->busy_ns = 0;
    for (unsigned frame = 0; frame < end->trial->frames; frame++) {
        if (!move(end, sends, end->trial->stream_bytes)) {
            return false;
        }
    }
    *(sends ? &timing->sending_ns : &timing->receiving_ns) = end->busy_ns;
    bool confirmed = move(end, !sends, 0);
    timing->stream_ns = sends ? jaccl_clock_ns() - start_ns : timing->stream_ns;
    return confirmed;
}

struct sleeper {
    struct jaccl_event event;
    _Atomic uint64_t signalled_ns; // This is zero once the sleeper has noted its time.
    uint64_t times[WAKINGS];
};

static void *sleep_and_note(void *argument) {
    struct sleeper *sleeper = argument;
    for (unsigned count = 0; count < WAKINGS;) {
        jaccl_event_wait(&sleeper->event, JACCL_SECOND);
        uint64_t signalled_ns = atomic_exchange(&sleeper->signalled_ns, 0);
        if (signalled_ns != 0) {
            sleeper->times[count++] = jaccl_clock_ns() - signalled_ns;
        }
    }
    return NULL;
}

static bool time_waking(uint64_t *wake_ns, struct jaccl_failure *failure) {
    struct sleeper sleeper = {0};
    pthread_t thread;
    bool started = jaccl_thread_start(&thread, sleep_and_note, &sleeper);
    for (unsigned count = 0; started && count < WAKINGS;) {
        jaccl_sleep(200 * JACCL_MICROSECOND);
        if (atomic_load(&sleeper.signalled_ns) == 0) {
            atomic_store(&sleeper.signalled_ns, jaccl_clock_ns());
            jaccl_event_signal(&sleeper.event);
            count++;
        }
    }
    if (started) {
        jaccl_thread_join(thread);
        *wake_ns = median(sleeper.times, WAKINGS);
    } else {
        jaccl_failure_set(failure, JACCL_UNAVAILABLE, 0, "a thread could not be started");
    }
    return started;
}

bool jaccl_link_time(struct jaccl_link *link, const struct jaccl_trial *trial,
                     struct jaccl_timing *timing, struct jaccl_failure *failure) {
    void *zeros = jaccl_allocate_zeroed(JACCL_MAX_PAYLOAD_BYTES);
    if (zeros == NULL) {
        jaccl_failure_set(failure, JACCL_NO_MEMORY, 0, "there is no memory for a frame");
        return false;
    }
    struct end end = {.link = link, .trial = trial, .failure = failure, .zeros = zeros};
    *timing = (struct jaccl_timing){0};
    bool timed = time_round_trips(&end, timing) && time_stream(&end, trial->leads, timing) &&
                 time_stream(&end, !trial->leads, timing) && time_waking(&timing->wake_ns, failure);
    jaccl_free(zeros);
    return timed;
}
