/* Reading operands where they lie, in the dtype that they are stored in. A float32 copy of a whole weight
 * would cost more than most products with it. */
#ifndef DG_CPU_KERNELS_FORMATS_H
#define DG_CPU_KERNELS_FORMATS_H

#include "cpu/kernels/vector.h"

/* X(format, bytes, ...). The last two are reals that stand for their values in a half type. */
#define FORMATS(X, ...)                            \
    X(AS_REALS, REAL_BYTES, __VA_ARGS__)           \
    X(AS_FLOAT16, 2, __VA_ARGS__)                  \
    X(AS_BFLOAT16, 2, __VA_ARGS__)                 \
    X(AS_INT8, 1, __VA_ARGS__)                     \
    X(ROUNDED_TO_FLOAT16, REAL_BYTES, __VA_ARGS__) \
    X(ROUNDED_TO_BFLOAT16, REAL_BYTES, __VA_ARGS__)

#define FORMAT_NAME(name, ...) name,
typedef enum { FORMATS(FORMAT_NAME, ) } format;

#define FORMAT_BYTES(name, bytes, ...) bytes,
DG_INLINE int64_t bytes_of(format f) {
    static const int8_t sizes[] = {FORMATS(FORMAT_BYTES, )};
    return sizes[f];
}

/* Calls function(f, ...) with the format as a constant. */
#define FORMAT_CASE(name, bytes, function, ...) \
    case name:                                  \
        function(name, __VA_ARGS__);            \
        break;
#define WITH_FORMAT(f, function, ...) \
    switch (REAL_BYTES == 4 ? (f) : AS_REALS) { FORMATS(FORMAT_CASE, function, __VA_ARGS__) }

static inline format format_of(const dg_job *job, int input) {
    switch (job->inputs[input].dtype) {
    case DG_FLOAT16:
        return AS_FLOAT16;
    case DG_BFLOAT16:
        return AS_BFLOAT16;
    case DG_INT8:
        return AS_INT8;
    default:
        if (!job->in_place[input] || !dg_is_half(job->dtype))
            return AS_REALS;
        return job->dtype == DG_FLOAT16 ? ROUNDED_TO_FLOAT16 : ROUNDED_TO_BFLOAT16;
    }
}

DG_INLINE real element_at(format f, const char *data, int64_t index) {
    switch (f) {
    case AS_FLOAT16:
        return dg_from_float16(((const uint16_t *)data)[index]);
    case AS_BFLOAT16:
        return dg_from_bfloat16(((const uint16_t *)data)[index]);
    case AS_INT8:
        return ((const int8_t *)data)[index];
    case ROUNDED_TO_FLOAT16:
        return dg_from_float16(dg_to_float16(((const float *)data)[index]));
    case ROUNDED_TO_BFLOAT16:
        return dg_from_bfloat16(dg_to_bfloat16(((const float *)data)[index]));
    default:
        return ((const real *)data)[index];
    }
}

DG_INLINE vec elements_at(format f, const char *data, int64_t index) {
    const char *first = data + index * bytes_of(f);
    if (f == AS_REALS)
        return load((const real *)first);
#ifndef DG_DOUBLE
    if (f == ROUNDED_TO_BFLOAT16) {
        const vec value = load((const real *)first);
        const words bits = (words)value;
        const words nearest_even = (bits + 0x7FFFU + (bits >> 16 & 1U)) & 0xFFFF0000U;
        return choose(value == value, (vec)nearest_even, splat(NAN)); // NOLINT(misc-redundant-expression)
    }
#endif
#if defined(__AVX512F__)
    if (f == AS_INT8)
        return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128((const __m128i *)first)));
    if (f == ROUNDED_TO_FLOAT16)
        return _mm512_cvtph_ps(_mm512_cvtps_ph(load((const real *)first), _MM_FROUND_TO_NEAREST_INT));
    const __m256i bits = _mm256_loadu_si256((const __m256i *)first);
    return f == AS_FLOAT16 ? (vec)_mm512_cvtph_ps(bits)
                           : (vec)_mm512_slli_epi32(_mm512_cvtepu16_epi32(bits), 16);
#elif defined(__AVX2__)
    if (f == AS_INT8)
        return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i *)first)));
    if (f == ROUNDED_TO_FLOAT16)
        return _mm256_cvtph_ps(_mm256_cvtps_ph(load((const real *)first), _MM_FROUND_TO_NEAREST_INT));
    const __m128i bits = _mm_loadu_si128((const __m128i *)first);
    return f == AS_FLOAT16 ? (vec)_mm256_cvtph_ps(bits)
                           : (vec)_mm256_slli_epi32(_mm256_cvtepu16_epi32(bits), 16);
#else
    real values[LANES];
    for (int lane = 0; lane < LANES; lane++)
        values[lane] = element_at(f, first, lane);
    return load(values);
#endif
}

/* Rows of consecutive elements. */
typedef struct {
    format format;
    const char *data;
    int64_t rows, columns, row_stride;
} stored_rows;

static inline const char *row_at(const stored_rows *stored, int64_t row) {
    return stored->data + row * stored->row_stride * bytes_of(stored->format);
}

#endif
