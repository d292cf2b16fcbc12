"""Arithmetic, comparisons and conversions."""

import functools
import inspect
from typing import Any

import numpy as np
import torch

from dsgraph import _C
from dsgraph._C import Tensor
from dsgraph._torch.library import DTYPES
from dsgraph._torch.lowering.rules import rule
from dsgraph.nn import functional as F

_RANGES = {_C.uint8: range(256), _C.int8: range(-128, 128), _C.int32: range(-(2**31), 2**31)}
_WIDE = (_C.float32, _C.float64)


def _binary(name: str, a: Any, b: Any, **options: Any) -> Tensor | None:
    if not isinstance(a, Tensor):  # a number comes first: 2 ** x
        a = _C.full((), a, dtype=(b * a).dtype)
    # How torch treats a number that the tensor's dtype cannot hold differs from op to op.
    if isinstance(b, int) and a.dtype in _RANGES and not _RANGES[a.dtype].start <= b < _RANGES[a.dtype].stop:
        return None
    result: Tensor = getattr(a, name)(b, **options)
    return result


def _half_type(a: Any, b: Any) -> _C.dtype | None:
    """The dtype that the two promote to, if that is a half type."""
    if not any(isinstance(x, Tensor) and x.dtype in F._HALVES for x in (a, b)):
        return None
    dtype: _C.dtype = (a * b).dtype
    return dtype if dtype in F._HALVES else None


def _as(dtype: _C.dtype, value: Any) -> Tensor:
    """Converts as torch converts an operand: out of range, a float overflows and an integer wraps."""
    if not isinstance(value, Tensor):
        value = _C.full((), value, dtype=_C.float64 if isinstance(value, float) else _C.int64)
    result: Tensor = value.to(dtype)
    return result


def _add(name: str, a: Any, b: Any, alpha: float = 1, *, on_gpu: bool) -> Tensor | None:
    if alpha != 1:
        dtype = (a * b).dtype
        if dtype is not _C.float32 and dtype.is_floating_point:
            return None
        # Torch fuses the multiplication, so the product neither rounds nor overflows. Nor does it in float64.
        exact = _C.float64 if dtype is _C.float32 else dtype
        a, b, factor = (_as(dtype, value).to(exact) for value in (a, b, alpha))
        return _as(dtype, getattr(a, name)(b * factor))
    if not on_gpu and (half := _half_type(a, b)):  # only a GPU keeps a scalar in float32
        a, b = _as(half, a), _as(half, b)
    return _binary(name, a, b) if isinstance(a, Tensor) else a - b


@rule("rsub.Scalar rsub.Tensor", by_device=True)
def _rsub(x: Tensor, other: Any, alpha: float = 1, *, on_gpu: bool) -> Tensor | None:
    return _add("sub", other, x, alpha, on_gpu=on_gpu)


def _scale(name: str, a: Any, b: Any, *, on_gpu: bool) -> Tensor | None:
    """A CPU keeps only the second operand in float32."""
    if not on_gpu and (half := _half_type(a, b)):
        a = _as(half, a)
    return _binary(name, a, b)


def _scale_by_number(name: str, a: Tensor, b: float, *, on_gpu: bool) -> Tensor | None:
    """In place, this overload rounds the number to float16 first, which may leave nothing of it."""
    is_lost = a.dtype is _C.float16 and not 2**-14 <= abs(b) <= 65504
    return None if is_lost else _scale(name, a, b, on_gpu=on_gpu)


@rule("div.Tensor_mode div.Scalar_mode", by_device=True)
def _divide(a: Any, b: Any, *, rounding_mode: str | None, on_gpu: bool) -> Tensor | None:
    if rounding_mode is None:
        return _scale("div", a, b, on_gpu=on_gpu)
    # In a half type, where torch rounds depends on the operands' shapes, and it moves a quotient by one.
    return None if _half_type(a, b) else _binary("div", a, b, rounding_mode=rounding_mode)


@rule("pow.Tensor_Tensor pow.Tensor_Scalar pow.Tensor pow.Scalar", by_device=True)
def _power(a: Any, b: Any, *, on_gpu: bool) -> Tensor | None:
    # Here alone torch does not take a square root, which differs at -0.0 and -inf.
    if not on_gpu and isinstance(b, float) and abs(b) == 0.5 and a.dtype is _C.float16:
        b = _as(a.dtype, b)
    if isinstance(b, float) and not b.is_integer() and np.float32(b).is_integer():
        return None  # torch keeps the fraction, and so gives NaN for a negative base
    return _binary("pow", a, b)


def _logical(name: str, a: Tensor, b: Tensor) -> Tensor | None:
    """Torch promotes first, which can turn a 0-d operand into zero."""
    dtype = (a * b).dtype
    return _binary(name, a.to(dtype), b.to(dtype))


def _is_public_unary(name: str) -> bool:
    return hasattr(_C, name) and len(inspect.signature(getattr(_C, name)).parameters) == 1


# Public ops have torch's names, so a new unary one needs nothing here.
for _name in (
    *filter(_is_public_unary, _C.op_names()),
    *"logical_not bitwise_not maximum minimum".split(),
):
    rule(_name)(getattr(_C, _name))
for _name in ("logical_and", "logical_or", "logical_xor"):
    rule(_name)(functools.partial(_logical, _name))
for _name in ("add", "sub"):
    rule(f"{_name}.Tensor {_name}.Scalar", by_device=True)(functools.partial(_add, _name))
for _name in ("mul", "div"):
    rule(f"{_name}.Tensor", by_device=True)(functools.partial(_scale, _name))
    rule(f"{_name}.Scalar", by_device=True)(functools.partial(_scale_by_number, _name))
for _name in "remainder eq ne lt le gt ge bitwise_and bitwise_or bitwise_xor".split():
    rule(f"{_name}.Tensor {_name}.Scalar")(functools.partial(_binary, _name))
rule("floor_divide floor_divide.Tensor floor_divide.Scalar", by_device=True)(
    functools.partial(_divide, rounding_mode="floor")
)
rule("where.self")(_C.where)
rule("clamp clamp.Tensor clamp_min clamp_min.Tensor")(_C.clamp)


@rule("clamp_max clamp_max.Tensor")
def _clamp_max(x: Tensor, high: Any) -> Tensor:
    return x.clamp(max=high)


def _add_scaled(name: str, x: Tensor, a: Tensor, b: Tensor, *, value: float = 1) -> Tensor | None:
    if not (x.dtype.is_floating_point and x.dtype is a.dtype is b.dtype and abs(value) < 65504):
        return None
    return _as(x.dtype, F._widened(x) + getattr(F._widened(a) * value, name)(F._widened(b)))


rule("addcmul")(functools.partial(_add_scaled, "mul"))
rule("addcdiv")(functools.partial(_add_scaled, "div"))


@rule("isnan")
def _isnan(x: Tensor) -> Tensor:
    return x.ne(x)


@rule("masked_fill.Scalar masked_fill.Tensor")
def _masked_fill(x: Tensor, mask: Tensor, value: Any) -> Tensor | None:
    if not isinstance(value, Tensor):
        return _C.where(mask, _C.full((), value, dtype=x.dtype), x)
    # Torch raises if the value does not fit, which another call's might not.
    fits = value.dtype in (x.dtype, _C.bool) or (x.dtype in _WIDE and value.dtype is not _C.float64)
    return _C.where(mask, value.to(x.dtype), x) if fits else None


@rule("_to_copy clone")
def _convert(x: Any, dtype: torch.dtype | None = None, **_: Any) -> Tensor | None:
    """The result's strides are taken from torch's, so a memory format needs nothing here."""
    if not isinstance(x, Tensor):  # under vmap, a number is converted too
        return None
    return x.to(DTYPES[dtype]) if dtype is not None else x


@rule("copy fill.Tensor")
def _copy(x: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    return source.to(x.dtype).expand(x.shape)


@rule("lerp.Scalar")
def _lerp(start: Tensor, end: Tensor, weight: float) -> Tensor | None:
    """Torch measures from the nearer end."""
    if start.dtype not in _WIDE or end.dtype is not start.dtype or not abs(weight) <= 1:
        return None
    return (end - start) * weight + start if abs(weight) < 0.5 else end - (end - start) * (1 - weight)
