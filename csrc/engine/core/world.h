// A world is a process's links, its threads and its failure state. All groups share it. The first
// failure wins: it ends every call, and the watchdog passes it on to every rank.
#ifndef JACCL_ENGINE_CORE_WORLD_H
#define JACCL_ENGINE_CORE_WORLD_H

#include <sys/types.h>

#include "engine/core/map.h"
#include "engine/core/reports.h"
#include "engine/core/trace.h"
#include "engine/core/wire.h"
#include "engine/schedules/plan.h"

enum {
    JACCL_GROUP_BUCKETS = 64,
};

enum jaccl_health {
    JACCL_HEALTHY,
    JACCL_DIAGNOSING, // The world will fail, once the ranks have found out who is at fault.
    JACCL_FAILED,
};

struct jaccl_world {
    // One more wire follows those that carry data. It has the control connections, which are
    // sockets that close when a rank dies. A cable would show that only by silence.
    struct jaccl_wire wires[JACCL_MAX_WIRES + 1];
    unsigned wire_count;
    unsigned rank;
    unsigned size;
    struct jaccl_tuning tuning; // It changes only under every wire's lock.
    // These are the last plans that were chosen for a receive and for any other call, since
    // programs repeat their calls. The first wire's lock guards them, and a new tuning empties
    // them.
    struct jaccl_last_plan {
        uint32_t group_number;
        struct jaccl_plan plan;
    } last_plans[2];
    uint64_t silence_ns; // A peer that a call needs may send nothing at all for this long.
    uint64_t spin_ns;    // A waiting call keeps its core for this long.
    unsigned spins;      // A driver looks this often before it reads the clock.
    bool oversubscribed; // Ranks outnumber cores.
    // Its data links carry frames of this much, whatever the tuning has become.
    uint32_t max_payload_bytes;

    atomic_int health;
    atomic_bool leaving;
    atomic_bool links_closed;
    atomic_bool groups_closing;
    bool inherited; // This is a forked child's copy, in which none of the threads run.

    // These change under every wire's lock, and may be read under any.
    struct jaccl_group *groups[JACCL_GROUP_BUCKETS];
    uint32_t groups_made;

    // The first wire's lock guards these three.
    struct jaccl_history history;
    uint64_t waited_ns[JACCL_MAX_RANKS]; // Each peer has kept this rank waiting for this long,
    uint64_t waited_until_ns;            // counted up to this time.

    struct jaccl_trace *trace; // This is NULL unless a trace was asked for.

    uint8_t wires_to[JACCL_MAX_RANKS]; // This many wires have a link or a route to each rank.
    uint64_t uncabled;                 // Only the network has ever led to these.
    uint64_t controlled;               // This rank has a control connection to these.
    _Atomic uint64_t goodbyes;         // These have said goodbye on some link.
    _Atomic uint64_t cycle;            // See control/cycles.h.
    atomic_bool alert;          // Packets are about, so every link is polled even without a call.
    _Atomic uint64_t packets;   // This counts those that served a call.
    struct jaccl_lock map_lock; // It guards the next two, and the wires' mail.
    struct jaccl_map map;
    struct jaccl_queue notices;
    struct jaccl_event notice_event;
    enum jaccl_path direct_path; // This carries the links to neighbours.
    const void *_Atomic spinner; // This stands for the one caller that may keep its core, if any.
    atomic_uint sleepers;        // This many callers are asleep.
    struct jaccl_diagnosis diagnosis;
    atomic_flag failure_claimed;
    atomic_bool failure_shown;    // The program has seen the failure, or caused it.
    atomic_bool lost_a_call;      // The failure has ended a background call, or lost some data.
    atomic_bool delivered;        // All that this rank sent is known to have arrived.
    struct jaccl_failure failure; // It is fixed once the health is JACCL_FAILED.

    atomic_uint references;
    pid_t process;
    bool started;
    uint64_t started_at_ns;
    atomic_bool has_watchdog;
    struct jaccl_event event; // It wakes the watchdog.
    pthread_t watchdog;
};

// Gives a world with no links, or NULL if there is no memory.
struct jaccl_world *jaccl_world_allocate(unsigned rank, unsigned size, unsigned wire_count);
// No link, group or thread may be left.
void jaccl_world_free(struct jaccl_world *world);

// These three are safe from any thread, under any lock.
void jaccl_world_fail(struct jaccl_world *world, enum jaccl_status status, uint64_t ranks,
                      const char *format, ...) JACCL_PRINTF(4, 5);
void jaccl_world_adopt_failure(struct jaccl_world *world, const struct jaccl_failure *failure);
void jaccl_world_fail_for_memory(struct jaccl_world *world);

// Stops all calls for a diagnosis, and tells whether this was the first cause. Needs a wire's lock.
bool jaccl_world_begin_diagnosis(struct jaccl_world *world);

void jaccl_world_become_alert(struct jaccl_world *world);

static inline bool jaccl_world_is_alert(const struct jaccl_world *world) {
    return atomic_load_explicit(&world->alert, memory_order_relaxed);
}

// These take and release every wire's lock.
void jaccl_world_lock(struct jaccl_world *world);
void jaccl_world_unlock(struct jaccl_world *world);

static inline bool jaccl_world_is_locked(const struct jaccl_world *world) {
    return jaccl_wire_is_locked(world->wires) &&
           jaccl_wire_is_locked(&world->wires[world->wire_count]);
}

static inline enum jaccl_health jaccl_world_health(const struct jaccl_world *world) {
    // Acquires the failure, which jaccl_world_adopt_failure released.
    return (enum jaccl_health)atomic_load_explicit(&world->health, memory_order_acquire);
}

// The first wire's thread makes way for such a caller, which hands the wire over when it stops.
static inline bool jaccl_wire_has_spinner(const struct jaccl_wire *wire) {
    return wire->index == 0 && atomic_load(&wire->world->spinner) != NULL;
}

static inline bool jaccl_wire_carries_data(const struct jaccl_wire *wire) {
    return wire->index < wire->world->wire_count;
}

#endif
