/* Sums and maxima of contiguous runs, for reductions, norms and softmax. */
#ifndef DG_CPU_KERNELS_ROWS_H
#define DG_CPU_KERNELS_ROWS_H

#include "cpu/kernels/vector.h"

/* Rows per task, for tasks of a few thousand elements. */
static inline int64_t rows_per_task(int64_t length) {
    return 1 + 4096 / (length + 1);
}

/* The sum of x - center, or of its square. Short stretches are summed in `real` and added up in double, so
 * the error does not grow with the length. */
DG_INLINE double sum_row(const real *x, int64_t length, real center, bool squared) {
    enum { STRETCH = 64 * LANES };
    double total = 0;
    int64_t i = 0;
    while (i + (int64_t)2 * LANES <= length) {
        vec sums[2] = {splat(0), splat(0)};
        for (const int64_t end = dg_min(length, i + STRETCH); i + (int64_t)2 * LANES <= end;
             i += (int64_t)2 * LANES) {
            DG_UNROLL
            for (int64_t j = 0; j < 2; j++) {
                const vec value = load(x + i + j * LANES) - center;
                sums[j] += squared ? value * value : value;
            }
        }
        total += sum_lanes(sums[0] + sums[1]);
    }
    for (; i < length; i++)
        total += squared ? (x[i] - center) * (x[i] - center) : x[i] - center;
    return total;
}

/* The largest of sign * x, or NaN if there is one. */
DG_INLINE real largest_in_row(const real *x, int64_t length, real sign) {
    vec wide = splat(-INFINITY);
    int64_t i = 0;
    for (; i + LANES <= length; i += LANES)
        wide = larger(wide, sign * load(x + i));
    real largest = -INFINITY;
    for (int lane = 0; lane < LANES; lane++)
        largest = dg_maximum(largest, wide[lane]);
    for (; i < length; i++)
        largest = dg_maximum(largest, sign * x[i]);
    return largest;
}

#endif
