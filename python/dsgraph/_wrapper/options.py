"""A wrapper's options: their defaults, and what is refused."""

import operator
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

DEFAULT_MAX_PROGRAMS = 64
DEFAULT_MAX_BYTES = 4 << 30


@dataclass(frozen=True)
class Options:
    methods: tuple[str, ...]
    strict: bool
    enabled: bool
    max_programs: int
    max_bytes: int
    differentiable: bool
    winograd: bool = True
    dynamic: bool = True


def _limit(name: str, value: int | None, default: int) -> int:
    if value is not None and operator.index(value) < 1:
        raise ValueError(f"Graphed: {name} must be at least 1, got {value}")
    return default if value is None else operator.index(value)


def Graphed(
    target: Any,
    *,
    methods: Iterable[str] = (),
    differentiable: bool = False,
    strict: bool = False,
    enabled: bool = True,
    max_programs: int | None = None,
    max_bytes: int | None = None,
    winograd: bool = True,
    dynamic: bool = True,
) -> tuple[Any, Options]:
    """The C type's arguments. This bears the type's name because Python puts that in argument errors."""
    names = (methods,) if isinstance(methods, str) else tuple(methods)
    for name in names:
        if not callable(getattr(target, name)):
            raise TypeError(f"Graphed: {name!r} is not a method of {type(target).__name__}")
    if not callable(target) and not names:
        raise TypeError(f"Graphed: expected a module or a function, got {type(target).__name__}")
    limits = (
        _limit("max_programs", max_programs, DEFAULT_MAX_PROGRAMS),
        _limit("max_bytes", max_bytes, DEFAULT_MAX_BYTES),
    )
    flags = bool(differentiable), bool(winograd), bool(dynamic)
    return target, Options(names, bool(strict), bool(enabled), *limits, *flags)
