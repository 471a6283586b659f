#include "links/rdma/queue_pair.h"

#include <errno.h>

#include "base/assert.h"
#include "base/trap.h"

enum {
    // Only reliable queue pairs use these. The timers are in the encodings of the verbs standard.
    ACKNOWLEDGE_WITHIN_67_MS = 14,
    NOT_READY_PAUSE_640_US = 12,
    RETRIES = 7,
    // Thunderbolt takes 1; RoCE v2 may cross routers.
    ROUTED_HOPS = 64,
    PSN_MASK = 0xffffff,
};

// Newer libraries read more than the declared structure.
struct padded_attributes {
    struct jaccl_ibv_qp_attr attributes;
    uint8_t room[64];
};

static bool modify(const struct jaccl_rdma_queue_pair *pair, const struct jaccl_rdma_device *device,
                   const struct jaccl_ibv_qp_attr *attributes, int mask, const char *step,
                   struct jaccl_rdma_fault *fault) {
    struct padded_attributes padded = {.attributes = *attributes};
    mask |= JACCL_IBV_QP_STATE;
    int code = device->library.modify_qp(pair->handle, &padded.attributes, mask);
    return code == 0 || jaccl_rdma_fault_set(fault, step, code);
}

bool jaccl_rdma_queue_pair_create(struct jaccl_rdma_queue_pair *pair,
                                  const struct jaccl_rdma_device *device,
                                  struct jaccl_rdma_fault *fault) {
    uint32_t blocks = pair->shape.slots * (pair->shape.slot_bytes / JACCL_RDMA_BLOCK_BYTES);
    struct jaccl_ibv_qp_init_attr request = {
        .send_cq = device->completions,
        .recv_cq = device->completions,
        .cap = {.max_send_wr = blocks, .max_recv_wr = blocks, .max_send_sge = 1, .max_recv_sge = 1},
        .qp_type = pair->reliable ? JACCL_IBV_QPT_RC : JACCL_IBV_QPT_UC,
    };
    errno = 0;
    pair->handle = device->library.create_qp(device->domain, &request);
    if (pair->handle == NULL) {
        return jaccl_rdma_fault_set(fault, "ibv_create_qp", errno);
    }
    if (request.cap.max_send_wr < blocks || request.cap.max_recv_wr < blocks) {
        return jaccl_rdma_fault_set(fault, "depth", 0);
    }
    pair->key = device->region->lkey;
    struct jaccl_ibv_qp_attr attributes = {
        .qp_state = JACCL_IBV_QPS_INIT,
        .qp_access_flags = JACCL_RDMA_ACCESS,
        .port_num = JACCL_RDMA_PORT,
    };
    int mask = JACCL_IBV_QP_PKEY_INDEX | JACCL_IBV_QP_PORT | JACCL_IBV_QP_ACCESS_FLAGS;
    return modify(pair, device, &attributes, mask, "ibv_modify_qp to INIT", fault);
}

bool jaccl_rdma_queue_pair_connect(struct jaccl_rdma_queue_pair *pair,
                                   const struct jaccl_rdma_device *device, uint64_t nonce,
                                   const struct jaccl_rdma_address *peer,
                                   struct jaccl_rdma_fault *fault) {
    const struct jaccl_rdma_port *port = &device->port;
    struct jaccl_ibv_global_route path = {
        .dgid = peer->port.gid,
        .sgid_index = (uint8_t)port->gid_index,
        .hop_limit = port->link_layer == JACCL_IBV_LINK_LAYER_ETHERNET ? ROUTED_HOPS : 1,
    };
    struct jaccl_ibv_qp_attr receiving = {
        .qp_state = JACCL_IBV_QPS_RTR,
        .path_mtu = port->mtu < peer->port.mtu ? port->mtu : peer->port.mtu,
        .rq_psn = (uint32_t)(peer->nonce & PSN_MASK),
        .dest_qp_num = peer->numbers[pair->tag],
        .ah_attr = {.grh = path,
                    .dlid = peer->port.lid,
                    .is_global = 1,
                    .port_num = JACCL_RDMA_PORT},
    };
    struct jaccl_ibv_qp_attr sending = {.qp_state = JACCL_IBV_QPS_RTS,
                                        .sq_psn = (uint32_t)(nonce & PSN_MASK)};
    int receiving_mask =
        JACCL_IBV_QP_AV | JACCL_IBV_QP_PATH_MTU | JACCL_IBV_QP_DEST_QPN | JACCL_IBV_QP_RQ_PSN;
    int sending_mask = JACCL_IBV_QP_SQ_PSN;
    if (pair->reliable) {
        receiving.min_rnr_timer = NOT_READY_PAUSE_640_US;
        receiving_mask |= JACCL_IBV_QP_MAX_DEST_RD_ATOMIC | JACCL_IBV_QP_MIN_RNR_TIMER;
        sending.timeout = ACKNOWLEDGE_WITHIN_67_MS;
        sending.retry_cnt = RETRIES;
        sending.rnr_retry = RETRIES;
        sending_mask |= JACCL_IBV_QP_TIMEOUT | JACCL_IBV_QP_RETRY_CNT | JACCL_IBV_QP_RNR_RETRY |
                        JACCL_IBV_QP_MAX_QP_RD_ATOMIC;
    }
    return modify(pair, device, &receiving, receiving_mask, "ibv_modify_qp to RTR", fault) &&
           modify(pair, device, &sending, sending_mask, "ibv_modify_qp to RTS", fault);
}

int jaccl_rdma_queue_pair_send(struct jaccl_rdma_queue_pair *pair, const uint8_t *start,
                               uint32_t key, uint32_t messages, uint32_t message_blocks) {
    struct jaccl_ibv_sge buffers[JACCL_RDMA_LONGEST_RUN];
    struct jaccl_ibv_send_wr chain[JACCL_RDMA_LONGEST_RUN];
    uint32_t bytes = message_blocks * JACCL_RDMA_BLOCK_BYTES;
    JACCL_CHECK(bytes > 0 && messages > 0 && messages * bytes <= JACCL_RDMA_FRAME_BYTES);
    for (uint32_t index = 0; index < messages; index++) {
        bool is_last = index + 1 == messages;
        buffers[index] =
            (struct jaccl_ibv_sge){(uintptr_t)start + ((size_t)index * bytes), bytes, key};
        // Thunderbolt completes every send, so other devices are asked to do the same.
        chain[index] = (struct jaccl_ibv_send_wr){
            .wr_id = pair->tag << JACCL_RDMA_TAG_SHIFT,
            .next = is_last ? NULL : &chain[index + 1],
            .sg_list = &buffers[index],
            .num_sge = 1,
            .opcode = JACCL_IBV_WR_SEND,
            .send_flags = JACCL_IBV_SEND_SIGNALED,
        };
    }
    struct jaccl_ibv_send_wr *refused = NULL;
    jaccl_trap_arm();
    int code = pair->handle->context->ops.post_send(pair->handle, chain, &refused);
    return jaccl_trap_disarm() ? JACCL_RDMA_FAULTED : code;
}

int jaccl_rdma_queue_pair_receive(struct jaccl_rdma_queue_pair *pair, uint32_t messages) {
    struct jaccl_ibv_sge buffers[JACCL_RDMA_LONGEST_RUN];
    struct jaccl_ibv_recv_wr chain[JACCL_RDMA_LONGEST_RUN];
    // No slot is posted while it holds a message that has yet to be accepted.
    JACCL_CHECK(pair->receives_posted + messages - pair->messages_accepted <= pair->shape.slots);
    int code = 0;
    while (messages > 0 && code == 0) {
        uint32_t count = messages < JACCL_RDMA_LONGEST_RUN ? messages : JACCL_RDMA_LONGEST_RUN;
        for (uint32_t index = 0; index < count; index++) {
            uint32_t nth = pair->receives_posted++;
            buffers[index] = (struct jaccl_ibv_sge){(uintptr_t)jaccl_rdma_receive_slot(pair, nth),
                                                    jaccl_rdma_receive_bytes(pair, nth), pair->key};
            chain[index] = (struct jaccl_ibv_recv_wr){
                .wr_id = pair->tag << JACCL_RDMA_TAG_SHIFT | JACCL_RDMA_RECEIVE_BIT,
                .next = index + 1 < count ? &chain[index + 1] : NULL,
                .sg_list = &buffers[index],
                .num_sge = 1,
            };
        }
        struct jaccl_ibv_recv_wr *refused = NULL;
        jaccl_trap_arm();
        code = pair->handle->context->ops.post_recv(pair->handle, chain, &refused);
        code = jaccl_trap_disarm() ? JACCL_RDMA_FAULTED : code;
        messages -= count;
    }
    return code;
}

bool jaccl_rdma_queue_pair_is_in_error(const struct jaccl_rdma_queue_pair *pair,
                                       const struct jaccl_rdma_device *device) {
    struct padded_attributes padded = {0};
    struct jaccl_ibv_qp_init_attr initial = {0};
    int code =
        device->library.query_qp(pair->handle, &padded.attributes, JACCL_IBV_QP_STATE, &initial);
    return code == 0 && padded.attributes.qp_state == JACCL_IBV_QPS_ERR;
}

int jaccl_rdma_queue_pair_destroy(struct jaccl_rdma_queue_pair *pair,
                                  const struct jaccl_rdma_device *device) {
    JACCL_ASSERT(!device->down);
    int code = pair->handle == NULL ? 0 : device->library.destroy_qp(pair->handle);
    if (code == 0) {
        pair->handle = NULL;
    }
    return code;
}
