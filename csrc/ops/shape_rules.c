/* One shape rule per family. Kernels trust what passes here, so every size and attribute is checked. */
#include <inttypes.h>

#include "ops/op.h"

typedef struct {
    dg_op op;
    const char *name;
    const dg_attrs *attrs;
    int count;
    const dg_layout *inputs;
    dg_error *error;
} call;

/* `result` arrives as a copy of the first operand's layout. */
typedef dg_status shape_rule(const call *c, dg_layout *result);

/* Keeps window arithmetic far from overflow. */
#define WINDOW_LIMIT (INT64_C(1) << 24)

static dg_status mismatch(const call *c, int a, int b, const char *why) {
    return DG_FAIL(c->error, DG_BAD_VALUE, "%s: shapes %s and %s %s", c->name,
                   dg_shape_text(&c->inputs[a]).text, dg_shape_text(&c->inputs[b]).text, why);
}

static dg_status unsupported(const call *c, dg_dtype dtype) {
    return DG_FAIL(c->error, DG_BAD_TYPE, "%s: %s tensors are not supported", c->name, dg_dtype_name(dtype));
}

static dg_status need_rank(const call *c, int input, int rank) {
    if (c->inputs[input].rank == rank)
        return DG_OK;
    return DG_FAIL(c->error, DG_BAD_VALUE, "%s: expected %d dimensions, got shape %s", c->name, rank,
                   dg_shape_text(&c->inputs[input]).text);
}

static dg_status need_axis(const call *c) {
    if (c->attrs->axis >= 0 && c->attrs->axis < c->inputs[0].rank)
        return DG_OK;
    return DG_FAIL(c->error, DG_BAD_INDEX, "%s: dimension %" PRId64 " is out of range for shape %s", c->name,
                   c->attrs->axis, dg_shape_text(&c->inputs[0]).text);
}

static dg_status need_one_dtype(const call *c) {
    for (int i = 1; i < c->count; i++)
        if (c->inputs[i].dtype != c->inputs[0].dtype)
            return DG_FAIL(c->error, DG_BAD_TYPE, "%s: operands have different dtypes, %s and %s", c->name,
                           dg_dtype_name(c->inputs[0].dtype), dg_dtype_name(c->inputs[i].dtype));
    return DG_OK;
}

static dg_status need_factors(const call *c) {
    const bool converts = c->attrs->converts && dg_product_converts(c->inputs[0].dtype, c->inputs[1].dtype);
    return converts ? DG_OK : need_one_dtype(c);
}

static dg_status need_pair(const call *c, const char *what, const int64_t *pair, int64_t lowest) {
    if (dg_min(pair[0], pair[1]) >= lowest && dg_max(pair[0], pair[1]) <= WINDOW_LIMIT)
        return DG_OK;
    return DG_FAIL(c->error, DG_BAD_VALUE, "%s: %s must be between %" PRId64 " and 2^24, got %s", c->name,
                   what, lowest, dg_tuple_text(2, pair).text);
}

static dg_status elementwise_rule(const call *c, dg_layout *result) {
    for (int i = 1; i < c->count; i++) {
        const dg_layout so_far = *result;
        const dg_layout *next = &c->inputs[i];
        result->rank = (int)dg_max(so_far.rank, next->rank);
        for (int back = 1; back <= result->rank; back++) {
            const int64_t a = back <= so_far.rank ? so_far.shape[so_far.rank - back] : 1;
            const int64_t b = back <= next->rank ? next->shape[next->rank - back] : 1;
            if (a != b && a != 1 && b != 1)
                return DG_FAIL(c->error, DG_BAD_VALUE, "%s: shapes %s and %s do not broadcast", c->name,
                               dg_shape_text(&so_far).text, dg_shape_text(next).text);
            result->shape[result->rank - back] = a == 1 ? b : a;
        }
    }
    result->dtype = dg_ops[c->op].flags & DG_COMPARES ? DG_BOOL : (dg_dtype)c->attrs->dtype;
    return DG_OK;
}

static dg_status widen_if_asked(const call *c, dg_layout *result) {
    if (!c->attrs->widens)
        return DG_OK;
    if (!dg_is_half(result->dtype))
        return DG_FAIL(c->error, DG_BAD_TYPE, "%s: only half types can be widened", c->name);
    result->dtype = DG_FLOAT32;
    return DG_OK;
}

static dg_status reduce_rule(const call *c, dg_layout *result) {
    if (c->attrs->axes < 0 || c->attrs->axes >> result->rank)
        return DG_FAIL(c->error, DG_BAD_INDEX, "%s: a dimension is out of range for shape %s", c->name,
                       dg_shape_text(result).text);
    for (int axis = 0; axis < result->rank; axis++) {
        if (!(c->attrs->axes >> axis & 1))
            continue;
        if (result->shape[axis] == 0 && (dg_ops[c->op].flags & DG_SELECTS))
            return DG_FAIL(c->error, DG_BAD_VALUE, "%s: dimension %d of shape %s is empty", c->name, axis,
                           dg_shape_text(&c->inputs[0]).text);
        result->shape[axis] = 1;
    }
    if (c->op == DG_OP_ARGMAX || (c->op == DG_OP_SUM && dg_kind_of(result->dtype) != DG_FLOATS))
        result->dtype = DG_INT64;
    return DG_OK;
}

static dg_status along_axis_rule(const call *c, dg_layout *result) {
    if (dg_kind_of(result->dtype) != DG_FLOATS)
        result->dtype = DG_INT64;
    return need_axis(c);
}

static dg_status norm_rule(const call *c, dg_layout *result) {
    DG_TRY(widen_if_asked(c, result));
    if (c->op != DG_OP_GROUP_NORM)
        return need_axis(c);
    if (result->rank >= 2 && c->attrs->groups > 0 && result->shape[1] % c->attrs->groups == 0)
        return DG_OK;
    return DG_FAIL(c->error, DG_BAD_VALUE,
                   "%s: the channels of shape %s do not form %" PRId64 " equal groups", c->name,
                   dg_shape_text(result).text, c->attrs->groups);
}

static dg_status matmul_rule(const call *c, dg_layout *result) {
    const dg_layout *b = &c->inputs[1];
    const int rank = result->rank;
    DG_TRY(need_factors(c));
    if (result->dtype == DG_INT8)
        result->dtype = DG_INT32;
    else if (dg_kind_of(result->dtype) != DG_FLOATS)
        return unsupported(c, result->dtype);
    bool fits = rank >= 2 && b->rank == rank && result->shape[rank - 1] == b->shape[rank - 2];
    for (int axis = 0; fits && axis < rank - 2; axis++)
        fits = result->shape[axis] == b->shape[axis];
    if (!fits)
        return mismatch(c, 0, 1, "cannot be multiplied");
    result->shape[rank - 1] = b->shape[rank - 1];
    return widen_if_asked(c, result);
}

static dg_status need_window(const call *c, const int64_t *size) {
    DG_TRY(need_pair(c, "the kernel size", size, 1));
    DG_TRY(need_pair(c, "stride", c->attrs->stride, 1));
    DG_TRY(need_pair(c, "padding", c->attrs->padding, 0));
    return need_pair(c, "dilation", c->attrs->dilation, 1);
}

/* The height and width that a window of `size` leaves. */
static dg_status slide_window(const call *c, const int64_t *size, dg_layout *result) {
    const dg_attrs *attrs = c->attrs;
    DG_TRY(need_window(c, size));
    for (int i = 0; i < 2; i++) {
        const int64_t side = result->shape[2 + i];
        const int64_t slack = attrs->ceil_mode ? attrs->stride[i] - 1 : 0;
        const int64_t room = side + 2 * attrs->padding[i] - (size[i] - 1) * attrs->dilation[i] - 1 + slack;
        if (room < 0 || side == 0)
            return DG_FAIL(c->error, DG_BAD_VALUE,
                           "%s: a kernel of size %s does not fit an input of shape %s", c->name,
                           dg_tuple_text(2, size).text, dg_shape_text(&c->inputs[0]).text);
        int64_t steps = room / attrs->stride[i] + 1;
        /* The extra window of ceil_mode has to start before the trailing padding. */
        if (attrs->ceil_mode && (steps - 1) * attrs->stride[i] >= side + attrs->padding[i])
            steps--;
        result->shape[2 + i] = steps;
    }
    return DG_OK;
}

/* The height and width over which a transposed convolution spreads its input. */
static dg_status spread_window(const call *c, const int64_t *size, dg_layout *result) {
    const dg_attrs *attrs = c->attrs;
    DG_TRY(need_window(c, size));
    DG_TRY(need_pair(c, "the input size", &result->shape[2], 1));
    DG_TRY(need_pair(c, "the output padding", attrs->size, 0));
    if (attrs->size[0] >= attrs->stride[0] || attrs->size[1] >= attrs->stride[1])
        return DG_FAIL(c->error, DG_BAD_VALUE, "%s: the output padding has to be less than the stride",
                       c->name);
    for (int i = 0; i < 2; i++)
        result->shape[2 + i] = (result->shape[2 + i] - 1) * attrs->stride[i] - 2 * attrs->padding[i] +
                               (size[i] - 1) * attrs->dilation[i] + attrs->size[i] + 1;
    return need_pair(c, "the output size", &result->shape[2], 1);
}

static dg_status conv_rule(const call *c, dg_layout *result) {
    const dg_layout *weight = &c->inputs[1];
    const int64_t groups = c->attrs->groups;
    const bool is_transposed = c->op == DG_OP_CONV_TRANSPOSE2D;
    DG_TRY(need_rank(c, 0, 4));
    DG_TRY(need_rank(c, 1, 4));
    DG_TRY(need_factors(c));
    const bool divides = groups > 0 && weight->shape[0] % groups == 0 && result->shape[1] % groups == 0 &&
                         result->shape[1] > 0;
    if (!divides || (is_transposed ? result->shape[1] != weight->shape[0]
                                   : result->shape[1] / groups != weight->shape[1]))
        return DG_FAIL(c->error, DG_BAD_VALUE, "%s: input %s does not match weight %s with groups=%" PRId64,
                       c->name, dg_shape_text(result).text, dg_shape_text(weight).text, groups);
    result->shape[1] = is_transposed ? weight->shape[1] * groups : weight->shape[0];
    DG_TRY(widen_if_asked(c, result));
    return (is_transposed ? spread_window : slide_window)(c, &weight->shape[2], result);
}

static dg_status attention_rule(const call *c, dg_layout *result) {
    if (c->count != 3 && c->count != 4)
        return DG_FAIL(c->error, DG_BAD_TYPE, "%s: takes 3 or 4 operands, got %d", c->name, c->count);
    for (int i = 0; i < c->count; i++)
        DG_TRY(need_rank(c, i, 4));
    DG_TRY(need_one_dtype(c));
    const int64_t *key = c->inputs[1].shape;
    const int64_t *value = c->inputs[2].shape;
    if (key[0] != result->shape[0] || key[3] != result->shape[3] ||
        (key[1] ? result->shape[1] % key[1] : result->shape[1]))
        return mismatch(c, 0, 1, "do not fit as query and key");
    if (value[0] != key[0] || value[1] != key[1] || value[2] != key[2])
        return mismatch(c, 1, 2, "do not fit as key and value");
    result->shape[3] = key[2];
    if (c->count == 4 && !dg_same_shape(result, &c->inputs[3]))
        return mismatch(c, 0, 3, "do not fit as query and mask");
    result->shape[3] = value[3];
    return DG_OK;
}

static dg_status pool_rule(const call *c, dg_layout *result) {
    const dg_attrs *attrs = c->attrs;
    DG_TRY(need_rank(c, 0, 4));
    DG_TRY(slide_window(c, attrs->size, result));
    if (attrs->padding[0] * 2 > attrs->size[0] || attrs->padding[1] * 2 > attrs->size[1])
        return DG_FAIL(c->error, DG_BAD_VALUE, "%s: padding %s is more than half of the kernel size %s",
                       c->name, dg_tuple_text(2, attrs->padding).text, dg_tuple_text(2, attrs->size).text);
    if (c->op == DG_OP_ARGMAX_POOL2D)
        result->dtype = DG_INT64;
    return DG_OK;
}

static dg_status resize_rule(const call *c, dg_layout *result) {
    DG_TRY(need_rank(c, 0, 4));
    DG_TRY(need_pair(c, "the input size", &result->shape[2], 1));
    DG_TRY(need_pair(c, "the output size", c->attrs->size, 1));
    for (int i = 0; i < 2; i++) {
        if (!(c->attrs->step[i] >= 0 && c->attrs->step[i] <= WINDOW_LIMIT))
            return DG_FAIL(c->error, DG_BAD_VALUE, "%s: bad scale factor %g", c->name, 1 / c->attrs->step[i]);
        result->shape[2 + i] = c->attrs->size[i];
    }
    return DG_OK;
}

static dg_status need_indices(const call *c) {
    const dg_dtype dtype = c->inputs[1].dtype;
    if (dtype == DG_INT64 || dtype == DG_INT32)
        return need_axis(c);
    return DG_FAIL(c->error, DG_BAD_TYPE, "%s: indices must be int64 or int32, got %s", c->name,
                   dg_dtype_name(dtype));
}

static dg_status gather_rule(const call *c, dg_layout *result) {
    const dg_layout *index = &c->inputs[1];
    DG_TRY(need_indices(c));
    if (c->attrs->frozen < 0 || c->attrs->frozen > result->shape[c->attrs->axis])
        return DG_FAIL(c->error, DG_BAD_INDEX, "%s: the frozen slice is out of range", c->name);
    if (index->rank != result->rank)
        return mismatch(c, 0, 1, "differ in their number of dimensions");
    for (int axis = 0; axis < index->rank; axis++) {
        if (axis != c->attrs->axis && index->shape[axis] > result->shape[axis])
            return mismatch(c, 0, 1, "do not fit as input and index");
        result->shape[axis] = index->shape[axis];
    }
    return DG_OK;
}

static dg_status scatter_rule(const call *c, dg_layout *result) {
    DG_TRY(need_indices(c));
    if (!dg_same_shape(result, &c->inputs[1]))
        return mismatch(c, 0, 1, "do not fit as values and indices");
    result->shape[c->attrs->axis] = c->attrs->size[0];
    return DG_OK;
}

static dg_status put_rule(const call *c, dg_layout *result) {
    DG_TRY(need_indices(c));
    if (c->attrs->accumulates && (result->dtype == DG_BOOL || dg_is_half(result->dtype)))
        return DG_FAIL(c->error, DG_BAD_TYPE, "%s: cannot accumulate in %s", c->name,
                       dg_dtype_name(result->dtype));
    dg_layout slices = *result;
    slices.shape[c->attrs->axis] = c->inputs[1].shape[c->attrs->axis];
    if (!dg_same_shape(&slices, &c->inputs[1]))
        return mismatch(c, 0, 1, "do not fit as input and index");
    if (!dg_same_shape(&slices, &c->inputs[2]) || c->inputs[2].dtype != result->dtype)
        return mismatch(c, 0, 2, "do not fit as input and values");
    return DG_OK;
}

static dg_status cat_rule(const call *c, dg_layout *result) {
    DG_TRY(need_axis(c));
    DG_TRY(need_one_dtype(c));
    const int64_t axis = c->attrs->axis;
    for (int i = 1; i < c->count; i++) {
        dg_layout part = c->inputs[i];
        part.shape[axis] = result->shape[axis];
        if (!dg_same_shape(&part, result))
            return mismatch(c, 0, i, "differ outside the joined dimension");
        result->shape[axis] += c->inputs[i].shape[axis];
        DG_TRY(dg_check_shape(c->name, result, c->error));
    }
    return DG_OK;
}

static shape_rule *const rules[DG_NUM_FAMILIES] = {
    [DG_FAMILY_ELEMENTWISE] = elementwise_rule,
    [DG_FAMILY_REDUCE] = reduce_rule,
    [DG_FAMILY_SCAN] = along_axis_rule,
    [DG_FAMILY_SOFTMAX] = along_axis_rule,
    [DG_FAMILY_NORM] = norm_rule,
    [DG_FAMILY_MATMUL] = matmul_rule,
    [DG_FAMILY_CONV] = conv_rule,
    [DG_FAMILY_ATTENTION] = attention_rule,
    [DG_FAMILY_POOL] = pool_rule,
    [DG_FAMILY_RESIZE] = resize_rule,
    [DG_FAMILY_GATHER] = gather_rule,
    [DG_FAMILY_SCATTER] = scatter_rule,
    [DG_FAMILY_PUT] = put_rule,
    [DG_FAMILY_CAT] = cat_rule,
};

dg_status dg_infer(dg_op op, const dg_attrs *attrs, int count, const dg_layout *inputs, dg_layout *result,
                   dg_error *error) {
    const dg_op_info *info = &dg_ops[op];
    if (info->flags & DG_GRAPH_ONLY)
        return DG_FAIL(error, DG_BAD_VALUE, "%s exists only inside graphs", info->name);
    if (count < 1 || (info->arity >= 0 && count != info->arity))
        return DG_FAIL(error, DG_BAD_TYPE, "%s: cannot take %d operands", info->name, count);
    if (attrs->dtype < 0 || attrs->dtype >= DG_NUM_DTYPES)
        return DG_FAIL(error, DG_BAD_TYPE, "%s: unknown dtype", info->name);
    const call c = {op, info->name, attrs, count, inputs, error};
    const dg_dtype dtype = dg_is_elementwise(op) ? (dg_dtype)attrs->dtype : inputs[0].dtype;
    const bool only_copies = op == DG_OP_CAST && inputs[0].dtype == dtype;
    if (!only_copies && !(info->kinds & dg_kind_of(dtype)))
        return unsupported(&c, dtype);
    for (int i = 0; !only_copies && i < count; i++)
        if (dg_kind_of(inputs[i].dtype) == DG_OPAQUE)
            return unsupported(&c, inputs[i].dtype);
    *result = inputs[0];
    DG_TRY(rules[info->family](&c, result));
    DG_TRY(dg_check_shape(info->name, result, error));
    dg_make_dense(result, NULL);
    return DG_OK;
}
