// What NVRTC provides without any #include, for the host compiler. intrinsics.c defines what is only
// declared.
#define __CUDACC__ 1
#define __CUDACC_RTC__ 1
#define __CUDA_ARCH__ 900

#define __global__
#define __device__
#define __host__
#define __forceinline__ inline __attribute__((always_inline))
#define __launch_bounds__(...)
// Blocks run one at a time, so one copy serves them all. The loader takes every zero-initialised static for
// shared memory.
#define __shared__ static
#define __aligned__(bytes) __attribute__((aligned(bytes)))

typedef unsigned long size_t;

struct uint3 {
    unsigned x, y, z;
};

// The scheduler changes these between threads, but each thread sees constants.
extern "C" __attribute__((visibility("hidden"))) const uint3 threadIdx, blockIdx, blockDim, gridDim;

#define __syncthreads() __barrier(__LINE__)
#define assert(condition) ((condition) ? (void)0 : __assertion_failed(#condition, __FILE__, __LINE__))

// The float overload is the C function with the suffix, under another name.
#define __MATH(name, ...)                         \
    extern "C" double name(__VA_ARGS__(double));  \
    extern "C" float name##f(__VA_ARGS__(float)); \
    float name(__VA_ARGS__(float)) __asm__(#name "f");
#define __UNARY(type) type
#define __BINARY(type) type, type
#define __TERNARY(type) type, type, type

// clang-format off
__MATH(exp, __UNARY) __MATH(log, __UNARY) __MATH(sqrt, __UNARY) __MATH(sin, __UNARY) __MATH(cos, __UNARY)
__MATH(tanh, __UNARY) __MATH(erf, __UNARY) __MATH(erfc, __UNARY) __MATH(expm1, __UNARY) __MATH(log1p, __UNARY)
__MATH(fabs, __UNARY) __MATH(nearbyint, __UNARY) __MATH(rint, __UNARY) __MATH(floor, __UNARY)
__MATH(ceil, __UNARY) __MATH(trunc, __UNARY)
__MATH(fmod, __BINARY) __MATH(copysign, __BINARY) __MATH(pow, __BINARY) __MATH(fmin, __BINARY)
__MATH(fmax, __BINARY) __MATH(fma, __TERNARY)
    // clang-format on

    extern "C" {
    void *memcpy(void *to, const void *from, size_t size);
    void __barrier(int line);
    void __assertion_failed(const char *condition, const char *file, int line);
    unsigned __shuffle_xor(unsigned mask, unsigned value, int lane_mask);
    unsigned __umulhi(unsigned a, unsigned b);
    unsigned __float_as_uint(float value);
    float __uint_as_float(unsigned bits);
    double __longlong_as_double(long long bits);
    float __double2float_rz(double value);
    float __fdividef(float a, float b);
    float __cvt_f32_f16(unsigned short bits);
    unsigned short __cvt_rn_f16_f32(float value);
}

// A template, so that a float is not silently converted where the real overload would move its bits.
template <class T> T __shfl_xor_sync(unsigned mask, T value, int lane_mask) {
    static_assert(sizeof(T) == 4, "only 32-bit shuffles are simulated");
    return __builtin_bit_cast(T, __shuffle_xor(mask, __builtin_bit_cast(unsigned, value), lane_mask));
}

// translate.c turns the two PTX statements into calls of these. Operands must fit their constraints.
template <class Half> void __ptx_widen(float &out, Half in) {
    static_assert(sizeof in == 2, "the constraint \"h\" takes 16 bits");
    out = __cvt_f32_f16(in);
}

template <class Half, class Float> void __ptx_narrow(Half &out, Float in) {
    static_assert(sizeof out == 2 && __is_same(Float, float), "the constraints are \"=h\" and \"f\"");
    out = __cvt_rn_f16_f32(in);
}
