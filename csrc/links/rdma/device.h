// An RDMA device is one end of one cable. It moves bytes only between buffers that were registered
// with it beforehand, and reports each finished request in a completion queue. A link registers one
// slab of memory, and both of its queue pairs share that slab and one completion queue.
//
// Every function of a device calls into the driver, and can block.
#ifndef JACCL_LINKS_RDMA_DEVICE_H
#define JACCL_LINKS_RDMA_DEVICE_H

#include <stdatomic.h>

#include "links/rdma/library.h"

enum {
    JACCL_RDMA_PORT = 1,
    // Apple documents local write alone, but some builds of macOS refuse less than all three.
    JACCL_RDMA_ACCESS = JACCL_IBV_ACCESS_LOCAL_WRITE | JACCL_IBV_ACCESS_REMOTE_WRITE |
        JACCL_IBV_ACCESS_REMOTE_READ,
};

struct jaccl_rdma_port {
    union jaccl_ibv_gid gid;
    int gid_index; // -1 if the port has no usable address
    uint32_t state;
    uint32_t mtu;
    uint16_t lid;
    uint8_t link_layer;
    uint8_t subnet_timeout;
};

// Memory that is fit to be registered: it starts on a page, and crosses no multiple of 4 GiB.
struct jaccl_rdma_slab {
    uint8_t *start;
    size_t bytes;
    uint8_t *mapping;
};

// Gives false, and sets errno, if there is no memory.
bool jaccl_rdma_slab_map(struct jaccl_rdma_slab *slab, size_t bytes);
// This is safe even while the slab is registered, as the driver holds the pages and not their
// addresses.
void jaccl_rdma_slab_unmap(struct jaccl_rdma_slab *slab);

// Starts zeroed, and can be closed whichever step failed.
struct jaccl_rdma_device {
    struct jaccl_rdma_library library;
    struct jaccl_rdma_port port; // as it was on opening
    struct jaccl_ibv_context *context;
    struct jaccl_ibv_pd *domain;
    struct jaccl_ibv_cq *completions;
    struct jaccl_ibv_mr *region;
    struct jaccl_ibv_mr *shared_region; // This may be NULL.
    struct jaccl_rdma_slab slab;

    // Posting on a Mac's unplugged device faults, and releasing can hang the kernel. So once
    // this is set, nothing is ever posted or released here, even if the port comes back.
    atomic_bool down;
};

// Opens the device and reads its port, in whatever state that is.
bool jaccl_rdma_device_open(struct jaccl_rdma_device *device, const char *library, const char *name,
                            struct jaccl_rdma_fault *fault);

// The same for a device that the library has listed, or that another context is open on.
bool jaccl_rdma_device_open_listed(struct jaccl_rdma_device *device,
                                   struct jaccl_ibv_device *listed, struct jaccl_rdma_fault *fault);

// Makes what queue pairs need, if the port is active and has an address. Unless `shared` is NULL,
// it also registers that slab, which other devices may use too.
bool jaccl_rdma_device_equip(struct jaccl_rdma_device *device, size_t slab_bytes,
                             const struct jaccl_rdma_slab *shared, int completions,
                             struct jaccl_rdma_fault *fault);

enum jaccl_rdma_answer {
    JACCL_RDMA_NO_ANSWER, // The query failed, which says nothing about the cable.
    JACCL_RDMA_UP,
    JACCL_RDMA_DOWN,
};

// Asks for the port's state. If that is down and the device has objects on it, this sets `down`.
enum jaccl_rdma_answer jaccl_rdma_device_ask(struct jaccl_rdma_device *device);

// How long ago a device with objects on it was last found down in this process, or JACCL_FOREVER.
uint64_t jaccl_rdma_since_pull_ns(void);

// Its queue pairs must be gone, unless it is down.
void jaccl_rdma_device_close(struct jaccl_rdma_device *device);

#endif
