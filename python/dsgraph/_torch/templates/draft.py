"""A template in the making: its symbols, its arguments' twins, and torch's part of its scripts."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from dsgraph import _C
from dsgraph._base.errors import users_line
from dsgraph._base.objects import leaves
from dsgraph._base.regions import Region, Regions
from dsgraph._base.script import Tape
from dsgraph._base.symbols import Facts, Number, Size, Term, hint_of
from dsgraph._base.tensors import span
from dsgraph._torch.recorder import TorchRecorder
from dsgraph._torch.templates import scalars
from dsgraph._torch.templates.body import Body
from dsgraph._torch.templates.rehearsal import Rehearsal
from dsgraph._torch.templates.twins import Diverged, Twins, Value
from dsgraph._torch.templates.views import Layout, Shape
from dsgraph._torch.training.call import Tensors, TrainingCall

_LEAST_SIZE = 2
"""Smaller ones broadcast or leave a tensor empty, and stay constants."""


def _with_guesses(groups: Sequence[int], call: _C.Snapshot) -> list[int]:
    """The lengths of ids and masks will change too, if they have not yet. Each gets a negative group."""
    sizes, guessed = call.sizes(), list(groups)
    tensors = [
        (x, range(first, first + 2 * x.ndim, 2))
        for (x, *_), first in zip(call.tensors(), call.first_sizes(), strict=True)
    ]
    lengths = {sizes[at] for x, axes in tensors if not x.is_floating_point() for at in axes if not groups[at]}
    for position in (at for _, axes in tensors for at in axes):
        if not groups[position] and sizes[position] in lengths and sizes[position] >= _LEAST_SIZE:
            guessed[position] = -sizes[position]
    return guessed


class Draft:
    Diverged = Diverged
    is_symbolic = staticmethod(lambda value: scalars.is_symbolic(scalars.inner(value)))
    hint = staticmethod(lambda value: scalars.hint(scalars.inner(value)))
    spelled = staticmethod(lambda value: scalars.spelled(scalars.inner(value)))

    def __init__(
        self, recorder: TorchRecorder, regions: Regions, call: _C.Snapshot, groups: list[int] | None
    ) -> None:
        """`groups` is as a family's History has it. With none, no size is a symbol."""
        assert recorder.log is not None
        self._regions, self._hints = regions, call.sizes()
        self._groups = _with_guesses(groups, call) if groups else [0] * len(self._hints)
        self.sizes = Term(None, (), self._hints)
        """The scripts' argument."""
        self.guards: list[tuple[Term, str]] = []
        """Each with the line that led to it."""
        self.facts = Facts(self._add_guard)
        self.facts.on_hash = lambda size: self._hashed.append((size, users_line()))
        self._hashed: list[tuple[Size, str]] = []
        self.symbols: dict[int, Size] = {}
        """Under their groups."""
        self._formulas: list[Number] = list(self._hints)
        self._layouts: dict[int, Layout] = {}
        self._twins = Twins(regions, [tensor for tensor, *_ in call.tensors()])
        self._rehearsal = Rehearsal(recorder.log, self._twins)
        self._rehearsal.is_training = recorder.training is not None
        self._recorded, self._rewinds = recorder.training, bool(recorder.rewinds)
        self._training: TrainingCall | None = None
        self._twin_of: dict[int, torch.Tensor] = {}
        self._restore_grads: Callable[[], None] | None = None

    def _add_guard(self, term: Term) -> None:
        op = self._rehearsal.op_name
        self.guards.append((term, users_line() + (f", in {op}" if op else "")))

    def close(self) -> None:
        """Breaks the cycles that would keep the call's tensors alive until the collector ran."""
        if self._restore_grads:
            self._restore_grads()
        if self._training:
            self._training.empty_slots()
        self.facts.close()
        self._twins.close()
        self._training = self._recorded = None
        vars(self._rehearsal).clear()

    # ---- Arguments ----

    def _size_at(self, position: int, name: str) -> Number:
        group, hint = self._groups[position], self._hints[position]
        if group and hint >= _LEAST_SIZE:
            if group not in self.symbols:
                term = Term(operator.getitem, (self.sizes, position), hint)
                self.symbols[group] = self.facts.atom(term, name, _LEAST_SIZE)
            self._formulas[position] = self.symbols[group]
        return self._formulas[position]

    def integer(self, position: int, name: str) -> Any:
        return scalars.for_python(self._size_at(position, name))

    def _layout_of(self, tensor: torch.Tensor, first: int, name: str) -> tuple[Shape, Shape]:
        axes, groups = range(tensor.ndim), self._groups
        shape = tuple(self._size_at(first + 2 * axis, f"{name}.shape[{axis}]") for axis in axes)
        has_guess = any(groups[first + 2 * axis] < 0 for axis in axes)
        strides: list[Number] = list(tensor.stride())
        steps: dict[int, Number] = {}  # the strides that follow from those inside them
        for axis in sorted(axes, key=lambda axis: (tensor.stride(axis), tensor.shape[axis] > 1)):
            position = first + 2 * axis + 1
            if (groups[position] or has_guess) and tensor.stride(axis) == self._hints[position]:
                own = steps.get(self._hints[position])
                own = self._size_at(position, f"{name}.stride({axis})") if own is None else own
                strides[axis] = self._formulas[position] = own
            steps[hint_of(strides[axis] * shape[axis])] = strides[axis] * shape[axis]
        return shape, tuple(strides)

    def twin(self, tensor: torch.Tensor, number: int, first: int, name: str) -> Any:
        """The tensor is that one among the call's, and its sizes begin at `first`."""
        value = self._twins.of_callers(tensor)
        layout, index = value.layout, value.memory.number
        if index is None or not any(member.in_state for member in self._regions.all[index].members):
            layout = Layout(*self._layout_of(tensor, first, name), layout.offset)
        self._layouts[number] = layout
        twin = self._twins.make(value.viewed(layout))
        if tensor.requires_grad:
            twin.requires_grad_()
        self._twin_of[id(tensor)] = twin
        return twin

    # ---- The rehearsal ----

    def watching(self, function: Callable[..., Any]) -> Callable[..., Any]:
        function = self._rehearsal.watching(function)
        return functools.partial(self._as_training, self._recorded, function) if self._recorded else function

    def _as_training(
        self, recorded: TrainingCall, function: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        if any(id(x) in self._twin_of and recorded.grads.had_grad(x) for x in recorded.callers):
            raise Diverged("it uses the gradient that an argument comes with")
        self._restore_grads = recorded.grads.rewind()
        self._training = recorded.for_rehearsal([self._twin_of.get(id(x), x) for x in recorded.callers])
        return self._training.watching(function)(*args, **kwargs)

    def epilogue(self) -> Callable[[Any], None] | None:
        """Gives the recipe's."""
        if not self._training:
            return None
        callers = self._training.callers
        self._training.symbols = list(self.symbols.values())
        tensors = Tensors(
            lambda x: not any(x is other for other in callers), self._is_borrowed, lambda _: False
        )
        return functools.partial(self._training.write, tensors=tensors)

    def _is_borrowed(self, tensor: torch.Tensor) -> bool:
        value = self._twins.of(tensor)
        return value.memory.whole is None and not value.is_empty()

    def excuse_hashes(self, arguments: list[Any]) -> None:
        """An `lru_cache` has just missed on these, so that hashing them has decided nothing."""
        for size in map(scalars.inner, leaves(arguments)):
            latest = next(
                (at for at in reversed(range(len(self._hashed))) if self._hashed[at][0] is size), None
            )
            if latest is not None:
                del self._hashed[latest]

    def value_of(self, tensor: torch.Tensor) -> Value:
        return self._twins.of(tensor)

    def _bytes_of(self, region: Region) -> Number:
        def end_of(member: Any) -> Number:
            layout = None if member.in_state else self._layouts.get(member.number)
            size = span(*layout[:2]) * member.tensor.itemsize if layout else member.end - member.start  # type: ignore[arg-type]
            end: Number = member.start - region.start + size
            return end

        return max(map(end_of, region.members))

    def write_body(self, device: str) -> Body:
        self._rehearsal.finish()
        self.guards += {
            id(size): (Term(operator.eq, (size - size.hint, 0), True), place) for size, place in self._hashed
        }.values()
        body = Body(self.sizes, self._regions, tuple(map(self._bytes_of, self._regions.all)), device)
        body.can_undo_draws = self._rewinds
        for step in self._rehearsal.steps:
            body.add(step)
        return body

    def extent_of(self, number: int) -> Number:
        """Gives the elements that one of the call's tensors spans."""
        return span(*self._layouts[number][:2])  # type: ignore[arg-type]

    @staticmethod
    def resized(allocate: Any, layout: Layout) -> Any:
        """Takes a function from the library's `allocator`."""
        if allocate.func is torch.empty_strided:
            return functools.partial(torch.empty_strided, *layout[:2], **allocate.keywords)
        return functools.partial(allocate.func, *allocate.args[:-1], Draft.resized(allocate.args[-1], layout))

    def guards_script(self) -> _C.Script:
        """This comes last, since writing the others adds guards."""
        tape = Tape(self.sizes)
        for symbol in self.symbols.values():
            tape.require(Term(operator.ge, (symbol, _LEAST_SIZE), True))
        tape.call(_C.require, tuple(self._formulas), self.sizes)
        for term, _ in self.guards:
            tape.require(term)
        return tape.script(True)
