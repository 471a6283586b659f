// A call lives from its start until every wire has let go of its buffers. It has one part on each
// wire that it uses, and each part follows a plan. Blocking and background calls are the same
// thing, and differ only in who drives the first wire.
//
// A part is in one of three places. It may be behind the part before it in its stream. The oldest
// part of a stream is in the wire's queue, where it gets a turn in every pass. Or it is parked,
// because it is a message that waits for its peer to act and no thread waits for it. A parked part
// costs nothing until whatever it waits for wakes it.
#ifndef JACCL_ENGINE_CORE_CALL_H
#define JACCL_ENGINE_CORE_CALL_H

#include "engine/core/group.h"
#include "kernels/kernels.h"

// One cursor of a plan, with the step that it is trying to run.
struct jaccl_task {
    struct jaccl_cursor cursor;
    struct jaccl_step step;
    bool finished;
};

// How far a message's part has come; see progress/messages.h.
enum jaccl_phase {
    JACCL_NOT_BEGUN,
    JACCL_ANNOUNCED, // It is a send whose data waits for the receiver's grant.
    JACCL_FLOWING,
};

// One wire's slice of a call. That wire's lock guards it.
struct jaccl_part {
    struct jaccl_call *call;
    struct jaccl_part *next;       // This is the next in the queue, or among the parked parts,
    struct jaccl_part **link;      // where this points to whatever points to this part.
    struct jaccl_part *successor;  // This is the next part of the same stream.
    struct jaccl_mailbox *mailbox; // A message has this once its turn has come.
    uint64_t waits_for;            // These world ranks kept it from its last attempt.
    uint64_t stalled_ns;
    uint64_t cost_bytes; // An announced send pays this once it has its grant.
    enum jaccl_phase phase;
    bool planned;
    bool oldest; // No part of its stream is ahead of it.
    bool parked;
    bool ended;
    bool moved; // A step has run since the watchdog last looked.
    struct jaccl_plan plan;
    struct jaccl_task tasks[JACCL_MAX_CURSORS];
};

struct jaccl_call {
    // The interface fills in these, and keeps the call where it is until it is done.
    struct jaccl_group *group;
    struct jaccl_pattern pattern;
    struct jaccl_header header; // Its frames start from this, which names this rank's own stream.
    const char *input;
    char *output;
    jaccl_kernel *partial_kernel;
    jaccl_kernel *final_kernel;
    uint64_t timeout_ns;
    bool has_own_timeout; // It is not the group's.
    bool background;
    bool small; // It is often done in less time than its caller would need to start waiting.
    bool bypass_cache;
    bool from_any;
    // A message has the world rank of its other end here. A probe or a receive has JACCL_ANY_PEER
    // until it has been matched with a sender (progress/messages.c).
    uint8_t peer;

    // An uneven all-to-all starts with a call that gathers every rank's offsets. Until that has
    // ended it cannot be planned. It expects these lengths from the ranks.
    struct jaccl_call *prelude;
    const size_t *received_bytes;
    bool is_prelude;

    struct jaccl_stream *stream;
    uint32_t number; // This is its place in its stream.
    unsigned part_count;
    bool starting; // Only the thread that starts it knows of it. The first wire's lock guards this.
    // Its caller polls this many wires itself, where waking their threads would take longer.
    unsigned polled_wires;
    atomic_uint waiters; // These threads count as waiting for it, even between their waits.
    atomic_uint pollers; // These are inside jaccl_call_wait.
    atomic_uint parts_left;
    atomic_int status; // The world's failure has the details.
    struct jaccl_event done;
    _Atomic uint64_t moved_at_ns; // A waiter last saw progress then, or never if this is 0.
    _Atomic uint64_t started_ns;  // Without a trace, this is 0 until a status lists the call.
    struct jaccl_part parts[JACCL_MAX_WIRES];
};

// Queues the call behind the others of its stream, unless the world has failed.
enum jaccl_status jaccl_call_queue(struct jaccl_call *call);

static inline bool jaccl_call_done(const struct jaccl_call *call) {
    // Acquires the output, which jaccl_part_finish released.
    return atomic_load_explicit(&call->done.state, memory_order_acquire) == JACCL_SIGNALLED;
}

static inline enum jaccl_role jaccl_call_role(const struct jaccl_call *call) {
    enum jaccl_operation operation = call->pattern.operation;
    if (operation == JACCL_RECEIVE) {
        return JACCL_RECEIVING;
    }
    return operation == JACCL_PROBE ? JACCL_PROBING : JACCL_SENDING;
}

// Tells whether it is a receive or a probe, which nobody may ever send to.
static inline bool jaccl_call_listens(const struct jaccl_call *call) {
    return jaccl_call_role(call) != JACCL_SENDING;
}

static inline bool jaccl_call_is_awaited(const struct jaccl_call *call) {
    return !call->background || atomic_load(&call->waiters) != 0 ||
           atomic_load(&call->pollers) != 0;
}

// A receive or a probe that was started ahead of time holds nothing up until it is awaited.
static inline bool jaccl_call_holds_up(const struct jaccl_call *call) {
    return !jaccl_call_listens(call) || jaccl_call_is_awaited(call);
}

struct jaccl_call_info jaccl_call_info_of(const struct jaccl_call *call);
struct jaccl_call_info jaccl_call_info_of_part(const struct jaccl_part *part);

// Unlocks a wire, and wakes its thread if need be, unless the call's own caller polls that wire.
static inline void jaccl_call_unlock_wire(const struct jaccl_call *call, struct jaccl_wire *wire) {
    if (wire->index < call->polled_wires) {
        jaccl_wire_unlock(wire);
    } else {
        jaccl_wire_hand_over(wire);
    }
}

// Parts take turns by being taken from the front of the wire's queue and put at its back.
static inline struct jaccl_part *jaccl_wire_take_part(struct jaccl_wire *wire) {
    JACCL_CHECK(jaccl_wire_is_locked(wire) && wire->part_count > 0);
    struct jaccl_part *part = wire->parts;
    wire->parts = part->next;
    if (--wire->part_count == 0) {
        wire->parts_end = &wire->parts;
    }
    return part;
}

static inline void jaccl_wire_put_part(struct jaccl_wire *wire, struct jaccl_part *part) {
    JACCL_CHECK(jaccl_wire_is_locked(wire) && !part->parked && !part->ended);
    part->next = NULL;
    *wire->parts_end = part;
    wire->parts_end = &part->next;
    wire->part_count++;
}

// Gives the oldest part of each stream in turn, parked or not. Start with NULL.
static inline struct jaccl_part *jaccl_wire_next_part(const struct jaccl_wire *wire,
                                                      const struct jaccl_part *part) {
    JACCL_CHECK(jaccl_wire_is_locked(wire));
    struct jaccl_part *next = part != NULL ? part->next : wire->parts;
    return next != NULL || (part != NULL && part->parked) ? next : wire->parked;
}

// The first parks a part that has been taken from the queue. The second puts it back, and does
// nothing if the part is NULL or not parked.
void jaccl_part_park(struct jaccl_wire *wire, struct jaccl_part *part);
void jaccl_part_wake(struct jaccl_wire *wire, struct jaccl_part *part);
void jaccl_wire_wake_parts(struct jaccl_wire *wire);

// Notes that these peers have made their last call, and lets every part find out.
void jaccl_wire_note_ended(struct jaccl_wire *wire, uint64_t peers);

// Wakes the calls that look for a sender with the tag of this mailbox on the first wire.
void jaccl_mailbox_wake_probes(struct jaccl_group *group, const struct jaccl_mailbox *mailbox);

// Ends a part that has been taken from its wire. The last part ends the call. But a receive that
// has just been matched with a sender goes on, among the receives from that sender.
void jaccl_part_finish(struct jaccl_wire *wire, struct jaccl_part *part, enum jaccl_status status);

#endif
