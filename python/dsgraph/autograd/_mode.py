"""Switching gradients off."""

import functools
import inspect
import threading
from collections.abc import Callable, Generator
from typing import Any, TypeVar, cast

from dsgraph import _C

_F = TypeVar("_F", bound=Callable[..., Any])


class _Outer(threading.local):
    def __init__(self) -> None:
        self.modes: list[bool] = []


_outer = _Outer()


def _resumed_without_grad(generator: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
    """The caller's own mode holds between the items."""
    resume: Callable[[Any], Any] = generator.send
    message: Any = None
    while True:
        try:
            item = _C.in_grad_mode(False, resume, message)
        except StopIteration as end:
            return end.value
        try:
            resume, message = generator.send, (yield item)
        except BaseException as error:
            resume, message = generator.throw, error


class no_grad:
    """A context manager and decorator, inside which this thread's ops get no history."""

    def __new__(cls, function: Any = None, /) -> Any:
        self = super().__new__(cls)
        return self if function is None else self(function)

    def __enter__(self) -> None:
        _outer.modes.append(_C.set_grad_mode(False))

    def __exit__(self, *exception: object) -> None:
        _C.set_grad_mode(_outer.modes.pop())

    def __call__(self, function: _F) -> _F:
        def plain(*args: Any, **kwargs: Any) -> Any:
            return _C.in_grad_mode(False, function, *args, **kwargs)

        def generating(*args: Any, **kwargs: Any) -> Any:
            return (yield from _resumed_without_grad(function(*args, **kwargs)))

        return cast(
            _F, functools.wraps(function)(generating if inspect.isgeneratorfunction(function) else plain)
        )
