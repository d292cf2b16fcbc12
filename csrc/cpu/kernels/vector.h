/* What every file in this folder builds on. Each is compiled several times: DG_VARIANT names the build, and
 * `real` is float in all but the float64 one. The compiler's flags decide how wide a vector is. */
#ifndef DG_CPU_KERNELS_VECTOR_H
#define DG_CPU_KERNELS_VECTOR_H

#include "cpu/isa.h"
#include "ops/scalar.h"

#ifdef __AVX2__
#include <immintrin.h>
#endif

#define DG_PASTE(name, variant) dg_##name##_##variant
#define DG_EXPAND(name, variant) DG_PASTE(name, variant)
/* The name of an external symbol in this build. */
#define DG_KERNEL(name) DG_EXPAND(name, DG_VARIANT)

#ifdef DG_DOUBLE
typedef double real;
#else
typedef float real;
#endif

#if defined(__AVX512F__)
enum { VECTOR_BYTES = 64, REGISTERS = 32 };
#elif defined(__AVX2__)
enum { VECTOR_BYTES = 32, REGISTERS = 16 };
#elif defined(__aarch64__)
enum { VECTOR_BYTES = 16, REGISTERS = 32 };
#else
enum { VECTOR_BYTES = 16, REGISTERS = 16 };
#endif

enum { REAL_BYTES = sizeof(real), LANES = VECTOR_BYTES / REAL_BYTES };

typedef real vec __attribute__((vector_size(VECTOR_BYTES)));
typedef real unaligned_vec __attribute__((vector_size(VECTOR_BYTES), aligned(sizeof(real)), may_alias));
typedef __typeof__((vec){0} < (vec){0}) vec_mask;
/* A real's bits, when they hold narrower numbers or an integer. */
#ifdef DG_DOUBLE
typedef uint64_t __attribute__((may_alias)) word;
#else
typedef uint32_t __attribute__((may_alias)) word;
#endif
typedef word words __attribute__((vector_size(VECTOR_BYTES)));

/* Arrays of vectors stay in registers only if every loop over them is fully unrolled. */
#define DG_UNROLL _Pragma("GCC unroll 20")
/* The iterations are independent, so the compiler need not check the arrays for overlap. */
#define DG_SIMD _Pragma("omp simd")

DG_INLINE vec load(const real *from) {
    return *(const unaligned_vec *)from;
}

DG_INLINE void store(real *to, vec value) {
    *(unaligned_vec *)to = value;
}

/* These two touch only the first `count` lanes in memory. The others load as zeros. */
DG_INLINE vec load_part(const real *from, int64_t count) {
#ifdef __AVX512F__
    return _mm512_maskz_loadu_ps((__mmask16)((1U << count) - 1), from);
#else
    vec value = {0};
    memcpy(&value, from, (size_t)count * sizeof(real));
    return value;
#endif
}

DG_INLINE void store_part(real *to, vec value, int64_t count) {
#ifdef __AVX512F__
    _mm512_mask_storeu_ps(to, (__mmask16)((1U << count) - 1), value);
#else
    const real *from = (const real *)&value;
    DG_UNROLL
    for (int run = LANES; run > 0; run /= 2) {
        if (count & run) {
            memcpy(to, from, (size_t)run * sizeof(real));
            to += run, from += run;
        }
    }
#endif
}

DG_INLINE vec splat(real value) {
    return value - (vec){0};
}

DG_INLINE words splat_word(const real *from) {
    return (words){0} + *(const word *)from;
}

DG_INLINE vec choose(vec_mask mask, vec yes, vec no) {
    return (vec)(((vec_mask)yes & mask) | ((vec_mask)no & ~mask));
}

/* Keeps a NaN on either side. */
DG_INLINE vec larger(vec a, vec b) {
    return choose((a > b) | (a != a), a, b); // NOLINT(misc-redundant-expression): true for a NaN
}

/* Gives `b` if either is a NaN. */
DG_INLINE vec larger_number(vec a, vec b) {
#if defined(__AVX512F__)
    return _mm512_max_ps(a, b);
#elif defined(__AVX2__)
    return _mm256_max_ps(a, b);
#else
    return choose(a > b, a, b);
#endif
}

/* dg_decay of each lane. */
DG_INLINE vec decay(vec x) {
    real lanes[LANES];
    store(lanes, x);
    DG_SIMD
    for (int i = 0; i < LANES; i++)
        lanes[i] = dg_decay(lanes[i]);
    return load(lanes);
}

/* These two give the larger or the smaller of |a| and |b|. `a` is not negative. A NaN may be dropped. */
DG_INLINE vec larger_size(vec a, vec b) {
#if defined(__AVX512F__)
    return _mm512_range_ps(a, b, 0xB);
#elif defined(__AVX2__)
    return _mm256_max_ps(a, _mm256_andnot_ps(splat(-0.0F), b));
#else
    b = (vec)((vec_mask)b & ~(vec_mask)splat(-0.0F));
    return choose(a > b, a, b);
#endif
}

DG_INLINE vec smaller_size(vec a, vec b) {
#if defined(__AVX512F__)
    return _mm512_range_ps(a, b, 0xA);
#elif defined(__AVX2__)
    return _mm256_min_ps(a, _mm256_andnot_ps(splat(-0.0F), b));
#else
    b = (vec)((vec_mask)b & ~(vec_mask)splat(-0.0F));
    return choose(a < b, a, b);
#endif
}

/* Whether a >= b in every lane, which a NaN prevents. */
DG_INLINE bool all_at_least(vec a, vec b) {
#if defined(__AVX512F__)
    return _mm512_cmp_ps_mask(a, b, _CMP_NGE_UQ) == 0;
#elif defined(__AVX2__)
    return _mm256_movemask_ps(_mm256_cmp_ps(a, b, _CMP_NGE_UQ)) == 0;
#else
    bool all = true;
    for (int lane = 0; lane < LANES; lane++)
        all &= a[lane] >= b[lane];
    return all;
#endif
}

typedef real narrow_vec __attribute__((vector_size(16)));
enum { NARROW_LANES = 16 / sizeof(real) };

DG_INLINE narrow_vec fold_to_narrow(vec value) {
    const union {
        vec whole;
        narrow_vec parts[VECTOR_BYTES / 16];
    } split = {value};
    narrow_vec sum = split.parts[0];
    DG_UNROLL
    for (int i = 1; i < VECTOR_BYTES / 16; i++)
        sum += split.parts[i];
    return sum;
}

DG_INLINE real sum_lanes(vec value) {
    const narrow_vec sum = fold_to_narrow(value);
    real total = sum[0];
    DG_UNROLL
    for (int i = 1; i < NARROW_LANES; i++)
        total += sum[i];
    return total;
}

/* sum_lanes of four vectors at once, which shares the shuffles. */
DG_INLINE void sum_lanes_of_four(const vec values[4], real totals[4]) {
#ifdef __AVX2__
    __m256 v[4];
    DG_UNROLL
    for (int i = 0; i < 4; i++) {
#ifdef __AVX512F__
        v[i] = _mm512_castps512_ps256(values[i]) + _mm512_extractf32x8_ps(values[i], 1);
#else
        v[i] = values[i];
#endif
    }
    const __m256 first = _mm256_unpacklo_ps(v[0], v[1]) + _mm256_unpackhi_ps(v[0], v[1]);
    const __m256 second = _mm256_unpacklo_ps(v[2], v[3]) + _mm256_unpackhi_ps(v[2], v[3]);
    const __m256 all = _mm256_shuffle_ps(first, second, 0x44) + _mm256_shuffle_ps(first, second, 0xEE);
    _mm_storeu_ps(totals, _mm256_castps256_ps128(all) + _mm256_extractf128_ps(all, 1));
#else
    for (int i = 0; i < 4; i++)
        totals[i] = sum_lanes(values[i]);
#endif
}

/* Bytes for `count` reals, rounded so that whatever follows starts on a cache line. */
static inline int64_t scratch_for(int64_t count) {
    return dg_round_up(count * REAL_BYTES, DG_ALIGNMENT);
}

dg_prepare DG_KERNEL(prepare_reduce), DG_KERNEL(prepare_sequential), DG_KERNEL(prepare_softmax),
    DG_KERNEL(prepare_norm), DG_KERNEL(prepare_matmul), DG_KERNEL(prepare_conv), DG_KERNEL(prepare_attention),
    DG_KERNEL(prepare_pool), DG_KERNEL(prepare_resize), DG_KERNEL(prepare_scatter);

#endif
