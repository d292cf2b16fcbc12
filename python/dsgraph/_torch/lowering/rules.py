"""The table of rules, by overload name. An in-place op uses the rule of its plain form."""

from collections.abc import Callable
from typing import TypeVar

from dsgraph._C import Tensor

Rule = Callable[..., Tensor | tuple[Tensor | None, ...] | None]
_R = TypeVar("_R", bound=Rule)

RULES: dict[str, Rule] = {}
SIZED: dict[str, Rule] = {}
"""Those of sized.py."""
WITH_BACKWARD: dict[str, Rule] = {}
"""These take the place of others where autograd is on, and also give the results that it saves."""
DEVICE_DEPENDENT: set[Rule] = set()
"""The rules that are also given `on_gpu`, because torch's CPU and GPU kernels compute differently."""


def rule(names: str, *, by_device: bool = False, table: dict[str, Rule] = RULES) -> Callable[[_R], _R]:
    """`names` are separated by spaces; one with no overload is the default."""

    def register(function: _R) -> _R:
        overloads = [name if "." in name else f"{name}.default" for name in names.split()]
        table.update(dict.fromkeys(overloads, function))
        DEVICE_DEPENDENT.update([function] * by_device)
        return function

    return register
