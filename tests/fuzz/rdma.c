// A cable that loses messages, fails or shortens their completions, and rewrites their heads.
#include "base/memory.h"
#include "fuzz/link_pair.h"
#include "links/rdma/state.h"
#include "support/check.h"

const uint32_t longest_payload = JACCL_MAX_PAYLOAD_BYTES;

enum {
    COMPLETIONS = 1024,
};

enum mishap {
    NO_MISHAP,
    LOSE,
    FAIL,
    SHORTEN,
    REWRITE,
};

static struct host {
    struct jaccl_ibv_context context; // first, so that it leads to its host
    struct jaccl_ibv_cq queue;
    struct jaccl_ibv_qp pairs[JACCL_RDMA_PAIRS];
    struct jaccl_rdma_link *link;
    uint32_t delivered[JACCL_RDMA_PAIRS];
    struct jaccl_ibv_wc completions[COMPLETIONS];
    uint32_t completed;
    uint32_t polled;
    bool has_lost;

    // What happens to a message to this host, after so many others.
    enum mishap mishap;
    uint32_t countdown;
    uint32_t offset;
    uint8_t forged[4];
} hosts[2];

static bool harmed;

static void complete(struct host *host, struct jaccl_ibv_wc completion) {
    CHECK(host->completed - host->polled < COMPLETIONS, "the completion queue overflows");
    host->completions[host->completed++ % COMPLETIONS] = completion;
}

static void deliver(struct host *host, uint32_t index, const uint8_t *message, uint32_t bytes) {
    const struct jaccl_rdma_queue_pair *pair = &host->link->pairs[index];
    bool expected = host->delivered[index] != pair->receives_posted;
    CHECK(expected || harmed, "a message was sent without a receive for it");
    enum mishap mishap = host->countdown-- == 0 ? host->mishap : NO_MISHAP;
    if (!expected || mishap == LOSE) {
        host->has_lost = true;
        return;
    }
    uint32_t posted_bytes = jaccl_rdma_receive_bytes(pair, host->delivered[index]);
    CHECK(bytes == posted_bytes || harmed || host->has_lost,
          "a message met a receive of another size");
    mishap = bytes > posted_bytes ? FAIL : mishap;
    uint8_t *slot = jaccl_rdma_receive_slot(pair, host->delivered[index]++);
    bytes /= mishap == SHORTEN ? 2 : 1;
    memcpy(slot, message, mishap == FAIL ? 0 : bytes);
    if (mishap == REWRITE) {
        memcpy(slot + host->offset, host->forged, sizeof host->forged);
    }
    complete(host,
             (struct jaccl_ibv_wc){.wr_id = index << JACCL_RDMA_TAG_SHIFT | JACCL_RDMA_RECEIVE_BIT,
                                   .status = mishap == FAIL,
                                   .byte_len = bytes});
}

static int post_send(struct jaccl_ibv_qp *pair, struct jaccl_ibv_send_wr *request,
                     struct jaccl_ibv_send_wr **refused) {
    (void)refused;
    struct host *host = (struct host *)pair->context;
    for (; request != NULL; request = request->next) {
        const uint8_t *message = (const uint8_t *)(uintptr_t)request->sg_list->addr;
        deliver(&hosts[host == hosts], (uint32_t)(pair - host->pairs), message,
                request->sg_list->length);
        complete(host, (struct jaccl_ibv_wc){.wr_id = request->wr_id});
    }
    return 0;
}

// The link's own count says which receives are posted.
static int post_recv(struct jaccl_ibv_qp *pair, struct jaccl_ibv_recv_wr *request,
                     struct jaccl_ibv_recv_wr **refused) {
    (void)pair, (void)request, (void)refused;
    return 0;
}

static int poll_cq(struct jaccl_ibv_cq *queue, int capacity, struct jaccl_ibv_wc *completions) {
    struct host *host = (struct host *)queue->context;
    int count = 0;
    while (count < capacity && host->polled != host->completed) {
        completions[count++] = host->completions[host->polled++ % COMPLETIONS];
    }
    return count;
}

static int modify_qp(struct jaccl_ibv_qp *pair, struct jaccl_ibv_qp_attr *attributes, int mask) {
    (void)pair, (void)attributes, (void)mask;
    return 0;
}

static int query_port(struct jaccl_ibv_context *context, uint8_t port,
                      struct jaccl_ibv_port_attr *attributes) {
    (void)context, (void)port;
    attributes->state = JACCL_IBV_PORT_ACTIVE;
    return 0;
}

static void close_link(struct jaccl_link *link) {
    jaccl_free(link);
}

// Each ring is an allocation of its own, so that a sanitizer sees an overrun. They are kept, with
// the frames of earlier inputs in them, as a real link's hold those of earlier laps.
static void equip_pair(struct host *host, unsigned index) {
    static const struct jaccl_rdma_shape shapes[JACCL_RDMA_PAIRS] = {
        {JACCL_RDMA_BLOCK_BYTES, JACCL_RDMA_BASE_SLOTS, JACCL_RDMA_LONGEST_RUN},
        {JACCL_RDMA_FRAME_BYTES, JACCL_RDMA_BULK_SLOTS, 0},
    };
    static uint8_t *all_rings[2][JACCL_RDMA_PAIRS][2];
    uint8_t **rings = all_rings[host - hosts][index];
    for (unsigned way = 0; way < 2 && rings[way] == NULL; way++) {
        rings[way] = calloc(1, jaccl_rdma_ring_bytes(&shapes[index]));
        CHECK(rings[way] != NULL, "no memory");
    }
    host->pairs[index].context = &host->context;
    host->link->pairs[index] = (struct jaccl_rdma_queue_pair){
        .handle = &host->pairs[index],
        .shape = shapes[index],
        .tag = index,
        .send_ring = rings[0],
        .receive_ring = rings[1],
    };
}

void open_pair(struct jaccl_link *ends[2]) {
    static const struct jaccl_link_operations operations = {
        .reserve = jaccl_rdma_reserve,
        .commit = jaccl_rdma_commit,
        .peek = jaccl_rdma_peek,
        .release = jaccl_rdma_release,
        .pump = jaccl_rdma_pump,
        .close = close_link,
    };
    static const uint64_t nonces[2] = {0x9e3779b97f4a7c15, 0xc2b2ae3d27d4eb4f};
    harmed = false;
    for (unsigned side = 0; side < 2; side++) {
        struct host *host = &hosts[side];
        *host = (struct host){
            .context.ops = {.poll_cq = poll_cq, .post_send = post_send, .post_recv = post_recv},
            .queue.context = &host->context,
            .link = jaccl_allocate(sizeof *host->link),
        };
        *host->link = (struct jaccl_rdma_link){
            .link = {.operations = &operations, .peer = 1 - side},
            .pair_count = JACCL_RDMA_PAIRS,
            .nonce = nonces[side],
            .device.library = {.query_port = query_port, .modify_qp = modify_qp},
            .device.completions = &host->queue,
            .monitor.asked = true, // There is no monitor to wake.
        };
        equip_pair(host, JACCL_RDMA_BASE);
        equip_pair(host, JACCL_RDMA_BULK);
        ends[side] = &host->link->link;
        struct jaccl_rdma_address peer = {.nonce = nonces[1 - side],
                                          .pair_count = JACCL_RDMA_PAIRS};
        struct jaccl_rdma_fault fault;
        CHECK(jaccl_rdma_connect(ends[side], "the cable", &peer, &fault), "%s", fault.step);
    }
}

enum harm interfere(struct input *input, struct jaccl_link *ends[2], unsigned side) {
    (void)ends;
    struct host *host = &hosts[side];
    // An input is too short to earn a change of size, so it is given some.
    host->link->sizing =
        (struct jaccl_rdma_sizing){.blocks = 2 + (int)choose(input, JACCL_RDMA_LONGEST_RUN - 1)};
    host->mishap = (enum mishap)(LOSE + choose(input, REWRITE));
    host->countdown = choose(input, 256);
    if (host->mishap != REWRITE) {
        return HARM_LOSS;
    }
    host->offset = choose(input, sizeof(struct jaccl_rdma_head));
    take_bytes(input, host->forged, sizeof host->forged);
    harmed = true;
    return HARM_FORGERY;
}
