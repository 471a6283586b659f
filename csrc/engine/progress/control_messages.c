#include "engine/progress/control_messages.h"

#include <string.h>

#include "engine/core/mail.h"
#include "engine/progress/arrivals.h"
#include "engine/progress/sending.h"

void jaccl_credits_take(struct jaccl_wire *wire, struct jaccl_endpoint *endpoint) {
    const struct jaccl_header *header = &endpoint->header;
    const struct jaccl_group *group = jaccl_group_find(wire, header->stream);
    if (group == NULL) {
        return;
    }
    struct jaccl_window *window = &group->wires[wire->index].peers[endpoint->link->peer].window;
    if (header->credits <= window->unreturned && !jaccl_header_is_message(header)) {
        window->unreturned -= header->credits;
    } else {
        jaccl_endpoint_reject(wire, endpoint, "credits for frames that were never sent");
    }
}

void jaccl_compare_with_history(struct jaccl_wire *wire, const struct jaccl_endpoint *endpoint) {
    JACCL_CHECK(jaccl_wire_is_locked(wire));
    struct jaccl_world *world = wire->world;
    const struct jaccl_group *group = jaccl_group_find(wire, endpoint->header.stream);
    // The first wire carries a part of every call, and its lock guards the history.
    if (wire->index != 0 || group == NULL || group->layout.size == 0) {
        return;
    }
    struct jaccl_call_info info =
        jaccl_call_info_of_frame(&endpoint->header, group->name, world->rank);
    struct jaccl_made_call theirs = {endpoint->link->peer, &info};
    for (unsigned age = 0; age < jaccl_history_length(&world->history); age++) {
        struct jaccl_made_call ours = {world->rank, jaccl_history_at(&world->history, age)};
        if (jaccl_calls_correspond(ours, theirs)) {
            struct jaccl_failure failure = {0};
            if (jaccl_calls_differ(ours, theirs, &failure)) {
                jaccl_world_adopt_failure(world, &failure);
            }
            return;
        }
    }
}

static bool take_abort(struct jaccl_world *world, const void *payload) {
    struct jaccl_failure failure;
    memcpy(&failure, payload, sizeof failure);
    switch (failure.status) {
    case JACCL_NO_MEMORY:
        failure.status = JACCL_ABORTED; // Memory ran out there, and not here.
        break;
    case JACCL_PEER_TIMEOUT:
    case JACCL_PEER_LOST:
    case JACCL_MISMATCH:
    case JACCL_LINK_FAILED:
    case JACCL_ABORTED:
        break;
    default:
        return false;
    }
    if (failure.cable.kind >= JACCL_CABLE_FAULT_KINDS) {
        return false;
    }
    failure.ranks &= jaccl_ranks_below(world->size);
    failure.silent &= failure.ranks;
    failure.message[sizeof failure.message - 1] = '\0';
    jaccl_world_adopt_failure(world, &failure);
    return true;
}

static bool take_report(struct jaccl_world *world, const void *payload) {
    struct jaccl_report report;
    memcpy(&report, payload, sizeof report);
    if (report.rank >= world->size || report.count > JACCL_REPORT_CALLS) {
        return false;
    }
    if (report.rank != world->rank) {
        jaccl_diagnosis_file(&world->diagnosis, &report);
    }
    (void)jaccl_world_begin_diagnosis(world);
    return true;
}

static void take_left_group(struct jaccl_wire *wire, const struct jaccl_endpoint *endpoint) {
    struct jaccl_group *group = jaccl_group_find(wire, endpoint->header.stream);
    if (group != NULL) {
        group->wires[wire->index].left |= jaccl_rank_bit(endpoint->link->peer);
        jaccl_wire_wake_parts(wire);
    }
}

static bool take_goodbye(struct jaccl_wire *wire, struct jaccl_endpoint *endpoint) {
    bool is_first = !endpoint->has_goodbye;
    uint64_t peer = jaccl_rank_bit(endpoint->link->peer);
    atomic_fetch_or(&wire->world->goodbyes, peer);
    jaccl_wire_note_ended(wire, peer);
    endpoint->has_goodbye = true;
    jaccl_endpoint_post(wire, endpoint, &(struct jaccl_header){.kind = JACCL_FRAME_GOODBYE_ACK},
                        NULL);
    return is_first;
}

static bool take_news(struct jaccl_world *world, const void *payload) {
    struct jaccl_news news;
    memcpy(&news, payload, sizeof news);
    // Finding a subject reads only what never changes. No cable fails 2^31 times.
    bool valid = jaccl_map_find(&world->map, &news) != NULL && news.version <= INT32_MAX;
    if (valid) {
        jaccl_world_tell(world, &news);
    }
    return valid;
}

static bool act(struct jaccl_wire *wire, struct jaccl_endpoint *endpoint, const void *payload) {
    const struct jaccl_header *header = &endpoint->header;
    switch (header->kind) {
    case JACCL_FRAME_CREDIT:
        return true;
    case JACCL_FRAME_GOODBYE_ACK:
        endpoint->has_goodbye_answer = true;
        return true;
    case JACCL_FRAME_WAITING:
        jaccl_compare_with_history(wire, endpoint);
        return true;
    case JACCL_FRAME_LEFT_GROUP:
        take_left_group(wire, endpoint);
        return true;
    case JACCL_FRAME_KEEP_ALIVE:
        if (header->length == sizeof endpoint->latest_call) {
            memcpy(&endpoint->latest_call, payload, header->length);
            endpoint->has_latest_call = true;
        }
        return true;
    case JACCL_FRAME_REPORT:
        return header->length == sizeof(struct jaccl_report) && take_report(wire->world, payload);
    case JACCL_FRAME_ANNOUNCEMENT:
        return jaccl_message_take_announcement(wire, endpoint, payload);
    case JACCL_FRAME_GRANT:
        return jaccl_message_take_grant(wire, endpoint);
    case JACCL_FRAME_REFUND:
        return !__builtin_sub_overflow(endpoint->spent_bytes, header->signature.bytes,
                                       &endpoint->spent_bytes);
    case JACCL_FRAME_ABORT:
        endpoint->has_abort = true;
        return header->length == sizeof(struct jaccl_failure) && take_abort(wire->world, payload);
    case JACCL_FRAME_GOODBYE:
        return take_goodbye(wire, endpoint);
    case JACCL_FRAME_NEWS:
        return header->length == sizeof(struct jaccl_news) && take_news(wire->world, payload);
    default:
        return false;
    }
}

void jaccl_control_message_take(struct jaccl_wire *wire, struct jaccl_endpoint *endpoint,
                                const void *payload) {
    JACCL_CHECK(jaccl_wire_is_locked(wire));
    if (!act(wire, endpoint, payload)) {
        jaccl_endpoint_reject(wire, endpoint, "a frame that makes no sense");
    }
}
