#include "engine/progress/executor.h"

#include <string.h>

#include "engine/progress/arrivals.h"
#include "engine/progress/counts.h"
#include "engine/progress/receiving.h"
#include "engine/progress/sending.h"

enum {
    // After this many, the other streams and the other cursor get their turn.
    STEPS_IN_A_TURN = 8,
};

// The functions below share this while they try one step.
struct attempt {
    struct jaccl_wire *wire;
    struct jaccl_part *part;
    const struct jaccl_call *call;
    const struct jaccl_group *group;
    const struct jaccl_step *step;
    struct jaccl_group_peer *peers;
    uint64_t self;
    uint64_t waits_for; // These are world ranks.
    unsigned source_count;
    const void *sources[JACCL_MAX_RANKS];
    void *first_room;
    bool first_room_is_optional;
};

// A message's frames are paid for in advance, so it has no window.
static struct jaccl_window *window_of(const struct attempt *attempt, unsigned peer) {
    return attempt->part->mailbox == NULL ? &attempt->peers[peer].window : NULL;
}

static struct jaccl_queue *set_aside_by(const struct attempt *attempt, unsigned peer) {
    struct jaccl_window *window = window_of(attempt, peer);
    return window != NULL ? &window->set_aside : &attempt->part->mailbox->early;
}

// Finding the sources

static void explain_wrong_frame(const struct attempt *attempt, unsigned peer,
                                const struct jaccl_header *header) {
    struct jaccl_world *world = attempt->wire->world;
    struct jaccl_call_info ours = jaccl_call_info_of(attempt->call);
    struct jaccl_call_info theirs = jaccl_call_info_of_frame(header, ours.group, world->rank);
    struct jaccl_failure failure = {0};
    if (ours.number != theirs.number) {
        // They parted ways in an earlier call, of which a diagnosis may find both sides.
        jaccl_failure_set(
            &failure, JACCL_MISMATCH, jaccl_rank_bit(world->rank) | jaccl_rank_bit(peer),
            "ranks disagree on a call: rank %u is in %s, but rank %u sent it %s", world->rank,
            jaccl_call_describe(&ours).text, peer, jaccl_call_describe(&theirs).text);
        if (jaccl_world_begin_diagnosis(world)) {
            world->diagnosis.mismatch = failure;
        }
    } else if (jaccl_calls_differ((struct jaccl_made_call){world->rank, &ours},
                                  (struct jaccl_made_call){peer, &theirs}, &failure)) {
        jaccl_world_adopt_failure(world, &failure);
    } else {
        jaccl_endpoint_reject(attempt->wire, &attempt->wire->endpoints[peer],
                              "a frame of the wrong shape");
    }
}

// Tells whether the step's output can hold the frame from `rank` until the step runs. That must be
// the step's only frame, and the step must not need what the output holds now.
static bool output_can_hold(const struct attempt *attempt, unsigned rank) {
    const struct jaccl_step *step = attempt->step;
    if ((step->targets & attempt->self) == 0 || step->partial != JACCL_NO_PARTIAL ||
        (step->sources & ~attempt->self) != jaccl_rank_bit(rank)) {
        return false;
    }
    return (step->sources & attempt->self) == 0 ||
           attempt->call->input + step->in_offset != attempt->call->output + step->out_offset;
}

// Looks for the frame from `rank`, and lets the link put its payload straight into the output. It
// stays there only while the step waits for room, which a receive never does. Any other call can
// end early only by the world's failure, and frames are then dropped unread.
static bool look(const struct attempt *attempt, struct jaccl_endpoint *endpoint, unsigned rank) {
    const struct jaccl_step *step = attempt->step;
    if (attempt->call->small || !output_can_hold(attempt, rank)) {
        return jaccl_endpoint_look(attempt->wire, endpoint);
    }
    struct jaccl_expected_frame expected = {
        .header = attempt->call->header,
        .place = attempt->call->output + step->out_offset,
    };
    expected.header.length = (uint32_t)step->bytes; // A wide frame would not fit, nor match this.
    expected.header.sequence = endpoint->accepted;
    expected.header.has_sequence = true;
    endpoint->link->expected = &expected;
    bool found = jaccl_endpoint_look(attempt->wire, endpoint);
    endpoint->link->expected = NULL;
    return found;
}

// Gives the payload that the member `rank` sent for this step, or NULL.
static const void *find_frame(const struct attempt *attempt, unsigned rank) {
    unsigned peer = attempt->group->members[rank];
    struct jaccl_wire *wire = attempt->wire;
    struct jaccl_endpoint *endpoint = &wire->endpoints[peer];
    const struct jaccl_header *expected = &attempt->call->header;
    const struct jaccl_frame *set_aside = set_aside_by(attempt, peer)->first;
    const struct jaccl_header *header = set_aside != NULL ? &set_aside->header : &endpoint->header;
    if (set_aside == NULL) {
        if (endpoint->payload == NULL &&
            ((wire->found_empty & jaccl_rank_bit(peer)) != 0 || !look(attempt, endpoint, rank))) {
            wire->found_empty |= ~wire->routed & jaccl_rank_bit(peer);
            wire->obstructed |= wire->routed & jaccl_rank_bit(peer) ? wire->working : 0;
            (void)jaccl_call_check_peer(wire, attempt->call, peer);
            return NULL;
        }
        if (header->stream != expected->stream ||
            jaccl_header_tag(header) != jaccl_header_tag(expected)) {
            wire->obstructed |= jaccl_rank_bit(peer);
            return NULL;
        }
    }
    if (header->call != expected->call || header->kind != JACCL_FRAME_DATA ||
        header->length != jaccl_step_received_bytes(attempt->step, rank) ||
        memcmp(&header->signature, &expected->signature, sizeof header->signature) != 0) {
        explain_wrong_frame(attempt, peer, header);
        return NULL;
    }
    return set_aside != NULL ? set_aside->payload : endpoint->payload;
}

static void find_sources(struct attempt *attempt) {
    for (uint64_t ranks = attempt->step->sources; ranks != 0;) {
        unsigned rank = jaccl_ranks_pop(&ranks);
        const void **source = &attempt->sources[attempt->source_count++];
        if (jaccl_rank_bit(rank) == attempt->self) {
            *source = attempt->call->input + attempt->step->in_offset;
        } else {
            *source = find_frame(attempt, rank);
            attempt->waits_for |= *source ? 0 : jaccl_rank_bit(attempt->group->members[rank]);
        }
    }
}

static void use_partial_result(struct attempt *attempt) {
    const struct jaccl_step *step = attempt->step;
    JACCL_ASSERT(attempt->source_count == 2);
    bool own_was_first = (step->sources & (attempt->self - 1)) == 0;
    bool own_is_first = step->partial == JACCL_PARTIAL_FIRST;
    attempt->sources[own_is_first ? 1 : 0] = attempt->sources[own_was_first ? 1 : 0];
    attempt->sources[own_is_first ? 0 : 1] = attempt->call->output + step->out_offset;
}

// Finding room at the targets

// Gives room for this step's frame to `peer`, or NULL.
static void *find_room(const struct attempt *attempt, unsigned peer) {
    struct jaccl_wire *wire = attempt->wire;
    struct jaccl_endpoint *endpoint = &wire->endpoints[peer];
    uint32_t length = (uint32_t)jaccl_step_sent_bytes(attempt->step);
    const struct jaccl_window *window = window_of(attempt, peer);
    if (!jaccl_call_check_peer(wire, attempt->call, peer)) {
        return NULL;
    }
    if (window != NULL && window->unreturned == JACCL_WINDOW_FRAMES) {
        jaccl_wire_expect(wire, peer);
        return NULL;
    }
    if (endpoint->outbox.first != NULL && endpoint->step_sent_last) {
        return NULL;
    }
    void *room = endpoint->link->operations->reserve(endpoint->link, length, false);
    if (room == NULL) {
        wire->lacks_room = true;
        endpoint->step_wants_room = !endpoint->step_sent_last;
        if (endpoint->link != endpoint->direct) {
            jaccl_wire_expect(wire, peer); // A confirmation makes room on a route.
        } else {
            jaccl_direct_check(wire, endpoint);
        }
    }
    return room;
}

static void find_rooms(struct attempt *attempt) {
    struct jaccl_link *links[JACCL_MAX_RANKS];
    unsigned count = 0;
    for (uint64_t ranks = attempt->step->targets & ~attempt->self; ranks != 0;) {
        unsigned peer = attempt->group->members[jaccl_ranks_pop(&ranks)];
        void *room = find_room(attempt, peer);
        links[count++] = attempt->wire->endpoints[peer].link;
        attempt->waits_for |= room == NULL ? jaccl_rank_bit(peer) : 0;
        if (attempt->first_room == NULL) {
            attempt->first_room = room;
            attempt->first_room_is_optional =
                attempt->wire->endpoints[peer].link->sends_from_anywhere;
        }
    }
    // A shared room cannot be abandoned, so it is asked for only once the step is sure to run.
    if (count > 1 && attempt->waits_for == 0 && links[0]->operations->share != NULL) {
        uint32_t length = (uint32_t)jaccl_step_sent_bytes(attempt->step);
        void *shared = links[0]->operations->share(links, count, length);
        attempt->first_room = shared != NULL ? shared : attempt->first_room;
    }
}

// Running the step

static void send_frame(const struct attempt *attempt, unsigned rank, const void *payload) {
    unsigned peer = attempt->group->members[rank];
    struct jaccl_window *window = window_of(attempt, peer);
    struct jaccl_endpoint *endpoint = &attempt->wire->endpoints[peer];
    struct jaccl_header header = attempt->call->header;
    header.stream = jaccl_group_stream_at(attempt->group, rank, header.stream);
    header.length = (uint32_t)jaccl_step_sent_bytes(attempt->step);
    if (window != NULL) {
        JACCL_CHECK(window->unreturned < JACCL_WINDOW_FRAMES);
        header.credits = window->owed;
        window->owed = 0;
        window->unreturned++;
    }
    jaccl_link_commit(attempt->wire, endpoint, endpoint->link, &header, payload);
    endpoint->step_sent_last = true;
}

static void send_frames(const struct attempt *attempt, const void *payload) {
    uint64_t ranks = attempt->step->targets & ~attempt->self;
    if (ranks == 0) {
        return;
    }
    // The first target's frame goes last, since the payload may lie in its room.
    unsigned first = jaccl_ranks_pop(&ranks);
    while (ranks != 0) {
        send_frame(attempt, jaccl_ranks_pop(&ranks), payload);
    }
    send_frame(attempt, first, payload);
}

static void move_data(const struct attempt *attempt) {
    JACCL_CHECK(attempt->waits_for == 0 &&
                attempt->step->bytes <= attempt->wire->world->max_payload_bytes);
    const struct jaccl_call *call = attempt->call;
    const struct jaccl_step *step = attempt->step;
    char *output = step->targets & attempt->self ? call->output + step->out_offset : NULL;
    if (attempt->source_count > 1) {
        jaccl_kernel *kernel = step->completes ? call->final_kernel : call->partial_kernel;
        // A frame that was put into the output has brought it into the cache already.
        bool bypass_cache = output != NULL && call->bypass_cache && attempt->sources[0] != output &&
                            attempt->sources[1] != output;
        bool fills_room = attempt->first_room != NULL &&
                          (output == NULL || bypass_cache || !attempt->first_room_is_optional);
        kernel(&(struct jaccl_combination){
            .sources = attempt->sources,
            .source_count = attempt->source_count,
            .divisor = attempt->group->layout.size,
            .bytes = step->bytes,
            .target = output != NULL ? output : attempt->first_room,
            .second_target = output != NULL && fills_room ? attempt->first_room : NULL,
            .bypass_cache = bypass_cache,
            .wide_result = step->wide_result,
            .wide_sources = jaccl_step_wide_places(step),
        });
        send_frames(attempt, fills_room ? attempt->first_room : output);
        return;
    }
    const void *source = attempt->sources[0];
    send_frames(attempt, source);
    if (output != NULL && output != source) {
        jaccl_copy(output, source, step->bytes, call->bypass_cache);
    }
}

static void release_source(const struct attempt *attempt, unsigned rank) {
    JACCL_CHECK(rank != attempt->group->layout.rank);
    unsigned peer = attempt->group->members[rank];
    struct jaccl_window *window = window_of(attempt, peer);
    struct jaccl_endpoint *endpoint = &attempt->wire->endpoints[peer];
    struct jaccl_queue *set_aside = set_aside_by(attempt, peer);
    bool early = set_aside->first != NULL;
    if (early) {
        jaccl_queue_drop_first(set_aside);
    } else {
        jaccl_endpoint_release(endpoint);
    }
    if (window == NULL) {
        jaccl_message_count_used(attempt->wire, attempt->part, (uint32_t)attempt->step->bytes,
                                 early);
    } else if (++window->owed >= JACCL_CREDIT_BATCH) {
        struct jaccl_header credit = {
            .stream = jaccl_group_stream_at(attempt->group, rank, JACCL_COLLECTIVES),
            .credits = window->owed,
            .kind = JACCL_FRAME_CREDIT,
        };
        window->owed = 0;
        jaccl_endpoint_post(attempt->wire, endpoint, &credit, NULL);
    }
}

// Gives the world ranks that the step waits for, or 0 if it has run.
static uint64_t try_step(struct attempt *attempt, const struct jaccl_step *step) {
    attempt->step = step;
    attempt->waits_for = 0;
    attempt->source_count = 0;
    attempt->sources[0] = attempt->call->input; // Every step has a source, which replaces this.
    attempt->first_room = NULL;

    // Sources come first, since acting on a control message would end a reservation.
    find_sources(attempt);
    if (attempt->waits_for == 0) {
        find_rooms(attempt);
    }
    if (attempt->waits_for != 0) {
        return attempt->waits_for;
    }
    JACCL_CHECK(attempt->source_count > 0 && step->targets != 0);
    if (step->partial != JACCL_NO_PARTIAL) {
        use_partial_result(attempt);
    }
    move_data(attempt);
    for (uint64_t ranks = step->sources & ~attempt->self; ranks != 0;) {
        release_source(attempt, jaccl_ranks_pop(&ranks));
    }
    return 0;
}

// False means that the world has failed.
static bool plan(struct jaccl_wire *wire, struct jaccl_part *part) {
    const struct jaccl_call *call = part->call;
    if (call->prelude != NULL) {
        struct jaccl_pattern pattern = call->pattern;
        if (!jaccl_counts_settle(call, &pattern)) {
            return false;
        }
        jaccl_plan_init(&part->plan, &call->group->layout, &wire->world->tuning, &pattern);
    }
    part->plan.wire = wire->index;
    for (unsigned index = 0; index < part->plan.cursors; index++) {
        struct jaccl_task *task = &part->tasks[index];
        task->cursor = (struct jaccl_cursor){.index = index};
        task->finished = !jaccl_plan_next(&part->plan, &task->cursor, &task->step);
    }
    part->planned = true;
    return true;
}

enum jaccl_turn jaccl_part_execute(struct jaccl_wire *wire, struct jaccl_part *part) {
    if (!part->planned && !plan(wire, part)) {
        return JACCL_WAITS;
    }
    const struct jaccl_call *call = part->call;
    JACCL_CHECK(jaccl_wire_is_locked(wire) && !part->ended);
    struct attempt attempt; // Zeroing its arrays would cost a good part of a small call.
    attempt.wire = wire;
    attempt.part = part;
    attempt.call = call;
    attempt.group = call->group;
    attempt.self = jaccl_rank_bit(call->group->layout.rank);
    attempt.peers = call->group->wires[wire->index].peers;
    bool moved = false;
    unsigned unfinished = 0;
    part->waits_for = 0;
    for (unsigned index = 0; index < part->plan.cursors; index++) {
        struct jaccl_task *task = &part->tasks[index];
        uint64_t waits_for = 0;
        for (unsigned steps = 0; steps < STEPS_IN_A_TURN && !task->finished && waits_for == 0;
             steps++) {
            waits_for = try_step(&attempt, &task->step);
            if (waits_for == 0) {
                moved = true;
                task->finished = !jaccl_plan_next(&part->plan, &task->cursor, &task->step);
            }
        }
        part->waits_for |= waits_for;
        unfinished += !task->finished;
    }
    if (unfinished == 0) {
        return JACCL_FINISHED;
    }
    return moved ? JACCL_MOVED : JACCL_WAITS;
}
