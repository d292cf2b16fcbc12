#include "core/dtype.h"

#include "core/convert.h"

#define NAME(id, name, ...) name,

const char *dg_dtype_name(dg_dtype dtype) {
    static const char *const names[] = {DG_DTYPES(NAME)};
    return names[dtype];
}

dg_dtype dg_find_dtype(dg_encoding encoding, int64_t bytes) {
    dg_dtype dtype = 0;
    while (dtype < DG_NUM_DTYPES && (dg_encoding_of(dtype) != encoding || dg_itemsize(dtype) != bytes))
        dtype++;
    return dtype;
}

// clang-format off
#define ROW(id, b, u8, i8, i32, i64, f16, bf16, f32, f64) \
    [DG_##id] = {[DG_BOOL] = DG_##b, [DG_UINT8] = DG_##u8, [DG_INT8] = DG_##i8, [DG_INT32] = DG_##i32, \
                 [DG_INT64] = DG_##i64, [DG_FLOAT16] = DG_##f16, [DG_BFLOAT16] = DG_##bf16, \
                 [DG_FLOAT32] = DG_##f32, [DG_FLOAT64] = DG_##f64}

dg_dtype dg_promote(dg_dtype a, dg_dtype b) {
    /* Torch takes int16 for uint8 with int8. We cannot compute in that, and int32 holds it. */
    static const uint8_t promoted[DG_NUM_DTYPES][DG_NUM_DTYPES] = {
        /* with       BOOL      UINT8     INT8      INT32     INT64     FLOAT16  BFLOAT16  FLOAT32  FLOAT64 */
        ROW(BOOL,     BOOL,     UINT8,    INT8,     INT32,    INT64,    FLOAT16, BFLOAT16, FLOAT32, FLOAT64),
        ROW(UINT8,    UINT8,    UINT8,    INT32,    INT32,    INT64,    FLOAT16, BFLOAT16, FLOAT32, FLOAT64),
        ROW(INT8,     INT8,     INT32,    INT8,     INT32,    INT64,    FLOAT16, BFLOAT16, FLOAT32, FLOAT64),
        ROW(INT32,    INT32,    INT32,    INT32,    INT32,    INT64,    FLOAT16, BFLOAT16, FLOAT32, FLOAT64),
        ROW(INT64,    INT64,    INT64,    INT64,    INT64,    INT64,    FLOAT16, BFLOAT16, FLOAT32, FLOAT64),
        ROW(FLOAT16,  FLOAT16,  FLOAT16,  FLOAT16,  FLOAT16,  FLOAT16,  FLOAT16, FLOAT32,  FLOAT32, FLOAT64),
        ROW(BFLOAT16, BFLOAT16, BFLOAT16, BFLOAT16, BFLOAT16, BFLOAT16, FLOAT32, BFLOAT16, FLOAT32, FLOAT64),
        ROW(FLOAT32,  FLOAT32,  FLOAT32,  FLOAT32,  FLOAT32,  FLOAT32,  FLOAT32, FLOAT32,  FLOAT32, FLOAT64),
        ROW(FLOAT64,  FLOAT64,  FLOAT64,  FLOAT64,  FLOAT64,  FLOAT64,  FLOAT64, FLOAT64,  FLOAT64, FLOAT64),
    };
    // clang-format on
    return promoted[a][b];
}

dg_scalar dg_scalar_load(dg_dtype dtype, const void *address) {
    dg_scalar value = {.kind = dg_kind_of(dtype)};
    switch (dtype) {
    case DG_BOOL:
        value.integer = *(const uint8_t *)address != 0;
        break;
    case DG_UINT8:
        value.integer = *(const uint8_t *)address;
        break;
    case DG_INT8:
        value.integer = (int64_t)(*(const int8_t *)address);
        break;
    case DG_INT32:
        value.integer = *(const int32_t *)address;
        break;
    case DG_INT64:
        value.integer = *(const int64_t *)address;
        break;
    case DG_FLOAT16:
        value.real = dg_from_float16(*(const uint16_t *)address);
        break;
    case DG_BFLOAT16:
        value.real = dg_from_bfloat16(*(const uint16_t *)address);
        break;
    case DG_FLOAT32:
        value.real = *(const float *)address;
        break;
    case DG_FLOAT64:
        value.real = *(const double *)address;
        break;
    default:
        break;
    }
    return value;
}

void dg_scalar_store(dg_scalar value, dg_dtype dtype, void *address) {
    const bool floating = value.kind == DG_FLOATS;
    const double real = dg_scalar_real(value);
    const float single = floating ? (float)real : (float)value.integer;
    const int64_t integer = floating ? dg_to_int64(real) : value.integer;
    switch (dtype) {
    case DG_BOOL:
        *(uint8_t *)address = real != 0;
        break;
    case DG_UINT8:
    case DG_INT8:
        *(uint8_t *)address = (uint8_t)integer;
        break;
    case DG_INT32:
        *(int32_t *)address = floating ? dg_to_int32(real) : (int32_t)integer;
        break;
    case DG_INT64:
        *(int64_t *)address = integer;
        break;
    case DG_FLOAT16:
        *(uint16_t *)address = dg_to_float16(single);
        break;
    case DG_BFLOAT16:
        *(uint16_t *)address = dg_to_bfloat16(single);
        break;
    case DG_FLOAT32:
        *(float *)address = single;
        break;
    case DG_FLOAT64:
        *(double *)address = real;
        break;
    default:
        memset(address, 0, (size_t)dg_itemsize(dtype));
    }
}
