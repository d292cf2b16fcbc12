/* Transposition, which is how operands that lie the wrong way become vectors. */
#ifndef DG_CPU_KERNELS_TRANSPOSE_H
#define DG_CPU_KERNELS_TRANSPOSE_H

#include "cpu/kernels/vector.h"

#if defined(__AVX2__) && !defined(DG_DOUBLE)
enum { SQUARE = 8 };

/* to[j][i] = rows[i][column + j] */
DG_INLINE void transpose_square(const real *const *rows, int64_t column, real *to, int64_t to_stride) {
    DG_UNROLL
    for (int half = 0; half < SQUARE; half += 4) {
        /* Loading rows i and i + 4 side by side leaves only shuffles within 128-bit lanes. */
        __m256 pairs[4];
        DG_UNROLL
        for (int i = 0; i < 4; i++)
            pairs[i] = _mm256_loadu2_m128(rows[i + 4] + column + half, rows[i] + column + half);
        const __m256 low_01 = _mm256_shuffle_ps(pairs[0], pairs[1], 0x44);
        const __m256 high_01 = _mm256_shuffle_ps(pairs[0], pairs[1], 0xEE);
        const __m256 low_23 = _mm256_shuffle_ps(pairs[2], pairs[3], 0x44);
        const __m256 high_23 = _mm256_shuffle_ps(pairs[2], pairs[3], 0xEE);
        _mm256_storeu_ps(to + (half + 0) * to_stride, _mm256_shuffle_ps(low_01, low_23, 0x88));
        _mm256_storeu_ps(to + (half + 1) * to_stride, _mm256_shuffle_ps(low_01, low_23, 0xDD));
        _mm256_storeu_ps(to + (half + 2) * to_stride, _mm256_shuffle_ps(high_01, high_23, 0x88));
        _mm256_storeu_ps(to + (half + 3) * to_stride, _mm256_shuffle_ps(high_01, high_23, 0xDD));
    }
}
#else
enum { SQUARE = 16 / sizeof(real) };

DG_INLINE void transpose_square(const real *const *rows, int64_t column, real *restrict to,
                                int64_t to_stride) {
    DG_UNROLL
    for (int j = 0; j < SQUARE; j++) {
        DG_UNROLL
        for (int i = 0; i < SQUARE; i++)
            to[j * to_stride + i] = rows[i][column + j];
    }
}
#endif

/* to[j][i] = rows[i][j], for SQUARE rows. */
DG_INLINE void transpose_strip(const real *const *rows, int64_t columns, real *to, int64_t to_stride) {
    if (columns < SQUARE) {
        for (int64_t j = 0; j < columns; j++)
            for (int i = 0; i < SQUARE; i++)
                to[j * to_stride + i] = rows[i][j];
        return;
    }
    for (int64_t j = 0; j < columns; j += SQUARE) {
        const int64_t start = dg_min(j, columns - SQUARE); /* the last square overlaps the one before */
        transpose_square(rows, start, to + start * to_stride, to_stride);
    }
}

/* to[j][i] = from[i][j] */
static inline void transpose(const real *from, int64_t from_stride, int64_t rows, int64_t columns, real *to,
                             int64_t to_stride) {
    if (rows < SQUARE) {
        for (int64_t j = 0; j < columns; j++)
            for (int64_t i = 0; i < rows;
                 i++) // NOLINTNEXTLINE(*.uninitialized.Assign): it loses count of rows
                to[j * to_stride + i] = from[i * from_stride + j];
        return;
    }
    for (int64_t i = 0; i < rows; i += SQUARE) {
        const int64_t start = dg_min(i, rows - SQUARE);
        const real *strip[SQUARE];
        DG_UNROLL
        for (int k = 0; k < SQUARE; k++)
            strip[k] = from + (start + k) * from_stride;
        transpose_strip(strip, columns, to + start, to_stride);
    }
}

#endif
