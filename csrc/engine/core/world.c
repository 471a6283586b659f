#include "engine/core/world.h"

#include <stdarg.h>
#include <unistd.h>

#include "engine/core/call.h"

static bool init_wire(struct jaccl_world *world, unsigned index) {
    struct jaccl_wire *wire = &world->wires[index];
    wire->world = world;
    wire->index = index;
    wire->parts_end = &wire->parts;
    wire->endpoints = jaccl_allocate_zeroed(world->size * sizeof *wire->endpoints);
    return wire->endpoints != NULL;
}

struct jaccl_world *jaccl_world_allocate(unsigned rank, unsigned size, unsigned wire_count) {
    struct jaccl_world *world = jaccl_allocate_zeroed(sizeof *world);
    if (world == NULL) {
        return NULL;
    }
    JACCL_ASSERT(rank < size && wire_count >= 1 && wire_count <= JACCL_MAX_WIRES);
    world->rank = rank;
    world->size = size;
    world->wire_count = wire_count;
    world->process = getpid();
    atomic_init(&world->references, 1);
    world->diagnosis.reports = jaccl_allocate(size * sizeof *world->diagnosis.reports);
    bool made = world->diagnosis.reports != NULL;
    for (unsigned index = 0; made && index <= wire_count; index++) {
        made = init_wire(world, index);
    }
    if (!made) {
        jaccl_world_free(world);
        return NULL;
    }
    return world;
}

void jaccl_world_free(struct jaccl_world *world) {
    for (unsigned index = 0; index <= world->wire_count; index++) {
        struct jaccl_wire *wire = &world->wires[index];
        JACCL_ASSERT(!wire->has_thread && wire->parts == NULL && wire->parked == NULL);
        jaccl_free(wire->endpoints);
        jaccl_queue_clear(&wire->mail);
    }
    jaccl_queue_clear(&world->notices);
    jaccl_free(world->map.news);
    jaccl_free(world->trace);
    jaccl_free(world->diagnosis.reports);
    jaccl_free(world);
}

void jaccl_world_adopt_failure(struct jaccl_world *world, const struct jaccl_failure *failure) {
    JACCL_ASSERT(failure->status != JACCL_OK);
    if (atomic_flag_test_and_set(&world->failure_claimed)) {
        return;
    }
    world->failure = *failure;
    atomic_store_explicit(&world->health, JACCL_FAILED, memory_order_release);
    jaccl_event_signal(&world->event);
}

void jaccl_world_fail(struct jaccl_world *world, enum jaccl_status status, uint64_t ranks,
                      const char *format, ...) {
    struct jaccl_failure failure = {.status = status, .ranks = ranks};
    va_list arguments;
    va_start(arguments, format);
    jaccl_text_append_list(failure.message, sizeof failure.message, format, arguments);
    va_end(arguments);
    jaccl_world_adopt_failure(world, &failure);
}

void jaccl_world_fail_for_memory(struct jaccl_world *world) {
    jaccl_world_fail(world, JACCL_NO_MEMORY, jaccl_rank_bit(world->rank),
                     "rank %u ran out of memory for a frame", world->rank);
}

bool jaccl_world_begin_diagnosis(struct jaccl_world *world) {
    int healthy = JACCL_HEALTHY;
    bool first = atomic_compare_exchange_strong(&world->health, &healthy, JACCL_DIAGNOSING);
    if (first) {
        jaccl_event_signal(&world->event);
    }
    return first;
}

void jaccl_world_become_alert(struct jaccl_world *world) {
    if (!jaccl_world_is_alert(world) && !atomic_exchange(&world->alert, true)) {
        for (unsigned index = 0; index <= world->wire_count; index++) {
            jaccl_event_signal(&world->wires[index].event);
        }
    }
}

bool jaccl_wire_needs_thread(const struct jaccl_wire *wire) {
    JACCL_CHECK(jaccl_wire_is_locked(wire));
    // A caller that waits polls the first wire even after it has stopped spinning.
    const struct jaccl_part *part = wire->parts;
    while (part != NULL && wire->index == 0 && atomic_load(&part->call->pollers) != 0) {
        part = part->next;
    }
    return (part != NULL || jaccl_wire_has_output(wire)) && !jaccl_wire_has_spinner(wire);
}

void jaccl_world_lock(struct jaccl_world *world) {
    for (unsigned index = 0; index <= world->wire_count; index++) {
        jaccl_wire_lock(&world->wires[index]);
    }
}

void jaccl_world_unlock(struct jaccl_world *world) {
    for (unsigned index = 0; index <= world->wire_count; index++) {
        jaccl_wire_hand_over(&world->wires[index]);
    }
}
