// A verbs program that knows nothing of jaccl: two hosts bounce a checked message, and the first
// prints the mean time of one crossing in microseconds.
//
//     ping_pong threads|processes BYTES ROUNDS
#include <dlfcn.h>
#include <infiniband/verbs.h>
#include <pthread.h>
#include <sched.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define MUST(condition) must((condition), #condition)

enum {
    SLOT_BYTES = 1 << 20,
    ACCESS = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE,
    MAX_RECEIVES = 32,
    DEADLINE_SECONDS = 60,
    POLLS_BEFORE_YIELDING = 256,
};

// What an id stands for, and which slot of the region it uses.
enum direction {
    SEND,
    RECEIVE,
};

struct address {
    union ibv_gid gid;
    uint32_t qpn;
    uint32_t lid;
};

struct host {
    unsigned rank;
    int socket;
    uint32_t bytes;
    long rounds;
    long completed[2];
    uint8_t *slots;
    struct ibv_context *context;
    struct ibv_pd *pd;
    struct ibv_cq *cq;
    struct ibv_mr *mr;
    struct ibv_qp *qp;
};

static void must(bool holds, const char *text) {
    if (!holds) {
        (void)fprintf(stderr, "not true: %s\n", text);
        _Exit(1);
    }
}

static double seconds(void) {
    struct timespec now;
    MUST(clock_gettime(CLOCK_MONOTONIC, &now) == 0);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

static void swap(const struct host *host, void *data, size_t bytes) {
    MUST(write(host->socket, data, bytes) == (ssize_t)bytes);
    MUST(recv(host->socket, data, bytes, MSG_WAITALL) == (ssize_t)bytes);
}

static void barrier(const struct host *host) {
    char token = 0;
    swap(host, &token, 1);
}

static void open_host(struct host *host) {
    struct ibv_device **devices = ibv_get_device_list(NULL);
    MUST(devices != NULL && devices[0] != NULL);
    host->context = ibv_open_device(devices[0]);
    ibv_free_device_list(devices);
    MUST(host->context != NULL);
    host->pd = ibv_alloc_pd(host->context);
    host->cq = ibv_create_cq(host->context, MAX_RECEIVES + 1, NULL, NULL, 0);
    // Aligned to its size, it cannot cross a 4 GiB boundary.
    size_t region_bytes = (size_t)2 * SLOT_BYTES;
    host->slots = aligned_alloc(region_bytes, region_bytes);
    MUST(host->pd != NULL && host->cq != NULL && host->slots != NULL);
    memset(host->slots, 0, region_bytes);
    host->mr = ibv_reg_mr(host->pd, host->slots, region_bytes, ACCESS);
    struct ibv_qp_init_attr wanted = {
        .send_cq = host->cq,
        .recv_cq = host->cq,
        .cap = {.max_send_wr = 512, .max_recv_wr = 512, .max_send_sge = 1, .max_recv_sge = 1},
        .qp_type = IBV_QPT_UC,
    };
    host->qp = ibv_create_qp(host->pd, &wanted);
    MUST(host->mr != NULL && host->qp != NULL);
}

static void connect_host(struct host *host) {
    struct ibv_port_attr port;
    MUST(ibv_query_port(host->context, 1, &port) == 0 && port.state == IBV_PORT_ACTIVE);
    struct address address = {.qpn = host->qp->qp_num, .lid = port.lid};
    MUST(ibv_query_gid(host->context, 1, 1, &address.gid) == 0);
    swap(host, &address, sizeof address);

    struct ibv_qp_attr next = {
        .qp_state = IBV_QPS_INIT,
        .port_num = 1,
        .qp_access_flags = ACCESS,
        .path_mtu = port.active_mtu,
        .dest_qp_num = address.qpn,
        .ah_attr = {.grh = {.dgid = address.gid, .sgid_index = 1, .hop_limit = 1},
                    .dlid = (uint16_t)address.lid,
                    .is_global = 1,
                    .port_num = 1},
    };
    int mask = IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS;
    MUST(ibv_modify_qp(host->qp, &next, mask) == 0);
    next.qp_state = IBV_QPS_RTR;
    mask = IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
    MUST(ibv_modify_qp(host->qp, &next, mask) == 0);
    next.qp_state = IBV_QPS_RTS;
    MUST(ibv_modify_qp(host->qp, &next, IBV_QP_STATE | IBV_QP_SQ_PSN) == 0);
}

static uint8_t *slot(const struct host *host, enum direction direction) {
    return host->slots + (size_t)direction * SLOT_BYTES;
}

static void post(struct host *host, enum direction direction) {
    struct ibv_sge buffer = {(uintptr_t)slot(host, direction), host->bytes, host->mr->lkey};
    if (direction == SEND) {
        struct ibv_send_wr *refused = NULL;
        struct ibv_send_wr work = {.wr_id = SEND,
                                   .sg_list = &buffer,
                                   .num_sge = 1,
                                   .opcode = IBV_WR_SEND,
                                   .send_flags = IBV_SEND_SIGNALED};
        MUST(ibv_post_send(host->qp, &work, &refused) == 0);
    } else {
        struct ibv_recv_wr *refused = NULL;
        struct ibv_recv_wr work = {.wr_id = RECEIVE, .sg_list = &buffer, .num_sge = 1};
        MUST(ibv_post_recv(host->qp, &work, &refused) == 0);
    }
}

static void await(struct host *host, enum direction direction, long count) {
    for (long polls = 0; host->completed[direction] < count; polls++) {
        struct ibv_wc completion;
        int found = ibv_poll_cq(host->cq, 1, &completion);
        MUST(found >= 0);
        if (found == 1) {
            MUST(completion.status == IBV_WC_SUCCESS && completion.byte_len == host->bytes);
            host->completed[completion.wr_id]++;
        } else if (polls > POLLS_BEFORE_YIELDING) {
            MUST(sched_yield() == 0);
        }
    }
}

// A message carries its round and its sender in its first and last bytes.
static uint8_t mark(long round, unsigned rank) {
    return (uint8_t)(2 * round + rank + 1);
}

static void throw_ball(struct host *host, long round) {
    slot(host, SEND)[0] = slot(host, SEND)[host->bytes - 1] = mark(round, host->rank);
    post(host, SEND);
    await(host, SEND, round + 1);
}

static void catch_ball(struct host *host, long round) {
    await(host, RECEIVE, round + 1);
    uint8_t expected = mark(round, 1 - host->rank);
    MUST(slot(host, RECEIVE)[0] == expected && slot(host, RECEIVE)[host->bytes - 1] == expected);
    post(host, RECEIVE);
}

static void play(struct host *host) {
    open_host(host);
    connect_host(host);
    for (uint32_t i = 0; i < MAX_RECEIVES && i * host->bytes < SLOT_BYTES; i++) {
        post(host, RECEIVE);
    }
    barrier(host);
    double start = seconds();
    for (long round = 0; round < host->rounds; round++) {
        (host->rank == 0 ? throw_ball : catch_ball)(host, round);
        (host->rank == 0 ? catch_ball : throw_ball)(host, round);
    }
    if (host->rank == 0) {
        MUST(printf("%.3f\n", (seconds() - start) * 1e6 / 2 / (double)host->rounds) > 0);
    }
    barrier(host);
    MUST(ibv_destroy_qp(host->qp) == 0 && ibv_dereg_mr(host->mr) == 0);
    MUST(ibv_destroy_cq(host->cq) == 0 && ibv_dealloc_pd(host->pd) == 0);
    MUST(ibv_close_device(host->context) == 0);
    free(host->slots);
}

// Threads share their environment, so each has to tell the emulator which host it is.
static void *play_as_thread(void *argument) {
    struct host *host = argument;
    bool (*join)(uint32_t) = (bool (*)(uint32_t))dlsym(RTLD_DEFAULT, "jaccl_fabric_join");
    MUST(join != NULL && join(host->rank));
    play(host);
    return NULL;
}

static void play_as_processes(struct host hosts[2]) {
    pid_t child = fork();
    MUST(child >= 0);
    unsigned rank = child == 0 ? 1 : 0;
    alarm(DEADLINE_SECONDS); // a fork clears it
    MUST(setenv("JACCL_FABRIC_HOST", rank == 0 ? "0" : "1", 1) == 0);
    MUST(close(hosts[1 - rank].socket) == 0);
    play(&hosts[rank]);
    int status = 0;
    MUST(child == 0 || (waitpid(child, &status, 0) == child && status == 0));
}

int main(int count, char **arguments) {
    MUST(count == 4);
    long bytes = strtol(arguments[2], NULL, 10);
    long rounds = strtol(arguments[3], NULL, 10);
    MUST(bytes > 0 && bytes <= SLOT_BYTES && rounds > 0);
    int sockets[2];
    MUST(socketpair(AF_UNIX, SOCK_STREAM, 0, sockets) == 0);
    struct host hosts[2];
    for (unsigned rank = 0; rank < 2; rank++) {
        hosts[rank] = (struct host){
            .rank = rank, .socket = sockets[rank], .bytes = (uint32_t)bytes, .rounds = rounds};
    }
    if (strcmp(arguments[1], "processes") == 0) {
        play_as_processes(hosts);
        return 0;
    }
    MUST(strcmp(arguments[1], "threads") == 0);
    alarm(DEADLINE_SECONDS);
    pthread_t other;
    MUST(pthread_create(&other, NULL, play_as_thread, &hosts[1]) == 0);
    play_as_thread(&hosts[0]);
    MUST(pthread_join(other, NULL) == 0);
    return 0;
}
