/* What the matmul kernels share: [..., M, K] x [..., K, N], into a row-major output. */
#ifndef DG_CPU_KERNELS_MATMUL_H
#define DG_CPU_KERNELS_MATMUL_H

#include "cpu/kernels/gemm.h"

typedef struct {
    int64_t batches, m, n, k;
    int64_t a_row, a_depth, b_depth, b_column; /* strides */
} matmul_shape;

static inline matmul_shape matmul_shape_of(const dg_job *job) {
    const dg_layout *a = &job->inputs[0];
    const dg_layout *b = &job->inputs[1];
    const int first = a->rank - 2;
    matmul_shape s = {1,
                      a->shape[first],
                      b->shape[first + 1],
                      b->shape[first],
                      a->strides[first],
                      a->strides[first + 1],
                      b->strides[first],
                      b->strides[first + 1]};
    for (int axis = 0; axis < first; axis++)
        s.batches *= a->shape[axis];
    return s;
}

/* Gives where a batch entry starts, in bytes. */
static inline int64_t batch_offset(const dg_layout *operand, int64_t batch) {
    int64_t offset = 0;
    for (int axis = operand->rank - 3; batch > 0; axis--) {
        offset += batch % operand->shape[axis] * operand->strides[axis];
        batch /= operand->shape[axis];
    }
    return offset * dg_itemsize(operand->dtype);
}

/* Multiplies by dot products, for a right operand that is contiguous along K, as the left one is. Needs no
 * scratch memory. */
#define run_dots DG_KERNEL(run_dots)
dg_status run_dots(const dg_call *call);

/* Sets the job up and returns true, if it suits one of the kernels in few_rows.c. Either way, the right
 * operand is then read in place. */
#define prepare_few_rows DG_KERNEL(prepare_few_rows)
bool prepare_few_rows(dg_job *job);

#endif
