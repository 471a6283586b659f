// A tuning has what the schedules need to know of a transport, such as the cost of a hop. From that
// they choose an algorithm and the length of a chunk.
#include <string.h>

#include "api/connect.h"
#include "api/error.h"
#include "engine/core/world.h"

const struct jaccl_tuning jaccl_default_tunings[JACCL_TRANSPORT_COUNT] = {
    // These costs lie between the readings of benchmarks/race.py. JACCL_COSTS replaces them.
    [JACCL_RDMA] = {.costs = {.hop_ns = 4000,
                              .block_ns = 440,
                              .message_ns = 200,
                              .frame_ns = 330,
                              .copy_ns = 96,
                              .wake_ns = 5000},
                    .chunk_bytes = JACCL_MAX_PAYLOAD_BYTES,
                    .lag = 2,
                    .copies_once = true},
    // Only the proportions of a transport's costs matter. These two were set so that algorithms and
    // chunks change at the sizes where, on Linux, the alternatives took the same time.
    [JACCL_SHM] = {.costs = {.hop_ns = 400, .frame_ns = 400, .copy_ns = 200, .wake_ns = 20000},
                   .chunk_bytes = JACCL_MAX_PAYLOAD_BYTES,
                   .lag = 1}, // With a shorter lag, fewer frames compete for the cache.
    [JACCL_TCP] = {.costs = {.hop_ns = 12000, .frame_ns = 5000, .copy_ns = 200, .wake_ns = 20000},
                   .chunk_bytes = JACCL_MAX_TCP_PAYLOAD_BYTES,
                   .lag = 2},
};

struct jaccl_tuning jaccl_world_tuning(struct jaccl_world *world) {
    jaccl_wire_lock(&world->wires[0]);
    struct jaccl_tuning tuning = world->tuning;
    jaccl_wire_unlock(&world->wires[0]);
    return tuning;
}

static bool is_chunk(const struct jaccl_world *world, size_t bytes) {
    return bytes > 0 && bytes <= world->max_payload_bytes && bytes % JACCL_GRAIN_BYTES == 0;
}

static bool are_costs(const struct jaccl_costs *costs) {
    return costs->hop_ns <= JACCL_MAX_COST_NS && costs->block_ns <= JACCL_MAX_COST_NS &&
           costs->message_ns <= JACCL_MAX_COST_NS && costs->frame_ns <= JACCL_MAX_COST_NS &&
           costs->copy_ns <= JACCL_MAX_COST_NS && costs->wake_ns <= JACCL_MAX_COST_NS;
}

bool jaccl_world_tune(struct jaccl_world *world, const struct jaccl_tuning *tuning,
                      struct jaccl_error *error) {
    if (!is_chunk(world, tuning->chunk_bytes) || !are_costs(&tuning->costs) ||
        tuning->lag > JACCL_MAX_LAG || tuning->choice > JACCL_ALWAYS_LARGE) {
        return JACCL_REFUSE(error, JACCL_BAD_VALUE, "that is no tuning");
    }
    jaccl_world_lock(world);
    world->tuning = *tuning;
    memset(world->last_plans, 0, sizeof world->last_plans);
    jaccl_world_unlock(world);
    return true;
}
