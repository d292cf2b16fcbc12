#include "ops/builder.h"

#include <string.h>

dg_layout dg_shape_of(const dg_builder *b, dg_value value) {
    return value < 0 ? (dg_layout){.dtype = DG_FLOAT32} : dg_row_major(b->layout(b, value));
}

static dg_dtype dtype_of(const dg_builder *b, dg_value value) {
    return value < 0 ? DG_FLOAT32 : b->layout(b, value)->dtype;
}

/* ---- Literals ---- */

static dg_value finish_literal(dg_builder *b, const dg_tensor *tensor) {
    const dg_value value = b->literal(b, tensor);
    dg_storage_release(tensor->storage);
    return value;
}

dg_value dg_number(dg_builder *b, dg_dtype dtype, double value) {
    dg_tensor tensor = {.layout = {.dtype = dtype}};
    if (dg_allocate(b->host, &tensor, b->error) != DG_OK)
        return DG_NO_VALUE;
    dg_scalar_store((dg_scalar){.kind = DG_FLOATS, .real = value}, dtype, tensor.storage->data);
    return finish_literal(b, &tensor);
}

dg_value dg_zeros(dg_builder *b, const dg_layout *like) {
    return dg_stretched(b, dg_number(b, like->dtype, 0), like);
}

dg_value dg_ramp(dg_builder *b, int64_t count, int64_t first, int64_t step) {
    dg_tensor tensor = {.layout = dg_flat(DG_INT64, count)};
    if (dg_allocate(b->host, &tensor, b->error) != DG_OK)
        return DG_NO_VALUE;
    for (int64_t i = 0; i < count; i++)
        ((int64_t *)tensor.storage->data)[i] = first + i * step;
    return finish_literal(b, &tensor);
}

/* ---- Arithmetic ---- */

dg_value dg_op_of(dg_builder *b, dg_op op, const dg_attrs *attrs, int count, const dg_value *inputs) {
    for (int i = 0; i < count; i++)
        if (inputs[i] == DG_NO_VALUE)
            return DG_NO_VALUE;
    return b->op(b, op, attrs, count, inputs);
}

dg_value dg_converted(dg_builder *b, dg_value x, dg_dtype dtype) {
    return dtype_of(b, x) == dtype ? x : dg_op_of(b, DG_OP_CAST, &(dg_attrs){.dtype = dtype}, 1, &x);
}

dg_value dg_widened(dg_builder *b, dg_value x) {
    return dg_is_half(dtype_of(b, x)) ? dg_converted(b, x, DG_FLOAT32) : x;
}

dg_value dg_unary(dg_builder *b, dg_op op, dg_value x) {
    return dg_op_of(b, op, &(dg_attrs){.dtype = dtype_of(b, x)}, 1, &x);
}

dg_value dg_binary(dg_builder *b, dg_op op, dg_value x, dg_value y) {
    const dg_attrs attrs = {.dtype = dg_promote(dtype_of(b, x), dtype_of(b, y))};
    return dg_op_of(b, op, &attrs, 2, (dg_value[]){x, y});
}

dg_value dg_with_number(dg_builder *b, dg_op op, dg_value x, double number) {
    return dg_binary(b, op, x, dg_number(b, dtype_of(b, x), number));
}

dg_value dg_masked(dg_builder *b, dg_value x, dg_value condition, double number) {
    const dg_dtype dtype = dtype_of(b, x);
    return dg_op_of(b, DG_OP_WHERE, &(dg_attrs){.dtype = dtype}, 3,
                    (dg_value[]){condition, dg_number(b, dtype, number), x});
}

dg_value dg_reduced(dg_builder *b, dg_op op, dg_value x, int64_t axes) {
    return axes ? dg_op_of(b, op, &(dg_attrs){.axes = axes}, 1, &x) : x;
}

dg_value dg_product(dg_builder *b, dg_value x, dg_value y) {
    return dg_op_of(b, DG_OP_MATMUL, &(dg_attrs){0}, 2, (dg_value[]){x, y});
}

dg_value dg_sum_of(dg_builder *b, dg_value x, dg_value y) {
    return x == DG_ABSENT ? y : y == DG_ABSENT ? x : dg_binary(b, DG_OP_ADD, x, y);
}

/* ---- Rearranging ---- */

dg_value dg_picked(dg_builder *b, dg_value base, const dg_layout *picks) {
    if (base == DG_NO_VALUE ||
        (picks->offset == 0 && dg_same_shape(picks, b->layout(b, base)) && dg_is_row_major(picks)))
        return base;
    dg_layout typed = *picks;
    typed.dtype = dtype_of(b, base);
    return dg_check_shape("gradient", &typed, b->error) == DG_OK ? b->view(b, base, &typed) : DG_NO_VALUE;
}

dg_value dg_updated(dg_builder *b, dg_value base, dg_value part, const dg_layout *picks) {
    dg_layout typed = *picks;
    typed.dtype = dtype_of(b, base);
    return base == DG_NO_VALUE || part == DG_NO_VALUE ? DG_NO_VALUE : b->update(b, base, part, &typed);
}

dg_value dg_with_shape(dg_builder *b, dg_value x, int rank, const int64_t *shape) {
    dg_layout picks = {.rank = rank};
    memcpy(picks.shape, shape, (size_t)rank * sizeof *shape);
    dg_make_dense(&picks, NULL);
    return dg_picked(b, x, &picks);
}

dg_value dg_in_order(dg_builder *b, dg_value x, const int *order) {
    const dg_layout shape = dg_shape_of(b, x);
    const dg_layout picks = dg_permuted(&shape, order);
    return dg_picked(b, x, &picks);
}

dg_value dg_transposed(dg_builder *b, dg_value x) {
    const int rank = dg_shape_of(b, x).rank;
    int order[DG_MAX_RANK];
    for (int axis = 0; axis < rank; axis++)
        order[axis] = axis < rank - 2 ? axis : 2 * rank - 3 - axis;
    return dg_in_order(b, x, order);
}

dg_value dg_stretched(dg_builder *b, dg_value x, const dg_layout *to) {
    dg_layout picks = dg_shape_of(b, x);
    dg_broadcast(&picks, to, &picks);
    return dg_picked(b, x, &picks);
}

dg_value dg_laid_along(dg_builder *b, dg_value vector, int axis, const dg_layout *to) {
    dg_layout picks = {.rank = to->rank};
    memcpy(picks.shape, to->shape, sizeof picks.shape);
    picks.strides[axis] = 1;
    return dg_picked(b, vector, &picks);
}

dg_value dg_reversed(dg_builder *b, dg_value x, int axis) {
    const dg_layout shape = dg_shape_of(b, x);
    const int64_t length = shape.shape[axis];
    if (length <= 1)
        return x;
    const dg_value indices = dg_laid_along(b, dg_ramp(b, length, length - 1, -1), axis, &shape);
    return dg_op_of(b, DG_OP_GATHER, &(dg_attrs){.axis = axis}, 2, (dg_value[]){x, indices});
}

/* ---- The transposes of those ---- */

dg_value dg_conformed(dg_builder *b, dg_value gradient, const dg_layout *to) {
    if (gradient < 0)
        return gradient;
    const dg_layout from = *b->layout(b, gradient);
    if (!dg_same_shape(&from, to)) {
        const int added = from.rank - to->rank;
        int64_t axes = 0;
        for (int axis = 0; dg_numel(&from) != dg_numel(to) && axis < from.rank; axis++)
            axes |= (int64_t)(axis < added || to->shape[axis - added] != from.shape[axis]) << axis;
        gradient = dg_with_shape(b, dg_reduced(b, DG_OP_SUM, gradient, axes), to->rank, to->shape);
    }
    return dg_converted(b, gradient, to->dtype);
}

dg_value dg_unpicked(dg_builder *b, dg_value so_far, dg_value gradient, const dg_layout *picks,
                     const dg_layout *base) {
    if (dg_numel(picks) == 0)
        return so_far == DG_ABSENT ? dg_zeros(b, base) : so_far;
    dg_layout once = *picks;
    int64_t repeated = 0;
    for (int axis = 0; axis < once.rank; axis++) {
        if (once.shape[axis] > 1 && once.strides[axis] == 0) {
            repeated |= INT64_C(1) << axis;
            once.shape[axis] = 1;
        }
    }
    gradient = dg_reduced(b, DG_OP_SUM, gradient, repeated);
    if (dg_numel(&once) == dg_numel(base) && dg_is_dense(&once)) {
        int order[DG_MAX_RANK];
        dg_stride_order(&once, order);
        return dg_sum_of(b, so_far,
                         dg_with_shape(b, dg_in_order(b, gradient, order), base->rank, base->shape));
    }
    /* Each slice then costs its own size, and not the base's. */
    if (so_far != DG_ABSENT)
        return dg_updated(b, so_far, dg_sum_of(b, dg_picked(b, so_far, &once), gradient), &once);
    return dg_updated(b, dg_zeros(b, base), gradient, &once);
}
