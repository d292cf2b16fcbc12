"""Applies the rules of views.py and shapes.py, and holds each answer against what torch gave."""

from collections import ChainMap
from collections.abc import Callable
from typing import Any

import torch

from dsgraph._base.objects import leaves, mapped
from dsgraph._base.symbols import Size, hint_of
from dsgraph._torch import private
from dsgraph._torch.schema import Op
from dsgraph._torch.templates import backward_shapes, shapes, views
from dsgraph._torch.templates.log import Made
from dsgraph._torch.templates.scalars import Real, hint, is_symbolic, pin
from dsgraph._torch.templates.twins import Value, identity_of
from dsgraph._torch.templates.views import Layout, NoRule, expect, settled

_Arguments = tuple[tuple[Any, ...], dict[str, Any]]
_RULES = ChainMap(shapes.RULES, backward_shapes.RULES)
_MISFITS = NoRule, TypeError, ValueError, IndexError, ZeroDivisionError
"""What a rule raises for a form of its op that it does not know."""


def key_of(value: Any) -> Any:
    """Gives what decides how an op treats an argument. Equal keys leave equal guards."""
    kind = type(value)
    if kind is Value:
        return value.dtype, value.device, identity_of(value.layout.numbers())
    if kind is list or kind is tuple:
        return kind, *map(key_of, value)
    if kind is dict:
        return tuple((name, key_of(item)) for name, item in value.items())
    if kind is Size or kind is Real:
        return (id(value),)
    return (kind, value.hex()) if kind is float else (kind, value)


def varies(arguments: _Arguments) -> bool:
    return any(leaf.is_symbolic() if type(leaf) is Value else is_symbolic(leaf) for leaf in leaves(arguments))


def _pin_all(arguments: _Arguments) -> None:
    for leaf in leaves(arguments):
        for number in leaf.layout.numbers() if type(leaf) is Value else [leaf]:
            pin(number)


def _applied(rule: Callable[..., Any] | None, arguments: _Arguments) -> list[Any]:
    if rule is None:
        raise NoRule
    args, kwargs = mapped(arguments, Value, lambda value: value.layout)
    result = rule(*args, **kwargs)
    return result if type(result) is list else [result]


def _torchs_views(op: Op, arguments: _Arguments) -> tuple[list[Layout], Any]:
    """Runs the op at the hints on a tensor that has no memory. Gives its results too."""

    def without_memory(value: Any) -> Any:
        if type(value) is not Value:
            return hint(value)
        shape, strides, offset = mapped(tuple(value.layout), Size, hint_of)
        return torch.empty(1 << 58, dtype=value.dtype, device="meta").as_strided(shape, strides, offset)

    args, kwargs = mapped(arguments, object, without_memory)
    with private.no_dispatch_modes():
        result = op.overload(*args, **kwargs)
    return [Layout(tuple(x.shape), x.stride(), x.storage_offset()) for x in leaves(result)], result


class Layouts:
    """Layers repeat, so each distinct op is worked out once."""

    def __init__(self) -> None:
        self._known: dict[Any, Any] = {}
        self._kept: list[_Arguments] = []  # keys hold the ids of their parts

    def _once(self, key: Any, work_out: Callable[..., Any], op: Op, arguments: _Arguments, *more: Any) -> Any:
        known = self._known.get(key)
        if known is None:
            known = self._known[key] = work_out(op, arguments, *more)
            self._kept.append(arguments)
        return known

    def of_views(self, op: Op, arguments: _Arguments) -> Layout | list[Layout]:
        layouts: Layout | list[Layout] = self._once(
            (op.overload, key_of(arguments)), self._views, op, arguments
        )
        return layouts

    @staticmethod
    def _views(op: Op, arguments: _Arguments) -> Layout | list[Layout]:
        layouts, result = _torchs_views(op, arguments)
        expect_dtype = arguments[0][0].dtype
        if any(x.dtype is not expect_dtype for x in leaves(result)):
            raise NoRule(f"{op.name} changes the dtype")
        if varies(arguments):
            try:
                own = _applied(views.RULES.get(op.base_name), arguments)
                own = [Layout(settled(layout.shape), *layout[1:]) for layout in own]
                expect([layout.at_hints() for layout in own] == [layout.at_hints() for layout in layouts])
                layouts = own
            except _MISFITS:
                _pin_all(arguments)
        return layouts[0] if isinstance(result, torch.Tensor) else layouts

    def of_results(
        self, op: Op, arguments: _Arguments, key: Any, made: list[Made], needed: int
    ) -> list[Layout | None]:
        """Gives one for each of an op's results. Past the `needed` ones, some may be unknown."""
        key = op.overload, key, needed, *(each.strides for each in made)
        layouts: list[Layout | None] = self._once(key, self._results, op, arguments, made, needed)
        return layouts

    @staticmethod
    def _results(op: Op, arguments: _Arguments, made: list[Made], needed: int) -> list[Layout | None]:
        recorded: list[Layout | None] = [Layout(each.seen.form[0], each.strides) for each in made]
        if not varies(arguments):
            return recorded
        rule = _RULES.get(op.name) or _RULES.get(op.base_name)
        rule = rule or (shapes.pointwise if torch.Tag.pointwise in op.tags else None)
        try:
            expect(op.is_aten and (op.is_in_place or all(each.operand is None for each in made)))
            found = _applied(rule, arguments)
            if found[-1] is ...:
                found[-1:] = [each.seen.form[0] for each in made[len(found) - 1 :]]
            expect(len(found) >= needed)
            if op.is_in_place:
                expect(found[0] == arguments[0][0].layout.shape)
                return recorded
            layouts: list[Layout | None] = [None] * len(made)
            for position, (shape, each) in enumerate(zip(found, made, strict=False)):
                shape = (0,) if position and each.seen.form[0] == (0,) else shape  # this device omits it
                layout = layouts[position] = shapes.dense_like(settled(shape), each.strides)
                expect(layout.at_hints() == each.seen.form)
            for leaf in leaves(arguments):
                if type(leaf) is Value and not leaf.is_empty():
                    shapes.guard_order(leaf.layout)
        except _MISFITS:
            _pin_all(arguments)
            return recorded
        return layouts
