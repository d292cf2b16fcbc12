"""Names for the parts of nested values, such as `args[0].boxes` or `target.encoder.weight`."""

import contextlib
import enum
import types
from collections import deque
from collections.abc import Container, Iterator
from typing import Any

from dsgraph import _C

_MODULE_TABLES = ("_modules", "_parameters", "_buffers")
_LONGEST_TEXT = 40


def declared_slots(cls: type) -> list[types.MemberDescriptorType]:
    declared = (vars(base).values() for base in cls.__mro__ if "__slots__" in vars(base))
    return [
        member for members in declared for member in members if isinstance(member, types.MemberDescriptorType)
    ]


def short_text(value: Any) -> str:
    """For a message. Unlike repr, it runs none of the user's code."""
    cls = type(value)
    if cls is int and value.bit_length() > 128:
        return f"an int of {value.bit_length()} bits"
    if cls in (str, bytes):
        return repr(value[:_LONGEST_TEXT]) + "..." * (len(value) > _LONGEST_TEXT)
    if value is None or cls in (bool, int, float, complex, _C.dtype):
        return repr(value)
    if cls.__module__ == "torch" and cls.__name__ in ("dtype", "device", "memory_format"):
        return str(value)
    if issubclass(cls, enum.Enum):
        return f"{cls.__name__}.{value.name}"
    return f"a {cls.__name__}"


def attributes_of(value: object) -> dict[str, Any]:
    """Its own dict, and not one that its `__getattr__` or a wrapper would pass on."""
    with contextlib.suppress(AttributeError):
        if isinstance(found := object.__getattribute__(value, "__dict__"), dict):
            return found
    return {}


def holders(path: str, value: object) -> Iterator[tuple[dict[Any, Any], str]]:
    """The dicts that hold the parts of `value`, each with the pattern of those parts' paths."""
    start = path.replace("%", "%%")
    if issubclass(type(value), dict):
        yield value, start + "[%s]"  # type: ignore[misc]
    attributes = attributes_of(value)
    for table in (attributes, *(attributes.get(name) for name in _MODULE_TABLES)):
        if isinstance(table, dict):
            yield table, start + ".%s"


def part_path(pattern: str, key: object) -> str:
    return pattern % (key if pattern.endswith("s") and type(key) is str else short_text(key))


def _children(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    cls = type(value)
    if cls is types.FunctionType:
        names = {name: value.__globals__.get(name) for name in value.__code__.co_names}
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # an empty cell
                names[name] = cell.cell_contents
        yield from names.items()
    elif cls is _C.Graphed:
        yield path, _C.wrapper_of(value)[0].target  # type: ignore[attr-defined]
    elif cls is types.MappingProxyType:
        yield from ((f"{path}[{short_text(key)}]", item) for key, item in value.items())
    for base in (tuple, list, deque):
        if issubclass(cls, base):
            yield from ((f"{path}[{index}]", item) for index, item in enumerate(base.__iter__(value)))
    for table, pattern in holders(path, value):
        for key, item in list(dict.items(table)):
            if not (type(key) is str and key in _MODULE_TABLES and isinstance(item, dict)):
                yield part_path(pattern, key), item
    for slot in declared_slots(cls):
        with contextlib.suppress(AttributeError):  # an empty slot
            yield f"{path}.{slot.__name__}", slot.__get__(value)


def walk(path: str, root: Any, entered: Container[int]) -> Iterator[tuple[str, Any]]:
    """Goes into tuples and, once each, into the objects whose ids are `entered`."""
    pending, seen = deque([(path, root)]), set()
    while pending:
        yield (current := pending.popleft())
        value = current[1]
        if issubclass(type(value), tuple) or (id(value) in entered and id(value) not in seen):
            seen.add(id(value))
            pending.extend(_children(*current))


def walk_state(name: str, target: object, state: _C.Snapshot) -> Iterator[tuple[str, Any]]:
    """What guards follow from the target, or from its owner if it is a method."""
    root = target.__self__ if type(target) is types.MethodType else target
    return walk(name, root, set(map(id, state.objects())))
