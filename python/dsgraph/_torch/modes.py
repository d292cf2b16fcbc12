"""How torch is observed: a dispatch mode for its ops, and a function mode for what that does not show."""

import contextlib
import functools
import traceback
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import torch
from torch.overrides import TorchFunctionMode

from dsgraph import _C
from dsgraph._base.errors import Decline
from dsgraph._base.objects import leaves
from dsgraph._base.patches import Patch
from dsgraph._torch import addends, dispatch, integrations, private, unseen
from dsgraph._torch.dynamo import never_compiled
from dsgraph._torch.padded_batches import STARTS, PaddedBatches
from dsgraph._torch.schema import Op, describe, tensors_in

if TYPE_CHECKING:
    from dsgraph._torch.recorder import TorchRecorder

_EXPOSE_MEMORY = frozenset(
    """numpy __array__ __dlpack__ data_ptr const_data_ptr untyped_storage storage
    _typed_storage storage_offset __repr__ __reduce_ex__ __deepcopy__ apply_ map_ map2_
    share_memory_ is_set_to""".split()
)
_UNGUARDED = frozenset(["grad", "_version", "_base", "requires_grad"])
READ_VALUES = frozenset(["tolist", "__float__", "__int__", "__index__"])
"""The last three are how `torch.LongTensor([t])` and its kin read, with the dispatch mode switched off."""
_READ_LISTS = frozenset(["tensor", "as_tensor", "asarray", "new_tensor", "new"])
"""Functions that copy the values of tensors in a list with no op that the dispatcher shows."""
_READ_SIZES = frozenset(
    """tensor_split _pack_padded_sequence _pad_packed_sequence lstm gru rnn_tanh rnn_relu
    ctc_loss""".split()
)
"""Functions that read their integer tensors on the host in the same way."""


def _is_sequence(value: object) -> bool:
    """Whether it is one to torch.tensor, which takes more kinds than ops do."""
    return isinstance(value, Sequence) and not isinstance(value, str | bytes | range)


def _tensors_in_sequences(values: Iterable[Any]) -> list[torch.Tensor]:
    sequences = [value for value in values if _is_sequence(value)]
    return [leaf for leaf in leaves(sequences, _is_sequence) if isinstance(leaf, torch.Tensor)]


class Observer(Protocol):
    """A recorder or a rehearsal."""

    gave_up: bool
    leave_modes: Callable[[], None] | None

    def run(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...
    def give_up(self, reason: str, cause: str) -> None: ...
    def would_wait_for(self, value: object, is_wanted: Callable[[torch.Tensor], bool]) -> bool: ...


class OwnFunctionMode(TorchFunctionMode):
    """One that the target is not to notice."""

    def __init__(self) -> None:
        super().__init__()
        self._padded = PaddedBatches()

    @never_compiled
    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if types and _C.unwatched(integrations.has_open_subclass, types) and private.are_subclasses_asked():
            return NotImplemented  # it goes first, with this mode still on
        if self._padded.are_in_use or func is STARTS[0] or func is STARTS[1]:
            return self._padded.call(self.call, func, args, kwargs or {})
        return self.call(func, args, kwargs or {})

    def call(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def differentiate(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Keeps this mode on, for the Python of custom functions."""
        if func is torch.Tensor.backward:  # it asks the modes again, as torch.autograd.backward
            kwargs = {"grad_tensors" if name == "gradient" else name: value for name, value in kwargs.items()}
            func = torch.autograd.backward
        try:
            private.push_function_mode(self)
            return torch.overrides.redispatch_function(func, (), args, kwargs)
        finally:
            _FUNCTION_STACK.remove(self)


class _DispatchMode(private.DispatchMode):
    supports_higher_order_operators = True

    def __init__(self, recorder: Observer) -> None:
        super().__init__()
        self._recorder = recorder

    @never_compiled  # the target may switch Dynamo on again
    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if types and _C.unwatched(integrations.has_open_subclass, types):
            return NotImplemented  # it goes first, and we then see its ops on plain tensors
        return _C.unwatched(self._dispatch, func, args, kwargs or {})

    def _dispatch(self, overload: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if isinstance(overload, private.HigherOrderOp):
            self._recorder.give_up("unsupported", f"it uses {overload.name()}, an op that takes functions")
            return overload(*args, **kwargs)
        op = describe(overload)
        with private.no_function_modes():
            if self._recorder.gave_up or dispatch.is_recorded_whole(op, args):
                return self._recorder.run(op, args, kwargs)
            # Under inference_mode these arrive whole. Taking them apart makes it look as no_grad does.
            return dispatch.take_apart(self, op, args, kwargs)


class FunctionMode(OwnFunctionMode):
    def __init__(self, recorder: "TorchRecorder") -> None:
        super().__init__()
        self._recorder = recorder

    def call(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name, recorder = getattr(func, "__name__", ""), self._recorder
        if name in addends.FUNCTIONS and _C.unwatched(addends.would_differ, name, args, kwargs):
            recorder.step_aside(f"{name} with a bias or mask that does not fit its result")
        if name in ("__get__", "__set__", "requires_grad_"):
            _C.unwatched(recorder.attempt, self._note_attribute, func, name, *args, *kwargs.values())
            return func(*args, **kwargs)
        if recorder.gave_up:
            return dispatch.with_whole_ops(func, args, kwargs)
        if recorder.training and dispatch.differentiates(func):
            _C.unwatched(recorder.attempt, recorder.note_backward, args[0], func is not torch.autograd.grad)
            return self.differentiate(func, args, kwargs)
        _C.unwatched(recorder.attempt, self._before, func, name, args, kwargs)
        result = dispatch.with_whole_ops(func, args, kwargs)
        _C.unwatched(recorder.attempt, self._after, name, (args, kwargs), result)
        return result

    def _before(self, func: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._recorder.used.clear()
        if name in _EXPOSE_MEMORY or (name == "__format__" and args[0].ndim):
            raise Decline("escape", f"Tensor.{name} shows a tensor's memory outside torch's ops")
        if name == "retain_grad" and self._recorder.training:
            raise Decline("hooks", "it has a tensor retain its gradient")
        if name in READ_VALUES:
            with private.no_dispatch_modes():
                self._recorder.note_host_read(args[0])
        elif name in _READ_LISTS:
            self._note_host_reads(_tensors_in_sequences((*args, *kwargs.values())))
        elif name in ("__getitem__", "__setitem__"):
            self._note_host_reads(_tensors_in_sequences(args[1] if isinstance(args[1], tuple) else [args[1]]))
        elif name in _READ_SIZES:
            self._note_host_reads([x for x in tensors_in((args[1:], kwargs)) if not x.is_floating_point()])

    def _after(self, name: str, given: Any, result: Any) -> None:
        if name == "detach":
            self._recorder.note_detached(result)
        with private.no_dispatch_modes():
            if name in _READ_SIZES:  # all that they can have written unseen comes from those sizes
                self._recorder.tensors.check_not_filled(tensors_in(result), are_constant=True)
            else:
                self._note_host_reads(unseen.read_as_sizes(name, given, result, self._recorder.used))

    def _note_attribute(self, func: Any, verb: str, tensor: torch.Tensor, value: Any = True, *_: Any) -> None:
        name = "requires_grad" if verb == "requires_grad_" else getattr(func.__self__, "__name__", "")
        assigns = verb != "__get__" and not (name == "requires_grad" and value is tensor.requires_grad)
        if name == "data" and assigns:
            raise Decline("state", "it rebinds a tensor's data")
        if (assigns or name in _UNGUARDED) and not _C.is_aside():  # a profiler looks at weights' `grad`
            self._recorder.note_attribute(tensor, name, assigns=assigns)

    def _note_host_reads(self, tensors: list[torch.Tensor]) -> None:
        """Takes those that torch's C++ reads by itself."""
        for tensor in tensors:
            self._recorder.forbid_rehearsal("torch reads one of its tensors as a size, or as part of a list")
            with private.no_dispatch_modes():
                self._recorder.note_host_read(tensor)


class _Stack(NamedTuple):
    """One of this thread's stacks of modes. Not `with mode`, which also sets flags that all threads share."""

    depth: Callable[[], int]
    at: Callable[[int], Any]
    push: Callable[[Any], None]
    pop: Callable[[], Any]

    def remove(self, mode: object) -> None:
        """Wherever it is, if it is there at all."""
        others = []
        while any(self.at(i) is mode for i in range(self.depth())):
            if (top := self.pop()) is not mode:
                others.append(top)
        for other in reversed(others):
            self.push(other)


_DISPATCH_STACK = _Stack(
    private.dispatch_depth,
    private.dispatch_mode_at,
    private.push_dispatch_mode,
    functools.partial(private.pop_dispatch_mode, None),
)
_FUNCTION_STACK = _Stack(
    private.function_depth,
    private.function_mode_at,
    private.push_function_mode,
    private.pop_function_mode,
)


_HAS_TORCH_FUNCTION = torch.overrides.has_torch_function


def _has_other_torch_function(values: Any) -> bool:
    """Stands for `torch.overrides.has_torch_function` while any thread records. It overlooks our mode.

    Torch's transformer layers leave their fast paths if it finds one, and the slow paths treat masks and
    padding differently.
    """
    depth = private.function_depth()
    if not depth or not isinstance(private.function_mode_at(depth - 1), OwnFunctionMode):
        return _HAS_TORCH_FUNCTION(values)
    mode = private.pop_function_mode()
    try:
        return _HAS_TORCH_FUNCTION(values)
    finally:
        private.push_function_mode(mode)


def _hide_from_fast_paths(wanted: bool) -> None:
    vars(torch.overrides)["has_torch_function"] = _has_other_torch_function if wanted else _HAS_TORCH_FUNCTION


_HIDDEN_FROM_FAST_PATHS: Patch[bool] = Patch(_hide_from_fast_paths)


def _finish_interrupted_contexts(error: BaseException) -> None:
    """Torch lifts a function mode off its stack in a generator, which Ctrl-C can leave suspended.

    That would put the mode back whenever the traceback is dropped, long after we have removed it.
    """
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_globals is vars(contextlib):
            with contextlib.suppress(RuntimeError):  # it is still running
                frame.clear()


def watching(
    recorder: Observer, function_mode: OwnFunctionMode, function: Callable[..., Any]
) -> Callable[..., Any]:
    def watched_call(*args: Any, **kwargs: Any) -> Any:
        modes = (_DISPATCH_STACK, _DispatchMode(recorder)), (_FUNCTION_STACK, function_mode)
        has_grad = torch.is_grad_enabled()

        def leave() -> None:
            for stack, mode in modes:
                stack.remove(mode)

        def restore() -> None:
            leave()
            recorder.leave_modes = None
            private.set_grad_enabled(has_grad)
            torch.clear_autocast_cache()
            _HIDDEN_FROM_FAST_PATHS.set(None)
            integrations.avoid_waits(None)
            integrations.SIGNED_PRODUCTS.set(None)

        # Ctrl-C can strike half-way through setting up or restoring, so `restore` works from any state.
        try:
            _HIDDEN_FROM_FAST_PATHS.set(True)
            integrations.SIGNED_PRODUCTS.set(True)
            integrations.avoid_waits(recorder.would_wait_for if torch.cuda.is_initialized() else None)
            torch.clear_autocast_cache()  # an earlier cast would be a tensor of unknown origin
            recorder.leave_modes = leave
            for stack, mode in modes:
                stack.push(mode)
            result = function(*args, **kwargs)
            restore()
        except BaseException as error:
            try:
                _finish_interrupted_contexts(error)
                restore()
            finally:
                restore()  # Ctrl-C may come on top of the target's own error
            raise
        return result

    return watched_call
