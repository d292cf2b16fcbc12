"""The tensors that autograd saves during a recorded call.

Each goes into a Slot. That holds it as autograd would, until the call is known to replay. From then on the
slot is empty, and gives the tensor of whichever call's backward pass is running.
"""

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from dsgraph._torch import private

Saved = Sequence[torch.Tensor | RuntimeError]
"""One call's tensors. An error stands for one that has been changed in place, and is raised if it is used."""

_running = threading.local()


@contextlib.contextmanager
def supplying(saved: Saved) -> Iterator[None]:
    before = getattr(_running, "saved", ())
    try:
        _running.saved = saved
        yield
    finally:
        _running.saved = before


def _version(tensor: torch.Tensor) -> int:
    with private.no_function_modes():
        return int(private.version_of(tensor))


class Slot:
    def __init__(self, tensor: torch.Tensor) -> None:
        # With its history it would be in a cycle. A weight has none, and may yet be given other data.
        self.tensor: torch.Tensor | None = tensor if type(tensor) is torch.nn.Parameter else tensor.detach()
        self._version = _version(tensor)
        self._fetch: Callable[[], torch.Tensor | RuntimeError] | None = None

    def error(self) -> RuntimeError | None:
        """Torch's own, which it leaves to the hooks."""
        if self.tensor is None or (now := _version(self.tensor)) == self._version:
            return None
        return RuntimeError(
            "one of the variables needed for gradient computation has been modified by an inplace operation: "
            f"[{self.tensor.dtype} {list(self.tensor.shape)}] is at version {now}; "
            f"expected version {self._version} instead."
        )

    def empty(self, position: int | None) -> None:
        """`position` is its place among each call's tensors, unless it has an error."""
        error = self.error()
        self.tensor, self._fetch = None, lambda: error or _running.saved[position]

    def hand_to(self, pack: Callable[[Any], Any], unpack: Callable[[Any], torch.Tensor]) -> None:
        packed = pack(self.tensor)
        self.tensor, self._fetch = None, lambda: unpack(packed)

    def unpack(self) -> Any:
        found = self._fetch() if self._fetch else self.error() or self.tensor
        if isinstance(found, RuntimeError):
            raise RuntimeError(*found.args)
        return found


class Slots:
    """Those of one call, in the order in which they were filled."""

    def __init__(self, *, keeps_all: bool = False) -> None:
        self.callers_hooks = private.saving_hooks(False)
        """Checkpointing counts what is saved, so under any hooks a replay saves all that eager would."""
        self._made: list[weakref.ref[Slot]] = []
        self._kept: list[Slot] | None = [] if keeps_all or self.callers_hooks else None

    def _pack(self, tensor: torch.Tensor) -> Slot:
        slot = Slot(tensor)
        self._made.append(weakref.ref(slot))
        if self._kept is not None:
            self._kept.append(slot)
        return slot

    def start(self) -> None:
        private.push_saving_hooks(self._pack, Slot.unpack)

    def are_filling(self) -> bool:
        hooks = private.saving_hooks(False)
        return hooks is not None and hooks[0] == self._pack

    def stop(self) -> None:
        if self.are_filling():
            private.pop_saving_hooks()

    def all(self) -> list[Slot | None]:
        """Gives None for one whose node has gone, or has run."""
        return [reference() for reference in self._made]

    def give_back(self) -> None:
        """The call keeps its own history."""
        kept, self._kept = self._kept, None
        for slot in kept if kept and self.callers_hooks else ():
            slot.hand_to(*self.callers_hooks)
