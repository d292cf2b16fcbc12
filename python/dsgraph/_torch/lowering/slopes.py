"""The backward ops of activations, softmax and slices. Half types are computed in float32."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dsgraph import _C
from dsgraph._C import Tensor
from dsgraph._torch.library import DTYPES
from dsgraph._torch.lowering.rules import rule
from dsgraph.nn import functional as F

_Formula = Callable[..., Tensor]


def _in_full_precision(formula: _Formula, gradient: Tensor, *args: Any, **kwargs: Any) -> Tensor | None:
    tensors = [x for x in (gradient, *args) if isinstance(x, Tensor)]
    if not gradient.dtype.is_floating_point or any(x.dtype is not gradient.dtype for x in tensors):
        return None
    wide = (F._widened(x) if isinstance(x, Tensor) else x for x in (gradient, *args))
    return formula(*wide, **kwargs).to(gradient.dtype)


def _slope(name: str) -> Callable[[_Formula], _Formula]:
    def register(formula: _Formula) -> _Formula:
        rule(f"{name}_backward")(functools.partial(_in_full_precision, formula))
        return formula

    return register


@_slope("threshold")
def _threshold(g: Tensor, x: Tensor, threshold: float) -> Tensor:
    return _C.apply("gate", (x, g)) if threshold == 0 else _C.where(x <= threshold, 0, g)


@_slope("sigmoid")
def _sigmoid(g: Tensor, y: Tensor) -> Tensor:
    return g * (1 - y) * y


@_slope("tanh")
def _tanh(g: Tensor, y: Tensor) -> Tensor:
    return g * (1 - y * y)


@_slope("silu")
def _silu(g: Tensor, x: Tensor) -> Tensor:
    gate = x.sigmoid()
    return g * gate * (x * (1 - gate) + 1)


@_slope("gelu")
def _gelu(g: Tensor, x: Tensor, *, approximate: str = "none") -> Tensor:
    if approximate == "none":
        density = (x * x * -0.5).exp() * (1 / math.sqrt(2 * math.pi))
        return g * (x * density + ((x * math.sqrt(0.5)).erf() * 0.5 + 0.5))
    beta, kappa = math.sqrt(2 / math.pi), 0.044715
    tanh = (x * (x * x * (beta * kappa) + beta)).tanh()
    return g * (x * (1 - tanh * tanh) * (x * x * (1.5 * beta * kappa) + 0.5 * beta) + (tanh * 0.5 + 0.5))


@_slope("hardtanh")
def _hardtanh(g: Tensor, x: Tensor, low: float, high: float) -> Tensor:
    return _C.where((x <= low) | (x >= high), 0, g)


@_slope("hardsigmoid")
def _hardsigmoid(g: Tensor, x: Tensor) -> Tensor:
    return _C.where(x.abs() < 3, g * float(np.float32(1 / 6)), 0)  # torch's is no more exact


@_slope("hardswish")
def _hardswish(g: Tensor, x: Tensor) -> Tensor:
    return _C.where(x <= -3, 0, _C.where(x >= 3, g, g * (x / 3 + 0.5)))


@_slope("leaky_relu")
def _leaky_relu(g: Tensor, x: Tensor, slope: float, is_result: bool) -> Tensor:
    return _C.where(x > 0, g, g * slope)


@rule("native_dropout_backward")
def _dropout(g: Tensor, mask: Tensor, scale: float) -> Tensor | None:
    return (F._widened(g) * mask * scale).to(g.dtype) if g.dtype.is_floating_point else None


@rule("_softmax_backward_data")
def _softmax(g: Tensor, y: Tensor, dim: int, dtype: Any) -> Tensor:
    g, y = F._widened(g), F._widened(y)
    return (y * (g - (g * y).sum(dim, keepdim=True))).to(DTYPES[dtype])


@rule("_log_softmax_backward_data")
def _log_softmax(g: Tensor, y: Tensor, dim: int, dtype: Any) -> Tensor:
    g = F._widened(g)
    return (g - F._widened(y).exp() * g.sum(dim, keepdim=True)).to(DTYPES[dtype])


@rule("slice_backward")
def _slice(g: Tensor, shape: Sequence[int], dim: int, start: int, end: int, step: int) -> Tensor | None:
    if step != 1 or g.ndim != len(shape):
        return None
    size = shape[dim]
    before = max(start + size, 0) if start < 0 else min(start, size)
    others = [0, 0] * (g.ndim - 1 - range(g.ndim)[dim])
    return F.pad(g, [*others, before, size - before - g.shape[dim]])


@rule("select_backward")
def _select(g: Tensor, shape: Sequence[int], dim: int, index: int) -> Tensor | None:
    return _slice(g.unsqueeze(dim), shape, dim, index, 0, 1)
