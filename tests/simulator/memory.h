/* Device memory and pinned host memory.
 *
 * A device address is the address of its backing bytes with a tag in the top bits. That makes it
 * non-canonical, so the host faults if it dereferences one, and no page protection has to change around a
 * launch. Addresses are never reused and allocations lie far apart, so a stray access has no owner. */
#ifndef SIMULATOR_MEMORY_H
#define SIMULATOR_MEMORY_H

#include "context.h"

typedef struct {
    uintptr_t start;
    size_t size;
} region;

static inline bool region_holds(region within, uintptr_t address, size_t size) {
    const size_t offset = address - within.start;
    return offset < within.size && size <= within.size - offset;
}

/* The address of the backing bytes if `word` is a device address, and otherwise `word` itself. */
uintptr_t untagged(uint64_t word);

bool is_pinned(const void *address, size_t size);

/* Finds the allocation that lets `context` touch `size` bytes at an untagged address. Returns NULL if there
 * is one, and otherwise what is wrong, in a buffer that the next call reuses. */
const char *find_allocation(CUcontext context, uintptr_t address, size_t size, region *found);

/* The bytes behind a device address, or NULL after recording a violation that names them as `what`. */
void *device_bytes(CUcontext context, CUdeviceptr address, size_t size, const char *what);

/* Leaves garbage in a library's workspace, which may be empty. Records a violation if it cannot. */
bool scribble(CUcontext context, CUdeviceptr workspace, size_t size);

#endif
