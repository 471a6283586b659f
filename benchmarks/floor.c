// The machine's floor: two threads exchanging one cache line each way, which no all-reduce on
// shared memory can beat. Prints the median seconds that an exchange takes.
#include <pthread.h>
#include <stdalign.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/platform.h"

enum {
    ROUNDS = 21,
    EXCHANGES = 100000,
};

static struct {
    alignas(128) atomic_long count;
} lines[2];

static void exchange(unsigned side, long first, long last) {
    for (long count = first; count <= last; count++) {
        atomic_store_explicit(&lines[side].count, count, memory_order_release);
        // Pairs with the other side's store.
        while (atomic_load_explicit(&lines[1 - side].count, memory_order_acquire) < count) {
        }
    }
}

static void *answer(void *unused) {
    exchange(1, 1, (long)ROUNDS * EXCHANGES);
    return unused;
}

static int compare(const void *first, const void *second) {
    double difference = *(const double *)first - *(const double *)second;
    return (difference > 0) - (difference < 0);
}

int main(void) {
    pthread_t other;
    double seconds[ROUNDS];
    if (!jaccl_thread_start(&other, answer, NULL)) {
        return 1;
    }
    for (long round = 0; round < ROUNDS; round++) {
        uint64_t start_ns = jaccl_clock_ns();
        exchange(0, round * EXCHANGES + 1, (round + 1) * EXCHANGES);
        seconds[round] = (double)(jaccl_clock_ns() - start_ns) / (double)JACCL_SECOND / EXCHANGES;
    }
    jaccl_thread_join(other);
    qsort(seconds, ROUNDS, sizeof *seconds, compare);
    return printf("%g\n", seconds[ROUNDS / 2]) < 0;
}
