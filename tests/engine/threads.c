// Drives the engine through its interface alone, without Python. Ranks are threads on shared-memory
// links, and each calls from several threads. Small chunks bring every wire, window and route into
// play. Run under ThreadSanitizer, this checks the engine's own threads too.
#include <string.h>

#include "api/connect.h"
#include "base/memory.h"
#include "base/platform.h"
#include "links/shm/shm.h"
#include "support/check.h"

enum {
    MAX_SIZE = 6,
    MAX_COUNT = 6000,
    ROUNDS = 12,
    CROWD = 6,
};

#define PATIENCE_NS (100 * JACCL_SECOND)

struct rank {
    unsigned rank;
    unsigned size;
    struct jaccl_world *world;
    struct jaccl_group *all;
    struct jaccl_group *half;          // This has the ranks of this one's parity.
    struct jaccl_group *copies[CROWD]; // Each of these has all the ranks.
    void (*scenario)(struct rank *);
    atomic_uint *arrivals; // All the ranks share this count.
    pthread_t thread;
};

// A call and its buffers.
struct job {
    struct jaccl_group *group;
    struct jaccl_arguments arguments;
    struct jaccl_request request;
    struct jaccl_error error;
    bool started;
    unsigned round;
    int32_t input[MAX_SIZE * MAX_COUNT];
    int32_t output[MAX_SIZE * MAX_COUNT];
};

static int32_t value_at(unsigned rank, unsigned round, size_t index) {
    return (int32_t)((rank + 1) * (round + 3 * index + 1));
}

static size_t count_of(unsigned round) {
    static const size_t counts[] = {MAX_COUNT, 1, 0, 257, 4097};
    return counts[round % (sizeof counts / sizeof *counts)];
}

static struct job *prepare(struct jaccl_group *group, enum jaccl_operation operation, unsigned root,
                           unsigned round) {
    struct job *job = malloc(sizeof *job);
    CHECK(job != NULL, "no memory");
    for (size_t index = 0; index < count_of(round); index++) {
        job->input[index] = value_at(jaccl_group_rank(group), round, index);
    }
    job->group = group;
    job->round = round;
    job->arguments = (struct jaccl_arguments){
        .operation = operation,
        .dtype = JACCL_INT32,
        .rank = root,
        .input = job->input,
        .output = job->output,
        .block_bytes = count_of(round) * sizeof(int32_t),
    };
    return job;
}

static struct job *start(struct job *job, bool background) {
    job->arguments.background = background;
    job->started = jaccl_request_start(&job->request, job->group, &job->arguments, &job->error);
    return job;
}

static void check_output(const struct job *job) {
    enum jaccl_operation operation = job->arguments.operation;
    unsigned size = jaccl_group_size(job->group);
    size_t count = count_of(job->round);
    size_t blocks = operation == JACCL_ALL_GATHER ? size : operation != JACCL_SEND;
    for (size_t index = 0; index < blocks * count; index++) {
        int32_t expected = value_at((unsigned)job->arguments.rank, job->round, index);
        if (operation == JACCL_ALL_REDUCE) {
            expected = value_at(0, job->round, index) * (int32_t)(size * (size + 1) / 2);
        } else if (operation == JACCL_ALL_GATHER) {
            expected = value_at((unsigned)(index / count), job->round, index % count);
        }
        CHECK(job->output[index] == expected, "round %u, element %zu", job->round, index);
    }
}

static bool succeeds(struct job *job) {
    if (!job->started) {
        return false;
    }
    CHECK(jaccl_request_wait(&job->request, PATIENCE_NS), "round %u hangs", job->round);
    CHECK(jaccl_request_test(&job->request), "round %u is not done after all", job->round);
    bool succeeded = jaccl_request_succeeded(&job->request, &job->error);
    jaccl_request_release(&job->request);
    return succeeded;
}

// Frees the job at once, so that a sanitizer catches a wire that has not let go of it.
static struct jaccl_error finish(struct job *job) {
    struct jaccl_error error = {.status = JACCL_OK};
    if (succeeds(job)) {
        check_output(job);
    } else {
        error = job->error;
        CHECK(error.text[0] != '\0', "status %d has no explanation", error.status);
    }
    free(job);
    return error;
}

static void expect(struct job *job, enum jaccl_status expected, uint64_t ranks) {
    struct jaccl_error error = finish(job);
    CHECK(error.status == expected, "status %d: %s", error.status, error.text);
    CHECK(ranks == 0 || error.ranks == ranks, "%s", error.text);
}

static struct job *start_sum(struct jaccl_group *group, unsigned round, bool background) {
    return start(prepare(group, JACCL_ALL_REDUCE, 0, round), background);
}

static unsigned last_rank(const struct rank *rank) {
    return rank->size - 1;
}

// Waits for every rank without the engine, which a rank may have left. A scenario can meet once.
static void meet(const struct rank *rank) {
    uint64_t deadline = jaccl_clock_ns() + PATIENCE_NS;
    atomic_fetch_add(rank->arrivals, 1);
    while (atomic_load(rank->arrivals) < rank->size) {
        CHECK(jaccl_clock_ns() < deadline, "rank %u waits for the others in vain", rank->rank);
        jaccl_sleep(JACCL_MILLISECOND);
    }
}

// On a ring or a tree, most of these messages are relayed.
static void *pass_messages_round(void *argument) {
    struct jaccl_group *group = argument;
    unsigned size = jaccl_group_size(group);
    for (unsigned round = 0; round < ROUNDS; round++) {
        unsigned distance = 1 + round % (size - 1);
        unsigned next = (jaccl_group_rank(group) + distance) % size;
        unsigned previous = (jaccl_group_rank(group) + size - distance) % size;
        struct job *send = start(prepare(group, JACCL_SEND, next, round), true);
        expect(start(prepare(group, JACCL_RECEIVE, previous, round), false), JACCL_OK, 0);
        expect(send, JACCL_OK, 0);
    }
    return NULL;
}

static void mix_calls(struct rank *rank) {
    pthread_t thread;
    CHECK(jaccl_thread_start(&thread, pass_messages_round, rank->all), "no thread");
    for (unsigned round = 0; round < ROUNDS; round++) {
        unsigned root = round % rank->size;
        struct job *gather = start(prepare(rank->all, JACCL_ALL_GATHER, 0, round), true);
        struct job *broadcast = start(prepare(rank->all, JACCL_BROADCAST, root, round + 1), true);
        struct job *sum = start_sum(rank->half, round, true);
        jaccl_sleep(rank->rank == root ? JACCL_MILLISECOND : 0);
        expect(start_sum(rank->all, round + 2, false), JACCL_OK, 0);
        expect(sum, JACCL_OK, 0);
        expect(broadcast, JACCL_OK, 0);
        expect(gather, JACCL_OK, 0);
    }
    jaccl_thread_join(thread);
}

static void *sum_every_round(void *group) {
    for (unsigned round = 0; round < ROUNDS; round++) {
        expect(start_sum(group, round, false), JACCL_OK, 0);
    }
    return NULL;
}

// The last rank is late, so that the others' threads all wait at once.
static void call_in_a_crowd(struct rank *rank) {
    pthread_t threads[CROWD];
    jaccl_sleep(rank->rank == last_rank(rank) ? 50 * JACCL_MILLISECOND : 0);
    for (unsigned index = 0; index < CROWD; index++) {
        CHECK(jaccl_thread_start(&threads[index], sum_every_round, rank->copies[index]),
              "no thread");
    }
    for (unsigned index = 0; index < CROWD; index++) {
        jaccl_thread_join(threads[index]);
    }
}

static void *abort_soon(void *argument) {
    struct jaccl_world *world = argument;
    jaccl_sleep(20 * JACCL_MILLISECOND);
    jaccl_world_abort(world, "enough");
    return NULL;
}

static void abort_in_mid_transfer(struct rank *rank) {
    pthread_t thread;
    bool aborts = rank->rank == 1;
    CHECK(!aborts || jaccl_thread_start(&thread, abort_soon, rank->world), "no thread");
    for (unsigned round = 0;
         finish(start_sum(rank->all, round, round % 3 == 0)).status == JACCL_OK;) {
        round = (round + 1) % ROUNDS;
    }
    expect(start_sum(rank->half, 0, false), JACCL_ABORTED, jaccl_rank_bit(1));
    if (aborts) {
        jaccl_thread_join(thread);
    }
}

static void skip_a_call(struct rank *rank) {
    unsigned absent = last_rank(rank);
    struct job *job = rank->rank == absent ? prepare(rank->all, JACCL_RECEIVE, 0, 0)
                                           : prepare(rank->all, JACCL_ALL_REDUCE, 0, 0);
    job->arguments.timeout_ns = 500 * JACCL_MILLISECOND;
    meet(rank); // A rank whose thread starts late would rightly be blamed too.
    while (rank->rank == absent && !jaccl_world_has_failed(rank->world, NULL)) {
        jaccl_sleep(JACCL_MILLISECOND);
    }
    expect(start(job, false), JACCL_PEER_TIMEOUT, jaccl_rank_bit(absent));
}

static void disagree(struct rank *rank) {
    expect(start_sum(rank->all, rank->rank == 0 ? 0 : 4, false), JACCL_MISMATCH, 0);
}

static void close_with_calls_running(struct rank *rank) {
    struct job *sum = start_sum(rank->half, 0, true);
    jaccl_group_close(rank->half);
    expect(start_sum(rank->half, 0, false), JACCL_CLOSED, 0);
    expect(sum, JACCL_OK, 0);
    expect(start_sum(rank->all, 1, false), JACCL_OK, 0);
    if (rank->rank == 0) {
        struct job *send = start(prepare(rank->all, JACCL_SEND, 1, 0), true);
        struct job *receive = start(prepare(rank->all, JACCL_RECEIVE, 1, 0), true);
        jaccl_world_leave(rank->world);
        expect(receive, JACCL_CLOSED, 0);
        meet(rank);
        expect(send, JACCL_OK, 0);
        return;
    }
    meet(rank); // If rank 1 left first, rank 0's receive would lose its peer instead.
    if (rank->rank == 1) {
        expect(start(prepare(rank->all, JACCL_RECEIVE, 0, 0), false), JACCL_OK, 0);
    }
}

static void need_a_leaver(struct rank *rank) {
    if (rank->rank != last_rank(rank)) {
        expect(start_sum(rank->all, 0, false), JACCL_PEER_LOST, jaccl_rank_bit(last_rank(rank)));
    }
}

static struct job *start_tagged(struct jaccl_group *group, enum jaccl_operation operation,
                                unsigned peer, unsigned round, bool background) {
    struct job *job = prepare(group, operation, peer, round);
    job->arguments.tag = JACCL_MAX_TAG - round;
    job->arguments.from_any = operation == JACCL_PROBE;
    return start(job, background);
}

// Every rank sends to the last, which takes the tags in the other order and from whoever is ready.
static void tags_and_probes(struct rank *rank) {
    struct job *sends[ROUNDS];
    for (unsigned round = 0; rank->rank != last_rank(rank) && round < ROUNDS; round++) {
        sends[round] = start_tagged(rank->all, JACCL_SEND, last_rank(rank), round, true);
    }
    for (unsigned round = ROUNDS; round-- > 0;) {
        if (rank->rank != last_rank(rank)) {
            expect(sends[round], JACCL_OK, 0);
            continue;
        }
        for (uint64_t senders = jaccl_ranks_below(last_rank(rank)); senders != 0;) {
            struct job *probe = start_tagged(rank->all, JACCL_PROBE, 0, round, false);
            CHECK(probe->started && jaccl_request_wait(&probe->request, PATIENCE_NS), "no sender");
            unsigned sender = jaccl_request_sender(&probe->request);
            CHECK(succeeds(probe), "%s", probe->error.text);
            free(probe);
            CHECK(senders & jaccl_rank_bit(sender), "rank %u has sent twice", sender);
            senders &= ~jaccl_rank_bit(sender);
            expect(start_tagged(rank->all, JACCL_RECEIVE, sender, round, false), JACCL_OK, 0);
        }
    }
    expect(start_sum(rank->all, 1, false), JACCL_OK, 0);
}

static size_t rows_between(unsigned sender, unsigned receiver, unsigned round) {
    return count_of(round + 2 * sender + receiver);
}

static void uneven_calls(struct rank *rank) {
    for (unsigned round = 0; round < 4; round++) {
        struct job *job = prepare(rank->all, JACCL_ALL_TO_ALL, 0, round);
        size_t sent[MAX_SIZE];
        size_t received[MAX_SIZE];
        int32_t *input = job->input;
        for (unsigned peer = 0; peer < rank->size; peer++) {
            sent[peer] = rows_between(rank->rank, peer, round);
            received[peer] = rows_between(peer, rank->rank, round);
            for (size_t index = 0; index < sent[peer]; index++) {
                *input++ = value_at(rank->rank, peer, index);
            }
        }
        job->arguments.block_bytes = sizeof(int32_t);
        job->arguments.counts = sent;
        job->arguments.received_counts = received;
        CHECK(succeeds(start(job, round % 2 == 0)), "%s", job->error.text);
        const int32_t *output = job->output;
        for (unsigned peer = 0; peer < rank->size; peer++) {
            for (size_t index = 0; index < received[peer]; index++, output++) {
                CHECK(*output == value_at(peer, rank->rank, index), "row %zu of %u", index, peer);
            }
        }
        free(job);
    }
}

static void ask_for_too_much(struct rank *rank) {
    for (unsigned operation = 0; operation < JACCL_OPERATION_COUNT; operation++) {
        struct job *job = prepare(rank->all, operation, (rank->rank + 1) % rank->size, 0);
        job->arguments.dtype = JACCL_UINT8;
        job->arguments.block_bytes = SIZE_MAX;
        struct jaccl_error error = finish(start(job, false));
        CHECK(error.status == JACCL_BAD_VALUE && strstr(error.text, "too long") != NULL,
              "operation %u: %s", operation, error.text);
    }
    expect(start_sum(rank->all, 1, false), JACCL_OK, 0);
}

static void *run_rank(void *argument) {
    struct rank *rank = argument;
    rank->scenario(rank);
    jaccl_world_leave(rank->world);
    jaccl_world_release(rank->world); // The groups keep it alive.
    for (unsigned index = 0; index < CROWD; index++) {
        jaccl_group_release(rank->copies[index]);
    }
    jaccl_group_release(rank->half);
    jaccl_group_release(rank->all);
    return NULL;
}

static unsigned parent_of(unsigned rank) {
    return rank == 0 ? 0 : (rank - 1) / 2;
}

// The group has the ranks that differ from this one by multiples of `stride`.
static struct jaccl_group *make_group(const struct rank *rank, enum jaccl_topology topology,
                                      unsigned wires, unsigned stride, uint64_t name) {
    struct jaccl_error error;
    struct jaccl_group *group = jaccl_group_create(rank->world, &error);
    CHECK(group != NULL, "%s", error.text);
    uint8_t members[MAX_SIZE];
    uint8_t order[MAX_SIZE];
    uint8_t parents[MAX_SIZE];
    uint32_t numbers[MAX_SIZE];
    unsigned size = 0;
    for (unsigned member = rank->rank % stride; member < rank->size; member += stride, size++) {
        members[size] = (uint8_t)member;
        order[size] = (uint8_t)size;
        parents[size] = (uint8_t)parent_of(size);
        numbers[size] = jaccl_group_number(group);
    }
    struct jaccl_membership membership = {name,    topology, size,  wires,
                                          members, numbers,  order, parents};
    CHECK(jaccl_group_form(group, &membership, &error), "%s", error.text);
    return group;
}

static bool are_cabled(enum jaccl_topology topology, unsigned size, unsigned low, unsigned high) {
    if (topology == JACCL_RING) {
        return high - low == 1 || high - low == size - 1;
    }
    return low != high && (topology == JACCL_MESH || low == parent_of(high));
}

static struct jaccl_link *open_link(const struct rank *rank, unsigned wire, unsigned peer) {
    size_t low = peer < rank->rank ? peer : rank->rank;
    size_t pair = ((size_t)wire * rank->size + low) * rank->size + (rank->rank + peer - low);
    struct jaccl_link *link =
        jaccl_shm_open(-1, pair * jaccl_shm_pair_bytes(), rank->rank, peer, "the memory");
    CHECK(link != NULL, "no link");
    return link;
}

static void make_world(struct rank *rank, enum jaccl_topology topology, unsigned wires) {
    unsigned size = rank->size;
    uint8_t links[MAX_SIZE * MAX_SIZE];
    for (unsigned cell = 0; cell < size * size; cell++) {
        unsigned low = cell / size < cell % size ? cell / size : cell % size;
        links[cell] = are_cabled(topology, size, low, cell / size + cell % size - low) ? wires : 0;
    }
    struct jaccl_settings settings = {
        .rank = rank->rank,
        .size = size,
        .transport = JACCL_SHM,
        .links = links,
        .timeout_ns = PATIENCE_NS,
        .spin_ns = JACCL_DEFAULT_SPIN_NS,
        .oversubscribed = size > 2,
    };
    struct jaccl_error error;
    struct jaccl_world *world = rank->world = jaccl_world_create(&settings, &error);
    CHECK(world != NULL, "%s", error.text);
    struct jaccl_tuning tuning = jaccl_world_tuning(world);
    tuning.chunk_bytes = 256;
    // These costs make calls of a few chunks choose between algorithms.
    tuning.costs = (struct jaccl_costs){.hop_ns = 1024, .block_ns = 500, .copy_ns = 8192};
    tuning.wire_bytes = 512;
    tuning.lag = 2;
    bool well = jaccl_world_tune(world, &tuning, &error);
    for (unsigned peer = 0; peer < size; peer++) {
        for (unsigned wire = 0; wire < links[rank->rank * size + peer]; wire++) {
            well = well && jaccl_world_add_link(world, wire, open_link(rank, wire, peer), &error);
        }
        if ((peer == 0) != (rank->rank == 0)) {
            well = well && jaccl_world_add_link(world, JACCL_CONTROL_WIRE,
                                                open_link(rank, wires, peer), &error);
        }
    }
    CHECK(well, "%s", error.text);
}

static void play(void (*scenario)(struct rank *), enum jaccl_topology topology, unsigned size,
                 unsigned wires) {
    struct rank ranks[MAX_SIZE];
    atomic_uint arrivals = 0;
    for (unsigned index = 0; index < size; index++) {
        struct rank *rank = &ranks[index];
        *rank =
            (struct rank){.rank = index, .size = size, .scenario = scenario, .arrivals = &arrivals};
        make_world(rank, topology, wires);
        rank->all = make_group(rank, topology, wires, 1, 0);
        rank->half = make_group(rank, JACCL_MESH, wires, 2, 1 + index % 2);
        for (unsigned copy = 0; copy < CROWD; copy++) {
            rank->copies[copy] = make_group(rank, topology, wires, 1, 3 + copy);
        }
    }
    for (struct rank *rank = ranks; rank < ranks + size; rank++) {
        CHECK(jaccl_world_start(rank->world, NULL), "no thread");
        CHECK(jaccl_thread_start(&rank->thread, run_rank, rank), "no thread");
    }
    for (struct rank *rank = ranks; rank < ranks + size; rank++) {
        jaccl_thread_join(rank->thread);
    }
    CHECK(jaccl_memory_held() == 0, "%ld allocations are left", jaccl_memory_held());
}

int main(int count, char **arguments) {
    static const struct {
        const char *name;
        void (*run)(struct rank *);
    } scenarios[] = {
        {"mix calls", mix_calls},
        {"call in a crowd", call_in_a_crowd},
        {"abort in mid-transfer", abort_in_mid_transfer},
        {"skip a call", skip_a_call},
        {"disagree", disagree},
        {"close with calls running", close_with_calls_running},
        {"need a leaver", need_a_leaver},
        {"tags and probes", tags_and_probes},
        {"uneven calls", uneven_calls},
        {"ask for too much", ask_for_too_much},
    };
    CHECK(count == 2, "name a scenario");
    for (size_t index = 0; index < sizeof scenarios / sizeof *scenarios; index++) {
        if (strcmp(arguments[1], scenarios[index].name) == 0) {
            play(scenarios[index].run, JACCL_MESH, 2, JACCL_MAX_WIRES);
            play(scenarios[index].run, JACCL_MESH, 4, 2);
            play(scenarios[index].run, JACCL_RING, 4, 3);
            play(scenarios[index].run, JACCL_TREE, 5, 1);
            printf("played %s\n", scenarios[index].name);
        }
    }
    return 0;
}
