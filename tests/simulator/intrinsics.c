#include "intrinsics.h"

#include <dlfcn.h>
#include <gnu/lib-names.h>
#include <math.h>
#include <string.h>

#include "access.h"
#include "grid.h"
#include "numeric.h"

static unsigned multiply_high(unsigned a, unsigned b) {
    return (unsigned)((uint64_t)a * b >> 32);
}

static double double_from_bits(long long bits) {
    double value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static float round_toward_zero(double value) {
    const float nearest = (float)value;
    return fabs((double)nearest) > fabs(value) ? nextafterf(nearest, 0) : nearest;
}

/* The device multiplies by a reciprocal, which it flushes to zero if that would be subnormal. */
static float fast_divide(float a, float b) {
    return fabsf(b) > 0x1p126F ? a * copysignf(0, b) : a / b;
}

static void assertion_failed(const char *condition, const char *file, int line) {
    kernel_fault(CUDA_ERROR_ASSERT, "%s:%d: assertion `%s` failed", file, line, condition);
}

static void *checked_memcpy(void *to, const void *from, size_t size) {
    check_load((uintptr_t)from, size);
    check_store((uintptr_t)to, size);
    return memmove(to, from, size);
}

static void *checked_memset(void *to, int value, size_t size) {
    check_store((uintptr_t)to, size);
    return memset(to, value, size);
}

static void do_nothing(void) {
}

static const struct {
    const char *name;
    void *function;
} intrinsics[] = {
    {"__barrier", wait_at_barrier},
    {"__shuffle_xor", shuffle_xor},
    {"__assertion_failed", assertion_failed},
    {"__umulhi", multiply_high},
    {"__float_as_uint", float_to_bits},
    {"__uint_as_float", float_from_bits},
    {"__longlong_as_double", double_from_bits},
    {"__double2float_rz", round_toward_zero},
    {"__fdividef", fast_divide},
    {"__cvt_f32_f16", float_from_half},
    {"__cvt_rn_f16_f32", float_to_half},
    /* The compiler puts in the calls of these. */
    {"memcpy", checked_memcpy},
    {"memset", checked_memset},
    {"__asan_load1_noabort", check_load_1},
    {"__asan_load2_noabort", check_load_2},
    {"__asan_load4_noabort", check_load_4},
    {"__asan_load8_noabort", check_load_8},
    {"__asan_load16_noabort", check_load_16},
    {"__asan_loadN_noabort", check_load},
    {"__asan_store1_noabort", check_store_1},
    {"__asan_store2_noabort", check_store_2},
    {"__asan_store4_noabort", check_store_4},
    {"__asan_store8_noabort", check_store_8},
    {"__asan_store16_noabort", check_store_16},
    {"__asan_storeN_noabort", check_store},
    {"__asan_handle_no_return", do_nothing},
};

void *find_intrinsic(const char *name) {
    static void *mathematics;
    for (size_t i = 0; i < COUNT_OF(intrinsics); i++)
        if (strcmp(intrinsics[i].name, name) == 0)
            return intrinsics[i].function;
    if (!mathematics)
        mathematics = dlopen(LIBM_SO, RTLD_NOW);
    return mathematics ? dlsym(mathematics, name) : NULL;
}
