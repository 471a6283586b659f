// A link between two ranks of one machine is a lock-free queue each way, in memory that both map
// (layout.h). Sending and receiving need no system call.
//
// The link notices a peer that closes its end. One that is killed leaves no trace in the memory, so
// the world learns of that from its control connections.
#ifndef JACCL_LINKS_SHM_SHM_H
#define JACCL_LINKS_SHM_SHM_H

#include <stddef.h>

#include "links/link.h"

// Gives the size of one link's memory, in whole pages. Pages that are never used are not touched.
size_t jaccl_shm_pair_bytes(void);

// Maps that much of a file, from `offset` on, which must hold zeros until the two ends use it.
// The descriptor remains the caller's. Gives NULL and sets errno on failure.
struct jaccl_link *jaccl_shm_open(int descriptor, size_t offset, unsigned rank, unsigned peer,
                                  const char *name);

#endif
