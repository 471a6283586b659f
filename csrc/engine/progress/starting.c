#include "engine/progress/starting.h"

#include "engine/progress/driver.h"
#include "engine/progress/patience.h"

enum {
    // In a crowd, one small call in this many drives the others' parts as well as its own.
    CALLS_TO_A_FULL_PASS = 32,
};

// Driving runs every call's steps, so a caller in a hurry may drive only if they are all short.
static bool has_only_small_calls(const struct jaccl_wire *wire) {
    const struct jaccl_part *part = wire->parts;
    while (part != NULL && part->call->small) {
        part = part->next;
    }
    return part == NULL;
}

// A pass over a crowd's parts takes longer than a small call.
static bool may_drive_alone(const struct jaccl_call *call, unsigned other_count) {
    return other_count >= JACCL_CROWD && !call->background &&
           call->serial % CALLS_TO_A_FULL_PASS != 0;
}

// Drives only the part that has been queued at `place`, behind `other_count` others.
static void drive_alone(struct jaccl_wire *wire, const struct jaccl_call *call,
                        struct jaccl_part **place, unsigned other_count) {
    struct jaccl_part *others = wire->parts;
    wire->parts = *place;
    wire->part_count -= other_count;
    (void)jaccl_wire_drive(wire, call, jaccl_wire_spins(wire));
    *place = wire->parts;
    wire->parts_end = wire->part_count == 0 ? place : wire->parts_end;
    wire->parts = others;
    wire->part_count += other_count;
}

enum jaccl_status jaccl_call_start(struct jaccl_call *call) {
    struct jaccl_world *world = call->group->world;
    struct jaccl_wire *wire = &world->wires[0];
    jaccl_wire_lock(wire);
    // A caller polls the wires of one call only, and may wait for this one before an earlier one.
    if (wire->part_count == 1) {
        jaccl_call_stop_spreading(wire->parts->call);
    }
    struct jaccl_part **place = wire->parts_end;
    unsigned other_count = wire->part_count;
    enum jaccl_status status = JACCL_CLOSED;
    if (!jaccl_group_refuses_calls(call->group)) {
        status = jaccl_call_queue(call);
    }
    bool background = call->background;
    if (status == JACCL_OK && call->small && !jaccl_call_is_spread(call)) {
        call->starting = true;
        if (may_drive_alone(call, other_count) && *place != NULL) {
            drive_alone(wire, call, place, other_count);
        } else if (has_only_small_calls(wire)) {
            (void)jaccl_wire_drive(wire, call, background ? 0 : jaccl_wire_spins(wire));
        }
        call->starting = false;
    }
    if (status == JACCL_OK && !background && !jaccl_call_done(call)) {
        bool patient = jaccl_waiters_have_crowded(&world->waiters) && jaccl_call_is_patient(call);
        jaccl_wire_unlock(wire); // The caller is about to drive the wire itself.
        if (patient) {
            jaccl_call_wait_patiently(call);
        }
        return JACCL_OK;
    }
    bool wakes_caller = wire->unattended != 0 && jaccl_wire_has_callers(wire);
    jaccl_wire_hand_over(wire);
    if (wakes_caller) {
        jaccl_waiters_wake_first(&world->waiters);
    }
    return status;
}
