"""The `grad` attributes of the caller's tensors, for a target that reads or sets them: a training step."""

import functools
import sys
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch

from dsgraph._base.errors import Decline
from dsgraph._torch import private

Ask = Callable[[torch.Tensor], bool]


def _has_no_hooks(leaf: torch.Tensor) -> bool:
    return leaf.is_leaf and not private.tensor_hooks(leaf) and not private.accumulation_hooks(leaf)


def _lacks_grad(leaf: torch.Tensor) -> bool:
    return _has_no_hooks(leaf) and leaf.grad is None


def _has_grad(leaf: torch.Tensor) -> bool:
    return _has_no_hooks(leaf) and leaf.grad is not None


def _has_this_grad(grad: "weakref.ref[torch.Tensor]", leaf: torch.Tensor) -> bool:
    return _has_grad(leaf) and leaf.grad is grad()


def _holders(leaf: torch.Tensor) -> tuple[int, ...]:
    grad: Any = leaf.grad
    storage = grad.untyped_storage()
    counts = private.use_count(grad), private.storage_use_count(private.native_address(storage))
    return sys.getrefcount(grad), sys.getrefcount(storage), weakref.getweakrefcount(grad), *counts


@functools.cache
def _sole_holders() -> tuple[int, ...]:
    leaf = torch.zeros(1, device="cpu")
    leaf.grad = torch.zeros_like(leaf)
    return _holders(leaf)


def recycled(allocate: Callable[[], torch.Tensor], leaf: torch.Tensor) -> torch.Tensor:
    """Gives the last step's gradient if nobody else holds it. Eager would free it, and allocate another."""
    if leaf.grad is None or not _is_like_new(leaf.grad, leaf) or _holders(leaf) != _sole_holders():
        return allocate()
    return leaf.grad


def _is_like_new(grad: torch.Tensor, leaf: torch.Tensor) -> bool:
    is_plain = type(grad) is torch.Tensor and grad.layout is torch.strided and not grad.requires_grad
    return (
        is_plain
        and grad.stride() == leaf.stride()
        and grad.untyped_storage().nbytes() == leaf.nbytes
        and grad.untyped_storage().resizable()  # its memory is torch's own
        and not vars(grad)
    )


def set_grads(leaves: Iterable[torch.Tensor], grads: Iterable[torch.Tensor | None]) -> None:
    for leaf, grad in zip(leaves, grads, strict=True):
        leaf.grad = grad


class Grads:
    def __init__(self, callers: list[torch.Tensor]) -> None:
        self._leaves = {id(x): x for x in callers if x.is_leaf}
        self._before = {at: weakref.ref(x.grad) for at, x in self._leaves.items() if x.grad is not None}
        self._known = set(map(id, callers))
        self._used: dict[int, torch.Tensor] = {}
        self.cleared: set[int] = set()
        """The ids of the leaves that had lost their old gradients by their first backward pass."""

    def note_use(self, tensor: torch.Tensor) -> None:
        if id(tensor) not in self._leaves:
            raise Decline("state", "it uses the grad attribute of a tensor that is no leaf of the caller's")
        if not _has_no_hooks(tensor):
            raise Decline(
                "hooks", "a weight or an argument has gradient hooks, which have to fire every time"
            )
        self._used[id(tensor)] = tensor

    def note_accumulation(self, leaf: torch.Tensor) -> None:
        self.note_use(leaf)
        if leaf.grad is None and id(leaf) in self._before:
            self.cleared.add(id(leaf))

    def _is_kept(self, leaf: torch.Tensor) -> bool:
        before = self._before.get(id(leaf))
        return leaf.grad is None if before is None else leaf.grad is not None and leaf.grad is before()

    def changed(self) -> list[torch.Tensor]:
        return [leaf for leaf in self._used.values() if not self._is_kept(leaf)]

    def unknown(self) -> list[Any]:
        """Gives the gradients that outlast the call, and are not yet part of the target's state."""
        kept = (leaf.grad for leaf in self._leaves.values() if self._is_kept(leaf))
        return [grad for grad in kept if grad is not None and id(grad) not in self._known]

    def conditions(self) -> Iterable[tuple[Ask, torch.Tensor]]:
        for at, leaf in self._used.items():
            if (before := self._before.get(at)) is None:
                yield _lacks_grad, leaf
            else:
                yield (
                    functools.partial(_has_this_grad, before) if id(before()) in self._known else _has_grad,
                    leaf,
                )

    def rewind(self) -> Callable[[], None]:
        """Makes them look as they did before the call, for a rehearsal. Gives what puts them back."""
        leaves = list(self._used.values())
        restore = functools.partial(set_grads, leaves, [leaf.grad for leaf in leaves])
        for at, leaf in self._used.items():
            if (before := self._before.get(at)) is None:
                leaf.grad = None
            elif (grad := before()) is not None or leaf.grad is None:
                leaf.grad = leaf.new_empty_strided(leaf.shape, (0,) * leaf.ndim) if grad is None else grad
        return restore

    def had_grad(self, leaf: torch.Tensor) -> bool:
        return id(leaf) in self._before and id(leaf) in self._used
