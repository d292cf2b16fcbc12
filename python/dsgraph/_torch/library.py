"""Torch's tensors behind the protocol in _base/tensors.py."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils import dlpack

from dsgraph import _C
from dsgraph._base.tensors import TensorLibrary
from dsgraph._torch import private

DTYPES: dict[torch.dtype, _C.dtype] = {
    getattr(torch, str(dtype).removeprefix("dsgraph.")): dtype for dtype in _C.DTYPES
}
OPAQUE = frozenset(key for key, dtype in DTYPES.items() if dtype not in vars(_C).values())
"""Those that a program can only hold and copy. Torch runs every op on them."""
to_dlpack: Callable[[torch.Tensor], Any] = dlpack.to_dlpack  # type: ignore[attr-defined]
"""Exports a tensor. Unlike `Tensor.__dlpack__`, it takes a weight, and orders no streams."""
_FOR_NUMPY = {
    **dict.fromkeys([torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2], torch.float32),
    torch.complex32: torch.complex64,
}


def as_torch(tensor: _C.Tensor) -> torch.Tensor:
    """One of torch's tensors over the same memory. Like `shared`, this orders no streams."""
    return dlpack.from_dlpack(tensor.__dlpack__(stream=-1))


def has_memory(tensor: torch.Tensor) -> bool:
    """Whether it is strided over a storage of its own, unlike the wrappers that `vmap` makes."""
    is_strided = tensor.layout is torch.strided and not (tensor.is_meta or tensor.is_nested)
    return is_strided and (private.has_storage is None or private.has_storage(tensor))


def is_pinned(tensor: Any) -> bool:
    """Whether a tensor of either library, or an array, is pinned. A forked child cannot ask the driver."""
    if private.is_in_bad_fork():
        return False
    return (tensor if isinstance(tensor, torch.Tensor) else dlpack.from_dlpack(tensor)).is_pinned()


def _allocate_in_mode(inference: bool, allocate: Callable[[], torch.Tensor]) -> torch.Tensor:
    with private.inference_mode(inference):  # Ctrl-C can split the Python one's __enter__ and __exit__
        return allocate()


class TorchLibrary:
    @staticmethod
    def owns(value: object) -> bool:
        return isinstance(value, torch.Tensor)

    @staticmethod
    def allocator(like: torch.Tensor) -> Callable[[], torch.Tensor]:
        allocate = functools.partial(
            torch.empty_strided, like.shape, like.stride(), dtype=like.dtype, device=like.device
        )
        if is_pinned(like):
            allocate = functools.partial(allocate, pin_memory=True)
        if like.is_inference() == torch.is_inference_mode_enabled():
            return allocate
        return functools.partial(_allocate_in_mode, like.is_inference(), allocate)

    @staticmethod
    def view(base: torch.Tensor, shape: Sequence[int], strides: Sequence[int], offset: int) -> torch.Tensor:
        source = base.detach() if base.requires_grad else base
        return source.as_strided(shape, strides, base.storage_offset() + offset)

    @staticmethod
    def detached_view(
        base: torch.Tensor, shape: Sequence[int], strides: Sequence[int], offset: int
    ) -> torch.Tensor:
        return base.detach().as_strided(shape, strides, base.storage_offset() + offset)

    @staticmethod
    def shared(tensor: torch.Tensor) -> _C.Tensor:
        """Wraps the same memory, out of any recording's sight."""
        return _C.unrecorded(_C.from_any_capsule, to_dlpack(tensor))

    def on_host(self, tensor: torch.Tensor) -> _C.Tensor:
        if torch.cuda.is_initialized() and tensor.is_pinned():  # a copy to it may still be on its way
            torch.cuda.current_stream().synchronize()
        return self.shared(tensor.cpu())

    @staticmethod
    def to_numpy(tensor: torch.Tensor) -> np.ndarray:
        dtype = _FOR_NUMPY.get(tensor.dtype, tensor.dtype)
        return tensor.detach().to("cpu", dtype, copy=True).numpy(force=True)

    @staticmethod
    def fill(tensor: torch.Tensor, values: np.ndarray) -> None:
        tensor.copy_(tensor.new_tensor(values))

    @staticmethod
    def storage_bytes(tensor: torch.Tensor) -> torch.Tensor | None:
        if not has_memory(tensor) or type(tensor) not in (torch.Tensor, torch.nn.Parameter):
            return None
        return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())

    def writable(self, tensor: torch.Tensor) -> torch.Tensor:
        return as_torch(self.shared(tensor))

    @staticmethod
    def mark_written(tensor: torch.Tensor) -> None:
        torch.autograd.graph.increment_version(tensor)


TORCH: TensorLibrary = TorchLibrary()
