/* The product of BFLOAT16_PAIRS. Each term is exact, and sums are float32. The instruction takes subnormal
 * numbers for zeros, as it does in eager. */
#include "cpu/kernels/product.h"

DG_INLINE vec multiply_add(vec sum, const real *a, vec b) {
    const words left = splat_word(a), right = (words)b;
#ifdef __AVX512BF16__
    return _mm512_dpbf16_ps(sum, (__m512bh)right, (__m512bh)left);
#else
    sum += (vec)(left & 0xFFFF0000U) * (vec)(right & 0xFFFF0000U);
    return sum + (vec)(left << 16) * (vec)(right << 16);
#endif
}

DG_INLINE vec add_sums(vec a, vec b) {
    return a + b;
}

#define MULTIPLY DG_KERNEL(multiply_bfloat16)
#include "cpu/kernels/tiles.h"
