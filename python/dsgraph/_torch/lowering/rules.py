"""The table of rules, by overload name. An in-place op uses the rule of its plain form."""

from collections.abc import Callable
from typing import TypeVar

from dsgraph._C import Tensor

Rule = Callable[..., Tensor | None]
_R = TypeVar("_R", bound=Rule)

RULES: dict[str, Rule] = {}


def rule(names: str) -> Callable[[_R], _R]:
    """`names` are separated by spaces; one with no overload is the default."""

    def register(function: _R) -> _R:
        RULES.update({name if "." in name else f"{name}.default": function for name in names.split()})
        return function

    return register
