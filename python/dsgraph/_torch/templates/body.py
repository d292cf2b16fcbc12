"""Writes a Resizer's scripts, which show a rehearsal's steps to a Recording as recorder.py does real ones."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from dsgraph import _C
from dsgraph._base.objects import leaves, mapped
from dsgraph._base.regions import Regions
from dsgraph._base.script import Tape
from dsgraph._base.symbols import Number, Term, hint_of
from dsgraph._torch import gpu
from dsgraph._torch.foreign import ForeignStep
from dsgraph._torch.library import DTYPES, OPAQUE
from dsgraph._torch.recorder import FILLS
from dsgraph._torch.schema import Op
from dsgraph._torch.templates.fragments import fragment_of, varying_parts
from dsgraph._torch.templates.layouts import key_of
from dsgraph._torch.templates.rehearsal import Step
from dsgraph._torch.templates.scalars import Real, is_symbolic, pin, spelled
from dsgraph._torch.templates.twins import Diverged, Memory, Value, identity_of
from dsgraph._torch.templates.views import Layout

_R = _C.Recording
_Fragments = dict[Any, tuple[_C.Script, list[_C.Tensor]] | None]
_ENDLESS = 1 << 44
"""Elements of memory that any view fits in."""


def _values_in(step: Step) -> list[Value]:
    return [leaf for leaf in leaves((step.args, step.kwargs)) if type(leaf) is Value]


def _densely(layout: Layout) -> Layout:
    """As `dense_strides` does."""
    strides: list[Number] = [0] * len(layout.shape)
    step: Number = 1
    for axis in sorted(range(len(strides)), key=lambda axis: (hint_of(layout.strides[axis]), -axis)):
        strides[axis], step = step, step * max(1, layout.shape[axis])
    return Layout(layout.shape, tuple(strides))


class _Writer:
    """Its script takes the Recording and the call's sizes."""

    def __init__(self, sizes: Term, device: str, fragments: _Fragments) -> None:
        self._recording = Term(None, ())
        self._tape = Tape(self._recording, sizes)
        self._on_gpu, self._fragments = device != "cpu", fragments
        self._wholes: dict[Memory, Term] = {}
        self._fixed: set[Memory] = set()
        """Those that hold the same constants at any sizes."""
        self._has_effects = self.can_undo_draws = False
        self.foreign: list[tuple[ForeignStep, Callable[..., Any]]] = []
        """Each step as it was recorded, and as an instance calls it."""

    def script(self) -> _C.Script:
        return self._tape.script(None)

    def _tell(self, method: Any, *args: Any) -> Term:
        return self._tape.call(method, self._recording, *args)

    # ---- Shadows, as in shadows.py ----

    def _blank(self, layout: Layout, dtype: torch.dtype) -> Term:
        return self._tell(_R.symbolic, layout.shape, layout.strides, DTYPES[dtype])

    def _shadow(self, value: Value) -> Term:
        return self._blank(value.layout, value.dtype) if value.is_empty() else self._view_of_memory(value)

    def _view_of_memory(self, value: Value) -> Term:
        raise NotImplementedError

    def _deliver(self, value: Value, source: Term, *, in_place: bool, is_fixed: bool = False) -> None:
        memory = value.memory
        if in_place:
            self._tape.call(_C.Tensor.copy_, self._shadow(value), source)
        elif memory.whole is None or not memory.is_usable:
            raise Diverged("one of its ops gives a tensor with gaps")
        else:
            self._wholes[memory] = self._blank(memory.whole, value.dtype)
            self._tell(_R.define, self._wholes[memory], source)  # this checks the shape
        is_fixed = is_fixed and not value.is_symbolic() and (not in_place or memory in self._fixed)
        (self._fixed.add if is_fixed else self._fixed.discard)(memory)

    def output(self, index: int, value: Value) -> None:
        self._tell(_R.output, index, self._shadow(value))

    # ---- Steps ----

    def _are_fixed(self, step: Step, but: list[Value]) -> bool:
        """Whether the operands are constants that no size changes."""
        operands = (value for value in _values_in(step) if value not in but and not value.is_empty())
        return not step.varies and all(value.memory in self._fixed for value in operands)

    def _check(self, value: Value, seen: _C.Tensor) -> None:
        if value.memory in self._fixed and not value.is_symbolic():
            return
        if self._has_effects and not value.is_empty():
            raise Diverged("it reads a value on the host after a random or custom op")
        self._tell(_R.check, self._shadow(value), seen)

    def add(self, step: Step) -> None:
        entry, op = step.entry, step.entry.op
        if op is None or op.name == "_local_scalar_dense.default":
            return self._check(step.args[0], entry.reads[0].values)
        if op.name == "is_pinned.default":
            return None
        if op.name == "_pin_memory.default":
            return self._deliver(step.results[0], self._shadow(step.args[0]), in_place=False)
        if entry.values is not None and entry.step is None:
            return self._add_constant(op, step, entry.values)
        if entry.values is not None and self._fold(op, step, entry.values):
            return None
        if entry.is_foreign or not self._lower(op, step):
            self._add_foreign(op, step)
        return None

    def _add_constant(self, op: Op, step: Step, values: list[_C.Tensor]) -> None:
        """Adds a fill, or a tensor of host data."""
        result = step.results[0]
        source = self._tell(_R.literal, values[0]) if values else None
        if op.name != "lift_fresh.default":
            for number in [*step.args[FILLS.get(op.base_name, len(step.args)) :], *step.kwargs.values()]:
                pin(number)
            source = source or self._tape.call(_C.zeros, (), dtype=DTYPES[result.dtype])
            source = self._tape.call(_C.Tensor.expand, source, result.layout.shape)
        assert source is not None
        self._deliver(result, source, in_place=op.is_in_place, is_fixed=True)

    def _fold(self, op: Op, step: Step, values: list[_C.Tensor]) -> bool:
        reads = {read.tensor: read.values for read in step.entry.reads}
        checked = [value for value in _values_in(step) if value.seen() in reads]
        if not self._are_fixed(step, checked):
            return False
        for value in checked:
            self._check(value, reads[value.seen()])
        written = self._written(step)
        for value, constant in zip(written + self._new(step), values, strict=True):
            self._deliver(value, self._tell(_R.literal, constant), in_place=value in written, is_fixed=True)
        return True

    def _lower(self, op: Op, step: Step) -> bool:
        written = op.written(step.args, step.kwargs, Value)
        results = written + self._new(step)
        arguments, on_gpu = (step.args, step.kwargs), results[0].device.type == "cuda"
        key = op.name, op.has_backward, step.key
        if key not in self._fragments:
            is_opaque = any(result.dtype in OPAQUE for result in results)
            self._fragments[key] = None if is_opaque else fragment_of(op, arguments, on_gpu=on_gpu)
        fragment = self._fragments[key]
        if fragment is None or (step.entry.values is not None and len(results) > len(fragment[1])):
            return False
        if not all(
            ours.shape == tuple(map(hint_of, theirs.layout.shape))
            and (op.is_in_place or ours.dtype is DTYPES[theirs.dtype])
            for ours, theirs in zip(fragment[1], results, strict=False)
        ):
            return False
        operands = [self._shadow(x) if type(x) is Value else spelled(x) for x in varying_parts(arguments)]
        if self._on_gpu:
            self._tell(_R.follow_rules, on_gpu and gpu.allows_tf32(op), True)
        lowered = self._tape.call(fragment[0], *operands)
        if self._on_gpu:
            self._tell(_R.follow_rules, False, False)
        count, is_fixed = len(fragment[1]), self._are_fixed(step, [])
        for at, result in enumerate(results[:count]):
            source = self._tape.call(operator.getitem, lowered, at) if count > 1 else lowered
            self._deliver(result, source, in_place=at < len(written), is_fixed=is_fixed)
        return True

    @staticmethod
    def _written(step: Step) -> list[Value]:
        operands = _values_in(step)
        return (
            [operands[position] for position in step.entry.step.written_positions] if step.entry.step else []
        )

    @staticmethod
    def _new(step: Step) -> list[Value]:
        operands = _values_in(step)
        return [value for value in step.results if not any(value is operand for operand in operands)]

    def _add_foreign(self, op: Op, step: Step) -> None:
        recorded, operands, written = step.entry.step, _values_in(step), self._written(step)
        if recorded is None:
            raise Diverged(f"the rule for {op.name} does not take symbolic sizes")
        results = written + self._new(step)
        layouts = [_densely(value.layout) for value in results]
        places = [self._blank(layout, value.dtype) for layout, value in zip(layouts, results, strict=True)]
        tensors = (*map(self._shadow, operands), *places)
        self._tell(_R.foreign, len(self.foreign), len(operands), tensors, recorded.capturable)
        for value, place in zip(results, places, strict=True):
            self._deliver(value, place, in_place=value in written)
        self._has_effects |= recorded.has_lasting_effects if self.can_undo_draws else recorded.has_effects
        call: Callable[..., Any] = recorded
        if step.varies:
            numbers = [
                (at, spelled(x)) for at, x in enumerate(leaves((step.args, step.kwargs))) if is_symbolic(x)
            ]
            forms = [(x.layout.strides, x.layout.offset * x.dtype.itemsize) for x in operands]
            sizes = mapped((numbers, forms, [layout[:2] for layout in layouts]), Real, spelled)
            call = functools.partial(recorded.call_resized, sizes)
        self.foreign.append((recorded, call))


class _Outliner(_Writer):
    """Shows each distinct step that depends on a size, once, on operands that come from nowhere."""

    def __init__(self, sizes: Term, device: str, fragments: _Fragments) -> None:
        super().__init__(sizes, device, fragments)
        self._keys: set[Any] = set()
        self._operands: dict[Value, int] = {}
        self._terms: dict[tuple[Any, ...], Term] = {}

    def _view_of_memory(self, value: Value) -> Term:
        place = self._operands.setdefault(value, len(self._operands)), value.dtype
        view = *place, identity_of(value.layout.numbers())
        if place not in self._terms:
            self._terms[place] = self._blank(Layout((_ENDLESS,), (1,)), value.dtype)
        if view not in self._terms:
            self._terms[view] = self._tape.call(_C.as_strided, self._terms[place], *value.layout)
        return self._terms[view]

    def _is_new(self, *key: Any) -> bool:
        self._operands.clear()
        self._has_effects = False
        is_new = key not in self._keys
        self._keys.add(key)
        return is_new

    def add(self, step: Step) -> None:
        entry = step.entry
        way = entry.op and (entry.op.overload, entry.op.has_backward), entry.is_foreign, entry.values is None
        if self._is_new(*way, step.key, key_of(step.results)):
            super().add(step)

    def mention(self, value: Value) -> None:
        if self._is_new(key_of(value)):
            self.output(0, value)


class Body(_Writer):
    """Shows every step, and fills its outliner meanwhile."""

    def __init__(self, sizes: Term, regions: Regions, region_bytes: tuple[Number, ...], device: str) -> None:
        super().__init__(sizes, device, {})
        self._outliner = _Outliner(sizes, device, self._fragments)
        self._spans, self.region_bytes = regions.spans(), region_bytes
        self._shadows: dict[tuple[Any, ...], Term] = {}
        self._is_in_outline = False
        if self._on_gpu:
            self._tell(_R.use_device, device)

    def resizer(self) -> _C.Resizer:
        return _C.Resizer(self._outliner.script(), self.script(), self._spans)

    def length_of(self, value: Value) -> Number:
        """Gives the elements in all of its memory."""
        memory = value.memory
        if memory.whole is not None:
            length: Number = math.prod(memory.whole.shape)
            return length
        return self.region_bytes[memory.number or 0] // value.dtype.itemsize

    def _view_of_memory(self, value: Value) -> Term:
        memory, layout = value.memory, value.layout
        if memory not in self._wholes:
            if memory.whole is not None or memory.number is None:
                raise Diverged("it uses a later result of an op only when its sizes are symbols")
            length = self.length_of(value)
            self._wholes[memory] = self._tell(_R.symbolic, length, 1, DTYPES[value.dtype], memory.number)
            if not self._spans[memory.number][-1]:  # it is no weight, whose size would be fixed
                self._outliner.mention(value.viewed(Layout((length,), (1,))))
        if layout is memory.whole:
            return self._wholes[memory]
        key = memory, identity_of(layout.numbers())
        if key not in self._shadows:
            self._shadows[key] = self._tape.call(_C.as_strided, self._wholes[memory], *layout)
        return self._shadows[key]

    def _set_in_outline(self, is_in_outline: bool) -> bool:
        if is_in_outline != self._is_in_outline:
            self._tell(_R.set_in_outline, is_in_outline)
        self._is_in_outline = is_in_outline
        return is_in_outline

    def add(self, step: Step) -> None:
        if self._set_in_outline(step.varies):
            self._outliner.add(step)
        super().add(step)

    def output(self, index: int, value: Value) -> None:
        if self._set_in_outline(value.is_symbolic()):
            self._outliner.mention(value)
        super().output(index, value)
