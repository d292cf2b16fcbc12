"""The target of a second wrapper, which replays the backward passes of a differentiable one's torch calls."""

import threading
import weakref
from collections.abc import Sequence
from typing import Any

from dsgraph import _C

_running = threading.local()


class BackwardTarget:
    def __init__(self, name: str, *, is_quiet: bool) -> None:
        self.name = name
        self.is_quiet = is_quiet
        """Whether a decline is only noted."""
        self.weights: list[Any] = []
        """As part of the state, those that are saved are read where they lie, and not copied to an anchor."""

    def __call__(self, identity: object, saved: Any, gradients: Any, sizes: Any) -> Any:
        return _running.backward.run(saved, gradients, sizes)


class Runner:
    """Guards cannot look into autograd's nodes, so a plain object stands for them among the arguments."""

    def __init__(self, graphed: _C.Graphed) -> None:
        self._graphed = graphed
        self._identities: weakref.WeakKeyDictionary[Any, object] = weakref.WeakKeyDictionary()

    def __call__(self, backward: Any, saved: Sequence[Any], gradients: Any, sizes: Any) -> Any:
        identity = self._identities.get(backward) or self._identities.setdefault(backward, object())
        before = getattr(_running, "backward", None)
        try:
            _running.backward = backward
            return self._graphed(identity, saved, gradients, sizes)
        finally:
            _running.backward = before
