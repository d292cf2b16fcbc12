"""The one protocol for both tensor libraries, dsgraph's and torch's, and its implementation for dsgraph's."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from dsgraph import _C


class TensorLibrary(Protocol):
    def owns(self, value: object) -> bool: ...

    def allocator(self, like: Any) -> Callable[[], Any]:
        """Makes uninitialised tensors with this one's dtype, shape, strides and device."""

    def view(self, base: Any, shape: Sequence[int], strides: Sequence[int], offset: int) -> Any:
        """A view at an offset from the first element of `base`."""

    def detached_view(self, base: Any, shape: Sequence[int], strides: Sequence[int], offset: int) -> Any:
        """The same, but it does not share a history that `base` gets from torch later."""

    def shared(self, tensor: Any) -> _C.Tensor:
        """One of dsgraph's tensors over the same memory."""

    def on_host(self, tensor: Any) -> _C.Tensor:
        """One of dsgraph's tensors with this dense one's strides and values, on the CPU. This waits."""

    def to_numpy(self, tensor: Any) -> np.ndarray:
        """A copy. A dtype that NumPy lacks, such as bfloat16, becomes a wider one."""

    def fill(self, tensor: Any, values: np.ndarray) -> None: ...

    def storage_bytes(self, tensor: Any) -> Any:
        """A tensor of bytes over all of its storage, if it has any. Autograd ignores writes to that."""

    def writable(self, tensor: Any) -> Any:
        """The same memory, in a form that autograd and inference mode let us write to."""

    def mark_written(self, tensor: Any) -> object:
        """Tells autograd of a write that it did not see."""


class OwnLibrary:
    @staticmethod
    def owns(value: object) -> bool:
        return isinstance(value, _C.Tensor)

    @staticmethod
    def allocator(like: _C.Tensor) -> Callable[[], _C.Tensor]:
        return functools.partial(_C.empty_strided, like.shape, like.stride(), like.dtype, like.device)

    @staticmethod
    def shared(tensor: _C.Tensor) -> _C.Tensor:
        return tensor

    @staticmethod
    def on_host(tensor: _C.Tensor) -> _C.Tensor:
        return tensor.cpu()

    @staticmethod
    def to_numpy(tensor: _C.Tensor) -> np.ndarray:
        dtype = _C.float32 if tensor.dtype is _C.bfloat16 else tensor.dtype
        return tensor.detach().to("cpu", dtype, copy=True).numpy()

    @staticmethod
    def fill(tensor: _C.Tensor, values: np.ndarray) -> None:
        tensor.copy_(values)

    @staticmethod
    def storage_bytes(tensor: _C.Tensor) -> _C.Tensor:
        return _C.storage_bytes(tensor.detach())

    @staticmethod
    def writable(tensor: _C.Tensor) -> _C.Tensor:
        return tensor.detach()

    # Replays call these two, so they have no Python frame.
    view: Any = staticmethod(_C.as_strided)
    detached_view = view
    mark_written: Any = staticmethod(_C.mark_written)


OWN: TensorLibrary = OwnLibrary()


def library_of(value: object) -> TensorLibrary:
    """Torch's for one of its tensors, and otherwise dsgraph's."""
    torch = _C.torch_support()
    return torch.library if torch and torch.library.owns(value) else OWN


def is_tensor(value: object) -> bool:
    return library_of(value).owns(value)


def is_tensor_type(cls: type) -> bool:
    torch = _C.torch_support()
    return issubclass(cls, (_C.Tensor, torch.tensor_type) if torch else _C.Tensor)


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """Elements from a tensor's first to just past its last."""
    return (
        1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True)) if all(shape) else 0
    )


def is_dense(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether the layout has no gaps, and no element twice."""
    expected = 1
    for stride, size in sorted(zip(strides, shape, strict=True)):
        if size > 1 and stride != expected:
            return not all(shape)
        expected *= size
    return True
