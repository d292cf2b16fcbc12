"""Names for the parts of nested values, such as `args[0].boxes` or `target.encoder.weight`.

Like objects.py, this runs none of the user's code.
"""

import enum
import functools
import types
from collections import deque
from collections.abc import Container, Iterator
from typing import Any

from dsgraph import _C
from dsgraph._base.objects import attributes_of, is_a, items_of, named_slots_of, names_in

_MODULE_TABLES = ("_modules", "_parameters", "_buffers")
"""Where a torch module keeps what its user knows as attributes."""
_LONGEST_TEXT = 40
"""Enough to tell strings apart, in a message that names several."""


def short_text(value: Any) -> str:
    """Describes a value for a message. Unlike repr, it runs none of the user's code."""
    cls = type(value)
    if cls is int and value.bit_length() > 128:
        return f"an int of {value.bit_length()} bits"
    if cls is str or cls is bytes:
        return repr(value[:_LONGEST_TEXT]) + "..." * (len(value) > _LONGEST_TEXT)
    if value is None or any(cls is plain for plain in (bool, int, float, complex, _C.dtype)):
        return repr(value)
    if cls.__name__ in ("dtype", "device", "memory_format") and getattr(cls, "__module__", "") == "torch":
        return str(value)
    if issubclass(cls, enum.Enum):
        return f"{cls.__name__}.{attributes_of(value).get('_name_')}"
    return f"a {cls.__name__}"


def holders(path: str, value: Any) -> Iterator[tuple[dict[Any, Any], str]]:
    """The dicts that hold the parts of `value`, each with the pattern of those parts' paths."""
    start = path.replace("%", "%%")
    if is_a(value, dict):
        yield value, start + "[%s]"
    attributes = attributes_of(value)
    tables: list[Any] = [attributes, *(dict.get(attributes, name) for name in _MODULE_TABLES)]
    yield from ((table, start + ".%s") for table in tables if is_a(table, dict))


def part_path(pattern: str, key: object) -> str:
    return pattern % (key if pattern.endswith("s") and type(key) is str else short_text(key))


def _children(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    if type(value) is types.FunctionType:
        yield from names_in(value).items()
    elif type(value) is functools.partial:
        yield from ((f"{path}.{name}", getattr(value, name)) for name in ("func", "args", "keywords"))
    elif type(value) is _C.Graphed:
        yield path, _C.wrapper_of(value)[0].target  # type: ignore[attr-defined]
    elif not is_a(value, (dict, set, frozenset)):  # a dict is a holder, and a set's items have no path
        yield from ((f"{path}[{short_text(key)}]", item) for key, item in items_of(value))
    for table, pattern in holders(path, value):
        for key, item in items_of(table):
            if not (type(key) is str and key in _MODULE_TABLES and is_a(item, dict)):
                yield part_path(pattern, key), item
    yield from ((f"{path}.{name}", item) for name, item in named_slots_of(value).items())


def walk(path: str, root: Any, entered: Container[int], *, once: bool = False) -> Iterator[tuple[str, Any]]:
    """Goes into tuples and, once each, into the objects whose ids are `entered`.

    Unless it is told `once`, a tuple's items come under every path that leads to it.
    """
    pending, seen = deque([(path, root)]), set()
    while pending:
        yield (current := pending.popleft())
        value = current[1]
        is_tuple = is_a(value, tuple)
        if id(value) not in seen and (is_tuple or id(value) in entered):
            seen.add(id(value))
            pending.extend(_children(*current))
        elif is_tuple and not once:  # not its attributes, which may lead back to it
            pending.extend(_children(current[0], tuple(tuple.__iter__(value))))


def walk_state(name: str, target: object, state: _C.Snapshot) -> Iterator[tuple[str, Any]]:
    """What guards follow from the target, or from its owner if it is a method."""
    root = target.__self__ if type(target) is types.MethodType else target
    return walk(name, root, set(map(id, state.objects())), once=True)
