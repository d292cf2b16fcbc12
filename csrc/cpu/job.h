/* What a structured kernel sees. It may ask for its operands in any layout or dtype: the back end stages
 * those that differ through scratch memory, so no kernel handles more forms than it is fast for. */
#ifndef DG_CPU_JOB_H
#define DG_CPU_JOB_H

#include "cpu/chain.h"
#include "cpu/cpu.h"
#include "cpu/threads.h"

enum { DG_MAX_JOB_INPUTS = 4 };

/* Instructions that multiply several narrow neighbours and add them to one 32-bit sum. */
enum { DG_BYTE_DOTS = 1, DG_BFLOAT16_DOTS = 2 };

typedef struct dg_job dg_job;

typedef struct {
    const dg_job *job;
    char *inputs[DG_MAX_JOB_INPUTS];
    char *output; /* NULL if a job that `can_hand_over` is to do so */
    char *scratch;
    dg_chain_call *epilogue; /* may be NULL */
    dg_error *error;
} dg_call;

struct dg_job {
    dg_op op;
    dg_attrs attrs;
    int num_inputs;
    dg_dtype dtype; /* of the first operand as the step has it, which a product's second is converted to */
    unsigned dots;
    /* These arrive as the step has them, with half types and converted ones as float32. Preparing may change
     * them. */
    dg_layout inputs[DG_MAX_JOB_INPUTS];
    dg_layout output;
    const dg_layout *given; /* while preparing: the step's own, */
    /* Preparing sets these. */
    dg_status (*run)(const dg_call *call);
    int threads;
    int64_t scratch_bytes;
    int64_t width;      /* of the rows in which the kernel passes its dense output to dg_finish_tile, or 0 */
    bool can_hand_over; /* it can make its tiles in scratch memory, for dg_hand_over_tile */
    bool in_place[DG_MAX_JOB_INPUTS]; /* set by dg_read_in_place */
};

/* Says that the kernel converts this input itself. */
static inline void dg_read_in_place(dg_job *job, int input) {
    job->inputs[input] = job->given[input];
    job->in_place[input] = true;
}

typedef void dg_prepare(dg_job *job);

/* Runs the epilogue, if any, on a finished part of the output while that is still in cache. */
static inline void dg_finish_tile(const dg_call *call, int64_t row, int64_t rows, int64_t column,
                                  int64_t columns) {
    if (call->epilogue)
        dg_chain_run_tile(call->epilogue, (dg_tile){row, rows, column, columns}, NULL);
}

/* The same for a tile that lies densely at `results`. The epilogue writes it to the output, in any dtype. */
static inline void dg_hand_over_tile(const dg_call *call, dg_tile tile, char *results) {
    dg_chain_run_tile(call->epilogue, tile, results);
}

static inline void dg_want_channels_last(dg_layout *layout) {
    int order[DG_MAX_RANK];
    dg_channels_last_order(layout->rank, order);
    dg_make_dense(layout, order);
}

static inline bool dg_is_channels_last(const dg_layout *layout) {
    dg_layout wanted = *layout;
    dg_want_channels_last(&wanted);
    return dg_same_strides(layout, &wanted);
}

/* A dense operand seen as [outer, length, inner], where `length` covers the axes that an op works along. */
typedef struct {
    int64_t outer, length, inner;
} dg_folding;

/* Asks for a first input that can be folded around the bit set `axes`, and for an output in the same order.
 * With `innermost`, the folding will have an `inner` of 1. */
void dg_want_folded(dg_job *job, int64_t axes, bool innermost);
dg_folding dg_fold(const dg_job *job, int64_t axes);

/* The kernels that gain little from wide vectors, and so are built once. */
dg_prepare dg_prepare_gather, dg_prepare_put;

#endif
