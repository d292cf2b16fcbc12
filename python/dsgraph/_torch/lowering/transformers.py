"""The fused ops behind nn.MultiheadAttention and nn.TransformerEncoderLayer in evaluation mode."""

import math
from typing import Any

from dsgraph import _C
from dsgraph._C import Tensor
from dsgraph._torch import gpu
from dsgraph._torch.lowering.rules import rule
from dsgraph.nn import functional as F

_LONGEST_ON_GPU = 256
"""With no mask, torch has an attention kernel there that never holds the scores. It wins on longer inputs."""


def _additive(mask: Tensor, kind: int | None, dtype: _C.dtype) -> Tensor:
    """To these ops, any value but zero hides a key, and a query that sees no key gives NaNs."""
    hidden = (mask[:, None, None] if kind == 1 else mask) != 0
    filling = _C.where(hidden.all(-1, keepdim=True), math.nan, -math.inf)
    return _C.where(hidden, filling, 0).to(dtype)


@rule("_native_multi_head_attention", by_device=True)
def _multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    weight: Tensor,
    bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    averages: bool = True,
    mask_kind: int | None = None,
    *,
    on_gpu: bool,
) -> tuple[Tensor, ...] | None:
    batch, length, _ = query.shape
    if mask is not None and mask.ndim != (4 if mask_kind == 2 else 2):
        return None
    if on_gpu and mask is None and not need_weights and length > _LONGEST_ON_GPU:
        return None
    q, k, v = (
        F.linear(x, own_weight, own_bias).reshape(batch, length, heads, width // heads).transpose(1, 2)
        for x, own_weight, own_bias in zip(
            (query, key, value), weight.split(width), bias.split(width), strict=True
        )
    )
    mask = None if mask is None else _additive(mask, mask_kind, query.dtype)
    weights = []
    if need_weights:
        scores = _C.widened_matmul(q, k.transpose(2, 3)) * (1 / math.sqrt(width // heads))
        shares = (scores if mask is None else scores + mask).softmax(-1).to(query.dtype)
        mixed, weights = shares @ v, [shares.mean(1) if averages else shares]
    else:
        mixed = F.scaled_dot_product_attention(q, k, v, mask)
    return F.linear(mixed.transpose(1, 2).reshape(batch, length, width), out_weight, out_bias), *weights


@rule("_transformer_encoder_layer_fwd", by_device=True)
def _encoder_layer(x: Tensor, width: int, heads: int, *others: Any, on_gpu: bool) -> Tensor | None:
    projections, (uses_gelu, norms_first, eps), parameters = others[:4], others[4:7], others[7:15]
    mask, mask_kind = (*others[15:], None, None)[:2]

    def normalised(x: Tensor, which: int) -> Tensor:
        return F.layer_norm(x, (width,), parameters[2 * which], parameters[2 * which + 1], eps)

    seen = normalised(x, 0) if norms_first else x
    options: Any = *projections, mask, False, True, mask_kind
    attended = _multi_head_attention(seen, seen, seen, width, heads, *options, on_gpu=on_gpu)
    if attended is None:
        return None
    x = attended[0] + x if norms_first else normalised(attended[0] + x, 0)
    hidden = F.linear(normalised(x, 1) if norms_first else x, *parameters[4:6])
    if uses_gelu:
        hidden = F.gelu(hidden, "tanh" if on_gpu and gpu.fuses_approximate_gelu() else "none")
    else:
        hidden = hidden.relu()
    x = F.linear(hidden, *parameters[6:]) + x
    return x if norms_first else normalised(x, 1)
