"""Twins: torch tensors with symbolic sizes and no data, which stand for real ones in a rehearsal."""

import functools
import weakref
from typing import Any

import torch

from dsgraph._base.regions import Regions
from dsgraph._base.symbols import Number, Size
from dsgraph._torch import private
from dsgraph._torch.templates.log import Seen, place_in
from dsgraph._torch.templates.scalars import for_torch
from dsgraph._torch.templates.views import Layout


class Diverged(BaseException):
    """Ends a rehearsal, past any `except Exception` in the target. Its text is a clause about the target."""


class Memory:
    """A region of the caller's, or the storage of one op's result."""

    __slots__ = "is_usable", "number", "whole"

    def __init__(self, number: int | None, whole: Layout | None = None, *, is_usable: bool = True) -> None:
        self.number, self.whole = number, whole
        """That result's layout. None for a region."""
        self.is_usable = is_usable
        """False for a result whose shape no rule gives."""


class Value:
    """What a twin, or one of the caller's real tensors, stands for."""

    __slots__ = "device", "dtype", "is_inference", "layout", "memory"

    def __init__(
        self, memory: Memory, layout: Layout, dtype: torch.dtype, device: torch.device, is_inference: bool
    ) -> None:
        self.memory, self.layout, self.dtype = memory, layout, dtype
        self.device, self.is_inference = device, is_inference

    def viewed(self, layout: Layout) -> "Value":
        return Value(self.memory, layout, self.dtype, self.device, self.is_inference)

    def is_empty(self) -> bool:
        return any(type(size) is int and size == 0 for size in self.layout.shape)

    def is_symbolic(self) -> bool:
        return Size in map(type, self.layout.numbers())

    def seen(self) -> Seen:
        return Seen(None if self.is_empty() else self.memory.number, self.dtype, self.layout.at_hints())


def identity_of(numbers: tuple[Number, ...]) -> tuple[Any, ...]:
    """Gives a key for them that can be compared with no guard."""
    return tuple([number if type(number) is int else (id(number),) for number in numbers])


class _Twin(torch.Tensor):
    __torch_function__ = private.no_torch_function

    @classmethod
    def __torch_dispatch__(cls, *args: Any, **kwargs: Any) -> Any:
        raise RuntimeError("this tensor has no data: dsgraph made it to follow sizes. Pass dynamic=False")


class Twins:
    def __init__(self, regions: Regions, arguments: list[Any]) -> None:
        """No op may use the real `arguments`, whose sizes would pass for constants."""
        self._regions, self._arguments = regions, set(map(id, arguments))
        self.regions = [Memory(index) for index in range(len(regions.all))]
        # Twins die when real tensors would, since autograd takes over a gradient that nobody else holds.
        self._values: dict[int, tuple[Value, weakref.ref[torch.Tensor]]] = {}
        self._for_torch: dict[tuple[Any, ...], tuple[Any, ...]] = {}

    def _spelled(self, layout: Layout) -> tuple[Any, ...]:
        key = identity_of(layout.numbers())
        if key not in self._for_torch:
            shape, strides = (list(map(for_torch, numbers)) for numbers in layout[:2])
            self._for_torch[key] = shape, strides, for_torch(layout.offset)
        return self._for_torch[key]

    def _note(self, tensor: torch.Tensor, value: Value) -> None:
        self._values[id(tensor)] = value, weakref.ref(tensor, functools.partial(self._values.pop, id(tensor)))

    def make(self, value: Value) -> torch.Tensor:
        if value.is_inference != torch.is_inference_mode_enabled():
            with private.inference_mode(value.is_inference):
                return self.make(value)
        twin: torch.Tensor = private.make_wrapper(
            _Twin, *self._spelled(value.layout), dtype=value.dtype, device=value.device
        )
        twin.__class__ = torch.Tensor  # libraries treat subclasses otherwise
        self._note(twin, value)
        return twin

    def rebind(self, twin: torch.Tensor, value: Value) -> None:
        """Follows an op that changes a tensor's own layout."""
        if not self._values[id(twin)][0].memory.whole:
            raise Diverged("it changes the shape of an argument or a weight in place")
        private.restride(twin, *self._spelled(value.layout))
        self._note(twin, value)

    def check(self, tensor: torch.Tensor) -> None:
        known = self._values.get(id(tensor))
        if id(tensor) in self._arguments:
            raise Diverged("it reaches one of its arguments by another route too")
        if known and not known[0].memory.is_usable:
            raise Diverged("it uses a later result of an op, whose shape no rule gives")

    def close(self) -> None:
        self._values.clear()

    def peek(self, twin: torch.Tensor) -> Value:
        return self._values[id(twin)][0]

    def of(self, tensor: torch.Tensor) -> Value:
        self.check(tensor)
        if id(tensor) not in self._values:
            self._note(tensor, self.of_callers(tensor))
        return self._values[id(tensor)][0]

    def of_callers(self, tensor: torch.Tensor) -> Value:
        place = place_in(self._regions, tensor) if tensor.numel() else (None, 0)
        if place is None:
            raise Diverged("it makes a tensor behind torch's dispatcher")
        memory = Memory(None) if place[0] is None else self.regions[place[0]]
        layout = Layout(tuple(tensor.shape), tensor.stride(), place[1])
        return Value(memory, layout, tensor.dtype, tensor.device, tensor.is_inference())
