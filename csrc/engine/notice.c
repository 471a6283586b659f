#include "engine/notice.h"

#include <string.h>

#include "engine/group.h"
#include "engine/world.h"

// The payload of JACCL_FRAME_ABORT.
struct abort_notice {
    uint64_t ranks;
    uint64_t status;
    char message[JACCL_MESSAGE_BYTES];
};

static_assert(sizeof(struct abort_notice) <= JACCL_MAX_URGENT_BYTES, "it must always find room");

void jaccl_notice_compare_call(struct jaccl_wire *wire, struct jaccl_port *port) {
    struct jaccl_world *world = wire->world;
    const struct jaccl_group *group = jaccl_group_find(world, port->header.stream);
    // The first wire carries a part of every call, and its lock guards the history.
    if (wire->index != 0 || group == NULL || group->layout.size == 0) {
        return;
    }
    struct jaccl_record theirs = jaccl_record_of_frame(&port->header, group->name, world->rank);
    struct jaccl_failure failure = {0};
    for (unsigned age = 0; age < jaccl_history_length(&world->history); age++) {
        const struct jaccl_record *ours = jaccl_history_at(&world->history, age);
        if (jaccl_records_disagree(world->rank, ours, port->link->peer, &theirs, &failure)) {
            jaccl_world_adopt_failure(world, &failure);
            return;
        }
    }
}

static bool take_abort(struct jaccl_world *world, const void *payload, uint32_t length) {
    struct abort_notice notice;
    if (length != sizeof notice) {
        return false;
    }
    memcpy(&notice, payload, sizeof notice);
    if (notice.status < JACCL_PEER_TIMEOUT || notice.status > JACCL_NO_MEMORY) {
        return false;
    }
    // Memory ran out there, not here.
    enum jaccl_status status =
        notice.status == JACCL_NO_MEMORY ? JACCL_ABORTED : (enum jaccl_status)notice.status;
    jaccl_world_fail(world, status, notice.ranks & jaccl_ranks_below(world->size), "%.*s",
                     JACCL_MESSAGE_BYTES - 1, notice.message);
    return true;
}

static void take_leave(struct jaccl_wire *wire, struct jaccl_port *port) {
    uint32_t first = port->header.stream - port->header.stream % JACCL_STREAM_KINDS;
    for (unsigned kind = 0; kind < JACCL_STREAM_KINDS; kind++) {
        struct jaccl_channel *channel = jaccl_channel_find(wire, first + kind, port->link->peer);
        if (channel != NULL) {
            channel->left = true;
        }
    }
}

static void answer_goodbye(struct jaccl_wire *wire, struct jaccl_port *port) {
    if (!jaccl_port_sent(port, JACCL_FRAME_FAREWELL)) {
        port->left_at_ns = jaccl_clock_ns();
        jaccl_port_post(wire, port, &(struct jaccl_header){.kind = JACCL_FRAME_FAREWELL}, NULL);
    }
}

static bool act(struct jaccl_wire *wire, struct jaccl_port *port, const void *payload) {
    uint32_t length = port->header.length;
    switch (port->header.kind) {
    case JACCL_FRAME_CREDIT:
        return true;
    case JACCL_FRAME_WAITING:
        jaccl_notice_compare_call(wire, port);
        return true;
    case JACCL_FRAME_LEAVE:
        take_leave(wire, port);
        return true;
    case JACCL_FRAME_ALIVE:
        if (length == sizeof port->latest_call) {
            memcpy(&port->latest_call, payload, length);
            port->has_latest_call = true;
        }
        return true;
    case JACCL_FRAME_REPORT:
        return jaccl_inquest_take_report(wire, port, payload);
    case JACCL_FRAME_ABORT:
        return take_abort(wire->world, payload, length);
    case JACCL_FRAME_GOODBYE:
    case JACCL_FRAME_FAREWELL:
        answer_goodbye(wire, port);
        return true;
    default:
        return false;
    }
}

void jaccl_notice_handle(struct jaccl_wire *wire, struct jaccl_port *port, const void *payload) {
    if (act(wire, port, payload)) {
        port->kinds_received |= 1U << port->header.kind;
    } else {
        jaccl_port_reject(wire, port, "a frame that makes no sense");
    }
}

void jaccl_notice_failure(struct jaccl_world *world) {
    struct abort_notice notice = {.ranks = world->failure.ranks, .status = world->failure.status};
    memcpy(notice.message, world->failure.message, sizeof notice.message);
    struct jaccl_header header = {.kind = JACCL_FRAME_ABORT, .length = sizeof notice};
    for (unsigned index = 0; index <= world->wire_count; index++) {
        struct jaccl_wire *wire = &world->wires[index];
        jaccl_wire_lock(wire);
        for (uint64_t peers = wire->peers; peers != 0;) {
            struct jaccl_port *port = &wire->ports[jaccl_ranks_pop(&peers)];
            if (!jaccl_port_sent(port, JACCL_FRAME_ABORT)) {
                jaccl_queue_clear(&port->outbox);
                jaccl_port_post(wire, port, &header, &notice);
            }
        }
        jaccl_wire_unlock(wire);
    }
}
