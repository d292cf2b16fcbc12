"""A replay's place in torch's history, and the backward pass behind it.

Usually that place is one node. But torch must not reach a tensor that only unused results depend on: it would
fire its hooks, and free or run its history. So if the results depend on different variables, there is a node
for the results of each kind, and one for the variables of each kind. The first of the latter to run does the
work for all.
"""

import contextlib
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from dsgraph._base.symbols import Size
from dsgraph._torch import private
from dsgraph._torch.grad_mode import in_grad_mode
from dsgraph._torch.templates import revival
from dsgraph._torch.training.nodes import Edge, Gradients, Nodes, edge_of, in_own_pass, reachable
from dsgraph._torch.training.parts import Part, parts_of
from dsgraph._torch.training.saved import Saved, supplying

Runner = Callable[["Backward", Saved, Gradients, Sequence[int]], Gradients]
"""Does what `Backward.run` does, but may replay it."""


@dataclass(eq=False)
class Backward:
    """That of a program, or of all of a template's."""

    nodes: Nodes
    symbols: Sequence[Size]
    """A template's nodes hold sizes in terms of these. Each call supplies their values."""
    runner: Runner | None

    def __post_init__(self) -> None:
        self.parts = parts_of(self.nodes)

    def run(self, saved: Saved, gradients: Gradients, sizes: Sequence[int]) -> list[torch.Tensor | None]:
        with (
            supplying(saved),
            revival.with_values(self.symbols, sizes) if sizes else contextlib.nullcontext(),
        ):
            return self.nodes.run(gradients, revival.present)

    def run_differentiably(
        self, saved: Saved, gradients: Gradients, sizes: Sequence[int], variables: Sequence[torch.Tensor]
    ) -> Gradients:
        """The saved tensors come with the recorded call's history, so the results get a grad_fn of ours."""
        given = [x.detach().requires_grad_() if x is not None and x.requires_grad else x for x in gradients]
        results = in_own_pass(self.run, saved, given, sizes)
        owners: dict[Edge, torch.Tensor] = dict(zip(self.nodes.ends, variables, strict=True))
        for stand_in, gradient in zip(given, gradients, strict=True):
            if stand_in is not None and gradient is not None and gradient.requires_grad:
                owners[edge_of(stand_in)] = gradient
        roots = {
            at: edge_of(x.view_as(x)) for at, x in enumerate(results) if x is not None and x.requires_grad
        }
        ends = [edge for edge in reachable([*roots.values()], owners)[1] if edge in owners]
        results = [None if x is None else x.detach() for x in results]
        outer = Backward(Nodes([*roots.values()], ends, self.nodes.without_zeros), self.symbols, None)
        attach(outer, [results[at] for at in roots], saved, [owners[edge] for edge in ends], sizes)
        return results


class _Place(torch.autograd.Function):
    """Gives a tensor's place in its history, without its memory."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.new_empty_strided(tensor.shape, (0,) * tensor.ndim)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        return gradients


class _Call:
    """What the nodes of one part of one call share."""

    def __init__(
        self, backward: Backward, part: Part, results: Sequence[Any], places: list[Any], sizes: Sequence[int]
    ) -> None:
        self.backward, self.part, self._places, self._sizes = backward, part, places, sizes
        self._inner = [(at, weakref.ref(results[at])) for at in part.inner]
        self._passes: dict[int, _Pass] = {}

    def run(self, saved: Saved, given: dict[int, Any]) -> Gradients:
        """Takes gradients under their results' positions, and gives one for each variable."""
        backward, gradients = self.backward, tuple(map(given.get, range(len(self.backward.nodes.roots))))
        for at, result in self._inner:
            if any(x is not None for other, x in given.items() if other != at):
                _check_unwatched(result())
        if torch.is_grad_enabled():
            return backward.run_differentiably(saved, gradients, self._sizes, self._places)
        if backward.runner is None or RuntimeError in map(type, saved):
            return in_own_pass(backward.run, saved, gradients, self._sizes)
        return backward.runner(backward, saved, gradients, self._sizes)

    def present_pass(self) -> "_Pass":
        if (number := private.current_pass()) not in self._passes:
            self._passes[number] = _Pass()
            private.after_pass(lambda: self._passes.pop(number))
        return self._passes[number]


class _Pass:
    def __init__(self) -> None:
        self.saved: Saved | None = None
        self.given: dict[int, Any] = {}
        """Gradients of results, which have yet to be passed on."""
        self.sums: dict[int, Any] = {}


def _save(ctx: Any, saved: Saved) -> None:
    ctx.errors = {at: x for at, x in enumerate(saved) if type(x) is RuntimeError}
    ctx.save_for_backward(*[None if type(x) is RuntimeError else x for x in saved] if ctx.errors else saved)


def _unpacked(ctx: Any) -> Saved:
    """One that has been changed is an error only if a node asks for it."""
    try:
        tensors = ctx.saved_tensors
    except RuntimeError as error:
        if "modified by an inplace operation" not in str(error):
            raise
        tensors = list(map(_unpacked_or_error, private.packed_tensors(ctx)))
    return [ctx.errors.get(at, x) for at, x in enumerate(tensors)] if ctx.errors else tensors


def _unpacked_or_error(packed: Any) -> Any:
    try:
        return packed.unpack()
    except RuntimeError as error:
        return RuntimeError(*error.args)


def _check_unwatched(result: torch.Tensor | None) -> None:
    if result is not None and (result.retains_grad or private.tensor_hooks(result)):
        raise RuntimeError(
            "a result of a graphed call has a hook or retains its gradient, and other results were computed "
            "from it inside the call, so part of that gradient never reaches it. Graph the parts of the "
            "model before and after it"
        )


class Graphed(torch.autograd.Function):
    """The one node. Torch names it after this class."""

    @staticmethod
    def forward(ctx: Any, given: tuple[_Call, Any, Saved], *variables: torch.Tensor) -> Any:
        ctx.call, results, saved = given
        ctx.set_materialize_grads(False)
        _save(ctx, saved)
        return results

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        part = ctx.call.part
        sums = ctx.call.run(_unpacked(ctx), dict(zip(part.results, gradients, strict=True)))
        return None, *(sums[at] for at in part.variables[0])


class GraphedResults(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, given: tuple[_Call, list[int], Any], *tokens: torch.Tensor) -> Any:
        ctx.call, ctx.positions, results = given
        ctx.set_materialize_grads(False)
        return results

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        ctx.call.present_pass().given.update(zip(ctx.positions, gradients, strict=True))
        return (None,) * len(ctx.needs_input_grad)


class GraphedVariables(torch.autograd.Function):
    """Its result, like the next one's, is an empty token that only makes an edge."""

    @staticmethod
    def forward(ctx: Any, given: tuple[_Call, list[int]], token: torch.Tensor, *variables: Any) -> Any:
        (ctx.call, ctx.positions), ctx.keeper = given, token.grad_fn
        ctx.set_materialize_grads(False)
        return token.new_empty(0)

    @staticmethod
    def backward(ctx: Any, *_: Any) -> Any:
        now = ctx.call.present_pass()
        if given := now.given:
            now.given, now.saved = {}, _unpacked(ctx.keeper) if now.saved is None else now.saved
            for at, new in enumerate(ctx.call.run(now.saved, given)):
                if new is not None:
                    now.sums[at] = now.sums[at] + new if at in now.sums else new
        return None, None, *(now.sums.pop(at, None) for at in ctx.positions)


class GraphedSaved(torch.autograd.Function):
    """It runs after all the others, and torch then frees what it holds."""

    @staticmethod
    def forward(ctx: Any, given: tuple[_Call, Saved], leaf: torch.Tensor) -> Any:
        ctx.call, saved = given
        ctx.set_materialize_grads(False)
        _save(ctx, saved)
        return leaf.new_empty(0)

    @staticmethod
    def backward(ctx: Any, *_: Any) -> Any:
        ctx.call.present_pass().saved = None
        return None, None


def _attach_part(call: _Call, results: Sequence[Any], saved: Saved, variables: Sequence[Any]) -> None:
    def picked(items: Sequence[Any], positions: list[int]) -> tuple[Any, ...]:
        return tuple(items[at] for at in positions)

    part = call.part
    if len(part.variables) == len(part.kinds) == 1:
        Graphed.apply((call, picked(results, part.results), saved), *picked(variables, part.variables[0]))
        return
    leaf = torch.empty(0, device=results[part.results[0]].device, requires_grad=True)
    keeper = GraphedSaved.apply((call, saved), leaf)
    tokens = [GraphedVariables.apply((call, own), keeper, *picked(variables, own)) for own in part.variables]
    for own, needs in part.kinds:
        GraphedResults.apply((call, own, picked(results, own)), keeper, *picked(tokens, needs))


def attach(
    backward: Backward,
    results: Sequence[Any],
    saved: Saved,
    variables: Sequence[torch.Tensor],
    sizes: Sequence[int],
) -> None:
    """Gives the results a history, in place. They have none so far."""
    for result in results:
        if private.is_view(result):  # a later write to it would look for the history of its base
            private.swap_contents(result, result.detach())
    places = [x if x.is_leaf else in_grad_mode(True, _Place.apply, x) for x in variables]
    for part in backward.parts:
        in_grad_mode(
            True, _attach_part, _Call(backward, part, results, places, sizes), results, saved, variables
        )


def attach_view(view: torch.Tensor, base: torch.Tensor) -> None:
    """Makes a result a differentiable view of another, so that a write to either shows in both histories."""
    layout = view.shape, view.stride(), view.storage_offset()
    private.swap_contents(view, in_grad_mode(True, base.as_strided, *layout))
