"""The Python half of `from_dlpack`."""

from typing import Any


def export_capsule(source: Any) -> object:
    if not hasattr(source, "__dlpack__"):
        raise TypeError(f"from_dlpack: {type(source).__name__} does not support DLPack")
    # DLPack has no field for it, and torch exports such a tensor without complaint.
    if hasattr(source, "is_neg") and source.is_neg():
        raise BufferError("from_dlpack: the tensor's negative bit is set; call resolve_neg() first")
    try:
        return source.__dlpack__(max_version=(1, 0))
    except TypeError:  # the protocol's way to meet a producer older than DLPack 1.0
        return source.__dlpack__()
