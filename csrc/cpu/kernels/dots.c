#include "cpu/kernels/dots.h"

/* Rows of B that are read side by side, and how far ahead of them memory is fetched, at the least. */
enum { B_ROWS = 4, AHEAD_BYTES = 2048 };

/* Rows of A from `row` on, with those of B from `b_row` on. `f` and `rows` are constants. Rows past the
 * end repeat the last one, and are not stored. */
DG_INLINE void dot_tile(format f, int rows, const dots *d, int64_t row, int64_t b_row) {
    const int64_t count = dg_min(B_ROWS, d->b.rows - b_row), depth = d->b.columns;
    const int64_t b_row_bytes = d->b.row_stride * bytes_of(f);
    const real *a = d->a + row * d->a_row_stride;
    const char *b_rows[B_ROWS];
    vec sums[2][B_ROWS];
    DG_UNROLL
    for (int j = 0; j < B_ROWS; j++) {
        b_rows[j] = d->b.data + (b_row + dg_min(j, count - 1)) * b_row_bytes;
        sums[0][j] = sums[1][j] = splat(0);
    }
    const char *ahead = b_rows[0] + dg_max(B_ROWS * b_row_bytes, AHEAD_BYTES);
    const int64_t whole = depth / LANES * LANES, step_bytes = bytes_of(f) * B_ROWS * LANES;
    for (int64_t k = 0; k < whole; k += LANES, ahead += step_bytes) {
        DG_UNROLL
        for (int at = 0; at < step_bytes; at += DG_ALIGNMENT)
            __builtin_prefetch(ahead + at, 0, 2);
        DG_UNROLL
        for (int j = 0; j < B_ROWS; j++) {
            const vec weights = elements_at(f, b_rows[j], k);
            DG_UNROLL
            for (int i = 0; i < rows; i++)
                sums[i][j] += load(a + i * d->a_row_stride + k) * weights;
        }
    }
    DG_UNROLL
    for (int i = 0; i < rows; i++) {
        real *c = d->c + (row + i) * d->c_row_stride + b_row;
        real totals[B_ROWS];
        sum_lanes_of_four(sums[i], totals);
        if (count == B_ROWS && whole == depth) {
            memcpy(c, totals, sizeof totals);
            continue;
        }
        for (int64_t j = 0; j < count; j++) {
            for (int64_t k = whole; k < depth; k++)
                totals[j] += a[i * d->a_row_stride + k] * element_at(f, b_rows[0] + j * b_row_bytes, k);
            c[j] = totals[j];
        }
    }
}

DG_INLINE void take_dots_of(format f, const dots *given) {
    const dots d = *given; /* a copy that stores to C cannot change */
    for (int64_t b_row = 0; b_row < d.b.rows; b_row += B_ROWS) {
        int64_t row = 0;
        for (; row + 2 <= d.rows; row += 2)
            dot_tile(f, 2, &d, row, b_row);
        if (row < d.rows)
            dot_tile(f, 1, &d, row, b_row);
    }
}

void take_dots(const dots *d) {
    WITH_FORMAT(d->b.format, take_dots_of, d)
}

void take_byte_dots(const dots *d) {
    const int64_t depth = d->b.columns;
    for (int64_t j = 0; j < d->b.rows; j++) {
        const int8_t *b = (const int8_t *)row_at(&d->b, j);
        for (int64_t k = 0; k < depth; k += DG_ALIGNMENT)
            __builtin_prefetch(b + k + AHEAD_BYTES, 0, 2);
        for (int64_t i = 0; i < d->rows; i++) {
            const int8_t *a = (const int8_t *)d->a + i * d->a_row_stride;
            int32_t sum = 0;
            for (int64_t k = 0; k < depth; k++)
                sum += a[k] * b[k];
            memcpy(d->c + i * d->c_row_stride + j, &sum, sizeof sum);
        }
    }
}
