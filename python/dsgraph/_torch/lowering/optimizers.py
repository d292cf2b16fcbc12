"""The fused optimizers. Each new value is one chain, which a program computes in the old one's memory."""

import functools
from collections.abc import Sequence
from typing import Any

from dsgraph import _C
from dsgraph._C import Tensor
from dsgraph._torch.lowering.rules import rule
from dsgraph.nn import functional as F


def _scalar(value: Any) -> Tensor:
    return (
        value.reshape(()).to(_C.float64)
        if isinstance(value, Tensor)
        else _C.full((), value, dtype=_C.float64)
    )


def _new_values(old: Sequence[Sequence[Tensor]], new: list[list[Tensor]]) -> tuple[Tensor, ...]:
    """Takes the op's lists, and for each weight its new value in each of those that are not empty."""
    lists = [each for each in old if each]
    return tuple(
        values[at].to(x.dtype) for at, each in enumerate(lists) for x, values in zip(each, new, strict=True)
    )


def _adam(
    decouples: bool,
    weights: list[Tensor],
    grads: list[Tensor],
    means: list[Tensor],
    squares: list[Tensor],
    largest: list[Tensor],
    steps: list[Tensor],
    *,
    lr: Any,
    beta1: float,
    beta2: float,
    weight_decay: float,
    eps: float,
    amsgrad: bool,
    maximize: bool,
    **scaling: Any,
) -> tuple[Tensor, ...] | None:
    if any(x is not None for x in scaling.values()) or amsgrad != bool(largest):
        return None
    # All the weights' corrections are computed at once.
    counts, lr, dtype = (
        _C.stack([x.reshape(()) for x in steps]).to(_C.float64),
        _scalar(lr),
        F._widened(weights[0]).dtype,
    )
    rates = (-lr / (1 - _scalar(beta1) ** counts)).to(dtype)
    corrections = (1 - _scalar(beta2) ** counts).rsqrt().to(dtype)
    kept, new = (1 - lr * weight_decay).to(dtype), []
    for at, given in enumerate(zip(weights, grads, means, squares, strict=True)):
        weight, g, mean, square = map(F._widened, given)
        g = -g if maximize else g
        if weight_decay:
            weight, g = (weight * kept, g) if decouples else (weight, weight * weight_decay + g)
        mean = mean * beta1 + g * (1 - beta1)
        square = square * beta2 + g * g * (1 - beta2)
        spreads = [square, *[_C.maximum(largest[at], square) for _ in range(amsgrad)]]
        step = mean / (spreads[-1].sqrt() * corrections[at] + eps)
        new.append([step * rates[at] + weight, given[1], mean, *spreads])
    return _new_values((weights, grads, means, squares, largest), new)


rule("_fused_adam_ _fused_adam_.tensor_lr")(functools.partial(_adam, False))
rule("_fused_adamw_ _fused_adamw_.tensor_lr")(functools.partial(_adam, True))


@rule("_fused_sgd_ _fused_sgd_.tensor_lr")
def _sgd(
    weights: list[Tensor],
    grads: list[Tensor],
    velocities: list[Tensor],
    *,
    weight_decay: float,
    momentum: float,
    lr: Any,
    dampening: float,
    nesterov: bool,
    maximize: bool,
    is_first_step: bool,
    **scaling: Any,
) -> tuple[Tensor, ...] | None:
    if any(x is not None for x in scaling.values()) or bool(momentum) != bool(velocities):
        return None
    rate, new = (-_scalar(lr)).to(F._widened(weights[0]).dtype), []
    for at, (weight, grad) in enumerate(zip(map(F._widened, weights), grads, strict=True)):
        g = -F._widened(grad) if maximize else F._widened(grad)
        step = velocity = g = weight * weight_decay + g if weight_decay else g
        if momentum and not is_first_step:
            step = velocity = F._widened(velocities[at]) * momentum + g * (1 - dampening)
        if nesterov:
            step = velocity * momentum + g
        new.append([step * rate + weight, grad, velocity])
    return _new_values((weights, grads, velocities), new)
