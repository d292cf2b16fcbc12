/* Conversions that C lacks or leaves undefined. Branch-free, so that loops over them vectorise. */
#ifndef DG_CORE_CONVERT_H
#define DG_CORE_CONVERT_H

#include <stdint.h>
#include <string.h>

static inline uint32_t dg_float_bits(float value) {
    uint32_t bits = 0;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static inline float dg_bits_float(uint32_t bits) {
    float value = 0;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static inline float dg_from_bfloat16(uint16_t half) {
    return dg_bits_float((uint32_t)half << 16);
}

/* The nearest, or the even one of two, is the result's upper half. */
static inline uint32_t dg_rounded_to_bfloat16(float value) {
    const uint32_t bits = dg_float_bits(value);
    return value != value ? 0x7FC00000U : bits + 0x7FFFU + ((bits >> 16) & 1U);
}

static inline uint16_t dg_to_bfloat16(float value) {
    return (uint16_t)(dg_rounded_to_bfloat16(value) >> 16);
}

static inline float dg_from_float16(uint16_t half) {
    const uint32_t magnitude = half & 0x7FFFU;
    const uint32_t rebiased = (magnitude << 13) + ((magnitude >= 0x7C00U ? 224U : 112U) << 23);
    const uint32_t subnormal = dg_float_bits((float)(int32_t)magnitude * 0x1p-24F);
    return dg_bits_float((uint32_t)(half & 0x8000U) << 16 | (magnitude < 0x400U ? subnormal : rebiased));
}

static inline uint16_t dg_to_float16(float value) {
    const uint32_t bits = dg_float_bits(value);
    const uint32_t magnitude = bits & 0x7FFFFFFFU;
    /* Floats near 0.5 are spaced as float16's subnormals are, so the addition does the rounding. */
    const uint32_t subnormal = dg_float_bits(dg_bits_float(magnitude) + 0.5F) - dg_float_bits(0.5F);
    const uint32_t normal = (magnitude - (112U << 23) + 0xFFFU + ((magnitude >> 13) & 1U)) >> 13;
    const uint32_t beyond = magnitude > 0x7F800000U ? 0x7E00U : 0x7C00U;
    const uint32_t half = magnitude >= 143U << 23 ? beyond : magnitude < 113U << 23 ? subnormal : normal;
    return (uint16_t)(half | ((bits >> 16) & 0x8000U));
}

/* Rounds to float for a second rounding, to a half type: an inexact result is made odd, so that it never
 * looks like a tie. */
static inline float dg_to_odd_float(double value) {
    const float nearest = (float)value;
    const uint32_t toward_zero = dg_float_bits(nearest) - (__builtin_fabs(nearest) > __builtin_fabs(value));
    return dg_bits_float(toward_zero | (nearest != value));
}

/* NaN and values out of range give the lowest integer, as they do in torch on x86. */
static inline int64_t dg_to_int64(double value) {
    return value >= -0x1p63 && value < 0x1p63 ? (int64_t)value : INT64_MIN;
}

static inline int32_t dg_to_int32(double value) {
    return value >= -0x1p31 && value < 0x1p31 ? (int32_t)value : INT32_MIN;
}

#endif
