"""The cases of the op harness. Each has a reference in torch, which the harness runs in float64 or int64."""

import math
from functools import partial

import product_cases as product_cases
import torch
import torch.nn.functional as TF
from case_table import BITS, NUMBERS, WIDTHS, add, applied, at_least_one, mask, of_sizes
from case_table import CASES as CASES
from helpers import DTYPES, FLOATS, INTEGERS

import dsgraph as dg
from dsgraph.nn import functional as F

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
