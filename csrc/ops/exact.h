/* The formulas' helpers that every back end computes alike. This is both C and CUDA C++, and NVRTC has no
 * standard headers, so whoever includes it supplies DG_INLINE, int64_t and the math functions. */
#ifndef DG_OPS_EXACT_H
#define DG_OPS_EXACT_H

/* Floor division and the remainder are Python's // and %: the remainder takes the divisor's sign. */
#define DG_ROUNDED_DIVISION(T, suffix, fmod, floor, trunc, copysign)                     \
    DG_INLINE T dg_trunc_divide_##suffix(T a, T b) {                                     \
        return trunc(a / b);                                                             \
    }                                                                                    \
    DG_INLINE T dg_remainder_##suffix(T a, T b) {                                        \
        const T rest = fmod(a, b);                                                       \
        return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;                     \
    }                                                                                    \
    DG_INLINE T dg_floor_divide_##suffix(T a, T b) {                                     \
        if (b == 0)                                                                      \
            return a / b;                                                                \
        const T rest = fmod(a, b);                                                       \
        const T whole = (a - rest) / b - (T)(rest != 0 && (rest < 0) != (b < 0));        \
        const T below = floor(whole);                                                    \
        return whole == 0 ? copysign((T)0, a / b) : below + (T)(whole - below > (T)0.5); \
    }
DG_ROUNDED_DIVISION(float, f32, fmodf, floorf, truncf, copysignf)
DG_ROUNDED_DIVISION(double, f64, fmod, floor, trunc, copysign)

/* A divisor of 0 is reported by the back end, and -1 would trap on the lowest integer. */
DG_INLINE int64_t dg_remainder_i64(int64_t a, int64_t b) {
    const int64_t rest = b == 0 || b == -1 ? 0 : a % b;
    return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

DG_INLINE int64_t dg_floor_divide_i64(int64_t a, int64_t b) {
    if (b == 0 || b == -1)
        return a * b;
    return a / b - (a % b != 0 && (a < 0) != (b < 0));
}

DG_INLINE int64_t dg_trunc_divide_i64(int64_t a, int64_t b) {
    return b == 0 || b == -1 ? a * b : a / b;
}

DG_INLINE int64_t dg_pow_i64(int64_t base, int64_t exponent) {
    if (exponent < 0)
        return base == 1 ? 1 : base == -1 ? 1 - 2 * (exponent & 1) : 0;
    int64_t result = 1;
    for (; exponent; exponent >>= 1, base *= base)
        result *= exponent & 1 ? base : 1;
    return result;
}

DG_INLINE int64_t dg_abs_i64(int64_t a) {
    return a < 0 ? -a : a;
}

DG_INLINE int64_t dg_whole_i64(int64_t a) {
    return a;
}

// clang-format off
/* These keep a NaN on either side. */
#define dg_maximum(a, b) ((((a) > (b)) | ((a) != (a))) ? (a) : (b))
#define dg_minimum(a, b) ((((a) < (b)) | ((a) != (a))) ? (a) : (b))
// clang-format on

#endif
