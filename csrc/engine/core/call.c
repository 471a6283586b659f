#include "engine/core/call.h"

// Every call does this for the history, where copying a finished structure would stall the core.
static void write_info(struct jaccl_call_info *info, const struct jaccl_call *call) {
    bool message = jaccl_header_is_message(&call->header);
    *info = (struct jaccl_call_info){0};
    info->signature = call->header.signature;
    info->group = call->group->name;
    info->number = call->header.call;
    // A prelude has the signature of the call that it serves, and is described as that call.
    info->operation = message ? (uint8_t)call->pattern.operation : call->header.signature.operation;
    info->peer = call->peer;
}

struct jaccl_call_info jaccl_call_info_of(const struct jaccl_call *call) {
    struct jaccl_call_info info;
    write_info(&info, call);
    return info;
}

struct jaccl_call_info jaccl_call_info_of_part(const struct jaccl_part *part) {
    struct jaccl_call_info info = jaccl_call_info_of(part->call);
    info.waits_for = part->waits_for;
    info.state = part->held_back ? JACCL_HELD_BACK : JACCL_IN_PROGRESS;
    return info;
}

static bool is_tagged(const struct jaccl_call *call) {
    return jaccl_header_tag(&call->header) != 0;
}

static bool is_tagged_send(const struct jaccl_call *call) {
    return call->pattern.operation == JACCL_SEND && is_tagged(call);
}

static void add_send(struct jaccl_wire *wire, struct jaccl_part *part) {
    part->older_send = wire->youngest_send;
    part->younger_send = NULL;
    if (part->older_send != NULL) {
        part->older_send->younger_send = part;
    }
    wire->youngest_send = part;
}

static void remove_send(struct jaccl_wire *wire, const struct jaccl_part *part) {
    if (part->older_send != NULL) {
        part->older_send->younger_send = part->younger_send;
    }
    if (part->younger_send != NULL) {
        part->younger_send->older_send = part->older_send;
    } else {
        wire->youngest_send = part->older_send;
    }
}

bool jaccl_part_is_oldest_send(const struct jaccl_part *part) {
    const struct jaccl_call *call = part->call;
    const struct jaccl_part *older = part->older_send;
    while (older != NULL &&
           (older->call->group != call->group || older->call->peer != call->peer)) {
        older = older->older_send;
    }
    return older == NULL;
}

// Gives NULL if there is no memory.
static struct jaccl_stream *stream_of(struct jaccl_call *call) {
    struct jaccl_group *group = call->group;
    bool sends = call->pattern.operation == JACCL_SEND;
    if (!jaccl_header_is_message(&call->header)) {
        return &group->collectives;
    }
    if (call->pattern.operation == JACCL_PROBE) {
        call->own_stream = (struct jaccl_stream){0};
        return &call->own_stream;
    }
    if (!is_tagged(call)) {
        return sends ? &group->messages[call->peer].sends : &group->messages[call->peer].receives;
    }
    struct jaccl_tag *tag = jaccl_group_tag(group, 0, call->peer, call->header.signature.tag);
    if (tag == NULL) {
        return NULL;
    }
    return sends ? &tag->sends : &tag->receives;
}

// Needs the wire's lock.
static void queue_part(struct jaccl_wire *wire, struct jaccl_call *call) {
    struct jaccl_part *part = &call->parts[wire->index];
    part->call = call;
    part->successor = NULL;
    part->waits_for = 0;
    part->stalled_ns = 0;
    part->planned = part->ended = part->needs_frames = part->held_back = false;
    part->moved = true;
    part->unattended = call->background || (wire->index != 0 && !jaccl_call_is_spread(call));
    wire->unattended += part->unattended;
    struct jaccl_part **last = &call->stream->last_parts[wire->index];
    if (*last != NULL) {
        (*last)->successor = part;
    } else {
        jaccl_wire_put_part(wire, part);
    }
    *last = part;
    if (is_tagged_send(call)) {
        add_send(wire, part);
    }
}

// Weighing the costs takes up to a few hundred nanoseconds, which a repeated call is spared.
static void choose_plan(struct jaccl_world *world, const struct jaccl_call *call,
                        struct jaccl_plan *plan) {
    const struct jaccl_group *group = call->group;
    struct jaccl_last_plan *last = &world->last_plans[call->pattern.operation == JACCL_RECEIVE];
    if (last->plan.layout != &group->layout || last->group_number != group->number ||
        !jaccl_patterns_match(&last->plan.pattern, &call->pattern)) {
        last->group_number = group->number;
        jaccl_plan_init(&last->plan, &group->layout, &world->tuning, &call->pattern);
    }
    *plan = last->plan;
}

static void queue_parts(struct jaccl_world *world, struct jaccl_call *call) {
    const struct jaccl_layout *layout = &call->group->layout;
    call->number = call->stream->started++;
    call->header.call = is_tagged(call) ? 0 : call->number;
    // Until its prelude has ended, nobody knows how many wires a call will need.
    struct jaccl_plan *plan = &call->parts[0].plan;
    bool can_plan = call->prelude == NULL;
    // The two ends of a tag make and drop its stream at different times, so it has no common past.
    call->pattern.recurs =
        can_plan &&
        (is_tagged(call) || jaccl_stream_note_size(call->stream, call->pattern.block_bytes));
    if (can_plan) {
        choose_plan(world, call, plan);
    }
    call->starting = false;
    call->part_count = can_plan ? plan->wires : layout->wires;
    atomic_init(&call->spread, can_plan && plan->wires > 1 && !plan->threaded &&
                                   !call->background && !call->is_prelude &&
                                   world->wires[0].part_count == 0);
    atomic_init(&call->parts_left, call->part_count);
    atomic_init(&call->status, JACCL_OK);
    atomic_init(&call->done, false);
    atomic_init(&call->moved_at_ns, 0);
    atomic_init(&call->started_ns, world->trace != NULL ? jaccl_clock_ns() : 0);
    write_info(&world->history.calls[world->history.count++ % JACCL_RECENT_CALLS], call);
    call->serial = world->history.count;
    queue_part(&world->wires[0], call);
    for (unsigned index = 1; index < call->part_count; index++) {
        struct jaccl_wire *wire = &world->wires[index];
        if (can_plan) {
            call->parts[index].plan = *plan;
        }
        jaccl_wire_lock(wire);
        queue_part(wire, call);
        jaccl_wire_hand_over(wire);
    }
}

enum jaccl_status jaccl_call_queue(struct jaccl_call *call) {
    struct jaccl_group *group = call->group;
    struct jaccl_world *world = group->world;
    call->stream = stream_of(call);
    if (call->stream == NULL) {
        return JACCL_NO_MEMORY;
    }
    if (jaccl_world_health(world) == JACCL_FAILED) {
        call->header.call = is_tagged(call) ? 0 : call->stream->started;
        return world->failure.status;
    }
    if (is_tagged(call) && call->stream->last_parts[0] == NULL) {
        if (world->tags_in_use == JACCL_MAX_TAGS_IN_USE) {
            return JACCL_BAD_VALUE;
        }
        world->tags_in_use++;
    }
    uint64_t calls = atomic_load_explicit(&group->calls, memory_order_relaxed);
    atomic_store_explicit(&group->calls, calls + 1, memory_order_relaxed);
    if (call->prelude != NULL) {
        call->prelude->stream = call->stream;
        queue_parts(world, call->prelude);
    }
    queue_parts(world, call);
    return JACCL_OK;
}

void jaccl_call_trace(const struct jaccl_call *call, bool completed) {
    if (!call->is_prelude) {
        struct jaccl_trace_span span = {
            .start_ns = atomic_load_explicit(&call->started_ns, memory_order_relaxed),
            .end_ns = jaccl_clock_ns(),
            .call = jaccl_call_info_of(call),
            .completed = completed,
        };
        jaccl_trace_add(call->group->world->trace, span);
    }
}

void jaccl_part_finish(struct jaccl_wire *wire, struct jaccl_part *part, enum jaccl_status status) {
    struct jaccl_world *world = wire->world;
    struct jaccl_call *call = part->call;
    if (part->successor != NULL) {
        jaccl_wire_put_part(wire, part->successor);
    } else {
        call->stream->last_parts[wire->index] = NULL;
        if (wire->index == 0 && is_tagged(call)) {
            world->tags_in_use--;
        }
    }
    if (is_tagged_send(call)) {
        remove_send(wire, part);
    }
    wire->unattended -= part->unattended;
    part->waits_for = 0;
    part->ended = true;
    atomic_store_explicit(&wire->parts_ended, jaccl_wire_parts_ended(wire) + 1,
                          memory_order_relaxed);
    if (status != JACCL_OK) {
        atomic_store(&call->status, (int)status);
    }
    // Each wire releases its output here, and the last acquires all of it.
    if (call->part_count > 1 &&
        atomic_fetch_sub_explicit(&call->parts_left, 1, memory_order_acq_rel) > 1) {
        return;
    }
    if (world->trace != NULL) {
        jaccl_call_trace(call, atomic_load(&call->status) == JACCL_OK);
    }
    bool may_have_successor = call->background || call->is_prelude;
    atomic_store_explicit(&call->stream->finished, call->number + 1, memory_order_release);
    // The call may be freed once it is done.
    if (wire->index == 0 && call->starting) {
        // Nobody can be waiting yet. A fence would stall this core until its frames had left.
        atomic_store_explicit(&call->done, true, memory_order_release);
    } else {
        // Either a new waiter sees this store, or jaccl_wire_unlock sees that waiter.
        atomic_store(&call->done, true);
        wire->ended_call = true;
    }
    // The stream's next call may be waiting on wires whose threads have gone to sleep.
    for (unsigned index = 0; may_have_successor && index < world->wire_count; index++) {
        if (index != wire->index) {
            jaccl_event_signal(&world->wires[index].event);
        }
    }
}
