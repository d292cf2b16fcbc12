/* The table of rules, and those that need no window. g is the result's gradient and y the result. */
#include "ops/derivatives.h"

#include <math.h>

static void derive_reduce(const dg_derivation *d, dg_value *gradients) {
    dg_builder *b = d->builder;
    const dg_layout *input = &d->inputs[0];
    dg_value g = d->gradient;
    if (d->op == DG_OP_AMAX || d->op == DG_OP_AMIN) { /* ties share equally */
        g = dg_widened(b, g);
        const dg_value won =
            dg_converted(b, dg_binary(b, DG_OP_EQ, d->operands[0], d->result), dg_shape_of(b, g).dtype);
        const dg_value winners = dg_reduced(b, DG_OP_SUM, won, d->attrs->axes);
        gradients[0] = dg_binary(b, DG_OP_MUL, dg_binary(b, DG_OP_DIV, g, winners), won);
        return;
    }
    if (d->op == DG_OP_MEAN) {
        const dg_layout result = dg_shape_of(b, g);
        const int64_t count = dg_numel(input) / dg_max(1, dg_numel(&result));
        g = dg_converted(b, dg_with_number(b, DG_OP_DIV, dg_widened(b, g), (double)count), input->dtype);
    }
    gradients[0] = dg_stretched(b, g, input);
}

/* An element reaches every sum from its own on. */
static void derive_scan(const dg_derivation *d, dg_value *gradients) {
    const int axis = (int)d->attrs->axis;
    const dg_value reversed = dg_reversed(d->builder, d->gradient, axis);
    gradients[0] = dg_reversed(d->builder, dg_op_of(d->builder, d->op, d->attrs, 1, &reversed), axis);
}

/* y (g - sum(g y)) */
static dg_value through_softmax(dg_builder *b, dg_value g, dg_value y, int64_t axis) {
    g = dg_widened(b, g);
    const dg_value sum = dg_reduced(b, DG_OP_SUM, dg_binary(b, DG_OP_MUL, g, y), INT64_C(1) << axis);
    return dg_binary(b, DG_OP_MUL, y, dg_binary(b, DG_OP_SUB, g, sum));
}

/* g - exp(y) sum(g) */
static dg_value through_log_softmax(dg_builder *b, dg_value g, dg_value y, int64_t axis) {
    g = dg_widened(b, g);
    const dg_value sum = dg_reduced(b, DG_OP_SUM, g, INT64_C(1) << axis);
    return dg_binary(b, DG_OP_SUB, g, dg_binary(b, DG_OP_MUL, dg_unary(b, DG_OP_EXP, dg_widened(b, y)), sum));
}

static void derive_softmax(const dg_derivation *d, dg_value *gradients) {
    gradients[0] = (d->op == DG_OP_SOFTMAX ? through_softmax : through_log_softmax)(
        d->builder, d->gradient, d->result, d->attrs->axis);
}

/* x - mean(x). The mean is taken around the first element, so that equal elements give exact zeros. */
static dg_value centred(dg_builder *b, dg_value x, int64_t axes) {
    dg_layout firsts = dg_shape_of(b, x);
    for (int axis = 0; axis < firsts.rank; axis++)
        if (axes >> axis & 1)
            firsts.shape[axis] = dg_min(firsts.shape[axis], 1);
    x = dg_binary(b, DG_OP_SUB, x, dg_picked(b, x, &firsts));
    return dg_binary(b, DG_OP_SUB, x, dg_reduced(b, DG_OP_MEAN, x, axes));
}

/* With r = rsqrt(variance + eps) and y = (x - mean(x)) r, the gradient is r (g - mean(g) - y mean(g y)). An
 * RMS norm leaves out mean(x) and mean(g). */
static void derive_norm(const dg_derivation *d, dg_value *gradients) {
    dg_builder *b = d->builder;
    const dg_layout *input = &d->inputs[0];
    dg_value x = dg_widened(b, d->operands[0]);
    dg_value g = dg_widened(b, d->gradient);
    int64_t axes = (INT64_C(1) << input->rank) - (INT64_C(1) << d->attrs->axis);
    if (d->op == DG_OP_GROUP_NORM) {
        const int64_t *shape = input->shape;
        const int64_t grouped[] = {shape[0], d->attrs->groups, shape[1] / d->attrs->groups,
                                   dg_numel(input) / dg_max(1, shape[0] * shape[1])};
        x = dg_with_shape(b, x, 4, grouped);
        g = dg_with_shape(b, g, 4, grouped);
        axes = 1 << 2 | 1 << 3;
    }
    const bool centres = d->op != DG_OP_RMS_NORM;
    if (centres)
        x = centred(b, x, axes);
    const dg_value variance = dg_reduced(b, DG_OP_MEAN, dg_unary(b, DG_OP_SQUARE, x), axes);
    const dg_value r = dg_unary(b, DG_OP_RSQRT, dg_with_number(b, DG_OP_ADD, variance, d->attrs->eps));
    const dg_value y = dg_binary(b, DG_OP_MUL, x, r);
    const dg_value along = dg_reduced(b, DG_OP_MEAN, dg_binary(b, DG_OP_MUL, g, y), axes);
    if (centres)
        g = dg_binary(b, DG_OP_SUB, g, dg_reduced(b, DG_OP_MEAN, g, axes));
    gradients[0] = dg_binary(b, DG_OP_MUL, r, dg_binary(b, DG_OP_SUB, g, dg_binary(b, DG_OP_MUL, y, along)));
}

/* p q, lying as `like` does, so that the gradient of a transposed weight needs no copy. */
static dg_value product_like(dg_builder *b, dg_value p, dg_value q, const dg_layout *like) {
    if (like->strides[like->rank - 2] != 1 || like->strides[like->rank - 1] <= 1)
        return dg_product(b, p, q);
    return dg_transposed(b, dg_product(b, dg_transposed(b, q), dg_transposed(b, p)));
}

static void derive_matmul(const dg_derivation *d, dg_value *gradients) {
    dg_builder *b = d->builder;
    if (d->wanted[0])
        gradients[0] = product_like(b, d->gradient, dg_transposed(b, d->operands[1]), &d->inputs[0]);
    if (d->wanted[1])
        gradients[1] = product_like(b, dg_transposed(b, d->operands[0]), d->gradient, &d->inputs[1]);
}

/* The softmax of the scores, [B, H, L, S], with zeros for a query that sees no key. */
static dg_value attention_weights(const dg_derivation *d, dg_value products, const dg_layout *shape) {
    dg_builder *b = d->builder;
    dg_value scores =
        dg_with_number(b, DG_OP_MUL, dg_with_shape(b, products, 4, shape->shape), d->attrs->scale);
    if (d->count == 4)
        scores = dg_binary(b, DG_OP_ADD, scores, d->operands[3]);
    if (d->attrs->causal) {
        const dg_value queries = DG_RESHAPED(b, dg_ramp(b, shape->shape[2], 0, 1), shape->shape[2], 1);
        const dg_value later = dg_binary(b, DG_OP_GT, dg_ramp(b, shape->shape[3], 0, 1), queries);
        scores = dg_masked(b, scores, later, -INFINITY);
    }
    const dg_value blind = dg_with_number(b, DG_OP_EQ, dg_reduced(b, DG_OP_AMAX, scores, 1 << 3), -INFINITY);
    scores = dg_masked(b, scores, blind, 0);
    return dg_masked(b, dg_op_of(b, DG_OP_SOFTMAX, &(dg_attrs){.axis = 3}, 1, &scores), blind, 0);
}

/* The weights are computed again, not saved. The heads that share a key count as more of its queries, so the
 * products sum over them. */
static void derive_attention(const dg_derivation *d, dg_value *gradients) {
    dg_builder *b = d->builder;
    const int64_t *key = d->inputs[1].shape;
    dg_layout scores = d->inputs[0];
    scores.shape[3] = key[2];
    if (dg_numel(&scores) == 0) {
        for (int i = 0; i < d->count; i++)
            gradients[i] = d->wanted[i] ? dg_zeros(b, &d->inputs[i]) : DG_ABSENT;
        return;
    }
    const int64_t rows = scores.shape[1] / key[1] * scores.shape[2];
    const dg_value q = DG_RESHAPED(b, dg_widened(b, d->operands[0]), key[0], key[1], rows, key[3]);
    const dg_value k = dg_widened(b, d->operands[1]);
    const dg_value g =
        DG_RESHAPED(b, dg_widened(b, d->gradient), key[0], key[1], rows, d->inputs[2].shape[3]);
    const dg_value weights =
        DG_RESHAPED(b, attention_weights(d, dg_product(b, q, dg_transposed(b, k)), &scores), key[0], key[1],
                    rows, key[2]);
    if (d->wanted[2])
        gradients[2] = dg_product(b, dg_transposed(b, weights), g);
    const bool wants_mask = d->count == 4 && d->wanted[3];
    if (!d->wanted[0] && !d->wanted[1] && !wants_mask)
        return;
    const dg_value of_weights = dg_product(b, g, dg_transposed(b, dg_widened(b, d->operands[2])));
    const dg_value of_scores = through_softmax(b, of_weights, weights, 3);
    if (d->wanted[0])
        gradients[0] = dg_with_number(b, DG_OP_MUL, dg_product(b, of_scores, k), d->attrs->scale);
    if (d->wanted[1])
        gradients[1] =
            dg_with_number(b, DG_OP_MUL, dg_product(b, dg_transposed(b, of_scores), q), d->attrs->scale);
    if (wants_mask)
        gradients[3] = of_scores;
}

static dg_layout slice_of(const dg_layout *whole, int64_t axis, int64_t start, int64_t length) {
    dg_layout picks = dg_row_major(whole);
    picks.shape[axis] = length;
    picks.offset = start * picks.strides[axis];
    return picks;
}

static void derive_gather(const dg_derivation *d, dg_value *gradients) {
    dg_builder *b = d->builder;
    const dg_layout *input = &d->inputs[0];
    const int64_t axis = d->attrs->axis;
    const dg_attrs attrs = {.axis = axis, .wrap = d->attrs->wrap, .size = {input->shape[axis]}};
    dg_value sums = dg_op_of(b, DG_OP_SCATTER_ADD, &attrs, 2, (dg_value[]){d->gradient, d->operands[1]});
    /* Along the other axes, the indices may cover only the start of the input. */
    dg_layout covered = dg_row_major(input);
    for (int i = 0; i < input->rank; i++)
        covered.shape[i] = i == axis ? input->shape[i] : d->inputs[1].shape[i];
    sums = dg_unpicked(b, DG_ABSENT, sums, &covered, input);
    if (d->attrs->frozen) {
        const dg_layout frozen = slice_of(input, axis, d->attrs->frozen - 1, 1);
        sums = dg_updated(b, sums, dg_zeros(b, &frozen), &frozen);
    }
    gradients[0] = sums;
}

/* A gather, in which the indices that added nothing find a slice of zeros at the end. */
static void derive_scatter(const dg_derivation *d, dg_value *gradients) {
    dg_builder *b = d->builder;
    const dg_attrs along = {.axis = d->attrs->axis};
    const double length = (double)d->attrs->size[0];
    dg_value indices = dg_converted(b, d->operands[1], DG_INT64);
    if (d->attrs->wrap) {
        const dg_value behind =
            dg_masked(b, dg_number(b, DG_INT64, length), dg_with_number(b, DG_OP_GE, indices, 0), 0);
        indices = dg_binary(b, DG_OP_ADD, indices, behind);
    }
    indices = dg_masked(b, dg_with_number(b, DG_OP_MINIMUM, indices, length),
                        dg_with_number(b, DG_OP_LT, indices, 0), length);
    const dg_layout end = slice_of(&d->inputs[0], along.axis, 0, 1);
    const dg_value padded = dg_op_of(b, DG_OP_CAT, &along, 2, (dg_value[]){d->gradient, dg_zeros(b, &end)});
    gradients[0] = dg_op_of(b, DG_OP_GATHER, &along, 2, (dg_value[]){padded, indices});
}

/* As in torch, a value that a later one replaces gets the gradient too. */
static void derive_put(const dg_derivation *d, dg_value *gradients) {
    dg_builder *b = d->builder;
    const dg_attrs along = {.axis = d->attrs->axis, .wrap = d->attrs->wrap};
    if (d->wanted[0] && d->attrs->accumulates)
        gradients[0] = d->gradient;
    else if (d->wanted[0])
        gradients[0] = dg_op_of(b, DG_OP_PUT, &along, 3,
                                (dg_value[]){d->gradient, d->operands[1], dg_zeros(b, &d->inputs[2])});
    if (d->wanted[2])
        gradients[2] = dg_op_of(b, DG_OP_GATHER, &along, 2, (dg_value[]){d->gradient, d->operands[1]});
}

static void derive_cat(const dg_derivation *d, dg_value *gradients) {
    const dg_layout whole = dg_shape_of(d->builder, d->gradient);
    const int64_t axis = d->attrs->axis;
    for (int64_t i = 0, start = 0; i < d->count; start += d->inputs[i++].shape[axis]) {
        const dg_layout part = slice_of(&whole, axis, start, d->inputs[i].shape[axis]);
        if (d->wanted[i])
            gradients[i] = dg_picked(d->builder, d->gradient, &part);
    }
}

static void derive_structure(const dg_derivation *d, dg_value *gradients) {
    dg_builder *b = d->builder;
    if (d->op == DG_OP_VIEW) {
        gradients[0] = dg_unpicked(b, DG_ABSENT, d->gradient, d->picks, &d->inputs[0]);
        return;
    }
    if (d->wanted[1])
        gradients[1] = dg_picked(b, d->gradient, d->picks);
    if (d->wanted[0])
        gradients[0] = dg_updated(b, d->gradient, dg_zeros(b, d->picks), d->picks);
}

static dg_derivative_rule *const rules[DG_NUM_FAMILIES] = {
    [DG_FAMILY_ELEMENTWISE] = dg_derive_elementwise,
    [DG_FAMILY_REDUCE] = derive_reduce,
    [DG_FAMILY_SCAN] = derive_scan,
    [DG_FAMILY_SOFTMAX] = derive_softmax,
    [DG_FAMILY_NORM] = derive_norm,
    [DG_FAMILY_MATMUL] = derive_matmul,
    [DG_FAMILY_CONV] = dg_derive_conv,
    [DG_FAMILY_ATTENTION] = derive_attention,
    [DG_FAMILY_POOL] = dg_derive_pool,
    [DG_FAMILY_RESIZE] = dg_derive_resize,
    [DG_FAMILY_GATHER] = derive_gather,
    [DG_FAMILY_SCATTER] = derive_scatter,
    [DG_FAMILY_PUT] = derive_put,
    [DG_FAMILY_CAT] = derive_cat,
    [DG_FAMILY_STRUCTURE] = derive_structure,
};

bool dg_has_derivative(dg_op op, int operand) {
    if (dg_is_elementwise(op))
        return dg_elementwise_reads(op, operand) != DG_ABSENT;
    return !(dg_ops[op].flags & DG_GRAPH_ONLY) || op == DG_OP_VIEW || op == DG_OP_UPDATE;
}

unsigned dg_reads(dg_op op, int operand) {
    switch (dg_ops[op].family) {
    case DG_FAMILY_ELEMENTWISE:
        return (unsigned)dg_max(0, dg_elementwise_reads(op, operand));
    case DG_FAMILY_REDUCE:
        return dg_ops[op].flags & DG_SELECTS ? 1 | DG_READS_RESULT : 0;
    case DG_FAMILY_SOFTMAX:
        return DG_READS_RESULT;
    case DG_FAMILY_NORM:
        return 1;
    case DG_FAMILY_POOL:
        return op == DG_OP_MAX_POOL2D;
    case DG_FAMILY_MATMUL:
    case DG_FAMILY_CONV:
    case DG_FAMILY_GATHER:
    case DG_FAMILY_SCATTER:
        return 1U << (1 - operand);
    case DG_FAMILY_PUT:
        return 1U << 1;
    case DG_FAMILY_ATTENTION:
        return (DG_READS_RESULT - 1) & ~(operand == 2 ? 1U << 2 : 0);
    default:
        return 0;
    }
}

void dg_derive(dg_derivation d, dg_value *gradients) {
    dg_builder *b = d.builder;
    const dg_family family = dg_ops[d.op].family;
    if (family != DG_FAMILY_ELEMENTWISE && family != DG_FAMILY_STRUCTURE) {
        dg_layout result;
        if (dg_infer(d.op, d.attrs, d.count, d.inputs, &result, b->error) != DG_OK)
            d.gradient = d.result = DG_NO_VALUE;
        d.gradient = dg_picked(b, d.gradient, &result);
        d.result = dg_picked(b, d.result, &result);
    }
    if (dg_is_product(d.op) && d.attrs->widens)
        d.gradient = dg_converted(b, d.gradient, d.inputs[0].dtype); /* it is a factor of the same products */
    for (int i = 0; i < d.count; i++)
        gradients[i] = d.wanted[i] ? DG_NO_VALUE : DG_ABSENT;
    if (d.gradient == DG_NO_VALUE)
        return;
    rules[family](&d, gradients);
    for (int i = 0; i < d.count; i++)
        gradients[i] = dg_conformed(b, gradients[i], &d.inputs[i]);
}
