/* A blocked, threaded product for operands of any size. Each thread packs a block of B that fits its L2
 * cache and streams A past it. The caller can say how B is packed, so a convolution is such a product too. */
#ifndef DG_CPU_KERNELS_GEMM_H
#define DG_CPU_KERNELS_GEMM_H

#include "cpu/kernels/packing.h"

/* Where one batch entry's operands are, and where its result starts in the job's dense output. */
typedef struct {
    const char *a, *b;
    int64_t row, column;
} gemm_place;

/* The part of B that goes into panel[depth][PANEL]: rows from `first` on, and at most PANEL columns. The
 * other lanes get zeros. Depths count elements, here and in a gemm. */
typedef struct {
    int64_t first, depth, column, columns;
} gemm_panel;

/* Unless it holds reals, A is contiguous along the depth, and B one way or the other. */
typedef struct {
    format format;
    int64_t stride, depth_stride; /* the first is between A's rows, or B's columns */
} gemm_operand;

typedef struct gemm gemm;
struct gemm {
    const dg_job *job;
    int64_t batches, rows, columns, depth;
    gemm_operand a, b;
    bool transposed; /* the output holds C's transpose, and A's rows are contiguous */
    gemm_place (*locate)(const gemm *g, const dg_call *call, int64_t batch);
    /* For a B that is no matrix in memory. It gives reals, and its `first` and `depth` are multiples of the
     * unit. */
    void (*pack)(const gemm *g, const real *b, gemm_panel part, real *panel);
    int64_t depth_unit;
};

/* Whether the product is so deep that it is made in layers, each added to the output. */
#define has_layers DG_KERNEL(has_layers)
bool has_layers(const gemm *g);

#define gemm_scratch_bytes DG_KERNEL(gemm_scratch_bytes)
int64_t gemm_scratch_bytes(const gemm *g);

#define run_gemm DG_KERNEL(run_gemm)
void run_gemm(const gemm *g, const dg_call *call);

/* How many of a transposed product's columns are past the last whole vector, and so few that dot products are
 * quicker than a vector for them. */
static inline int64_t loose_columns(int64_t columns) {
    return columns > LANES && columns % LANES <= LANES / 3 ? columns % LANES : 0;
}

/* Whether a product of [m, k] activations and [n, k] weights is quicker as its transpose. That packs the
 * activations in place of the weights, but has to transpose the result. Costs are in cycles. */
static inline bool quicker_transposed(int64_t m, int64_t n, int64_t k) {
    const double plain = (double)k * ((double)m * (double)dg_round_up(n, LANES) / PANEL + 0.8 * (double)n);
    const int64_t lanes = loose_columns(m) ? m + loose_columns(m) : dg_round_up(m, LANES);
    const double turned = (double)k * ((double)n * (double)lanes / PANEL + 0.6 * (double)m);
    return turned + 0.5 * (double)m * (double)n < plain;
}

#endif
