// A call lives from its start until every wire has let go of its buffers. It has one part on each
// wire that it uses, and each part follows a plan. Blocking and background calls are the same
// thing, and differ only in who drives the first wire.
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

// One wire's slice of a call. That wire's lock guards it.
struct jaccl_part {
    struct jaccl_call *call;
    struct jaccl_part *next;       // This is the oldest part of another stream on the wire.
    struct jaccl_part *successor;  // This is the next part of the same stream.
    struct jaccl_part *older_send; // Only a tagged send has these two neighbours.
    struct jaccl_part *younger_send;
    uint64_t waits_for; // These world ranks kept it from its last attempt.
    uint64_t stalled_ns;
    bool planned;
    bool ended;
    bool moved;        // A step has run since the watchdog last looked.
    bool unattended;   // No caller drives it, so the wire's thread must.
    bool needs_frames; // It can do nothing until every rank in `waits_for` has sent a frame.
    bool held_back;    // It waits because its peer holds all the early data that tags may have.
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
    size_t array_bytes; // This is the size of the larger of its two arrays.
    uint64_t timeout_ns;
    bool background;
    bool small;   // It is often done in less time than its caller would need to start waiting.
    bool patient; // Its caller is waiting for it in its start; see progress/patience.h.
    bool bypass_cache;
    uint8_t peer; // A message has the world rank of its other end here, or JACCL_ANY_PEER.

    // An uneven all-to-all starts with a call that gathers every rank's offsets. Until that has
    // ended it cannot be planned. It expects these lengths from the ranks.
    struct jaccl_call *prelude;
    const size_t *received_bytes;
    bool is_prelude;

    struct jaccl_stream *stream;
    struct jaccl_stream own_stream; // A probe keeps no order with any other call.
    uint64_t serial;                // This is its place among all the calls of its world, from 1.
    uint32_t number;                // This is its place in its stream.
    unsigned sender;                // A probe leaves the group rank that it found here.
    unsigned part_count;
    bool starting; // Only the thread that starts it knows of it. The first wire's lock guards this.
    atomic_bool spread; // Its caller drives all of its parts, as waking threads would take longer.
    atomic_uint parts_left;
    atomic_int status; // The world's failure has the details.
    atomic_bool done;
    _Atomic uint64_t moved_at_ns; // A waiter last saw progress then, or never if this is 0.
    _Atomic uint64_t started_ns;  // Without a trace, this is 0 until a status lists the call.
    struct jaccl_part parts[JACCL_MAX_WIRES];
};

// Tells whether a tagged send is its group's oldest to that peer on the part's wire, counting those
// that wait for their turn. Needs that wire's lock.
bool jaccl_part_is_oldest_send(const struct jaccl_part *part);

// Queues the call behind the others of its stream. Needs the first wire's lock. It fails with
// JACCL_BAD_VALUE if too many tags are in use, and otherwise only if the world has failed.
enum jaccl_status jaccl_call_queue(struct jaccl_call *call);

static inline bool jaccl_call_done(const struct jaccl_call *call) {
    // Acquires the output, which jaccl_part_finish released.
    return atomic_load_explicit(&call->done, memory_order_acquire);
}

static inline bool jaccl_call_is_spread(const struct jaccl_call *call) {
    return atomic_load_explicit(&call->spread, memory_order_relaxed);
}

struct jaccl_call_info jaccl_call_info_of(const struct jaccl_call *call);
struct jaccl_call_info jaccl_call_info_of_part(const struct jaccl_part *part);

// The rest needs the wire's lock. Parts take turns by being taken from the front of the wire's
// queue and put at its back.
static inline struct jaccl_part *jaccl_wire_take_part(struct jaccl_wire *wire) {
    struct jaccl_part *part = wire->parts;
    wire->parts = part->next;
    if (--wire->part_count == 0) {
        wire->parts_end = &wire->parts;
    }
    return part;
}

static inline void jaccl_wire_put_part(struct jaccl_wire *wire, struct jaccl_part *part) {
    part->next = NULL;
    *wire->parts_end = part;
    wire->parts_end = &part->next;
    wire->part_count++;
}

// Adds the call to its world's trace, as ending now.
void jaccl_call_trace(const struct jaccl_call *call, bool completed);

// Ends a part that has been taken from its wire. The last part ends the call.
void jaccl_part_finish(struct jaccl_wire *wire, struct jaccl_part *part, enum jaccl_status status);

#endif
