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
    info.state = part->phase == JACCL_ANNOUNCED ? JACCL_HELD_BACK : JACCL_IN_PROGRESS;
    return info;
}

// Starting

// Gives NULL if the world has failed.
static struct jaccl_stream *stream_of(const struct jaccl_call *call) {
    struct jaccl_group *group = call->group;
    if (!jaccl_header_is_message(&call->header)) {
        return &group->collectives;
    }
    struct jaccl_mailbox *mailbox =
        jaccl_group_mailbox(group, group->world->wires, call->peer, call->header.signature.tag);
    return mailbox != NULL ? &mailbox->streams[jaccl_call_role(call)] : NULL;
}

static void queue_part(struct jaccl_wire *wire, struct jaccl_call *call) {
    JACCL_CHECK(jaccl_wire_is_locked(wire));
    struct jaccl_part *part = &call->parts[wire->index];
    part->call = call;
    part->successor = NULL;
    part->mailbox = NULL;
    part->waits_for = part->stalled_ns = 0;
    part->phase = JACCL_NOT_BEGUN;
    part->planned = part->parked = part->ended = false;
    part->moved = true;
    struct jaccl_part **last = &call->stream->last_parts[wire->index];
    part->oldest = *last == NULL;
    if (!part->oldest) {
        (*last)->successor = part;
    } else {
        jaccl_wire_put_part(wire, part);
    }
    *last = part;
}

// Weighing the costs takes up to a few hundred nanoseconds, which a repeated call is spared.
static void choose_plan(struct jaccl_world *world, struct jaccl_call *call) {
    const struct jaccl_group *group = call->group;
    // The two ends of a tag make and free its stream at different times, so it has no common past.
    call->pattern.recurs = jaccl_header_tag(&call->header) != 0 ||
                           jaccl_stream_note_size(call->stream, call->pattern.block_bytes);
    struct jaccl_last_plan *last = &world->last_plans[call->pattern.operation == JACCL_RECEIVE];
    if (last->plan.layout != &group->layout || last->group_number != group->number ||
        !jaccl_patterns_match(&last->plan.pattern, &call->pattern)) {
        last->group_number = group->number;
        jaccl_plan_init(&last->plan, &group->layout, &world->tuning, &call->pattern);
    }
    call->parts[0].plan = last->plan;
}

static void queue_parts(struct jaccl_world *world, struct jaccl_call *call, bool may_spread) {
    call->number = call->stream->started++;
    call->header.call = jaccl_header_tag(&call->header) != 0 ? 0 : call->number;
    const struct jaccl_plan *plan = &call->parts[0].plan;
    if (call->prelude != NULL) {
        call->part_count = call->group->layout.wires; // Nobody knows yet how many it will need.
    } else if (call->pattern.operation == JACCL_PROBE || call->peer == JACCL_ANY_PEER) {
        call->part_count = 1; // Every message starts on the first wire.
    } else {
        choose_plan(world, call);
        call->part_count = plan->wires;
        if (may_spread && !plan->threaded) {
            call->polled_wires = plan->wires;
        }
    }
    JACCL_CHECK(call->part_count >= 1 && call->part_count <= world->wire_count);
    atomic_store_explicit(&call->parts_left, call->part_count, memory_order_relaxed);
    queue_part(&world->wires[0], call);
    for (unsigned index = 1; index < call->part_count; index++) {
        struct jaccl_wire *wire = &world->wires[index];
        if (call->prelude == NULL) {
            call->parts[index].plan = *plan;
        }
        jaccl_wire_lock(wire);
        queue_part(wire, call);
        jaccl_call_unlock_wire(call, wire);
    }
}

static void begin(struct jaccl_world *world, struct jaccl_call *call) {
    call->starting = false;
    call->polled_wires = 1;
    atomic_init(&call->pollers, 0);
    atomic_init(&call->waiters, 0);
    atomic_init(&call->status, JACCL_OK);
    atomic_init(&call->done.state, JACCL_QUIET);
    atomic_init(&call->moved_at_ns, 0);
    atomic_init(&call->started_ns, world->trace != NULL ? jaccl_clock_ns() : 0);
    queue_parts(world, call,
                !call->background && !call->is_prelude && world->wires[0].part_count == 0);
    write_info(&world->history.calls[world->history.count++ % JACCL_RECENT_CALLS], call);
}

// A message goes to the earliest receive that could take it. So a receive that comes after one from
// any rank waits behind it, as if it had no sender yet either.
static bool follows_receive_from_any(const struct jaccl_call *call) {
    const struct jaccl_mailbox *any = jaccl_mailbox_find(
        &call->group->wires[0].mailboxes, JACCL_ANY_PEER, call->header.signature.tag);
    return any != NULL && !jaccl_stream_is_idle(&any->streams[JACCL_RECEIVING]);
}

enum jaccl_status jaccl_call_queue(struct jaccl_call *call) {
    struct jaccl_group *group = call->group;
    struct jaccl_world *world = group->world;
    JACCL_CHECK(jaccl_wire_is_locked(world->wires));
    if (call->pattern.operation == JACCL_RECEIVE && follows_receive_from_any(call)) {
        call->peer = JACCL_ANY_PEER;
    }
    call->stream = stream_of(call);
    if (call->stream == NULL) {
        return JACCL_NO_MEMORY;
    }
    if (jaccl_world_health(world) == JACCL_FAILED) {
        call->header.call = jaccl_header_tag(&call->header) != 0 ? 0 : call->stream->started;
        return world->failure.status;
    }
    uint64_t calls = atomic_load_explicit(&group->calls, memory_order_relaxed);
    atomic_store_explicit(&group->calls, calls + 1, memory_order_relaxed);
    if (call->prelude != NULL) {
        call->prelude->stream = call->stream;
        begin(world, call->prelude);
    }
    begin(world, call);
    return JACCL_OK;
}

// Parking

void jaccl_part_park(struct jaccl_wire *wire, struct jaccl_part *part) {
    JACCL_CHECK(jaccl_wire_is_locked(wire) && part->mailbox != NULL);
    part->parked = true;
    part->link = &wire->parked;
    part->next = wire->parked;
    if (part->next != NULL) {
        part->next->link = &part->next;
    } else {
        atomic_store(&wire->has_parked, true);
        jaccl_event_signal(&wire->event);
    }
    wire->parked = part;
}

void jaccl_part_wake(struct jaccl_wire *wire, struct jaccl_part *part) {
    JACCL_CHECK(jaccl_wire_is_locked(wire));
    if (part == NULL || !part->parked) {
        return;
    }
    *part->link = part->next;
    if (part->next != NULL) {
        part->next->link = part->link;
    }
    atomic_store_explicit(&wire->has_parked, wire->parked != NULL, memory_order_relaxed);
    part->parked = false;
    wire->stirred = true;
    jaccl_wire_put_part(wire, part);
}

void jaccl_wire_wake_parts(struct jaccl_wire *wire) {
    while (wire->parked != NULL) {
        jaccl_part_wake(wire, wire->parked);
    }
}

void jaccl_wire_note_ended(struct jaccl_wire *wire, uint64_t peers) {
    if ((peers & ~wire->ended) != 0) {
        wire->ended |= peers;
        jaccl_wire_wake_parts(wire);
    }
}

void jaccl_mailbox_wake_probes(struct jaccl_group *group, const struct jaccl_mailbox *mailbox) {
    struct jaccl_wire *wire = &group->world->wires[0];
    const struct jaccl_mailbox *any =
        jaccl_mailbox_find(&group->wires[0].mailboxes, JACCL_ANY_PEER, mailbox->tag);
    jaccl_part_wake(wire, mailbox->ready[JACCL_PROBING]);
    if (any != NULL) {
        jaccl_part_wake(wire, any->ready[JACCL_RECEIVING]);
        jaccl_part_wake(wire, any->ready[JACCL_PROBING]);
    }
}

// Ending

static void trace_call(const struct jaccl_call *call, bool completed) {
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

static void leave_stream(struct jaccl_wire *wire, struct jaccl_part *part) {
    struct jaccl_call *call = part->call;
    JACCL_CHECK(jaccl_wire_is_locked(wire) && part->oldest && !part->ended && !part->parked);
    if (part->successor != NULL) {
        part->successor->oldest = true;
        jaccl_wire_put_part(wire, part->successor);
    } else {
        JACCL_CHECK(call->stream->last_parts[wire->index] == part);
        call->stream->last_parts[wire->index] = NULL;
    }
    if (part->mailbox != NULL) {
        part->mailbox->ready[jaccl_call_role(call)] = NULL;
    }
    part->waits_for = 0;
    atomic_store_explicit(&wire->waits_for, 0, memory_order_relaxed);
    part->ended = true;
}

static enum jaccl_status receive_from_sender(struct jaccl_world *world, struct jaccl_call *call) {
    unsigned sender = call->group->members[call->pattern.root];
    struct jaccl_mailbox *mailbox =
        jaccl_group_mailbox(call->group, world->wires, sender, call->header.signature.tag);
    if (mailbox == NULL) {
        return JACCL_NO_MEMORY;
    }
    atomic_store_explicit(&call->stream->finished, call->number + 1, memory_order_release);
    call->stream = &mailbox->streams[JACCL_RECEIVING];
    call->peer = (uint8_t)sender;
    call->pattern.message_wires = world->wires_to[sender];
    queue_parts(world, call, false);
    return JACCL_OK;
}

void jaccl_part_finish(struct jaccl_wire *wire, struct jaccl_part *part, enum jaccl_status status) {
    struct jaccl_world *world = wire->world;
    struct jaccl_call *call = part->call;
    leave_stream(wire, part);
    if (status == JACCL_OK && call->peer == JACCL_ANY_PEER &&
        call->pattern.operation == JACCL_RECEIVE) {
        status = receive_from_sender(world, call);
        if (status == JACCL_OK) {
            return;
        }
    }
    if (status != JACCL_OK) {
        atomic_store(&call->status, (int)status);
        // A blocking call gives the failure to its caller, even if that thread has yet to run.
        if (call->background && !jaccl_call_listens(call)) {
            atomic_store(&world->lost_a_call, true);
        }
    }
    // Each wire releases its output here, and the last acquires all of it.
    if (call->part_count > 1 &&
        atomic_fetch_sub_explicit(&call->parts_left, 1, memory_order_acq_rel) > 1) {
        return;
    }
    JACCL_CHECK(!jaccl_call_done(call));
    if (world->trace != NULL) {
        trace_call(call, atomic_load(&call->status) == JACCL_OK);
    }
    bool may_have_successor = call->background || call->is_prelude;
    atomic_store_explicit(&call->stream->finished, call->number + 1, memory_order_release);
    // The call may be freed once it is done.
    if (wire->index == 0 && call->starting) {
        // Nobody can be waiting yet. A fence would stall this core until its frames had left.
        atomic_store_explicit(&call->done.state, JACCL_SIGNALLED, memory_order_release);
    } else {
        jaccl_event_signal(&call->done);
    }
    // The stream's next call may be waiting on wires whose threads have gone to sleep.
    for (unsigned index = 0; may_have_successor && index < world->wire_count; index++) {
        if (index != wire->index) {
            jaccl_event_signal(&world->wires[index].event);
        }
    }
}
