"""Gives the symbols of a finished rehearsal another call's values.

The autograd nodes that a rehearsal leaves behind hold its symbolic sizes. With values for those, they are the
backward pass of any call that the template serves. The values may be a later rehearsal's symbols.
"""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from dsgraph._base.objects import mapped
from dsgraph._base.symbols import Size, Term
from dsgraph._torch import private
from dsgraph._torch.dynamo import never_compiled
from dsgraph._torch.templates import scalars


def present(value: Any) -> Any:
    """Gives one of torch's symbolic numbers as Python should see it now."""
    return scalars.for_python(scalars.inner(value))


class _Values:
    def __init__(self, symbols: Sequence[Size], values: Sequence[Any]) -> None:
        self._facts = symbols[0].facts
        self._known = {id(symbol.as_term()): value for symbol, value in zip(symbols, values, strict=True)}

    def _of(self, value: Any) -> Any:
        if type(value) is not Size and type(value) is not Term:
            return value
        if id(value) not in self._known:
            self._known[id(value)] = self._computed(value)
        return self._known[id(value)]

    def _computed(self, value: Size | Term) -> Any:
        if isinstance(value, Term):
            return value.function(*map(self._of, value.args))
        return sum(
            coefficient * math.prod(self._of(self._facts.atoms[atom].term) for atom in monomial)
            for monomial, coefficient in value.coefficients.items()
        )

    def __call__(self, value: Any) -> Any:
        return scalars.inner(self._of(scalars.spelled(value))) if value.facts is self._facts else value


class _PresentSizes(private.DispatchMode):
    @never_compiled
    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = mapped((args, kwargs or {}), (torch.SymInt, torch.SymFloat, torch.SymBool), present)
        with private.no_function_modes():
            return func(*args, **kwargs)


@contextlib.contextmanager
def with_values(symbols: Sequence[Size], values: Sequence[Any]) -> Iterator[None]:
    before, depth = scalars.revived.translate, private.dispatch_depth()
    try:
        scalars.revived.translate = _Values(symbols, values)
        private.push_dispatch_mode(_PresentSizes())
        yield
    finally:
        scalars.revived.translate = before
        if private.dispatch_depth() > depth:
            private.pop_dispatch_mode(None)
