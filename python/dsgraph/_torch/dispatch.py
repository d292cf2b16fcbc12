"""Runs an op from inside a dispatch mode as the dispatcher would have run it with no mode.

Torch calls a mode with every layer above it switched off, autocast among them. The ops that a composite or a
kernel calls in turn would then miss those layers, and so have other dtypes than in eager.
"""

from collections.abc import Callable
from typing import Any

import torch

from dsgraph._torch import private
from dsgraph._torch.grad_mode import is_dropping
from dsgraph._torch.schema import Autocast, Op, tensors_in

_KEYS = private.DispatchKey
_AUTOCAST_KEYS = {"cpu": _KEYS.AutocastCPU, "cuda": _KEYS.AutocastCUDA}


def with_whole_ops(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Calls a torch function. If it is recurrent, or under autocast, composite ops reach the mode whole.

    Outside inference mode, autograd's layer would take them apart, and nothing would tell the mode whether
    such an op has switched autocast off for its parts.
    """
    needs_history = torch.is_grad_enabled() and not is_dropping()
    is_wanted = function is torch.lstm or function is torch.gru or private.is_any_autocast_enabled()
    if not is_wanted or needs_history or differentiates(function):
        return function(*args, **kwargs)
    with private.excluding(_KEYS.AutogradFunctionality, True), private.excluding(_KEYS.AutogradOther, True):
        return function(*args, **kwargs)


def is_recorded_whole(op: Op, args: tuple[Any, ...]) -> bool:
    """A recurrent layer's parts would be oneDNN's or cuDNN's, which rearrange the weights."""
    if op.name in ("lstm.input", "gru.input") and not op.draws(args, {}):
        with private.keys_as_on_entry():
            return not private.is_any_autocast_enabled()
    return not (op.is_for_each or op.is_composite_for(args))


def unseen(function: Callable[..., Any], *args: Any) -> Any:
    """Calls it out of the sight of any mode."""
    with private.no_function_modes(), private.no_dispatch_modes():
        return function(*args)


def differentiates(function: Callable[..., Any]) -> bool:
    return function in (torch.autograd.grad, torch.autograd.backward, torch.Tensor.backward)


def autocast_inside(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Autocast:
    """What applies to the ops that this one calls. An op with a rule for autocast switches it off."""
    with private.keys_as_on_entry():
        devices = [device for device in _AUTOCAST_KEYS if torch.is_autocast_enabled(device)]
        is_outermost = private.is_excluded(_KEYS.AutogradFunctionality)
    if not devices or (op.is_aten and not is_outermost):
        return {}
    used = {tensor.device.type for tensor in tensors_in((args, kwargs))}
    return {
        device: torch.get_autocast_dtype(device)
        for device in devices
        if not (device in used and op.has_kernel(_AUTOCAST_KEYS[device].name))
    }


def run(function: Callable[..., Any], autocast: Autocast, args: Any, kwargs: dict[str, Any]) -> Any:
    """Runs an op's kernel with just this autocast. A kernel also has to see a lazy conj or neg."""
    with (
        private.excluding(_KEYS.Conjugate, False),
        private.excluding(_KEYS.Negative, False),
        private.no_autocast(),
    ):
        return _run_under(function, autocast, args, kwargs) if autocast else function(*args, **kwargs)


def _run_under(function: Callable[..., Any], autocast: Autocast, args: Any, kwargs: dict[str, Any]) -> Any:
    """Runs the op with autocast as given. It avoids `torch.autocast`, which Ctrl-C can leave switched on."""
    outer = {device: torch.get_autocast_dtype(device) for device in autocast}
    caches_casts = torch.is_autocast_cache_enabled()
    try:
        torch.set_autocast_cache_enabled(False)  # nothing would empty it
        for device, dtype in autocast.items():
            torch.set_autocast_dtype(device, dtype)
        with (
            private.excluding(_KEYS.AutocastCPU, "cpu" not in autocast),
            private.excluding(_KEYS.AutocastCUDA, "cuda" not in autocast),
        ):
            return function(*args, **kwargs)
    finally:
        torch.set_autocast_cache_enabled(caches_casts)
        for device, dtype in outer.items():
            torch.set_autocast_dtype(device, dtype)


def take_apart(mode: Any, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Runs a composite op, whose parts go to `mode` in turn."""
    autocast = autocast_inside(op, args, kwargs)
    with (
        private.keys_as_on_entry(),
        private.excluding(_KEYS.AutocastCPU, "cpu" not in autocast),
        private.excluding(_KEYS.AutocastCUDA, "cuda" not in autocast),
    ):
        try:
            private.push_dispatch_mode(mode)
            run_kernel = private.kernel_caller(op.overload)
            if not op.is_for_each:
                return run_kernel(_KEYS.CompositeImplicitAutograd, *args, **kwargs)
            with private.below_autograd():  # this one is a loop, and suits any device
                return run_kernel(_KEYS.CompositeExplicitAutograd, *args, **kwargs)
        finally:
            private.pop_dispatch_mode(None)
