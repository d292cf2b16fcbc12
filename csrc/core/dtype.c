#include "core/dtype.h"

#include "core/convert.h"

const char *dg_dtype_name(dg_dtype dtype) {
    static const char *const names[DG_NUM_DTYPES] = {"bool",    "uint8",    "int32",   "int64",
                                                     "float16", "bfloat16", "float32", "float64"};
    return names[dtype];
}

dg_dtype dg_promote(dg_dtype a, dg_dtype b) {
    if (a != b && dg_is_half(a) && dg_is_half(b))
        return DG_FLOAT32;
    return a > b ? a : b;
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
    default:
        value.real = *(const double *)address;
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
    default:
        *(double *)address = real;
    }
}
