"""A replay's grad_fn, and the backward pass behind it."""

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
    inner: Sequence[int] = ()
    """The positions of the results from which others are computed."""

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
        outer = Backward(Nodes([*roots.values()], ends), self.symbols, None)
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
    """Torch names the node after this class."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], *variables: torch.Tensor) -> Any:
        ctx.backward_pass, results, saved, ctx.variables, ctx.sizes = call
        ctx.errors = {at: x for at, x in enumerate(saved) if type(x) is RuntimeError}
        ctx.inner = [weakref.ref(results[at]) for at in ctx.backward_pass.inner]
        ctx.save_for_backward(
            *[None if type(x) is RuntimeError else x for x in saved] if ctx.errors else saved
        )
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        backward, saved = ctx.backward_pass, _unpacked(ctx)
        for at, result in zip(backward.inner, ctx.inner, strict=True):
            if any(x is not None for x in gradients[:at] + gradients[at + 1 :]):
                _check_unwatched(result())
        if torch.is_grad_enabled():
            return None, *backward.run_differentiably(saved, gradients, ctx.sizes, ctx.variables)
        if backward.runner is None or RuntimeError in map(type, saved):
            return None, *in_own_pass(backward.run, saved, gradients, ctx.sizes)
        return None, *backward.runner(backward, saved, gradients, ctx.sizes)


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
    in_grad_mode(True, Graphed.apply, (backward, results, saved, places, sizes), *variables)


def attach_view(view: torch.Tensor, base: torch.Tensor) -> None:
    """Makes a result a differentiable view of another, so that a write to either shows in both histories."""
    layout = view.shape, view.stride(), view.storage_offset()
    private.swap_contents(view, in_grad_mode(True, base.as_strided, *layout))
