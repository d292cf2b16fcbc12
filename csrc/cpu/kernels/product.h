/* The register-tiled product that matmul, convolution and attention all spend their time in.
 *
 * C[rows, columns] (+)= A[rows, depth] B[depth, columns]. A is read one scalar at a time, so it can lie any
 * way, and weights are used as they are. B is read as vectors, in panels of PANEL columns. */
#ifndef DG_CPU_KERNELS_PRODUCT_H
#define DG_CPU_KERNELS_PRODUCT_H

#include "cpu/kernels/vector.h"

/* Twelve accumulators, two vectors of B and one of A fill sixteen registers. */
enum { STRIP = 6, PANEL = 2 * LANES };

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

/* Packs `columns` (at most PANEL) of a matrix into panel[depth][PANEL], with zeros in the other lanes. */
#define pack_panel DG_KERNEL(pack_panel)
void pack_panel(const real *from, int64_t depth_stride, int64_t column_stride, int64_t depth, int64_t columns,
                real *panel);

#endif
