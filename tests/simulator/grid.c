#include "grid.h"

#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "access.h"

/* The odd size keeps the tops of the stacks out of each other's cache sets. */
enum { WARP = 32, STACK_BYTES = 128 * 1024 + 1088 };

typedef enum { UNSTARTED, READY, AT_SHUFFLE, AT_BARRIER, EXITED } thread_state;

typedef struct {
    thread_state state;
    index3 index;
    char *stack;
    void *fiber;
    int barrier_line;
    unsigned source_lane, offered, received; /* of a shuffle */
} thread;

static thread threads[MAX_THREADS];
static _Alignas(16) char stacks[MAX_THREADS][STACK_BYTES];

static struct {
    const grid *grid;
    const void *parameters;
    size_t num_threads, stacks_in_use;
    thread *running;
    void *scheduler;
    CUresult fault;
} launch;

void kernel_violation(const char *format, ...) {
    char message[320];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    const index3 block = launch.grid->object->place->block;
    violation("kernel %s, block (%u, %u, %u), thread %td: %s", launch.grid->name, block.x, block.y, block.z,
              launch.running - threads, message);
}

void abandon_launch(CUresult status) {
    launch.fault = status;
    fiber_switch(&launch.running->fiber, launch.scheduler);
    abort(); /* it is never resumed */
}

static void make_running(thread *next) {
    launch.running = next;
    launch.grid->object->place->thread = next->index;
    accessor.stack = (region){(uintptr_t)next->stack, STACK_BYTES};
    next->state = EXITED; /* unless it says otherwise before it gives up control */
}

static void suspend(thread_state state) {
    thread *self = launch.running, *next = self + 1;
    const size_t position = next - threads;
    self->state = state;
    /* The next lane is nearly always suspended in the same calls, so going straight to it keeps the
     * processor's return predictions right. */
    if (position % WARP != 0 && position < launch.num_threads && next->state == READY) {
        make_running(next);
        fiber_switch(&self->fiber, next->fiber);
    } else {
        fiber_switch(&self->fiber, launch.scheduler);
    }
}

void wait_at_barrier(int line) {
    launch.running->barrier_line = line;
    suspend(AT_BARRIER);
}

unsigned shuffle_xor(unsigned mask, unsigned value, int lane_mask) {
    thread *self = launch.running;
    if (mask != UINT32_MAX || lane_mask < 0 || lane_mask >= WARP)
        kernel_fault(CUDA_ERROR_ILLEGAL_INSTRUCTION, "only shuffles within a whole warp are simulated");
    self->source_lane = (unsigned)(self - threads) % WARP ^ (unsigned)lane_mask;
    self->offered = value;
    suspend(AT_SHUFFLE);
    return self->received;
}

static void run_thread(thread *next) {
    if (next->state == READY) {
        make_running(next);
        fiber_switch(&launch.scheduler, next->fiber);
    } else if (next->state == UNSTARTED) {
        next->stack = stacks[launch.stacks_in_use];
        make_running(next);
        fiber_start(&launch.scheduler, next->stack + STACK_BYTES, launch.grid->entry, launch.parameters);
        launch.stacks_in_use += next->state != EXITED;
    }
}

static CUresult diverged(thread *culprit, const char *problem) {
    launch.running = culprit;
    kernel_violation("%s", problem);
    return CUDA_ERROR_LAUNCH_FAILED;
}

/* As on the device, a lane that has exited holds nobody up, and what is read from it is garbage. */
static CUresult exchange(thread *lanes, size_t count) {
    for (size_t i = 0; i < count; i++) {
        if (lanes[i].state == AT_BARRIER)
            return diverged(&lanes[i], "waits at a barrier while its warp waits for it at a shuffle");
        const size_t source = lanes[i].source_lane;
        lanes[i].received =
            source < count && lanes[source].state != EXITED ? lanes[source].offered : UINT32_MAX;
        if (lanes[i].state == AT_SHUFFLE)
            lanes[i].state = READY;
    }
    return CUDA_SUCCESS;
}

/* Until each of its threads is at a barrier or has exited. */
static CUresult run_warp(size_t warp) {
    thread *lanes = &threads[warp * WARP];
    const size_t remaining = launch.num_threads - warp * WARP, count = remaining < WARP ? remaining : WARP;
    accessor.warp = (unsigned)warp;
    for (;;) {
        bool shuffling = false;
        for (size_t i = 0; i < count; i++) {
            run_thread(&lanes[i]);
            TRY(launch.fault);
            shuffling |= lanes[i].state == AT_SHUFFLE;
        }
        if (!shuffling)
            return CUDA_SUCCESS;
        TRY(exchange(lanes, count));
    }
}

static CUresult release_barrier(bool *anyone_waited) {
    const thread *first = NULL;
    for (thread *each = threads; each < threads + launch.num_threads; each++) {
        if (each->state != AT_BARRIER)
            continue;
        first = first ? first : each;
        if (each->barrier_line != first->barrier_line)
            return diverged(each, "waits at a different barrier from the rest of its block");
        each->state = READY;
    }
    *anyone_waited = first != NULL;
    return CUDA_SUCCESS;
}

static CUresult run_block(bool last_warp_first) {
    const size_t num_warps = (launch.num_threads + WARP - 1) / WARP;
    for (size_t i = 0; i < launch.num_threads; i++)
        threads[i].state = UNSTARTED;
    launch.stacks_in_use = 0;
    for (bool unfinished = true; unfinished;) {
        accessor.interval++;
        for (size_t i = 0; i < num_warps; i++)
            TRY(run_warp(last_warp_first ? num_warps - 1 - i : i));
        if (launch.stacks_in_use == 0)
            break;
        TRY(release_barrier(&unfinished));
    }
    return CUDA_SUCCESS;
}

static CUresult run_blocks(void) {
    const loaded_object *object = launch.grid->object;
    const index3 size = launch.grid->grid_size;
    for (uint64_t i = (uint64_t)size.x * size.y * size.z; i-- > 0;) {
        object->place->block = (index3){i % size.x, i / size.x % size.y, i / size.x / size.y};
        const CUresult status = run_block(i % 2 == 0);
        /* Threads that never waited for each other have no use for shared memory. */
        if (launch.stacks_in_use > 0)
            memset(object->shared, GARBAGE, object->shared_bytes);
        TRY(status);
    }
    return CUDA_SUCCESS;
}

static const int trap_signals[] = {SIGILL, SIGFPE};
static struct sigaction displaced_actions[COUNT_OF(trap_signals)];

static void restore_signals(void) {
    for (size_t i = 0; i < COUNT_OF(trap_signals); i++)
        sigaction(trap_signals[i], &displaced_actions[i], NULL);
}

static void on_trap(int number) {
    if (!region_holds(accessor.stack, (uintptr_t)__builtin_frame_address(0), 1)) {
        restore_signals(); /* not a kernel's: the instruction runs again and meets its own handler */
        return;
    }
    if (number == SIGILL)
        kernel_fault(CUDA_ERROR_MISALIGNED_ADDRESS, "makes a misaligned access");
    /* The device would go on with an unspecified quotient. */
    kernel_fault(CUDA_ERROR_ILLEGAL_INSTRUCTION, "an integer division is by zero or overflows");
}

static void number_threads(index3 size) {
    for (unsigned z = 0; z < size.z; z++)
        for (unsigned y = 0; y < size.y; y++)
            for (unsigned x = 0; x < size.x; x++)
                threads[launch.num_threads++].index = (index3){x, y, z};
}

CUresult run_grid(CUcontext context, const grid *launched, const void *parameters, size_t parameter_bytes) {
    launch = (__typeof__(launch)){.grid = launched, .parameters = parameters};
    number_threads(launched->block_size);
    launched->object->place->block_size = launched->block_size;
    launched->object->place->grid_size = launched->grid_size;
    begin_checking(context, launched->object, (region){(uintptr_t)parameters, parameter_bytes});
    /* The handler never returns from a kernel's trap, so the signal must not be left blocked. */
    const struct sigaction action = {.sa_handler = on_trap, .sa_flags = SA_NODEFER};
    for (size_t i = 0; i < COUNT_OF(trap_signals); i++)
        sigaction(trap_signals[i], &action, &displaced_actions[i]);
    const CUresult status = run_blocks();
    restore_signals();
    return status;
}
