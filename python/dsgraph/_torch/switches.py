"""Torch's global settings that can change what a call does. Every call reads them: see dg_torch_switches.

A tuple among them is a gate, followed by those that count only if it gives true. A setting belongs here
if it decides which ops torch runs, or which kernels a CUDA graph captures for them.
"""

import functools
from typing import Any

import torch

from dsgraph._base.objects import leaves
from dsgraph._torch import integrations, private
from dsgraph._torch.grad_mode import is_dropping

_EVERYWHERE = (
    torch.is_grad_enabled,
    is_dropping,
    torch.is_inference_mode_enabled,
    torch.is_anomaly_enabled,
    torch.get_default_dtype,
    functools.partial(torch.is_autocast_enabled, "cpu"),
    functools.partial(torch.get_autocast_dtype, "cpu"),
    private.is_flash_attention_enabled,
    private.is_math_attention_enabled,
    private.allows_half_sums_in_attention,
    private.is_deterministic,
    private.is_onednn_enabled,
    private.is_fast_path_enabled,
    private.dispatch_depth,
    private.function_depth,
    private.is_tracing,
    private.is_transforming,
    private.dual_level,
    integrations.SWITCHES,
)

_CUDA_SETTINGS = (
    functools.partial(torch.is_autocast_enabled, "cuda"),
    functools.partial(torch.get_autocast_dtype, "cuda"),
    functools.partial(private.float32_precision, "cuda", "matmul"),
    functools.partial(private.float32_precision, "cuda", "conv"),
    private.allows_float16_sums,
    private.allows_bfloat16_sums,
    private.allows_float16_accumulation,
    private.is_cudnn_enabled,
    private.is_cudnn_benchmarking,
    private.is_cudnn_deterministic,
    private.is_efficient_attention_enabled,
    private.is_cudnn_attention_enabled,
    private.attention_priorities,
)


def readers() -> tuple[Any, ...]:
    """The functions that read them in this process.

    Two ask the CUDA driver. Asking before torch has started CUDA would start it, which a forked child could
    then not use, and asking in such a child raises.
    """
    if private.current_gpu is None:  # a build with no CUDA
        return _EVERYWHERE
    of_driver = private.current_gpu, private.is_capturing
    usable = () if private.is_in_bad_fork() else of_driver
    return *_EVERYWHERE, (private.cuda_has_started, *usable, *_CUDA_SETTINGS)


def has(getter: object) -> bool:
    return getter in (*_EVERYWHERE, *_CUDA_SETTINGS)


def try_reading() -> None:
    """Raises TypeError if this release of torch takes other arguments, or gives what no key can hold."""
    for read in filter(callable, (*_EVERYWHERE, *_CUDA_SETTINGS)):
        hash(tuple(leaves(read())))


def settle() -> None:
    """Has torch make the change that it would otherwise make during a first call, which would cost a program.

    It picks the default order of its attention kernels when it first chooses between them.
    """
    if torch.cuda.is_initialized() and private.is_math_attention_enabled():  # with no kernel left, it raises
        _choose_attention_kernel()


@functools.cache
def _choose_attention_kernel() -> None:
    with private.no_function_modes(), private.no_dispatch_modes():
        operand = torch.empty(1, device="cpu")
        private.kernel_caller(private.choose_attention)(private.DispatchKey.CUDA, operand, operand, operand)
