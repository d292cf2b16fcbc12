"""How torch is observed: a dispatch mode for its ops, and a function mode for what that does not show."""

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from dsgraph import _C
from dsgraph._torch.schema import describe, tensors_in

if TYPE_CHECKING:
    from dsgraph._torch.recorder import TorchRecorder

_EXPOSE_MEMORY = frozenset(
    """numpy __array__ __dlpack__ data_ptr const_data_ptr untyped_storage storage
    _typed_storage storage_offset __repr__ __reduce_ex__ __deepcopy__ apply_ map_ map2_
    share_memory_ is_set_to""".split()
)
_UNGUARDED = frozenset(["grad", "_version", "_base", "requires_grad"])
_READ_VALUES = frozenset(["tolist", "__float__", "__int__", "__index__"])
"""The last three are how `torch.LongTensor([t])` and its kin read, with the dispatch mode switched off."""
_READ_LISTS = frozenset(["tensor", "as_tensor", "asarray", "new_tensor", "new"])
"""These copy the values of tensors in a list with no op that the dispatcher shows."""
_READ_SIZES = frozenset(
    """tensor_split _pack_padded_sequence _pad_packed_sequence lstm gru rnn_tanh rnn_relu
    ctc_loss""".split()
)
"""These read their integer tensors on the host in the same way."""


def _tensors_in_sequences(values: Iterable[Any]) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []
    for value in values:
        if isinstance(value, Sequence) and not isinstance(value, str | bytes | range):
            found += [item for item in value if isinstance(item, torch.Tensor)] + _tensors_in_sequences(value)
    return found


class _DispatchMode(TorchDispatchMode):
    def __init__(self, recorder: "TorchRecorder") -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._recorder = recorder

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # otherwise the first op imports torch._dynamo, which takes seconds

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        return _C.unwatched(self._dispatch, func, args, kwargs or {})

    def _dispatch(self, overload: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        op = describe(overload)
        with torch._C.DisableTorchFunction():
            if not op.is_composite or self._recorder.gave_up or any(x.is_nested for x in tensors_in(args)):
                return self._recorder.run(op, args, kwargs)
            # Under inference_mode these arrive whole. Taking them apart makes it look as no_grad does.
            with _dispatching(self):
                return overload._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


class _FunctionMode(TorchFunctionMode):
    def __init__(self, recorder: "TorchRecorder") -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in _EXPOSE_MEMORY or (name == "__format__" and args[0].ndim):
            self._recorder.give_up("escape", f"Tensor.{name} shows a tensor's memory outside torch's ops")
        elif name in ("__get__", "__set__"):
            self._note_attribute(args[0], getattr(func.__self__, "__name__", ""), assigns=name == "__set__")
        elif name == "requires_grad_":
            self._note_attribute(args[0], "requires_grad", assigns=True)
        elif name in _READ_VALUES:
            self._note_host_reads([args[0]])
        elif name in _READ_LISTS:
            self._note_host_reads(_tensors_in_sequences((*args, *kwargs.values())))
        elif name in ("__getitem__", "__setitem__"):
            self._note_host_reads(_tensors_in_sequences(args[1] if isinstance(args[1], tuple) else [args[1]]))
        elif name in _READ_SIZES:
            self._note_host_reads([x for x in tensors_in((args[1:], kwargs)) if not x.is_floating_point()])
        return func(*args, **kwargs)

    def _note_attribute(self, tensor: torch.Tensor, name: str, *, assigns: bool) -> None:
        if name == "data" and assigns:
            self._recorder.give_up("state", "it rebinds a tensor's data")
        elif (assigns or name in _UNGUARDED) and self._recorder.is_unguarded(tensor, name, assigns=assigns):
            self._recorder.give_up("state", f"it uses the {name} attribute of an argument or a weight")

    def _note_host_reads(self, tensors: list[torch.Tensor]) -> None:
        for tensor in tensors:
            with torch._C._DisableTorchDispatch():
                _C.unwatched(self._recorder.note_host_read, tensor)


@contextlib.contextmanager
def _dispatching(mode: _DispatchMode) -> Iterator[None]:
    """Not `with mode`, which also sets flags that all threads share."""
    torch._C._push_on_torch_dispatch_stack(mode)
    try:
        yield
    finally:
        torch._C._pop_torch_dispatch_stack(None)


class _HiddenFromFastPaths:
    """While any thread records, makes `torch.overrides.has_torch_function` overlook our function mode.

    Torch's transformer layers leave their fast paths if it finds one, and the slow paths treat masks and
    padding differently.
    """

    def __init__(self) -> None:
        self._original = torch.overrides.has_torch_function
        self._lock = threading.Lock()
        self._users = 0

    def _has_torch_function(self, values: Any) -> bool:
        depth = torch._C._len_torch_function_stack()
        if not depth or not isinstance(torch._C._get_function_stack_at(depth - 1), _FunctionMode):
            return self._original(values)
        mode = torch._C._pop_torch_function_stack()
        try:
            return self._original(values)
        finally:
            torch._C._push_on_torch_function_stack(mode)

    def _count(self, change: int) -> None:
        with self._lock:
            self._users += change
            vars(torch.overrides)["has_torch_function"] = (
                self._has_torch_function if self._users else self._original
            )

    def __enter__(self) -> None:
        self._count(1)

    def __exit__(self, *_: object) -> None:
        self._count(-1)


_HIDDEN_FROM_FAST_PATHS = _HiddenFromFastPaths()


def watching(recorder: "TorchRecorder", function: Callable[..., Any]) -> Callable[..., Any]:
    def watched_call(*args: Any, **kwargs: Any) -> Any:
        # A cast from autocast's cache would be a tensor of unknown origin.
        cached = torch.is_autocast_cache_enabled()
        torch.set_autocast_cache_enabled(False)
        try:
            with (
                _HIDDEN_FROM_FAST_PATHS,
                torch.no_grad(),
                _dispatching(_DispatchMode(recorder)),
                _FunctionMode(recorder),
            ):
                return function(*args, **kwargs)
        finally:
            torch.set_autocast_cache_enabled(cached)

    return watched_call
