"""The cases of the op harness. Each has a reference in torch, which the harness runs in float64 or int64."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as TF
from helpers import DTYPES, FLOATS, INTEGERS

import dsgraph as dg
from dsgraph import _C
from dsgraph.nn import functional as F

NUMBERS = (*INTEGERS, *FLOATS)
BITS = ("bool", *INTEGERS)
WIDTHS = (1, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33, 65)
"""Around every vector width, and twice that."""


@dataclass(frozen=True)
class Case:
    ours: Callable
    reference: Callable
    operands: tuple
    """Shapes, to be filled with values of the dtype under test, or functions that make a whole operand."""
    dtypes: tuple = FLOATS
    ulps: float = 0
    """The error allowed, in units of the working precision, relative to the result or to `scale`."""
    scale: Callable | None = None
    """For each element, the size of the terms that were added up to make it."""
    spread: float = 1
    """Of the random floats."""


CASES = defaultdict(list)


def add(op, *args, **kwargs):
    CASES[op].append(Case(*args, **kwargs))


def applied(op, **attributes):
    return lambda *operands: _C.apply(op, operands, **attributes)


def of_sizes(function):
    return lambda *operands: function(*(x.abs() for x in operands))


def at_least_one(function):
    return lambda *operands: function(*operands).abs() + 1


# ---- Elementwise: name, reference, arity, dtypes, ulps, and the scale of the error if not the result ----

ELEMENTWISE = [
    ("neg", torch.neg, 1, NUMBERS, 0),
    ("abs", torch.abs, 1, NUMBERS, 0),
    ("round", torch.round, 1, NUMBERS, 0),
    ("floor", torch.floor, 1, NUMBERS, 0),
    ("ceil", torch.ceil, 1, NUMBERS, 0),
    ("sign", torch.sign, 1, NUMBERS, 0),
    ("relu", torch.relu, 1, NUMBERS, 0),
    ("square", torch.square, 1, FLOATS, 1),
    ("cube", lambda x: x**3, 1, FLOATS, 2),
    ("reciprocal", torch.reciprocal, 1, FLOATS, 1),
    ("exp", torch.exp, 1, FLOATS, 2),
    ("log", torch.log, 1, FLOATS, 2),
    ("log1p", torch.log1p, 1, FLOATS, 2),
    ("expm1", torch.expm1, 1, FLOATS, 2),
    ("sqrt", torch.sqrt, 1, FLOATS, 1),
    ("rsqrt", torch.rsqrt, 1, FLOATS, 2),
    ("sin", torch.sin, 1, FLOATS, 2),
    ("cos", torch.cos, 1, FLOATS, 2),
    ("tanh", torch.tanh, 1, FLOATS, 2),
    ("erf", torch.erf, 1, FLOATS, 2),
    ("sigmoid", torch.sigmoid, 1, FLOATS, 3),
    ("silu", TF.silu, 1, FLOATS, 3),
    ("gelu", lambda x: x / 2 * (1 + torch.erf(x / math.sqrt(2))), 1, FLOATS, 2, torch.abs),
    ("gelu_tanh", partial(TF.gelu, approximate="tanh"), 1, FLOATS, 2, torch.abs),
    ("hardsigmoid", TF.hardsigmoid, 1, FLOATS, 2),
    ("hardswish", TF.hardswish, 1, FLOATS, 2),
    ("add", torch.add, 2, NUMBERS, 1),
    ("sub", torch.sub, 2, NUMBERS, 1),
    ("mul", torch.mul, 2, DTYPES, 1),
    ("div", torch.div, 2, FLOATS, 1),
    ("floor_divide", torch.floor_divide, 2, NUMBERS, 1),
    ("trunc_divide", partial(torch.div, rounding_mode="trunc"), 2, NUMBERS, 1),
    ("remainder", torch.remainder, 2, NUMBERS, 1),
    ("pow", torch.pow, 2, NUMBERS, 2),
    ("gate", lambda a, b: torch.where(a <= 0, 0, b), 2, FLOATS, 0),
    ("prelu", lambda a, b: torch.where(a > 0, a, a * b), 2, FLOATS, 1),
    ("clamp", torch.clamp, 3, FLOATS, 0),
    ("maximum", torch.maximum, 2, DTYPES, 0),
    ("minimum", torch.minimum, 2, DTYPES, 0),
    *((name, getattr(torch, name), 2, DTYPES, 0) for name in ("eq", "ne", "lt", "le", "gt", "ge")),
    *((f"bitwise_{name}", getattr(torch, f"bitwise_{name}"), 2, BITS, 0) for name in ("and", "or", "xor")),
]

PUBLIC_UNARY = {
    name: reference for name, reference, arity, *_ in ELEMENTWISE if arity == 1 and name in dg.__all__
}
"""Their rows also give the cases for their gradients and their lowering rules."""

for name, reference, arity, dtypes, *error in ELEMENTWISE:
    for shape in [(), (0, 3), (3, 2, 7), (70, 1000), *((width,) for width in WIDTHS[1::2])]:
        add(name, applied(name), reference, (shape,) * arity, dtypes, *error, spread=4)
    if arity == 2:
        add(name, applied(name), reference, ((5, 1, 17), (3, 1)), dtypes, *error, spread=4)


def mask(*shape):
    return lambda: torch.rand(shape) < 0.6


for shape in [(), (0,), (33,), (40, 1001)]:
    add("where", dg.where, torch.where, (mask(*shape), shape, shape[-1:]), DTYPES)
    for target in ("bool", "int8", "int32", "int64", *FLOATS):
        others = tuple(dtype for dtype in DTYPES if dtype != target)
        add(
            "cast",
            lambda x, target=target: x.to(getattr(dg, target)),
            lambda x, target=target: x.to(getattr(torch, target)),
            (shape,),
            # Out of range, a float's conversion to an integer is not defined.
            tuple(dtype for dtype in others if target not in INTEGERS or dtype not in FLOATS),
            spread=100,
        )

# ---- Along axes ----

REDUCED = [((width,), 0) for width in WIDTHS] + [
    ((3, 17, 33), 1), ((3, 17, 33), (0, 2)), ((2, 300, 300), 1), ((300, 300), None), ((5, 0, 3), 0),
    ((4, 1), 1), ((3, 700, 16), 1), ((2, 20000), 1),
]  # fmt: skip

for shape, dim in [*REDUCED, ((5, 0, 3), 1)]:
    total, mean = partial(torch.sum, dim=dim), partial(torch.mean, dim=dim)
    add("sum", partial(dg.sum, dim=dim), total, (shape,), NUMBERS, 4, of_sizes(total))
    add("mean", partial(dg.mean, dim=dim), mean, (shape,), FLOATS, 4, of_sizes(mean))
for shape, dim in REDUCED:
    add(
        "amax",
        partial(dg.amax, dim=dim),
        partial(torch.amax, dim=() if dim is None else dim),
        (shape,),
        DTYPES,
    )
    add(
        "amin",
        partial(dg.amin, dim=dim),
        partial(torch.amin, dim=() if dim is None else dim),
        (shape,),
        DTYPES,
    )
    if not isinstance(dim, tuple):
        add("argmax", partial(dg.argmax, dim=dim), partial(torch.argmax, dim=dim), (shape,), NUMBERS)
    if isinstance(dim, int):
        scan = partial(torch.cumsum, dim=dim)
        add("cumsum", partial(dg.cumsum, dim=dim), scan, (shape,), NUMBERS, 2, of_sizes(scan))
        add("softmax", partial(dg.softmax, dim=dim), partial(torch.softmax, dim=dim), (shape,), FLOATS, 12)
        reference = partial(torch.log_softmax, dim=dim)
        add(
            "log_softmax",
            applied("log_softmax", axis=dim),
            reference,
            (shape,),
            FLOATS,
            4,
            at_least_one(reference),
        )


for shape in [*((3, width) for width in WIDTHS[1:]), (0, 8), (130, 384), (2, 5000), (1, 40000)]:
    reference = partial(TF.layer_norm, normalized_shape=shape[1:])
    add(
        "layer_norm",
        applied("layer_norm", axis=1, eps=1e-5),
        reference,
        (shape,),
        FLOATS,
        16,
        at_least_one(reference),
    )
for shape, axis in [
    *(((3, width), 1) for width in WIDTHS[1:]),
    ((0, 8), 1),
    ((130, 384), 1),
    ((1, 40000), 1),
    ((2, 3, 5, 16), 3),
    ((2, 3, 5, 7), 2),
]:
    reference = partial(TF.rms_norm, normalized_shape=shape[axis:], eps=1e-5)
    add("rms_norm", applied("rms_norm", axis=axis, eps=1e-5), reference, (shape,), FLOATS, 8)
for shape, groups in [
    ((2, 6, 5, 7), 3),
    ((1, 34, 13, 11), 2),
    ((3, 64, 20, 20), 32),
    ((2, 24, 48, 48), 4),
    ((1, 3, 100, 100), 3),
    ((2, 8, 9), 1),
    ((0, 4, 3), 2),
    ((5, 8), 2),
]:

    def reference(x, groups=groups):
        rows = x.reshape(x.shape[0], groups, math.prod(x.shape[1:]) // groups)
        return TF.layer_norm(rows, rows.shape[2:]).reshape(x.shape)

    add(
        "group_norm",
        applied("group_norm", groups=groups, eps=1e-5),
        reference,
        (shape,),
        FLOATS,
        16,
        at_least_one(reference),
    )

for op, function, reference in [
    (
        "layer_norm",
        partial(F.layer_norm, normalized_shape=(40,)),
        partial(TF.layer_norm, normalized_shape=(40,)),
    ),
    ("group_norm", partial(F.group_norm, num_groups=2), partial(TF.group_norm, num_groups=2)),
]:
    add(op, function, reference, ((3, 8, 40),), FLOATS, 16, at_least_one(reference))

# ---- Products ----

SIZES = [(m, k, n) for m, k, n in zip(WIDTHS, WIDTHS[::-1], WIDTHS[5:] + WIDTHS[:5], strict=True)]
SIZES += [
    (1, 300, 700),
    (2, 64, 2100),
    (3, 33, 19),
    (8, 130, 2500),
    (16, 384, 200),
    (49, 512, 100),
    (200, 70, 300),
    (1, 70, 4200),
    (900, 20, 37),
]
SIZES += [(0, 4, 5), (4, 0, 5), (20, 0, 40), (1, 1, 1), (60, 4000, 40), (35, 33001, 67), (3, 70000, 3)]
for m, k, n in SIZES:
    add("matmul", dg.matmul, torch.matmul, ((m, k), (k, n)), FLOATS, 8, of_sizes(torch.matmul))
    add("matmul", F.linear, TF.linear, ((m, k), (n, k)), FLOATS, 8, of_sizes(TF.linear))
for shapes in [((2, 3, 5, 9), (3, 9, 17)), ((4, 1, 40), (4, 40, 33)), ((3, 50, 20), (3, 20, 50))]:
    add("matmul", dg.matmul, torch.matmul, shapes, FLOATS, 8, of_sizes(torch.matmul))


def all_bytes(*shape):
    return lambda: torch.randint(-128, 128, shape, dtype=torch.int8)


def filled(value, *shape):
    return lambda: torch.full(shape, value, dtype=torch.int8)


def byte_product(a, b):
    return (a.double() @ b.double()).int()


for m, k, n in SIZES:
    add("matmul", applied("matmul"), byte_product, (all_bytes(m, k), all_bytes(k, n)), ("int8",))
    add(
        "matmul",
        lambda a, b: _C.widened_matmul(a, b.T),
        lambda a, b: byte_product(a, b.T),
        (all_bytes(m, k), all_bytes(n, k)),
        ("int8",),
    )
for left, right in [(-128, -128), (127, -128), (-128, 127)]:  # a sum of two such products overflows int16
    add(
        "matmul", applied("matmul"), byte_product, (filled(left, 9, 4100), filled(right, 4100, 40)), ("int8",)
    )


def add_with_cast_weight(op, ours, reference, shapes, position, scale=None):
    """The weight is stored in one dtype and cast to the other operand's. The cases take turns at dtypes."""
    pairs = [
        ("bfloat16", "float32"),
        ("bfloat16", "int8"),
        ("float32", "int8"),
        ("float16", "float32"),
        ("float32", "bfloat16"),
    ]
    name, stored = pairs[position % len(pairs)]

    def weight():
        return (
            all_bytes(*shapes[1])() if stored == "int8" else torch.randn(shapes[1]).to(getattr(torch, stored))
        )

    def with_cast(function):
        return lambda x, w: function(x, w.to(getattr(torch, name)).double())

    ulps, scale = (40, scale) if scale else (8, of_sizes(reference))
    add(
        op,
        lambda x, w: ours(x, w.to(x.dtype)),
        with_cast(reference),
        (shapes[0], weight),
        (name,),
        ulps,
        with_cast(scale),
    )


for position, (m, k, n) in enumerate(SIZES):
    add_with_cast_weight("matmul", F.linear, TF.linear, ((m, k), (n, k)), position)
    add_with_cast_weight("matmul", dg.matmul, torch.matmul, ((m, k), (k, n)), position + 1)

CONVOLUTIONS = [
    ((2, 3, 17, 40), (5, 3, 3, 3), {"padding": 1}),
    ((1, 3, 37, 90), (20, 3, 7, 7), {"padding": 3, "stride": 2}),
    ((1, 4, 9, 120), (8, 4, 2, 5), {"padding": (0, 4), "stride": (1, 3), "dilation": (3, 2)}),
    ((2, 70, 9, 9), (33, 70, 3, 3), {"stride": 2, "padding": 1}),
    ((1, 17, 20, 21), (33, 17, 1, 1), {}),
    ((1, 130, 3, 3), (200, 130, 1, 1), {}),
    ((2, 16, 8, 8), (24, 16, 1, 1), {"stride": 2}),
    ((2, 12, 15, 15), (18, 4, 1, 1), {"groups": 3}),
    ((2, 36, 7, 6), (10, 18, 3, 2), {"groups": 2, "padding": 2}),
    ((1, 3, 8, 8), (6, 1, 3, 3), {"groups": 3}),
    ((0, 3, 8, 8), (6, 3, 3, 3), {}),
    ((2, 37, 1, 1), (43, 37, 1, 1), {}),
    ((2, 2, 21, 230), (41, 2, 3, 4), {"padding": (3, 9), "stride": 2, "dilation": (2, 1)}),
    ((1, 38, 20, 23), (26, 19, 3, 3), {"groups": 2, "padding": 1}),
    ((1, 5, 1, 700), (16, 5, 1, 3), {"stride": (1, 4)}),
    ((1, 9, 40, 30), (17, 9, 1, 1), {}),
    ((1, 203, 7, 7), (203, 1, 5, 5), {"groups": 203, "padding": 2}),
    ((1, 70, 9, 20), (70, 1, 3, 4), {"groups": 70, "padding": 3, "dilation": 2}),
    ((1, 19, 9, 23), (19, 1, 7, 7), {"groups": 19, "padding": 3}),
    ((1, 19, 9, 31), (19, 1, 2, 3), {"groups": 19, "stride": 2}),
    ((1, 40, 14, 14), (200, 40, 1, 1), {}),
    ((1, 2001, 6, 8), (5, 2001, 3, 3), {"stride": 2}),  # deep enough to be made in layers
    *(((2, c, 9, 14), (c, 1, 3, 3), {"groups": c, "padding": 1}) for c in (3, 4, 9, 17, 40)),
    ((1, 24, 30, 31), (24, 1, 5, 5), {"groups": 24, "padding": 2, "stride": 2}),
    ((1, 16, 3, 4), (16, 1, 3, 2), {"groups": 16, "padding": 6, "dilation": 2}),
]
for position, (image, weight, options) in enumerate(CONVOLUTIONS):
    reference = partial(TF.conv2d, **options)
    add_with_cast_weight("conv2d", partial(F.conv2d, **options), reference, (image, weight), position)
    add("conv2d", partial(F.conv2d, **options), reference, (image, weight), FLOATS, 8, of_sizes(reference))

# These take Winograd's way, whose transforms mix a tile's 36 inputs with factors of up to 25.
for image, filters, padding in [
    ((1, 16, 8, 8), 16, 1),
    ((2, 19, 9, 14), 35, 1),
    ((1, 67, 11, 10), 17, 0),
    ((1, 32, 50, 47), 40, 2),
    ((1, 70, 30, 29), 3, 1),
    ((1, 130, 26, 28), 130, 1),
]:
    reference = partial(TF.conv2d, padding=padding)

    def scale(x, weight, reference=reference):
        return TF.max_pool2d(reference(x.abs(), weight.abs()).nan_to_num(), 7, 1, 3)

    add(
        "conv2d",
        partial(F.conv2d, padding=padding),
        reference,
        (image, (filters, image[1], 3, 3)),
        FLOATS,
        40,
        scale,
    )
    shapes = image, (filters, image[1], 3, 3)
    add_with_cast_weight("conv2d", partial(F.conv2d, padding=padding), reference, shapes, filters, scale)

for image, weight, groups, stride, padding, dilation, extra in [
    ((2, 5, 4, 7), (5, 3, 4, 4), 1, 2, 1, 1, 0),
    ((1, 33, 9, 10), (33, 41, 2, 2), 1, 2, 0, 1, 0),
    ((1, 6, 5, 6), (6, 17, 3, 2), 2, (3, 2), (2, 0), (1, 3), (2, 1)),
    ((1, 7, 1, 250), (7, 9, 1, 8), 1, (1, 4), (0, 2), 1, 0),
    ((2, 19, 3, 5), (19, 1, 3, 3), 19, 2, 1, 1, 1),
    ((1, 4, 3, 3), (4, 2, 1, 1), 4, 3, 0, 1, 0),
    ((1, 300, 2, 2), (300, 70, 4, 4), 1, 1, 1, 1, 0),
    ((0, 3, 4, 4), (3, 2, 3, 3), 1, 2, 0, 1, 0),
    ((101, 6, 3, 2), (6, 35, 3, 3), 2, 2, 1, 1, 1),
    ((7, 19, 2, 3), (19, 1, 3, 3), 19, 1, 1, 1, 0),
]:
    options = {"groups": groups, "stride": stride, "padding": padding, "dilation": dilation}
    reference = partial(TF.conv_transpose2d, output_padding=extra, **options)
    ours = applied("conv_transpose2d", size=extra, **options)
    add("conv_transpose2d", ours, reference, (image, weight), FLOATS, 8, of_sizes(reference))
    add_with_cast_weight("conv_transpose2d", ours, reference, (image, weight), image[1])


def attention(q, k, v, attn_mask=None, is_causal=False):
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q @ k.mT / math.sqrt(q.shape[-1])
    if attn_mask is not None:
        scores = scores + (
            torch.where(attn_mask, 0, -math.inf) if attn_mask.dtype is torch.bool else attn_mask
        )
    if is_causal:
        scores = scores.masked_fill(torch.ones(scores.shape[-2:]).triu(1).bool(), -math.inf)
    return scores.softmax(-1).masked_fill((scores == -math.inf).all(-1, keepdim=True), 0) @ v


def mask_with_a_blind_query(queries, keys):
    return lambda: (torch.rand(queries, keys) < 0.6) & (torch.arange(queries) > 0)[:, None]


for batch, heads, kv_heads, queries, keys, depth, width in [
    (1, 1, 1, 1, 1, 1, 1), (2, 4, 2, 17, 33, 8, 9), (1, 3, 3, 33, 7, 17, 16),
    (1, 2, 1, 70, 300, 32, 32), (1, 2, 2, 1, 129, 64, 5), (0, 2, 2, 3, 3, 4, 4), (1, 2, 2, 3, 0, 4, 4),
    (2, 4, 2, 3, 270, 19, 48), (1, 2, 1, 1, 0, 16, 16), (1, 1, 1, 200, 140, 6, 7),
]:  # fmt: skip
    shapes = ((batch, heads, queries, depth), (batch, kv_heads, keys, depth), (batch, kv_heads, keys, width))
    for extra, options in [
        ((), {}),
        ((), {"is_causal": True}),
        ((mask_with_a_blind_query(queries, keys),), {}),
        (((batch, 1, 1, keys),), {}),
    ]:
        add(
            "attention",
            partial(F.scaled_dot_product_attention, enable_gqa=True, **options),
            partial(attention, **options),
            shapes + extra,
            FLOATS,
            16,
            lambda q, k, v, *rest, options=options: attention(q, k, v.abs(), *rest, **options),
        )

# ---- Windows, resizing and data movement ----

for shape in [(2, 3, 9, 11), (1, 17, 8, 8), (1, 33, 40, 41), (0, 2, 7, 7)]:
    for options in [
        {"kernel_size": 2},
        {"kernel_size": 3, "stride": 2, "padding": 1},
        {"kernel_size": (2, 5), "stride": 3, "padding": 1, "ceil_mode": True},
    ]:
        add("max_pool2d", partial(F.max_pool2d, **options), partial(TF.max_pool2d, **options), (shape,))
        for counted in (True, False):
            reference = partial(TF.avg_pool2d, **options, count_include_pad=counted)
            add(
                "avg_pool2d",
                partial(F.avg_pool2d, **options, count_include_pad=counted),
                reference,
                (shape,),
                FLOATS,
                4,
                of_sizes(reference),
            )
    dilated = {"kernel_size": 3, "stride": 1, "padding": 1, "dilation": 2}
    add("max_pool2d", partial(F.max_pool2d, **dilated), partial(TF.max_pool2d, **dilated), (shape,))
    for options in [{"scale_factor": 2}, {"size": (5, 13)}, {"scale_factor": (0.5, 1.75)}]:
        add("nearest", partial(F.interpolate, **options), partial(TF.interpolate, **options), (shape,))
        for corners in (True, False):
            resize = {**options, "mode": "bilinear", "align_corners": corners}
            # A source position is itself rounded, so the error grows with the side and the largest value.
            add(
                "bilinear",
                partial(F.interpolate, **resize),
                partial(TF.interpolate, **resize),
                (shape,),
                FLOATS,
                2 * shape[3],
                lambda x: x.nan_to_num(0, 0, 0).abs().amax((2, 3), keepdim=True),
            )


def add_argmax_pool(shape, prepare=lambda x: x, size=2, stride=2, padding=0, dilation=1, ceil_mode=False):
    options = {"stride": stride, "padding": padding, "dilation": dilation, "ceil_mode": ceil_mode}
    add(
        "argmax_pool2d",
        lambda x: applied("argmax_pool2d", size=size, **options)(prepare(x)),
        lambda x: TF.max_pool2d(prepare(x), size, **options, return_indices=True)[1],
        (shape,),
    )


def with_many_ties(x):
    """Four fifths -inf, a few NaNs, and otherwise 1."""
    return (x > 1).to(x.dtype).log() + (x < 1.75).to(x.dtype) / (x < 1.75).to(x.dtype)


for shape in [(2, 3, 9, 11), (1, 17, 8, 8), (1, 40, 20, 21), (0, 2, 7, 7)]:
    add_argmax_pool(shape)
    add_argmax_pool(shape, size=(2, 5), stride=3, padding=1, ceil_mode=True)
    add_argmax_pool(shape, with_many_ties, size=3, stride=2, padding=1)
    add_argmax_pool(shape, with_many_ties, size=3, stride=1, padding=1, dilation=(2, 3))
add_argmax_pool((1, 16, 2, 2), stride=1, padding=1, dilation=3)  # the window misses the image


def indices(bound, *shape):
    return lambda: torch.randint(bound, shape)


for shape, axis, picked in [
    ((9,), 0, (33,)),
    ((5, 7, 9), 1, (4, 11, 9)),
    ((5, 7, 9), 2, (5, 7, 2)),
    ((5, 3), 0, (0, 3)),
]:
    add(
        "gather",
        applied("gather", axis=axis),
        lambda x, i, axis=axis: x.gather(axis, i),
        (shape, indices(shape[axis], *picked)),
        DTYPES,
    )
add(
    "gather",
    lambda w, i: F.embedding(i, w),
    lambda w, i: TF.embedding(i, w),
    ((50, 65), indices(50, 20, 30)),
    DTYPES,
)


def put_in_order(x, picks, values, axis):
    for position in range(values.shape[axis]):
        slices = (part.narrow(axis, position, 1) for part in (picks.long().expand(values.shape), values))
        x = x.scatter(axis, next(slices) % x.shape[axis], next(slices))
    return x


for shape, axis, picked, count, wrap in [
    ((9,), 0, (33,), 33, True),
    ((5, 7, 9), 1, (5, 4, 9), 4, False),
    ((2, 3, 40, 16), 2, (70, 1), 70, False),
    ((5, 7, 9), 2, (2,), 2, True),
    ((5, 3), 0, (0, 3), 0, False),
]:
    add(
        "put",
        lambda x, i, v, axis=axis, wrap=wrap: applied("put", axis=axis, wrap=wrap)(x, i.expand(v.shape), v),
        partial(put_in_order, axis=axis),
        (
            shape,
            partial(
                torch.randint, -shape[axis] * wrap, shape[axis], picked, dtype=torch.int32 if wrap else None
            ),
            (*shape[:axis], count, *shape[axis + 1 :]),
        ),
        DTYPES,
    )


for dtypes, ulps in ((("float32", "float64"), 8), (INTEGERS, 0)):
    add(
        "put",
        lambda x, i, v: applied("put", axis=1, accumulates=True)(x, i.expand(v.shape), v),
        lambda x, i, v: x.scatter_add(1, i.expand(v.shape), v),
        ((2, 5, 16), indices(5, 9, 1), (2, 9, 16)),
        dtypes,
        ulps,
        lambda x, i, v: x.abs().scatter_add(1, i.expand(v.shape), v.abs()),
    )


def scatter_add(values, picks, axis, size, wrap):
    """Indices that are out of range go to one more row, which is dropped."""
    picks = picks.long().expand(values.shape)
    picks = torch.where(picks < 0, picks + size * wrap, picks)
    picks = picks.masked_fill((picks < 0) | (picks >= size), size)
    sums = values.new_zeros((*values.shape[:axis], size + 1, *values.shape[axis + 1 :]))
    return sums.scatter_add(axis, picks, values).narrow(axis, 0, size)


def stray_indices(bound, shape, dtype):
    """Some negative, some out of range on either side, and a few as far out as the dtype allows."""
    limits = torch.iinfo(dtype)

    def draw():
        picks = torch.randint(-bound - 2, 3 * bound + 2, shape, dtype=dtype)
        picks = torch.where(picks > bound + 1, picks % max(bound, 1), picks)
        return picks.masked_fill(torch.rand(shape) < 0.03, limits.min).masked_fill(
            torch.rand(shape) < 0.03, limits.max
        )

    return draw


for position, (shape, picked, axis, size) in enumerate([
    ((33,), (33,), 0, 9), ((5, 7, 40), (5, 7, 40), 2, 4), ((3, 5, 4, 6), (3, 5, 1, 6), 1, 7),
    ((70, 40), (70, 1), 0, 50), ((300, 130), (300, 1), 0, 6), ((5, 4200), (5, 1), 0, 3),  # embeddings
    ((2, 20, 17), (2, 20, 17), 1, 80), ((1, 400, 72), (1, 400, 72), 1, 900),  # pooling
    ((2, 9, 5, 8), (9, 1, 1), 1, 4), ((2, 3, 11, 3), (11, 1), 2, 6),  # resizing
    ((4, 0, 3), (4, 0, 3), 1, 5), ((4, 2), (4, 2), 0, 0), ((6, 8), (1, 1), 0, 1),
]):  # fmt: skip
    options = {"axis": axis, "size": size, "wrap": position % 2 == 1}
    reference = partial(scatter_add, **options)
    add(
        "scatter_add",
        lambda x, i, options=options: applied("scatter_add", **options)(x, i.expand(x.shape)),
        reference,
        (shape, stray_indices(size, picked, torch.int64 if position % 3 else torch.int32)),
        FLOATS,
        4,
        lambda x, i, reference=reference: reference(x.abs(), i),
    )

for shapes, axis in [
    (((3,), (0,), (17,)), 0),
    (((2, 5, 9), (2, 1, 9)), 1),
    (((40, 33, 7), (40, 33, 30)), 2),
    (((0, 2), (0, 3)), 1),
    (((3, 8),) * 11, 1),
]:
    add(
        "cat",
        lambda *xs, axis=axis: dg.cat(xs, axis),
        lambda *xs, axis=axis: torch.cat(xs, axis),
        shapes,
        DTYPES,
    )
