/* The rules of convolution, pooling and resizing. They work on [N, H, W, C], which is how images lie in a
 * program, so that the permutations at either end cost nothing there. */
#include "ops/derivatives.h"

/* Columns of patches in one product. It bounds their memory, at the input's size if it has more channels. */
enum { MOST_COLUMNS = 512, MOST_TAPS = 64 };

static dg_value channels_last(dg_builder *b, dg_value image) {
    return DG_PERMUTED(b, image, 0, 2, 3, 1);
}

static dg_value channels_first(dg_builder *b, dg_value image) {
    return DG_PERMUTED(b, image, 0, 3, 1, 2);
}

/* Along spatial axis i, adds each slice of `image` to the input's slice that `places` names for it. */
static dg_value add_at(const dg_derivation *d, dg_value image, int i, dg_value places) {
    const dg_layout shape = dg_shape_of(d->builder, image);
    const dg_attrs attrs = {.axis = 1 + i, .size = {d->inputs[0].shape[2 + i]}};
    const dg_value indices = dg_laid_along(d->builder, places, 1 + i, &shape);
    return dg_op_of(d->builder, DG_OP_SCATTER_ADD, &attrs, 2, (dg_value[]){image, indices});
}

/* The same for slices that each go to several places, with weights. Both are [slices, taps]. */
static dg_value spread(const dg_derivation *d, dg_value image, int i, dg_value places, dg_value weights) {
    dg_builder *b = d->builder;
    dg_layout shape = dg_shape_of(b, image);
    const dg_layout table = dg_shape_of(b, places);
    const int64_t slices = table.shape[0], taps = table.shape[1];
    image = DG_RESHAPED(b, image, shape.shape[0] * (i ? shape.shape[1] : 1), slices, 1,
                        shape.shape[3] * (i ? 1 : shape.shape[2]));
    image = dg_binary(b, DG_OP_MUL, image, DG_RESHAPED(b, dg_stretched(b, weights, &table), slices, taps, 1));
    shape.shape[1 + i] *= taps;
    return add_at(d, dg_with_shape(b, image, 4, shape.shape), i, places);
}

/* Where each of `count` windows starts along spatial axis i, as a column. */
static dg_value window_starts(const dg_derivation *d, int i, int64_t count) {
    return DG_RESHAPED(d->builder, dg_ramp(d->builder, count, -d->attrs->padding[i], d->attrs->stride[i]),
                       count, 1);
}

/* [count, size]. Those in the padding are out of range. */
static dg_value window_places(const dg_derivation *d, int i, int64_t count, int64_t size) {
    dg_builder *b = d->builder;
    return dg_binary(b, DG_OP_ADD, window_starts(d, i, count), dg_ramp(b, size, 0, d->attrs->dilation[i]));
}

/* ---- Convolution ---- */

typedef struct {
    const dg_derivation *d;
    dg_builder *b;
    int64_t batch, groups;
    int64_t inputs, outputs;        /* channels in a group */
    const int64_t *kernel, *result; /* height and width */
    int64_t pixels;                 /* of all the results */
} convolution;

/* [N, H, W, groups * width] as [groups, pixels, width]. */
static dg_value as_matrices(const convolution *c, dg_value image, int64_t width) {
    return DG_PERMUTED(c->b, DG_RESHAPED(c->b, image, c->pixels, c->groups, width), 1, 0, 2);
}

/* With a stride of 1, the transpose is a convolution with the filters mirrored and their channels swapped. */
static dg_value convolve_back(const convolution *c, const dg_attrs *attrs) {
    dg_builder *b = c->b;
    const int64_t taps = c->kernel[0] * c->kernel[1];
    dg_value filters = DG_RESHAPED(b, c->d->operands[1], c->groups, c->outputs, c->inputs, taps);
    filters = dg_reversed(b, DG_PERMUTED(b, filters, 0, 2, 1, 3), 3);
    filters = DG_RESHAPED(b, filters, c->groups * c->inputs, c->outputs, c->kernel[0], c->kernel[1]);
    return dg_op_of(b, DG_OP_CONV2D, attrs, 2, (dg_value[]){c->d->gradient, filters});
}

/* Otherwise it is the transposed convolution, padded to the pixels that no window reached. */
static dg_value spread_back(const convolution *c) {
    const dg_derivation *d = c->d;
    dg_attrs attrs = *d->attrs;
    attrs.widens = attrs.direct = false;
    for (int i = 0; i < 2; i++)
        attrs.size[i] =
            (d->inputs[0].shape[2 + i] + 2 * attrs.padding[i] - attrs.dilation[i] * (c->kernel[i] - 1) - 1) %
            attrs.stride[i];
    return dg_op_of(c->b, DG_OP_CONV_TRANSPOSE2D, &attrs, 2, (dg_value[]){d->gradient, d->operands[1]});
}

static dg_value input_gradient(const convolution *c) {
    dg_attrs back = *c->d->attrs;
    back.widens = false;
    for (int i = 0; i < 2; i++) {
        back.padding[i] = back.dilation[i] * (c->kernel[i] - 1) - back.padding[i];
        if (back.stride[i] != 1 || back.padding[i] < 0)
            return spread_back(c);
    }
    return convolve_back(c, &back);
}

static dg_value padded_input(const convolution *c) {
    const dg_value image = channels_last(c->b, c->d->operands[0]);
    const int64_t *padding = c->d->attrs->padding;
    if (!padding[0] && !padding[1])
        return image;
    const dg_layout shape = dg_shape_of(c->b, image);
    dg_layout padded = shape;
    for (int i = 0; i < 2; i++)
        padded.shape[1 + i] += 2 * padding[i];
    dg_layout inside = dg_row_major(&padded);
    for (int i = 0; i < 2; i++) {
        inside.shape[1 + i] = shape.shape[1 + i];
        inside.offset += padding[i] * inside.strides[1 + i];
    }
    return dg_updated(c->b, dg_zeros(c->b, &padded), image, &inside);
}

/* What one tap of the filters saw, for every pixel: [N, H, W, groups, inputs]. */
static dg_value seen_by_tap(const convolution *c, dg_value padded, int64_t tap) {
    const dg_attrs *attrs = c->d->attrs;
    const dg_layout image = dg_shape_of(c->b, padded);
    const int64_t *strides = image.strides;
    const dg_layout picks = {
        .rank = 5,
        .offset = tap / c->kernel[1] * attrs->dilation[0] * strides[1] +
                  tap % c->kernel[1] * attrs->dilation[1] * strides[2],
        .shape = {c->batch, c->result[0], c->result[1], c->groups, c->inputs},
        .strides = {strides[0], attrs->stride[0] * strides[1], attrs->stride[1] * strides[2], c->inputs, 1}};
    return dg_picked(c->b, padded, &picks);
}

/* The gradient's transpose times the patches, a few taps at a time. */
static dg_value filter_gradient(const convolution *c) {
    dg_builder *b = c->b;
    const dg_value padded = padded_input(c);
    const dg_value g = dg_transposed(b, as_matrices(c, channels_last(b, c->d->gradient), c->outputs));
    const int64_t taps = c->kernel[0] * c->kernel[1];
    const int64_t at_once = dg_max(1, dg_min(MOST_TAPS, MOST_COLUMNS / (c->groups * c->inputs)));
    dg_value parts[2] = {DG_ABSENT};
    for (int64_t first = 0; first < taps; first += at_once) {
        dg_value seen[MOST_TAPS];
        const int count = (int)dg_min(at_once, taps - first);
        for (int i = 0; i < count; i++)
            seen[i] = seen_by_tap(c, padded, first + i);
        const dg_value patches = dg_op_of(b, DG_OP_CAT, &(dg_attrs){.axis = 4}, count, seen);
        parts[1] = dg_product(b, g, as_matrices(c, patches, count * c->inputs));
        parts[0] = first ? dg_op_of(b, DG_OP_CAT, &(dg_attrs){.axis = 2}, 2, parts) : parts[1];
    }
    return channels_first(
        b, DG_RESHAPED(b, parts[0], c->groups * c->outputs, c->kernel[0], c->kernel[1], c->inputs));
}

static convolution convolution_of(const dg_derivation *d, const dg_layout *result) {
    const int64_t *filters = d->inputs[1].shape;
    return (convolution){.d = d,
                         .b = d->builder,
                         .batch = result->shape[0],
                         .groups = d->attrs->groups,
                         .inputs = filters[1],
                         .outputs = filters[0] / d->attrs->groups,
                         .kernel = &filters[2],
                         .result = &result->shape[2],
                         .pixels = result->shape[0] * result->shape[2] * result->shape[3]};
}

/* Its input is to it what the gradient is to a convolution, and the other way round. */
static dg_value gradient_through_transpose(const dg_derivation *d, int operand) {
    if (operand == 0) {
        dg_attrs attrs = *d->attrs;
        attrs.widens = attrs.size[0] = attrs.size[1] = 0;
        return dg_op_of(d->builder, DG_OP_CONV2D, &attrs, 2, (dg_value[]){d->gradient, d->operands[1]});
    }
    dg_derivation swapped = *d;
    swapped.operands[0] = d->gradient;
    swapped.gradient = d->operands[0];
    const convolution c = convolution_of(&swapped, &d->inputs[0]);
    return filter_gradient(&c);
}

void dg_derive_conv(const dg_derivation *d, dg_value *gradients) {
    const dg_layout result = dg_shape_of(d->builder, d->gradient);
    const convolution c = convolution_of(d, &result);
    for (int i = 0; i < 2; i++) {
        if (!d->wanted[i])
            continue;
        if (dg_numel(&result) == 0)
            gradients[i] = dg_zeros(c.b, &d->inputs[i]);
        else if (d->op == DG_OP_CONV_TRANSPOSE2D)
            gradients[i] = gradient_through_transpose(d, i);
        else
            gradients[i] = i == 0 ? input_gradient(&c) : filter_gradient(&c);
    }
}

/* ---- Pooling ---- */

static dg_value to_maxima(const dg_derivation *d, const dg_layout *result) {
    dg_builder *b = d->builder;
    const int64_t *input = d->inputs[0].shape;
    dg_value operands[2] = {d->gradient, dg_op_of(b, DG_OP_ARGMAX_POOL2D, d->attrs, 1, d->operands)};
    for (int i = 0; i < 2; i++)
        operands[i] = DG_RESHAPED(b, channels_last(b, operands[i]), input[0],
                                  result->shape[2] * result->shape[3], input[1]);
    const dg_attrs attrs = {.axis = 1, .size = {input[2] * input[3]}};
    return DG_RESHAPED(b, dg_op_of(b, DG_OP_SCATTER_ADD, &attrs, 2, operands), input[0], input[2], input[3],
                       input[1]);
}

/* How many taps each window averages along spatial axis i, as a column. */
static dg_value window_lengths(const dg_derivation *d, int i, int64_t count) {
    dg_builder *b = d->builder;
    const int64_t counted = d->attrs->count_padding ? d->attrs->padding[i] : 0;
    const dg_value starts = window_starts(d, i, count);
    const dg_value ends = dg_with_number(b, DG_OP_ADD, starts, (double)d->attrs->size[i]);
    return dg_binary(b, DG_OP_SUB,
                     dg_with_number(b, DG_OP_MINIMUM, ends, (double)(d->inputs[0].shape[2 + i] + counted)),
                     dg_with_number(b, DG_OP_MAXIMUM, starts, (double)-counted));
}

/* An average, like a resize, is one linear map down the image and another across it. */
static dg_value to_averaged(const dg_derivation *d, const dg_layout *result) {
    dg_builder *b = d->builder;
    dg_value g = dg_widened(b, channels_last(b, d->gradient));
    for (int i = 0; i < 2; i++) {
        const int64_t count = result->shape[2 + i];
        const dg_value lengths = dg_converted(b, window_lengths(d, i, count), dg_shape_of(b, g).dtype);
        g = spread(d, g, i, window_places(d, i, count, d->attrs->size[i]),
                   dg_unary(b, DG_OP_RECIPROCAL, lengths));
    }
    return g;
}

void dg_derive_pool(const dg_derivation *d, dg_value *gradients) {
    const dg_layout result = dg_shape_of(d->builder, d->gradient);
    gradients[0] =
        channels_first(d->builder, (d->op == DG_OP_MAX_POOL2D ? to_maxima : to_averaged)(d, &result));
}

/* ---- Resizing ---- */

/* Where each result pixel lies along spatial axis i of the input, as a column. Resizing a ramp gives that
 * with the kernel's own rounding. */
static dg_value source_positions(const dg_derivation *d, int i, dg_dtype dtype) {
    dg_builder *b = d->builder;
    const int64_t side = d->inputs[0].shape[2 + i];
    dg_attrs attrs = *d->attrs;
    attrs.size[1 - i] = 1;
    attrs.step[1 - i] = 0;
    const dg_value ramp =
        DG_RESHAPED(b, dg_converted(b, dg_ramp(b, side, 0, 1), dtype), 1, 1, i ? 1 : side, i ? side : 1);
    return DG_RESHAPED(b, dg_op_of(b, d->op, &attrs, 1, &ramp), attrs.size[i], 1);
}

static dg_value to_neighbours(const dg_derivation *d, dg_value g, int i, dg_value positions) {
    dg_builder *b = d->builder;
    const dg_value neighbours =
        dg_binary(b, DG_OP_ADD, dg_unary(b, DG_OP_FLOOR, positions), dg_ramp(b, 2, 0, 1));
    const dg_value distances = dg_unary(b, DG_OP_ABS, dg_binary(b, DG_OP_SUB, neighbours, positions));
    const dg_value places = dg_with_number(b, DG_OP_MINIMUM, dg_converted(b, neighbours, DG_INT64),
                                           (double)(d->inputs[0].shape[2 + i] - 1));
    return spread(d, g, i, places, dg_with_number(b, DG_OP_ADD, dg_unary(b, DG_OP_NEG, distances), 1));
}

void dg_derive_resize(const dg_derivation *d, dg_value *gradients) {
    dg_builder *b = d->builder;
    dg_value g = dg_widened(b, channels_last(b, d->gradient));
    for (int i = 0; i < 2; i++) {
        const dg_value positions = source_positions(d, i, dg_shape_of(b, g).dtype);
        g = d->op == DG_OP_NEAREST ? add_at(d, g, i, dg_converted(b, positions, DG_INT64))
                                   : to_neighbours(d, g, i, positions);
    }
    gradients[0] = channels_first(b, g);
}
