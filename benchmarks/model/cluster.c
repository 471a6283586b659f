// The modelled Macs and their cables.
#include "links/rdma/queue_pair.h"
#include "model.h"
#include "simulator/machine/fabric.h"

enum {
    QUEUE_BLOCKS = 1023,
    COMPLETIONS = 64,
};

// The threads of one rank may drift this far apart, which saves most switches between them.
#define DRIFT_NS 100.0

unsigned model_cables_between(const struct model_cluster *cluster, unsigned rank, unsigned peer) {
    unsigned ahead = (peer + cluster->size - rank) % cluster->size;
    bool is_next = ahead == 1 || ahead == cluster->size - 1;
    return ahead != 0 && (cluster->topology == JACCL_MESH || is_next) ? cluster->wires : 0;
}

// For jaccl, the cables are as strict as Thunderbolt at its worst: a send must find a receive of
// its own length already posted, and its buffer must not change until its completion is polled.
void model_build(const struct model_cluster *cluster, const struct model_library *library) {
    struct sim_cabling cabling = {.size = cluster->size};
    struct jaccl_fabric_plan plan = {.quirks = JACCL_QUIRK_EXACT_LENGTHS};
    for (unsigned rank = 0; rank < cluster->size; rank++) {
        plan.profiles[rank] = JACCL_PROFILE_27;
        for (unsigned peer = 0; peer < cluster->size; peer++) {
            cabling.cables[rank][peer] = (uint8_t)model_cables_between(cluster, rank, peer);
        }
    }
    if (!library->sends_early) {
        plan.quirks |= JACCL_QUIRK_LOSE_UNEXPECTED_SENDS | JACCL_QUIRK_LATE_READS;
    }
    // Another rank can only act on this one through a cable, so it may lag by a whole hop.
    sim_scheduling = (struct sim_scheduling){.drift = DRIFT_NS, .lead = sim_costs.hop};
    sim_prepare();
    sim_fabric_create(&cabling, plan, NULL);
}

// This table stands for the side channel, over which real ranks exchange their addresses.
static struct end {
    struct jaccl_rdma_device device;
    struct jaccl_rdma_queue_pair pair;
} ends[MODEL_MAX_RANKS][MODEL_MAX_RANKS];

static struct model_port open_port(unsigned peer, const struct jaccl_rdma_slab *slab) {
    struct end *end = &ends[sim_host()][peer];
    const char *name = sim_device_name(sim_host(), peer, 0);
    struct jaccl_rdma_fault fault = {0};
    end->pair.shape = (struct jaccl_rdma_shape){JACCL_RDMA_BLOCK_BYTES, QUEUE_BLOCKS, 0};
    if (!jaccl_rdma_device_open(&end->device, "the emulator", name, &fault) ||
        !jaccl_rdma_device_equip(&end->device, JACCL_RDMA_BLOCK_BYTES, slab, COMPLETIONS, &fault) ||
        !jaccl_rdma_queue_pair_create(&end->pair, &end->device, &fault)) {
        sim_fail("opening a port failed at %s, with error %d", fault.step, fault.code);
    }
    return (struct model_port){end->device.shared_region, end->device.completions,
                               end->pair.handle};
}

static void connect_port(unsigned peer) {
    struct end *end = &ends[sim_host()][peer];
    const struct end *far = &ends[peer][sim_host()];
    struct jaccl_rdma_address address = {far->device.port, .numbers = {far->pair.handle->qp_num}};
    struct jaccl_rdma_fault fault = {0};
    if (!jaccl_rdma_queue_pair_connect(&end->pair, &end->device, 0, &address, &fault)) {
        sim_fail("connecting a port failed at %s, with error %d", fault.step, fault.code);
    }
}

void *model_open_ports(const struct model_cluster *cluster, size_t bytes,
                       struct model_port *ports) {
    struct jaccl_rdma_slab slab;
    if (!jaccl_rdma_slab_map(&slab, bytes)) {
        sim_fail("there is not enough memory");
    }
    jaccl_fabric_enter(sim_fabric, sim_host());
    for (unsigned peer = 0; peer < cluster->size; peer++) {
        if (model_cables_between(cluster, sim_host(), peer) > 0) {
            ports[peer] = open_port(peer, &slab);
        }
    }
    sim_meet(cluster->size);
    for (unsigned peer = 0; peer < cluster->size; peer++) {
        if (model_cables_between(cluster, sim_host(), peer) > 0) {
            connect_port(peer);
        }
    }
    sim_meet(cluster->size);
    return slab.start;
}
