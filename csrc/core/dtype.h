/* Element types, torch's promotion rules, and single values. */
#ifndef DG_CORE_DTYPE_H
#define DG_CORE_DTYPE_H

#include <stdbool.h>
#include <stdint.h>

/* In promotion order. */
typedef enum {
    DG_BOOL,
    DG_UINT8,
    DG_INT32,
    DG_INT64,
    DG_FLOAT16,
    DG_BFLOAT16,
    DG_FLOAT32,
    DG_FLOAT64,
    DG_NUM_DTYPES
} dg_dtype;

/* Bits, so that an op can name the kinds that it takes; in promotion order too. */
typedef enum { DG_BOOLS = 1, DG_INTEGERS = 2, DG_FLOATS = 4 } dg_kind;

static inline int64_t dg_itemsize(dg_dtype dtype) {
    static const int8_t sizes[DG_NUM_DTYPES] = {1, 1, 4, 8, 2, 2, 4, 8};
    return sizes[dtype];
}

static inline dg_kind dg_kind_of(dg_dtype dtype) {
    return dtype >= DG_FLOAT16 ? DG_FLOATS : dtype == DG_BOOL ? DG_BOOLS : DG_INTEGERS;
}

static inline bool dg_is_half(dg_dtype dtype) {
    return dtype == DG_FLOAT16 || dtype == DG_BFLOAT16;
}

const char *dg_dtype_name(dg_dtype dtype);
dg_dtype dg_promote(dg_dtype a, dg_dtype b);

/* One value of any dtype: `real` for the floats, `integer` for the rest. */
typedef struct {
    dg_kind kind;
    int64_t integer;
    double real;
} dg_scalar;

dg_scalar dg_scalar_load(dg_dtype dtype, const void *address);
/* Converts as a cast does. */
void dg_scalar_store(dg_scalar value, dg_dtype dtype, void *address);

static inline double dg_scalar_real(dg_scalar value) {
    return value.kind == DG_FLOATS ? value.real : (double)value.integer;
}

#endif
