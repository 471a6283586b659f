#include "simulator/seeds/cluster.h"

#include <string.h>

#include "base/platform.h"
#include "links/shm/shm.h"
#include "links/tcp/tcp.h"
#include "simulator/seeds/faults.h"

enum {
    CONTROL_SOCKET_BYTES = 64 * 1024,
};

struct cluster cluster;

// Each rank's descriptor for each peer, or 0.
static int link_descriptors[SIM_MAX_RANKS][SIM_MAX_RANKS];
static int control_descriptors[SIM_MAX_RANKS][SIM_MAX_RANKS];

static void draw_machine(void) {
    sim_costs.hop = ONE_OF(0, 0, 1000, 4000);
    sim_costs.block = ONE_OF(0, 0, 440);
    sim_costs.relax = sim_costs.yield = ONE_OF(500, 2000, 8000);
    sim_costs.wake = ONE_OF(100, 5000, 50000);
    sim_costs.network = ONE_OF(1, 20000, 200000);
    sim_scheduling.steps_between_preemptions = ONE_OF(4, 30, 30, 200, 200, 200, 1500, 1500);
    sim_scheduling.longest_spin = ONE_OF(8, 30, 30) * (double)JACCL_MICROSECOND;
    sim_scheduling.longest_oversleep = 25 * JACCL_MILLISECOND;
}

// Short chunks and odd costs let small arrays reach every algorithm.
static void draw_tuning(void) {
    struct jaccl_tuning *tuning = &cluster.tuning;
    unsigned chunk_bytes = (unsigned)program.chunk_bytes;
    tuning->choice = ONE_OF(JACCL_BY_SIZE, JACCL_ALWAYS_SMALL, JACCL_ALWAYS_LARGE);
    // Beyond the budget, a message waits for a loan or for its receive.
    tuning->budget_bytes = ONE_OF(0, 0, 1, 4, 32) * (size_t)chunk_bytes;
    if (chunk_bytes < JACCL_MAX_PAYLOAD_BYTES) {
        tuning->lag = ONE_OF(1, 2);
        tuning->wire_bytes = ONE_OF(64, chunk_bytes, 4 * chunk_bytes);
        tuning->costs = (struct jaccl_costs){.hop_ns = 2 * chunk_bytes, .copy_ns = 8192};
    }
}

void cluster_draw(void) {
    draw_machine();
    draw_tuning();
    bool has_cables = program.transport == JACCL_RDMA;
    cluster.has_control_connections = program.is_mixed || sim_chance(80);
    cluster.has_network =
        program.is_mixed || (cluster.has_control_connections && has_cables && sim_chance(25));
    cluster.meets_on_cables = !cluster.has_control_connections && has_cables && sim_chance(50);
    cluster.quirks = sim_chance(50) ? UINT32_MAX : (uint32_t)sim_random();
    unsigned oldest = ONE_OF(JACCL_PROFILE_26_2, JACCL_PROFILE_26_3, JACCL_PROFILE_26_3);
    for (unsigned rank = 0; rank < program.cabling.size; rank++) {
        cluster.profiles[rank] =
            (uint8_t)(oldest + sim_random_below(JACCL_PROFILE_27 + 1 - oldest));
    }
    cluster.spin_ns = ONE_OF(0, 20000, JACCL_DEFAULT_SPIN_NS, JACCL_DEFAULT_SPIN_NS);
    cluster.oversubscribed = sim_chance(40);
}

static void build_fabric(void) {
    struct jaccl_fabric_plan plan = {
        .seed = sim_random(),
        // Poisoning every receive of a new link would take longer than most seeds.
        .quirks = cluster.quirks & ~(uint32_t)JACCL_QUIRK_POISON_RECEIVES,
        .idle_limit_ns = 10 * JACCL_SECOND,
        .fault_count = faults.fabric_count,
    };
    memcpy(plan.profiles, cluster.profiles, sizeof cluster.profiles);
    sim_fabric_create(&program.cabling, plan, faults.on_fabric);
    sim_sockets_use_cables = cluster.meets_on_cables;
    sim_after_sending = faults_follow_up;
}

static void add_sockets(int descriptors[][SIM_MAX_RANKS], unsigned low, unsigned high,
                        size_t capacity) {
    int ends[2];
    sim_socket_pair(low, high, capacity, ends);
    descriptors[low][high] = ends[0];
    descriptors[high][low] = ends[1];
}

void cluster_build(void) {
    if (program.transport == JACCL_RDMA) {
        build_fabric();
    }
    size_t socket_bytes = ONE_OF(1, 4, 4, 16) * (program.chunk_bytes + 4096) / 2;
    for (unsigned high = 1; high < program.cabling.size; high++) {
        for (unsigned low = 0; low < high; low++) {
            bool is_linked = program.cabling.cables[low][high] > 0;
            if (is_linked && program.transport == JACCL_SHM) {
                link_descriptors[low][high] = link_descriptors[high][low] =
                    sim_shared_file(low, high);
            }
            if (is_linked && program.transport == JACCL_TCP) {
                add_sockets(link_descriptors, low, high, socket_bytes);
            } else if (cluster.has_control_connections || (is_linked && cluster.meets_on_cables)) {
                add_sockets(control_descriptors, low, high, CONTROL_SOCKET_BYTES);
            }
        }
    }
}

static void require(bool succeeded, const struct jaccl_error *error) {
    if (!succeeded) {
        sim_fail("rank %u could not connect: %s", sim_host(), error->text);
    }
}

static struct jaccl_world *create_world(void) {
    unsigned size = program.cabling.size;
    uint8_t links[SIM_MAX_RANKS * SIM_MAX_RANKS];
    uint8_t network[SIM_MAX_RANKS * SIM_MAX_RANKS];
    for (unsigned pair = 0; pair < size * size; pair++) {
        network[pair] = cluster.has_network && pair / size != pair % size;
        links[pair] = program.cabling.cables[pair / size][pair % size];
    }
    struct jaccl_settings settings = {
        .rank = sim_host(),
        .size = size,
        .transport = program.transport,
        .links = links,
        .network = network,
        .timeout_ns = faults.timeout_ns,
        .spin_ns = cluster.spin_ns,
        .oversubscribed = cluster.oversubscribed,
    };
    struct jaccl_error error;
    struct jaccl_world *world = jaccl_world_create(&settings, &error);
    require(world != NULL, &error);
    return world;
}

static void add_links(struct jaccl_world *world) {
    unsigned rank = sim_host();
    struct jaccl_link *links[SIM_MAX_RANKS][JACCL_MAX_WIRES] = {0};
    struct jaccl_error error;
    if (program.transport == JACCL_RDMA) {
        sim_cables_connect(links);
    }
    for (unsigned peer = 0; peer < program.cabling.size; peer++) {
        int descriptor = link_descriptors[rank][peer];
        for (unsigned wire = 0; wire < program.cabling.cables[rank][peer]; wire++) {
            if (program.transport == JACCL_SHM) {
                links[peer][wire] = jaccl_shm_open(descriptor, 0, rank, peer, "the shared memory");
            } else if (program.transport == JACCL_TCP) {
                links[peer][wire] = jaccl_tcp_open(descriptor, peer, "the connection");
            }
            require(jaccl_world_add_link(world, wire, links[peer][wire], &error), &error);
        }
        if (control_descriptors[rank][peer] != 0) {
            struct jaccl_link *link =
                jaccl_tcp_open(control_descriptors[rank][peer], peer, "the control connection");
            require(jaccl_world_add_link(world, JACCL_CONTROL_WIRE, link, &error), &error);
        }
    }
}

static void tune(struct jaccl_world *world) {
    struct jaccl_tuning tuning = jaccl_world_tuning(world);
    tuning.chunk_bytes = program.chunk_bytes;
    tuning.choice = cluster.tuning.choice;
    if (cluster.tuning.budget_bytes != 0) {
        tuning.budget_bytes = cluster.tuning.budget_bytes;
    }
    if (cluster.tuning.wire_bytes != 0) {
        tuning.costs = cluster.tuning.costs;
        tuning.lag = cluster.tuning.lag;
        tuning.wire_bytes = cluster.tuning.wire_bytes;
    }
    struct jaccl_error error;
    require(jaccl_world_tune(world, &tuning, &error), &error);
}

void cluster_form(struct jaccl_group *group, const struct team *team, const uint32_t *numbers) {
    struct jaccl_membership membership = {
        .name = team->index,
        .topology = team->topology,
        .size = team->size,
        .wires = team->wires,
        .members = team->members,
        .numbers = numbers,
        .order = team->order,
        .parents = team->parents,
    };
    struct jaccl_error error;
    require(jaccl_group_form(group, &membership, &error), &error);
}

struct jaccl_group *cluster_connect(void) {
    struct jaccl_world *world = cluster.worlds[sim_host()] = create_world();
    add_links(world);
    tune(world);
    struct jaccl_error error;
    struct jaccl_group *group = jaccl_group_create(world, &error);
    require(group != NULL, &error);
    uint32_t numbers[SIM_MAX_RANKS];
    for (unsigned rank = 0; rank < SIM_MAX_RANKS; rank++) {
        numbers[rank] = jaccl_group_number(group);
    }
    cluster_form(group, &program.teams[0], numbers);
    require(jaccl_world_start(world, &error), &error);
    if (sim_fabric != NULL) {
        sim_fabric_plan()->quirks = cluster.quirks;
        jaccl_fabric_arm(sim_fabric, sim_host());
    }
    sim_meet(program.cabling.size);
    sim_stir(sim_host());
    sim_longest_stillness = 0;
    return group;
}
