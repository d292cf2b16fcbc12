"""The shapes of the new tensors that torch's ops give, for symbolic sizes. views.py says how a rule works.

A rule gets Layouts for tensors, and gives a shape, or a list with one for each result. It may leave out later
results, which then must not be used, or end in `...` if theirs are fixed. An op with no rule has its operands
pinned.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from dsgraph._base.symbols import Number, hint_of, pinned
from dsgraph._torch.templates.scalars import Real
from dsgraph._torch.templates.views import Layout, Shape, axis_of, expect, rule_in, spliced

RULES: dict[str, Callable[..., Shape | list[Shape]]] = {}
"""Under an op's name, with or without its overload's."""
_rule = functools.partial(rule_in, RULES)


def _axis(x: Layout, dim: Number) -> int:
    return axis_of(dim, len(x.shape))


def _broadcast(*shapes: Shape) -> Shape:
    result: list[Number] = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            if result[axis] == 1:
                result[axis] = size
            else:
                expect(size == 1 or size == result[axis])
    return tuple(result)


def _fits(shape: Shape, *others: Any) -> Shape:
    """Gives the shape, to which the tensors among the others have to broadcast."""
    expect(_broadcast(shape, *(x.shape for x in others if type(x) is Layout)) == shape)
    return shape


# ---- Elementwise ----


@_rule(
    """where masked_fill floor_divide rsub __lshift__ __rshift__
    _prelu_kernel normal.Tensor_Tensor"""
)
def pointwise(*args: Any, **kwargs: Any) -> Shape:
    return _broadcast(*(x.shape for x in (*args, *kwargs.values()) if type(x) is Layout))


@_rule(
    """clone _to_copy _pin_memory _softmax _safe_softmax _log_softmax cumsum cumprod logcumsumexp tril triu
    roll flip zero zeros_like ones_like empty_like full_like rand_like randn_like randint_like hardswish
    hardsigmoid hardtanh hardshrink softshrink gelu silu mish elu celu leaky_relu softplus threshold
    nan_to_num normal.Tensor_float bernoulli.default
    bernoulli.p isin.Tensor_Scalar isin.Tensor_Tensor bucketize.Tensor"""
)
def _unchanged(x: Layout, *_: Any, **__: Any) -> Shape:
    return x.shape


@_rule("copy fill")
def _filled(x: Layout, source: Any, *_: Any) -> Shape:
    return _fits(x.shape, source)


@_rule("native_dropout sort cummax cummin log_sigmoid_forward")
def _unchanged_pair(x: Layout, *_: Any, **__: Any) -> list[Shape]:
    return [x.shape, x.shape]


@_rule("glu")
def _glu(x: Layout, dim: Number = -1) -> Shape:
    size = x.shape[_axis(x, dim)]
    expect(size % 2 == 0)
    return spliced(x.shape, _axis(x, dim), size // 2)


# ---- From nothing ----


@_rule("zeros ones empty full rand randn")
def _sized(size: Sequence[Number], *_: Any, **__: Any) -> Shape:
    return tuple(size)


@_rule("new_zeros new_ones new_empty new_full")
def _sized_like(x: Layout, size: Sequence[Number], *_: Any, **__: Any) -> Shape:
    return tuple(size)


@_rule("empty_strided new_empty_strided")
def _strided(*args: Any, **_: Any) -> Shape:
    """Only dense strides get this far, and they have to stay so."""
    size, strides = args[-2:]
    step: Number = 1
    for axis in sorted(range(len(size)), key=lambda axis: hint_of(strides[axis])):
        expect(size[axis] == 1 or strides[axis] == step)
        step = step * size[axis]
    return tuple(size)


@_rule("scalar_tensor")
def _scalar(*_: Any, **__: Any) -> Shape:
    return ()


@_rule("arange")
def _arange(*bounds: Any, **_: Any) -> Shape:
    start, end, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    expect(not {float, Real} & set(map(type, bounds)))
    start, end, step = (start, end, step) if step > 0 else (end, start, -step)
    expect(end >= start and step > 0)
    return ((end - start + step - 1) // step,)


@_rule("eye")
def _eye(*sides: Number, **_: Any) -> Shape:
    return sides[0], sides[-1]


# ---- Products ----


@_rule("mm.default bmm.default _int_mm.default")
def _product(a: Layout, b: Layout) -> Shape:
    expect(a.shape[-1] == b.shape[-2] and a.shape[:-2] == b.shape[:-2])
    return *a.shape[:-1], b.shape[-1]


@_rule("mv dot")
def _product_with_vector(a: Layout, b: Layout) -> Shape:
    expect(a.shape[-1] == b.shape[0])
    return a.shape[:-1]


@_rule("addmm.default baddbmm.default addmv")
def _added_product(bias: Layout, a: Layout, b: Layout, **_: Any) -> Shape:
    return _fits((_product_with_vector if len(b.shape) == 1 else _product)(a, b), bias)


def _attention(query: Layout, key: Layout, value: Layout, *args: Any, **kwargs: Any) -> Shape:
    expect(query.shape[0] == key.shape[0] and key.shape[:3] == value.shape[:3])
    expect(query.shape[1] % key.shape[1] == 0 and query.shape[3] == key.shape[3])
    pinned(query.shape[3]), pinned(value.shape[3])  # kernels are chosen by these
    _fits((*query.shape[:3], key.shape[2]), *args, *kwargs.values())
    return *query.shape[:3], value.shape[3]


@_rule("_scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_flash_attention")
def _flash_attention(query: Layout, *args: Any, **kwargs: Any) -> list[Any]:
    return [_attention(query, *args, **kwargs), query.shape[:3], ...]


@_rule("_scaled_dot_product_efficient_attention")
def _efficient_attention(query: Layout, *args: Any, **kwargs: Any) -> list[Any]:
    sums = [(*query.shape[:2], (query.shape[2] + 31) // 32 * 32), ...] if args[3] else []
    return [_attention(query, *args, **kwargs), *sums]


@_rule("_scaled_dot_product_cudnn_attention")
def _cudnn_attention(query: Layout, *args: Any, **kwargs: Any) -> list[Any]:
    return [_attention(query, *args, **kwargs), *([(*query.shape[:3], 1), ...] if args[3] else [])]


def _expect_mask(x: Layout, heads: Number, mask: Layout | None = None, kind: int | None = None) -> None:
    """Torch's kinds of mask are for pairs of positions, for each row's keys, and for every score."""
    batch, length, width = x.shape
    pinned(width)
    shapes = {0: (length, length), 1: (batch, length), 2: (batch, pinned(heads), length, length)}
    expect(mask is None or (kind is not None and mask.shape == shapes[kind]))


@_rule("_transformer_encoder_layer_fwd")
def _encoder_layer(x: Layout, width: Number, heads: Number, *others: Any) -> Shape:
    _expect_mask(x, heads, *others[15:])
    return x.shape


@_rule("_native_multi_head_attention")
def _heads(
    query: Layout, key: Layout, value: Layout, width: Number, heads: Number, *others: Any
) -> list[Shape]:
    expect(query.shape == key.shape == value.shape)
    _expect_mask(query, heads, *others[4:5], *others[7:])
    averages = others[6] if len(others) > 6 else True
    return [query.shape, (query.shape[0], *[heads] * (not averages), query.shape[1], key.shape[1])]


@_rule("lstm.input gru.input")
def _recurrent(x: Layout, state: Any, weights: Any, *options: Any) -> list[Shape]:
    """A program has steps for each position, so only the batch is free."""
    *_, is_bidirectional, batch_first = options
    states = [state] if type(state) is Layout else state
    pinned(x.shape[batch_first]), pinned(x.shape[2])
    shapes = [(pinned(each.shape[0]), x.shape[not batch_first], pinned(each.shape[2])) for each in states]
    expect(shapes == [each.shape for each in states])
    return [(*x.shape[:2], shapes[0][2] * (1 + is_bidirectional)), *shapes]


# ---- Fourier transforms ----


@_rule("_fft_c2c")
def _transform(x: Layout, *_: Any) -> Shape:
    return x.shape


@_rule("_fft_r2c")
def _transform_of_reals(x: Layout, dims: Sequence[Number], _: Any, is_one_sided: bool) -> Shape:
    last = _axis(x, dims[-1])
    return spliced(x.shape, last, x.shape[last] // 2 + 1) if is_one_sided else x.shape


# ---- Reductions and norms ----


@_rule("sum mean amax amin any all argmax argmin logsumexp nansum prod count_nonzero max.default min.default")
def _reduced(x: Layout, dim: Any = None, keepdim: bool = False, **_: Any) -> Shape:
    dims = dim if type(dim) is list else [] if dim is None else [dim]
    axes = [_axis(x, each) for each in dims] or range(len(x.shape))
    return tuple(
        1 if axis in axes else size for axis, size in enumerate(x.shape) if keepdim or axis not in axes
    )


@_rule("var.correction std.correction")
def _spread(x: Layout, dim: Any = None, *, keepdim: bool = False, **_: Any) -> Shape:
    return _reduced(x, dim, keepdim)


@_rule("max.dim min.dim median.dim var_mean.correction std_mean.correction")
def _reduced_pair(x: Layout, *args: Any, **kwargs: Any) -> list[Shape]:
    return [_reduced(x, *args, **kwargs)] * 2


@_rule("linalg_vector_norm")
def _norm(x: Layout, order: Any = 2, dim: Any = None, keepdim: bool = False, **_: Any) -> Shape:
    return _reduced(x, dim, keepdim)


@_rule("topk")
def _topk(x: Layout, k: Number, dim: Number = -1, *_: Any) -> list[Shape]:
    expect(x.shape and k <= x.shape[_axis(x, dim)])
    return [spliced(x.shape, _axis(x, dim), k)] * 2


@_rule("native_layer_norm _fused_rms_norm")
def _layer_norm(x: Layout, shape: Sequence[Number], *others: Any) -> list[Shape]:
    expect(all(each.shape[-len(shape) :] == tuple(shape) for each in (x, *others) if type(each) is Layout))
    statistics = (*x.shape[: -len(shape)], *[1] * len(shape))
    return [x.shape, statistics, statistics]


@_rule("native_group_norm")
def _group_norm(
    x: Layout, _: Any, __: Any, batch: Number, channels: Number, pixels: Number, *rest: Any
) -> list[Shape]:
    expect((batch, pinned(channels), pixels) == (*x.shape[:2], math.prod(x.shape[2:])))
    return [x.shape, *[(batch, pinned(rest[0]))] * 2]


@_rule("native_batch_norm cudnn_batch_norm _batch_norm_no_update _native_batch_norm_legit_no_training")
def _batch_norm(x: Layout, *others: Any) -> list[Any]:
    expect(all(each.shape == x.shape[1:2] for each in others if type(each) is Layout))
    pinned(x.shape[1])
    return [x.shape, ...]


# ---- Indexing and joining ----


@_rule("embedding")
def _embedding(weight: Layout, indices: Layout, *_: Any) -> Shape:
    return *indices.shape, weight.shape[1]


def _expect_inside(index: Layout, x: Layout, but: int = -1) -> None:
    sizes = enumerate(zip(index.shape, x.shape, strict=False))
    expect(all(axis == but or own <= size for axis, (own, size) in sizes))


@_rule("gather")
def _gather(x: Layout, dim: Number, index: Layout, **_: Any) -> Shape:
    _expect_inside(index, x, _axis(x, dim))
    return index.shape


@_rule("scatter scatter_add scatter_reduce")
def _scatter(x: Layout, dim: Number, index: Layout, source: Any, *_: Any, **__: Any) -> Shape:
    _expect_inside(index, x, _axis(x, dim))
    _expect_inside(index, source if type(source) is Layout else index)
    return x.shape


@_rule("index_select")
def _index_select(x: Layout, dim: Number, index: Layout) -> Shape:
    expect(x.shape)
    return spliced(x.shape, _axis(x, dim), math.prod(index.shape))


@_rule("index_copy index_add")
def _index_copy(x: Layout, dim: Number, index: Layout, source: Layout, **_: Any) -> Shape:
    expect(source.shape == _index_select(x, dim, index))
    return x.shape


@_rule("index_fill")
def _index_fill(x: Layout, *_: Any) -> Shape:
    return x.shape


@_rule("index.Tensor _unsafe_index.Tensor")
def _index(x: Layout, indices: Sequence[Layout | None]) -> Shape:
    """A mask never gets here, since the shape would depend on data."""
    chosen = {axis: index.shape for axis, index in enumerate(indices) if index is not None}
    rest = [size for axis, size in enumerate(x.shape) if axis not in chosen]
    # Dimensions indexed side by side stay in place. Otherwise they go first.
    first = min(chosen) if max(chosen) - min(chosen) + 1 == len(chosen) else 0
    return *rest[:first], *_broadcast(*chosen.values()), *rest[first:]


@_rule("index_put")
def _index_put(x: Layout, indices: Sequence[Layout | None], values: Layout, *_: Any) -> Shape:
    """A mask has no other shape than that of the axes that it covers, and takes one value."""
    if len(indices) == 1 and indices[0] is not None and not values.shape:
        covered = x.shape[: len(indices[0].shape)]
        if tuple(map(hint_of, covered)) == tuple(map(hint_of, indices[0].shape)):
            expect(covered == indices[0].shape)
            return x.shape
    picked = _index(x, indices)
    _fits((1,) * (len(values.shape) - len(picked)) + picked, values)
    return x.shape


@_rule("cat")
def _cat(parts: Sequence[Layout], dim: Number = 0) -> Shape:
    """Torch skips parts of shape (0,), whatever the shape of the others."""
    shapes = [part.shape for part in parts if part.shape != (0,)] or [(0,)]
    axis = axis_of(dim, len(shapes[0]))
    expect(all(spliced(shape, axis) == spliced(shapes[0], axis) for shape in shapes))
    return spliced(shapes[0], axis, sum(shape[axis] for shape in shapes))


@_rule("stack")
def _stack(parts: Sequence[Layout], dim: Number = 0) -> Shape:
    shape = parts[0].shape
    expect(all(part.shape == shape for part in parts))
    axis = axis_of(dim, len(shape) + 1)
    return *shape[:axis], len(parts), *shape[axis:]


@_rule("repeat")
def _repeat(x: Layout, repeats: Sequence[Number]) -> Shape:
    shape = (1,) * (len(repeats) - len(x.shape)) + x.shape
    return tuple(size * times for size, times in zip(shape, repeats, strict=True))


# ---- Images ----


@_rule("constant_pad_nd")
def _pad(x: Layout, amounts: Sequence[Number], *_: Any) -> Shape:
    all(amount <= 0 for amount in amounts)  # with nothing to add, the result lies in another order
    shape = list(x.shape)
    for back, (before, after) in enumerate(zip(amounts[::2], amounts[1::2], strict=True), 1):
        expect(shape[-back] + min(before, 0) + min(after, 0) >= 0)
        shape[-back] += before + after
    return tuple(shape)


@_rule("replication_pad1d replication_pad2d replication_pad3d")
def _pad_with_edges(x: Layout, amounts: Sequence[Number]) -> Shape:
    expect(all(amount >= 0 for amount in amounts))
    return _pad(x, amounts)


@_rule("reflection_pad1d reflection_pad2d reflection_pad3d")
def _pad_with_mirror(x: Layout, amounts: Sequence[Number]) -> Shape:
    expect(all(amount < x.shape[-1 - at // 2] for at, amount in enumerate(amounts)))
    return _pad_with_edges(x, amounts)


def _for_each_side(sides: Shape, *settings: Sequence[Number]) -> list[tuple[Any, ...]]:
    return [(side, *(each[at % len(each)] for each in settings)) for at, side in enumerate(sides)]


def _windows(sides: Shape, *settings: Sequence[Number], rounds_up: bool = False) -> Shape:
    """The `settings` are the kernel's size, the stride, the padding and the dilation."""
    counts = []
    for side, kernel, stride, padding, dilation in _for_each_side(sides, *settings):
        room = side + 2 * padding - dilation * (kernel - 1) - 1
        expect(room >= 0 and padding >= 0 and min(kernel, stride, dilation) > 0)
        count = (room + (stride - 1) * rounds_up) // stride + 1
        counts.append(count - (rounds_up and (count - 1) * stride >= side + padding))
    return tuple(counts)


@_rule("convolution")
def _convolution(
    x: Layout,
    weight: Layout,
    bias: Layout | None,
    stride: Shape,
    padding: Shape,
    dilation: Shape,
    transposed: bool,
    output_padding: Shape,
    groups: Number,
) -> Shape:
    first, second = map(pinned, weight.shape[:2])
    inputs, outputs = (first, second * pinned(groups)) if transposed else (second * pinned(groups), first)
    expect(x.shape[1] == inputs and (bias is None or bias.shape == (outputs,)))
    settings = weight.shape[2:], stride, padding, dilation
    if not transposed:
        return x.shape[0], outputs, *_windows(x.shape[2:], *settings)
    sides = [
        (side - 1) * pinned(step) - 2 * pinned(margin) + pinned(gap) * (kernel - 1) + pinned(extra) + 1
        for side, kernel, step, margin, gap, extra in _for_each_side(x.shape[2:], *settings, output_padding)
    ]
    return x.shape[0], outputs, *sides


def _pooled(
    x: Layout, kernel: Shape, stride: Shape, padding: Shape, dilation: Shape, rounds_up: bool, rank: int = 2
) -> Shape:
    expect(all(2 * margin <= size for _, size, margin in _for_each_side(x.shape[-rank:], kernel, padding)))
    sides = _windows(x.shape[-rank:], kernel, stride or kernel, padding, dilation, rounds_up=rounds_up)
    return *x.shape[:-rank], *sides


def _max_pool(
    rank: int,
    x: Layout,
    size: Shape,
    stride: Shape = (),
    padding: Shape = (0,),
    dilation: Shape = (1,),
    ceil: bool = False,
) -> list[Shape]:
    return [_pooled(x, size, stride, padding, dilation, ceil, rank)] * 2


for _rank in (2, 3):
    _rule(f"max_pool{_rank}d_with_indices")(functools.partial(_max_pool, _rank))


@_rule("avg_pool2d")
def _avg_pool(
    x: Layout, size: Shape, stride: Shape = (), padding: Shape = (0,), ceil: bool = False, *_: Any
) -> Shape:
    return _pooled(x, size, stride, padding, (1,), ceil)


@_rule(
    """upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_linear1d upsample_bilinear2d
    upsample_bicubic2d upsample_trilinear3d _upsample_nearest_exact2d _upsample_bilinear2d_aa
    _upsample_bicubic2d_aa _adaptive_avg_pool2d"""
)
def _resized(x: Layout, size: Sequence[Number], *_: Any) -> Shape:
    # The comparison is a guard: where nothing changes torch copies, and the result lies as a copy does.
    if x.shape[-len(size) :] == tuple(size):
        return x.shape
    return *x.shape[: -len(size)], *size


@_rule("pixel_shuffle")
def _pixel_shuffle(x: Layout, factor: Number) -> Shape:
    factor = pinned(factor)
    return *x.shape[:-3], pinned(x.shape[-3]) // (factor * factor), x.shape[-2] * factor, x.shape[-1] * factor


@_rule("grid_sampler_2d")
def _sampled(x: Layout, grid: Layout, *_: Any) -> Shape:
    expect(x.shape[0] == grid.shape[0] and grid.shape[3] == 2)
    return *x.shape[:2], *grid.shape[1:3]


# ---- Strides ----


def guard_order(x: Layout) -> None:
    """Torch lays out a result by how its operands' strides compare, so those comparisons must stay."""
    strides = sorted((step for size, step in zip(x.shape, x.strides, strict=True) if size != 1), key=hint_of)
    for inner, outer in zip([0, *strides], strides, strict=False):
        expect(inner < outer or inner == outer)


def dense_like(shape: Shape, strides: Sequence[int]) -> Layout:
    """Lays the shape out in the order of the recorded strides. The caller compares the two."""
    steps: dict[int, Number] = {1: 1}
    step: Number = 1
    for axis in sorted(range(len(shape)), key=strides.__getitem__):
        if hint_of(shape[axis]) > 1:
            step = step * shape[axis]
            steps[hint_of(step)] = step
    return Layout(shape, tuple(steps.get(stride, stride) for stride in strides))
