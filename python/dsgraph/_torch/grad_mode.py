"""Inference calls that are made in grad mode, as most are when a user forgets `no_grad`.

Their values have to be those of grad mode: torch's transformer layers take another path without it, and a
target may differentiate inside itself. So the target runs in grad mode, and its tensors' histories are
dropped after.
"""

import functools
import re
import threading
from collections.abc import Callable, Iterable
from types import FunctionType
from typing import Any

import torch

from dsgraph import _C
from dsgraph._base.objects import is_a, leaves
from dsgraph._torch import private


class _Thread(threading.local):
    """Not a ContextVar, since setting one back allocates, and so can fail."""

    is_dropping = False


_thread = _Thread()
is_dropping: Callable[[], bool] = functools.partial(getattr, _thread, "is_dropping")
"""Whether this is part of such a call. No wrapper inside it has to decline for the sake of gradients."""

_SWITCHES_ON = frozenset(["enable_grad", "set_grad_enabled"])
_DIFFERENTIATES = frozenset(["autograd", "backward", "requires_grad_"])
_REFUSAL = re.compile(
    r"(?<!not )requires? grad|automatic differentiation|Inference tensors|inplace|graph leaves"
)
_PLAIN = (torch.Tensor, type(None), bool, int, float, str)


def in_grad_mode(enabled: bool, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """It avoids `torch.no_grad()` and its kin, which Ctrl-C can leave switched on."""
    switch, had_grad = private.set_grad_enabled or torch.set_grad_enabled, torch.is_grad_enabled()
    try:
        switch(enabled)
        return function(*args, **kwargs)
    finally:
        switch(had_grad)


def _names_in(state: _C.Snapshot) -> set[str]:
    """Gives the names in the target's own code, and the names of the decorators that it holds."""
    objects = state.objects()
    functions = [x for x in objects if type(x) is FunctionType and not str(x.__module__).startswith("torch.")]
    names = {name for function in functions for name in function.__code__.co_names}
    return names | ({"enable_grad"} if torch.enable_grad in set(map(type, objects)) else set())


def _tensors_in(roots: list[Any]) -> Iterable[torch.Tensor]:
    found = list(leaves(roots))
    if not all(is_a(value, _PLAIN) for value in found):
        found = _C.snapshot_state(found, {}).objects()
    return (value for value in found if is_a(value, torch.Tensor))


def drop_history(tensor: torch.Tensor) -> None:
    if private.is_view(tensor):  # which `detach_` refuses
        private.swap_contents(tensor, tensor.detach())
    else:
        tensor.detach_()


class GradModeCalls:
    """Makes such calls of a target that is in one state."""

    def __init__(self, state: _C.Snapshot) -> None:
        names = _names_in(state)
        self._state = state
        self._held = [tensor for tensor, *_ in state.tensors() if is_a(tensor, torch.Tensor)]
        self._keeps_history = not names.isdisjoint(_SWITCHES_ON)
        """A target that switches grad mode on may mean to return a history."""
        self.differentiates = self._keeps_history or not names.isdisjoint(_DIFFERENTIATES)

    def is_redundant(self) -> bool:
        """Whether an enclosing call will drop the histories anyway."""
        return is_dropping() and not self.differentiates

    def call(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        had_history = [x for x in (*self._held, *_tensors_in([args, kwargs])) if x.grad_fn is not None]
        was_dropping = is_dropping()
        try:
            _thread.is_dropping = not self.differentiates
            result = function(*args, **kwargs)
        finally:
            _thread.is_dropping = was_dropping  # with no call before it, where Ctrl-C could land
        if not self._keeps_history:
            stored = (
                [] if self._state.holds() else [x for x in self._state.changed() if is_a(x, (dict, list))]
            )
            stored += [dict.get(holder, key) for holder, key in self._state.volatiles()]
            for tensor in (*self._held, *_tensors_in([result, args, kwargs, stored])):
                if tensor.grad_fn is not None and not any(tensor is other for other in had_history):
                    drop_history(tensor)
        return result


def is_autograds_refusal(error: Exception) -> bool:
    """Whether it refuses something that no-grad allows, such as `out=` or a write to a weight."""
    return isinstance(error, RuntimeError | BufferError) and _REFUSAL.search(str(error)) is not None
