"""nn.TransformerEncoder drops a batch's padding by making a nested tensor, whose size depends on data.

While it is recorded, it gets the padded batch in that tensor's place. Its layers hide the padding with a
mask, and zeros are put there at the end, as torch puts them.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch

from dsgraph._base.objects import mapped
from dsgraph._torch import private

STARTS = private.is_left_aligned, private.nested_from_mask
"""The functions that the encoder begins with."""
_Call = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]


def _is_called_by_plain_encoder() -> bool:
    """Only then can no other code get hold of the stand-in."""
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__package__", "").startswith("dsgraph"):
        frame = frame.f_back
    if frame is None or frame.f_code is not torch.nn.TransformerEncoder.forward.__code__:
        return False
    return all(
        type(layer) is torch.nn.TransformerEncoderLayer
        and not (private.forward_hooks(layer) or private.forward_pre_hooks(layer))
        for layer in frame.f_locals["self"].layers
    )


def _kept_by(mask: torch.Tensor) -> torch.Tensor:
    """Torch keeps as many leading positions as the mask has true ones."""
    return torch.ones_like(mask).cumsum(1) <= mask.sum(1, keepdim=True)


class PaddedBatches:
    def __init__(self) -> None:
        self._batch: torch.Tensor | None = None
        self._padding: torch.Tensor
        self.are_in_use = False

    def _hold(self, batch: torch.Tensor | None) -> Any:
        self._batch, self.are_in_use = batch, batch is not None
        if batch is None:
            del self._padding
        return batch

    def _start(self, call: _Call, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not _is_called_by_plain_encoder():
            return call(func, args, kwargs)
        x, mask = args
        if x.is_nested or mask.shape != x.shape[:2]:
            return call(func, args, kwargs)
        kept = _kept_by(mask)
        if func is private.is_left_aligned:
            return bool((kept == mask).all())
        if not kept.any():  # torch will raise
            return call(func, args, kwargs)
        self._padding = ~kept
        return self._hold(x.masked_fill(self._padding.unsqueeze(2), 0))  # a NaN there would spread

    def call(self, call: _Call, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """`call` runs a function as the mode otherwise would."""
        batch = self._batch
        if batch is None:
            return self._start(call, func, args, kwargs)
        name, takes_batch = getattr(func, "__name__", ""), bool(args) and args[0] is batch
        if takes_batch and func is private.encoder_layer:
            return self._hold(call(func, (*args[:-2], self._padding, 1), kwargs))
        if takes_batch and name == "to_padded_tensor":
            result = batch.masked_fill(self._padding.unsqueeze(2), 0)
            self._hold(None)
            return result
        if takes_batch and name in ("dim", "__get__"):
            return getattr(getattr(func, "__self__", None), "__name__", "") == "is_nested" or call(
                func, args, kwargs
            )

        def nested(x: torch.Tensor) -> torch.Tensor:
            """A layer has left its fast path. The recording will decline."""
            return private.nested_from_mask(x, ~self._padding, mask_check=False) if x is batch else x

        return call(func, *mapped((args, kwargs), torch.Tensor, nested))
