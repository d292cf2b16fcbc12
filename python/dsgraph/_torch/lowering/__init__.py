"""ATen ops written with our tensor functions. Each rule gets the op's arguments, with shadows for tensors."""

from typing import Any

from dsgraph._C import Tensor
from dsgraph._torch.lowering import (
    activations,
    convolutions,
    elementwise,
    images,
    indexing,
    layers,
    recurrent,
    reductions,
    sized,
    structure,
    transformers,
)
from dsgraph._torch.lowering.rules import DEVICE_DEPENDENT, RULES, SIZED

__all__ = [
    "activations",
    "convolutions",
    "elementwise",
    "images",
    "indexing",
    "layers",
    "lower",
    "recurrent",
    "reductions",
    "sized",
    "structure",
    "transformers",
]


def lower(
    name: str, args: list[Any], kwargs: dict[str, Any], *, on_gpu: bool, is_sized: bool = False
) -> tuple[Tensor, ...]:
    """Gives the op's first results, or none if torch has to run it.

    Torch has accepted these arguments, so an error only means that our function does not take them.
    """
    rule = RULES.get(name) or (SIZED.get(name) if is_sized else None)
    if name in DEVICE_DEPENDENT:
        kwargs = {**kwargs, "on_gpu": on_gpu}
    try:
        result = rule(*args, **kwargs) if rule else None
    except (TypeError, ValueError, IndexError, OverflowError):
        return ()
    return () if result is None else result if type(result) is tuple else (result,)
