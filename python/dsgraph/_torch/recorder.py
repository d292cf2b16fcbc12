"""Records torch's ops. Each runs for real first, and is then described to our recorder in one of four ways:

- a view needs nothing, since shadows follow memory;
- an op that we implement is replayed on the shadows with our own tensor functions (see lowering/);
- any other pure ATen op on constants is a constant, with torch's own values;
- the rest are foreign steps.
"""

import dataclasses
import functools
import operator
import threading
import weakref
from collections.abc import Callable, Sequence
from types import BuiltinFunctionType, FrameType
from typing import Any

import torch

from dsgraph import _C
from dsgraph._base import signals
from dsgraph._base.errors import Decline
from dsgraph._base.objects import class_lookup, class_name, is_a, leaves, mapped
from dsgraph._base.regions import Regions
from dsgraph._torch import (
    collectives,
    dispatch,
    gpu,
    gpu_memory,
    hooks,
    integrations,
    lowering,
    private,
    refusals,
)
from dsgraph._torch.attention_seeds import without_seed_fills
from dsgraph._torch.foreign import ForeignStep, dense_strides
from dsgraph._torch.library import DTYPES, OPAQUE, TORCH, has_memory, is_pinned
from dsgraph._torch.modes import FunctionMode, watching
from dsgraph._torch.schema import Op, describe, tensors_in
from dsgraph._torch.shadows import PLAIN_TYPES, Shadows, any_overlap
from dsgraph._torch.support import modules_in, optimizers_in
from dsgraph._torch.templates.log import Log
from dsgraph._torch.training.backward import Runner
from dsgraph._torch.training.call import Tensors, TrainingCall, Writer

_UNINITIALISED = frozenset(
    ["empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"]
)
_UNIFORM = frozenset(
    """zeros zeros_like new_zeros zero ones ones_like new_ones full full_like new_full
    scalar_tensor""".split()
)
FILLS = {"full": 1, "full_like": 1, "new_full": 2, "scalar_tensor": 0, "fill": 1}
"""Where the value is among the arguments of each op that takes one."""
_ZEROS = frozenset(["zeros", "zeros_like", "new_zeros"])
_ASSERTIONS = frozenset(["_is_all_true", "_is_any_true"])
"""Torch validates arguments with these, so their results are the same on every call that does not raise."""
_REQUIRES_GRAD = operator.attrgetter("requires_grad")
_MOST_FOLDED_ELEMENTS = 1 << 22
"""A larger result is computed on each call, since as a constant it would hold its memory for good."""


def _storage_of(tensor: torch.Tensor) -> int:
    return int(private.native_address(tensor.untyped_storage()))


def _note_states(generators: list[torch.Generator]) -> Callable[[], None]:
    """Gives a function that puts them back as they are now."""
    states = [generator.get_state() for generator in generators]

    def rewind() -> None:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)

    return rewind


def _repeatable(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The op, made to survive a lack of memory that our idle arenas cause, if it can be run twice."""
    has_effects = not op.is_aten or op.draws(args, kwargs) or op.written(args, kwargs)
    return op.overload if has_effects else functools.partial(gpu_memory.retried, op.overload)


class TorchRecorder:
    def __init__(
        self, recording: _C.Recording, regions: Regions, state: _C.Snapshot, call: _C.Snapshot, lowers: bool
    ) -> None:
        self._recording = recording
        self._lowers = lowers
        self.has_lowered = False
        self._arguments = {id(tensor) for tensor, *_ in call.tensors()}
        self._trusts_host_data = all(
            isinstance(tensor, torch.Tensor | _C.Tensor) for tensor, *_ in call.tensors()
        )
        self._foreign_checks = refusals.ForeignChecks(state, call)
        self._state, self._hooks_before = state, hooks.number_made()
        # Only those on the CPU: to check a GPU's, the host would have to wait for it.
        self._checked_constants = {
            x.untyped_storage()
            for x in integrations.checked_constants(modules_in(state, call))
            if type(x) is torch.Tensor and x.is_cpu and x.layout is torch.strided
        }
        self._has_effects = self._has_lasting_effects = False
        self._assertions: weakref.WeakSet[Any] = weakref.WeakSet()
        self._thread = threading.get_ident()
        self.gave_up = False
        self.may_have_left_traces = False
        """Whether an op may have changed something of the caller's, even after the recorder gave up."""
        self.rewinds: list[torch.Generator] = []
        """The generators that a replay has to put back if a check fails."""
        self.leave_modes: Callable[[], None] | None = None
        self.used: set[int] = set()
        """The ids of the storages that ops have taken, since the function mode last cleared this."""
        self.tensors = Shadows(
            recording, regions, functools.partial(TorchRecorder.reinterpret, weakref.proxy(self))
        )
        self.foreign_steps: list[ForeignStep] = []
        self.conditions: dict[tuple[int, int], tuple[Callable[[Any], bool], bool, Any]] = {}
        """What a replay has to ask about one of the caller's tensors, the answer, and that tensor."""
        self.computing_ops: list[str] = []
        """The names of those that were more than views."""
        self.has_tensors = any(isinstance(tensor, torch.Tensor) for tensor, *_ in call.tensors())
        self.log: Log | None = None
        self.training: TrainingCall | None = None
        self._optimizer_state: set[int] = set()
        self._detached = weakref.WeakValueDictionary[int, torch.Tensor]()
        self._own_leaves = weakref.WeakValueDictionary[int, torch.Tensor]()

    def follow_training(self, call: _C.Snapshot, runner: Runner | None) -> TrainingCall:
        """Comes before a call that may use gradients. With a `runner`, its results may have histories."""
        self._optimizer_state = {
            id(value)
            for optimizer in optimizers_in(self._state, call)
            for value in leaves(list(dict.values(optimizer.state)))
        }
        self.tensors.may_return_histories = runner is not None
        callers = {id(x): x for each in (call, self._state) for x in each.objects() if type(x) in PLAIN_TYPES}
        self.training = TrainingCall(list(callers.values()), runner)
        return self.training

    def start_log(self, regions: Regions) -> None:
        """Comes before a call that is to be rehearsed."""
        self.log = Log(regions)

    def forbid_rehearsal(self, cause: str) -> None:
        if self.log:
            self.log.obstacle = cause

    def watching(self, function: Callable[..., Any]) -> Callable[..., Any]:
        function = watching(self, FunctionMode(self), function)
        return self.training.watching(function) if self.training else function

    def note_backward(self, outputs: Any, accumulates: bool) -> None:
        assert self.training
        dispatch.unseen(
            functools.partial(self.training.note_backward, accumulates=accumulates), outputs, self._is_own
        )

    def write_training(self, recipe: Writer) -> None:
        assert self.training
        self.training.check()
        self.training.write(
            recipe, Tensors(self._is_own, lambda x: x.numel() > 0 and not self.has_made(x), self._is_constant)
        )
        for ask, leaf in self.training.grads.conditions():
            self._require(ask, True, leaf)

    def _is_constant(self, tensor: torch.Tensor) -> bool:
        """In a template it might not be."""
        is_own = not self.log and self.has_made(tensor) and tensor.is_contiguous()
        if is_constant := is_own and self._recording.from_literals(self.tensors.of(tensor)):
            self.tensors.excuse([tensor])
        return is_constant

    def _is_own(self, tensor: torch.Tensor) -> bool:
        return self.has_made(tensor) or self._own_leaves.get(id(tensor)) is tensor

    def would_wait_for(self, value: object, is_wanted: Callable[[torch.Tensor], bool]) -> bool:
        """Whether it is a wanted tensor on a GPU, which a replay would have to check if the host read it."""
        answer: bool = dispatch.unseen(self._would_wait_for, value, is_wanted)
        if self.log:
            self.log.note_answer(answer)
        return answer

    def _would_wait_for(self, value: object, is_wanted: Callable[[torch.Tensor], bool]) -> bool:
        if self.gave_up or not (isinstance(value, torch.Tensor) and value.is_cuda and is_wanted(value)):
            return False
        try:
            return not self._recording.from_literals(self.tensors.of(value))
        except Decline:  # its first op will meet that too
            return False

    def has_made(self, value: object) -> bool:
        return isinstance(value, torch.Tensor) and self.tensors.is_fresh(value)

    def excuse(self, values: list[object]) -> None:
        """Lets the tensors among them outlive the call."""
        self.tensors.excuse(
            [value for value in values if isinstance(value, torch.Tensor) and self.has_made(value)]
        )

    def rewinder(self) -> Callable[[], Callable[[], None]] | None:
        return functools.partial(_note_states, self.rewinds) if self.rewinds else None

    def check_no_new_hooks(self) -> None:
        hooks.check_none_made_since(self._hooks_before, self._state)

    @staticmethod
    def capturer(device: str) -> Callable[[Callable[[int], None]], tuple[Callable[[], None], int]]:
        return functools.partial(gpu.capture, device)

    def note_attribute(self, tensor: torch.Tensor, attribute: str, *, assigns: bool) -> None:
        """Declines a use of an attribute that could go another way on a later call, or has to be redone."""
        if attribute == "requires_grad" and not assigns:
            return self._note_requires_grad(tensor)
        if attribute == "grad" and self.training:
            return None if self._is_own(tensor) else self.training.grads.note_use(tensor)
        if attribute == "requires_grad" and self.training and self._detached.get(id(tensor)) is tensor:
            self._own_leaves[id(tensor)] = tensor
            return None
        if attribute == "requires_grad" and not self.tensors.is_fresh(tensor):
            raise Decline("state", "it sets requires_grad on an argument or a weight, or on a view of one")
        if not self.tensors.is_fresh(tensor):
            raise Decline("state", f"it uses the {attribute} attribute of an argument or a weight")
        return None

    def note_detached(self, tensor: torch.Tensor) -> None:
        self._detached[id(tensor)] = tensor

    def _note_requires_grad(self, tensor: torch.Tensor) -> None:
        """An argument's is in the key. In grad mode, that of a computed tensor follows from the weights'."""
        if self.training:  # the weights' are in the key too
            return
        if id(tensor) in self._arguments or (self.tensors.is_fresh(tensor) and not torch.is_grad_enabled()):
            return
        callers = self.tensors.callers_tensors()
        for each in [tensor] if any(tensor is other for other in callers) else callers:
            self._require(_REQUIRES_GRAD, each.requires_grad, each)

    def _require(self, ask: Callable[[Any], bool], answer: bool, tensor: Any) -> None:
        self.conditions[id(ask), id(tensor)] = ask, answer, tensor

    def give_up(self, reason: str, cause: str) -> None:
        self.gave_up = True
        self._recording.give_up(reason, cause)

    def step_aside(self, feature: str) -> None:
        """Gives up, and takes both modes away, so that the rest of the call is eager in every way."""
        self.give_up("unsupported", f"it uses {feature}, which cannot run while ops are being recorded")
        self.may_have_left_traces = True
        if self.training:
            self.training.slots.stop()
        if self.leave_modes:
            self.leave_modes()

    def note_function(self, module: str, frame: FrameType) -> bool:
        """One of torch's begins. Returns whether to be told of its next call too."""
        if feature := private.own_tracing(module, frame):
            self.step_aside(feature)
        function = module, frame.f_code.co_name
        if function == private.ASKS_FOR_ZEROS and self.training and not frame.f_locals.get("value"):
            self.training.note_no_zeros(frame.f_locals.get("self"))
        return function in (private.COMPILED_CALL, private.ASKS_FOR_ZEROS)

    @staticmethod
    def question_for(module: str) -> tuple[str, Callable[[], object]] | None:
        """Gives a label and a function that stand for the state of a module which is not followed."""
        is_about_groups = module == private.GROUPS_MODULE and private.world is not None
        return ("the default process group", collectives.default_group) if is_about_groups else None

    def note_callee(self, callee: Any) -> None:
        """Under a mode, the tensor that torch's own constructor makes has become a plain one too soon."""
        is_subclass = is_a(callee, type) and callee is not torch.Tensor and issubclass(callee, torch.Tensor)
        if is_subclass and type(class_lookup(callee, "__new__")) is BuiltinFunctionType:
            self.step_aside(f"{class_name(callee)}, a subclass of torch.Tensor")

    def note_construction(self, base: object) -> None:
        """A subclass's `__new__` is about to call that of this base."""
        if base is private.TensorBase or base is torch.Tensor:
            self.step_aside("a subclass of torch.Tensor")

    def attempt(self, record: Callable[..., None], *args: Any) -> None:
        """The target's own call must go on, whatever happens to the recording."""
        try:
            if not self.gave_up:
                record(*args)
        except Decline as decline:
            self.give_up(decline.reason, decline.cause)
        except (MemoryError, RecursionError):
            self.give_up("limit", "there is no memory or stack left for the recording")
        except Exception as error:
            if signals.has_raised(error):
                raise
            self.give_up("internal", f"recording it failed, which is a bug in dsgraph: {error!r}")

    def note_host_read(self, tensor: torch.Tensor) -> None:
        if id(tensor) in self._optimizer_state:
            raise Decline("optimizer", "its optimizer reads its own state on the host")
        self.tensors.check_not_filled([tensor])
        shadow = self.tensors.of(tensor)
        if self.log:
            self.log.note_read(tensor)
        if not self._recording.from_literals(shadow):
            if (
                self._has_effects
                and not self._has_lasting_effects
                and (self.training or tensor.untyped_storage() in self._assertions)
            ):
                self.rewinds = [
                    torch.default_generator,
                    *(torch.cuda.default_generators[i] for i in self.tensors.gpus),
                ]
            else:
                self._refuse_after_effects()
            self._recording.check(shadow, TORCH.on_host(tensor))

    def _refuse_after_effects(self) -> None:
        if self._has_effects:
            raise Decline(
                "host-read",
                "it reads a value on the host after a random or custom op, which cannot be undone",
            )

    def _before(self, op: Op, inputs: list[torch.Tensor]) -> None:
        if threading.get_ident() != self._thread:
            raise Decline("escape", "it hands work to another thread, as a backward pass on a GPU does")
        if not op.is_aten and not op.name.startswith("profiler::"):
            for tensor in inputs:  # they are about to be copied, which a subclass may not allow
                self.tensors.admit(tensor)
        if op.has_backward and self.training:
            self.training.check_saving()
        if not op.is_view:
            self.used.update(id(tensor.untyped_storage()) for tensor in inputs if has_memory(tensor))
            self.tensors.check_not_filled(inputs)

    def run(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Runs an op that is not made of others, and records it."""
        inputs = tensors_in((args, kwargs))
        if self.training and torch.is_grad_enabled() and any(map(_REQUIRES_GRAD, inputs)):
            op = dataclasses.replace(op, has_backward=True)
        self.attempt(self._before, op, inputs)
        if self.log:
            self.attempt(self._begin_entry, self.log, op, args, kwargs)
        written = op.written(args, kwargs)
        if not op.is_aten or op.draws(args, kwargs) or not all(map(self.tensors.is_fresh, written)):
            self.may_have_left_traces = True
        watched = [] if op.is_aten or self.gave_up else [(x, x.clone()) for x in inputs]
        autocast = dispatch.autocast_inside(op, args, kwargs)
        if autocast:
            op = dataclasses.replace(op, autocast=autocast)
        try:
            result = _C.unrecorded(dispatch.run, _repeatable(op, args, kwargs), autocast, args, kwargs)
            settled = op.settled(args, kwargs, result)
        except BaseException:
            # The target may catch this and carry on, along a path that other values would not take.
            self.give_up("unsupported", f"{op.name} failed on the values that it was given")
            raise
        self.attempt(self._record, op, args, kwargs, settled, watched)
        if self.log:
            self.attempt(self.log.end, inputs, result)
        return result

    def _begin_entry(self, log: Log, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        for tensor in tensors_in((args, kwargs)):
            self.tensors.admit(tensor)
        log.begin(op, args, kwargs)

    def _record(
        self,
        op: Op,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        result: Any,
        watched: list[tuple[torch.Tensor, torch.Tensor]],
    ) -> None:
        if op.name == "lift_fresh.default":
            self.tensors.add_host_data(result, trusted=self._trusts_host_data)
            return self.log.note_host_data(result) if self.log else None
        if op.name == "_local_scalar_dense.default":
            return self.note_host_read(args[0])
        if op.name == "is_pinned.default":
            return self._note_pinned(args[0], result)
        if op.name == "_pin_memory.default":  # where a value lies matters only once it is a result
            return self.tensors.add(result, self.tensors.of(args[0]))
        if op.name.startswith("profiler::"):
            return None
        collectives.check_supported(op, args, kwargs)
        inputs, written, results = tensors_in((args, kwargs)), op.written(args, kwargs), tensors_in(result)
        for tensor in results:
            self.tensors.admit(tensor)
        for tensor in written:
            self.tensors.check_writable(tensor)
        refusals.check_storage_use(op, args, kwargs, self.tensors)
        if torch.Tag.inplace_view in op.tags:
            return None
        storages = {_storage_of(tensor) for tensor in inputs if tensor.layout is torch.strided}
        new = [tensor for tensor in results if not any(tensor is other for other in written)]
        aliases = [_storage_of(tensor) in storages for tensor in new]
        if op.is_aten and new and all(aliases) and not written:
            return None
        if any(aliases) or len({_storage_of(tensor) for tensor in new}) < len(new):
            raise Decline(
                "unsupported", f"the results of {op.name} share memory with its arguments or each other"
            )
        self.computing_ops.append(op.base_name)
        refusals.check_declared_writes(op, watched, written)
        if op.base_name in _ASSERTIONS:
            self._assertions.add(result.untyped_storage())
        is_folded = self._checked_constants and not written and self._fold_checked(op, args, kwargs, new)
        if not is_folded and self._lower(op, args, kwargs, result):
            return None
        if not is_folded and not self._fold(op, args, kwargs, written + new):
            self._add_foreign(op, args, kwargs, result)
        elif self.log:  # at other sizes it may be no constant
            self.log.note_step(ForeignStep(op, args, kwargs, result), is_foreign=False)
            self.log.note_values(written + new)
        return None

    def _note_pinned(self, tensor: torch.Tensor, pinned: bool) -> None:
        """Memory that the call allocates is pinned the same way every time. The caller's need not be."""
        if tensor.is_cpu and tensor.numel() and not self.tensors.is_fresh(tensor):
            owner = self.tensors.callers_tensor_at(tensor)
            self._require(is_pinned, pinned, owner)

    def _deliver(self, tensor: torch.Tensor, value: _C.Tensor, *, in_place: bool) -> None:
        if in_place:
            self.tensors.of(tensor).copy_(value)
        else:
            self.tensors.add(tensor, value)

    def _apply_rule(
        self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any], *, on_gpu: bool
    ) -> tuple[_C.Tensor, ...]:
        shadow_args, shadow_kwargs = mapped((list(args), kwargs), torch.Tensor, self.tensors.of)
        # Torch's own waits would not report our fault flags, so a bad index has to fail as torch's does.
        self._recording.follow_rules(on_gpu and gpu.allows_tf32(op), self.tensors.on_gpu)
        try:
            return lowering.lower(
                op.name, shadow_args, shadow_kwargs, on_gpu=on_gpu, has_backward=op.has_backward
            )
        finally:
            self._recording.follow_rules(False, False)

    def _lower(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> bool:
        is_uniform = op.base_name in _UNIFORM or op.name == "fill.Scalar"
        if (is_uniform or op.base_name in _UNINITIALISED) and "out" not in kwargs:
            if not is_uniform or op.base_name in _ZEROS:
                self.tensors.blanks.add(result, is_zeroed=is_uniform)
            # Torch's first element is the value, converted as torch converts it.
            first = [result.as_strided((), ())] if is_uniform and result.numel() else []
            value = self.tensors.literal(*first) if first else _C.zeros((), dtype=DTYPES[result.dtype])
            if self.log:
                self.log.note_values(first)
            self._deliver(result, value.expand(result.shape), in_place=op.is_in_place)
            return True
        written = op.written(args, kwargs)
        results = written + [x for x in tensors_in(result) if not any(x is other for other in written)]
        if not self._lowers or any(x.dtype in OPAQUE for x in tensors_in((args, kwargs, results))):
            return False
        if len(written) > 1 and any_overlap(written):  # a rule makes every new value from the old ones
            return False
        lowered = self._apply_rule(op, args, kwargs, on_gpu=any(x.is_cuda for x in results))
        # Where our shape or type promotion is not torch's, torch runs the op.
        if len(lowered) < max(1, len(written)) or not all(
            ours.shape == theirs.shape and (op.is_in_place or ours.dtype is DTYPES[theirs.dtype])
            for ours, theirs in zip(lowered, results, strict=False)
        ):
            return False
        self.has_lowered = True
        for position, (ours, theirs) in enumerate(zip(lowered, results, strict=False)):
            self._deliver(theirs, ours, in_place=position < len(written))
        if len(results) > len(lowered):
            self._defer(op, args, kwargs, result, len(lowered))
        return True

    def _defer(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any, first: int) -> None:
        """An op's later results (statistics, indices) come from a foreign step, added only if one is used."""
        step = ForeignStep(op, args, kwargs, result)
        inputs = [self.tensors.of(tensor).clone() for tensor in tensors_in((args, kwargs))]
        tensors = step.new_tensors(result)
        places = [self._place_for(tensor) for tensor in tensors]
        # The tensors themselves may be gone by then, with only views of them left.
        later = [(weakref.ref(t.untyped_storage()), t.shape, t.stride(), t.dtype) for t in tensors[first:]]
        recorder, entry = weakref.proxy(self), self.log.current() if self.log else None

        def define() -> None:
            if entry:
                entry.step, entry.is_foreign = step, True
            recorder._append(step, inputs, places)
            for (reference, shape, strides, dtype), place in zip(later, places[first:], strict=True):
                if (storage := reference()) is not None:
                    tensor = torch.empty(0, dtype=dtype, device=storage.device).set_(
                        storage, 0, shape, strides
                    )
                    recorder.tensors.add(tensor, place)

        for tensor in tensors[first:]:
            self.tensors.add_lazily(tensor, define)

    def _fold_checked(
        self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any], new: list[torch.Tensor]
    ) -> bool:
        if self._has_effects or self._recording.device() != "cpu":
            return False  # a check would come too late, or wait for the GPU
        inputs = tensors_in((args, kwargs))
        checked = [
            x for x in inputs if x.layout is torch.strided and x.untyped_storage() in self._checked_constants
        ]
        return bool(checked and new) and self._fold(op, args, kwargs, new, checked=checked)

    def _fold(
        self,
        op: Op,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        changed: list[torch.Tensor],
        checked: Sequence[torch.Tensor] = (),
    ) -> bool:
        """The `checked` operands need not be constants, since the program will check their values."""
        inputs = tensors_in((args, kwargs))
        if (
            not op.is_aten
            or op.draws(args, kwargs)
            or any(tensor.numel() > _MOST_FOLDED_ELEMENTS and inputs for tensor in changed)
        ):
            return False
        unchecked = [tensor for tensor in inputs if not any(tensor is other for other in checked)]
        if not all(self._recording.from_literals(self.tensors.of(tensor)) for tensor in unchecked):
            return False
        for tensor in checked:
            self.note_host_read(tensor)
        for tensor in changed:
            self._deliver(
                tensor, self.tensors.literal(tensor), in_place=any(tensor is other for other in inputs)
            )
        return True

    def _place_for(self, tensor: torch.Tensor) -> _C.Tensor:
        return self._recording.symbolic(tensor.shape, dense_strides(tensor), DTYPES[tensor.dtype])

    def _append(self, step: ForeignStep, inputs: list[_C.Tensor], places: list[_C.Tensor]) -> None:
        self._recording.foreign(len(self.foreign_steps), len(inputs), (*inputs, *places), step.capturable)
        self.foreign_steps.append(step)
        self._has_effects |= step.has_effects
        self._has_lasting_effects |= step.has_lasting_effects

    def reinterpret(self, whole: _C.Tensor, tensor: torch.Tensor) -> _C.Tensor:
        """A value in a graph has one dtype, so `view_as_real` and its kin cost a copy."""
        old = next(key for key, dtype in DTYPES.items() if dtype is whole.dtype)
        before, after = (
            dispatch.unseen(
                lambda dtype: tensor.new_empty(0, dtype=dtype).set_(tensor.untyped_storage()), dtype
            )
            for dtype in (old, tensor.dtype)
        )
        step = dispatch.unseen(
            ForeignStep, describe(torch.ops.aten.view_copy.dtype), (before, tensor.dtype), {}, after
        )
        place = self._place_for(after)
        self._append(step, [_C.as_strided(whole, before.shape, (1,), 0)], [place])
        return place

    def _add_foreign(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        step = ForeignStep(without_seed_fills(op, args, kwargs), args, kwargs, result)
        self._foreign_checks.check(op, args, kwargs, step.written_positions)
        if any(leaf is not None and not isinstance(leaf, torch.Tensor) for leaf in leaves(result)):
            self._has_effects |= step.has_effects
            self._refuse_after_effects()
        inputs = tensors_in((args, kwargs))
        if not op.is_aten:
            self.tensors.excuse(inputs)
            step.lent_positions = {at for at, x in enumerate(inputs) if self.tensors.stays_in_place(x)}
        if self.log:
            self.log.note_step(step, is_foreign=True)
        changed = step.results(inputs, result)
        places = [self._place_for(tensor) for tensor in changed]
        self._append(step, [self.tensors.of(tensor) for tensor in inputs], places)
        for position, (tensor, place) in enumerate(zip(changed, places, strict=True)):
            self._deliver(tensor, place, in_place=position < len(step.written_positions))
