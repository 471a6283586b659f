#include "links/rdma/device.h"

#include <errno.h>
#include <string.h>

#include "base/assert.h"
#include "base/memory.h"
#include "base/platform.h"

enum {
    // Tables can have a thousand entries, each a system call away; addresses fill the first few.
    GIDS_SEARCHED = 64,
    // A region must not cross a multiple of 4 GiB.
    BOUNDARY_BITS = 32,
};

static _Atomic uint64_t last_pull_ns;

// Newer libraries fill more than the declared structure.
union padded_port {
    struct jaccl_ibv_port_attr attributes;
    uint8_t room[256];
};

static int query_port(const struct jaccl_rdma_device *device, union padded_port *port) {
    memset(port, 0, sizeof *port);
    return device->library.query_port(device->context, JACCL_RDMA_PORT, &port->attributes);
}

static bool holds_ipv4(const union jaccl_ibv_gid *gid) {
    static const uint8_t prefix[12] = {[10] = 0xff, [11] = 0xff};
    return memcmp(gid->raw, prefix, sizeof prefix) == 0;
}

// Ethernet devices may list an address twice, once for each version of RoCE.
static bool is_roce_v1(const struct jaccl_rdma_device *device, int index) {
    jaccl_ibv_query_gid_ex_fn *query = device->library.query_gid_ex;
    struct jaccl_ibv_gid_entry entry = {0};
    return query != NULL && device->port.link_layer == JACCL_IBV_LINK_LAYER_ETHERNET &&
           query(device->context, JACCL_RDMA_PORT, (uint32_t)index, &entry, 0, sizeof entry) == 0 &&
           entry.gid_type != JACCL_IBV_GID_TYPE_ROCE_V2;
}

static void choose_gid(struct jaccl_rdma_device *device, int entries) {
    bool any_will_do = device->port.link_layer == JACCL_IBV_LINK_LAYER_INFINIBAND;
    for (int index = 0; index < entries && index < GIDS_SEARCHED; index++) {
        union jaccl_ibv_gid gid = {0};
        // A hole in the table may read as zeros or as an error.
        if (device->library.query_gid(device->context, JACCL_RDMA_PORT, index, &gid) == 0 &&
            (any_will_do || holds_ipv4(&gid)) && !is_roce_v1(device, index)) {
            device->port.gid = gid;
            device->port.gid_index = index;
            return;
        }
    }
}

static bool read_port(struct jaccl_rdma_device *device, struct jaccl_rdma_fault *fault) {
    union padded_port port;
    int code = query_port(device, &port);
    if (code != 0) {
        return jaccl_rdma_fault_set(fault, "ibv_query_port", code);
    }
    device->port = (struct jaccl_rdma_port){
        .gid_index = -1,
        .state = port.attributes.state,
        .mtu = port.attributes.active_mtu,
        .lid = port.attributes.lid,
        .link_layer = port.attributes.link_layer,
        .subnet_timeout = port.attributes.subnet_timeout,
    };
    choose_gid(device, port.attributes.gid_tbl_len);
    return true;
}

bool jaccl_rdma_device_open_listed(struct jaccl_rdma_device *device,
                                   struct jaccl_ibv_device *listed,
                                   struct jaccl_rdma_fault *fault) {
    errno = 0;
    device->context = device->library.open_device(listed);
    return device->context != NULL ? read_port(device, fault)
                                   : jaccl_rdma_fault_set(fault, "ibv_open_device", errno);
}

static bool open_named(struct jaccl_rdma_device *device, struct jaccl_ibv_device **list,
                       const char *name, struct jaccl_rdma_fault *fault) {
    for (; *list != NULL; list++) {
        const char *listed = device->library.get_device_name(*list);
        if (listed != NULL && strcmp(listed, name) == 0) {
            return jaccl_rdma_device_open_listed(device, *list, fault);
        }
    }
    return jaccl_rdma_fault_set(fault, "find", 0);
}

bool jaccl_rdma_device_open(struct jaccl_rdma_device *device, const char *library, const char *name,
                            struct jaccl_rdma_fault *fault) {
    if (!jaccl_rdma_library_load(&device->library, library, fault)) {
        return false;
    }
    struct jaccl_ibv_device **list = jaccl_rdma_library_list(&device->library, fault);
    if (list == NULL) {
        return false;
    }
    bool opened = open_named(device, list, name, fault);
    device->library.free_device_list(list);
    return opened;
}

// Of two slabs side by side, at most one crosses a boundary. The other half is never touched.
bool jaccl_rdma_slab_map(struct jaccl_rdma_slab *slab, size_t bytes) {
    size_t page = jaccl_page_bytes();
    slab->bytes = (bytes + page - 1) / page * page;
    slab->mapping = jaccl_map(2 * slab->bytes, -1, 0);
    if (slab->mapping == NULL) {
        return false;
    }
    uint64_t start = (uintptr_t)slab->mapping;
    bool crosses = start >> BOUNDARY_BITS != (start + slab->bytes - 1) >> BOUNDARY_BITS;
    slab->start = slab->mapping + (crosses ? slab->bytes : 0);
    return true;
}

void jaccl_rdma_slab_unmap(struct jaccl_rdma_slab *slab) {
    jaccl_unmap(slab->mapping, 2 * slab->bytes);
}

static bool register_slab(const struct jaccl_rdma_device *device,
                          const struct jaccl_rdma_slab *slab, struct jaccl_ibv_mr **region,
                          struct jaccl_rdma_fault *fault) {
    JACCL_ASSERT(*region == NULL && !device->down);
    errno = 0;
    *region = device->library.reg_mr(device->domain, slab->start, slab->bytes, JACCL_RDMA_ACCESS);
    return *region != NULL || jaccl_rdma_fault_set(fault, "ibv_reg_mr", errno);
}

bool jaccl_rdma_device_equip(struct jaccl_rdma_device *device, size_t slab_bytes,
                             const struct jaccl_rdma_slab *shared, int completions,
                             struct jaccl_rdma_fault *fault) {
    if (device->port.state != JACCL_IBV_PORT_ACTIVE) {
        return jaccl_rdma_fault_set(fault, "port", 0);
    }
    if (device->port.gid_index < 0) {
        return jaccl_rdma_fault_set(fault, "address", 0);
    }
    errno = 0;
    device->domain = device->library.alloc_pd(device->context);
    if (device->domain == NULL) {
        return jaccl_rdma_fault_set(fault, "ibv_alloc_pd", errno);
    }
    errno = 0;
    device->completions = device->library.create_cq(device->context, completions, NULL, NULL, 0);
    if (device->completions == NULL) {
        return jaccl_rdma_fault_set(fault, "ibv_create_cq", errno);
    }
    if (!jaccl_rdma_slab_map(&device->slab, slab_bytes)) {
        return jaccl_rdma_fault_set(fault, "allocate", errno);
    }
    return register_slab(device, &device->slab, &device->region, fault) &&
           (shared == NULL || register_slab(device, shared, &device->shared_region, fault));
}

enum jaccl_rdma_answer jaccl_rdma_device_ask(struct jaccl_rdma_device *device) {
    union padded_port port;
    if (query_port(device, &port) != 0) {
        return JACCL_RDMA_NO_ANSWER;
    }
    if (port.attributes.state == JACCL_IBV_PORT_ACTIVE ||
        port.attributes.state == JACCL_IBV_PORT_ACTIVE_DEFER) {
        return JACCL_RDMA_UP;
    }
    if (device->domain != NULL && !atomic_exchange(&device->down, true)) {
        last_pull_ns = jaccl_clock_ns();
    }
    return JACCL_RDMA_DOWN;
}

uint64_t jaccl_rdma_since_pull_ns(void) {
    uint64_t pull_ns = last_pull_ns;
    return pull_ns == 0 ? JACCL_FOREVER : jaccl_clock_ns() - pull_ns;
}

// Each object outlives those that use it, so the first refusal leaves the rest to the kernel.
static bool release_objects(const struct jaccl_rdma_device *device) {
    const struct jaccl_rdma_library *library = &device->library;
    return (device->shared_region == NULL || library->dereg_mr(device->shared_region) == 0) &&
           (device->region == NULL || library->dereg_mr(device->region) == 0) &&
           (device->completions == NULL || library->destroy_cq(device->completions) == 0) &&
           (device->domain == NULL || library->dealloc_pd(device->domain) == 0) &&
           (device->context == NULL || library->close_device(device->context) == 0);
}

void jaccl_rdma_device_close(struct jaccl_rdma_device *device) {
    device->down = device->down || !release_objects(device);
    jaccl_rdma_slab_unmap(&device->slab);
}
