"""Spares torch's memory-efficient attention two of its three launches.

It returns the seed and offset of its dropout, for the backward pass. With no dropout it fills each with a
zero, which a program never reads.
"""

import dataclasses
from typing import Any

import torch

from dsgraph._torch import private
from dsgraph._torch.schema import Op

_aten = torch.ops.aten


class _ZerosMode(private.DispatchMode):
    """Notes the int64 scalars that attention's host code makes with `zeros`, and may leave them unfilled."""

    def __init__(self, *, fills: bool) -> None:
        super().__init__()
        self._make = _aten.zeros.default if fills else _aten.empty.memory_format
        self.scalars: list[torch.Tensor] = []

    def run_kernel(self, overload: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            private.push_dispatch_mode(self)
            return private.kernel_caller(overload)(private.DispatchKey.CUDA, *args, **kwargs)
        finally:
            private.pop_dispatch_mode(None)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is private.efficient_attention_forward:
            return self.run_kernel(func, args, kwargs)
        if func is _aten.zeros.default and not args[0] and kwargs.get("dtype") is torch.int64:
            self.scalars.append(self._make(*args, **kwargs))
            return self.scalars[-1]
        return func(*args, **kwargs)


class _UnseededAttention:
    """Stands for the overload in one step. Fills are left out once a call has shown what they are for."""

    def __init__(self, overload: Any) -> None:
        self._overload = overload
        self._fills = True

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        mode = _ZerosMode(fills=self._fills)
        result = mode.run_kernel(self._overload, args, kwargs)
        seed_and_offset = {tensor.data_ptr() for tensor in result[2:]}
        self._fills = any(scalar.data_ptr() not in seed_and_offset for scalar in mode.scalars)
        return result


def without_seed_fills(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Op:
    """The op as a foreign step should run it."""
    if op.overload is not private.efficient_attention or op.draws(args, kwargs) or op.has_backward:
        return op
    return dataclasses.replace(op, overload=_UnseededAttention(op.overload))
