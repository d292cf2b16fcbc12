"""Declines that need no look at a call's ops."""

from dsgraph import _C
from dsgraph._base.errors import Decline
from dsgraph._C import torch_support
from dsgraph._record import volatile
from dsgraph._record.hidden_state import check_visible

UNEXPECTED = frozenset(["device", "self-check", "internal", "torch-version"])
"""Reasons that are reported even for part of a model."""
MOST_VARIANTS = 4
"""Programs per signature, which differ in the values that the target read on the host. A call may run each of
them up to its check, and four cover a flag or two."""


def decline_for(error: Exception) -> Decline:
    """Gives why a call declines that raised while it was being recorded, and then ran eagerly."""
    if isinstance(error, MemoryError | RecursionError):
        return Decline("limit", "there is no memory or stack left for the recording")
    if _C.grad_mode() and "require grad" in str(error):
        return Decline("grad", "it takes gradients inside itself")
    return Decline(
        "unsupported", f"it raised {type(error).__name__} while it was being recorded, but not eagerly"
    )


def check_recordable(state: _C.Snapshot, call: _C.Snapshot, variants: int, *, may_train: bool) -> None:
    if torch := torch_support():
        torch.check_recordable(state, call)
    check_visible(state, call)
    volatile.check(state)
    if variants >= MOST_VARIANTS:
        what = "the values that it reads on the host" + ", or the gradients that it finds," * may_train
        raise Decline("host-read", f"{what} have gone more than {MOST_VARIANTS} ways")
