"""Runs a recorded call's Python again on twins, in lockstep with its log. No kernel runs.

Each op has to be the logged one, on the same memory, at the hints. Values that the host reads come from the
log. What comes out is the same ops with symbolic sizes, and the guards under which Python would repeat them.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from dsgraph import _C
from dsgraph._base import signals
from dsgraph._base.objects import leaves, mapped
from dsgraph._base.tensors import span
from dsgraph._torch import dispatch, modes
from dsgraph._torch.library import as_torch
from dsgraph._torch.schema import Op, tensors_in
from dsgraph._torch.templates.layouts import Layouts, key_of, varies
from dsgraph._torch.templates.log import Entry, Log, Made, only_views
from dsgraph._torch.templates.scalars import for_python, hint, inner, pin
from dsgraph._torch.templates.stand_ins import STAND_INS
from dsgraph._torch.templates.twins import Diverged, Memory, Twins, Value
from dsgraph._torch.templates.views import Layout

_SYMBOLIC = torch.SymInt, torch.SymFloat, torch.SymBool


class Step:
    """An entry of the log, with Values for its tensors."""

    __slots__ = "args", "entry", "key", "kwargs", "results", "varies"

    def __init__(self, entry: Entry, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.entry, self.args, self.kwargs = entry, args, kwargs
        self.key, self.varies = key_of((args, kwargs)), varies((args, kwargs))
        self.results: list[Value] = []
        """The tensors among those that a program uses."""


def _at_hints(value: Any) -> Any:
    return value.seen() if type(value) is Value else hint(value)


def _are_same(a: Any, b: Any) -> bool:
    """Unlike `==`, it tells 1 from 1.0 and takes a NaN for itself."""
    if type(a) in (tuple, list, dict):
        parts = (list(each.items()) if type(each) is dict else each for each in (a, b))
        return type(a) is type(b) and len(a) == len(b) and all(map(_are_same, *parts))
    if isinstance(a, torch.Generator | torch.ScriptObject):  # these are boxed anew for each op
        return type(a) is type(b)
    return type(a) is type(b) and bool(a == b or (a != a and b != b))


def _expect_inside(base: Value, view: Any) -> None:
    """Of the caller's memory, only the part that `base` spans is known to be there at any sizes."""
    room: Any = base.memory.whole or base.layout
    if not room.offset <= view.offset <= room.offset + span(*room[:2]) - span(*view[:2]):
        raise Diverged("it uses as_strided to look outside a tensor")


class Rehearsal:
    """To the dispatch mode, it is a recorder."""

    gave_up = is_training = False
    leave_modes: Callable[[], None] | None = None

    def __init__(self, log: Log, twins: Twins) -> None:
        self.twins, self.steps = twins, list[Step]()
        self.op_name = ""
        """That of the op whose rule is running."""
        self._entries, self._layouts = iter(log.entries), Layouts()
        self._divergence: BaseException | None = None

    def watching(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return modes.watching(self, _FunctionMode(self), function)

    def finish(self) -> None:
        if self._divergence is not None:  # which the target has caught
            raise Diverged(str(self._divergence))
        if next(self._entries, None) is not None:
            raise Diverged("it runs fewer ops when its sizes are symbols")

    def give_up(self, reason: str, cause: str) -> None:
        raise Diverged(cause)

    def noting_divergence(self, function: Callable[..., Any], *args: Any) -> Any:
        try:
            return function(*args)
        except (Exception, Diverged) as error:
            if isinstance(error, Exception) and signals.has_raised(error):
                raise
            self._divergence = self._divergence or Diverged(str(error) or type(error).__name__)
            raise Diverged(str(self._divergence)) from error

    def _next(self, op: Op | None) -> Entry:
        entry = next(self._entries, None)
        if entry is None or (entry.op and entry.op.overload) is not (op and op.overload):
            raise Diverged(f"it runs {op.name if op else 'a host read'} only when its sizes are symbols")
        return entry

    def would_wait_for(self, value: object, is_wanted: Callable[[torch.Tensor], bool]) -> bool:
        if isinstance(value, torch.Tensor) and value.is_cuda:
            is_wanted(value)  # for its guards
        return bool(self._next(None).result)

    def read(self, tensor: torch.Tensor) -> torch.Tensor:
        """Gives the values that the recorded call read from it."""
        entry, value = self._next(None), self.twins.of(tensor)
        if [read.tensor for read in entry.reads] != [value.seen()]:
            raise Diverged("it reads another tensor on the host when its sizes are symbols")
        for size in value.layout.shape:
            pin(size)
        self.steps.append(Step(entry, (value,), {}))
        return as_torch(entry.reads[0].values)

    # ---- Ops ----

    def _inner(self, value: Any) -> Any:
        kind = type(value)
        if kind is list or kind is tuple:
            return kind(map(self._inner, value))
        return self.twins.of(value) if isinstance(value, torch.Tensor) else inner(value)

    def run(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if op.name.startswith("profiler::"):
            return op.overload(*args, **kwargs)
        self.op_name = op.name
        result = self.noting_divergence(self._run, op, args, kwargs)
        self.op_name = ""
        return result

    def _run(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if op.name == "lift_fresh.default":
            return self._host_data(self._next(op))
        arguments = self._inner(args), {name: self._inner(value) for name, value in kwargs.items()}
        if only_views(op):
            return self._view(op, args[0], arguments)
        entry = self._next(op)
        if not _are_same(mapped(arguments, object, _at_hints), entry.arguments):
            raise Diverged(f"it gives {op.name} other operands when its sizes are symbols")
        made = [leaf for leaf in leaves(entry.result) if type(leaf) is Made]
        operands, step = tensors_in((args, kwargs)), Step(entry, *arguments)
        self.steps.append(step)
        used = 1 if entry.op and entry.op.is_gpu_attention else len(made)
        layouts: list[Layout | None] = [None] * len(made)
        if not (entry.is_foreign and all(each.operand is not None for each in made)):  # torch checks its own
            needed = used if entry.is_foreign or entry.values else min(used, 1)
            layouts = self._layouts.of_results(op, arguments, step.key, made, needed)
        results = [
            self.twins.make(self._new_value(each, layout)) if each.operand is None else operands[each.operand]
            for each, layout in zip(made, layouts, strict=True)
        ]
        step.results = [self.twins.peek(tensor) for tensor in results[:used]]
        supply = iter(results)
        result = mapped(entry.result, Made, lambda _: next(supply))
        if entry.op and entry.op.gives_lengths:
            return *result[:4], args[0].shape[2], args[1].shape[2], *result[6:]
        return result

    @staticmethod
    def _new_value(made: Made, layout: Layout | None) -> Value:
        is_usable = layout is not None and (made.is_all_of_its_storage or made.seen.memory is None)
        layout = layout or Layout(made.seen.form[0], made.strides)
        memory = Memory(made.seen.memory, layout, is_usable=is_usable)
        return Value(memory, layout, made.seen.dtype, made.device, made.is_inference)

    def _host_data(self, entry: Entry) -> torch.Tensor:
        """Any size that went into it has been pinned."""
        value = self._new_value(entry.result, Layout(entry.result.seen.form[0], entry.result.strides))
        self.steps.append(Step(entry, (), {}))
        self.steps[-1].results.append(value)
        return self.twins.make(value)

    def _view(self, op: Op, tensor: torch.Tensor, arguments: Any) -> Any:
        base, layouts = arguments[0][0], self._layouts.of_views(op, arguments)
        if op.base_name == "as_strided":
            _expect_inside(base, layouts)
        if type(layouts) is not Layout:
            return [self.twins.make(base.viewed(layout)) for layout in layouts]
        if torch.Tag.inplace_view not in op.tags:
            return self.twins.make(base.viewed(layouts))
        self.twins.rebind(tensor, base.viewed(layouts))
        return tensor


def _shown(result: Any) -> Any:
    """Gives a function's result as the target's Python should see it."""
    kind = type(result)
    if kind is torch.Size or kind is tuple:
        return kind([_shown(item) for item in result])
    return for_python(inner(result)) if kind in _SYMBOLIC else result


class _FunctionMode(modes.OwnFunctionMode):
    def __init__(self, rehearsal: Rehearsal) -> None:
        super().__init__()
        self._rehearsal = rehearsal

    def call(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name, rehearsal = getattr(func, "__name__", ""), self._rehearsal
        if args and type(args[0]) is torch.Tensor:
            rehearsal.noting_divergence(self._before, name, args[0])
        if name in modes.READ_VALUES:
            values = rehearsal.noting_divergence(_C.unwatched, dispatch.unseen, rehearsal.read, args[0])
            if name == "tolist":
                return dispatch.unseen(values.tolist)
        if rehearsal.is_training and dispatch.differentiates(func):
            return self.differentiate(func, args, kwargs)
        call = functools.partial(dispatch.with_whole_ops, STAND_INS.get(func, func), args, kwargs)
        return _shown(_C.unwatched(call))

    def _before(self, name: str, tensor: torch.Tensor) -> None:
        self._rehearsal.twins.check(tensor)
        if name == "stride":
            layout = self._rehearsal.twins.of(tensor).layout
            if 1 in layout.shape:  # no rule is sure of the stride of such an axis
                for number in layout.numbers():
                    pin(number)
