/* The product of BYTE_QUADS, by VNNI. */
#include "cpu/kernels/product.h"

DG_INLINE vec add_quads(vec sum, words signed_bytes, words unsigned_bytes) {
#if defined(__AVX512VNNI__)
    return (vec)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)unsigned_bytes, (__m512i)signed_bytes);
#elif defined(__AVXVNNI__)
    return (vec)_mm256_dpbusd_avx_epi32((__m256i)sum, (__m256i)unsigned_bytes, (__m256i)signed_bytes);
#else
    words total = (words)sum;
    for (int shift = 0; shift < 32; shift += 8)
        total += (words)((vec_mask)(signed_bytes << shift) >> 24) * (unsigned_bytes << shift >> 24);
    return (vec)total;
#endif
}

DG_INLINE vec multiply_add(vec sum, const real *a, vec b) {
    return add_quads(sum, splat_word(a), (words)b);
}

DG_INLINE vec add_sums(vec a, vec b) {
    return (vec)((words)a + (words)b);
}

static void multiply_unsigned(const product *p);
#define MULTIPLY multiply_unsigned
#include "cpu/kernels/tiles.h"

/* What the 128 in each of B's elements adds to every result of this row of A. */
static uint32_t excess_of(const real *row, int64_t depth) {
    const words offsets = (words){0} + 0x80808080U;
    vec sums = {0};
    for (int64_t k = 0; k < depth; k += LANES)
        sums = add_quads(sums, (words)(k + LANES <= depth ? load(row + k) : load_part(row + k, depth - k)),
                         offsets);
    uint32_t total = 0;
    for (int lane = 0; lane < LANES; lane++)
        total += ((words)sums)[lane];
    return total;
}

void DG_KERNEL(multiply_bytes)(const product *p) {
    multiply_unsigned(p);
    for (int64_t i = 0; i < p->rows; i++) {
        const uint32_t excess = excess_of(p->a + i * p->a_row_stride, p->depth);
        word *results = (word *)(p->c + i * p->c_row_stride);
        DG_SIMD
        for (int64_t j = 0; j < p->columns; j++)
            results[j] -= excess;
    }
}
