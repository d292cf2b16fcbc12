"""Runs a function at the very places where Python would run a signal's handler."""

import _thread
import signal
import sys


def call_with_handler(call, handler):
    """Calls `handler(frame)` at each such place inside `call()`, until it raises or returns true.

    The handler sends the next signal, by unpacking a `map`: after a plain call it would get that itself.
    """
    running, last = True, None

    def send_on_entry(*_):
        sys.settrace(None)
        (_,) = map(_thread.interrupt_main, [signal.SIGUSR1])

    def on_signal(number, frame):
        nonlocal last
        previous, last = last, (id(frame), frame.f_lasti)
        if previous == last and sys.getprofile() is not None:
            sys.settrace(send_on_entry)  # with a profile hook, Python enters no function while one is pending
        elif running and (frame.f_code is call_with_handler.__code__ or not handler(frame)):
            (_,) = map(_thread.interrupt_main, [number])

    outer_handler, outer_tracer = signal.signal(signal.SIGUSR1, on_signal), sys.gettrace()
    try:
        _thread.interrupt_main(signal.SIGUSR1)
        return call()
    finally:
        running = False
        sys.settrace(outer_tracer)
        signal.signal(signal.SIGUSR1, outer_handler)


def _place(frame):
    return frame.f_code, frame.f_lasti


def places_in(call):
    """Each instruction that `call()` passes and at which a handler can run, once.

    A later call misses a few, since Python drops some of its checks when it specialises the code.
    """
    found = {}
    call_with_handler(call, lambda frame: found.setdefault(_place(frame)))
    return list(found)


def call_with_action_at(place, action, call):
    def handler(frame):
        if frame.f_lasti == place[1] and frame.f_code is place[0]:
            action()
            return True
        return False

    return call_with_handler(call, handler)


def name_of(place):
    code, offset = place
    line = next(line for start, end, line in code.co_lines() if start <= offset < end)
    return f"{code.co_filename}:{line}"


def thinned(places, step, kept_files=()):
    """Every `step`th place, and all of those in some files."""
    return [
        place for i, place in enumerate(places) if i % step == 0 or place[0].co_filename.endswith(kept_files)
    ]
