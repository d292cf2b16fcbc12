"""Shows up what a target takes from the clock or from files, which would not change within a quick test."""

import builtins
import contextlib
import io
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

_CLOCKS = ("time", "monotonic", "perf_counter")
_LEAP_SECONDS = 31_415_926.535
"""About a year, so that it shows even in a date rounded to float32, and a multiple of no round period."""


@contextlib.contextmanager
def _intercepted(module: object, name: str, handler: Callable[..., Any]) -> Iterator[None]:
    """`handler` gets the original function and the arguments. Other threads, and later calls, pass it by."""
    original, threads = getattr(module, name), {threading.get_ident()}

    def intercept(*args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() in threads:
            return handler(original, *args, **kwargs)
        return original(*args, **kwargs)

    try:
        setattr(module, name, intercept)
        yield
    finally:
        threads.clear()
        setattr(module, name, original)


@contextlib.contextmanager
def much_later() -> Iterator[list[str]]:
    """Puts this thread's clocks forward, and lists the files that it opens."""
    opened: list[str] = []

    def note_file(original: Callable[..., Any], /, file: Any, *args: Any, **kwargs: Any) -> Any:
        opened.append(str(file))
        return original(file, *args, **kwargs)

    with contextlib.ExitStack() as stack:
        for clock in _CLOCKS:
            stack.enter_context(_intercepted(time, clock, lambda read: read() + _LEAP_SECONDS))
            stack.enter_context(
                _intercepted(time, f"{clock}_ns", lambda read: read() + int(_LEAP_SECONDS * 1e9))
            )
        for module in (builtins, io):
            stack.enter_context(_intercepted(module, "open", note_file))
        yield opened
