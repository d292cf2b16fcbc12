"""Arithmetic, comparisons, activations and conversions."""

import functools
from typing import Any

import torch

from dsgraph import _C
from dsgraph._C import Tensor
from dsgraph._torch.lowering.rules import rule
from dsgraph._torch.shadows import DTYPES
from dsgraph.nn import functional as F

_RANGES = {_C.uint8: range(256), _C.int32: range(-(2**31), 2**31)}


def _binary(name: str, a: Any, b: Any, **options: Any) -> Tensor | None:
    if not isinstance(a, Tensor):  # a number comes first: 2 ** x
        a = _C.full((), a, dtype=(b * a).dtype)
    # How torch treats a number that the tensor's dtype cannot hold differs from op to op.
    if isinstance(b, int) and b not in _RANGES.get(a.dtype, (b,)):
        return None
    result: Tensor = getattr(a, name)(b, **options)
    return result


for _name in """neg abs round floor ceil reciprocal exp log sqrt rsqrt sin cos tanh sigmoid erf relu
    logical_not logical_and logical_or logical_xor bitwise_not maximum minimum""".split():
    rule(_name)(getattr(_C, _name))
for _name in "add sub mul div remainder eq ne lt le gt ge bitwise_and bitwise_or bitwise_xor".split():
    rule(f"{_name}.Tensor {_name}.Scalar")(functools.partial(_binary, _name))
rule("div.Tensor_mode div.Scalar_mode")(functools.partial(_binary, "div"))
rule("floor_divide floor_divide.Tensor floor_divide.Scalar")(functools.partial(_binary, "floor_divide"))
rule("pow.Tensor_Tensor pow.Tensor_Scalar pow.Tensor pow.Scalar")(functools.partial(_binary, "pow"))
rule("gelu")(F.gelu)
rule("silu")(F.silu)
rule("where.self")(_C.where)
rule("clamp clamp.Tensor clamp_min clamp_min.Tensor")(_C.clamp)


@rule("rsub.Scalar rsub.Tensor")
def _rsub(x: Tensor, other: Any, alpha: float = 1) -> Tensor:
    result: Tensor = other - (x if alpha == 1 else x * alpha)
    return result


@rule("clamp_max clamp_max.Tensor")
def _clamp_max(x: Tensor, high: Any) -> Tensor:
    return x.clamp(max=high)


@rule("hardtanh")
def _hardtanh(x: Tensor, low: float = -1, high: float = 1) -> Tensor | None:
    return x.clamp(low, high) if x.dtype.is_floating_point else None


@rule("hardsigmoid")
def _hardsigmoid(x: Tensor) -> Tensor:
    return _C.apply("hardsigmoid", (x,))


@rule("hardswish")
def _hardswish(x: Tensor) -> Tensor:
    return _C.apply("hardswish", (x,))


@rule("leaky_relu")
def _leaky_relu(x: Tensor, slope: float = 0.01) -> Tensor:
    return _C.where(x > 0, x, x * slope)


@rule("isnan")
def _isnan(x: Tensor) -> Tensor:
    return x.ne(x)


@rule("masked_fill.Scalar masked_fill.Tensor")
def _masked_fill(x: Tensor, mask: Tensor, value: Any) -> Tensor:
    return _C.where(
        mask, value.to(x.dtype) if isinstance(value, Tensor) else _C.full((), value, dtype=x.dtype), x
    )


@rule("_to_copy clone")
def _convert(x: Tensor, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    """The result's strides are taken from torch's, so a memory format needs nothing here."""
    return x.to(DTYPES[dtype]) if dtype is not None else x


@rule("copy fill.Tensor")
def _copy(x: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    return source.to(x.dtype).expand(x.shape)
