#include "engine/control/diagnosis.h"

#include "engine/control/blame.h"
#include "engine/progress/sending.h"

// Ranks have this long to answer. One that does not is suspended, dead or cut off.
#define GRACE_NS JACCL_SECOND

void jaccl_diagnosis_begin_on_timeout(struct jaccl_world *world, struct jaccl_call_info call,
                                      uint64_t waits_for, uint64_t waited_ns) {
    if (jaccl_world_begin_diagnosis(world)) {
        call.waits_for = waits_for;
        call.overdue = true;
        world->diagnosis.overdue = call;
        world->diagnosis.waited_ns = waited_ns;
    }
}

// A program may wait for a receive that is queued behind one for which nobody waits.
static bool stream_holds_up(const struct jaccl_part *part) {
    while (part != NULL && !jaccl_call_holds_up(part->call)) {
        part = part->successor;
    }
    return part != NULL;
}

static void write_own_report(struct jaccl_world *world, const struct jaccl_tick *tick) {
    struct jaccl_report report = {.rank = world->rank, .waited_ns = world->diagnosis.waited_ns};
    uint64_t age_ns = jaccl_clock_ns() - tick->clock_ns; // It may have woken in this very tick.
    report.was_suspended = jaccl_running_ns(age_ns) != age_ns ||
                           (tick->woke_at_ns != 0 && tick->now_ns - tick->woke_at_ns < GRACE_NS);
    if (world->diagnosis.overdue.overdue) {
        report.calls[report.count++] = world->diagnosis.overdue;
    }
    for (unsigned index = 0; index < world->wire_count; index++) {
        const struct jaccl_wire *wire = &world->wires[index];
        for (const struct jaccl_part *part = NULL; (part = jaccl_wire_next_part(wire, part));) {
            if (stream_holds_up(part) && report.count < JACCL_REPORT_CALLS - JACCL_RECENT_CALLS) {
                report.calls[report.count++] = jaccl_call_info_of_part(part);
            }
        }
    }
    for (unsigned age = 0; age < jaccl_history_length(&world->history); age++) {
        report.calls[report.count++] = *jaccl_history_at(&world->history, age);
    }
    jaccl_diagnosis_file(&world->diagnosis, &report);
}

static void pass_on(struct jaccl_wire *wire, const struct jaccl_report *report) {
    struct jaccl_header header = {.kind = JACCL_FRAME_REPORT, .length = sizeof *report};
    for (uint64_t peers = wire->neighbours & ~jaccl_rank_bit(report->rank); peers != 0;) {
        jaccl_endpoint_post(wire, &wire->endpoints[jaccl_ranks_pop(&peers)], &header, report);
    }
}

void jaccl_diagnosis_continue(struct jaccl_world *world, const struct jaccl_tick *tick) {
    JACCL_ASSERT(jaccl_world_health(world) != JACCL_HEALTHY);
    jaccl_world_lock(world);
    struct jaccl_diagnosis *diagnosis = &world->diagnosis;
    if (diagnosis->passed_on == 0) {
        write_own_report(world, tick);
    } else {
        diagnosis->elapsed_ns += tick->elapsed_ns;
    }
    uint64_t reported = atomic_load(&diagnosis->reported);
    for (uint64_t ranks = reported & ~diagnosis->passed_on; ranks != 0;) {
        const struct jaccl_report *report = &diagnosis->reports[jaccl_ranks_pop(&ranks)];
        pass_on(&world->wires[0], report);
        pass_on(&world->wires[world->wire_count], report);
    }
    diagnosis->passed_on = reported;

    // Only a silent rank's neighbours know its last call, so the others let them speak first.
    bool has_silent_neighbour = (world->wires[0].neighbours & (~reported | tick->quiet)) != 0;
    bool final = diagnosis->elapsed_ns >= GRACE_NS + (has_silent_neighbour ? 0 : GRACE_NS / 4);
    struct jaccl_failure failure = {0};
    jaccl_lock_take(&world->map_lock);
    if (jaccl_blame(world, reported, tick->quiet, final, &failure)) {
        jaccl_world_adopt_failure(world, &failure);
    }
    jaccl_lock_release(&world->map_lock);
    jaccl_world_unlock(world);
}
