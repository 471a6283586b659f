// Fuzzes what the engine does with frames: data, credits, control messages and routed frames of any
// content, on any wire, among running calls. No thread runs, so an input replays.
#include "api/connect.h"
#include "engine/control/diagnosis.h"
#include "engine/control/group_shutdown.h"
#include "engine/progress/control_messages.h"
#include "engine/progress/driver.h"
#include "engine/progress/receiving.h"
#include "fuzz/input.h"
#include "support/check.h"

enum {
    // This rank has links to 1 and 2, relays between them, and has a route to 3.
    SIZE = 4,
    NEIGHBOURS = 2,
    WIRES = 2,
    MAX_CALLS = 8,
    CHUNK_BYTES = 64,
    MAX_BLOCK_BYTES = 4 * CHUNK_BYTES,
};

// Holds one incoming frame, and swallows what is sent.
struct stub_link {
    struct jaccl_link base;
    struct jaccl_header header;
    void *payload; // of just its length, so that a sanitizer sees an overrun
    uint32_t sequence;
    bool full;
    char room[JACCL_MAX_URGENT_BYTES];
};

struct trial {
    struct jaccl_world *world;
    struct jaccl_group *groups[2];
    struct jaccl_request requests[MAX_CALLS];
    struct jaccl_header headers[MAX_CALLS];
    unsigned call_count;
    char input[SIZE * MAX_BLOCK_BYTES];
    char output[SIZE * MAX_BLOCK_BYTES];
};

static void *stub_reserve(struct jaccl_link *link, uint32_t length, bool urgent) {
    struct stub_link *stub = (struct stub_link *)link;
    CHECK(length <= sizeof stub->room, "%u bytes", length);
    return stub->full && !urgent ? NULL : stub->room;
}

static void stub_commit(struct jaccl_link *link, const struct jaccl_header *header,
                        const void *payload) {
    memmove(((struct stub_link *)link)->room, payload, header->length);
}

static const void *stub_peek(struct jaccl_link *link, struct jaccl_header *header) {
    *header = ((struct stub_link *)link)->header;
    return ((struct stub_link *)link)->payload;
}

static void stub_release(struct jaccl_link *link) {
    struct stub_link *stub = (struct stub_link *)link;
    jaccl_free(stub->payload);
    stub->payload = NULL;
}

static bool stub_pump(struct jaccl_link *link, bool thorough) {
    (void)link, (void)thorough;
    return true;
}

static void stub_close(struct jaccl_link *link) {
    stub_release(link);
    jaccl_free(link);
}

static void set_up(struct trial *trial) {
    static const struct jaccl_link_operations operations = {
        .reserve = stub_reserve,
        .commit = stub_commit,
        .peek = stub_peek,
        .release = stub_release,
        .pump = stub_pump,
        .close = stub_close,
    };
    static const uint8_t links[SIZE][SIZE] = {
        {0, WIRES, WIRES, 0}, {WIRES, 0, 0, WIRES}, {WIRES, 0, 0, 0}, {0, WIRES, 0, 0}};
    struct jaccl_settings settings = {.size = SIZE, .links = links[0], .timeout_ns = JACCL_FOREVER};
    struct jaccl_world *world = trial->world = jaccl_world_create(&settings, NULL);
    world->tuning.budget_bytes = 2048;
    world->tuning.chunk_bytes = world->tuning.wire_bytes = CHUNK_BYTES;
    for (unsigned wire = 0; wire <= WIRES; wire++) {
        for (unsigned peer = 1; peer <= NEIGHBOURS; peer++) {
            struct stub_link *stub = jaccl_allocate(sizeof *stub);
            *stub = (struct stub_link){.base = {.operations = &operations, .peer = peer}};
            unsigned index = wire < WIRES ? wire : JACCL_CONTROL_WIRE;
            CHECK(jaccl_world_add_link(world, index, &stub->base, NULL), "no link");
        }
    }
    static const uint8_t ranks[SIZE] = {0, 1, 2, 3};
    static const uint8_t parents[SIZE] = {0};
    static const uint32_t numbers[SIZE] = {0};
    for (unsigned index = 0; index < 2; index++) {
        struct jaccl_membership membership = {
            index, index ? JACCL_RING : JACCL_MESH, SIZE, WIRES, ranks, numbers, ranks, parents,
        };
        trial->groups[index] = jaccl_group_create(world, NULL);
        CHECK(jaccl_group_form(trial->groups[index], &membership, NULL), "no group");
    }
}

static void start_call(struct trial *trial, struct input *input) {
    if (trial->call_count == MAX_CALLS) {
        return;
    }
    struct jaccl_group *group = trial->groups[choose(input, 2)];
    struct jaccl_arguments arguments = {
        .operation = (enum jaccl_operation)choose(input, JACCL_OPERATION_COUNT),
        .dtype = JACCL_UINT8,
        .background = true,
        .input = trial->input,
        .output = trial->output,
    };
    arguments.rank = 1 + choose(input, SIZE - 1);
    arguments.tag = choose(input, 3);
    if (arguments.operation != JACCL_BARRIER) {
        arguments.block_bytes = choose(input, MAX_BLOCK_BYTES);
    }
    static const size_t counts[SIZE] = {1, 0, 1, 1};
    if (choose(input, 4) == 0) {
        arguments.counts = counts;
        arguments.received_counts = arguments.operation == JACCL_ALL_TO_ALL ? counts : NULL;
    }
    struct jaccl_request *request = &trial->requests[trial->call_count];
    if (jaccl_request_start(request, group, &arguments, NULL)) {
        // A request begins with its call.
        trial->headers[trial->call_count++] = ((const struct jaccl_call *)request)->header;
    }
}

// Any bytes will do, but few would get past the first checks without some help.
static void receive(const struct trial *trial, struct stub_link *stub, struct input *input) {
    static const uint32_t lengths[] = {
        0,
        CHUNK_BYTES,
        sizeof(struct jaccl_call_info),
        sizeof(struct jaccl_announcement),
        sizeof(struct jaccl_news),
        sizeof(struct jaccl_attempt),
        sizeof(struct jaccl_report),
        sizeof(struct jaccl_failure),
    };
    if (stub->payload != NULL) {
        return;
    }
    stub->header = trial->headers[choose(input, MAX_CALLS)];
    stub->header.kind = (uint8_t)choose(input, JACCL_FRAME_KIND_COUNT + 1);
    stub->header.sequence = choose(input, 4) == 0 ? choose(input, 4) : stub->sequence++;
    if (choose(input, 3) == 0) {
        stub->header.wire = (uint8_t)choose(input, WIRES);
        stub->header.source = (uint8_t)choose(input, SIZE);
        stub->header.destination = (uint8_t)choose(input, SIZE);
    }
    if (choose(input, 4) == 0) {
        take_bytes(input, &stub->header, sizeof stub->header);
    }
    uint32_t pick = choose(input, sizeof lengths / sizeof *lengths + 1);
    uint32_t length = pick == 0 ? choose(input, 256) : lengths[pick - 1];
    uint32_t given = choose(input, 256);
    stub->header.length = length;
    stub->payload = jaccl_allocate_zeroed(length);
    take_bytes(input, stub->payload, given < length && given < 255 ? given : length);
}

static void advance(struct jaccl_wire *wire) {
    jaccl_wire_lock(wire);
    (void)jaccl_wire_advance(wire);
    jaccl_wire_unlock(wire);
}

static void act(struct trial *trial, struct input *input) {
    struct jaccl_world *world = trial->world;
    struct jaccl_wire *wire = &world->wires[choose(input, WIRES + 1)];
    struct jaccl_endpoint *endpoint = &wire->endpoints[1 + choose(input, NEIGHBOURS)];
    struct stub_link *stub = (struct stub_link *)endpoint->direct;
    switch (choose(input, 8)) {
    case 0:
        start_call(trial, input);
        break;
    case 1:
        receive(trial, stub, input);
        advance(wire);
        break;
    case 2:
        receive(trial, stub, input);
        jaccl_wire_lock(wire);
        jaccl_wire_drain(wire);
        jaccl_wire_unlock(wire);
        break;
    case 3:
        stub->full = !stub->full;
        endpoint->silent_ns = stub->full ? JACCL_SECOND : 0;
        break;
    case 4:
        jaccl_wire_lock(wire);
        if (wire->parts != NULL) {
            jaccl_diagnosis_begin_on_timeout(world, jaccl_call_info_of_part(wire->parts),
                                             wire->parts->waits_for, 0);
        }
        jaccl_wire_unlock(wire);
        break;
    case 5:
        if (jaccl_world_health(world) == JACCL_DIAGNOSING) {
            jaccl_diagnosis_continue(world, &(struct jaccl_tick){.elapsed_ns = JACCL_SECOND / 2});
        }
        break;
    case 6:
        jaccl_group_close(trial->groups[1]);
        jaccl_groups_sweep(world, false);
        break;
    default:
        advance(wire);
    }
}

static void tear_down(struct trial *trial) {
    struct jaccl_world *world = trial->world;
    for (unsigned turn = 0; jaccl_world_health(world) == JACCL_DIAGNOSING; turn++) {
        CHECK(turn < 3, "the diagnosis does not end");
        jaccl_diagnosis_continue(world, &(struct jaccl_tick){.elapsed_ns = JACCL_SECOND});
    }
    jaccl_world_fail(world, JACCL_ABORTED, 0, "the input has ended");
    const struct jaccl_failure *failure = &world->failure;
    CHECK(failure->status >= JACCL_PEER_TIMEOUT && failure->status <= JACCL_ABORTED &&
              failure->ranks <= jaccl_ranks_below(SIZE),
          "%s", failure->message);
    for (unsigned wire = 0; wire < WIRES; wire++) {
        advance(&world->wires[wire]);
    }
    for (unsigned index = 0; index < trial->call_count; index++) {
        struct jaccl_error error;
        CHECK(jaccl_request_test(&trial->requests[index]), "a call outlives the failure");
        (void)jaccl_request_succeeded(&trial->requests[index], &error);
        jaccl_request_release(&trial->requests[index]);
    }
    jaccl_group_release(trial->groups[0]);
    jaccl_group_release(trial->groups[1]);
    jaccl_world_release(world);
    CHECK(jaccl_memory_held() == 0, "%ld allocations are left", jaccl_memory_held());
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    struct input input = {data, size};
    struct trial trial = {0};
    set_up(&trial);
    while (input.left > 0) {
        act(&trial, &input);
    }
    tear_down(&trial);
    return 0;
}
