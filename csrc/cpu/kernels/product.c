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

/* `lanes` is how much of each row's last vector lies inside C. */
DG_INLINE void store_sums(int rows, int vectors, int64_t lanes, vec sums[STRIP][2], real *c, int64_t stride,
                          bool accumulate) {
    DG_UNROLL
    for (int i = 0; i < rows; i++, c += stride) {
        DG_UNROLL
        for (int64_t j = 0; j < vectors; j++) {
            real *to = c + j * LANES;
            if (j < vectors - 1 || lanes == LANES)
                store(to, accumulate ? load(to) + sums[i][j] : sums[i][j]);
            else
                store_part(to, accumulate ? load_part(to, lanes) + sums[i][j] : sums[i][j], lanes);
        }
    }
}

/* Steps that are summed in registers before they are added to C. Rounding errors grow with this length. */
enum { STRETCH = 192 };

/* One strip of A and of C. Each step prefetches `pace` more bytes, from `ahead` on. */
typedef struct {
    const real *a;
    real *c;
    const char *ahead;
    int64_t pace;
} strip;

static void look_ahead(lookahead *l) {
    for (int64_t line = 0; line < l->lines_per_tile && l->rows > 0; line++) {
        __builtin_prefetch(l->output + l->done, 1, 2);
        if (l->input)
            __builtin_prefetch(l->input + l->done, 0, 2);
        if ((l->done += DG_ALIGNMENT) >= l->row_bytes) {
            l->done = 0;
            l->rows--;
            l->output += l->row_stride;
            l->input = l->input ? l->input + l->row_stride : NULL;
        }
    }
}

/* `rows` and `vectors` are constants. */
DG_INLINE void multiply_tile(int rows, int vectors, int64_t lanes, const product *p, strip s, const real *b) {
    const int64_t a_step = p->a_depth_stride;
    const int64_t b_step = p->b_depth_stride;
    if (p->later)
        look_ahead(p->later);
    const real *a[STRIP];
    DG_UNROLL
    for (int i = 0; i < rows; i++)
        a[i] = s.a + i * p->a_row_stride;
    int64_t at = 0;
    int64_t done = 0;
    do {
        const int64_t steps = dg_min(STRETCH, p->depth - done);
        vec sums[STRIP][2];
        DG_UNROLL
        for (int i = 0; i < rows; i++)
            sums[i][0] = sums[i][1] = splat(0);
        for (int64_t pairs = steps / 2; pairs > 0; pairs--) {
            __builtin_prefetch(s.ahead, 0, 2);
            __builtin_prefetch(s.ahead + s.pace, 0, 2);
            if (vectors * VECTOR_BYTES > DG_ALIGNMENT) { /* a step may then use up two lines */
                __builtin_prefetch(s.ahead + DG_ALIGNMENT, 0, 2);
                __builtin_prefetch(s.ahead + s.pace + DG_ALIGNMENT, 0, 2);
            }
            s.ahead += 2 * s.pace;
            add_outer_product(rows, vectors, sums, a, at, b);
            at += a_step;
            __asm__("" : "+r"(at)); /* one index for all the rows: twelve pointers would spill */
            add_outer_product(rows, vectors, sums, a, at, b + b_step);
            at += a_step;
            b += 2 * b_step;
        }
        if (steps % 2)
            add_outer_product(rows, vectors, sums, a, at, b);
        store_sums(rows, vectors, lanes, sums, s.c, p->c_row_stride, p->accumulate || done > 0);
        done += STRETCH;
    } while (done < p->depth);
}

DG_INLINE void multiply_strip(int rows, const product *p, strip s) {
    const real *b = p->b;
    int64_t left = p->columns;
    for (; left >= PANEL; left -= PANEL) {
        multiply_tile(rows, 2, LANES, p, s, b);
        b += p->b_panel_stride;
        s.c += PANEL;
        s.ahead += p->depth * s.pace;
    }
    if (left > LANES)
        multiply_tile(rows, 2, left - LANES, p, s, b);
    else if (left > 0)
        multiply_tile(rows, 1, left, p, s, b);
}

#define DEFINE_STRIP(rows)                                          \
    static void multiply_##rows(const product *p, const strip *s) { \
        multiply_strip(rows, p, *s);                                \
    }
DEFINE_STRIP(1)
DEFINE_STRIP(2)
DEFINE_STRIP(3)
DEFINE_STRIP(4)
DEFINE_STRIP(5)
DEFINE_STRIP(6)

void multiply(const product *p) {
    static void (*const strips[STRIP])(const product *, const strip *) = {multiply_1, multiply_2, multiply_3,
                                                                          multiply_4, multiply_5, multiply_6};
    const int64_t panels = dg_ceil_div(p->columns, PANEL);
    const int64_t steps = dg_max(1, panels * p->depth); /* in a strip */
    strip s = {p->a, p->c, p->next,
               p->next ? dg_ceil_div(p->next_bytes, steps * dg_ceil_div(p->rows, STRIP))
                       : dg_ceil_div((int64_t)STRIP * REAL_BYTES, panels)};
    for (int64_t left = p->rows; left > 0;) {
        /* Fewer than four rows cannot hide the latency of an FMA, so the last two strips share evenly. */
        const int64_t rows = left <= STRIP ? left : left < STRIP + 4 ? (left + 1) / 2 : STRIP;
        if (!p->next)
            s.ahead = (const char *)(s.a + rows * p->a_row_stride);
        strips[rows - 1](p, &s);
        s.a += rows * p->a_row_stride;
        s.c += rows * p->c_row_stride;
        s.ahead += steps * s.pace;
        left -= rows;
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
