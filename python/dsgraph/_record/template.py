"""Turns a recorded call into a Template, by rehearsing it on copies of its arguments."""

import contextlib
import contextvars
import functools
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from dsgraph import _C
from dsgraph._base import objects, signals
from dsgraph._base.errors import Decline
from dsgraph._base.script import Tape
from dsgraph._base.symbols import Size, Term
from dsgraph._C import torch_support
from dsgraph._record import sealed
from dsgraph._record.copies import Backup, Copier, contents_of, differing
from dsgraph._record.line_watch import LineWatch
from dsgraph._record.session import Session
from dsgraph._record.sized_recipe import Arguments, SizedRecipe

if TYPE_CHECKING:
    from dsgraph._torch.templates.body import Body
    from dsgraph._torch.templates.draft import Draft

_FIRST_MARKER = 0x5EED << 44
"""The first copy's integers count up from here, so that its walk shows where each lies among the sizes."""
_LONGEST_ERROR = 100
_UNBOUNDED = 1 << 31
"""A limit beyond this one comes from torch's checks for overflow, and is not worth showing."""


class NoTemplate(Exception):
    """Its text says why, as a clause about the target."""


class Made(NamedTuple):
    template: _C.Template
    resizer: _C.Resizer
    foreign_ops: list[str]
    free: list[str]
    """The names of the sizes that it leaves free."""
    limits: list[tuple[str, str]]
    """Each guard on those, and each pinned size, with the line that led to it."""


def obstacle_to_rehearsal(state: _C.Snapshot, call: _C.Snapshot) -> str:
    """Gives a clause about the target, or an empty string."""
    torch, tensors = torch_support(), [tensor for each in (state, call) for tensor, *_ in each.tensors()]
    if not (torch and tensors and all(map(torch.library.owns, tensors))):
        return "it takes or holds tensors or arrays that are not torch's"
    return "it stores new tensors in itself on every call" if state.volatiles() else ""


def _limit_text(term: Term) -> str | None:
    if term.function not in (operator.eq, operator.ge) or type(term.args[0]) is not Size:
        return "a float that it makes from sizes decides something"
    size, constant = term.args[0], term.args[0].coefficients.get((), 0)
    is_flipped = next(iter(size.coefficients.values())) < 0
    left, right = (constant - size, constant) if is_flipped else (size - constant, -constant)
    signs = ("!=", "==") if term.function is operator.eq else (">", "<=") if is_flipped else ("<", ">=")
    return f"{left} {signs[term.hint]} {right}" if abs(constant) < _UNBOUNDED else None


class Maker:
    """It has to exist before the call is recorded, since that may change the arguments."""

    def __init__(
        self,
        state: _C.Snapshot,
        call: _C.Snapshot,
        method: str | None,
        arguments: Any,
        groups: list[int] | None,
    ) -> None:
        """The `arguments` are the positional ones and the keywords. `groups` is as Draft takes it."""
        self._state, self._call, self._groups = state, call, groups
        self._integers: list[int] = []
        self._has_unsealed = False

        def marker(value: int) -> int:
            self._integers.append(value)
            return _FIRST_MARKER + len(self._integers) - 1 if abs(value) < _FIRST_MARKER else value

        args, kwargs = arguments
        copier = Copier(state, call, marker, lambda tensor: tensor)
        self._args, self._kwargs = copier.copy(args), {name: copier.copy(x) for name, x in kwargs.items()}
        self._copy = _C.snapshot_call(state, method, *self._args, **self._kwargs)
        if self._copy.family() != call.family():
            raise NoTemplate("its arguments cannot be copied")

    def _copier(self, draft: "Draft", names: list[str]) -> Copier:
        positions = {size: position for position, size in enumerate(self._copy.sizes())}
        tensors = zip(self._call.tensors(), self._call.first_sizes(), names, strict=True)
        twins = {
            id(tensor): draft.twin(tensor, number, first, name)
            for number, ((tensor, *_), first, name) in enumerate(tensors)
        }

        def integer(marker: int) -> Any:
            if not 0 <= marker - _FIRST_MARKER < len(self._integers):
                return marker
            return draft.integer(positions[marker], "an integer argument")

        def on_use() -> BaseException:
            self._has_unsealed = True
            return draft.Diverged("it looks into a native object among its arguments")

        copier = Copier(self._state, self._copy, integer, lambda tensor: twins.get(id(tensor), tensor))
        copier.copies |= {id(value): sealed.stand_in_for(value, on_use) for value in self._copy.sealed()}
        return copier

    def make(self, session: Session, function: Callable[..., Any], wrap: Any, names: list[str]) -> Made:
        """`wrap` is as Session.run takes it, and `names` has one for each of the call's tensors."""
        with contextlib.closing(session.draft(self._groups)) as draft:
            return self._make(session, draft, wrap(draft.watching(function)), names)

    def _make(self, session: Session, draft: "Draft", function: Callable[..., Any], names: list[str]) -> Made:
        try:
            result, arguments = self._rehearse(session, draft, function, names)
            body = draft.write_body(session.device())
            builder, resizer = _write_builder(session, draft, body, result, arguments)
            session.check_instance(builder(self._call.sizes()))
        except draft.Diverged as divergence:
            raise NoTemplate(str(divergence)) from None
        except NoTemplate:
            raise
        except Decline as decline:
            raise NoTemplate(decline.cause) from None
        except Exception as error:
            if signals.has_raised(error):
                raise
            said = f"{type(error).__name__}: {''.join(str(error).splitlines()[:1])[:_LONGEST_ERROR]}"
            raise NoTemplate(f"with symbols for its sizes, it raises {said}") from None
        limits = {text: place for term, place in reversed(draft.guards) if (text := _limit_text(term))}
        free = [str(size) for size in draft.symbols.values() if f"{size} == {size.hint}" not in limits]
        template = _C.Template(draft.guards_script(), builder, session.reads)
        return Made(
            template,
            resizer,
            [step.op.name for step, _ in body.foreign],
            free,
            list(reversed(limits.items())),
        )

    def _rehearse(
        self, session: Session, draft: "Draft", function: Callable[..., Any], names: list[str]
    ) -> tuple[Any, Arguments]:
        state, reads = self._state, session.watcher.reads
        if obstacle := session.obstacle():
            raise NoTemplate(obstacle)
        copier = self._copier(draft, names)
        args, kwargs = copier.copy(self._args), {name: copier.copy(x) for name, x in self._kwargs.items()}
        copies = [copier.copies.get(id(each), each) for each in self._copy.objects()]
        pairs = list(zip(self._call.objects(), copies, strict=True))
        changed = dict.fromkeys(map(id, self._call.changed()))
        if any(original is copy and id(original) in changed for original, copy in pairs):
            raise NoTemplate("it changes an argument that cannot be copied")
        if any(original is not copy and id(original) in reads.reach.aliases for original, copy in pairs):
            raise NoTemplate("it reads one of its arguments from a variable too")
        unchanged = [(copy, contents_of(copy)) for original, copy in pairs if id(original) not in changed]
        shared = [copy for original, copy in pairs if original is copy]
        if self._call.sealed() and _C.snapshot_call(state, None, *shared).sealed():
            raise NoTemplate("it can reach a native object through an argument that cannot be copied")
        backup, watch = (
            Backup([*state.objects(), *reads.reach.holders(), *shared]),
            LineWatch(
                reads,
                lambda value: draft.is_symbolic(value) or sealed.is_stand_in(value),
                draft.excuse_hashes,
            ),
        )
        misses = [memo.misses() for memo in reads.reach.memos]
        try:
            result = contextvars.copy_context().run(_C.in_grad_mode, False, watch.run, function, args, kwargs)
        finally:
            for memo, before in zip(reads.reach.memos, misses, strict=True):
                memo.clear_if_missed_since(before)
            has_stored = not (state.holds() and session.reads.holds())
            has_stored |= any(differing(old, contents_of(copy)) for copy, old in unchanged)
            if has_stored:
                backup.restore(functools.partial(_may_be_own, reads.stored, reads.stores_items))
        if self._has_unsealed:  # and has caught the exception
            raise NoTemplate("it looks into a native object among its arguments")
        if watch.problem or has_stored:
            raise NoTemplate(watch.problem or "it stores a size, which would be another on the next call")
        copy_of = {id(original): copy for original, copy in pairs}
        return result, Arguments(copies, [copy_of[each] for each in changed], self._call.pinned())


def _write_builder(
    session: Session, draft: "Draft", body: "Body", result: Any, arguments: Arguments
) -> tuple[_C.Script, _C.Resizer]:
    recipe = SizedRecipe(session.recipe, arguments, draft, body)
    recipe.rebuild(result, [], draft.epilogue())
    resizer = body.resizer()
    program = Term(resizer.program, (body.region_bytes, draft.sizes))
    args, kwargs = session.replay_arguments(recipe, body.foreign)
    return Tape(draft.sizes).script(Term(_C.Replay, (program, *args), kwargs=kwargs)), resizer


def _may_be_own(stored: set[str], stores_items: bool, holder: Any, key: Any) -> bool:
    is_cell = key == "cell_contents" and not objects.container_base(holder)
    return key in stored or is_cell or (stores_items and objects.container_base(holder) is not None)
