"""What a wrapper says when it does not replay a call."""

import sys
from types import FrameType

_AROUND_IT = "or graph the parts of the model before and after it"
_REPORT_IT = "Please report this"

ADVICE = {
    "state": "Move that change out of the call, or keep the value in a tensor and update it in place",
    "changed": "Pass what changes as an argument, keep it outside the target, or update a tensor in place",
    "unguarded": "Read it before the call, and pass the value as an argument",
    "random": "Seed and draw outside the call, or draw with torch's random ops",
    "host-read": f"Keep the value in a tensor, as torch.where does, {_AROUND_IT}",
    "data-dependent": f"Use a mask with a fixed shape, {_AROUND_IT}",
    "escape": f"Use tensor ops for this, {_AROUND_IT}",
    "unknown-tensor": "Pass that tensor as an argument, or make it an attribute of the module",
    "hooks": "Remove them, or register them outside the graphed module",
    "grad": "For inference, call it under no_grad(), or call eval() and detach the arguments. "
    "To train, pass differentiable=True",
    "optimizer": "Use SGD, Adam or AdamW with fused=True, and a tensor as the learning rate if that changes",
    "autograd": f"Do this another way (dsgraph's tensors have dsgraph.autograd.vjp), {_AROUND_IT}",
    "overlap": "Pass a clone of it",
    "method": "Use dsgraph.graph_submodules(model) in place of Graphed, or name the method in methods=",
    "mode": "Call it outside that mode",
    "unreadable": "Use strided tensors, numbers, strings, and plain containers of them",
    "argument": "Pass tensors, numbers, strings, and plain containers of them",
    "result": "Return tensors, numbers, strings, and plain containers of them",
    "unsupported": f"Do this another way, {_AROUND_IT}",
    "limit": "Raise max_bytes, or graph smaller parts of the model",
    "device": "See docs/cuda.md for what a GPU needs",
    "torch-version": "Upgrade dsgraph, or use a release of torch that it supports",
    "self-check": _REPORT_IT,
    "internal": _REPORT_IT,
}
"""What to change, for each reason."""


class _HasReason(Exception):
    reason: str
    """A short, stable name for the cause, such as "hooks" or "escape". docs/contract.md lists them."""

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
        self.place = users_line()


class Unsettled(Decline):
    """A cause that may pass, as when a cache is filled on first use."""


def lack_of_memory(device: str, cause: str) -> Decline:
    """A GPU is often full for a while, so the call is tried again later."""
    return (Decline if device == "cpu" else Unsettled)("limit", cause)


class FirstDecline:
    """Apart from whoever records, so that no cycle keeps a call's tensors alive until the collector runs."""

    decline: Decline | None = None

    def note(self, reason: str, cause: str) -> None:
        # A file is often read only once, to fill a cache.
        self.decline = self.decline or (Unsettled if reason == "unguarded" else Decline)(reason, cause)


def users_line() -> str:
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package not in ("dsgraph", "torch", "numpy") and package not in sys.stdlib_module_names:
            return f"{frame.f_code.co_filename}:{frame.f_lineno}"
        frame = frame.f_back
    return "an unknown line"
