"""The policy behind a Graphed: when to record, when to decline, and what to keep."""

import dataclasses
import functools
import os
import threading
import time
from collections import Counter
from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any, cast

from dsgraph import _C
from dsgraph._base import idle_memory, signals, winograd
from dsgraph._base.errors import Decline, Unsettled
from dsgraph._C import torch_support
from dsgraph._record import gradients, volatile
from dsgraph._record.hidden_state import seal_types, unseen_argument
from dsgraph._record.session import Session
from dsgraph._record.template import Made, Maker, obstacle_to_rehearsal
from dsgraph._wrapper.back_off import BackOff
from dsgraph._wrapper.backward import BackwardTarget, Runner
from dsgraph._wrapper.drops import Drops
from dsgraph._wrapper.eager import Inference, Invocation
from dsgraph._wrapper.eviction import Programs, Variants, evict
from dsgraph._wrapper.families import Families, add_template
from dsgraph._wrapper.journal import Entry, Journal, Signature
from dsgraph._wrapper.options import Graphed, Options
from dsgraph._wrapper.refusals import UNEXPECTED, check_recordable, decline_for
from dsgraph._wrapper.reporting import report_decline, report_failed_capture, report_lost_gradients
from dsgraph._wrapper.resting import PATIENCE, PlainCalls
from dsgraph._wrapper.templates import Templates
from dsgraph._wrapper.training import Training, has_torchs_tensors
from dsgraph._wrapper.verdicts import SETTLING_CALLS, Settling, Verdict, note

MOST_TRIVIAL = 2
"""Recordings in a row of a submodule that is one small op, after which it is left to run eagerly."""
MOST_ADOPTED = 256
"""Tensors from `lru_cache`s. The state outlives their entries, so at this many it starts afresh."""


class Wrapper(_C.Cache):
    counts_inline_calls = True
    is_root = True

    def __init__(self, target: Any, options: Options) -> None:
        self.target = target
        # Not getattr on a module, which may still be empty while it is being unpickled.
        is_named = issubclass(type(target), type | FunctionType | MethodType | BuiltinFunctionType)
        self.name = str(getattr(target, "__qualname__", "a method") if is_named else type(target).__name__)
        self._is_backward = type(target) is BackwardTarget
        self.name = f"the backward pass of {target.name}" if self._is_backward else self.name
        self.options = options
        self._locks: dict[int, threading.RLock] = {}
        self.reset()
        idle_memory.track(self)

    @property
    def _lock(self) -> "threading.RLock":
        """One for each process: a forked child's copy may be held by a thread that it does not have."""
        return self._locks.get(os.getpid()) or self._locks.setdefault(os.getpid(), threading.RLock())

    def reset(self) -> None:
        with self._lock:
            self.generation = None
            self.arenas.clear()
            self.captures = self.replays = self.eager_calls = self.reused = 0
            self._back_off = BackOff(self.options.max_programs)
            self.eager_causes: Counter[str] = Counter()
            """Of all its eager calls but those that it passed on while resting."""
            self._are_calls_plain = PlainCalls()
            self.allow_rest(0, False, bool)
            self.drops = Drops()
            self.journal = Journal(self.name)
            self.templates = Templates(self.name)
            self._volatile: volatile.Keys = {}
            self._adopted: tuple[object, ...] = ()
            self._state_hash = 0
            self._declined: dict[bytes, Verdict] = {}  # for the present generation
            self._settling: dict[bytes, Settling] = {}
            self.declines: dict[tuple[str, str], str] = {}  # the reason, under each cause and user's line
            self.clean_calls: dict[str, int] = {}  # of the target's other methods: see bypass.py
            self._inference = Inference()
            self._dropped_at = self._asked_at = 0  # the clock, at an eager call that dropped gradients
            self._dropping: set[int] = set()  # the ids of the replays that do
            self._was_interrupted = False
            self._trivial_recordings = 0  # in a row
            self._lowers = True  # until our GPU kernels fail this target
            self._training = Training(differentiable=self.options.differentiable)
            self.backward: Wrapper | None = None
            self._runner: Runner | None = None

    def function(self, method: str | None) -> Callable[..., Any]:
        function: Callable[..., Any] = self.target if method is None else getattr(self.target, method)
        return function

    def kept_replays(self) -> list[_C.Replay]:
        generation = self.generation
        return (
            [replay for variants in list(generation[1].values()) for replay in variants] if generation else []
        )

    def kept_templates(self) -> list[_C.Template]:
        generation = self.generation
        return [each for family in list(generation[2].values()) for each in family] if generation else []

    def kept_instances(self) -> list[_C.Replay]:
        return [replay for template in self.kept_templates() for replay in template.instances()]

    def refresh(self, *, by_itself: bool = False) -> tuple[_C.Snapshot, Programs, Families] | None:
        """Looks at the target afresh. The programs stay if it is only made of other, equal objects.

        `by_itself` means that any change was made by the call that has just been recorded.
        """
        torch = torch_support()
        if not self.options.enabled or (torch and torch.is_exporting()):
            return None
        state = self._snapshot()
        if self._training.finds_optimizer(state):  # the weights' flags count from now on
            state = self._snapshot()
        with self._lock:
            old = self.generation
            if old is not None and old[0].key() == state.key():
                generation = (state, *old[1:])
            else:
                generation = (state, {}, {})
                change = self.journal.note_change(self.target, old[0] if old else state)
                if change and not by_itself:
                    self.drops.note(change, self.replays)
                self.templates.note_drop(old[2] if old else {})
                self._declined, self._trivial_recordings = {}, 0
                self._state_hash = hash(state.key())
            self.generation = generation
            self._inference.forget_state()
        return generation

    def _snapshot(self) -> _C.Snapshot:
        torch = torch_support()
        methods = tuple(getattr(self.target, name, None) for name in self.options.methods)
        roots = self.target, methods, torch.global_state() if torch else ()
        return _C.snapshot_state(roots, self._volatile, self._follows_requires_grad(), self._adopted)

    def _adopt(self, state: _C.Snapshot, tensors: list[object]) -> None:
        """Adds them to the state. They come after all else in it, so the programs stay."""
        with self._lock:
            generation = self.generation
            if len(self._adopted) + len(tensors) > MOST_ADOPTED:
                self._adopted, self.generation = tuple(tensors), None
            elif generation is not None and generation[0] is state:
                self._adopted += tuple(tensors)
                larger = self._snapshot()
                self.generation = (larger, *generation[1:]) if state.holds() else None

    def _follows_requires_grad(self) -> bool:
        """Whether a weight's flag can decide anything, even in evaluation mode."""
        return self.options.differentiable or self._training.has_optimizer

    def miss(self, why: int, method: str | None, /, *args: Any, **kwargs: Any) -> Any:
        """C calls this for every call that it did not replay. Subclasses override `_serve`."""
        serve: Callable[..., Any] = self._serve
        if self._is_backward and (torch := torch_support()):
            serve = functools.partial(torch.in_own_pass, serve)
        if self.options.winograd:
            return serve(why, method, args, kwargs)
        with winograd.forbidden():
            return serve(why, method, args, kwargs)

    def _serve(self, why: int, method: str | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        function, torch = self.function(method), torch_support()
        if torch and torch.is_exporting():
            return function(*args, **kwargs)
        if why == _C.MISS_NESTED or not (generation := self.generation or self.refresh()):
            if why != _C.MISS_NESTED or self.counts_inline_calls:
                self._count_eager("inside another recording" if why == _C.MISS_NESTED else "switched off")
            return self._run_inline(method, args, kwargs, is_nested=why == _C.MISS_NESTED)
        if decline := self.drops.take_decline():  # like backing off, this is no error even if strict
            self.report(decline, may_raise=False)
        if torch:
            torch.settle_switches()
        state, programs, families = generation
        call = _C.snapshot_call(state, method, *args, **kwargs)
        if seal_types(call):
            call = _C.snapshot_call(state, method, *args, **kwargs)
        invocation = Invocation(function, args, kwargs, state, call)
        if torch and (decline := torch.refusal(state, call)):
            self.report(decline)
            reason = self._reason_for_gradients(state, call) or decline.reason
            return self._run_eagerly(reason, invocation)
        if self.clock == 1 and self._training.will_make_state(state, call):
            return self._run_eagerly(None, invocation, "settling")
        verdict = self._declined.get(call.key())
        if (verdict is None or verdict.is_outdated()) and why != _C.MISS_FAILED:
            variants = Variants(programs.get(call.key(), ()))
            mismatched = len(variants.current) if why == _C.MISS_MISMATCHED else 0
            if change := variants.change():
                self.drops.note(change, self.replays)
                self.journal.note_outside_change(change)
            rehearses = self.options.dynamic and self.templates.observe(
                state, call, families, has_mismatched=why == _C.MISS_MISMATCHED
            )
            plan = self._plan(state, call, mismatched, rehearses=rehearses)
            if isinstance(plan, Session):
                maker = None
                if rehearses or call.sealed():
                    maker = self.templates.maker(invocation, method, for_template=rehearses)
                    plan.keep_log()
                return self._record(plan, maker, invocation, mismatched, method)
            if plan is None and verdict is None:
                return self._run_unrecorded(invocation)
            verdict = plan or verdict
        if verdict is not None:
            self.report(verdict)
            return self._run_eagerly(verdict.reason, invocation)
        return self._run_eagerly(None, invocation, "after its program failed")

    def _plan(
        self, state: _C.Snapshot, call: _C.Snapshot, mismatched: int, *, rehearses: bool
    ) -> Session | Verdict | None:
        """A session to record the call in, or why there can be none. None if the wrapper is backing off."""
        try:
            self._check_gradients(state, call)
            settling = self._settling.get(call.key())
            if settling and (verdict := settling.verdict_at(self.clock)):
                return verdict
            if self._trivial_recordings >= MOST_TRIVIAL or not self._admits(
                call.family() if rehearses else call.key()
            ):
                return None
            check_recordable(state, call, mismatched, may_train=self._training.allows(call))
            if call.sealed() and (not self.options.dynamic or obstacle_to_rehearsal(state, call)):
                raise unseen_argument(call.sealed()[0])
            self._declined.pop(call.key(), None)
            is_retry, self._was_interrupted = self._was_interrupted, False
            session = Session(
                state,
                call,
                lowers=self._lowers,
                differentiable=self.options.differentiable,
                is_retry=is_retry,
                is_fragment=not self.is_root,
                is_backward=self._is_backward,
            )
            if self._training.allows(call) and has_torchs_tensors(state, call):
                session.follow_training(
                    self._runner_for(state) if self._training.keeps_histories(state, call) else None
                )
            return session
        except Decline as decline:
            return self._decline(call, decline)

    def _reason_for_gradients(self, state: _C.Snapshot, call: _C.Snapshot) -> str | None:
        try:
            self._check_gradients(state, call)
        except Decline as decline:
            return decline.reason
        return None

    def _run_eagerly(self, reason: str | None, invocation: Invocation, cause: str = "") -> Any:
        """Calls the target itself. There is no `reason` unless the signature has declined."""
        self._count_eager(cause or (f"declined ({reason})" if reason else "backing off"))
        function, args, kwargs, state, call = invocation
        self._set_terms_of_rest(state, call, reason)
        self.note_waste()
        # Where we could not look, gradients may be wanted too.
        keeps_grad = reason in ("grad", "unreadable") or self._training.keeps_histories(state, call)
        if not keeps_grad:
            if self._drops_gradients():
                self._dropped_at = self.clock
            function, args, kwargs = self._inference.run, (invocation,), {}
        return _C.in_grad_mode(_C.grad_mode() and keeps_grad, function, *args, **kwargs)

    def _count_eager(self, cause: str) -> None:
        self.eager_calls += 1
        self.eager_causes[cause] += 1

    def _set_terms_of_rest(self, state: _C.Snapshot, call: _C.Snapshot, reason: str | None) -> None:
        options, torch = self.options, torch_support()
        is_plain = not (options.differentiable or self._inference.needs_no_grad)
        may_rest = options.winograd and is_plain and not self._is_backward
        patience = self._patience(state, call, reason) if may_rest else 0
        keeps_changing = reason != "grad" and (reason == "state" or self.drops.has_warned)
        grad_mode = torch.grad_mode if torch and self.is_root else bool  # a child may rest in either
        self.allow_rest(patience, keeps_changing or not self.is_root, grad_mode)

    def _patience(self, state: _C.Snapshot, call: _C.Snapshot, reason: str | None) -> int:
        """Gives the calls that may gain nothing before it rests, or 0 if it may not."""
        return PATIENCE if not self.options.strict and self._are_calls_plain(state, call, reason) else 0

    def _drops_gradients(self) -> bool:
        """Whether an inference call made now would. Optimizers are then watched."""
        torch = torch_support()
        if torch and torch.grad_mode():
            torch.watch_optimizers(self)
            return True
        return False

    def weights_without_gradients(self) -> list[Any]:
        kept: list[_C.Replay | _C.Template] = [*self.kept_replays(), *self.kept_templates()]
        replays = (each.last_used for each in kept if id(each) in self._dropping)
        is_recent, generation = max([self._dropped_at, *replays]) > self._asked_at, self.generation
        return [tensor for tensor, *_ in generation[0].tensors()] if is_recent and generation else []

    def note_step(self) -> None:
        self._asked_at = self.clock

    def report_lost_gradients(self) -> None:
        report_lost_gradients(self.name)

    def _run_unrecorded(self, invocation: Invocation) -> Any:
        """Runs eagerly while backing off, and notes the state, so that a change from outside can be named."""
        state, result = invocation.state, self._run_eagerly(None, invocation)
        if not self.drops.has_warned and not self.journal.has_contents() and state.holds():
            self.journal.note_contents(state)
        return result

    def _run_inline(
        self, method: str | None, args: tuple[Any, ...], kwargs: dict[str, Any], *, is_nested: bool
    ) -> Any:
        """Inside another recording, a call gives the gradients that it would give by itself."""
        function, torch = self.function(method), torch_support()
        may_drop = torch is not None and is_nested and self.is_root and torch.keeps_histories()
        ask = functools.partial(self._is_inference, method, args, kwargs)
        is_inference = (may_drop or _C.grad_mode()) and (torch.unobserved(ask) if torch else ask())
        if torch and may_drop and is_inference:
            function, args, kwargs = torch.without_grad, (function, args, kwargs), {}
        return _C.in_grad_mode(_C.grad_mode() and not is_inference, function, *args, **kwargs)

    def _is_inference(self, method: str | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        if self.options.differentiable or not (generation := self.refresh()):
            return False
        state, torch = generation[0], torch_support()
        call = _C.snapshot_call(state, method, *args, **kwargs)
        try:
            self._check_inference(state, call)
            if torch:
                torch.check_gradients(state, call)
        except Decline:
            return False
        return True

    def _check_inference(self, state: _C.Snapshot, call: _C.Snapshot) -> None:
        gradients.check_inference(state, call)

    def _check_gradients(self, state: _C.Snapshot, call: _C.Snapshot) -> None:
        """What decides whether an eager call keeps grad mode, and so cannot be put off."""
        if state.problem:
            raise Decline("unreadable", f"its state cannot be guarded: {state.problem}")
        if call.problem:
            raise Decline("unreadable", f"an argument cannot be used: {call.problem}")
        if not self.options.differentiable:
            self._check_inference(state, call)
        if torch := torch_support():
            torch.check_no_transform()
            if not self._training.allows(call):
                torch.check_gradients(state, call)

    def _runner_for(self, state: _C.Snapshot) -> Runner:
        with self._lock:
            if self.backward is None or self._runner is None:
                target = BackwardTarget(self.name, is_quiet=self._expects("grad"))
                self.backward = Wrapper(
                    target, dataclasses.replace(self.options, methods=(), differentiable=False)
                )
                self._runner = Runner(_C.graphed_method(target, None, self.backward))
            self.backward.target.weights = [tensor for tensor, *_ in state.tensors()]
            return self._runner

    def _as_inference(self, invocation: Invocation) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
        if self._training.keeps_histories(invocation.state, invocation.call):
            return lambda function: function
        return functools.partial(self._inference.wrap, state=invocation.state, is_recorded=True)

    def _admits(self, key: bytes, *, wary: bool = False) -> bool:
        # A target that changes itself never comes back in the same state, yet has to be given time to settle.
        signature = key if self._settling else (self._state_hash, key)
        with self._lock:
            return self._back_off.admits(signature, self.clock, self.reused, wary=wary)

    def _decline(self, call: _C.Snapshot, decline: Decline, reads: _C.Reads | None = None) -> Verdict:
        return note(self._declined, call.key(), Verdict.of(decline, call, reads))

    def _record(
        self,
        session: Session,
        maker: Maker | None,
        invocation: Invocation,
        mismatched: int,
        method: str | None,
    ) -> Any:
        function, args, kwargs, state, call = invocation
        keeps_histories = self._training.keeps_histories(state, call)
        start, signature = time.perf_counter(), Signature.of(call, method, args, kwargs)
        try:
            result = session.run(function, args, kwargs, self._as_inference(invocation))
        except BaseException as error:
            if (
                not isinstance(error, Exception)
                or signals.has_raised(error)
                or not session.has_left_no_trace()
            ):
                self._count_eager("raised")
                raise
            failure = (
                None if not keeps_histories and self._inference.learns_from(error) else decline_for(error)
            )
        else:
            return self._finish(session, maker, invocation, result, mismatched, signature, start)
        # The recording itself may be what failed. If not, this raises again, as eager does.
        result = self._run_eagerly(
            failure.reason if failure else None, invocation, "" if failure else "raised"
        )
        if failure:
            self.report(self._decline(call, failure, session.reads))
        return result

    def _finish(
        self,
        session: Session,
        maker: Maker | None,
        invocation: Invocation,
        result: Any,
        mismatched: int,
        signature: Signature,
        start: float,
    ) -> Any:
        verdict = None
        captured, state, call = False, invocation.state, invocation.call
        try:
            if drops_gradients := not self._training.allows(call) and self._drops_gradients():
                self._dropped_at = self.clock
            try:
                session.abandoned = self._check_settled(state)
                on_failed_capture = functools.partial(report_failed_capture, self.name, self.options.strict)
                replay = session.build(result, self.arenas, self.options.max_bytes, on_failed_capture)
                is_trivial = session.worth() == _C.WORTH_NOTHING
                self._trivial_recordings = self._trivial_recordings + 1 if is_trivial else 0
                is_wanted = call.sealed() or not is_trivial
                made = self._rehearse(maker, session, invocation, signature) if maker and is_wanted else None
                if call.sealed() and not made:
                    raise unseen_argument(call.sealed()[0])
                seconds = time.perf_counter() - start
                entry = Entry(signature, seconds, session.foreign_ops(), session.regions.sources())
                session.take_over()
                self._keep(state, call.key(), replay, mismatched, entry)
                captured = True
                self._set_terms_of_rest(state, call, None)
                kept: list[object] = [replay]
                if made and self.templates.is_worth_keeping(made, entry):
                    self._keep_template(state, call.family(), made.template)
                    kept.append(made.template)
                self._dropping.update(map(id, kept) if drops_gradients else ())
            except Unsettled as decline:
                verdict = self._count_unsettled(state, call, Verdict.of(decline, call))
                if session.adopted:
                    self._adopt(state, session.adopted)
            except Decline as decline:
                if decline.reason == "changed":  # not by the target, so the next call tries again
                    self._was_interrupted = True
                    self.drops.note(decline.cause, self.replays)
                elif decline.reason in ("self-check", "device") and session.lowered_for_gpu():
                    self._lowers = False
                    decline.cause += "; from the next call on, its graphs will hold torch's own kernels"
                    verdict = Verdict.of(decline, call)
                else:
                    verdict = self._decline(call, decline, session.reads)
        finally:
            if captured:
                self.captures += 1
            else:
                self._count_eager(f"declined ({verdict.reason})" if verdict else "settling")
        session.close()
        if verdict is not None:
            self.report(verdict)
        return result

    def _check_settled(self, before: _C.Snapshot) -> list[object]:
        """Gives the objects that the call has changed, and then replaced by ones like the originals."""
        if before.holds():
            return []
        generation = self.refresh(by_itself=True)
        if generation is not None and generation[0].key() != before.key():
            kinds = ", ".join(
                sorted({x if isinstance(x, str) else type(x).__name__ for x in before.changed()})
            )
            raise Unsettled("state", f"it changes its own Python state on every call (in: {kinds})")
        kept = set(map(id, generation[0].objects())) if generation else set()
        return [value for value in before.changed() if id(value) not in kept]

    def _count_unsettled(self, state: _C.Snapshot, call: _C.Snapshot, verdict: Verdict) -> Verdict | None:
        key = call.key()
        settling = note(self._settling, key, self._settling.get(key, Settling()))
        settling.count(verdict, self.clock)
        if settling.calls == SETTLING_CALLS and (stored := volatile.newly_stored(state)):
            with self._lock:
                added = {at: keys | self._volatile.get(at, keys) for at, keys in stored.items()}
                self._volatile, self.generation = self._volatile | added, None
        return verdict if settling.calls > SETTLING_CALLS else None

    def _keep(self, state: _C.Snapshot, key: bytes, replay: _C.Replay, mismatched: int, entry: Entry) -> None:
        with self._lock:
            generation = self.generation
            if generation is None or generation[0].key() != state.key():
                return  # another thread has reset the wrapper or changed the target
            programs = generation[1]
            variants = Variants(programs.get(key, ()))
            if len(variants.current) > mismatched:
                return  # another thread has just recorded it, and a copy would use up a variant
            replay.last_used = self.clock
            self.journal.note_capture(replay, entry, state, key, is_variant=bool(variants.current))
            programs[key] = variants.with_new(replay, self.journal)
            self._settling.pop(key, None)
            shared_bytes = evict(programs, replay, self.options, self.journal)
            shared_bytes = max(shared_bytes, self._limit_instances(shared_bytes))
            if any(not replay.program.arena_bytes <= size <= shared_bytes for _, size in self.arenas.idle()):
                self.arenas.clear()
            self._drop_dead_graphs()

    def _rehearse(
        self, maker: Maker, session: Session, invocation: Invocation, signature: Signature
    ) -> Made | None:
        wrap = self._as_inference(invocation)
        return self.templates.rehearse(
            lambda: maker.make(session, invocation.function, wrap, signature.tensor_paths)
        )

    def _keep_template(self, state: _C.Snapshot, key: bytes, template: _C.Template) -> None:
        with self._lock:
            generation = self.generation
            if generation and generation[0].key() == state.key():
                template.last_used = self.clock
                add_template(generation[2], key, template)

    def _limit_instances(self, arena_bytes: int) -> int:
        """Leaves them the memory that the programs do not take. Returns the bytes of their largest arena."""
        self.most_instances = self.options.max_programs
        self.most_instance_bytes = self.options.max_bytes - sum(
            x.program.own_bytes() for x in self.kept_replays()
        )
        programs = [replay.program for replay in self.kept_instances()]
        largest = max((program.arena_bytes for program in programs), default=0)
        if max(arena_bytes, largest) + sum(each.own_bytes() for each in programs) <= self.most_instance_bytes:
            return largest
        for template in self.kept_templates():
            template.forget()
        return 0

    def _drop_dead_graphs(self) -> None:
        """A graph can run only in its own arena, but torch keeps its pool for as long as it lives."""
        for replay in (*self.kept_replays(), *self.kept_instances()):
            replay.program.keep_graphs(self.arenas)

    def has_gpu_arena(self) -> bool:
        return any(device != "cpu" for device, _ in self.arenas.idle())

    def release_idle_memory(self) -> None:
        """The programs stay. Each gets a new arena and is captured again when it is next called."""
        if self.has_gpu_arena():
            self.arenas.clear()
            self._drop_dead_graphs()

    def _expects(self, reason: str) -> bool:
        """Whether such a decline is only noted."""
        return self._is_backward and self.target.is_quiet and reason not in UNEXPECTED

    def report(self, decline: Decline | Verdict, *, may_raise: bool = True) -> None:
        reason, cause, place = decline.reason, decline.cause, decline.place
        is_new = (cause, place) not in self.declines
        note(self.declines, (cause, place), reason)
        if not self._expects(reason):
            report_decline(
                self.name, reason, cause, place, raises=self.options.strict and may_raise, is_new=is_new
            )


def new_graphed(*args: Any, **kwargs: Any) -> _C.Graphed:
    """Takes Graphed's arguments."""
    target, options = Graphed(*args, **kwargs)
    return _C.graphed_method(target, None, Wrapper(target, options))


def wrapper_of(graphed: _C.Graphed) -> tuple[Wrapper, str | None]:
    cache, method = _C.wrapper_of(graphed)
    return cast(Wrapper, cache), method
