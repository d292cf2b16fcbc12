"""NVIDIA GPUs. Importing this loads nothing: the libraries are opened when a device is first asked for."""

from dsgraph import _C

__all__ = ["is_available", "synchronize"]


def is_available() -> bool:
    """Whether `device="cuda"` can be used. If not, asking for it says what is missing."""
    try:
        _C.check_device("cuda")
    except RuntimeError:
        return False
    return True


def synchronize() -> None:
    """Wait for every GPU that dsgraph has used. Raises if a kernel has met a bad index or divisor."""
    _C.cuda_synchronize()
