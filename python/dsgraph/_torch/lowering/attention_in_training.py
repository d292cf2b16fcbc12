"""A CPU's attention where it has a backward pass. Both hold the scores, so long sequences stay torch's."""

import math

from dsgraph import _C
from dsgraph._C import Tensor
from dsgraph._torch.lowering.rules import WITH_BACKWARD, rule
from dsgraph.nn import functional as F

_MOST_SCORES_PER_FEATURE = 4
"""With more keys than this for each element of a query, the scores would outweigh all else that it holds."""


def _is_small(query: Tensor, key: Tensor, mask: Tensor | None) -> bool:
    is_plain = query.shape[1] == key.shape[1] and (mask is None or mask.dtype is query.dtype)
    return is_plain and query.numel() > 0 and 0 < key.shape[2] <= _MOST_SCORES_PER_FEATURE * key.shape[3]


def _factor(query: Tensor, scale: float | None) -> float:
    return 1 / math.sqrt(query.shape[3]) if scale is None else scale


def _scores(query: Tensor, key: Tensor, is_causal: bool, mask: Tensor | None, scale: float | None) -> Tensor:
    scores = _C.widened_matmul(query, key.transpose(2, 3)) * _factor(query, scale)
    scores = scores if mask is None else scores + mask
    if not is_causal:
        return scores
    return _C.where(_C.arange(key.shape[2]) <= _C.arange(query.shape[2]).unsqueeze(1), scores, -math.inf)


@rule("_scaled_dot_product_flash_attention_for_cpu", table=WITH_BACKWARD)
def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, Tensor] | None:
    """It also gives the logarithm of each query's sum. Both are zeros for a query that sees no key."""
    if dropout_p or not _is_small(query, key, attn_mask):
        return None
    scores = _scores(query, key, is_causal, attn_mask, scale)
    highest = scores.amax(3, keepdim=True)
    is_blind = highest == -math.inf
    powers = (scores - _C.where(is_blind, 0, highest)).exp()
    total = powers.sum(3, keepdim=True)
    result = _C.widened_matmul(powers.to(value.dtype), value) * _C.where(is_blind, 0, 1 / total)
    return result.to(value.dtype), _C.where(is_blind, 0, total.log() + highest).squeeze(3)


@rule("_scaled_dot_product_flash_attention_for_cpu_backward")
def _attention_backward(
    g: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    result: Tensor,
    logarithm: Tensor,
    dropout_p: float,
    is_causal: bool,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, ...] | None:
    if dropout_p or not _is_small(query, key, attn_mask):
        return None
    shares = (_scores(query, key, is_causal, attn_mask, scale) - logarithm.unsqueeze(3)).exp()
    expected = (F._widened(g) * result).sum(3, keepdim=True)
    of_scores = (_C.widened_matmul(g, value.transpose(2, 3)) - expected) * shares * _factor(query, scale)
    of_scores = of_scores.to(g.dtype)
    return of_scores @ key, of_scores.transpose(2, 3) @ query, shares.to(g.dtype).transpose(2, 3) @ g
