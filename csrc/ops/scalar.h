/* The helpers that the op table's formulas call on a CPU, for T = float, double and int64_t. Signed
 * arithmetic wraps (the build passes -fwrapv), as torch's does.
 *
 * The float32 exp, log, tanh, erf and their kin are free of branches and calls, so that loops over them
 * vectorise. Their polynomials are minimax fits or Taylor series, with errors below 2e-8, which leaves
 * rounding as the main error. */
#ifndef DG_OPS_SCALAR_H
#define DG_OPS_SCALAR_H

#include <math.h>

#include "core/convert.h"

#define DG_INLINE static inline __attribute__((always_inline))
#include "ops/exact.h"

#if defined(__FMA__) || defined(__ARM_FEATURE_FMA)
#define DG_MULADD(a, b, c) __builtin_fmaf(a, b, c)
#else
#define DG_MULADD(a, b, c) ((a) * (b) + (c))
#endif

/* A choice by bits. Given two by `?:` in a row, GCC makes branches of them, and vectorises those badly or
 * not. */
DG_INLINE float dg_pick(int is_first, float first, float second) {
    const uint32_t mask = -(uint32_t)is_first;
    return dg_bits_float((dg_float_bits(first) & mask) | (dg_float_bits(second) & ~mask));
}

/* Horner's rule; the constant term comes first. */
DG_INLINE float dg_polynomial(float x, int count, const float *terms) {
    float sum = terms[count - 1];
#pragma GCC unroll 8
    for (int i = count - 2; i >= 0; i--)
        sum = DG_MULADD(sum, x, terms[i]);
    return sum;
}

/* Writes x as n ln 2 + r and returns exp(r). The low bits of `*rounded` hold n. */
DG_INLINE float dg_exp_reduced(float x, uint32_t *rounded) {
    static const float terms[] = {
        1, 1, 0.500000009F, 0.166665194F, 0.0416662084F, 0.00836884099F, 0.00139503677F};
    const float shifted = DG_MULADD(x, 1.44269504F, 0x1.8p23F);
    const float n = shifted - 0x1.8p23F;
    *rounded = dg_float_bits(shifted);
    return dg_polynomial(DG_MULADD(n, -1.42860677e-6F, DG_MULADD(n, -0x1.62e4p-1F, x)), 7, terms);
}

DG_INLINE float dg_exp_f32(float x) {
    x = dg_pick(x < -104, -104, dg_pick(x > 89, 89, x));
    uint32_t n = 0;
    const float fraction = dg_exp_reduced(x, &n);
    /* 2^n in two halves, which reach subnormals and infinity. */
    const uint32_t half = n >> 1;
    return fraction * dg_bits_float((half + 127) << 23) * dg_bits_float((n - half + 127) << 23);
}

/* Computes exp(x) for x <= 0. It is cheaper, and flushes subnormal results, which would slow whatever
 * multiplies by them. */
DG_INLINE float dg_decay_f32(float x) {
    uint32_t n = 0;
    const float value = dg_exp_reduced(x, &n) * dg_bits_float((n + 127) << 23);
    return x < -87 ? 0 : value;
}

DG_INLINE float dg_expm1_f32(float x) {
    static const float terms[] = {1.0F / 2,    1.0F / 6,     1.0F / 24,     1.0F / 120,    1.0F / 720,
                                  1.0F / 5040, 1.0F / 40320, 1.0F / 362880, 1.0F / 3628800};
    const float near_zero = copysignf(DG_MULADD(x * x, dg_polynomial(x, 9, terms), x), x);
    const float far = dg_exp_f32(x) - 1;
    return fabsf(x) < 0.7F ? near_zero : far;
}

/* Writes x as 2^n (1 + f), with 1 + f between sqrt(1/2) and sqrt(2). Then log(1 + f) = 2 atanh(s), for
 * s = f / (2 + f), and that is f less a small correction. */
DG_INLINE float dg_log_f32(float x) {
    static const float terms[] = {2.0F / 3, 2.0F / 5, 2.0F / 7, 2.0F / 9};
    const uint32_t root_half = 0x3F3504F3U;
    const bool is_subnormal = x < 0x1p-126F;
    const uint32_t beyond = dg_float_bits(is_subnormal ? x * 0x1p24F : x) - root_half;
    const float n = (float)((int32_t)beyond >> 23) - (is_subnormal ? 24.0F : 0);
    const float f = dg_bits_float((beyond & 0x7FFFFFU) + root_half) - 1;
    const float s = f / (2 + f);
    const float fraction = DG_MULADD(-s, DG_MULADD(-s * s, dg_polynomial(s * s, 4, terms), f), f);
    const float value = DG_MULADD(n, 0x1.62e4p-1F, DG_MULADD(n, 1.42860677e-6F, fraction));
    const float special = x < 0 ? NAN : x == 0 ? -INFINITY : x;
    return ((x > 0) & (x < INFINITY)) ? value : special;
}

/* The second term makes up for the rounding of 1 + x. */
DG_INLINE float dg_log1p_f32(float x) {
    const float sum = 1 + x, logarithm = dg_log_f32(sum);
    const float corrected = copysignf(logarithm + (x - (sum - 1)) / sum, x);
    return ((sum > 0) & (sum < INFINITY)) ? corrected : logarithm;
}

DG_INLINE float dg_tanh_f32(float x) {
    static const float terms[] = {-0.333332851F, 0.133315152F, -0.0537451446F, 0.0206552184F,
                                  -0.00572162988F};
    const float size = fabsf(x);
    const float near_zero = DG_MULADD(size * (x * x), dg_polynomial(x * x, 5, terms), size);
    const float decay = dg_decay_f32(-2 * size);
    return copysignf(size < 0.625F ? near_zero : (1 - decay) / (1 + decay), x);
}

DG_INLINE float dg_erf_f32(float x) {
    static const float near_terms[] = {1.12837917F,    -0.376126271F,    0.112836002F,   -0.0268544446F,
                                       0.00518953534F, -0.000802084128F, 7.88911952e-05F};
    /* log(erfc(x)) on [1, 4]; beyond that erf rounds to 1. */
    static const float far_terms[] = {0.000117630426F, -1.129255F,      -0.633843576F,   -0.1077649F,
                                      0.0248066219F,   -0.00406008788F, 0.000413203473F, -1.94024908e-05F};
    const float size = fabsf(x) > 4 ? 4 : fabsf(x);
    uint32_t n = 0;
    const float fraction = dg_exp_reduced(dg_polynomial(size, 8, far_terms), &n);
    const float far = DG_MULADD(-fraction, dg_bits_float((n + 127) << 23), 1);
    return copysignf(size < 1 ? size * dg_polynomial(size * size, 7, near_terms) : far, x);
}

/* The standard normal distribution function. One polynomial covers it, at about half the cost of erf: that is
 * for log(1 - cdf(x)), fitted on [0, 6] and falling steadily beyond. */
DG_INLINE float dg_normal_cdf_f32(float x) {
    static const float terms[] = {-0.69314715F,     -0.797886711F,   -0.318286124F,
                                  -0.0364324255F,   0.00497149029F,  -0.000161685196F,
                                  -9.74502773e-05F, 1.97675457e-05F, -1.26022584e-06F};
    const float tail = dg_decay_f32(dg_polynomial(fabsf(x), 9, terms));
    return x < 0 ? tail : 1 - tail;
}

DG_INLINE float dg_clamp_f32(float x, float low, float high) {
    const float raised = dg_pick((x > low) | (x != x), x, low);
    return dg_minimum(raised, high);
}

DG_INLINE double dg_clamp_f64(double x, double low, double high) {
    const double raised = dg_maximum(x, low);
    return dg_minimum(raised, high);
}

DG_INLINE float dg_relu6_f32(float x) {
    return dg_pick(x<0, 0, x> 6 ? 6 : x);
}

DG_INLINE double dg_relu6_f64(double x) {
    return dg_clamp_f64(x, 0, 6);
}

DG_INLINE double dg_normal_cdf_f64(double x) {
    return erfc(x * -0.7071067811865476) / 2;
}

// clang-format off
#define DG_BY_FLOAT(a, f32, f64)     _Generic((a), float: f32, double: f64)
#define DG_BY_TYPE(a, f32, f64, i64) _Generic((a), float: f32, double: f64, int64_t: i64)

#define dg_exp(a)   DG_BY_FLOAT(a, dg_exp_f32, exp)(a)
#define dg_decay(a) DG_BY_FLOAT(a, dg_decay_f32, exp)(a)
#define dg_tanh(a)  DG_BY_FLOAT(a, dg_tanh_f32, tanh)(a)
#define dg_erf(a)   DG_BY_FLOAT(a, dg_erf_f32, erf)(a)
#define dg_log(a)   DG_BY_FLOAT(a, dg_log_f32, log)(a)
#define dg_log1p(a) DG_BY_FLOAT(a, dg_log1p_f32, log1p)(a)
#define dg_expm1(a) DG_BY_FLOAT(a, dg_expm1_f32, expm1)(a)
#define dg_sqrt(a)  DG_BY_FLOAT(a, sqrtf, sqrt)(a)
#define dg_sin(a)   DG_BY_FLOAT(a, sinf, sin)(a)
#define dg_cos(a)   DG_BY_FLOAT(a, cosf, cos)(a)
#define dg_abs(a)   DG_BY_TYPE(a, fabsf, fabs, dg_abs_i64)(a)
#define dg_round(a) DG_BY_TYPE(a, nearbyintf, nearbyint, dg_whole_i64)(a)
#define dg_floor(a) DG_BY_TYPE(a, floorf, floor, dg_whole_i64)(a)
#define dg_relu6(a)           DG_BY_FLOAT(a, dg_relu6_f32, dg_relu6_f64)(a)
#define dg_clamp(a, b, c)     DG_BY_FLOAT(a, dg_clamp_f32, dg_clamp_f64)(a, b, c)
#define dg_normal_cdf(a)      DG_BY_FLOAT(a, dg_normal_cdf_f32, dg_normal_cdf_f64)(a)
#define dg_pow(a, b)          DG_BY_TYPE(a, powf, pow, dg_pow_i64)(a, b)
#define dg_remainder(a, b)    DG_BY_TYPE(a, dg_remainder_f32, dg_remainder_f64, dg_remainder_i64)(a, b)
#define dg_floor_divide(a, b) DG_BY_TYPE(a, dg_floor_divide_f32, dg_floor_divide_f64, dg_floor_divide_i64)(a, b)
#define dg_trunc_divide(a, b) DG_BY_TYPE(a, dg_trunc_divide_f32, dg_trunc_divide_f64, dg_trunc_divide_i64)(a, b)
// clang-format on

#endif
