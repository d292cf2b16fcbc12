"""A tensor's repr."""

import numpy as np

from dsgraph import _C


def _node_repr(tensor: _C.Tensor) -> str:
    try:
        return repr(tensor.grad_fn)
    except RuntimeError:  # a Function's output, after a write that gradients cannot follow
        return "<Invalid>"


def tensor_repr(tensor: _C.Tensor) -> str:
    name = "tensor" if type(tensor) is _C.Tensor else type(tensor).__name__
    data = tensor.detach()
    values = (data.to(_C.float32) if data.dtype is _C.bfloat16 else data).cpu().numpy()
    parts = [np.array2string(values, separator=", ", prefix=f"{name}(", precision=4)]
    if values.size > np.get_printoptions()["threshold"] or (values.size == 0 and values.ndim != 1):
        parts.append(f"shape={tensor.shape}")
    if tensor.device != "cpu":
        parts.append(f"device={tensor.device!r}")
    if tensor.dtype is not _C.float32 and (values.size == 0 or tensor.dtype not in (_C.int64, _C.bool)):
        parts.append(f"dtype={tensor.dtype}")
    if tensor.requires_grad:
        parts.append("requires_grad=True" if tensor.is_leaf else f"grad_fn={_node_repr(tensor)}")
    return f"{name}({', '.join(parts)})"
