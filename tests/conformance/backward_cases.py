"""Cases for the rules of backward passes and optimizers. Importing it adds to those of rule_cases.py."""

import torch
import torch.nn.functional as F
from rule_cases import axis, call, case, flag, image, like, maybe, one_of, pair, real, tensor

# ---- Ops that take any values ----


def _slope(*others, **options):
    return call(g := real(), like(g, *g.shape), *others, **options)


case("sigmoid_backward tanh_backward silu_backward", _slope, sums=True)
case("hardsigmoid_backward hardswish_backward", _slope, sums=True)
case("gelu_backward", lambda: _slope(approximate=one_of("none", "tanh")), sums=True)
case("threshold_backward", lambda: _slope(one_of(0, 0, 0.5, -1)))
case("hardtanh_backward", lambda: _slope(one_of(-1, 0), one_of(1, 6)))
case("leaky_relu_backward", lambda: _slope(one_of(0.01, 0.2, 2), False))
case("native_dropout_backward", lambda: call(g := real(), tensor(g.shape, torch.bool), 1.25))
case("lerp.Scalar", lambda: _slope(one_of(0.0, 0.1, 0.5, 0.9, 1.0, 2.0)), sums=True)
case("mse_loss", lambda: _slope(one_of(0, 1, 2)), sums=True)
case(
    "_softmax_backward_data _log_softmax_backward_data",
    lambda: call(g := real(), like(g, *g.shape), axis(g), g.dtype),
    sums=True,
)


@case("mse_loss_backward", sums=True)
def _squared_error():
    x, reduction = real(), one_of(0, 1, 2)
    return call(like(x, *x.shape[: 9 * (not reduction)]), x, like(x, *x.shape), reduction)


@case("slice_backward")
def _slice():
    start, end, step = one_of(0, 1, -3, -20, 9), one_of(-1, 4, 2**62), one_of(1, 1, 2)
    return call(real((3, len(range(7)[start:end:step]), 2)), [3, 7, 2], one_of(1, -2), start, end, step)


case("select_backward", lambda: call(real((3, 2)), [3, 7, 2], one_of(1, -2), one_of(0, 3, -1, -7)))


def _likelihood():
    x = real((one_of(0, 1, 9, 9), 7))
    target = tensor(x.shape[:1], torch.int64, (0, 7))
    return x, target, maybe(like(x, 7, between=(1, 2))), one_of(0, 1, 2), one_of(-100, 3)


case("nll_loss_forward", lambda: call(*_likelihood()), sums=True)


@case("nll_loss_backward", sums=True)
def _likelihood_backward():
    x, *others = _likelihood()
    return call(like(x, *x.shape[: not others[2]]), x, *others, like(x, between=(1, 2)))


# ---- Ops whose operands have to come from a forward pass ----

GRADIENTS = {}
"""For each rule, a function that draws a forward function and its operands."""


def gradient_case(names):
    return lambda draw: GRADIENTS.update(dict.fromkeys((f"{name}.default" for name in names.split()), draw))


def _affine(x, *shape):
    """A CPU's norms also take float32 weights for a half type."""
    dtype = one_of(x.dtype, torch.promote_types(x.dtype, torch.float32))
    return maybe(tensor(shape, dtype)), maybe(tensor(shape, dtype))


@gradient_case("native_layer_norm native_layer_norm_backward")
def _layer_norm():
    x = real(one_of((37,), (5, 7), (2, 3, 4, 5)))
    shape = x.shape[-one_of(1, 2) :]
    return (lambda x, weight, bias: F.layer_norm(x, shape, weight, bias)), x, *_affine(x, *shape)


@gradient_case("native_group_norm native_group_norm_backward")
def _group_norm():
    x, groups = real((one_of(1, 3), 12, *one_of((), (5,), (4, 6)))), one_of(1, 3)
    return (lambda x, weight, bias: F.group_norm(x, groups, weight, bias)), x, *_affine(x, 12)


@gradient_case("native_batch_norm native_batch_norm_backward")
def _batch_norm():
    x, trains = real((one_of(5, 8), 6, *one_of((), (5,), (4, 6)))), flag()
    weights, has_past = _affine(x, 6), flag() or not trains

    def function(x, weight, bias):
        past = [
            torch.full((6,), 1.5, dtype=(x if weight is None else weight).dtype) for _ in range(2 * has_past)
        ]
        return F.batch_norm(x, *past or [None, None], weight, bias, trains), past

    return function, x, *weights


@gradient_case("convolution_backward")
def _convolution():
    rank, groups, is_transposed = one_of(1, 2, 2), one_of(1, 1, 2), one_of(False, False, True)
    channels, filters, side = one_of(2, 6, 70), one_of(2, 16, 24), one_of(3, 4, 9, 17)
    x = real((one_of(1, 2, 9), channels, *[side] * rank))
    sides = (channels, filters // groups) if is_transposed else (filters, channels // groups)
    weight = like(x, *sides, *pair(1, 2, 3)[:rank])
    stride, padding, dilation = (pair(*values)[:rank] for values in ((1, 1, 2), (0, 1, 2), (1, 1, 2)))
    extra = [one_of(0, step - 1) * is_transposed for step in stride]

    def function(x, weight, bias):
        return torch.convolution(x, weight, bias, stride, padding, dilation, is_transposed, extra, groups)

    return function, x, weight, maybe(like(x, filters))


@gradient_case("max_pool2d_with_indices max_pool2d_with_indices_backward")
def _max_pool():
    """Torch's backward pass writes out of bounds for a dilated window that lies wholly in the padding."""
    options = pair(2, 3), pair(1, 2), *one_of((pair(0, 1), 1), (0, pair(1, 2))), flag()
    return (lambda x: F.max_pool2d(x, *options)), image()


@gradient_case("avg_pool2d_backward _adaptive_avg_pool2d_backward upsample_nearest2d_backward")
def _resize():
    sizes = pair(2, 2, 3)
    functions = F.avg_pool2d, F.adaptive_avg_pool2d, lambda x, sizes: F.interpolate(x, scale_factor=sizes)
    return (lambda x: [function(x, sizes) for function in functions]), real((2, 5, 6, one_of(6, 6, 7)))


@gradient_case("embedding_dense_backward")
def _embedding():
    padding = one_of(None, 0, -2)
    return (
        (lambda weight, ids: F.embedding(ids, weight, padding)),
        real((9, 20)),
        tensor((3, 5), torch.int64, (0, 9)),
    )


@gradient_case(
    "_scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_flash_attention_for_cpu_backward"
)
def _attention():
    query, keys, scale = real((2, 3, one_of(1, 5, 20), 8)), one_of(1, 7, 20, 40), one_of(None, 0.1)
    mask = one_of(None, None, tensor((query.shape[2], keys), torch.bool), tensor((2, 1, 1, keys), torch.bool))
    is_causal = mask is None and flag()

    def function(*operands):
        return F.scaled_dot_product_attention(
            *(x.contiguous() for x in operands[:3]), operands[3], 0, is_causal, scale=scale
        )

    return function, query, like(query, 2, 3, keys, 8), like(query, 2, 3, keys, 8), mask
