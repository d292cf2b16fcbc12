/* What derivative rules are written against. One builder runs each op at once and another adds it to a graph,
 * so the same rule serves eager autograd and graph differentiation.
 *
 * Shapes are all that counts here. "Picks" are a layout over a value taken as row-major, however it lies. */
#ifndef DG_OPS_BUILDER_H
#define DG_OPS_BUILDER_H

#include "ops/step.h"

/* Functions return DG_NO_VALUE on failure, with an error record filled, and pass it on when they are given
 * it, so a sequence of them needs one test at the end. */
typedef int32_t dg_value;
enum { DG_NO_VALUE = -1, DG_ABSENT = -2 /* a gradient that is zero, and has not been made */ };

/* Its functions are never given DG_NO_VALUE. Call them through those below. */
typedef struct dg_builder dg_builder;
struct dg_builder {
    dg_value (*op)(dg_builder *self, dg_op op, const dg_attrs *attrs, int count, const dg_value *inputs);
    dg_value (*view)(dg_builder *self, dg_value base, const dg_layout *picks);
    dg_value (*update)(dg_builder *self, dg_value base, dg_value part, const dg_layout *picks);
    /* The tensor is row-major, on the host, and never written again. */
    dg_value (*literal)(dg_builder *self, const dg_tensor *tensor);
    const dg_layout *(*layout)(const dg_builder *self, dg_value value);
    const dg_backend *host;
    dg_error *error;
};

/* Row-major; a 0-d one for DG_NO_VALUE. */
dg_layout dg_shape_of(const dg_builder *b, dg_value value);

/* ---- Literals ---- */

dg_value dg_number(dg_builder *b, dg_dtype dtype, double value);
dg_value dg_zeros(dg_builder *b, const dg_layout *like);
/* first, first + step, and so on, as int64. */
dg_value dg_ramp(dg_builder *b, int64_t count, int64_t first, int64_t step);

/* ---- Arithmetic, in the operands' promoted dtype ---- */

dg_value dg_op_of(dg_builder *b, dg_op op, const dg_attrs *attrs, int count, const dg_value *inputs);
dg_value dg_converted(dg_builder *b, dg_value x, dg_dtype dtype);
/* Half types as float32, so that a rule of many ops rounds once. */
dg_value dg_widened(dg_builder *b, dg_value x);
dg_value dg_unary(dg_builder *b, dg_op op, dg_value x);
dg_value dg_binary(dg_builder *b, dg_op op, dg_value x, dg_value y);
dg_value dg_with_number(dg_builder *b, dg_op op, dg_value x, double number);
/* x, with `number` wherever the condition holds. */
dg_value dg_masked(dg_builder *b, dg_value x, dg_value condition, double number);
dg_value dg_reduced(dg_builder *b, dg_op op, dg_value x, int64_t axes);
dg_value dg_product(dg_builder *b, dg_value x, dg_value y);
/* Either may be DG_ABSENT. */
dg_value dg_sum_of(dg_builder *b, dg_value x, dg_value y);

/* ---- Rearranging ---- */

dg_value dg_picked(dg_builder *b, dg_value base, const dg_layout *picks);
dg_value dg_updated(dg_builder *b, dg_value base, dg_value part, const dg_layout *picks);
dg_value dg_with_shape(dg_builder *b, dg_value x, int rank, const int64_t *shape);
dg_value dg_in_order(dg_builder *b, dg_value x, const int *order);
/* Swaps the last two axes. */
dg_value dg_transposed(dg_builder *b, dg_value x);
dg_value dg_stretched(dg_builder *b, dg_value x, const dg_layout *to);
/* A vector laid along one axis of `to`, and stretched along the others. */
dg_value dg_laid_along(dg_builder *b, dg_value vector, int axis, const dg_layout *to);
dg_value dg_reversed(dg_builder *b, dg_value x, int axis);

#define DG_RESHAPED(b, x, ...) \
    dg_with_shape(b, x, DG_COUNT(((int64_t[]){__VA_ARGS__})), (int64_t[]){__VA_ARGS__})
#define DG_PERMUTED(b, x, ...) dg_in_order(b, x, (int[DG_MAX_RANK]){__VA_ARGS__})

/* ---- The transposes of those ---- */

/* The gradient of a tensor like `to`, from that of a cast, reshape or broadcast of it. */
dg_value dg_conformed(dg_builder *b, dg_value gradient, const dg_layout *to);
/* `so_far`, which may be DG_ABSENT, plus the gradient of a tensor like `base`, from that of its picks. */
dg_value dg_unpicked(dg_builder *b, dg_value so_far, dg_value gradient, const dg_layout *picks,
                     const dg_layout *base);

#endif
