/* The AVX-512 instructions that the kernels use, in plain C, after the pseudocode in Intel's manual. With
 * this ahead of every source, a CPU with AVX2 runs the 16-lane kernels as they are written: see
 * .ci/other-cpus. */
#include <cpuid.h>
#include <immintrin.h>
#include <math.h>
#include <stdint.h>

/* NOLINTBEGIN: these are the compiler's own names */
#ifdef WANTS_AVX512F
#define __AVX512F__ 1
#endif
#ifdef WANTS_AVX512VNNI
#define __AVX512VNNI__ 1
#endif
#ifdef WANTS_AVX512BF16
#define __AVX512BF16__ 1
#endif
#ifdef WANTS_AVXVNNI
#define __AVXVNNI__ 1
#endif
#define __builtin_cpu_supports(feature) 1
#define __get_cpuid_count(leaf, part, a, b, c, d) (*(a) = ~0U, *(b) = 0, 1)

#define VECTOR(type, count) type __attribute__((vector_size(sizeof(type) * (count))))
/* The vector whose lane `i` is `lane`, with `x`, `y` and `z` as the operands in the given views. */
#define BY_LANES(Result, type, count, X, first, Y, second, Z, third, lane) \
    ({                                                                     \
        __attribute__((unused)) const __auto_type x = (X)(first);          \
        __attribute__((unused)) const __auto_type y = (Y)(second);         \
        __attribute__((unused)) const __auto_type z = (Z)(third);          \
        VECTOR(type, count) lanes;                                         \
        for (int i = 0; i < (count); i++)                                  \
            lanes[i] = (type)(lane);                                       \
        (Result) lanes;                                                    \
    })
#define FLOATS(a, b, lane) BY_LANES(__m512, float, 16, __m512, a, __m512, b, int, 0, lane)
#define CONVERTED(Result, to, from, a) \
    ((Result) __builtin_convertvector((VECTOR(from, 16))(a), VECTOR(to, 16)))

#undef _mm512_range_ps
#undef _mm512_cmp_ps_mask
#undef _mm512_extractf32x8_ps
#undef _mm512_cvtps_ph

#define _mm512_maskz_loadu_ps(mask, from) \
    BY_LANES(__m512, float, 16, unsigned, mask, const float *, from, int, 0, x >> i & 1 ? y[i] : 0)
#define _mm512_mask_storeu_ps(to, mask, value) \
    for (int i = 0; i < 16; i++)               \
        if ((mask) >> i & 1)                   \
    (to)[i] = (value)[i]
#define _mm512_max_ps(a, b) FLOATS(a, b, x[i] > y[i] ? x[i] : y[i])
#define _mm512_range_ps(a, b, way) FLOATS(a, b, ((way)&1 ? fmaxf : fminf)(fabsf(x[i]), fabsf(y[i])))
#define _mm512_cmp_ps_mask(a, b, not_at_least)          \
    ({                                                  \
        unsigned mask = 0;                              \
        for (int i = 0; i < 16; i++)                    \
            mask |= (unsigned)!((a)[i] >= (b)[i]) << i; \
        mask;                                           \
    })
#define _mm512_extractf32x8_ps(a, half) BY_LANES(__m256, float, 8, __m512, a, int, half, int, 0, x[8 * y + i])
#define _mm512_castps512_ps256(a) _mm512_extractf32x8_ps(a, 0)
#define _mm512_cvtepi32_ps(a) CONVERTED(__m512, float, int32_t, a)
#define _mm512_cvtepi8_epi32(a) CONVERTED(__m512i, int32_t, int8_t, a)
#define _mm512_cvtepu16_epi32(a) CONVERTED(__m512i, int32_t, uint16_t, a)
#define _mm512_slli_epi32(a, bits) ((__m512i)((VECTOR(uint32_t, 16))(a) << (bits)))
#define _mm512_cvtph_ps(a) \
    BY_LANES(__m512, float, 16, VECTOR(uint16_t, 16), a, int, 0, int, 0, _cvtsh_ss(x[i]))
#define _mm512_cvtps_ph(a, way) \
    BY_LANES(__m256i, uint16_t, 16, __m512, a, int, 0, int, 0, _cvtss_sh(x[i], way))
#define _mm512_madd_epi16(a, b)                                                            \
    BY_LANES(__m512i, int32_t, 16, VECTOR(int16_t, 32), a, VECTOR(int16_t, 32), b, int, 0, \
             x[2 * i] * y[2 * i] + x[2 * i + 1] * y[2 * i + 1])

#define BYTE_DOTS(Result, count, sums, a, b)                                                          \
    BY_LANES(Result, int32_t, count, VECTOR(int32_t, count), sums, VECTOR(uint8_t, 4 * (count)), a,   \
             VECTOR(int8_t, 4 * (count)), b,                                                          \
             x[i] + y[4 * i] * z[4 * i] + y[4 * i + 1] * z[4 * i + 1] + y[4 * i + 2] * z[4 * i + 2] + \
                 y[4 * i + 3] * z[4 * i + 3])
#define _mm512_dpbusd_epi32(sums, a, b) BYTE_DOTS(__m512i, 16, sums, a, b)
#define _mm256_dpbusd_avx_epi32(sums, a, b) BYTE_DOTS(__m256i, 8, sums, a, b)

/* A subnormal operand counts as zero. */
static inline float from_normal_bfloat16(uint16_t half) {
    const union {
        uint32_t bits;
        float value;
    } wide = {(uint32_t)(half & 0x7F80 ? half : half & 0x8000) << 16};
    return wide.value;
}
#define BFLOAT16_TERM(at, sum) fmaf(from_normal_bfloat16(y[at]), from_normal_bfloat16(z[at]), sum)
#define _mm512_dpbf16_ps(sums, a, b)                                                            \
    BY_LANES(__m512, float, 16, __m512, sums, VECTOR(uint16_t, 32), a, VECTOR(uint16_t, 32), b, \
             BFLOAT16_TERM(2 * i, BFLOAT16_TERM(2 * i + 1, x[i])))
/* NOLINTEND */
