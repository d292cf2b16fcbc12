"""Reductions, and softmax."""

import functools
import math
from typing import Any

from dsgraph import _C
from dsgraph._C import Tensor
from dsgraph._torch.library import DTYPES
from dsgraph._torch.lowering.rules import rule
from dsgraph.nn import functional as F

rule("amax max")(_C.amax)
rule("amin min")(_C.amin)
rule("argmax")(_C.argmax)
rule("any any.dim")(_C.any)
rule("all all.dim")(_C.all)


@rule("sum sum.dim_IntList")
def _sum(x: Tensor, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    return x.sum(dim, keepdim, dtype=DTYPES.get(dtype))


@rule("mean mean.dim")
def _mean(x: Tensor, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    """Unlike a sum, it does not round its input to a half `dtype` first."""
    wanted = DTYPES.get(dtype, x.dtype)
    if wanted in F._HALVES and wanted is not x.dtype:
        return x.mean(dim, keepdim, dtype=_C.float32).to(wanted)
    return x.mean(dim, keepdim, dtype=wanted)


@rule("cumsum")
def _cumsum(x: Tensor, dim: int, *, dtype: Any = None) -> Tensor:
    return x.cumsum(dim, dtype=DTYPES.get(dtype))


@rule("linalg_vector_norm")
def _norm(
    x: Tensor, order: float = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Tensor | None:
    return (F._widened(x) ** 2).sum(dim, keepdim).sqrt().to(x.dtype) if order == 2 and dtype is None else None


@rule("argmin")
def _argmin(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    """Flipping an integer's bits reverses the order, and unlike negation cannot overflow."""
    return (-x if x.dtype.is_floating_point else x.bitwise_not()).argmax(dim, keepdim)


@rule("max.dim")
def _max(x: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    return x.amax(dim, keepdim), (x.to(_C.uint8) if x.dtype is _C.bool else x).argmax(dim, keepdim)


@rule("min.dim")
def _min(x: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    return x.amin(dim, keepdim), _argmin(x.to(_C.uint8) if x.dtype is _C.bool else x, dim, keepdim)


@rule("logsumexp")
def _log_sum_exp(x: Tensor, dim: list[int], keepdim: bool = False) -> Tensor | None:
    if not x.dtype.is_floating_point:
        return None
    highest = F._widened(x.amax(dim, keepdim=True))
    shift = _C.where(highest.abs() == math.inf, 0, highest)
    total = (F._widened(x) - shift).exp().sum(dim, keepdim)
    return (total.log() + shift.reshape(total.shape)).to(x.dtype)


def _spread(
    is_root: bool,
    has_mean: bool,
    x: Tensor,
    dim: Any = None,
    *,
    correction: Any = None,
    keepdim: bool = False,
) -> Tensor | tuple[Tensor, Tensor] | None:
    """It works around each slice's first element, so that equal elements give exactly zero."""
    axes = [range(x.ndim)[each] for each in dim] if dim else list(range(x.ndim))
    count = math.prod(x.shape[axis] for axis in axes)
    freedom = count - (1 if correction is None else correction)
    if count <= 0 or freedom <= 0:  # torch warns
        return None
    wide = F._widened(x)
    shifted = wide - wide[tuple(slice(1 if axis in axes else None) for axis in range(x.ndim))]
    variance = ((shifted - shifted.mean(axes, keepdim=True)) ** 2).sum(axes, keepdim) / freedom
    spread = (variance.sqrt() if is_root else variance).to(x.dtype)
    return (spread, x.mean(axes, keepdim)) if has_mean else spread


for _name in ("var", "std", "var_mean", "std_mean"):
    rule(f"{_name}.correction")(functools.partial(_spread, "std" in _name, "mean" in _name))


@rule("_softmax")
def _softmax(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    return (F._widened(x) if half_to_float else x).softmax(dim)


@rule("_log_softmax")
def _log_softmax(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    return _C.apply("log_softmax", (F._widened(x) if half_to_float else x,), axis=range(x.ndim)[dim])


@rule("_safe_softmax")
def _safe_softmax(x: Tensor, dim: int) -> Tensor:
    return _C.where((x == -math.inf).all(dim, keepdim=True), 0, x.softmax(dim))
