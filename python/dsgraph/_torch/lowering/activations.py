"""Activations. One of several ops computes a half type in float32, and rounds once, as torch does."""

import functools

from dsgraph import _C
from dsgraph._C import Tensor
from dsgraph._torch.lowering.rules import rule
from dsgraph.nn import functional as F


def _apply(op: str, *operands: Tensor) -> Tensor:
    return _C.apply(op, operands)


rule("gelu")(F.gelu)
rule("silu")(F.silu)
rule("_prelu_kernel")(functools.partial(_apply, "prelu"))
for _name in ("hardsigmoid", "hardswish", "log1p", "expm1"):
    rule(_name)(functools.partial(_apply, _name))


@rule("hardtanh")
def _hardtanh(x: Tensor, low: float = -1, high: float = 1) -> Tensor | None:
    return x.clamp(low, high) if x.dtype.is_floating_point else None


@rule("leaky_relu")
def _leaky_relu(x: Tensor, slope: float = 0.01) -> Tensor:
    wide = F._widened(x)
    return _apply("prelu", wide, _C.full((), slope, dtype=wide.dtype)).to(x.dtype)


@rule("elu")
def _elu(x: Tensor, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Tensor | None:
    """Each term is zero where the other applies. A sum is quicker than a choice."""
    if not all(0 < factor < 1e6 for factor in (alpha, scale, input_scale)):
        return None
    wide = F._widened(x)
    return (wide.relu() * scale + _apply("expm1", wide.clamp(max=0) * input_scale) * (alpha * scale)).to(
        x.dtype
    )


@rule("celu")
def _celu(x: Tensor, alpha: float = 1) -> Tensor | None:
    return _elu(x, alpha, 1, 1 / alpha)


@rule("softplus")
def _softplus(x: Tensor, beta: float = 1, threshold: float = 20) -> Tensor:
    wide = F._widened(x)
    return _C.where(wide * beta > threshold, wide, _apply("log1p", (wide * beta).exp()) / beta).to(x.dtype)


@rule("log_sigmoid_forward")
def _log_sigmoid(x: Tensor) -> Tensor:
    wide = F._widened(x)
    return (wide.clamp(max=0) - _apply("log1p", (-wide.abs()).exp())).to(x.dtype)


@rule("mish")
def _mish(x: Tensor) -> Tensor:
    """With e = exp(x), tanh(log(1 + e)) is n / (n + 2) for n = e (e + 2). Past 20, that rounds to 1."""
    wide = F._widened(x)
    e = wide.clamp(max=20).exp()
    n = e * (e + 2)
    return (wide * (n / (n + 2))).to(x.dtype)


@rule("threshold")
def _threshold(x: Tensor, threshold: float, value: float) -> Tensor | None:
    """In a half type, whether torch rounds the threshold first depends on the device."""
    return _C.where(x <= threshold, value, x) if x.dtype in (_C.float32, _C.float64) else None


@rule("hardshrink")
def _hardshrink(x: Tensor, limit: float = 0.5) -> Tensor | None:
    return None if x.dtype in F._HALVES else _C.where(x.abs() <= limit, 0, x)


@rule("softshrink")
def _softshrink(x: Tensor, limit: float = 0.5) -> Tensor | None:
    return None if x.dtype in F._HALVES else x - x.clamp(-limit, limit)


@rule("glu")
def _glu(x: Tensor, dim: int = -1) -> Tensor:
    """Splitting comes first, so that the rest is one chain."""
    values, gates = map(F._widened, x.split([x.shape[dim] // 2] * 2, dim))
    return (values * gates.sigmoid()).to(x.dtype)
