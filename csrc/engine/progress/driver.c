#include "engine/progress/driver.h"

#include "engine/progress/failover.h"
#include "engine/progress/messages.h"
#include "engine/progress/receiving.h"

enum {
    PASSES_IN_A_TURN = 16,
};

static enum jaccl_turn give_turn(struct jaccl_wire *wire, struct jaccl_part *part,
                                 enum jaccl_status *status) {
    JACCL_CHECK(part->oldest && !jaccl_call_done(part->call));
    const struct jaccl_call *call = part->call;
    if (!jaccl_stream_has_reached(call->stream, call->number)) {
        return JACCL_WAITS;
    }
    if (!jaccl_header_is_message(&call->header)) {
        return jaccl_part_execute(wire, part);
    }
    // Closing a group lets its sends and collectives finish, but nobody may ever send to a receive.
    if (jaccl_call_listens(call) && jaccl_group_refuses_calls(call->group)) {
        *status = JACCL_CLOSED;
        return JACCL_FINISHED;
    }
    enum jaccl_turn turn = jaccl_message_advance(wire, part);
    return turn == JACCL_IDLE && jaccl_call_is_awaited(call) ? JACCL_WAITS : turn;
}

// Every part gets one turn. Those that moved then go behind those that did not, so the part that
// has waited longest is the first to find new room on a link.
static bool advance_parts(struct jaccl_wire *wire) {
    bool any_moved = false;
    struct jaccl_part *moved = NULL;
    struct jaccl_part **moved_end = &moved;
    for (unsigned left = wire->part_count; left > 0; left--) {
        struct jaccl_part *part = jaccl_wire_take_part(wire);
        enum jaccl_status status = JACCL_OK;
        enum jaccl_turn turn = give_turn(wire, part, &status);
        any_moved = any_moved || turn != JACCL_WAITS;
        if (turn == JACCL_FINISHED) {
            jaccl_part_finish(wire, part, status);
        } else if (turn == JACCL_WAITS) {
            jaccl_wire_put_part(wire, part);
        } else if (turn == JACCL_IDLE) {
            jaccl_part_park(wire, part);
        } else {
            part->moved = true;
            part->next = NULL;
            *moved_end = part;
            moved_end = &part->next;
        }
    }
    while (moved != NULL) {
        struct jaccl_part *part = moved;
        moved = part->next;
        jaccl_wire_put_part(wire, part);
    }
    return any_moved;
}

// Sets aside the frames that are in the way, and tells whether anything came of it.
static bool clear_the_way(struct jaccl_wire *wire, uint64_t peers) {
    bool cleared = false;
    while (peers != 0) {
        struct jaccl_endpoint *endpoint = &wire->endpoints[jaccl_ranks_pop(&peers)];
        cleared = jaccl_endpoint_set_aside(wire, endpoint) || cleared;
    }
    return cleared || wire->stirred;
}

void jaccl_wire_end_parts(struct jaccl_wire *wire, enum jaccl_status status) {
    JACCL_ASSERT(status != JACCL_OK);
    jaccl_wire_wake_parts(wire);
    while (wire->parts != NULL) {
        jaccl_part_finish(wire, jaccl_wire_take_part(wire), status);
    }
}

bool jaccl_wire_advance(struct jaccl_wire *wire) {
    JACCL_CHECK(jaccl_wire_is_locked(wire));
    wire->stirred = wire->lacks_room = false;
    jaccl_wire_flush(wire);
    enum jaccl_health health = jaccl_world_health(wire->world);
    if (health != JACCL_HEALTHY) {
        // During a diagnosis, calls stay as they were reported.
        if (health == JACCL_FAILED) {
            jaccl_wire_end_parts(wire, wire->world->failure.status);
        }
        return false;
    }
    wire->obstructed = wire->found_empty = 0;
    uint64_t polled = jaccl_world_is_alert(wire->world) ? wire->working | wire->inboxes : 0;
    bool moved = advance_parts(wire);
    if (!moved) {
        moved = clear_the_way(wire, wire->obstructed | polled);
        polled = 0;
    }
    while (polled != 0) {
        (void)jaccl_endpoint_look(wire, &wire->endpoints[jaccl_ranks_pop(&polled)]);
    }
    if (wire->routes_due != 0) {
        jaccl_wire_flush(wire);
    }
    return moved;
}

bool jaccl_wire_drive(struct jaccl_wire *wire, const struct jaccl_call *call, unsigned spins) {
    JACCL_CHECK(jaccl_wire_is_locked(wire));
    unsigned passes = 0;
    unsigned idle = 0;
    do {
        if (jaccl_wire_advance(wire)) {
            passes++;
            idle = 0;
        } else if (idle++ < spins) {
            jaccl_relax();
        } else {
            break;
        }
    } while (wire->parts != NULL && passes < PASSES_IN_A_TURN &&
             (call == NULL || !jaccl_call_done(call)) && !jaccl_wire_is_wanted(wire));
    return passes > 0;
}
