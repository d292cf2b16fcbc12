"""Fragments: the calls that a lowering rule makes for one op, as a script that can make them at other sizes.

The rules are the ordinary ones. Their modules are loaded a second time, with a `_C` that writes each call
to a tape, and they run on stand-ins for tensors whose shapes are symbols.
"""

import builtins
import functools
import importlib.util
import math
import operator
import sys
import types
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from dsgraph import _C
from dsgraph._base.objects import leaves, mapped
from dsgraph._base.script import Tape
from dsgraph._base.symbols import Facts, Size, Term, hint_of
from dsgraph._torch.library import DTYPES, OPAQUE
from dsgraph._torch.schema import Op
from dsgraph._torch.templates.scalars import Real, for_python, inner, is_symbolic, spelled
from dsgraph._torch.templates.twins import Value

_LOWERING = "dsgraph._torch.lowering"
_RELOADED = _LOWERING, "dsgraph.nn.functional", "dsgraph._indexing"
_FIXED = frozenset(["dtype", "ndim", "device"])
"""Attributes of a tensor that are the same at any sizes."""


def _unwrapped(value: Any) -> Any:
    kind = type(value)
    if kind is tuple or kind is list:
        return kind(map(_unwrapped, value))
    if kind is slice:
        return slice(*map(_unwrapped, (value.start, value.stop, value.step)))
    return value.term if kind is _Taped else spelled(inner(value))


def _at_hints(value: Any) -> Any:
    kind = type(value)
    if kind is tuple or kind is list:
        return kind(map(_at_hints, value))
    return slice(*map(_at_hints, (value.start, value.stop, value.step))) if kind is slice else hint_of(value)


class _Writer:
    def __init__(self, arguments: list[Term], *, varies: bool) -> None:
        self.tape, self.varies = Tape(*arguments), varies
        self.facts = Facts(self.tape.require)

    def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Makes the call at the hints too, which gives the result's dtype and rank."""
        args, kwargs = _unwrapped(args), {name: _unwrapped(value) for name, value in kwargs.items()}
        result = function(*_at_hints(args), **{name: _at_hints(value) for name, value in kwargs.items()})
        term = self.tape.add(Term(function, args, result, kwargs))
        if type(result) is _C.Tensor:
            return _Taped(term, self)
        self.tape.require(Term(len, (term,), len(result)))
        return type(result)(
            _Taped(Term(operator.getitem, (term, at), x), self) for at, x in enumerate(result)
        )


_writer: ContextVar[_Writer] = ContextVar("dsgraph.fragment")


class _Taped:
    """Passes for a Tensor."""

    is_taped = True
    __class__ = property(lambda _: _C.Tensor)

    def __init__(self, term: Term, writer: _Writer, varying: list[bool] | None = None) -> None:
        self.term, self._writer = term, writer
        self._varying = [writer.varies] * term.hint.ndim if varying is None else varying

    @functools.cached_property
    def shape(self) -> tuple[Any, ...]:
        shape, facts = Term(getattr, (self.term, "shape")), self._writer.facts
        return tuple(
            for_python(facts.atom(Term(operator.getitem, (shape, axis), size), "a side", 0))
            if varies
            else size
            for axis, (size, varies) in enumerate(zip(self.term.hint.shape, self._varying, strict=True))
        )

    def numel(self) -> Any:
        return math.prod(self.shape)

    def __getattr__(self, name: str) -> Any:
        if name in _FIXED:
            return getattr(self.term.hint, name)
        member = getattr(_C.Tensor, name)
        if callable(member):
            return functools.partial(self._writer.call, member, self)
        return self._writer.call(getattr, self, name)

    def __bool__(self) -> bool:
        raise TypeError("a rule cannot read values")


def _taping(function: Callable[..., Any], *, swaps: bool = False) -> Callable[..., Any]:
    return lambda *args: _writer.get().call(function, *(args[::-1] if swaps else args))


for _name in "add sub mul truediv floordiv mod pow matmul and or xor".split():
    setattr(_Taped, f"__{_name}__", _taping(getattr(operator, f"__{_name}__")))
    setattr(_Taped, f"__r{_name}__", _taping(getattr(operator, f"__{_name}__"), swaps=True))
for _name in "eq ne lt le gt ge neg abs invert getitem".split():
    setattr(_Taped, f"__{_name}__", _taping(getattr(operator, f"__{_name}__")))


# ---- The second copy of the rules ----


def _taped_function(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        writer = _writer.get(None)
        return writer.call(function, *args, **kwargs) if writer else function(*args, **kwargs)

    return call


@functools.cache
def _rules() -> Any:
    natives = {
        name: _taped_function(x) for name, x in vars(_C).items() if type(x) is types.BuiltinFunctionType
    }
    loaded: dict[str, Any] = {"dsgraph._C": types.SimpleNamespace(**vars(_C) | natives)}

    def load(name: str) -> Any:
        """Gives None for a module that needs no second copy."""
        is_wanted = name not in loaded and f"{name}.".startswith(tuple(f"{each}." for each in _RELOADED))
        if is_wanted and name in sys.modules:
            spec: Any = importlib.util.find_spec(name)
            module = loaded[name] = importlib.util.module_from_spec(spec)
            vars(module)["__builtins__"] = vars(builtins) | {"__import__": import_from}
            spec.loader.exec_module(module)
        return loaded.get(name)

    def import_from(name: str, _: Any = None, __: Any = None, names: Any = (), level: int = 0) -> Any:
        module = load(name) or builtins.__import__(name, fromlist=names)
        found = {each: load(f"{name}.{each}") or getattr(module, each) for each in names or ()}
        return types.SimpleNamespace(**found) if names else module

    return load(_LOWERING)


# ---- One op ----


def varying_parts(arguments: Any) -> list[Any]:
    """Lists the tensors and symbolic numbers among an op's arguments, which are its fragment's."""
    return [leaf for leaf in leaves(arguments) if type(leaf) is Value or is_symbolic(leaf)]


def _blank(value: Value, recording: _C.Recording) -> _C.Tensor:
    shape = tuple(map(hint_of, value.layout.shape))
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    return recording.symbolic(shape, strides, DTYPES[value.dtype])


def fragment_of(op: Op, arguments: Any, *, on_gpu: bool) -> tuple[_C.Script, list[_C.Tensor]] | None:
    """Gives the script, and its results at the hints. None if no rule takes the op."""
    rules, parts = _rules(), varying_parts(arguments)
    if any(type(x) is Value and x.dtype in OPAQUE for x in parts):
        return None
    recording = _C.Recording([], slice, (), print)  # type: ignore[arg-type]
    terms = [Term(None, (), _blank(x, recording) if type(x) is Value else hint_of(spelled(x))) for x in parts]
    writer = _Writer(terms, varies=any(type(x) is not Value or x.is_symbolic() for x in parts))
    supply = iter(terms)

    def stand_in(part: Any) -> Any:
        if type(part) is Value:
            return _Taped(next(supply), writer, [type(size) is Size for size in part.layout.shape])
        term = next(supply)
        return for_python(
            writer.facts.atom(term, "a number") if type(part) is Size else Real(writer.facts, term)
        )

    args, kwargs = mapped(arguments, (Value, Size, Real), stand_in)
    token = _writer.set(writer)
    try:
        results = rules.lower(
            op.name, list(args), kwargs, on_gpu=on_gpu, has_backward=op.has_backward, is_sized=True
        )
    finally:
        _writer.reset(token)
    terms = [result.term for result in results]
    if not terms:
        return None
    return writer.tape.script(tuple(terms) if len(terms) > 1 else terms[0]), [term.hint for term in terms]
