"""How torch is observed: a dispatch mode for its ops, and a function mode for what that does not show."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from dsgraph import _C
from dsgraph._torch.schema import describe, tensors_in

if TYPE_CHECKING:
    from dsgraph._torch.recorder import TorchRecorder

_EXPOSE_MEMORY = frozenset(
    [
        "numpy",
        "__array__",
        "__dlpack__",
        "data_ptr",
        "const_data_ptr",
        "untyped_storage",
        "storage",
        "_typed_storage",
        "storage_offset",
        "__repr__",
        "__reduce_ex__",
        "__deepcopy__",
        "apply_",
        "map_",
        "map2_",
        "share_memory_",
        "is_set_to",
    ]
)
_READ_LISTS = frozenset(["tensor", "as_tensor", "asarray", "new_tensor", "new"])
"""These copy the values of tensors in a list with no op that the dispatcher shows."""
_READ_SIZES = frozenset(
    [
        "tensor_split",
        "_pack_padded_sequence",
        "_pad_packed_sequence",
        "lstm",
        "gru",
        "rnn_tanh",
        "rnn_relu",
        "ctc_loss",
    ]
)
"""These read their integer tensors on the host in the same way."""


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
        if name in _EXPOSE_MEMORY:
            self._recorder.give_up("escape", f"Tensor.{name} shows a tensor's memory outside torch's ops")
        elif name == "__set__" and func.__self__.__name__ == "data":
            self._recorder.give_up("state", "it rebinds a tensor's data")
        elif name == "tolist":
            self._note_host_reads([args[0]])
        elif name in _READ_LISTS or name == "__getitem__" or name == "__setitem__":
            given = (
                (*args, *kwargs.values())
                if name in _READ_LISTS
                else args[1]
                if isinstance(args[1], tuple)
                else args[1:2]
            )
            self._note_host_reads(tensors_in([value for value in given if isinstance(value, tuple | list)]))
        elif name in _READ_SIZES:
            others = tensors_in((args[1:], kwargs))
            self._note_host_reads([tensor for tensor in others if not tensor.is_floating_point()])
        return func(*args, **kwargs)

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


@contextlib.contextmanager
def _keeping_fast_path(encoder: torch.nn.TransformerEncoder) -> Iterator[None]:
    """Any function mode turns the encoder's fast path off, and that changes its padded positions."""
    forward, thread = encoder.forward, threading.get_ident()

    def unobserved_forward(*args: Any, **kwargs: Any) -> Any:
        with torch._C.DisableTorchFunction() if threading.get_ident() == thread else contextlib.nullcontext():
            return forward(*args, **kwargs)

    was_patched = "forward" in vars(encoder)
    vars(encoder)["forward"] = unobserved_forward
    try:
        yield
    finally:
        vars(encoder)["forward"] = forward
        if not was_patched:
            del vars(encoder)["forward"]


def watching(
    recorder: "TorchRecorder", function: Callable[..., Any], modules: list[torch.nn.Module]
) -> Callable[..., Any]:
    def watched_call(*args: Any, **kwargs: Any) -> Any:
        with contextlib.ExitStack() as stack:
            for module in modules:
                if type(module) is torch.nn.TransformerEncoder:
                    stack.enter_context(_keeping_fast_path(module))
            # A cast from autocast's cache would be a tensor of unknown origin.
            stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
            torch.set_autocast_cache_enabled(False)
            stack.enter_context(torch.no_grad())
            stack.enter_context(_dispatching(_DispatchMode(recorder)))
            stack.enter_context(_FunctionMode(recorder))
            return function(*args, **kwargs)

    return watched_call
