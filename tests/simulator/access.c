#include "access.h"

#include <stdlib.h>

#include "grid.h"

struct accessor accessor;

/* The warps that have touched one address of shared memory since the last barrier, one bit each. */
typedef struct {
    uint64_t interval;
    uint32_t readers, writers;
} shared_history;

static struct {
    CUcontext context;
    const loaded_object *object;
    region parameters;
    region recent[4]; /* allocations that the kernel has used */
    size_t misses;
    bool raced;
} launch;

static shared_history *histories;
static size_t num_histories;

void begin_checking(CUcontext context, const loaded_object *object, region parameters) {
    launch = (__typeof__(launch)){.context = context, .object = object, .parameters = parameters};
    if (num_histories < object->shared_bytes) {
        free(histories);
        num_histories = object->shared_bytes;
        histories = allocate(num_histories * sizeof *histories);
    }
}

/* The order of the warps makes most races give wrong data. This names them, and finds those that do not. */
static void check_for_race(size_t offset, bool store) {
    shared_history *history = &histories[offset];
    if (history->interval != accessor.interval)
        *history = (shared_history){.interval = accessor.interval};
    const uint32_t self = 1U << accessor.warp;
    if (((store ? history->readers : history->writers) & ~self) && !launch.raced) {
        launch.raced = true;
        kernel_violation("%s shared memory that another warp %s with no barrier between",
                         store ? "writes" : "reads", store ? "read" : "wrote");
    }
    *(store ? &history->writers : &history->readers) |= self;
}

static const char *check_shared(uintptr_t address, size_t size, bool store) {
    const loaded_object *object = launch.object;
    for (size_t i = 0; i < object->num_variables; i++) {
        if (region_holds(object->variables[i], address, size)) {
            check_for_race(address - (uintptr_t)object->shared, store);
            return NULL;
        }
    }
    return "out of bounds in shared memory";
}

__attribute__((noinline)) static void check_slowly(uintptr_t address, size_t size, bool store) {
    const loaded_object *object = launch.object;
    if (size == 0 || (!store && region_holds(object->constants, address, size)))
        return;
    const char *problem;
    if (address - (uintptr_t)object->shared <= object->shared_bytes)
        problem = check_shared(address, size, store);
    else
        problem = find_allocation(launch.context, address, size,
                                  &launch.recent[launch.misses++ % COUNT_OF(launch.recent)]);
    if (problem)
        kernel_fault(CUDA_ERROR_ILLEGAL_ADDRESS, "%s %zu bytes %s", store ? "writes" : "reads", size,
                     problem);
}

static inline void check(uintptr_t address, size_t size, bool store) {
    if (region_holds(accessor.stack, address, size) ||
        (!store && region_holds(launch.parameters, address, size)))
        return;
    for (size_t i = 0; i < COUNT_OF(launch.recent); i++)
        if (region_holds(launch.recent[i], address, size))
            return;
    check_slowly(address, size, store);
}

void check_load(uintptr_t address, size_t size) {
    check(address, size, false);
}

void check_store(uintptr_t address, size_t size) {
    check(address, size, true);
}

#define DEFINE_CHECKS(size)                      \
    void check_load_##size(uintptr_t address) {  \
        check(address, size, false);             \
    }                                            \
    void check_store_##size(uintptr_t address) { \
        check(address, size, true);              \
    }
ACCESS_SIZES(DEFINE_CHECKS)
