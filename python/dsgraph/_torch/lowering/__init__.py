"""ATen ops written with our tensor functions. Each rule gets the op's arguments, with shadows for tensors."""

from typing import Any

from dsgraph._C import Tensor
from dsgraph._torch.lowering import (
    activations,
    attention_in_training,
    convolution_backward,
    convolutions,
    elementwise,
    images,
    images_in_training,
    indexing,
    layers,
    losses,
    norms_in_training,
    optimizers,
    recurrent,
    reductions,
    sized,
    slopes,
    structure,
    transformers,
)
from dsgraph._torch.lowering.rules import DEVICE_DEPENDENT, RULES, SIZED, WITH_BACKWARD

__all__ = [
    "activations",
    "attention_in_training",
    "convolution_backward",
    "convolutions",
    "elementwise",
    "images",
    "images_in_training",
    "indexing",
    "layers",
    "losses",
    "lower",
    "norms_in_training",
    "optimizers",
    "recurrent",
    "reductions",
    "sized",
    "slopes",
    "structure",
    "transformers",
]


def lower(
    name: str,
    args: list[Any],
    kwargs: dict[str, Any],
    *,
    on_gpu: bool,
    has_backward: bool = False,
    is_sized: bool = False,
) -> tuple[Tensor, ...]:
    """Gives the new values of what the op writes, then its first results, or none if torch has to run it.

    Torch has accepted these arguments, so an error only means that our function does not take them.
    """
    rule = RULES.get(name) or (SIZED.get(name) if is_sized else None)
    if has_backward and name in WITH_BACKWARD:
        rule = WITH_BACKWARD[name]
    if rule in DEVICE_DEPENDENT:
        kwargs = {**kwargs, "on_gpu": on_gpu}
    try:
        result = rule(*args, **kwargs) if rule else None
    except (TypeError, ValueError, IndexError, OverflowError):
        return ()
    return tuple(x for x in (result if isinstance(result, tuple) else [result]) if x is not None)
