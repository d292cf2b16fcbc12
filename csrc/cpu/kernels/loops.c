/* The loops that chains are made of, generated from the op table. Built without contraction into fused
 * multiply-adds, so that a chain rounds exactly as its ops do one by one. */
#include "cpu/kernels/transpose.h"

#define LOOP(name)                                                   \
    static void name(const dg_block *out, const dg_block *first,     \
                     __attribute__((unused)) const dg_block *second, \
                     __attribute__((unused)) const dg_block *third, int64_t rows, int64_t columns)

#define ROW(T, block) ((T *)((block)->data + row * (block)->row_stride))

/* ---- Arithmetic ---- */

/* Rows that follow each other without a gap in every block are one long row. */
#define DEFINE_ARITHMETIC(name, Type, Result, formula)                                           \
    LOOP(name) {                                                                                 \
        typedef Type T;                                                                          \
        typedef Result R;                                                                        \
        const int64_t row_bytes = columns * (int64_t)sizeof(T);                                  \
        if (first->row_stride == row_bytes && second->row_stride == row_bytes &&                 \
            third->row_stride == row_bytes && out->row_stride == columns * (int64_t)sizeof(R)) { \
            columns *= rows;                                                                     \
            rows = 1;                                                                            \
        }                                                                                        \
        for (int64_t row = 0; row < rows; row++) {                                               \
            const T *as = ROW(T, first), *bs = ROW(T, second), *cs = ROW(T, third);              \
            R *results = ROW(R, out);                                                            \
            DG_SIMD                                                                              \
            for (int64_t i = 0; i < columns; i++) {                                              \
                __attribute__((unused)) const T a = as[i], b = bs[i], c = cs[i];                 \
                results[i] = (R)(formula);                                                       \
            }                                                                                    \
        }                                                                                        \
    }

#define RESULT(T, flags) __typeof__(__builtin_choose_expr((flags)&DG_COMPARES, (int64_t)0, (T)0))

#define EACH_FLOAT(Y, ...) Y(float, DG_CLASS_FLOAT, __VA_ARGS__) Y(double, DG_CLASS_DOUBLE, __VA_ARGS__)
#define EACH_BITS(Y, ...) Y(int64_t, DG_CLASS_INT64, __VA_ARGS__)
#define EACH_NUMBER(Y, ...) EACH_FLOAT(Y, __VA_ARGS__) EACH_BITS(Y, __VA_ARGS__)
#define EACH_ANY EACH_NUMBER

#define DEFINE_FOR_TYPE(T, class, id, flags, formula) \
    DEFINE_ARITHMETIC(id##_##T, T, RESULT(T, flags), formula)
#define DEFINE_OP(id, name, arity, kinds, flags, formula, ...) \
    EACH_##kinds(DEFINE_FOR_TYPE, id, flags, formula)
DG_ELEMENTWISE_OPS(DEFINE_OP)

/* An op on a * b + c. If b and c are one row, as a norm's scale and shift are, they stay in registers while
 * the loop goes down the rows, which may be only a vector or two long. */
#define DEFINE_SCALED(name, formula)                                                  \
    DG_INLINE float name##_of(float a) {                                              \
        typedef float T;                                                              \
        __attribute__((unused)) const T b = 0, c = 0;                                 \
        return (T)(formula);                                                          \
    }                                                                                 \
    DEFINE_ARITHMETIC(name##_by_rows, float, float, name##_of(c + a * b))             \
    LOOP(name) {                                                                      \
        if (second->row_stride || third->row_stride || columns % LANES || rows < 4) { \
            name##_by_rows(out, first, second, third, rows, columns);                 \
            return;                                                                   \
        }                                                                             \
        const dg_block from = *first, to = *out;                                      \
        for (int64_t column = 0; column < columns; column += LANES) {                 \
            const vec scale = load((const float *)second->data + column);             \
            const vec shift = load((const float *)third->data + column);              \
            for (int64_t row = 0; row < rows; row++) {                                \
                float sums[LANES], *results = ROW(float, &to) + column;               \
                store(sums, shift + load(ROW(float, &from) + column) * scale);        \
                DG_SIMD                                                               \
                for (int i = 0; i < LANES; i++)                                       \
                    results[i] = name##_of(sums[i]);                                  \
            }                                                                         \
        }                                                                             \
    }

/* The compiler drops those that are not DG_CHEAP. */
#define SCALED_FLOAT(Y, ...) Y(__VA_ARGS__)
#define SCALED_NUMBER SCALED_FLOAT
#define SCALED_ANY SCALED_FLOAT
#define SCALED_BITS(...)
#define DEFINE_SCALED_OP(id, name, arity, kinds, flags, formula, ...) \
    SCALED_##kinds(DEFINE_SCALED, scaled_##id, formula)
DG_ELEMENTWISE_OPS(DEFINE_SCALED_OP)

DEFINE_ARITHMETIC(round_to_float16, float, float, dg_from_float16(dg_to_float16(a)))
DEFINE_ARITHMETIC(round_to_bfloat16, float, float, dg_bits_float(dg_rounded_to_bfloat16(a) & 0xFFFF0000U))

/* ---- Loads, stores and copies ---- */

#define DEFINE_MOVE(name, From, To, formula)                                 \
    LOOP(name) {                                                             \
        typedef From F;                                                      \
        typedef To T;                                                        \
        const int64_t from_step = first->column_stride / (int64_t)sizeof(F); \
        const int64_t to_step = out->column_stride / (int64_t)sizeof(T);     \
        for (int64_t row = 0; row < rows; row++) {                           \
            const F *from = ROW(F, first);                                   \
            T *to = ROW(T, out);                                             \
            if (from_step == 1 && to_step == 1) {                            \
                DG_SIMD                                                      \
                for (int64_t i = 0; i < columns; i++) {                      \
                    const F a = from[i];                                     \
                    to[i] = (T)(formula);                                    \
                }                                                            \
            } else if (from_step == 0 && to_step == 1) {                     \
                const F a = from[0];                                         \
                for (int64_t i = 0; i < columns; i++)                        \
                    to[i] = (T)(formula);                                    \
            } else {                                                         \
                for (int64_t i = 0; i < columns; i++) {                      \
                    const F a = from[i * from_step];                         \
                    to[i * to_step] = (T)(formula);                          \
                }                                                            \
            }                                                                \
        }                                                                    \
    }

DEFINE_MOVE(copy_1, uint8_t, uint8_t, a)
DEFINE_MOVE(copy_2, uint16_t, uint16_t, a)
DEFINE_MOVE(copy_4_by_rows, uint32_t, uint32_t, a)
DEFINE_MOVE(copy_8, uint64_t, uint64_t, a)
typedef uint64_t sixteen_bytes __attribute__((vector_size(16), aligned(1)));
DEFINE_MOVE(copy_16, sixteen_bytes, sixteen_bytes, a)

LOOP(copy_4) {
    if (first->row_stride == 4 && first->column_stride > 4 && out->column_stride == 4)
        transpose((const float *)first->data, first->column_stride / 4, columns, rows, (float *)out->data,
                  out->row_stride / 4);
    else
        copy_4_by_rows(out, first, second, third, rows, columns);
}

/* X(dtype, its C type, the value of an element `a`, that value as int32, that value as int64) */
#define SOURCES(X)                                           \
    X(BOOL, uint8_t, a != 0, a != 0, a != 0)                 \
    X(UINT8, uint8_t, a, a, a)                               \
    X(INT8, int8_t, (int64_t)a, (int64_t)a, (int64_t)a)      \
    X(INT32, int32_t, a, a, a)                               \
    X(INT64, int64_t, a, (int32_t)a, a)                      \
    FLOAT_SOURCE(X, FLOAT16, uint16_t, dg_from_float16(a))   \
    FLOAT_SOURCE(X, BFLOAT16, uint16_t, dg_from_bfloat16(a)) \
    FLOAT_SOURCE(X, FLOAT32, float, a)                       \
    FLOAT_SOURCE(X, FLOAT64, double, a)
#define FLOAT_SOURCE(X, dtype, F, value) X(dtype, F, value, dg_to_int32(value), dg_to_int64(value))

#define DEFINE_LOADS(dtype, F, value, as_int32, as_int64)                      \
    DEFINE_MOVE(dtype##_as_bool, F, int64_t, (value) != 0)                     \
    DEFINE_MOVE(dtype##_as_uint8, F, int64_t, (uint8_t)(as_int64))             \
    DEFINE_MOVE(dtype##_as_int8, F, int64_t, (((as_int64) + 128) & 255) - 128) \
    DEFINE_MOVE(dtype##_as_int32, F, int64_t, as_int32)                        \
    DEFINE_MOVE(dtype##_as_int64, F, int64_t, as_int64)                        \
    DEFINE_MOVE(dtype##_as_float32, F, float, value)                           \
    DEFINE_MOVE(dtype##_as_float64, F, double, value)
SOURCES(DEFINE_LOADS)

DEFINE_MOVE(float64_for_half, double, float, dg_to_odd_float(a))

DEFINE_MOVE(store_bool, int64_t, uint8_t, a != 0)
DEFINE_MOVE(store_uint8, int64_t, uint8_t, a)
/* Every float of 2^31 or more is a multiple of 256, so this gives what the way through int64 does. */
DEFINE_MOVE(store_float_as_byte, float, uint8_t, fabsf(a) < 0x1p31F ? (int32_t)a : 0)
DEFINE_MOVE(store_int32, int64_t, int32_t, a)
DEFINE_MOVE(store_float16, float, uint16_t, dg_to_float16(a))
DEFINE_MOVE(store_bfloat16, float, uint16_t, dg_to_bfloat16(a))

#define ENTRY_FOR_TYPE(T, class, id) [DG_OP_##id][class] = id##_##T,
#define OP_ENTRIES(id, name, arity, kinds, ...) EACH_##kinds(ENTRY_FOR_TYPE, id)
#define SCALED_ENTRY(id, flags) [DG_OP_##id] = (flags)&DG_CHEAP ? scaled_##id : NULL,
#define SCALED_ENTRIES(id, name, arity, kinds, flags, ...) SCALED_##kinds(SCALED_ENTRY, id, flags)
#define COPY_ENTRY(id, name, encoding, bytes, ...) copy_##bytes,
#define LOAD_ENTRIES(dtype, ...)                                               \
    [DG_##dtype] = {                                                           \
        [DG_BOOL] = dtype##_as_bool,                                           \
        [DG_UINT8] = dtype##_as_uint8,                                         \
        [DG_INT8] = dtype##_as_int8,                                           \
        [DG_INT32] = dtype##_as_int32,                                         \
        [DG_INT64] = dtype##_as_int64,                                         \
        [DG_FLOAT16] = DG_##dtype == DG_FLOAT64 ? float64_for_half : NULL,     \
        [DG_FLOAT32] = DG_##dtype == DG_FLOAT32 ? copy_4 : dtype##_as_float32, \
        [DG_FLOAT64] = dtype##_as_float64,                                     \
    },

const dg_loop_set DG_KERNEL(loops) = {
    .ops = {DG_ELEMENTWISE_OPS(OP_ENTRIES)},
    .scaled = {DG_ELEMENTWISE_OPS(SCALED_ENTRIES)},
    .round_to = {[DG_FLOAT16] = round_to_float16, [DG_BFLOAT16] = round_to_bfloat16},
    .load = {SOURCES(LOAD_ENTRIES)},
    .store = {[DG_BOOL] = store_bool,
              [DG_UINT8] = store_uint8,
              [DG_INT8] = store_uint8,
              [DG_INT32] = store_int32,
              [DG_INT64] = copy_8,
              [DG_FLOAT16] = store_float16,
              [DG_BFLOAT16] = store_bfloat16,
              [DG_FLOAT32] = copy_4,
              [DG_FLOAT64] = copy_8},
    .store_float_as_byte = store_float_as_byte,
    .copy = {DG_DTYPES(COPY_ENTRY)},
};
