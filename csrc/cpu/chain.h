/* Elementwise chains with no run-time compiler: a chain becomes a short list of vector loops, which are run
 * one after another over blocks small enough to stay in L1. Copies, casts and epilogues are chains too.
 *
 * The output is seen as rows of `width` elements, in its own memory order. */
#ifndef DG_CPU_CHAIN_H
#define DG_CPU_CHAIN_H

#include "ops/step.h"

typedef struct dg_chain_plan dg_chain_plan;

/* Inputs broadcast to `output`. Returns NULL if memory ran out; the caller frees the plan with free(). */
dg_chain_plan *dg_chain_prepare(const dg_chain *chain, const dg_layout *inputs, const dg_layout *output);
dg_chain_plan *dg_copy_prepare(const dg_layout *from, const dg_layout *to);

/* As dg_chain_prepare, where input 0 is a kernel's result. That has the dtype `head`, though a half type lies
 * in memory as float32. With a `width`, the kernel hands over a dense output in rows of that length; then, if
 * some input cannot be walked in such rows, this sets `*fits` to false and returns NULL. */
dg_chain_plan *dg_epilogue_prepare(const dg_chain *chain, const dg_layout *inputs, const dg_layout *output,
                                   dg_dtype head, int64_t width, bool *fits);

typedef struct {
    const dg_chain_plan *plan;
    char *operands[DG_MAX_CHAIN_INPUTS + 1]; /* the inputs, then the output */
    atomic_bool divided_by_zero;
} dg_chain_call;

/* `first` is input 0 and `rest` are the others. */
void dg_chain_bind(dg_chain_call *call, const dg_chain_plan *plan, char *first, char *const *rest,
                   char *output);
const char *dg_chain_output(const dg_chain_call *call);
int64_t dg_chain_output_itemsize(const dg_chain_call *call);
/* The first of `rest` that lies as the output does, such as a residual, or NULL. */
const char *dg_chain_companion(const dg_chain_call *call);

typedef struct {
    int64_t row, rows, column, columns;
} dg_tile;

/* Runs part of the output on the calling thread. Unless `first` is NULL, it holds that part of input 0,
 * densely. */
void dg_chain_run_tile(dg_chain_call *call, dg_tile tile, char *first);
/* Runs all of it, on as many threads as it is worth. */
void dg_chain_run(dg_chain_call *call);
/* Whether everything that ran went well. */
dg_status dg_chain_status(const dg_chain_call *call, dg_error *error);

void dg_copy_run(const dg_chain_plan *plan, char *from, char *to);

#endif
