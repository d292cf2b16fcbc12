#include "numeric.h"

#include <math.h>
#include <string.h>

uint32_t float_to_bits(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

float float_from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

/* To the nearest, and to even on a tie. A carry out of the significand lands in the exponent, as it should.
 */
static uint32_t drop_bits(uint32_t bits, int count) {
    return (bits + (1U << (count - 1)) - 1 + (bits >> count & 1)) >> count;
}

enum { DEVICE_NAN_16 = 0x7FFF, HALF_INFINITY = 0x7C00, HALF_REBIAS = (127 - 15) << 10 };

uint16_t float_to_half(float value) {
    const uint32_t sign = float_to_bits(value) >> 16 & 0x8000;
    const float magnitude = fabsf(value);
    if (isnan(value))
        return DEVICE_NAN_16;
    if (magnitude >= 65520)
        return sign | HALF_INFINITY;
    if (magnitude < 0x1p-14F)
        return sign | (uint32_t)lrintf(magnitude * 0x1p24F);
    return sign | (drop_bits(float_to_bits(magnitude), 13) - HALF_REBIAS);
}

float float_from_half(uint16_t bits) {
    const uint32_t rest = bits & 0x7FFF;
    float magnitude = float_from_bits((rest + HALF_REBIAS) << 13);
    if (rest >= HALF_INFINITY)
        magnitude = rest == HALF_INFINITY ? INFINITY : NAN;
    else if (rest < 0x400)
        magnitude = (float)rest * 0x1p-24F;
    return float_from_bits(float_to_bits(magnitude) | (uint32_t)(bits & 0x8000) << 16);
}

size_t format_size(number_format format) {
    if (format == FORMAT_HALF || format == FORMAT_BFLOAT)
        return 2;
    return format == FORMAT_DOUBLE ? 8 : 4;
}

double load_number(number_format format, const void *array, int64_t index) {
    switch (format) {
    case FORMAT_HALF:
        return float_from_half(((const uint16_t *)array)[index]);
    case FORMAT_BFLOAT:
        return float_from_bits((uint32_t)((const uint16_t *)array)[index] << 16);
    case FORMAT_TF32: {
        const float value = ((const float *)array)[index];
        return isnan(value) ? value : float_from_bits(drop_bits(float_to_bits(value), 13) << 13);
    }
    case FORMAT_DOUBLE:
        return ((const double *)array)[index];
    default:
        return ((const float *)array)[index];
    }
}

/* The narrow formats round twice, as they do from the device's float accumulator. */
void store_number(number_format format, void *array, int64_t index, double value) {
    switch (format) {
    case FORMAT_HALF:
        ((uint16_t *)array)[index] = float_to_half((float)value);
        break;
    case FORMAT_BFLOAT:
        ((uint16_t *)array)[index] =
            isnan(value) ? DEVICE_NAN_16 : drop_bits(float_to_bits((float)value), 16);
        break;
    case FORMAT_DOUBLE:
        ((double *)array)[index] = value;
        break;
    default:
        ((float *)array)[index] = (float)value;
    }
}

enum { TILE = 3, LANES = 4 };
typedef double lanes __attribute__((vector_size(LANES * sizeof(double)), aligned(sizeof(double)), may_alias));

/* A tile of dot products at once, so that each load serves several. */
__attribute__((target_clones("avx2", "default"))) static void
multiply_tile(const double *const *a, const double *const *b, int64_t k, double *out) {
    lanes sums[TILE * TILE] = {0};
    const int64_t whole = k - k % LANES;
    for (int64_t p = 0; p < whole; p += LANES) {
#pragma GCC unroll 9
        for (int t = 0; t < TILE * TILE; t++)
            sums[t] += *(const lanes *)(a[t / TILE] + p) * *(const lanes *)(b[t % TILE] + p);
    }
#pragma GCC unroll 9
    for (int t = 0; t < TILE * TILE; t++) {
        out[t] = (sums[t][0] + sums[t][1]) + (sums[t][2] + sums[t][3]);
        for (int64_t p = whole; p < k; p++)
            out[t] += a[t / TILE][p] * b[t % TILE][p];
    }
}

void multiply_rows(int64_t m, int64_t n, int64_t k, const double *a, const double *b, double *out) {
    for (int64_t i = 0; i < m; i += TILE) {
        for (int64_t j = 0; j < n; j += TILE) {
            const double *a_rows[TILE], *b_rows[TILE];
            double tile[TILE * TILE];
            for (int t = 0; t < TILE; t++) { /* past an edge, a row is repeated and its results dropped */
                a_rows[t] = a + (i + t < m ? i + t : i) * k;
                b_rows[t] = b + (j + t < n ? j + t : j) * k;
            }
            multiply_tile(a_rows, b_rows, k, tile);
            for (int t = 0; t < TILE * TILE; t++)
                if (i + t / TILE < m && j + t % TILE < n)
                    out[(i + t / TILE) * n + j + t % TILE] = tile[t];
        }
    }
}
