// A wire is the k-th link to every peer, with one lock and one thread. Whoever holds the lock
// drives the wire, for every stream. That is a caller that starts a small call, a caller that
// waits, or the wire's thread (progress/threads.h). The watchdog also takes the lock, to read and
// tend the links, but it runs no step.
//
// A large call is cut into one part for each wire, so that several cables work side by side. Every
// call has a part on the first wire, whose lock is what gives calls their order.
#ifndef JACCL_ENGINE_CORE_WIRE_H
#define JACCL_ENGINE_CORE_WIRE_H

#include "base/lock.h"
#include "base/memory.h"
#include "base/ranks.h"
#include "engine/core/endpoint.h"

struct jaccl_part;

// Sets of peers are masks of world ranks.
struct jaccl_wire {
    alignas(JACCL_CACHE_LINE_BYTES) struct jaccl_lock lock;
    atomic_uint wanted; // These threads need the lock for a moment, so a driver makes way.

    // The oldest part of each stream is in this queue, or else parked; see call.h.
    struct jaccl_part *parts;
    struct jaccl_part **parts_end;
    struct jaccl_part *parked;
    unsigned part_count;    // This many are in the queue.
    atomic_bool has_parked; // Their frames may come at any time, so the thread polls the links.
    bool stirred;           // Something has arrived in this pass that may let a part move.
    bool lacks_room;        // A step found its link full in this pass.

    // The parts were waiting for these peers when the driver last had nothing to do.
    _Atomic uint64_t waits_for;

    uint64_t neighbours;    // These have a direct link,
    uint64_t working;       // which for these is in use.
    uint64_t routed;        // The links to these send on their routes.
    uint64_t routes_in_use; // Some frame has gone to or come from these on a route.
    uint64_t ended;         // No more data will come from these, and they will use none.
    uint64_t backlog;       // These direct links have output that needs flushing,
    uint64_t routes_due;    // and so do these routes.
    uint64_t inboxes;       // Frames from these routes may be waiting to be looked at.
    uint64_t obstructed;    // What a step needs may lie behind the next frame from these.
    uint64_t found_empty;   // These links had no frame, and are not polled again in this pass.
    struct jaccl_endpoint *endpoints; // They are indexed by world rank.

    uint32_t generation;     // The wire has acted on the map up to this.
    atomic_bool has_mail;    // See mail.h.
    struct jaccl_queue mail; // The map's lock guards this.

    struct jaccl_world *world;
    unsigned index;
    bool is_served; // It gets a thread. The control connections need one only to carry packets.
    bool has_thread;
    atomic_bool stopping;
    struct jaccl_event event;
    pthread_t thread;
};

static inline bool jaccl_wire_is_locked(const struct jaccl_wire *wire) {
    return jaccl_lock_is_held(&wire->lock);
}

static inline bool jaccl_wire_is_wanted(const struct jaccl_wire *wire) {
    return atomic_load_explicit(&wire->wanted, memory_order_relaxed) != 0;
}

// Locks are held for microseconds. Several are taken in the order of their wires.
static inline bool jaccl_wire_try_lock(struct jaccl_wire *wire) {
    return !jaccl_wire_is_wanted(wire) && jaccl_lock_try(&wire->lock);
}

static inline void jaccl_wire_lock(struct jaccl_wire *wire) {
    if (!jaccl_wire_try_lock(wire)) {
        atomic_fetch_add(&wire->wanted, 1);
        jaccl_lock_take(&wire->lock);
        atomic_fetch_sub(&wire->wanted, 1);
    }
}

static inline void jaccl_wire_unlock(struct jaccl_wire *wire) {
    jaccl_lock_release(&wire->lock);
}

// Tells whether the endpoint has a direct link that is in use.
static inline bool jaccl_endpoint_works(const struct jaccl_endpoint *endpoint) {
    return (endpoint->wire->working & jaccl_rank_bit(endpoint->route.peer)) != 0;
}

static inline bool jaccl_wire_has_output(const struct jaccl_wire *wire) {
    return (wire->backlog | wire->routes_due) != 0 ||
           atomic_load_explicit(&wire->has_mail, memory_order_relaxed);
}

// Tells whether there is work that no caller is polling for.
bool jaccl_wire_needs_thread(const struct jaccl_wire *wire);

// Unlocks, and wakes the wire's thread if it is needed.
static inline void jaccl_wire_hand_over(struct jaccl_wire *wire) {
    bool wake = jaccl_wire_needs_thread(wire);
    jaccl_wire_unlock(wire);
    if (wake) {
        jaccl_event_signal(&wire->event);
    }
}

#endif
