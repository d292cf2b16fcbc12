/* Element types, torch's promotion rules, and single values. */
#ifndef DG_CORE_DTYPE_H
#define DG_CORE_DTYPE_H

#include <stdbool.h>
#include <stdint.h>

/* The one table of dtypes: X(identifier, name, encoding, bytes, kind, its type in CUDA source). Their order
 * means nothing. One that is not opaque also needs its promotions and its conversions, in dtype.c and
 * cpu/kernels/loops.c. */
// clang-format off
#define DG_DTYPES(X) \
    X(BOOL,        "bool",          TRUTH,    1,  BOOLS,    "bool") \
    X(UINT8,       "uint8",         UNSIGNED, 1,  INTEGERS, "unsigned char") \
    X(INT8,        "int8",          SIGNED,   1,  INTEGERS, "signed char") \
    X(INT32,       "int32",         SIGNED,   4,  INTEGERS, "int") \
    X(INT64,       "int64",         SIGNED,   8,  INTEGERS, "int64_t") \
    X(FLOAT16,     "float16",       IEEE,     2,  FLOATS,   "float16") \
    X(BFLOAT16,    "bfloat16",      BRAIN,    2,  FLOATS,   "bfloat16") \
    X(FLOAT32,     "float32",       IEEE,     4,  FLOATS,   "float") \
    X(FLOAT64,     "float64",       IEEE,     8,  FLOATS,   "double") \
    X(INT16,       "int16",         SIGNED,   2,  OPAQUE,   "Opaque<2>") \
    X(UINT16,      "uint16",        UNSIGNED, 2,  OPAQUE,   "Opaque<2>") \
    X(UINT32,      "uint32",        UNSIGNED, 4,  OPAQUE,   "Opaque<4>") \
    X(UINT64,      "uint64",        UNSIGNED, 8,  OPAQUE,   "Opaque<8>") \
    X(FLOAT8_E4M3, "float8_e4m3fn", E4M3,     1,  OPAQUE,   "Opaque<1>") \
    X(FLOAT8_E5M2, "float8_e5m2",   E5M2,     1,  OPAQUE,   "Opaque<1>") \
    X(COMPLEX32,   "complex32",     COMPLEX,  4,  OPAQUE,   "Opaque<4>") \
    X(COMPLEX64,   "complex64",     COMPLEX,  8,  OPAQUE,   "Opaque<8>") \
    X(COMPLEX128,  "complex128",    COMPLEX,  16, OPAQUE,   "Opaque<16>")
// clang-format on

#define DG_DTYPE_ID(id, ...) DG_##id,
typedef enum { DG_DTYPES(DG_DTYPE_ID) DG_NUM_DTYPES } dg_dtype;

/* What the bits mean. With a size, this is how NumPy and DLPack name a dtype too. */
typedef enum {
    DG_TRUTH,
    DG_UNSIGNED,
    DG_SIGNED,
    DG_IEEE,
    DG_BRAIN,
    DG_E4M3,
    DG_E5M2,
    DG_COMPLEX,
    DG_NUM_ENCODINGS
} dg_encoding;

/* Bits, so that an op can name the kinds that it takes. A higher kind wins a promotion. Opaque elements can
 * only be copied: they pass between torch's ops inside a program, and no user's Tensor has them. */
typedef enum { DG_BOOLS = 1, DG_INTEGERS = 2, DG_FLOATS = 4, DG_OPAQUE = 8 } dg_kind;

#define DG_DTYPE_BYTES(id, name, encoding, bytes, ...) bytes,
static inline int64_t dg_itemsize(dg_dtype dtype) {
    static const int8_t sizes[] = {DG_DTYPES(DG_DTYPE_BYTES)};
    return sizes[dtype];
}

#define DG_DTYPE_ENCODING(id, name, encoding, ...) DG_##encoding,
static inline dg_encoding dg_encoding_of(dg_dtype dtype) {
    static const uint8_t encodings[] = {DG_DTYPES(DG_DTYPE_ENCODING)};
    return encodings[dtype];
}

#define DG_DTYPE_KIND(id, name, encoding, bytes, kind, ...) DG_##kind,
static inline dg_kind dg_kind_of(dg_dtype dtype) {
    static const uint8_t kinds[] = {DG_DTYPES(DG_DTYPE_KIND)};
    return kinds[dtype];
}

static inline bool dg_is_half(dg_dtype dtype) {
    return dtype == DG_FLOAT16 || dtype == DG_BFLOAT16;
}

static inline bool dg_is_full_float(dg_dtype dtype) {
    return dtype == DG_FLOAT32 || dtype == DG_FLOAT64;
}

/* The dtype that kernels do its arithmetic in. */
static inline dg_dtype dg_computed_in(dg_dtype dtype) {
    return dg_is_half(dtype) ? DG_FLOAT32 : dg_is_full_float(dtype) ? dtype : DG_INT64;
}

const char *dg_dtype_name(dg_dtype dtype);
/* DG_NUM_DTYPES if there is none. */
dg_dtype dg_find_dtype(dg_encoding encoding, int64_t bytes);
dg_dtype dg_promote(dg_dtype a, dg_dtype b);

/* One value: `real` for the floats, `integer` for the rest. An opaque one loads and stores as zero. */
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
