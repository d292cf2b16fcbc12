/* What every file in this folder builds on. Each is compiled several times: DG_VARIANT names the build, and
 * `real` is float in all but the float64 one. The compiler's flags decide how wide a vector is. */
#ifndef DG_CPU_KERNELS_VECTOR_H
#define DG_CPU_KERNELS_VECTOR_H

#include "cpu/isa.h"
#include "ops/scalar.h"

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
enum { VECTOR_BYTES = 64 };
#elif defined(__AVX2__)
enum { VECTOR_BYTES = 32 };
#else
enum { VECTOR_BYTES = 16 };
#endif

enum { REAL_BYTES = sizeof(real), LANES = VECTOR_BYTES / REAL_BYTES };

typedef real vec __attribute__((vector_size(VECTOR_BYTES)));
typedef real unaligned_vec __attribute__((vector_size(VECTOR_BYTES), aligned(sizeof(real)), may_alias));
typedef __typeof__((vec){0} < (vec){0}) vec_mask;

/* Arrays of vectors stay in registers only if every loop over them is fully unrolled. */
#define DG_UNROLL _Pragma("GCC unroll 16")
/* The iterations are independent, so the compiler need not check the arrays for overlap. */
#define DG_SIMD _Pragma("omp simd")

DG_INLINE vec load(const real *from) {
    return *(const unaligned_vec *)from;
}

DG_INLINE void store(real *to, vec value) {
    *(unaligned_vec *)to = value;
}

DG_INLINE vec splat(real value) {
    return value - (vec){0};
}

DG_INLINE vec choose(vec_mask mask, vec yes, vec no) {
    return (vec)(((vec_mask)yes & mask) | ((vec_mask)no & ~mask));
}

/* Keeps a NaN on either side. */
DG_INLINE vec larger(vec a, vec b) {
    return choose((a > b) | (a != a), a, b); // NOLINT(misc-redundant-expression): true for a NaN
}

DG_INLINE real sum_lanes(vec value) {
    typedef real narrow __attribute__((vector_size(16)));
    enum { NARROW_LANES = 16 / sizeof(real) };
    const union {
        vec whole;
        narrow parts[VECTOR_BYTES / 16];
    } split = {value};
    narrow sum = split.parts[0];
    DG_UNROLL
    for (int i = 1; i < VECTOR_BYTES / 16; i++)
        sum += split.parts[i];
    real total = sum[0];
    DG_UNROLL
    for (int i = 1; i < NARROW_LANES; i++)
        total += sum[i];
    return total;
}

/* Bytes for `count` reals, rounded so that whatever follows starts on a cache line. */
static inline int64_t scratch_for(int64_t count) {
    return dg_round_up(count * REAL_BYTES, DG_ALIGNMENT);
}

dg_prepare DG_KERNEL(prepare_reduce), DG_KERNEL(prepare_softmax), DG_KERNEL(prepare_norm),
    DG_KERNEL(prepare_matmul), DG_KERNEL(prepare_conv), DG_KERNEL(prepare_attention), DG_KERNEL(prepare_pool),
    DG_KERNEL(prepare_resize), DG_KERNEL(prepare_scatter);

#endif
