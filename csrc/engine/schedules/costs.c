#include "engine/schedules/costs.h"

enum {
    // A link puts a head before a payload, one more for each peer that shares it, and a short tail.
    HEAD_BYTES = 64,
    MOST_HEADS = 7,
    SHORTEST_CHUNK_BLOCKS = 2,
    LONGEST_CHUNK_BLOCKS = 32,
    MOST_EQUAL_CHUNKS = 4,
    // A call with more rounds than this is judged by that many, so that its time cannot overflow.
    MOST_COUNTED_ROUNDS = 1 << 16,
};

static uint64_t larger(uint64_t first, uint64_t second) {
    return first > second ? first : second;
}

static size_t divide_up(size_t dividend, size_t divisor) {
    return (dividend + divisor - 1) / divisor;
}

// What a frame holds besides its payload. It matters only where frames are padded to whole blocks.
static size_t envelope_bytes(const struct jaccl_costs *costs, const struct jaccl_load *load) {
    size_t heads = load->repeats < MOST_HEADS ? 1 + load->repeats : 1;
    return costs->block_ns == 0 ? 0 : (heads + 1) * HEAD_BYTES;
}

static size_t blocks_of(const struct jaccl_costs *costs, const struct jaccl_load *load,
                        size_t chunk_bytes) {
    return divide_up(chunk_bytes + envelope_bytes(costs, load), JACCL_COST_BLOCK_BYTES);
}

// The times of one round.
struct stages {
    uint64_t frame_ns; // One frame takes this long on its cable.
    uint64_t rank_ns;  // The busiest rank works for this long,
    uint64_t delay_ns; // and the chunk waits for this much of that. The rest can be done later.
};

// An RDMA link sends a frame as one message only if it nearly fills the receive that is posted for
// it, and otherwise block by block. It posts receives for full frames, or for a length that recurs.
static struct stages time_round(const struct jaccl_costs *costs, const struct jaccl_load *load,
                                size_t bytes, size_t chunk_bytes) {
    uint64_t blocks = blocks_of(costs, load, bytes);
    uint64_t posted = blocks_of(costs, load, chunk_bytes);
    posted = posted <= load->recurring_blocks ? posted : LONGEST_CHUNK_BLOCKS;
    bool whole = costs->block_ns == 0 || 4 * blocks > (3 * posted) + 1;
    uint64_t messages = whole ? 1 : blocks;
    uint64_t handling_ns = messages * load->rank_frames * costs->frame_ns;
    uint64_t copying_ns =
        (uint64_t)load->passes * bytes * costs->copy_ns / (2 * JACCL_COST_BLOCK_BYTES);
    return (struct stages){
        .frame_ns = (messages * costs->message_ns) + ((whole ? posted : blocks) * costs->block_ns),
        .rank_ns = copying_ns + handling_ns,
        .delay_ns = copying_ns + (costs->block_ns == 0 ? handling_ns : handling_ns / 2),
    };
}

static struct jaccl_estimate time_call(const struct jaccl_costs *costs,
                                       const struct jaccl_load *load, size_t chunk_bytes) {
    struct stages full = time_round(costs, load, chunk_bytes, chunk_bytes);
    struct stages rest = {0}; // These are the totals of all rounds but the first.
    size_t rounds = 1;
    if (load->flow_bytes > chunk_bytes) {
        rounds = divide_up(load->flow_bytes, chunk_bytes);
        rest =
            time_round(costs, load, load->flow_bytes - ((rounds - 1) * chunk_bytes), chunk_bytes);
        rounds = rounds < MOST_COUNTED_ROUNDS ? rounds : MOST_COUNTED_ROUNDS;
        rest.frame_ns += (rounds - 2) * full.frame_ns;
        rest.rank_ns += (rounds - 2) * full.rank_ns;
    }
    uint64_t hop_ns = costs->hop_ns + full.frame_ns;
    uint64_t first_ns = (load->hops * hop_ns) + (load->turns * full.delay_ns);
    struct jaccl_estimate estimate = {first_ns + rest.rank_ns, chunk_bytes, 1};
    if (costs->block_ns == 0) {
        return estimate; // No cable works beside the core.
    }
    // The call takes as long as the slowest of four things. The last chunk follows the first
    // through the hops; a cable is busy throughout; so is a core; or too few chunks may be on their
    // way.
    uint64_t step_ns = full.delay_ns / load->hops;
    uint64_t following_ns = first_ns + larger(rest.frame_ns, rest.rank_ns / (2 * load->hops));
    uint64_t cable_ns =
        costs->hop_ns + (load->cable_frames * (full.frame_ns + rest.frame_ns)) + step_ns;
    uint64_t core_ns = (costs->hop_ns / 2) + full.rank_ns + rest.rank_ns;
    estimate.time_ns = larger(following_ns, larger(cable_ns, core_ns));
    if (rounds > 1) {
        uint64_t starved_ns =
            divide_up(rounds, load->in_flight) * (load->batched ? first_ns : hop_ns + step_ns);
        estimate.time_ns = larger(estimate.time_ns, starved_ns);
        estimate.lag +=
            hop_ns / larger(1, larger(load->cable_frames * full.frame_ns, full.rank_ns));
    }
    return estimate;
}

static void try_chunk(const struct jaccl_costs *costs, const struct jaccl_load *load,
                      size_t chunk_bytes, size_t longest, struct jaccl_estimate *best) {
    if (chunk_bytes < longest &&
        chunk_bytes >= larger(load->least_chunk_bytes, JACCL_COST_BLOCK_BYTES)) {
        struct jaccl_estimate estimate = time_call(costs, load, chunk_bytes);
        *best = estimate.time_ns < best->time_ns ? estimate : *best;
    }
}

struct jaccl_estimate jaccl_costs_estimate(const struct jaccl_costs *costs,
                                           const struct jaccl_load *load, size_t most_bytes) {
    size_t envelope = envelope_bytes(costs, load);
    size_t longest = ((size_t)LONGEST_CHUNK_BLOCKS * JACCL_COST_BLOCK_BYTES) - envelope;
    // Only a cable counts a frame's length in blocks.
    longest = longest < most_bytes && costs->block_ns != 0 ? longest : most_bytes;
    longest = longest < load->flow_bytes ? longest : larger(1, load->flow_bytes);
    struct jaccl_estimate best = time_call(costs, load, longest);
    if (load->least_chunk_bytes >= longest) {
        return best;
    }
    // Chunks that fill their blocks waste no padding, and equal ones leave no odd frame at the end.
    for (size_t blocks = LONGEST_CHUNK_BLOCKS / 2; blocks >= SHORTEST_CHUNK_BLOCKS; blocks /= 2) {
        try_chunk(costs, load, (blocks * JACCL_COST_BLOCK_BYTES) - envelope, longest, &best);
    }
    bool tries_equal = costs->block_ns != 0 && load->recurring_blocks >= LONGEST_CHUNK_BLOCKS;
    for (size_t count = 2; tries_equal && count <= MOST_EQUAL_CHUNKS; count++) {
        size_t grains = divide_up(load->flow_bytes, count * JACCL_GRAIN_BYTES);
        try_chunk(costs, load, grains * JACCL_GRAIN_BYTES, longest, &best);
    }
    return best;
}
