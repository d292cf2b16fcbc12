"""One recorded call: running the target under the recorders, and turning what they saw into a Replay."""

import gc
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from dsgraph import _C
from dsgraph._base.errors import Decline, FirstDecline, Unsettled, lack_of_memory
from dsgraph._base.objects import items_of
from dsgraph._base.regions import Regions
from dsgraph._C import torch_support
from dsgraph._record import arrays, packages, volatile
from dsgraph._record.gradients import Variables
from dsgraph._record.recipe import Recipe
from dsgraph._record.self_check import check_outputs
from dsgraph._record.trackers import OwnTracker, Tracker
from dsgraph._record.watcher import Watcher

if TYPE_CHECKING:
    from dsgraph._torch.templates.draft import Draft
    from dsgraph._torch.training.call import TrainingCall

MOST_UPLOADED = 1 << 20
"""Bytes of weights on the CPU that a GPU's program may use. It has to upload them on every call."""
_PRODUCTS = frozenset(["addmm", "mm", "bmm", "convolution"])
"""Our kernels for these can gain even where there is only one op."""
_OPS_WORTH_BUILDING = 12
"""Eager dispatches about so many in the time that the smallest instance takes to build."""
_WITH_EFFECTS = "random", "unguarded", "changed"
"""Reasons that mean that the call has done something outside the recorders' sight."""


def _check_size(program: _C.Program, max_bytes: int) -> None:
    if (needed := program.arena_bytes + program.own_bytes()) > max_bytes:
        raise Decline("limit", f"its program needs {needed} bytes, and max_bytes is {max_bytes}")


class Session:
    def __init__(
        self,
        state: _C.Snapshot,
        call: _C.Snapshot,
        *,
        lowers: bool,
        differentiable: bool,
        is_retry: bool,
        is_fragment: bool,
        is_backward: bool,
    ) -> None:
        """Unless it `lowers` them, all of torch's ops become foreign steps. A fragment is part of a model."""
        self._is_fragment, self._is_backward = is_fragment, is_backward
        self._state, self._call = state, call
        self.regions = Regions(state, call)
        self._keeps_grad = differentiable and _C.grad_mode()
        self._variables = Variables(self.regions, self._keeps_grad)
        self._first = FirstDecline()
        self._stored = volatile.contents(state)
        self._arrays = arrays.among(call)
        self.watcher = watcher = Watcher(state, call, with_arrays=bool(self._arrays), is_retry=is_retry)
        self.reads = watcher.reads.reach.guards
        self.abandoned: list[object] = []
        """Containers that the call has filled and then dropped from the state. The snapshot holds them."""
        self.adopted: list[object] = []
        """Gradients, or tensors from an `lru_cache`, that have to join the state before a recording."""
        handlers = watcher.on_code, watcher.on_line, watcher.on_switch
        self._recording = _C.Recording(
            self.regions.spans(), self._first.note, watcher.names, watcher.on_call, handlers
        )
        for region, _, _ in self._variables.described():
            self._recording.follow_gradients(region)
        torch = torch_support()
        self._torch = torch.recorder(self._recording, self.regions, state, call, lowers) if torch else None
        watcher.torch = self._torch
        self._training: TrainingCall | None = None

    def follow_training(self, runner: Any) -> None:
        """Comes before a call of torch's that may use gradients. The `runner` serves its backward passes."""
        self._training = self._torch.follow_training(self._call, runner) if self._torch else None

    def take_over(self) -> None:
        """The call will be replayed."""
        if self._training:
            self._training.take_over()

    def close(self) -> None:
        if self._training:
            self._training.close()

    def run(
        self,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        as_inference: Callable[[Callable[..., Any]], Callable[..., Any]],
    ) -> Any:
        """Calls the target, once and for real. `as_inference` wraps it outside torch's modes."""
        if self._torch:
            function = as_inference(self._torch.watching(function))
        elif torch := torch_support():
            function = torch.refusing(function)
        if self._arrays:
            self._recording.refuse_imports()
            function = arrays.watching(function, self._call)
        function = self.watcher.watching(function)
        return _C.in_grad_mode(self._keeps_grad, self._recording.run, function, *args, **kwargs)

    def has_left_no_trace(self) -> bool:
        """Whether a call that has raised can be made again, with nothing that guards see done twice."""
        reach = self.watcher.reads.reach
        has_changed = any(not packages.is_trusted(label) for _, label, _ in reach.guards.broken())
        is_lost = self._first.decline is not None and (
            self._torch is None or self._first.decline.reason in _WITH_EFFECTS
        )
        if (
            has_changed
            or is_lost
            or reach.draws.moved()
            or (self._torch and self._torch.may_have_left_traces)
        ):
            return False
        return not any(self._recording.written()) and self._state.holds() and self._call.holds()

    def _check_reads(self) -> None:
        changed = self.watcher.changed
        if generator := self.watcher.reads.reach.draws.moved():
            self._first.note("random", f"it draws from {generator}")
        if changed and (self._first.decline is None or self._first.decline.reason == "changed"):
            raise Unsettled("state", f"it changes {', '.join(changed[:3])} on every call")

    def _has_strays(self, trackers: list[Tracker], recipe: Recipe) -> bool:
        """Whether the call left a tensor where guards do not go. A replay would go on making it afresh."""
        for entry in self.watcher.reads.memoised if self._torch else ():
            if self._torch and any(map(self._torch.has_made, keys := entry.tensors_in_key())):
                self._torch.excuse([*keys, *entry.tensors_in_result()])  # no later call can find that entry
        if self._torch:
            self._torch.excuse([item for holder in self.abandoned for _, item in items_of(holder)])
        return any(
            tracker.count_strays([o.tensor for o in recipe.outputs if o.tracker is tracker]) > 0
            for tracker in trackers
        )

    def lowered_for_gpu(self) -> bool:
        """Whether the program would use our GPU kernels in place of some of torch's."""
        return self._recording.device() != "cpu" and self._torch is not None and self._torch.has_lowered

    def foreign_ops(self) -> list[str]:
        return [step.op.name for step in self._torch.foreign_steps] if self._torch else []

    def rounded_to(self, dtype: _C.dtype) -> bool:
        """Whether some op's result had no more than this precision."""
        return self._recording.rounded_to(dtype)

    def _check_devices(self, program: _C.Program, recipe: Recipe) -> None:
        if program.uploaded_bytes > MOST_UPLOADED:
            raise Decline(
                "unsupported", f"it uses a GPU, and {program.uploaded_bytes} bytes of weights on the CPU"
            )
        tensors = [tensor for snapshot in (self._state, self._call) for tensor, *_ in snapshot.tensors()]
        tensors += [output.tensor for output in recipe.outputs]
        ours_on_gpu = any(isinstance(tensor, _C.Tensor) and tensor.device != "cpu" for tensor in tensors)
        if ours_on_gpu and self._torch and self._torch.tensors.on_gpu:
            raise Decline(
                "unsupported", "it has both dsgraph's and torch's GPU tensors, whose streams differ"
            )

    def _finish(self, recipe: Recipe, result: Any) -> _C.Program | None:
        try:
            if self._first.decline is None:
                changes = zip(
                    self._state.volatiles(), self._stored, volatile.contents(self._state), strict=True
                )
                epilogue = self._torch.write_training if self._torch and self._training else None
                recipe.rebuild(result, [entry for entry, old, new in changes if new is not old], epilogue)
            return self._recording.finish(self._variables.described(), self._variables.stable)
        except NotImplementedError as error:
            raise Decline("autograd", str(error)) from None
        except RecursionError:
            raise Decline("result", "its result is nested too deeply") from None
        except MemoryError:
            raise lack_of_memory(self._recording.device(), "there is no memory for its program") from None
        except (ValueError, IndexError, ZeroDivisionError, RuntimeError) as error:
            if (device := self._recording.device()) != "cpu":
                raise Decline("device", f"its program could not be built for {device}: {error}") from None
            raise Decline(
                "internal", f"building its program failed, which is a bug in dsgraph: {error}"
            ) from None

    def build(
        self, result: Any, arenas: _C.Arenas, max_bytes: int, on_failed_capture: Callable[[str], None]
    ) -> _C.Replay:
        """Raises Decline if the call cannot be replayed."""
        self._check_reads()
        self._on_failed_capture = on_failed_capture
        try:
            return self._build(result, arenas, max_bytes)
        except Decline as decline:
            reads = self.watcher.reads
            cached = [
                x for entry in reads.memoised if not entry.tensors_in_key() for x in entry.tensors_in_result()
            ]
            if decline.reason in ("unknown-tensor", "state"):
                self.adopted = [tensor for tensor in cached if not reads.reach.is_in_state(tensor)]
            if self._training and decline.reason == "unknown-tensor" and not self.adopted:
                self.adopted = self._training.grads.unknown()
                if self.adopted:
                    raise Unsettled(
                        "state",
                        "it uses gradients from before the call, which are new tensors each time "
                        "unless they are zeroed with set_to_none=False",
                    ) from None
            if self.adopted:
                raise Unsettled("state", "on every call it takes a new tensor from an lru_cache") from None
            if decline.reason == "self-check" and self._torch and self._torch.tensors.have_been_written():
                raise Decline(
                    "changed", "a tensor that it uses was written from outside during the call"
                ) from None
            raise

    def _build(self, result: Any, arenas: _C.Arenas, max_bytes: int) -> _C.Replay:
        if self._torch:
            self._torch.check_no_new_hooks()
        own = OwnTracker(self._recording, self._keeps_grad)
        trackers: list[Tracker] = [
            own,
            *([self._torch.tensors] if self._torch else []),
        ]
        recipe = Recipe(self._recording, self.regions, trackers, self._state, self._call, self._keeps_grad)
        try:
            program = self._finish(recipe, result)
        except Exception:  # not `finally`, which would swallow Ctrl-C
            if self._first.decline is None:
                raise
        if self._first.decline is not None:
            raise self._first.decline
        assert program is not None
        carries = program.carries()
        if not all(carries[position] for position in recipe.differentiated):
            raise Decline(
                "autograd",
                "it returns a tensor that requires grad, but depends on no argument or weight that does",
            )
        if self._has_strays(trackers, recipe):
            gc.collect()  # they may only be garbage in a cycle
            if self._has_strays(trackers, recipe):
                raise Unsettled("state", "on every call it keeps a new tensor where guards cannot follow")
        self._check_devices(program, recipe)
        _check_size(program, max_bytes)
        self.recipe, self._arenas = recipe, arenas
        steps = self._torch.foreign_steps if self._torch else []
        self._sources = self.regions.sources() + (self._variables.sources() if any(carries) else ())
        args, kwargs = self.replay_arguments(recipe, [(step, step) for step in steps])
        replay = _C.Replay(program, *args, **kwargs)
        self._check(replay)
        _check_size(program, max_bytes)  # now with its graphs
        return replay

    def replay_arguments(self, recipe: Recipe, steps: list[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Gives all but the program. Each of the `steps` is a foreign one, and the function that runs it."""
        objects, rewinder = self._call.objects(), self._torch.rewinder() if self._torch else None
        foreign = tuple(
            (
                function,
                step.has_lasting_effects if rewinder else step.has_effects,
                *(_C.reference(_C.REF_ARGUMENT, at) for at in step.bind_generators(objects)),
            )
            for step, function in steps
        )
        conditions = self._torch.conditions.values() if self._torch else ()
        return (self._sources, *recipe.encoded(), foreign, recipe.form, self.reads), {
            "conditions": tuple((ask, answer, self.recipe.encoded_given(x)) for ask, answer, x in conditions),
            "on_torchs_stream": self._torch is not None and self._torch.tensors.on_gpu,
            "capturer": self._torch.capturer(self._recording.device()) if self._torch else None,
            "on_failed_capture": self._on_failed_capture,
            "rewinder": rewinder,
            "worth": self.worth(),
        }

    def worth(self) -> int:
        """Gives one of the WORTH_ constants."""
        ops = self._torch.computing_ops if self._torch else []
        if (
            self._is_fragment
            and self._torch
            and self._torch.has_tensors
            and len(ops) <= 1
            and _PRODUCTS.isdisjoint(ops)
        ):
            return _C.WORTH_NOTHING
        return _C.WORTH_REPLAYING if 0 < len(ops) < _OPS_WORTH_BUILDING else _C.WORTH_BUILDING

    def _check(self, replay: _C.Replay) -> None:
        steps = self._torch.foreign_steps if self._torch else []
        sets_grads = self._training is not None and self._training.grads.changed()
        if not (any(self._recording.written()) or sets_grads or any(step.has_effects for step in steps)):
            check_outputs(
                replay,
                self._state,
                self._call,
                self._arenas,
                self.recipe,
                self._recording,
                are_gradients=self._is_backward,
            )

    # ---- For a template ----

    def keep_log(self) -> None:
        if self._torch:
            self._torch.start_log(self.regions)

    def device(self) -> str:
        return self._recording.device()

    def obstacle(self) -> str:
        """Says why the call cannot be rehearsed, or gives an empty string."""
        if function := self.watcher.reads.knows_of_symbols():
            return f"{function} treats symbolic sizes in a way of its own"
        if not self._state.holds():
            return "it replaces parts of its own state"
        return self._torch.log.obstacle if self._torch and self._torch.log else "it is no call of torch's"

    def draft(self, groups: list[int] | None) -> "Draft":
        torch = torch_support()
        assert torch and self._torch
        return torch.draft(self._torch, self.regions, self._call, groups)

    def check_instance(self, replay: _C.Replay) -> None:
        """Takes a template's instance for the recorded sizes."""
        self._check(replay)
