"""Products, norms and attention."""

from collections.abc import Sequence
from typing import Any

import torch

from dsgraph import _C
from dsgraph._C import Tensor
from dsgraph._torch.lowering.rules import rule
from dsgraph.nn import functional as F

rule("native_layer_norm")(F.layer_norm)


@rule("mm bmm mv dot")
def _product(a: Tensor, b: Tensor) -> Tensor | None:
    return a @ b if a.dtype.is_floating_point else None


@rule("_int_mm", by_device=True)
def _byte_product(a: Tensor, b: Tensor, *, on_gpu: bool) -> Tensor | None:
    """On a GPU, torch's uses the tensor cores."""
    return _C.widened_matmul(a, b) if a.dtype is _C.int8 and not on_gpu else None


@rule("addmm baddbmm addmv")
def _add_product(bias: Tensor, a: Tensor, b: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor | None:
    """A factor of zero means that the term is left out, NaN and all."""
    if not a.dtype.is_floating_point or alpha == 0:
        return None
    if alpha == 1 and not beta:
        return a @ b
    result = _C.widened_matmul(a, b) * alpha
    if beta:
        result = result + (bias if beta == 1 else F._widened(bias) * beta)
    return result.to(a.dtype)


@rule("native_batch_norm cudnn_batch_norm")
def _batch_norm(
    x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, training: bool, momentum: float, eps: float
) -> Tensor | None:
    if not training:
        return F.batch_norm(x, mean, variance, weight, bias, eps=eps)
    is_instance_norm = mean is None and variance is None and x.shape[0] == 1
    return F.group_norm(x, x.shape[1], weight, bias, eps) if is_instance_norm else None


@rule("_batch_norm_no_update _native_batch_norm_legit_no_training")
def _frozen_batch_norm(
    x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, momentum: float, eps: float
) -> Tensor:
    return F.batch_norm(x, mean, variance, weight, bias, eps=eps)


@rule("native_group_norm")
def _group_norm(
    x: Tensor, weight: Any, bias: Any, batch: int, channels: int, pixels: int, groups: int, eps: float
) -> Tensor | None:
    return F.group_norm(x, groups, weight, bias, eps) if x.shape[:2] == (batch, channels) else None


def rms_epsilon(x: Tensor, eps: float | None) -> float:
    """The default is that of the dtype which it computes in."""
    return torch.finfo(torch.float64 if x.dtype is _C.float64 else torch.float32).eps if eps is None else eps


@rule("_fused_rms_norm")
def rms_norm(x: Tensor, shape: Sequence[int], weight: Tensor | None, eps: float | None) -> Tensor:
    normalised = F._normalised("rms_norm", x, axis=x.ndim - len(shape), eps=rms_epsilon(x, eps))
    return F._affine("rms_norm", normalised, weight, None, tuple(shape), 0).to(x.dtype)


@rule("_weight_norm_interface")
def _weight_norm(direction: Tensor, length: Tensor, dim: int = 0) -> Tensor | None:
    others = [axis for axis in range(direction.ndim) if axis != dim]
    if not others or direction.dtype in F._HALVES:
        return None
    return direction * (length / (direction * direction).sum(others, keepdim=True).sqrt())


@rule("_scaled_dot_product_flash_attention_for_cpu")
def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> Tensor | None:
    if attn_mask is not None and attn_mask.dtype is not query.dtype:
        return None
    return F.scaled_dot_product_attention(
        query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa=True
    )
