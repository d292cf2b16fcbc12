"""A recipe with symbolic sizes, for a rehearsal's result. It has to match the recorded call's."""

import math
from typing import TYPE_CHECKING, Any, NamedTuple

from dsgraph._base.symbols import hint_of
from dsgraph._base.tensors import is_dense, span
from dsgraph._record.recipe import Recipe, Reference, Space

if TYPE_CHECKING:
    from dsgraph._torch.templates.body import Body
    from dsgraph._torch.templates.draft import Draft


class Arguments(NamedTuple):
    """Stands for a call's snapshot, with the copies that the rehearsal was given."""

    copies: list[Any]
    changed_copies: list[Any]
    constants: list[object]

    def objects(self) -> list[Any]:
        return self.copies

    def changed(self) -> list[Any]:
        return self.changed_copies

    def pinned(self) -> list[object]:
        return self.constants


def _at_hints(value: Any) -> Any:
    return tuple(map(_at_hints, value)) if type(value) is tuple else hint_of(value)


class SizedRecipe(Recipe):
    def __init__(self, recorded: Recipe, arguments: Any, draft: "Draft", body: "Body") -> None:
        trackers = recorded.trackers[-1:]
        super().__init__(recorded.recording, recorded.regions, trackers, recorded.state, arguments, False)
        self._recorded, self._draft, self._body = recorded, draft, body
        self._allocations: list[tuple[Any]] = []
        self._copy_of = dict(zip(map(id, recorded.snapshot.objects()), arguments.objects(), strict=True))

    def _mismatch(self) -> BaseException:
        return self._draft.Diverged("it has another result when its sizes are symbols")

    def _counterpart(self, items: list[Any], position: int) -> Any:
        if position >= len(items):
            raise self._mismatch()
        return items[position]

    def _call(self, function: Any, *args: Reference) -> Reference:
        recorded, recorded_args = self._counterpart(self._recorded.calls, len(self.calls))
        if args != recorded_args or (function != recorded and args):  # an allocator takes none
            raise self._mismatch()
        return super()._call(function, *args)

    def _constant(self, value: object) -> Reference:
        recorded, value = (
            self._counterpart(self._recorded.constants, len(self.constants)),
            self._draft.spelled(value),
        )
        hint = _at_hints(value)
        is_same = hint is recorded or (type(hint) is type(recorded) and hint == recorded) or hint != hint
        if not is_same and type(value) is not tuple:  # strides may differ where a size is 1
            raise self._mismatch()
        return super()._constant(value)

    def _mark_written(self) -> None:
        for marker, reference in self._recorded.marks:
            self._call(marker, reference)

    def _tensor(self, tracker: Any, tensor: Any) -> Reference:
        value = self._draft.value_of(tensor)
        (shape, strides, offset), memory = value.layout, value.memory.number
        if value.is_empty() or memory is None:
            allocate, _ = self._counterpart(self._recorded.calls, len(self.calls))
            return self._call(self._draft.resized(allocate, value.layout))
        if memory < len(self.regions.all):
            base, offset = self._view_of_callers(value, memory)
        else:
            length = self._body.length_of(value)
            is_new = memory not in self._output_of_memory
            is_whole = is_new and math.prod(shape) == length and is_dense(shape, strides)  # type: ignore[arg-type]
            if is_new:
                self._add_output(
                    memory, value if is_whole else value.viewed(type(value.layout)((length,), (1,)))
                )
            base = Reference(Space.OUTPUT, self._output_of_memory[memory])
            if is_whole:
                return base
        return self._view(tracker, base, shape, strides, offset)

    def _add_output(self, memory: int, value: Any) -> None:
        position = self._output_of_memory[memory] = len(self.outputs)
        self.outputs.append(output := self._counterpart(self._recorded.outputs, position))
        if _at_hints(value.layout.shape) != tuple(output.tensor.shape):
            raise self._mismatch()
        self._body.output(position, value)
        allocate = output.tracker.library.allocator(output.tensor)
        self._allocations.append((self._draft.resized(allocate, value.layout),))

    def _view_of_callers(self, value: Any, memory: int) -> tuple[Reference, Any]:
        (shape, strides, offset), region = value.layout, self.regions.all[memory]
        for member in region.members:
            tensor, itemsize = member.tensor, value.dtype.itemsize
            start = (member.start - region.start) // itemsize
            length = (
                span(tensor.shape, tensor.stride())
                if member.in_state
                else self._draft.extent_of(member.number)
            )
            if (
                tensor.dtype == value.dtype
                and start <= offset
                and offset + span(shape, strides) <= start + length
            ):
                return self._known[id(self._copy_of.get(id(tensor), tensor))], offset - start
        raise self._mismatch()

    def allocations(self) -> list[tuple[Any]]:
        if len(self.calls) != len(self._recorded.calls) or self.form != self._recorded.form:
            raise self._mismatch()
        return self._allocations
