"""A tensor's repr."""

import numpy as np

from dsgraph import _C


def tensor_repr(tensor: _C.Tensor) -> str:
    name = "tensor" if type(tensor) is _C.Tensor else type(tensor).__name__
    values = (tensor.to(_C.float32) if tensor.dtype is _C.bfloat16 else tensor).cpu().numpy()
    parts = [np.array2string(values, separator=", ", prefix=f"{name}(", precision=4)]
    if values.size > np.get_printoptions()["threshold"] or (values.size == 0 and values.ndim != 1):
        parts.append(f"shape={tensor.shape}")
    if tensor.device != "cpu":
        parts.append(f"device={tensor.device!r}")
    if tensor.dtype is not _C.float32 and (values.size == 0 or tensor.dtype not in (_C.int64, _C.bool)):
        parts.append(f"dtype={tensor.dtype}")
    if tensor.requires_grad:
        parts.append("requires_grad=True" if tensor.is_leaf else f"grad_fn={tensor.grad_fn!r}")
    return f"{name}({', '.join(parts)})"
