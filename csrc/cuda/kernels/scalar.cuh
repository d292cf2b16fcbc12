// Element types, conversions between them, and the helpers that the op table's formulas call.
#ifndef DG_CUDA_KERNELS_SCALAR_CUH
#define DG_CUDA_KERNELS_SCALAR_CUH

#define DG_INLINE __device__ __forceinline__
typedef long long int64_t;
typedef unsigned long long Word;

#include "cuda/kernels/faults.h"
#include "ops/exact.h"

// NVIDIA's own half types need headers that a machine with no toolkit lacks.
struct float16 {
    unsigned short bits;
};
struct bfloat16 {
    unsigned short bits;
};

template <int Bytes> struct alignas(Bytes) Opaque { unsigned char bytes[Bytes]; };

// ---- An element as the type that it is computed in ----

DG_INLINE float wide(float16 x) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(x.bits));
    return value;
}
DG_INLINE float wide(bfloat16 x) {
    return __uint_as_float((unsigned)x.bits << 16);
}
DG_INLINE float wide(float x) {
    return x;
}
DG_INLINE double wide(double x) {
    return x;
}
DG_INLINE int64_t wide(bool x) {
    return x;
}
DG_INLINE int64_t wide(unsigned char x) {
    return x;
}
DG_INLINE int64_t wide(signed char x) {
    return x;
}
DG_INLINE int64_t wide(int x) {
    return x;
}
DG_INLINE int64_t wide(int64_t x) {
    return x;
}

template <class T> using Wide = decltype(wide(T()));

// ---- And back ----

DG_INLINE float before_halving(float x) {
    return x;
}
DG_INLINE float before_halving(int64_t x) {
    return (float)x;
}
// An inexact result is made odd, so that the second rounding never takes it for a tie.
DG_INLINE float before_halving(double x) {
    const float toward_zero = __double2float_rz(x);
    return __uint_as_float(__float_as_uint(toward_zero) | (toward_zero != x));
}

template <class T> struct Narrow {
    template <class W> static DG_INLINE T from(W x) {
        return (T)x;
    }
};
template <> struct Narrow<unsigned char> {
    template <class W> static DG_INLINE unsigned char from(W x) {
        return (unsigned char)(int64_t)x;
    }
};
template <> struct Narrow<signed char> {
    template <class W> static DG_INLINE signed char from(W x) {
        return (signed char)(int64_t)x;
    }
};
template <> struct Narrow<float16> {
    template <class W> static DG_INLINE float16 from(W x) {
        const float value = before_halving(x);
        unsigned short bits;
        asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
        return {bits};
    }
};
template <> struct Narrow<bfloat16> {
    template <class W> static DG_INLINE bfloat16 from(W x) {
        const float value = before_halving(x);
        const unsigned bits = __float_as_uint(value);
        return {(unsigned short)(value != value ? 0x7FC0U : (bits + 0x7FFFU + (bits >> 16 & 1U)) >> 16)};
    }
};

template <class T, class S> struct Convert {
    static DG_INLINE T from(S x) {
        return Narrow<T>::from(wide(x));
    }
};
template <class T> struct Convert<T, T> {
    static DG_INLINE T from(T x) {
        return x;
    }
};
template <class T, class S> DG_INLINE T to(S x) {
    return Convert<T, S>::from(x);
}

// By value: a choice between two structs where they lie would put both in local memory.
template <class T> DG_INLINE T pick(bool first, T a, T b) {
    if (first)
        b = a;
    return b;
}

template <class T> DG_INLINE T lowest() {
    return (T)__uint_as_float(0xFF800000U);
}
template <> DG_INLINE int64_t lowest() {
    return -0x7FFFFFFFFFFFFFFFLL - 1;
}
template <class T> DG_INLINE T highest() {
    return -lowest<T>();
}
template <> DG_INLINE int64_t highest() {
    return 0x7FFFFFFFFFFFFFFFLL;
}

// ---- The formulas' helpers ----

#define DG_UNARY(name, f32, f64)      \
    DG_INLINE float name(float a) {   \
        return f32(a);                \
    }                                 \
    DG_INLINE double name(double a) { \
        return f64(a);                \
    }
#define DG_BINARY(name, f32, f64, i64)             \
    DG_INLINE float name(float a, float b) {       \
        return f32(a, b);                          \
    }                                              \
    DG_INLINE double name(double a, double b) {    \
        return f64(a, b);                          \
    }                                              \
    DG_INLINE int64_t name(int64_t a, int64_t b) { \
        return i64(a, b);                          \
    }

// clang-format off
DG_UNARY(dg_exp, expf, exp)
DG_UNARY(dg_log, logf, log)
DG_UNARY(dg_log1p, log1pf, log1p)
DG_UNARY(dg_expm1, expm1f, expm1)
DG_UNARY(dg_sqrt, sqrtf, sqrt)
DG_UNARY(dg_sin, sinf, sin)
DG_UNARY(dg_cos, cosf, cos)
DG_UNARY(dg_tanh, tanhf, tanh)
DG_UNARY(dg_erf, erff, erf)
DG_UNARY(dg_abs, fabsf, fabs)
DG_UNARY(dg_round, nearbyintf, nearbyint)
DG_UNARY(dg_floor, floorf, floor)
DG_BINARY(dg_pow, powf, pow, dg_pow_i64)
DG_BINARY(dg_remainder, dg_remainder_f32, dg_remainder_f64, dg_remainder_i64)
DG_BINARY(dg_floor_divide, dg_floor_divide_f32, dg_floor_divide_f64, dg_floor_divide_i64)
DG_BINARY(dg_trunc_divide, dg_trunc_divide_f32, dg_trunc_divide_f64, dg_trunc_divide_i64)
DG_INLINE int64_t dg_abs(int64_t a) { return dg_abs_i64(a); }
// clang-format on
DG_INLINE int64_t dg_round(int64_t a) {
    return a;
}
DG_INLINE int64_t dg_floor(int64_t a) {
    return a;
}

template <class T> DG_INLINE T dg_clamp(T a, T low, T high) {
    const T raised = dg_maximum(a, low);
    return dg_minimum(raised, high);
}

template <class T> DG_INLINE T dg_relu6(T a) {
    return a < 0 ? 0 : a > 6 ? 6 : a;
}

template <class T> DG_INLINE T dg_normal_cdf(T a) {
    return (1 + dg_erf(a * (T)0.7071067811865476)) / 2;
}

// The build forbids contraction, so that a chain rounds as its ops do one by one. Other kernels ask for it.
DG_INLINE float multiply_add(float a, float b, float c) {
    return fmaf(a, b, c);
}
DG_INLINE double multiply_add(double a, double b, double c) {
    return fma(a, b, c);
}

#endif
