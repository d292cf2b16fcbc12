/* The product of INT16_PAIRS, which is how int8 is multiplied without VNNI. The older instruction for bytes
 * is no quicker, and saturates. */
#include "cpu/kernels/product.h"

#if defined(__SSE2__)
#include <emmintrin.h>
#elif defined(__ARM_NEON)
#include <arm_neon.h>
#endif

DG_INLINE vec add_sums(vec a, vec b) {
    return (vec)((words)a + (words)b);
}

DG_INLINE vec multiply_add(vec sum, const real *a, vec b) {
    const words left = splat_word(a);
#if defined(__AVX512F__)
    sum = add_sums(sum, (vec)_mm512_madd_epi16((__m512i)left, (__m512i)b));
#elif defined(__AVX2__)
    vec products; /* every register is in use, and with intrinsics GCC spills a sum */
    __asm__("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+x"(sum), "=&x"(products) : "x"(left), "x"(b));
#elif defined(__SSE2__)
    sum = add_sums(sum, (vec)_mm_madd_epi16((__m128i)left, (__m128i)b));
#elif defined(__ARM_NEON)
    sum = (vec)vpadalq_s16((int32x4_t)sum, (int16x8_t)left * (int16x8_t)b); /* two bytes' product fits */
#else
    sum = add_sums(sum, (vec)(((vec_mask)left >> 16) * ((vec_mask)b >> 16)));
    sum = add_sums(sum, (vec)(((vec_mask)(left << 16) >> 16) * ((vec_mask)((words)b << 16) >> 16)));
#endif
    return sum;
}

#define MULTIPLY DG_KERNEL(multiply_int16)
#include "cpu/kernels/tiles.h"
