#include "ops/op.h"

#define KINDS_FLOAT DG_FLOATS
#define KINDS_NUMBER (DG_FLOATS | DG_INTEGERS)
#define KINDS_BITS (DG_INTEGERS | DG_BOOLS)
#define KINDS_ANY (DG_FLOATS | DG_INTEGERS | DG_BOOLS)

#define ELEMENTWISE_ROW(id, name, arity, kinds, flags, ...) \
    {name, DG_FAMILY_ELEMENTWISE, arity, KINDS_##kinds, flags},
#define STRUCTURED_ROW(id, name, family, arity, kinds, flags) \
    {name, DG_FAMILY_##family, arity, KINDS_##kinds, flags},
const dg_op_info dg_ops[DG_NUM_OPS] = {DG_ELEMENTWISE_OPS(ELEMENTWISE_ROW) DG_STRUCTURED_OPS(STRUCTURED_ROW)};

#define ATTRIBUTE_ROW(name, type, count) \
    {#name, offsetof(dg_attrs, name), count, _Generic((type)0, double : true, default : false)},
const dg_attribute_info dg_attributes[] = {DG_ATTRIBUTES(ATTRIBUTE_ROW){0}};

bool dg_may_fail(dg_op op, const dg_attrs *attrs) {
    const int flags = dg_ops[op].flags;
    return (flags & DG_MAY_FAIL) || ((flags & DG_DIVIDES) && dg_kind_of((dg_dtype)attrs->dtype) != DG_FLOATS);
}

bool dg_product_converts(dg_dtype dtype, dg_dtype stored) {
    if (dtype == DG_FLOAT32)
        return stored == DG_INT8 || dg_is_half(stored);
    return dg_is_half(dtype) && (stored == DG_INT8 || stored == DG_FLOAT32);
}

/* How many of the result's axes an operand has an opinion on. */
static int ordered_axes(const dg_layout *layout) {
    int count = 0;
    for (int axis = 0; axis < layout->rank; axis++)
        count += layout->shape[axis] > 1 && layout->strides[axis] != 0;
    return count;
}

void dg_follow_operands(dg_op op, int count, const dg_layout *inputs, dg_layout *result) {
    int order[DG_MAX_RANK];
    dg_layout leader = inputs[0];
    switch (dg_ops[op].family) {
    case DG_FAMILY_ELEMENTWISE:
        dg_broadcast(&inputs[0], result, &leader);
        for (int i = 1; i < count; i++)
            if (ordered_axes(&inputs[i]) > ordered_axes(&leader))
                dg_broadcast(&inputs[i], result, &leader);
        break;
    case DG_FAMILY_CAT:
        for (int i = 1; i < count; i++)
            if (ordered_axes(&inputs[i]) > ordered_axes(&leader))
                leader = inputs[i];
        break;
    case DG_FAMILY_PUT:
        break;
    case DG_FAMILY_NORM:
    case DG_FAMILY_CONV:
    case DG_FAMILY_POOL:
    case DG_FAMILY_RESIZE: {
        if (op == DG_OP_RMS_NORM) /* as the elementwise ops that it is usually written with */
            break;
        const bool channels_last =
            op != DG_OP_LAYER_NORM && leader.strides[1] == 1 && !dg_is_row_major(&leader);
        dg_channels_last_order(result->rank, order);
        dg_make_dense(result, channels_last ? order : NULL);
        return;
    }
    case DG_FAMILY_ATTENTION:
        /* Heads inside positions, so that joining the heads afterwards is a view. */
        dg_make_dense(result, (const int[]){0, 2, 1, 3});
        return;
    default:
        dg_make_dense(result, NULL);
        return;
    }
    dg_stride_order(&leader, order);
    dg_make_dense(result, order);
}
