/* The register-tiled product that matmul, convolution and attention all spend their time in.
 *
 * C[rows, columns] (+)= A[rows, depth] B[depth, columns]. A is read one scalar at a time, so it can lie any
 * way, and weights are used as they are. B is read as vectors, in panels of PANEL columns. */
#ifndef DG_CPU_KERNELS_PRODUCT_H
#define DG_CPU_KERNELS_PRODUCT_H

#include "cpu/kernels/vector.h"

/* A tile is a strip of rows by one or two panels. Its sums, a row of B and an element of A fill the
 * registers. */
enum { STRIP = 6, PANEL = 2 * LANES, TILE_VECTORS = REGISTERS / 8, TILE_COLUMNS = TILE_VECTORS * LANES };

/* Fewer than four rows cannot hide the latency of an FMA, so the last two strips share what is left evenly.
 */
static inline int64_t strip_rows(int64_t left) {
    return left <= STRIP ? left : left < STRIP + 4 ? (left + 1) / 2 : STRIP;
}

/* What each real of A and B holds. Narrow terms are neighbours along the depth, which one instruction
 * multiplies and adds up. The real is then called a *word*, and the product's depth counts words. */
typedef enum {
    REALS,
    BFLOAT16_PAIRS,
    INT16_PAIRS, /* with the values of int8. The results are int32, here and in the next */
    BYTE_QUADS,  /* the instruction wants one side unsigned, so B's have 128 added. A's rows are contiguous */
} terms;

DG_INLINE int64_t terms_in_word(terms t) {
    return t == REALS ? 1 : t == BYTE_QUADS ? 4 : 2;
}

DG_INLINE int64_t words_for(terms t, int64_t count) {
    return t == REALS ? count : t == BYTE_QUADS ? (count + 3) / 4 : (count + 1) / 2;
}

/* Rows of an output and, unless it is NULL, of an input that lies alike. Both are needed after the product.
 * A few of their cache lines are fetched before each tile, since many at once would stall it. */
typedef struct {
    const char *output, *input;
    int64_t rows, row_bytes, row_stride;
    int64_t lines_per_tile, done; /* the latter in bytes, of the first row */
} lookahead;

typedef struct {
    int64_t rows;
    int64_t columns; /* B is read up to the next multiple of LANES */
    int64_t depth;
    const real *a;
    int64_t a_row_stride, a_depth_stride;
    const real *b;
    int64_t b_depth_stride, b_panel_stride;
    real *c;
    int64_t c_row_stride;
    bool accumulate;
    /* Memory that the caller needs next, which is fetched meanwhile. Without it, that is A's next strip. */
    const void *next;
    int64_t next_bytes;
    lookahead *later; /* may be NULL */
} product;

#define multiply DG_KERNEL(multiply)
void multiply(const product *p);

#define multiply_terms DG_KERNEL(multiply_terms)
void multiply_terms(terms t, const product *p);
void DG_KERNEL(multiply_bfloat16)(const product *p), DG_KERNEL(multiply_int16)(const product *p),
    DG_KERNEL(multiply_bytes)(const product *p);

/* Threads for this many multiply-adds. */
static inline int threads_for_product(double multiply_adds) {
    return dg_threads_for(multiply_adds / 16);
}

#endif
