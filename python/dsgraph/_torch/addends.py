"""Two composite ops add an operand in place in eager, but out of place under any dispatch mode.

There, an addend that is too large would grow the result where eager raises, and a wider one would promote it.
"""

from collections.abc import Sequence
from typing import Any

import torch

from dsgraph._torch import private

FUNCTIONS = frozenset(["linear", "scaled_dot_product_attention"])


def _exceeds(addend: torch.Tensor, shape: Sequence[int]) -> bool:
    sizes = zip(reversed(addend.shape), reversed(shape), strict=False)
    return addend.ndim > len(shape) or any(own != 1 and room == 1 for own, room in sizes)


def _bias_differs(input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> bool:
    if bias is None or input.is_nested:
        return False
    promotes = not private.is_any_autocast_enabled() and torch.result_type(input, bias) is not input.dtype
    return promotes or _exceeds(bias, (*input.shape[:-1], *weight.shape[:-1]))


def _mask_differs(
    query: torch.Tensor,
    key: torch.Tensor,
    value: Any,
    attn_mask: torch.Tensor | None = None,
    *_: Any,
    **__: Any,
) -> bool:
    if attn_mask is None or query.is_nested or key.is_nested:
        return False
    rank = max(query.ndim, key.ndim)
    own, other = ((1,) * (rank - x.ndim) + x.shape[:-2] for x in (query, key))
    batch = [theirs if size == 1 else size for size, theirs in zip(own, other, strict=False)]
    return _exceeds(attn_mask, (*batch, *query.shape[-2:-1], *key.shape[-2:-1]))


def would_differ(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    try:
        return (_bias_differs if name == "linear" else _mask_differs)(*args, **kwargs)
    except (TypeError, AttributeError):  # these are not its arguments, and torch will say so
        return False
