// A request turns checked arguments into one of the engine's calls, and words how that ended.
#include "api/arguments.h"
#include "api/error.h"
#include "engine/control/shutdown.h"
#include "engine/progress/threads.h"

enum {
    SMALL_CALL_BYTES = 16 * 1024,
    // A buffer this large has left the cache by the time the call ends.
    BYPASS_CACHE_BYTES = 16 * 1024 * 1024,
    CALLS_IN_AN_ERROR = 4,
};

// What an uneven call needs besides. Only an all-to-all uses more than the first row of `offsets`.
struct uneven {
    struct jaccl_call prelude;
    size_t received_bytes[JACCL_MAX_RANKS];
    size_t offsets[];
};

struct request {
    struct jaccl_call call;
    struct uneven *uneven;
    bool holds_group;
};

static_assert(sizeof(struct request) <= sizeof(struct jaccl_request), "raise JACCL_REQUEST_BYTES");
static_assert(alignof(struct request) <= alignof(struct jaccl_request), "a request is aligned");

static struct jaccl_call *call_of(const struct jaccl_request *request) {
    return &((struct request *)request)->call;
}

// A signature has room for one size, so the ranks of an uneven call compare a hash (FNV-1a)
// instead.
static uint64_t hash_counts(const size_t *counts, unsigned size, size_t row_bytes) {
    uint64_t hash = UINT64_C(0xcbf29ce484222325);
    for (unsigned index = 0; index <= size; index++) {
        uint64_t number = index < size ? counts[index] : row_bytes;
        for (unsigned byte = 0; byte < sizeof number; byte++) {
            hash = (hash ^ (uint8_t)(number >> (8 * byte))) * UINT64_C(0x100000001b3);
        }
    }
    return hash;
}

static struct jaccl_signature signature_of(const struct jaccl_group *group,
                                           const struct jaccl_arguments *arguments,
                                           size_t even_bytes) {
    const struct jaccl_traits *traits = jaccl_traits_of(arguments->operation);
    struct jaccl_signature signature = {.bytes = even_bytes, .dtype = arguments->dtype};
    if (traits->message) {
        signature.tag = (uint32_t)arguments->tag;
        return signature;
    }
    signature.operation = (uint8_t)arguments->operation;
    signature.reduction = (uint8_t)arguments->reduction;
    signature.root = (uint8_t)arguments->rank;
    signature.uneven = even_bytes == SIZE_MAX;
    if (signature.uneven) {
        // The ranks of an all-to-all share only the length of a row.
        unsigned shared = arguments->received_counts != NULL ? 0 : group->layout.size;
        signature.bytes = hash_counts(arguments->counts, shared, arguments->block_bytes);
    } else if (traits->input_has_blocks && traits->contributors != JACCL_ROOT) {
        signature.bytes *= group->layout.size; // Errors give the size of what the program passed.
    }
    return signature;
}

// Fills in as much of a call as an error needs, and as its prelude shares.
static void describe(struct jaccl_call *call, struct jaccl_group *group,
                     const struct jaccl_arguments *arguments) {
    bool message = jaccl_traits_of(arguments->operation)->message;
    bool from_any = jaccl_arguments_are_from_any(arguments);
    unsigned rank = from_any ? 0 : (unsigned)arguments->rank;
    size_t even_bytes = jaccl_arguments_even_bytes(group, arguments);
    call->group = group;
    call->pattern = (struct jaccl_pattern){
        .operation = arguments->operation,
        .root = rank,
        .block_bytes = even_bytes,
        .message_wires = message ? group->world->wires_to[group->members[rank]] : 0,
    };
    call->header = (struct jaccl_header){
        .signature = signature_of(group, arguments, even_bytes),
        .stream =
            group->number * JACCL_STREAM_KINDS + (message ? JACCL_MESSAGES : JACCL_COLLECTIVES),
        .kind = JACCL_FRAME_DATA,
    };
    call->peer = from_any ? JACCL_ANY_PEER : group->members[rank];
    call->timeout_ns = arguments->timeout_ns
                           ? arguments->timeout_ns
                           : atomic_load_explicit(&group->timeout_ns, memory_order_relaxed);
    call->has_own_timeout = arguments->timeout_ns != 0;
    call->from_any = from_any;
    call->background = arguments->background;
    call->prelude = NULL;
    call->is_prelude = false;
    call->bypass_cache = false;
    call->small = true;
}

static void attach_buffers(struct jaccl_call *call, const struct jaccl_arguments *arguments,
                           struct jaccl_extents extents) {
    // A barrier has no buffers, but even an empty copy needs valid pointers.
    static char nothing;
    call->input = arguments->input != NULL ? arguments->input : &nothing;
    call->output = arguments->output != NULL ? arguments->output : &nothing;
    size_t array_bytes = extents.input > extents.output ? extents.input : extents.output;
    call->small = (extents.input != 0 ? extents.input : extents.output) <= SMALL_CALL_BYTES;
    // In place, each line has just been read, so writing it through the cache is free.
    call->bypass_cache =
        array_bytes >= BYPASS_CACHE_BYTES && !(extents.input != 0 && call->input == call->output);
}

static void attach_kernels(struct jaccl_call *call, enum jaccl_dtype dtype,
                           enum jaccl_reduction reduction) {
    call->final_kernel = jaccl_kernel_find(dtype, reduction);
    call->partial_kernel =
        reduction == JACCL_MEAN ? jaccl_kernel_find(dtype, JACCL_SUM) : call->final_kernel;
    call->pattern.wide_partials = jaccl_kernel_needs_wide_partials(dtype, reduction);
}

// The prelude gathers the ranks' rows of offsets in place.
static void add_prelude(struct request *request, const struct jaccl_arguments *arguments,
                        const size_t *own_row) {
    struct jaccl_call *call = &request->call;
    struct jaccl_call *prelude = &request->uneven->prelude;
    unsigned size = call->group->layout.size;
    describe(prelude, call->group, arguments);
    prelude->is_prelude = true;
    prelude->pattern.operation = JACCL_ALL_GATHER;
    prelude->pattern.block_bytes = (size + 1) * sizeof *own_row;
    prelude->input = (const char *)own_row;
    prelude->output = (char *)request->uneven->offsets;
    for (unsigned rank = 0; rank < size; rank++) {
        request->uneven->received_bytes[rank] =
            arguments->received_counts[rank] * arguments->block_bytes;
    }
    call->prelude = prelude;
    call->received_bytes = request->uneven->received_bytes;
}

__attribute__((noinline)) static bool attach_counts(struct request *request,
                                                    const struct jaccl_arguments *arguments) {
    struct jaccl_call *call = &request->call;
    const struct jaccl_layout *layout = &call->group->layout;
    bool exchanges = arguments->received_counts != NULL;
    size_t row_length = layout->size + 1;
    size_t rows = exchanges ? layout->size : 1;
    request->uneven = jaccl_allocate(sizeof(struct uneven) + rows * row_length * sizeof(size_t));
    if (request->uneven == NULL) {
        return false;
    }
    size_t *row = request->uneven->offsets + (exchanges ? layout->rank * row_length : 0);
    size_t longest = 0;
    row[0] = 0;
    for (unsigned rank = 0; rank < layout->size; rank++) {
        size_t bytes = arguments->counts[rank] * arguments->block_bytes;
        row[rank + 1] = row[rank] + bytes;
        longest = bytes > longest ? bytes : longest;
    }
    call->pattern.offsets = request->uneven->offsets;
    call->pattern.block_bytes = longest;
    if (exchanges) {
        add_prelude(request, arguments, row);
    }
    return true;
}

static void add_last_calls(struct jaccl_world *world, struct jaccl_error *error) {
    jaccl_wire_lock(&world->wires[0]);
    unsigned count = jaccl_history_length(&world->history);
    const char *before = "\nThis rank's last calls: ";
    for (unsigned age = count < CALLS_IN_AN_ERROR ? count : CALLS_IN_AN_ERROR; age-- > 0;) {
        struct jaccl_call_text call = jaccl_call_describe(jaccl_history_at(&world->history, age));
        jaccl_text_append(error->text, sizeof error->text, "%s%s", before, call.text);
        before = "; ";
    }
    jaccl_wire_unlock(&world->wires[0]);
}

// Words the world's failure as that of the call with this name.
static void show_failure(struct jaccl_world *world, const char *name, struct jaccl_error *error) {
    if (error != NULL) {
        // The process may exit on this error before the watchdog has had its turn.
        jaccl_world_announce_failure(world);
        atomic_store(&world->failure_shown, true);
        jaccl_error_set(error, world->failure.status, world->failure.ranks,
                        "%s failed on rank %u: %s", name, world->rank, world->failure.message);
        error->cable = world->failure.cable;
        add_last_calls(world, error);
    }
}

// The program may exit as soon as it hears of a failure, so the trace gets a second to be saved.
static void await_trace(struct jaccl_trace *trace) {
    uint64_t deadline_ns = jaccl_clock_ns() + JACCL_SECOND;
    while (trace != NULL && !atomic_load(&trace->saved) && jaccl_clock_ns() < deadline_ns) {
        jaccl_sleep(JACCL_MILLISECOND);
    }
}

// Words why a call failed, or why the engine refused it.
__attribute__((cold, noinline)) static void
explain(const struct jaccl_call *call, enum jaccl_status status, struct jaccl_error *error) {
    if (status == JACCL_CLOSED) {
        jaccl_error_set(error, status, 0, "the group is closed");
    } else if (jaccl_world_health(call->group->world) != JACCL_FAILED) {
        jaccl_error_set(error, status, 0, "there is no memory for the call");
    } else {
        struct jaccl_call_info info = jaccl_call_info_of(call);
        show_failure(call->group->world, jaccl_call_describe(&info).text, error);
        await_trace(call->group->world->trace);
    }
}

bool jaccl_arguments_check(const struct jaccl_group *group, const struct jaccl_arguments *arguments,
                           struct jaccl_error *error) {
    if (!jaccl_arguments_are_valid(group, arguments, error)) {
        return false;
    }
    bool failed = jaccl_world_health(group->world) == JACCL_FAILED;
    if (failed) {
        show_failure(group->world, jaccl_traits_of(arguments->operation)->name, error);
    }
    return !failed;
}

// Calling the steps one by one would cost a small call a twentieth of its time.
__attribute__((flatten)) bool jaccl_request_start(struct jaccl_request *request,
                                                  struct jaccl_group *group,
                                                  const struct jaccl_arguments *arguments,
                                                  struct jaccl_error *error) {
    struct request *inside = (struct request *)request;
    struct jaccl_call *call = &inside->call;
    if (!jaccl_arguments_are_valid(group, arguments, error)) {
        return false;
    }
    struct jaccl_extents extents = jaccl_arguments_extents(group, arguments);
    if (jaccl_extents_meet(extents, arguments) && jaccl_arguments_overlap(group, arguments)) {
        return JACCL_REFUSE(error, JACCL_BAD_VALUE, "the output overlaps the input");
    }
    describe(call, group, arguments);
    attach_buffers(call, arguments, extents);
    if (jaccl_traits_of(arguments->operation)->reduces) {
        attach_kernels(call, (enum jaccl_dtype)arguments->dtype, arguments->reduction);
    } else if (arguments->operation == JACCL_BARRIER) {
        attach_kernels(call, JACCL_UINT8, JACCL_SUM); // It combines its empty frames.
    }
    inside->uneven = NULL;
    enum jaccl_status status = JACCL_NO_MEMORY;
    if (call->pattern.block_bytes != SIZE_MAX || attach_counts(inside, arguments)) {
        status = jaccl_call_start(call);
    }
    if (status != JACCL_OK) {
        explain(call, status, error);
        jaccl_free(inside->uneven);
        return false;
    }
    // Nothing looks at the group of a call that went well, and a small call would feel the cost of
    // counting a reference.
    inside->holds_group = !jaccl_call_done(call) ||
                          atomic_load_explicit(&call->status, memory_order_relaxed) != JACCL_OK;
    if (inside->holds_group) {
        jaccl_group_retain(group);
    }
    return true;
}

bool jaccl_request_test(const struct jaccl_request *request) {
    return jaccl_call_done(call_of(request));
}

bool jaccl_request_wait(struct jaccl_request *request, uint64_t duration_ns) {
    struct jaccl_call *call = call_of(request);
    return jaccl_call_done(call) ||
           (!call->group->world->inherited && jaccl_call_wait(call, duration_ns));
}

void jaccl_request_set_awaited(struct jaccl_request *request, bool awaited) {
    unsigned before = awaited ? atomic_fetch_add(&call_of(request)->waiters, 1)
                              : atomic_fetch_sub(&call_of(request)->waiters, 1);
    JACCL_ASSERT(awaited || before > 0);
}

bool jaccl_request_succeeded(const struct jaccl_request *request, struct jaccl_error *error) {
    JACCL_CHECK(jaccl_call_done(call_of(request)) || call_of(request)->group->world->inherited);
    const struct jaccl_call *call = call_of(request);
    int status = atomic_load_explicit(&call->status, memory_order_relaxed);
    if (status != JACCL_OK && !jaccl_world_is_inherited(call->group->world, error)) {
        explain(call, (enum jaccl_status)status, error);
    }
    return status == JACCL_OK;
}

unsigned jaccl_request_sender(const struct jaccl_request *request) {
    return call_of(request)->pattern.root;
}

uint64_t jaccl_request_waits_for(const struct jaccl_request *request) {
    const struct jaccl_call *call = call_of(request);
    if (jaccl_call_done(call) || call->group->world->inherited) {
        return 0;
    }
    struct jaccl_world *world = call->group->world;
    uint64_t peers = 0;
    jaccl_world_lock(world);
    for (unsigned index = 0; index < world->wire_count && !jaccl_call_done(call); index++) {
        // A call that is queued behind others of its stream waits for whomever the oldest does.
        const struct jaccl_wire *wire = &world->wires[index];
        for (const struct jaccl_part *part = NULL; (part = jaccl_wire_next_part(wire, part));) {
            peers |= part->call->stream == call->stream ? part->waits_for : 0;
        }
    }
    jaccl_world_unlock(world);
    return peers;
}

void jaccl_request_release(struct jaccl_request *request) {
    struct request *inside = (struct request *)request;
    if (inside->uneven != NULL) {
        jaccl_free(inside->uneven);
    }
    if (inside->holds_group) {
        jaccl_group_release(inside->call.group);
    }
}
