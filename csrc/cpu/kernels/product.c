/* The product of reals, and the choice among the others. */
#include "cpu/kernels/product.h"

DG_INLINE vec multiply_add(vec sum, const real *a, vec b) {
    return sum + splat(*a) * b;
}

DG_INLINE vec add_sums(vec a, vec b) {
    return a + b;
}

#define MULTIPLY multiply
#include "cpu/kernels/tiles.h"

void multiply_terms(terms t, const product *p) {
#ifndef DG_DOUBLE
    static void (*const ways[])(const product *) = {[REALS] = multiply,
                                                    [BFLOAT16_PAIRS] = DG_KERNEL(multiply_bfloat16),
                                                    [INT16_PAIRS] = DG_KERNEL(multiply_int16),
                                                    [BYTE_QUADS] = DG_KERNEL(multiply_bytes)};
    ways[t](p);
#else
    (void)t;
    multiply(p);
#endif
}
