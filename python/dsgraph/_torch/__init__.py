"""The only package that imports torch. Importing it connects the C core to torch's tensors."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.nn.modules import module as torch_module

from dsgraph import _C
from dsgraph._errors import Decline
from dsgraph._torch import gpu, shadows
from dsgraph._torch.recorder import TorchRecorder

_SWITCHES: tuple[Callable[[], object], ...] = (
    torch.is_grad_enabled,
    torch.is_inference_mode_enabled,
    torch.get_default_dtype,
    functools.partial(torch.is_autocast_enabled, "cpu"),
    functools.partial(torch.get_autocast_dtype, "cpu"),
    torch._C._get_flash_sdp_enabled,
    torch._C._get_math_sdp_enabled,
    torch.backends.mha.get_fastpath_enabled,
    torch._C._len_torch_dispatch_stack,
    torch._C._len_torch_function_stack,
    torch._C._is_tracing,
    *gpu.switches(),
)
"""Global settings that can change what a call does. Their values are part of every key."""


def _check_gradients(modules: list[torch.nn.Module], call: _C.Snapshot) -> None:
    if any(isinstance(tensor, torch.Tensor) and tensor.requires_grad for tensor, *_ in call.tensors()):
        raise Decline(
            "grad", "an argument requires grad; call it under torch.no_grad() or detach the argument"
        )
    for module in modules:
        if module.training and any(p is not None and p.requires_grad for p in module._parameters.values()):
            name = type(module).__name__
            raise Decline(
                "grad",
                f"a {name} is in training mode with trainable weights; call eval() or use torch.no_grad()",
            )


class TorchSupport:
    """What the rest of dsgraph asks of torch."""

    immutable_types: tuple[type, ...] = (torch.dtype, torch.device, torch.layout, torch.memory_format)
    argument_types: tuple[type, ...] = (*immutable_types, torch.Generator)
    """Native objects that may be arguments, since their changes are followed or make no difference."""

    shared = staticmethod(shadows.shared)
    mark_written = staticmethod(shadows.mark_written)
    recorder = TorchRecorder

    @staticmethod
    def is_tensor(value: object) -> bool:
        return isinstance(value, torch.Tensor)

    @staticmethod
    def writable(tensor: torch.Tensor) -> torch.Tensor:
        """The same memory, with no autograd or inference mode to object to a write."""
        return shadows.as_torch(shadows.shared(tensor))

    @staticmethod
    def note_use_on_default_stream(tensor: torch.Tensor) -> None:
        """Keeps torch from reusing its memory on another stream while our kernels are still queued."""
        tensor.record_stream(torch.cuda.default_stream(tensor.device))

    @staticmethod
    def inference() -> AbstractContextManager[Any]:
        return torch.no_grad()

    @staticmethod
    def global_state() -> tuple[Any, ...]:
        """Guarded along with every target."""
        return (
            torch_module._global_forward_hooks,
            torch_module._global_forward_pre_hooks,
            torch.default_generator,
        )

    def check_recordable(self, state: _C.Snapshot, call: _C.Snapshot) -> None:
        modules = shadows.modules_in(state, call)
        if torch.is_grad_enabled():
            _check_gradients(modules, call)
        if (
            torch._C._len_torch_dispatch_stack()
            or torch._C._len_torch_function_stack()
            or torch._C._is_tracing()
        ):
            raise Decline(
                "mode", "a torch dispatch mode, function mode or trace is active, and has to see every op"
            )
        if gpu.is_capturing():
            raise Decline("mode", "it is called inside the capture of another CUDA graph")
        if modules and (torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks):
            raise Decline("hooks", "global forward hooks have to fire on every call")
        for module in modules:
            if module._forward_hooks or module._forward_pre_hooks:
                raise Decline(
                    "hooks", f"a {type(module).__name__} has forward hooks, which have to fire on every call"
                )


SUPPORT = TorchSupport()

_C.connect_torch(
    torch.Tensor,
    torch.nn.Parameter,
    torch.device,
    torch.Tensor.__dlpack_c_exchange_api__,
    _SWITCHES,
    torch._C._increment_version,
)
