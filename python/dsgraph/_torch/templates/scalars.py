"""Symbolic sizes in the two forms that others need: for torch's C++, and for the target's Python.

Torch's SymInt takes its arithmetic from a *node*. The target gets subclasses that pass for `int` and `float`.
Whatever they cannot follow *pins* them: it adds the guard that they have the recorded value. A subclass of
`int` itself would not do, since `range` and `math.sqrt` read one without asking it.
"""

import functools
import math
import operator
import threading
from collections.abc import Callable
from typing import Any

import torch

from dsgraph._base.symbols import Facts, Number, Size, Term, computed, hint_of, pinned


class Real:
    """A float, as the very operations that made it."""

    __slots__ = "facts", "term"

    def __init__(self, facts: Facts, term: Term) -> None:
        self.facts, self.term = facts, term

    def rounded(self, function: Callable[[float], int]) -> Size:
        return self.facts.atom(computed(function, self.term), f"{function.__name__}(...)")


def is_symbolic(value: object) -> bool:
    return type(value) is Size or type(value) is Real


def spelled(value: Any) -> Any:
    """Gives it as a tape takes it."""
    return value.term if type(value) is Real else value


def hint(value: Any) -> Any:
    return hint_of(spelled(value))


def pin(value: Any) -> Any:
    return value.facts.require(value.term) if type(value) is Real else pinned(value)


def _in_floats(function: Callable[..., Any], *operands: Any) -> Any:
    """Gives a Real, or else guards the result."""
    facts = next((each.facts for each in operands if is_symbolic(each)), None)
    term = computed(function, *map(spelled, operands))
    if facts is None:
        return term.hint
    return Real(facts, term) if type(term.hint) is float else facts.require(term)


# ---- Nodes ----


class _Revived(threading.local):
    translate: Callable[[Any], Any] | None = None
    """Gives the present value of a finished rehearsal's number: see revival.py."""


revived = _Revived()


class _Node:
    """What torch asks of every node."""

    __slots__ = ("_value",)
    constant = None
    pytype: type

    def __init__(self, value: Any) -> None:
        self._value = value

    @property
    def value(self) -> Any:
        translate = revived.translate
        return translate(self._value) if translate and is_symbolic(self._value) else self._value

    def is_int(self) -> bool:
        return self.pytype is int

    def is_float(self) -> bool:
        return self.pytype is float

    def is_bool(self) -> bool:
        return self.pytype is bool

    def is_nested_int(self) -> bool:
        return False

    is_constant = is_nested_int

    def is_symbolic(self) -> bool:
        return True

    has_hint = is_symbolic

    def clone(self) -> "_Node":
        return self

    def maybe_as_int(self) -> int | None:
        return self.value if type(self.value) is int else None

    def wrap_int(self, value: int) -> "_Node":
        return _IntNode(value)

    def wrap_float(self, value: float) -> "_Node":
        return _FloatNode(value)

    def wrap_bool(self, value: bool) -> "_Node":
        return _truth(value)

    def str(self) -> Any:
        return repr(hint(self.value))

    _graph_repr = str


class _BoolNode(_Node):
    """Its value is a function that guards. Torch combines many conditions whose answers it never needs."""

    __slots__ = ("hint",)
    pytype = bool

    def __init__(self, decide: Callable[[], object], hint: bool) -> None:
        self._value, self.hint = decide, hint

    def bool_(self, *_: object) -> bool:
        self.value()
        return self.hint

    guard_bool = expect_true = guard_or_false = guard_or_true = guard_size_oblivious = bool_
    statically_known_true = bool_  # its usual "I cannot tell" would take another path than eager

    def sym_not(self) -> "_BoolNode":
        return _BoolNode(self.value, not self.hint)

    def _joined(self, other: "_BoolNode", decisive: bool) -> "_BoolNode":
        settling = [node for node in (self, other) if node.hint is decisive]
        return settling[0] if settling else _BoolNode(lambda: (self.value(), other.value()), not decisive)

    def sym_and(self, other: "_BoolNode") -> "_BoolNode":
        return self._joined(other, False)

    def sym_or(self, other: "_BoolNode") -> "_BoolNode":
        return self._joined(other, True)

    and_, or_ = sym_and, sym_or

    def sym_ite(self, if_true: _Node, if_false: _Node) -> _Node:
        return if_true if self.bool_() else if_false


def _truth(value: bool) -> _BoolNode:
    return _BoolNode(bool, bool(value))


def _comparison(test: Callable[[Any, Any], bool]) -> Callable[[_Node, _Node], _BoolNode]:
    def compare(self: _Node, other: _Node) -> _BoolNode:
        a, b = self.value, other.value
        decide = test if self.pytype is other.pytype is int else functools.partial(_in_floats, test)
        return _BoolNode(functools.partial(decide, a, b), test(hint(a), hint(b)))

    return compare


def _whole(function: Callable[[Any, Any], Any]) -> Callable[[_Node, _Node], _Node]:
    return lambda self, other: _IntNode(function(self.value, other.value))


def _real(function: Callable[..., Any]) -> Callable[..., _Node]:
    return lambda *nodes: _FloatNode(_in_floats(function, *(node.value for node in nodes)))


class _NumberNode(_Node):
    __slots__ = ()
    eq, ne, lt, le, gt, ge = (_comparison(getattr(operator, name)) for name in "eq ne lt le gt ge".split())
    truediv = int_truediv = float_truediv = _real(operator.truediv)
    sym_float = _real(float)

    def guard_int(self, *_: object) -> Any:
        return pin(self.value)

    int_ = guard_float = guard_int


def is_dense_in(shape: Any, strides: Any, order: Any) -> bool:
    """Whether the elements lie with no gaps, with these axes from the innermost out."""
    step: Number = 1
    for axis in order:
        if shape[axis] != 1:
            if strides[axis] != step:
                return False
            step = step * shape[axis]
    return True


def _is_strided_like(shape: Any, strides: Any, order: Any) -> bool:
    """Torch's test for channels-last strides that may have gaps."""
    least = 0
    if strides[1] == 0:
        return False
    for axis in order:
        if shape[axis] == 0 or strides[axis] < least or (axis == 0 and least == strides[1]):
            return False
        least = strides[axis] * shape[axis] if shape[axis] > 1 else strides[axis]
    return True


def _about_layout(test: Callable[[Any, Any, Any], bool], order: Callable[[Any], Any]) -> Any:
    def ask(_: _Node, shape: list[_Node], strides: list[_Node]) -> _BoolNode:
        sizes, steps = [node.value for node in shape], [node.value for node in strides]
        axes = order(steps)
        is_empty = test is is_dense_in and not all(sizes)
        return _truth(len(axes) == len(sizes) and (is_empty or test(sizes, steps, axes)))

    return ask


class _IntNode(_NumberNode):
    __slots__ = ()
    pytype = int
    add, sub, mul, mod = map(_whole, (operator.add, operator.sub, operator.mul, operator.mod))
    floordiv = int_floordiv = _whole(operator.floordiv)
    sym_min, sym_max = _whole(min), _whole(max)

    def neg(self) -> _Node:
        return _IntNode(-self.value)

    is_contiguous = _about_layout(is_dense_in, lambda strides: range(len(strides))[::-1])
    is_channels_last_contiguous_2d = _about_layout(is_dense_in, lambda _: (1, 3, 2, 0))
    is_channels_last_contiguous_3d = _about_layout(is_dense_in, lambda _: (1, 4, 3, 2, 0))
    is_channels_last_strides_2d = _about_layout(_is_strided_like, lambda _: (1, 3, 2, 0))
    is_channels_last_strides_3d = _about_layout(_is_strided_like, lambda _: (1, 4, 3, 2, 0))
    is_non_overlapping_and_dense = _about_layout(
        is_dense_in, lambda strides: sorted(range(len(strides)), key=strides.__getitem__)
    )


def _rounding(function: Callable[[float], int]) -> Callable[[_Node], _Node]:
    return lambda self: _IntNode(
        self.value.rounded(function) if type(self.value) is Real else function(self.value)
    )


class _FloatNode(_NumberNode):
    __slots__ = ()
    pytype = float
    add, sub, mul, neg = (_real(getattr(operator, name)) for name in "add sub mul neg".split())
    floor, ceil, trunc = _rounding(math.floor), _rounding(math.ceil), _rounding(math.trunc)


def for_torch(value: Any) -> Any:
    return torch.SymInt(_IntNode(value)) if type(value) is Size else value


# ---- What the target holds ----


def inner(value: Any) -> Any:
    """Gives the Size or Real behind any of these forms, and anything else as it is."""
    kind = type(value)
    if kind in _WITH_NODES:
        return value.node.value
    return value.node.bool_() if kind is torch.SymBool else value


def for_python(value: Any) -> Any:
    if type(value) is Size:
        return Int(_IntNode(value))
    return Float(_FloatNode(value)) if type(value) is Real else value


_EXACT = frozenset("add sub mul floordiv mod eq ne lt le gt ge".split())
_IN_FLOATS = _EXACT | {"truediv", "pow"}


def _arithmetic(name: str, *, swaps: bool) -> Callable[[Any, Any], Any]:
    function = getattr(operator, f"__{name}__")

    def method(self: Any, other: Any) -> Any:
        a, b = self.node.value, inner(other)
        if type(b) not in (int, bool, float, Size, Real):
            if isinstance(other, torch.Tensor) or hasattr(type(other), "is_taped"):
                return NotImplemented
            return function(b, pin(a)) if swaps else function(pin(a), b)
        a, b = (b, a) if swaps else (a, b)
        are_whole = not {type(a), type(b)} & {float, Real}
        if are_whole and name in _EXACT:
            return for_python(function(a, b))
        if are_whole and name == "pow" and type(b) is int and 0 < b <= 4:
            return for_python(math.prod([a] * b))
        if name in _IN_FLOATS and not (are_whole and name == "pow"):
            return for_python(_in_floats(function, a, b))
        return function(pin(a), pin(b))

    return method


def _pinning(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *args: function(pin(self.node.value), *args)


class _Disguised:
    node: _Node

    __repr__, __str__, __format__, __round__ = (
        _pinning(repr),
        _pinning(str),
        _pinning(format),
        _pinning(round),
    )
    __reduce_ex__ = _pinning(lambda value, _: (type(value), (value,)))
    __float__, __invert__ = _pinning(float), _pinning(operator.invert)

    def __hash__(self) -> int:
        value = self.node.value
        (value.facts.on_hash if type(value) is Size else pin)(value)
        return hash(hint(value))

    def __getattr__(self, name: str) -> Any:
        """Such as `bit_length`. Asking for one that it lacks is no decision about its value."""
        getattr(self.__class__, name)
        return getattr(pin(self.node.value), name)

    def __copy__(self, *_: object) -> Any:
        return self

    __deepcopy__ = __pos__ = __copy__

    def __bool__(self: Any) -> bool:
        return bool(self != 0)

    def __neg__(self: Any) -> Any:
        return self * -1

    def __abs__(self: Any) -> Any:
        return self if self >= 0 else -self

    def __divmod__(self: Any, other: Any) -> Any:
        return self // other, self % other

    def __rdivmod__(self: Any, other: Any) -> Any:
        return other // self, other % self


for _name in "add sub mul floordiv mod truediv pow lshift rshift and or xor".split():
    setattr(_Disguised, f"__{_name}__", _arithmetic(_name, swaps=False))
    setattr(_Disguised, f"__r{_name}__", _arithmetic(_name, swaps=True))
for _name in "eq ne lt le gt ge".split():
    setattr(_Disguised, f"__{_name}__", _arithmetic(_name, swaps=False))


def _rounded(function: Callable[[float], int]) -> Callable[[Any], Any]:
    return lambda self: for_python(self.node.value.rounded(function))


Int: Any = type(
    "int",
    (_Disguised, torch.SymInt),
    {
        "__class__": property(lambda _: int),
        **dict.fromkeys(["__int__", "__index__"], _pinning(int)),
        **dict.fromkeys(["__floor__", "__ceil__", "__trunc__"], _Disguised.__copy__),
    },
)
Float: Any = type(
    "float",
    (_Disguised, torch.SymFloat),
    {
        "__class__": property(lambda _: float),
        "__int__": lambda self: pin(self.node.value.rounded(math.trunc)),
        **{f"__{each.__name__}__": _rounded(each) for each in (math.floor, math.ceil, math.trunc)},
    },
)
_WITH_NODES = frozenset([Int, Float, torch.SymInt, torch.SymFloat])
