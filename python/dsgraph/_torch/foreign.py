"""Foreign steps: ops that torch runs for us inside a program."""

from typing import Any, NamedTuple

import torch

from dsgraph import _C
from dsgraph._torch import collectives, gpu
from dsgraph._torch.schema import Op, leaves, mapped, tensors_in
from dsgraph._torch.shadows import as_torch, shared


class _Input:
    """Stands for a tensor among the recorded arguments."""


class _GivenGenerator:
    """Stands for a generator among the call's arguments."""


class _Expected(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype


def _is_generator(value: object) -> bool:
    return type(value) is torch.Generator


def _lies_as(tensor: torch.Tensor | _C.Tensor, strides: tuple[int, ...]) -> bool:
    axes = zip(tensor.shape, tensor.stride(), strides, strict=True)
    return tensor.numel() > 0 and all(size == 1 or actual == wanted for size, actual, wanted in axes)


def _as_recorded(operand: _C.Tensor, on_cpu: bool, strides: tuple[int, ...]) -> torch.Tensor:
    """In a GPU's program every value lies there. Torch's GPU kernels are also particular about strides."""
    tensor = as_torch(operand.cpu() if on_cpu and operand.device != "cpu" else operand)
    if tensor.stride() == strides:
        return tensor
    if _lies_as(tensor, strides):  # torch tells a memory format by the strides of size-1 dimensions too
        return tensor.as_strided(tensor.shape, strides)
    if operand.device == "cpu":
        return tensor
    distinct = tensor[tuple(slice(None if stride else 1) for stride in strides)]
    if not tensor.numel() or _C.may_repeat(distinct.shape, strides):
        return tensor
    return tensor.new_empty_strided(distinct.shape, strides).copy_(distinct).as_strided(tensor.shape, strides)


def _store(place: _C.Tensor, value: torch.Tensor) -> None:
    if value.is_cpu and place.device != "cpu":
        place.copy_(shared(value))
    elif (room := as_torch(place)).data_ptr() != value.data_ptr():
        room.copy_(value)


class ForeignStep:
    """Called with the step's inputs, then the new values of those that it writes, then its other
    results, and then the caller's generators.

    To the graph it is pure: an op that writes in place is given a copy, which becomes a result.
    """

    def __init__(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        inputs = tensors_in((args, kwargs))
        written = {id(tensor) for tensor in op.written(args, kwargs)}
        self.op = op
        self.has_effects = op.draws(args, kwargs) or not op.is_aten
        self.capturable = gpu.is_capturable(op, args, kwargs, result)
        self.written_positions = [position for position, tensor in enumerate(inputs) if id(tensor) in written]
        self._forms = [(tensor.is_cpu, tensor.stride()) for tensor in inputs]
        self._arguments = mapped((args, kwargs), torch.Tensor, lambda _: _Input())
        if collectives.is_blocking(op, args, kwargs):
            self._arguments = mapped(self._arguments, torch.ScriptObject, collectives.weakened)
        # For each leaf of the result: its position, and the tensor or the value that it has to be.
        self._expected = [
            (position, _Expected(leaf.shape, leaf.dtype) if isinstance(leaf, torch.Tensor) else leaf)
            for position, leaf in enumerate(leaves(result))
            if id(leaf) not in written
        ]
        self._num_leaves = len(list(leaves(result)))

    def bind_generators(self, objects: list[Any]) -> list[int]:
        """Leaves out the generators that are among the call's `objects`, and gives their positions there."""
        # The dispatcher hands over a new Python object for the same generator.
        given = {x._cdata: position for position, x in enumerate(objects) if _is_generator(x)}
        positions = []

        def leave_out(generator: Any) -> Any:
            if generator._cdata not in given:
                return generator
            positions.append(given[generator._cdata])
            return _GivenGenerator()

        self._arguments = mapped(self._arguments, torch.Generator, leave_out)
        return positions

    def new_tensors(self, result: Any) -> list[torch.Tensor]:
        found = list(leaves(result))
        return [found[position] for position, expected in self._expected if isinstance(expected, _Expected)]

    def _is_as_recorded(self, result: Any) -> bool:
        found = [_Expected(x.shape, x.dtype) if isinstance(x, torch.Tensor) else x for x in leaves(result)]
        return len(found) == self._num_leaves and all(
            found[position] == expected for position, expected in self._expected
        )

    def __call__(self, *operands: Any) -> bool:
        inputs = [_as_recorded(operand, *form) for operand, form in zip(operands, self._forms, strict=False)]
        places = [x for x in operands[len(inputs) :] if isinstance(x, _C.Tensor)]
        generators = iter(operands[len(inputs) + len(places) :])
        if not self.op.is_aten:  # it may keep them, and the arena will be overwritten
            inputs = [tensor.clone() for tensor in inputs]
        for position, place in zip(self.written_positions, places, strict=False):
            inputs[position] = self._room_for(position, inputs[position], place).copy_(inputs[position])
        supply = iter(inputs)
        args, kwargs = mapped(
            self._arguments,
            (_Input, _GivenGenerator),
            lambda x: next(supply if type(x) is _Input else generators),
        )
        if not self.op.is_aten:
            args, kwargs = mapped((args, kwargs), collectives.WeakGroup, collectives.WeakGroup.boxed)
        with torch._C._DisableAutocast():  # the recording already holds its casts
            result = self.op.settled(args, kwargs, self.op.overload(*args, **kwargs))
        if not self._is_as_recorded(result):
            return False
        values = [*(inputs[position] for position in self.written_positions), *self.new_tensors(result)]
        for place, value in zip(places, values, strict=True):
            if place.shape != value.shape:
                return False
            _store(place, value.detach())
        return True

    def _room_for(self, position: int, old: torch.Tensor, place: _C.Tensor) -> torch.Tensor:
        """Where the op writes: the result's place, if that has eager's strides. Draws depend on them."""
        strides = self._forms[position][1]
        if self.op.is_in_place and place.device == str(old.device) and _lies_as(place, strides):
            return as_torch(place).as_strided(place.shape, strides)
        return old.new_empty_strided(old.shape, strides)
