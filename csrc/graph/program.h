/* A program: an optimised graph as a flat list of prepared kernels over planned memory. Immutable once built,
 * so several threads can run it at once, each in an arena of its own.
 *
 * Inputs are bound by address on each run, and nothing is copied in. An output is written straight to the
 * address that is given for it, which may be its anchor: a slot at a fixed place behind the temporaries. */
#ifndef DG_GRAPH_PROGRAM_H
#define DG_GRAPH_PROGRAM_H

#include "graph/graph.h"

typedef enum { DG_IN_ARENA, DG_IN_INPUT, DG_IN_OUTPUT, DG_IN_CONSTANT } dg_space;

typedef struct {
    dg_space space;
    int64_t index;  /* of the input, the output or the constant's node */
    int64_t offset; /* in bytes */
} dg_operand;

typedef struct {
    dg_value node;
    dg_kernel *kernel; /* NULL for a foreign step or a check */
    int64_t first_operand;
    int num_inputs;
    int num_operands; /* the inputs; then a kernel's output and scratch, or a foreign step's results */
} dg_program_step;

typedef struct {
    dg_layout layout;
    int64_t anchor; /* the slot's offset in the arena */
} dg_program_output;

typedef struct {
    dg_graph graph;
    DG_LIST(dg_program_step) steps;
    DG_LIST(dg_operand) operands;
    DG_LIST(dg_program_output) outputs;
    int widest_step; /* in operands */
    int64_t num_foreign;
    int64_t arena_bytes;
    int64_t anchored_bytes; /* the arena with the anchors behind it */
    int64_t constant_bytes;
} dg_program;

/* Optimises and takes over `graph`, even on failure. `program` starts zeroed; clear it in either case. */
dg_status dg_program_build(dg_graph *graph, dg_program *program, dg_error *error);
void dg_program_clear(dg_program *program);

typedef struct {
    char *const *inputs;
    char *const *outputs;
    char *arena;
    /* Runs a foreign step. `addresses` are those of its inputs and then of its results. */
    dg_status (*run_foreign)(void *context, const dg_graph *graph, const dg_program_step *step,
                             char *const *addresses);
    void *context;
} dg_binding;

/* DG_MISMATCH if a check failed. After any failure the inputs are as they were. */
dg_status dg_program_run(const dg_program *program, const dg_binding *binding, dg_error *error);

#endif
