#include "cpu/kernels/product.h"

#include "cpu/kernels/transpose.h"

DG_INLINE void add_outer_product(int rows, int vectors, vec sums[STRIP][2], const real *const *a, int64_t at,
                                 const real *b) {
    const vec low = load(b);
    const vec high = vectors == 2 ? load(b + LANES) : low;
    DG_UNROLL
    for (int i = 0; i < rows; i++) {
        const vec factor = splat(a[i][at]);
        sums[i][0] += factor * low;
        if (vectors == 2)
            sums[i][1] += factor * high;
    }
}

DG_INLINE void store_sums(int rows, int vectors, vec sums[STRIP][2], real *c, int64_t stride,
                          bool accumulate) {
    DG_UNROLL
    for (int i = 0; i < rows; i++, c += stride) {
        DG_UNROLL
        for (int64_t j = 0; j < vectors; j++)
            store(c + j * LANES, accumulate ? load(c + j * LANES) + sums[i][j] : sums[i][j]);
    }
}

/* Steps that are summed in registers before they are added to C. Rounding errors grow with this length. */
enum { STRETCH = 192 };

/* `rows` and `vectors` are constants. Prefetches from `ahead` on, `pace` bytes for each step. */
DG_INLINE void multiply_tile(int rows, int vectors, const product *p, const real *strip, const real *b,
                             real *c, const char *ahead, int64_t pace) {
    const int64_t a_step = p->a_depth_stride;
    const int64_t b_step = p->b_depth_stride;
    const real *a[STRIP];
    DG_UNROLL
    for (int i = 0; i < rows; i++)
        a[i] = strip + i * p->a_row_stride;
    int64_t at = 0;
    int64_t done = 0;
    do {
        const int64_t steps = dg_min(STRETCH, p->depth - done);
        vec sums[STRIP][2];
        DG_UNROLL
        for (int i = 0; i < rows; i++)
            sums[i][0] = sums[i][1] = splat(0);
        for (int64_t pairs = steps / 2; pairs > 0; pairs--) {
            __builtin_prefetch(ahead, 0, 2);
            __builtin_prefetch(ahead + pace, 0, 2);
            ahead += 2 * pace;
            add_outer_product(rows, vectors, sums, a, at, b);
            at += a_step;
            __asm__(""
                    : "+r"(at)); /* one index for all the rows: there are no registers for twelve pointers */
            add_outer_product(rows, vectors, sums, a, at, b + b_step);
            at += a_step;
            b += 2 * b_step;
        }
        if (steps % 2)
            add_outer_product(rows, vectors, sums, a, at, b);
        store_sums(rows, vectors, sums, c, p->c_row_stride, p->accumulate || done > 0);
        done += STRETCH;
    } while (done < p->depth);
}

/* Weights come from main memory. So while one strip of A meets every panel, the next strip is fetched; or, if
 * B is the weight, the rows that follow each panel. */
DG_INLINE void multiply_strip(int rows, const product *p, const real *strip, real *c, int64_t pace) {
    const real *b = p->b;
    const char *ahead =
        (const char *)(p->streams_b ? b + p->depth * p->b_depth_stride : strip + rows * p->a_row_stride);
    const int64_t leap = p->streams_b ? p->b_panel_stride * REAL_BYTES : p->depth * pace;
    int64_t column = 0;
    for (; column + PANEL <= p->columns; column += PANEL) {
        multiply_tile(rows, 2, p, strip, b, c + column, ahead, pace);
        b += p->b_panel_stride;
        ahead += leap;
    }
    if (column < p->columns)
        multiply_tile(rows, 1, p, strip, b, c + column, ahead, pace);
}

#define DEFINE_STRIP(rows)                                                                    \
    static void multiply_##rows(const product *p, const real *strip, real *c, int64_t pace) { \
        multiply_strip(rows, p, strip, c, pace);                                              \
    }
DEFINE_STRIP(1)
DEFINE_STRIP(2)
DEFINE_STRIP(3)
DEFINE_STRIP(4)
DEFINE_STRIP(5)
DEFINE_STRIP(6)

void multiply(const product *p) {
    static void (*const strips[STRIP])(const product *, const real *, real *, int64_t) = {
        multiply_1, multiply_2, multiply_3, multiply_4, multiply_5, multiply_6};
    const int64_t pace = p->streams_b
                             ? p->b_depth_stride * REAL_BYTES
                             : dg_ceil_div((int64_t)STRIP * REAL_BYTES, dg_ceil_div(p->columns, PANEL));
    for (int64_t row = 0; row < p->rows;) {
        /* Fewer than four rows cannot hide the latency of an FMA, so the last two strips share evenly. */
        const int64_t left = p->rows - row;
        const int64_t rows = left <= STRIP ? left : left < STRIP + 4 ? (left + 1) / 2 : STRIP;
        strips[rows - 1](p, p->a + row * p->a_row_stride, p->c + row * p->c_row_stride, pace);
        row += rows;
    }
}

void pack_panel(const real *from, int64_t depth_stride, int64_t column_stride, int64_t depth, int64_t columns,
                real *panel) {
    if (columns < PANEL)
        memset(panel, 0, (size_t)(depth * PANEL * REAL_BYTES));
    if (column_stride == 1 && columns == PANEL) {
        for (int64_t k = 0; k < depth; k++)
            memcpy(panel + k * PANEL, from + k * depth_stride, sizeof(real) * PANEL);
    } else if (depth_stride == 1) {
        transpose(from, column_stride, columns, depth, panel, PANEL);
    } else {
        for (int64_t k = 0; k < depth; k++)
            for (int64_t j = 0; j < columns; j++)
                panel[k * PANEL + j] = from[k * depth_stride + j * column_stride];
    }
}
