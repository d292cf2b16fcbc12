/* A program: an optimised graph as a flat list of prepared kernels over planned memory. Several threads can
 * run it at once, each in an arena of its own.
 *
 * An anchor is a fixed place in the arena, behind the temporaries. On the host, inputs are bound by address
 * and an output is written straight to the address that is given for it, which may be its anchor. On a device
 * the steps are captured, addresses and all, so arguments and outputs pass through their anchors.
 *
 * The results of a capturable foreign step are held: later steps read them where the step allocated them,
 * which is the same place on every launch of its graph. Other foreign steps write to places that we give. */
#ifndef DG_PROGRAM_PROGRAM_H
#define DG_PROGRAM_PROGRAM_H

#include "graph/graph.h"
#include "program/arenas.h"

typedef enum { DG_IN_ARENA, DG_IN_INPUT, DG_IN_OUTPUT, DG_IN_CONSTANT, DG_IN_HELD } dg_space;

typedef struct {
    dg_space space;
    int64_t index;  /* of the input, the output, the constant's node or the held result */
    int64_t offset; /* in bytes */
    bool releases;  /* a held result's last use, if no host step has come since it was made */
} dg_operand;

typedef struct {
    dg_value node;
    dg_kernel *kernel; /* one of the program's; NULL for a foreign step or a check */
    int64_t first_operand;
    int num_inputs;
    int num_operands;       /* the inputs; then a kernel's output and scratch, or a foreign step's results */
    bool only_uncaptured;   /* it keeps what a write replaces, and no later step can fail once captured */
    _Atomic double seconds; /* the least that it has taken in a timed run, or 0 */
} dg_program_step;

typedef struct {
    dg_layout layout;
    int64_t index;  /* its node's */
    int64_t anchor; /* its offset in the arena */
    int64_t held;   /* the held result that it is copied from in place of its anchor, or -1 */
} dg_program_output;

/* An input of a device's program that is not a weight in place on that device. */
typedef struct {
    int64_t index;
    dg_region region; /* as it was recorded */
    int64_t anchor;   /* -1 if it is bound by address */
} dg_argument;

/* A store that goes to an argument's anchor, and has to be passed on. */
typedef struct {
    int64_t argument;
    dg_layout view;
} dg_write_back;

typedef struct dg_captures dg_captures;

typedef struct {
    dg_graph graph;
    DG_LIST(dg_program_step) steps;
    DG_LIST(dg_kernel *) kernels; /* owned. Equal steps share one */
    int64_t run_length; /* the steps after these undo a run's writes into inputs, if it stops early */
    int64_t stoppable;  /* the steps from this one on make writes that cannot be undone */
    DG_LIST(dg_operand) operands;
    DG_LIST(dg_program_output) outputs;
    int widest_step; /* in operands */
    int64_t num_foreign;
    int64_t arena_bytes;    /* the least that a run needs */
    int64_t anchored_bytes; /* with every anchor */
    int64_t constant_bytes;
    /* Only on a device. */
    DG_LIST(dg_argument) arguments;
    DG_LIST(dg_write_back) write_backs;
    int64_t num_held;
    int64_t uploaded_bytes; /* of weights that lie on the host, on every run */
    dg_storage *constants;  /* all of them, packed */
    dg_captures *captures;
} dg_program;

/* Optimises and takes over `graph`, even on failure. `program` starts zeroed; clear it in either case. */
dg_status dg_program_build(dg_graph *graph, const dg_region *regions, dg_program *program, dg_error *error);
void dg_program_clear(dg_program *program);

/* How a program's foreign steps are run. */
typedef struct {
    /* `addresses` are those of the step's inputs and then of its results. A result that is to be held has
     * none: this puts a reference to its memory, aligned and laid out as its node says, at its index in
     * `held`. */
    dg_status (*run)(void *context, const dg_program_step *step, char *const *addresses, dg_storage **held);
    /* In place of the back end's, for steps with a foreign one among them. DG_CALLBACK ends the run. */
    dg_status (*capture)(void *context, dg_enqueue *enqueue, void *steps, dg_captured *captured,
                         dg_error *error);
    dg_status (*replay)(void *context, void *handle);
} dg_foreign_runner;

/* What a run tells its caller, beside its status. */
typedef struct {
    bool has_written; /* the inputs may not be as they were, so the call cannot be made again */
    dg_error
        capture_failure; /* its status is DG_OK unless a capture has first failed, which the run survives */
} dg_run_report;

typedef struct {
    char *const *inputs;
    char **outputs; /* on the program's device */
    /* NULL, or one for each output. An output whose destination has a back end goes to its anchor, and is
     * copied from there. */
    const dg_memory *destinations;
    const dg_foreign_runner *foreign;
    void *context;
    /* May be NULL. A long run on the host asks now and then, and ends with DG_CALLBACK if this says so. */
    bool (*should_stop)(void *context);
    dg_run_report *report;
    /* The run sets these. */
    char *arena;
    dg_storage **held;
} dg_binding;

/* The bytes that a lease needs for this run. */
int64_t dg_arena_needed(const dg_program *program, const dg_binding *binding);
/* DG_MISMATCH if a check failed. On a device the run is only queued, behind the arena's last one. */
dg_status dg_program_run(const dg_program *program, dg_lease *lease, dg_binding binding, dg_error *error);

/* From now on, a run is captured only if there has been one at the same addresses before. */
void dg_capture_on_return(const dg_program *program);
/* The device memory that its captured graphs keep for themselves. */
int64_t dg_captured_bytes(const dg_program *program);
/* Discards the graphs that were captured in arenas that are not idle in the pool, unless they are running. */
void dg_keep_captures(const dg_program *program, const dg_arena_pool *pool);

/* Whether this thread's runs time each step. A device then runs them one by one and waits for each. Returns
 * the setting before. */
bool dg_time_steps(bool wanted);

typedef struct {
    double flops;       /* of products and convolutions, done directly */
    double bytes;       /* read and written, each element once */
    double input_bytes; /* those of them that are arguments' and weights' */
} dg_step_cost;
dg_step_cost dg_cost_of(const dg_program *program, const dg_program_step *step);

#endif
