/* Reading half types where they lie. A kernel that uses each element only a few times would otherwise spend
 * its time on a float32 copy. `dtype` is a half type, or else stands for `real`. */
#ifndef DG_CPU_KERNELS_HALVES_H
#define DG_CPU_KERNELS_HALVES_H

#include "cpu/kernels/vector.h"

DG_INLINE int64_t bytes_of(dg_dtype dtype) {
    return dg_is_half(dtype) ? 2 : REAL_BYTES;
}

DG_INLINE real element_at(dg_dtype dtype, const char *data, int64_t index) {
    if (!dg_is_half(dtype))
        return ((const real *)data)[index];
    const uint16_t bits = ((const uint16_t *)data)[index];
    return dtype == DG_FLOAT16 ? dg_from_float16(bits) : dg_from_bfloat16(bits);
}

DG_INLINE vec elements_at(dg_dtype dtype, const char *data, int64_t index) {
    if (!dg_is_half(dtype))
        return load((const real *)data + index);
#if defined(__AVX512F__)
    const __m256i bits = _mm256_loadu_si256((const __m256i *)(data + 2 * index));
    if (dtype == DG_FLOAT16)
        return _mm512_cvtph_ps(bits);
    return (vec)_mm512_slli_epi32(_mm512_cvtepu16_epi32(bits), 16);
#elif defined(__AVX2__)
    const __m128i bits = _mm_loadu_si128((const __m128i *)(data + 2 * index));
    if (dtype == DG_FLOAT16)
        return _mm256_cvtph_ps(bits);
    return (vec)_mm256_slli_epi32(_mm256_cvtepu16_epi32(bits), 16);
#else
    real values[LANES];
    for (int lane = 0; lane < LANES; lane++)
        values[lane] = element_at(dtype, data, index + lane);
    return load(values);
#endif
}

/* Rows of consecutive elements. */
typedef struct {
    dg_dtype dtype;
    const char *data;
    int64_t rows, columns, row_stride;
} stored_rows;

/* Gives them as reals, and their distance: where they lie if they are reals, and else densely in `room`. */
static inline const real *as_reals(const stored_rows *from, real *room, int64_t *row_stride) {
    const dg_dtype dtype = from->dtype;
    const int64_t columns = from->columns;
    *row_stride = dg_is_half(dtype) ? columns : from->row_stride;
    if (!dg_is_half(dtype))
        return (const real *)from->data;
    for (int64_t i = 0; i < from->rows; i++) {
        const char *row = from->data + 2 * i * from->row_stride;
        int64_t j = 0;
        for (; j + LANES <= columns; j += LANES)
            store(room + i * columns + j, elements_at(dtype, row, j));
        for (; j < columns; j++)
            room[i * columns + j] = element_at(dtype, row, j);
    }
    return room;
}

#endif
