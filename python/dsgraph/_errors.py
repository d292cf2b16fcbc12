"""What a wrapper says when it does not replay a call."""

import sys
from types import FrameType


class _HasReason(Exception):
    reason: str
    """A short, stable name for the cause, such as "hooks" or "escape". docs/graphed.md lists them."""

    def __init__(self, message: str, reason: str = "unsupported") -> None:
        super().__init__(message)
        self.reason = reason


class CaptureError(_HasReason, RuntimeError):
    """A wrapper with `strict=True` could not replay a call."""

    __module__ = "dsgraph"


class EagerWarning(_HasReason, UserWarning):
    """A call ran eagerly. Its result is right, but it was not sped up."""

    __module__ = "dsgraph"


class Decline(Exception):
    """Why a call cannot be replayed. `cause` is a clause about the target: "it has forward hooks"."""

    def __init__(self, reason: str, cause: str) -> None:
        super().__init__(cause)
        self.reason = reason
        self.cause = cause
        self.place = _users_line()


class Unsettled(Decline):
    """A cause that may pass, as when a cache is filled on first use."""


def _users_line() -> str:
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package not in ("dsgraph", "torch", "numpy") and package not in sys.stdlib_module_names:
            return f"{frame.f_code.co_filename}:{frame.f_lineno}"
        frame = frame.f_back
    return "an unknown line"
