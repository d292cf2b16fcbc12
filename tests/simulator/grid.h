/* Runs a kernel's threads as fibers, in an order that is legal but unkind: blocks go from last to first, and
 * each warp runs to its next barrier before another starts. */
#ifndef SIMULATOR_GRID_H
#define SIMULATOR_GRID_H

#include "fiber.h"
#include "loader.h"

enum { MAX_THREADS = 1024 };

typedef struct {
    const char *name;
    const loaded_object *object;
    fiber_entry *entry;
    index3 grid_size, block_size;
} grid;

CUresult run_grid(CUcontext context, const grid *launched, const void *parameters, size_t parameter_bytes);

/* The rest is for a running thread to call. */
void wait_at_barrier(int line);
unsigned shuffle_xor(unsigned mask, unsigned value, int lane_mask);

/* Records a violation under the names of the kernel and the thread. A fault also ends the launch. */
__attribute__((format(printf, 1, 2))) void kernel_violation(const char *format, ...);
_Noreturn void abandon_launch(CUresult status);
#define kernel_fault(status, ...) (kernel_violation(__VA_ARGS__), abandon_launch(status))

#endif
