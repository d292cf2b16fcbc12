"""What the recorder needs to know about an ATen or custom op."""

import functools
from dataclasses import dataclass, field
from typing import Any

import torch

from dsgraph._base.objects import leaves
from dsgraph._torch import collectives, private

Autocast = dict[str, torch.dtype]
"""Autocast's dtype, for each type of device that it is on for."""

_WRITES_WHEN_TRAINING = {"native_batch_norm": (3, 4), "cudnn_batch_norm": (3, 4)}
_WRITES_SILENTLY = {"batch_norm_update_stats": (1, 2)}
"""Arguments that these ops write without their schemas saying so."""
_GPU_ATTENTION = frozenset(
    f"_scaled_dot_product_{kind}_attention" for kind in ("flash", "efficient", "cudnn")
)


@dataclass(frozen=True)
class Op:
    overload: Any
    schema: Any
    name: str
    """Such as "add.Tensor"; that of the plain op for an in-place form."""
    is_aten: bool
    is_in_place: bool
    is_view: bool
    tags: frozenset[torch.Tag]
    _written: tuple[tuple[int, str], ...]
    autocast: Autocast = field(default_factory=dict)
    """What applies to the ops that its kernel calls, at one place in a recording."""
    has_backward: bool = False
    """Whether autograd may save its later results there, such as a norm's statistics."""

    @property
    def base_name(self) -> str:
        return self.name.partition(".")[0]

    @property
    def is_gpu_attention(self) -> bool:
        """Whether it is a GPU's attention kernel, with no backward pass to use its later results."""
        return self.base_name in _GPU_ATTENTION and not self.has_backward

    @property
    def gives_lengths(self) -> bool:
        """Whether its results 4 and 5, which autograd saves, are the numbers of queries and of keys."""
        return self.has_backward and self.base_name in _GPU_ATTENTION and "efficient" not in self.base_name

    @property
    def is_for_each(self) -> bool:
        """Whether it stands for one op on each tensor of a list."""
        return self.name.startswith("_foreach_") and self.has_kernel("CompositeExplicitAutograd")

    def has_kernel(self, key: str) -> bool:
        """Whether it has one of its own for this key of the dispatcher."""
        return _has_kernel(self.overload.name(), key)

    def is_composite_for(self, args: tuple[Any, ...]) -> bool:
        """Whether torch runs it as other ops. One device may have a kernel for it where another has none."""
        if not self.has_kernel("CompositeImplicitAutograd"):
            return False
        tensors = tensors_in(args)
        device = "CUDA" if any(tensor.is_cuda for tensor in tensors) else "CPU"
        direct = device, "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional"
        return not any(map(self.has_kernel, direct)) and not any(tensor.is_nested for tensor in tensors)

    def draws(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Attention and recurrent layers are tagged as random, but are so only with dropout."""
        if torch.Tag.nondeterministic_seeded not in self.tags:
            return False
        if self.is_aten and self.base_name in ("lstm", "gru"):
            return bool(self.argument("dropout", args, kwargs) and self.argument("train", args, kwargs))
        dropout = self.argument("dropout_p", args, kwargs) if self.is_aten else None
        return dropout is None or bool(dropout)

    def argument(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Gives an argument's value or its default, or None if the op has no such argument."""
        for position, argument in enumerate(self.schema.arguments):
            if argument.name == name:
                return args[position] if position < len(args) else kwargs.get(name, argument.default_value)
        return None

    def settled(self, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> Any:
        """Gives as much of its result as a program uses.

        A collective's is only what it has written by now.
        """
        if collectives.is_blocking(self, args, kwargs):
            return collectives.wait(result)
        if self.gives_lengths:
            return *result[:4], None, None, *result[6:]
        return result[0] if self.is_gpu_attention else result

    @staticmethod
    def operands(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[torch.Tensor]:
        return tensors_in((args, kwargs))

    def written(self, args: tuple[Any, ...], kwargs: dict[str, Any], kind: Any = torch.Tensor) -> list[Any]:
        values = [
            args[position] if position < len(args) else kwargs.get(name) for position, name in self._written
        ]
        if self.base_name in _WRITES_WHEN_TRAINING and args[5]:
            values += [args[position] for position in _WRITES_WHEN_TRAINING[self.base_name]]
        values += [args[position] for position in _WRITES_SILENTLY.get(self.base_name, ())]
        return [leaf for leaf in leaves(values) if isinstance(leaf, kind)]


@functools.cache
def _has_kernel(name: str, key: str) -> bool:
    return bool(
        private.is_registered(name)
        and private.has_kernel(name, key)
        and not private.is_fallthrough(name, key)
    )


@functools.cache
def describe(overload: Any) -> Op:
    schema = private.schema_of(overload)
    namespace, _, base = schema.name.partition("::")
    is_aten = namespace == "aten"
    written = tuple(
        (i, arg.name) for i, arg in enumerate(schema.arguments) if arg.alias_info and arg.alias_info.is_write
    )
    if namespace == "c10d" and base.endswith("_"):  # their schemas do not say so
        written = ((0, schema.arguments[0].name),)
    is_in_place = (
        is_aten and base.endswith("_") and not base.endswith("__") and [i for i, _ in written] == [0]
    )
    name = f"{base[:-1] if is_in_place else base}.{schema.overload_name or 'default'}"
    return Op(
        overload,
        schema,
        name if is_aten else f"{namespace}::{name}",
        is_aten,
        is_in_place,
        is_aten and overload.is_view,
        frozenset(overload.tags),
        written,
    )


def tensors_in(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in leaves(value) if isinstance(leaf, torch.Tensor)]
