"""Compiles a call's result, and its writes to argument objects, into the calls that redo them after a replay.

The format is described in csrc/python/replay/replay.h.
"""

import enum
import functools
import types
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from dsgraph import _C
from dsgraph._base.errors import Decline
from dsgraph._base.objects import attributes_of, container_base, declared_slots, items_of, slots_of
from dsgraph._base.regions import Regions
from dsgraph._base.tensors import is_dense, span
from dsgraph._C import torch_support
from dsgraph._record.gradients import requires_grad
from dsgraph._record.trackers import Tracker

_IMMUTABLE = (
    type(None), type(Ellipsis), int, float, complex, str, bytes, range, enum.Enum, type, types.ModuleType,
    _C.dtype, np.dtype, np.number, np.bool_,
)  # fmt: skip


class Space(enum.IntEnum):
    CONSTANT = _C.REF_CONSTANT
    ARGUMENT = _C.REF_ARGUMENT
    STATE = _C.REF_STATE
    CALL = _C.REF_CALL
    OUTPUT = -1  # these become the first calls


class Reference(NamedTuple):
    space: Space
    position: int


class Output(NamedTuple):
    """A program output, as the recorded call made it."""

    tracker: Tracker
    tensor: Any
    shown: tuple[Any, Any, int]
    """The shape, strides and offset of the first result in it. The rest may be uninitialised."""


class Recipe:
    def __init__(
        self,
        recording: _C.Recording,
        regions: Regions,
        trackers: list[Tracker],
        state: _C.Snapshot,
        call: _C.Snapshot,
        keeps_grad: bool,
    ) -> None:
        self._keeps_grad = keeps_grad
        self.recording, self.regions, self.trackers, self.snapshot = recording, regions, trackers, call
        self.state = state
        self.marks: list[tuple[Callable[..., Any], Reference]] = []
        """The calls that tell autograd of writes."""
        self.constants: list[object] = list(call.pinned())  # first, since the key holds their addresses
        self.calls: list[tuple[Callable[..., Any] | None, tuple[Reference, ...]]] = []
        self._known = {
            id(value): Reference(space, position)
            for space, values in (
                (Space.CONSTANT, self.constants),
                (Space.STATE, state.objects()),
                (Space.ARGUMENT, call.objects()),
            )
            for position, value in enumerate(values)
        }
        self._rebuilt: list[object] = []  # keeps the ids in `_known` from being reused
        self._output_of_memory: dict[int, int] = {}
        self._detached: dict[tuple[int, Reference], Reference] = {}
        torch = torch_support()
        self._immutable = _IMMUTABLE + (torch.immutable_types if torch else ())
        self.outputs: list[Output] = []
        self.differentiated: set[int] = set()
        """The outputs in which some result requires grad."""
        self._marks_tensors = False  # with attributes
        self.form = _C.RESULT_OTHER
        self.new_tensors: list[Any] = []
        """Those of torch's that a replay has to make."""
        self.unchecked_outputs: set[int] = set()
        self._allocators: dict[int, tuple[Callable[..., Any], Reference]] = {}
        self._epilogue: Callable[[Recipe], None] | None = None

    def rebuild(
        self,
        result: Any,
        stores: list[tuple[dict[Any, Any], str]],
        epilogue: "Callable[[Recipe], None] | None",
    ) -> None:
        """`stores` are the volatile attributes that the call has filled anew. The `epilogue` adds calls."""
        self._epilogue = epilogue
        for holder, key in stores:
            place = self._known[id(holder)], self._constant(key)
            self._call(container_base(holder).__setitem__, *place, self._reference(dict.get(holder, key)))
        for changed in {id(value): value for value in self.snapshot.changed()}.values():
            self._redo_writes(changed)
        writes_arguments = bool(self.calls)
        self._mark_written()
        reference, count = self._reference(result), len(self.calls)
        if epilogue:
            epilogue(self)
        writes_arguments |= len(self.calls) > count
        self._call(None, reference)
        items = result if type(result) in (tuple, list) else [result]
        outputs = [Reference(Space.OUTPUT, position) for position in range(len(self.outputs))]
        only_tensors = not (writes_arguments or self._marks_tensors)
        if only_tensors and [self._known.get(id(item)) for item in items] == outputs:
            self.form = _C.RESULT_SEQUENCE if items is result else _C.RESULT_TENSOR

    def encoded(self) -> tuple[tuple[object, ...], tuple[tuple[Any, ...], ...]]:
        """The constants and the calls."""
        calls = [(function, *map(self._encode, args)) for function, args in self.calls]
        allocations: list[tuple[Any, ...]] = list(self.allocations())
        for at, (function, argument) in self._allocators.items():
            allocations[at] = functools.partial(function, allocations[at][0]), self._encode(argument)
        return tuple(self.constants), (*allocations, *calls)

    def allocations(self) -> list[tuple[Any]]:
        return [(tracker.library.allocator(tensor),) for tracker, tensor, _ in self.outputs]

    def _encode(self, reference: Reference) -> int:
        space, position = reference
        if space is Space.OUTPUT:
            return _C.reference(Space.CALL, position)
        return _C.reference(space, position + len(self.outputs) if space is Space.CALL else position)

    def encoded_given(self, value: object) -> int:
        """The reference to one of the arguments' or the state's objects."""
        return self._encode(self._known[id(value)])

    # For an epilogue.

    def value(self, value: Any) -> Reference:
        return self._reference(value)

    def unchecked(self, tensor: Any) -> Reference:
        """Takes one that only autograd will see, and of which part may be uninitialised."""
        first, reference = len(self.outputs), self._reference(tensor)
        self.unchecked_outputs.update(at for at in range(first, len(self.outputs)) if tensor.itemsize == 1)
        return reference

    def fixed(self, value: object) -> Reference:
        """Unlike other constants, a template's need not be the recorded call's."""
        return Recipe._constant(self, value)

    def sequence(self, items: Sequence[Reference]) -> Reference:
        return self._call(None, *items)

    def add_call(self, function: Callable[..., Any], *args: Reference) -> Reference:
        return self._call(function, *args)

    def allocate_with(self, function: Callable[..., Any], tensor: Any, argument: Any) -> None:
        """If the tensor is an output, the function gets its usual allocator and the caller's `argument`."""
        space, position = self._reference(tensor)
        if space is Space.OUTPUT and tensor.stride() == argument.stride():
            self._allocators[position] = function, self._reference(argument)

    def _call(self, function: Callable[..., Any] | None, *args: Reference) -> Reference:
        self.calls.append((function, args))
        return Reference(Space.CALL, len(self.calls) - 1)

    def _constant(self, value: object) -> Reference:
        self.constants.append(value)
        return Reference(Space.CONSTANT, len(self.constants) - 1)

    def _remember(self, value: object, reference: Reference) -> Reference:
        self._rebuilt.append(value)
        return self._known.setdefault(id(value), reference)

    def _reference(self, value: Any) -> Reference:
        if id(value) in self._known:
            return self._known[id(value)]
        if isinstance(value, self._immutable) or type(value) is object:
            return self._constant(value)
        for tracker in self.trackers:
            if tracker.library.owns(value):
                reference = self._remember(value, self._tensor(tracker, value))
                self.new_tensors += [] if isinstance(value, _C.Tensor) else [value]
                self._marks_tensors |= self._fill_attributes(reference, value)
                return reference
        if type(value) is slice:
            return self._call(slice, *map(self._reference, (value.start, value.stop, value.step)))
        if type(value) in (tuple, set, frozenset):
            items = self._tuple(value)
            return self._remember(value, items if type(value) is tuple else self._call(type(value), items))
        reference = self._remember(value, self._blank(value))
        self._fill_items(reference, value)
        self._fill_attributes(reference, value)
        self._fill_slots(reference, value)
        return reference

    # Containers and plain objects. Their own __init__, __setattr__ and __setitem__ do not run again.

    def _tuple(self, items: Any) -> Reference:
        return self._call(None, *map(self._reference, items))

    def _blank(self, value: Any) -> Reference:
        cls = type(value)
        if cls is defaultdict:
            factory = value.default_factory
            return self._call(defaultdict, self._reference(factory))
        base: Any = next(
            b for b in (OrderedDict, dict, list, tuple, types.SimpleNamespace, object) if issubclass(cls, b)
        )
        try:
            if (
                base is tuple
                and "__new__" in vars(cls)
                and isinstance(cls.__new__, types.BuiltinFunctionType)
            ):
                return self._call(cls, self._tuple(value))  # torch.Size, torch.return_types
            if not isinstance(value, defaultdict):
                base.__new__(cls)  # refuses classes with native state of their own
                contents = [self._tuple(value)] if base is tuple else []
                return self._call(base.__new__, self._constant(cls), *contents)
        except TypeError:
            pass
        raise Decline("result", f"it returns a {cls.__name__}, which a replay cannot rebuild")

    def _fill_items(self, reference: Reference, value: Any) -> None:
        if isinstance(value, list):
            self._call(list.extend, reference, self._tuple(item for _, item in items_of(value)))
        elif isinstance(value, dict):
            store = container_base(value).__setitem__
            for key, item in items_of(value):
                self._call(store, reference, self._reference(key), self._reference(item))

    def _fill_attributes(self, reference: Reference, value: object) -> bool:
        """Whether it has any."""
        if attributes := attributes_of(value):
            self._fill_items(self._call(vars, reference), attributes)
        return bool(attributes)

    def _fill_slots(self, reference: Reference, value: object) -> None:
        for slot, item in slots_of(value).items():
            self._call(slot.__set__, reference, self._reference(item))

    def _redo_writes(self, changed: Any) -> None:
        """An argument's contents are part of the key, so it ends up the same way on every call."""
        reference = self._known.get(id(changed))
        slots = declared_slots(type(changed))
        only_slots = slots and not hasattr(changed, "__dict__") and len(slots_of(changed)) == len(slots)
        if (
            reference is None
            or reference.space is not Space.ARGUMENT
            or not (isinstance(changed, list | dict) or only_slots)
        ):
            raise Decline(
                "argument",
                f"it changes an argument's {type(changed).__name__} in a way that cannot be redone",
            )
        if not only_slots:
            self._call(container_base(changed).clear, reference)
        self._fill_items(reference, changed)
        self._fill_slots(reference, changed)

    # Tensors.

    def _tensor(self, tracker: Tracker, tensor: Any) -> Reference:
        recorded = tracker.recorded(tensor)
        if recorded.numel() == 0:
            return self._call(tracker.library.allocator(tensor))
        shape, strides = tuple(tensor.shape), tensor.stride()
        memory, offset, length = self.recording.place(recorded)
        if memory < 0:
            raise Decline("unknown-tensor", "it returns a tensor of unknown origin")
        if memory < len(self.regions.all):
            owner, offset = self._callers_tensor(tracker, tensor, memory, offset)
            base = self._known[id(owner)]
            if not self._shares_history(tensor, owner):
                base = self._with_history_of(tensor, base)
        else:
            # Fresh memory is an output as a whole, so that results which share it go on sharing it.
            is_whole = recorded.numel() == length and is_dense(shape, strides)
            is_new = memory not in self._output_of_memory
            if is_new:
                self._output_of_memory[memory] = len(self.outputs)
                self.recording.output(
                    len(self.outputs), recorded if is_whole else _C.as_strided(recorded, length, 1, -offset)
                )
                self.outputs.append(
                    Output(
                        tracker,
                        tensor if is_whole else tracker.library.view(tensor, (length,), (1,), -offset),
                        (shape, strides, offset),
                    )
                )
            base = Reference(Space.OUTPUT, self._output_of_memory[memory])
            if requires_grad(tensor):
                self.differentiated.add(base.position)
            base = self._with_history_of(tensor, base) if self._keeps_grad else base
            if is_new and is_whole:
                return base
        return self._view(tracker, base, shape, strides, offset)

    def _view(self, tracker: Tracker, base: Reference, *layout: Any) -> Reference:
        """An epilogue may give the base a history, which must not spread to this."""
        view = tracker.library.detached_view if self._epilogue else tracker.library.view
        return self._call(view, base, *map(self._constant, layout))

    def _with_history_of(self, tensor: Any, base: Reference) -> Reference:
        """The tensor over a result's memory may require grad where the result does not."""
        if not isinstance(tensor, _C.Tensor) or tensor.requires_grad:
            return base
        # Views of one tensor stay so, since a later write through one may give them all a history.
        key = id(_C.history_owner(tensor)), base
        if key not in self._detached:
            self._detached[key] = self._call(_C.Tensor.detach, base)
        return self._detached[key]

    def _shares_history(self, tensor: Any, other: Any) -> bool:
        is_followed = self._keeps_grad and isinstance(tensor, _C.Tensor)
        return is_followed and _C.history_owner(tensor) is _C.history_owner(other)

    def _callers_tensor(self, tracker: Tracker, tensor: Any, memory: int, offset: int) -> tuple[Any, int]:
        """The argument or weight that `tensor` is a view of, and its offset from that."""
        region = self.regions.all[memory]
        itemsize = tensor.dtype.itemsize
        start = region.start + offset * itemsize
        end = start + span(tensor.shape, tensor.stride()) * itemsize
        for member in region.members:
            base = member.tensor
            if (
                tracker.library.owns(base)
                and base.dtype == tensor.dtype
                and member.start <= start
                and end <= member.end
            ):
                return base, (start - member.start) // itemsize
        raise Decline("result", "it returns a view of memory that no single tensor of the caller's holds")

    def _mark_written(self) -> None:
        for region, written in zip(self.regions.all, self.recording.written(), strict=True):
            for tensor in {id(member.tensor): member.tensor for member in region.members if written}.values():
                for tracker in self.trackers:
                    if tracker.library.owns(tensor) and (marker := tracker.marker(tensor)):
                        self.marks.append((marker, self._known[id(tensor)]))
                        self._call(*self.marks[-1])
