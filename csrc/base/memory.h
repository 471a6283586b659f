// Every allocation goes through here, so that tests can count them and fail each in turn.
#ifndef JACCL_BASE_MEMORY_H
#define JACCL_BASE_MEMORY_H

#include <stddef.h>

enum {
    // Apple silicon's cache line, and the pair of lines that x86 fetches together.
    JACCL_CACHE_LINE_BYTES = 128,
};

// Both align to a cache line, and give NULL when there is no memory.
void *jaccl_allocate(size_t bytes);
void *jaccl_allocate_zeroed(size_t bytes);
void jaccl_free(void *memory);

// Page-aligned memory that a fork does not copy: zeroed pages when `descriptor` is -1, else
// that file from `offset` on. Gives NULL and sets errno on failure.
void *jaccl_map(size_t bytes, int descriptor, size_t offset);
void jaccl_unmap(void *memory, size_t bytes);

// Allocations and mappings that have not been given back.
long jaccl_memory_held(void);

// Makes the nth allocation or mapping from now fail; 0 fails none. Returns what was left of the
// previous count, which is 0 if that failure happened.
long jaccl_memory_fail_nth(long nth);

#endif
