"""Norms that also give their statistics, and their backward ops.

Each has y = n * weight + bias, with n = (x - mean) * scale. With h = g * weight, the gradient of x is
(h - mean(h) - n * mean(h * n)) * scale, where the means are over the same axes as the statistics.
"""

import math
from collections.abc import Sequence
from typing import Any

from dsgraph._C import Tensor
from dsgraph._torch.lowering import layers
from dsgraph._torch.lowering.rules import WITH_BACKWARD, rule
from dsgraph.nn import functional as F

_Results = tuple[Tensor | None, ...]


def _moments(x: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Gives the mean and the variance. The axes stay, with size 1."""
    mean = x.mean(axes, keepdim=True)
    return mean, ((x - mean) ** 2).mean(axes, keepdim=True)


def _statistics_type(x: Tensor, *weights: Tensor | None, on_gpu: bool) -> Any:
    """A CPU keeps them in the weights' dtype."""
    return F._widened(x).dtype if on_gpu else next((w.dtype for w in weights if w is not None), x.dtype)


def _wanted(mask: Sequence[bool], types: Sequence[Any], *makers: Any) -> _Results:
    return tuple(
        make().to(dtype) if wanted else None for wanted, dtype, make in zip(mask, types, makers, strict=True)
    )


def _total(x: Tensor, axes: Sequence[int]) -> Tensor:
    return x.sum(list(axes)) if axes else x


# ---- Layer norm ----


def _last(x: Tensor, shape: Sequence[int]) -> list[int]:
    return list(range(x.ndim - len(shape), x.ndim))


@rule("native_layer_norm", by_device=True, table=WITH_BACKWARD)
def _layer_norm(
    x: Tensor, shape: Sequence[int], weight: Any, bias: Any, eps: float, *, on_gpu: bool
) -> _Results | None:
    if not x.numel():
        return None
    mean, variance = _moments(F._widened(x), _last(x, shape))
    dtype = _statistics_type(x, weight, bias, on_gpu=on_gpu)
    return F.layer_norm(x, shape, weight, bias, eps), mean.to(dtype), (variance + eps).rsqrt().to(dtype)


@rule("native_layer_norm_backward")
def _layer_norm_backward(
    g: Tensor, x: Tensor, shape: Sequence[int], mean: Tensor, scale: Tensor, weight: Any, bias: Any, mask: Any
) -> _Results | None:
    if not x.numel():
        return None
    rows, own = list(range(x.ndim - len(shape))), _last(x, shape)
    g, n = F._widened(g), (F._widened(x) - mean) * scale
    h = g if weight is None else g * weight
    return _wanted(
        mask,
        [x.dtype if each is None else each.dtype for each in (x, weight, bias)],
        lambda: (h - h.mean(own, keepdim=True) - n * (h * n).mean(own, keepdim=True)) * scale,
        lambda: _total(g * n, rows),
        lambda: _total(g, rows),
    )


@rule("_fused_rms_norm", table=WITH_BACKWARD)
def _rms_norm(x: Tensor, shape: Sequence[int], weight: Any, eps: float | None) -> _Results:
    squares = (F._widened(x) ** 2).mean(_last(x, shape), keepdim=True)
    return layers.rms_norm(x, shape, weight, eps), (squares + layers.rms_epsilon(x, eps)).rsqrt()


# ---- Batch norm ----


def _per_channel(values: Tensor, x: Tensor) -> Tensor:
    return F._widened(values).reshape(-1, *[1] * (x.ndim - 2))


def _batch_norm(
    x: Tensor, weight: Any, bias: Any, past: Sequence[Any], momentum: float, eps: float, dtype: Any
) -> _Results | None:
    """Gives the new running statistics, the result, and the mean and the scale."""
    axes, wide = (0, *range(2, x.ndim)), F._widened(x)
    count = math.prod(x.shape[axis] for axis in axes)
    if count < 2:
        return None
    mean, variance = (each.flatten() for each in _moments(wide, axes))
    scale = (variance + eps).rsqrt()
    running = [
        (new * momentum + F._widened(old) * (1 - momentum)).to(old.dtype)
        for old, new in zip(past, (mean, variance * count / (count - 1)), strict=True)
        if old is not None
    ]
    y = (wide - _per_channel(mean, x)) * _per_channel(scale if weight is None else scale * weight, x)
    y = y if bias is None else y + _per_channel(bias, x)
    return *running, y.to(x.dtype), mean.to(dtype), scale.to(dtype)


@rule("native_batch_norm", by_device=True, table=WITH_BACKWARD)
def _native_batch_norm(
    x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, training: bool, *rates: float, on_gpu: bool
) -> _Results | None:
    """In evaluation, a CPU's statistics are empty, and a GPU's are the running ones."""
    dtype, (momentum, eps) = _statistics_type(x, weight, bias, mean, variance, on_gpu=on_gpu), rates
    if training:
        return _batch_norm(x, weight, bias, (mean, variance), momentum, eps, dtype)
    statistics = (mean.to(dtype), (variance.to(dtype) + eps).rsqrt()) if on_gpu else (mean[:0].to(dtype),) * 2
    return F.batch_norm(x, mean, variance, weight, bias, eps=eps), *statistics


@rule("native_batch_norm_backward")
def _batch_norm_backward(g: Tensor, x: Tensor, weight: Any, *others: Any) -> _Results | None:
    running_mean, running_variance, mean, scale, training, eps, mask = others
    if not x.numel():
        return None
    if not training:
        mean, scale = running_mean, (F._widened(running_variance) + eps).rsqrt()
    axes, g, scale = (0, *range(2, x.ndim)), F._widened(g), F._widened(scale)
    count, centred = math.prod(x.shape[axis] for axis in axes), F._widened(x) - _per_channel(mean, x)
    total, along = g.sum(axes), (g * centred).sum(axes) * scale

    def of_input() -> Tensor:
        rest = g - _per_channel(total / count, x) - centred * _per_channel(along * scale / count, x)
        return (rest if training else g) * _per_channel(scale if weight is None else scale * weight, x)

    own = next((each.dtype for each in (weight, running_mean) if each is not None), x.dtype)
    return _wanted(mask, (x.dtype, own, own), of_input, lambda: along, lambda: total)


# ---- Group norm ----


def _in_groups(x: Tensor, groups: int) -> Tensor:
    """Gives [N, groups, channels of a group, ...], which is a view of any layout."""
    return x.reshape(x.shape[0], groups, -1, *x.shape[2:])


@rule("native_group_norm", by_device=True, table=WITH_BACKWARD)
def _group_norm(x: Tensor, weight: Any, bias: Any, *sizes: Any, on_gpu: bool) -> _Results | None:
    batch, channels, _, groups, eps = sizes
    if x.shape[:2] != (batch, channels) or not x.numel():
        return None
    mean, variance = _moments(_in_groups(F._widened(x), groups), list(range(2, x.ndim + 1)))
    dtype = x.dtype if on_gpu else _statistics_type(x, weight, bias, on_gpu=False)
    statistics = (each.flatten(1).to(dtype) for each in (mean, (variance + eps).rsqrt()))
    return F.group_norm(x, groups, weight, bias, eps), *statistics


@rule("native_group_norm_backward")
def _group_norm_backward(
    g: Tensor, x: Tensor, mean: Tensor, scale: Tensor, weight: Any, *sizes: Any
) -> _Results | None:
    """Sums over each channel's pixels come first, and serve all three results."""
    batch, channels, pixels, groups, mask = sizes
    if x.shape[:2] != (batch, channels) or not x.numel():
        return None

    def for_channels(values: Tensor) -> Tensor:
        return F._widened(values).reshape(batch, groups, 1).expand(-1, -1, channels // groups).flatten(1)

    def for_pixels(values: Tensor) -> Tensor:
        return values.reshape(batch, channels, *[1] * (x.ndim - 2))

    def group_mean(sums: Tensor) -> Tensor:
        weighted = sums if weight is None else sums * weight
        return for_channels(_in_groups(weighted, groups).mean(2) / pixels)

    g, scale, centred = F._widened(g), for_channels(scale), F._widened(x) - for_pixels(for_channels(mean))
    total, along = _total(g, range(2, x.ndim)), _total(g * centred, range(2, x.ndim)) * scale

    def of_input() -> Tensor:
        h = g * for_pixels(scale if weight is None else scale * weight)
        return (
            h
            - for_pixels(group_mean(total) * scale)
            - centred * for_pixels(group_mean(along) * scale * scale)
        )

    own = x.dtype if weight is None else weight.dtype
    return _wanted(mask, (x.dtype, own, own), of_input, lambda: along.sum(0), lambda: total.sum(0))
