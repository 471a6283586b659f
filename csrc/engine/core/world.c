#include "engine/core/world.h"

#include <stdarg.h>
#include <unistd.h>

#include "engine/core/call.h"

struct jaccl_world *jaccl_world_allocate(unsigned rank, unsigned size, unsigned wire_count) {
    JACCL_ASSERT(rank < size && wire_count >= 1 && wire_count <= JACCL_MAX_WIRES);
    // The tables whose lengths vary follow the world in its memory.
    size_t endpoint_count = (size_t)(wire_count + 1) * size;
    size_t news_count = jaccl_map_news_count(size, wire_count);
    struct jaccl_world *world = jaccl_allocate_zeroed(
        sizeof *world + endpoint_count * sizeof(struct jaccl_endpoint) +
        size * sizeof(struct jaccl_report) + news_count * sizeof(struct jaccl_news));
    if (world == NULL) {
        return NULL;
    }
    struct jaccl_endpoint *endpoints = (void *)(world + 1);
    world->diagnosis.reports = (void *)(endpoints + endpoint_count);
    world->map = (struct jaccl_map){rank, size, wire_count, .news_count = news_count,
                                    .news = (void *)(world->diagnosis.reports + size)};
    world->rank = rank;
    world->size = size;
    world->wire_count = wire_count;
    world->process = getpid();
    atomic_init(&world->references, 1);
    for (unsigned index = 0; index <= wire_count; index++) {
        struct jaccl_wire *wire = &world->wires[index];
        wire->world = world;
        wire->index = index;
        wire->parts_end = &wire->parts;
        wire->endpoints = endpoints + (size_t)index * size;
    }
    return world;
}

void jaccl_world_free(struct jaccl_world *world) {
    for (unsigned index = 0; index <= world->wire_count; index++) {
        struct jaccl_wire *wire = &world->wires[index];
        JACCL_ASSERT(!wire->has_thread && wire->parts == NULL && wire->parked == NULL);
        jaccl_queue_clear(&wire->mail);
    }
    jaccl_queue_clear(&world->notices);
    jaccl_free(world->trace);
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
    // This skips the parts whose callers poll the first wire, as they do even between sleeps.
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
