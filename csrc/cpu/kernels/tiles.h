/* The loops of a product, written once for every kind of term. A file includes this after it has defined:
 *
 *   multiply_add(sum, a, b)   `sum` plus the product of the word at `a` with each word of `b`
 *   add_sums(a, b)
 *   MULTIPLY                  the name for the product's function */

DG_INLINE void add_outer_product(int rows, int vectors, vec sums[STRIP][TILE_VECTORS], const real *const *a,
                                 int64_t at, const real *b, int64_t panel_stride) {
    vec right[TILE_VECTORS];
    DG_UNROLL
    for (int64_t j = 0; j < vectors; j++)
        right[j] = load(b + j / 2 * panel_stride + j % 2 * LANES);
    DG_UNROLL
    for (int i = 0; i < rows; i++) {
        DG_UNROLL
        for (int j = 0; j < vectors; j++)
            sums[i][j] = multiply_add(sums[i][j], a[i] + at, right[j]);
    }
}

/* `lanes` is how much of each row's last vector lies inside C. */
DG_INLINE void store_sums(int rows, int vectors, int64_t lanes, vec sums[STRIP][TILE_VECTORS], real *c,
                          int64_t stride, bool accumulate) {
    DG_UNROLL
    for (int i = 0; i < rows; i++, c += stride) {
        DG_UNROLL
        for (int64_t j = 0; j < vectors; j++) {
            real *to = c + j * LANES;
            if (j < vectors - 1 || lanes == LANES)
                store(to, accumulate ? add_sums(load(to), sums[i][j]) : sums[i][j]);
            else
                store_part(to, accumulate ? add_sums(load_part(to, lanes), sums[i][j]) : sums[i][j], lanes);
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
    const int64_t b_step = p->b_depth_stride, panel_stride = p->b_panel_stride;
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
        vec sums[STRIP][TILE_VECTORS];
        DG_UNROLL
        for (int i = 0; i < rows * TILE_VECTORS; i++)
            sums[i / TILE_VECTORS][i % TILE_VECTORS] = splat(0);
        for (int64_t pairs = steps / 2; pairs > 0; pairs--) {
            DG_UNROLL
            for (int line = 0; line < vectors * VECTOR_BYTES;
                 line += DG_ALIGNMENT) { /* what a step can use up */
                __builtin_prefetch(s.ahead + line, 0, 2);
                __builtin_prefetch(s.ahead + s.pace + line, 0, 2);
            }
            s.ahead += 2 * s.pace;
            add_outer_product(rows, vectors, sums, a, at, b, panel_stride);
            at += a_step;
            __asm__("" : "+r"(at)); /* one index for all the rows: twelve pointers would spill */
            add_outer_product(rows, vectors, sums, a, at, b + b_step, panel_stride);
            at += a_step;
            b += 2 * b_step;
        }
        if (steps % 2)
            add_outer_product(rows, vectors, sums, a, at, b, panel_stride);
        store_sums(rows, vectors, lanes, sums, s.c, p->c_row_stride, p->accumulate || done > 0);
        done += STRETCH;
    } while (done < p->depth);
}

DG_INLINE void multiply_strip(int rows, const product *p, strip s) {
    const real *b = p->b;
    int64_t left = p->columns;
    for (; left >= TILE_COLUMNS; left -= TILE_COLUMNS) {
        multiply_tile(rows, TILE_VECTORS, LANES, p, s, b);
        b += TILE_COLUMNS / PANEL * p->b_panel_stride;
        s.c += TILE_COLUMNS;
        s.ahead += p->depth * s.pace;
    }
    DG_UNROLL
    for (int vectors = 1; vectors <= TILE_VECTORS; vectors++)
        if (dg_ceil_div(left, LANES) == vectors)
            multiply_tile(rows, vectors, left - (int64_t)(vectors - 1) * LANES, p, s, b);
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

void MULTIPLY(const product *p) {
    static void (*const strips[STRIP])(const product *, const strip *) = {multiply_1, multiply_2, multiply_3,
                                                                          multiply_4, multiply_5, multiply_6};
    const int64_t tiles = dg_ceil_div(p->columns, TILE_COLUMNS);
    const int64_t steps = dg_max(1, tiles * p->depth); /* in a strip */
    strip s = {p->a, p->c, p->next,
               p->next ? dg_ceil_div(p->next_bytes, steps * dg_ceil_div(p->rows, STRIP))
                       : dg_ceil_div((int64_t)STRIP * REAL_BYTES, tiles)};
    for (int64_t left = p->rows; left > 0;) {
        const int64_t rows = strip_rows(left);
        if (!p->next)
            s.ahead = (const char *)(s.a + rows * p->a_row_stride);
        strips[rows - 1](p, &s);
        s.a += rows * p->a_row_stride;
        s.c += rows * p->c_row_stride;
        s.ahead += steps * s.pace;
        left -= rows;
    }
}
