"""Runs the nodes of a recorded call's history again and again, with other saved tensors each time.

Torch's engine would free them, and would fire the hooks of the weights, which have to fire only once.
"""

import heapq
from collections import Counter
from collections.abc import Callable, Container, Sequence
from typing import Any, TypeVar

import torch
from torch.autograd.function import BackwardCFunction

from dsgraph._base.objects import mapped
from dsgraph._torch import private
from dsgraph._torch.grad_mode import in_grad_mode

Edge = tuple[Any, int]
"""A node, and which of its op's results this is."""
Gradients = Sequence[torch.Tensor | None]
_T = TypeVar("_T")


class _Follower(torch.autograd.Function):
    """Unlike a view, it runs no op on its operand, which may be a twin."""

    @staticmethod
    def forward(ctx: Any, leaf: torch.Tensor) -> torch.Tensor:
        return torch.zeros((), device="cpu")


def edge_of(tensor: torch.Tensor) -> Edge:
    """Takes one that requires grad. A leaf's node shows only behind another."""
    if tensor.grad_fn is not None:
        return tensor.grad_fn, tensor.output_nr
    follower = in_grad_mode(True, _Follower.apply, tensor)
    edge: Edge = follower.grad_fn.next_functions[0]
    return edge


def is_leaf(node: Any) -> bool:
    return type(node) is private.AccumulateGrad


def is_custom(node: Any) -> bool:
    return isinstance(node, BackwardCFunction)


def reachable(roots: Sequence[Edge], ends: Container[Edge]) -> tuple[list[Any], list[Edge]]:
    """Gives the nodes in the order in which torch runs them, and the ends and leaves that they lead to."""

    def is_inner(edge: Edge) -> bool:
        return edge[0] is not None and edge not in ends and not is_leaf(edge[0])

    waits, met, pending = Counter[Any](), dict[Edge, None](), list(roots)
    while pending:
        if is_inner(edge := pending.pop()):
            pending += () if waits[edge[0]] else edge[0].next_functions
            waits[edge[0]] += 1
        elif edge[0] is not None:
            met[edge] = None
    order, ready, edges = list[Any](), list[tuple[int, int, Any]](), roots
    while True:
        for node, _ in filter(is_inner, edges):
            waits[node] -= 1
            if not waits[node]:
                heapq.heappush(ready, (-private.age_of(node), id(node), node))
        if not ready:
            return order, list(met)
        order.append(heapq.heappop(ready)[2])
        edges = order[-1].next_functions


def _with_zeros(node: Any, given: Gradients, size_of: Callable[[Any], Any]) -> list[torch.Tensor | None]:
    return [
        torch.zeros([*map(size_of, form.shape)], dtype=form.dtype, device=form.device) if x is None else x
        for x, form in zip(given, private.input_forms(node), strict=True)
    ]


def _custom_gradients(node: Any, given: Gradients) -> Gradients:
    """Gives one for each of its edges."""
    attributes = mapped(dict(vars(node)), (), id)  # a copy, since the function may use them up
    try:
        results = node.apply(*given)
    finally:
        vars(node).clear()
        vars(node).update(attributes)
    results, needs = results if isinstance(results, tuple) else (results,), node.needs_input_grad
    if len(results) < len(needs) or any(extra is not None for extra in results[len(needs) :]):
        raise RuntimeError(
            f"function {node.name()} returned an incorrect number of gradients "
            f"(expected {len(needs)}, got {len(results)})"
        )
    needed = (result for result, is_needed in zip(results, needs, strict=False) if is_needed)
    return [None if target is None else next(needed) for target, _ in node.next_functions]


def _conformed(gradient: torch.Tensor, edge: Edge, size_of: Callable[[Any], Any], source: str) -> Any:
    form = private.input_forms(edge[0])[edge[1]]
    shape = [*map(size_of, form.shape)]
    if list(gradient.shape) != shape:
        pairs = zip(reversed(gradient.shape), reversed(shape), strict=False)
        if gradient.ndim < len(shape) or not all(size == wanted or wanted == 1 for size, wanted in pairs):
            raise RuntimeError(
                f"Function {source} - got {list(gradient.shape)} but expected shape compatible with {shape}"
            )
        gradient = gradient.sum_to_size(shape)
    if is_leaf(edge[0]) and getattr(edge[0].variable, "grad_dtype", form.dtype) is not form.dtype:
        return gradient
    is_right = gradient.dtype is form.dtype and gradient.device == form.device
    return gradient if is_right else gradient.to(form.device, form.dtype)


class Nodes:
    def __init__(self, roots: list[Edge], ends: list[Edge], without_zeros: set[Any]) -> None:
        """The last are the custom nodes that take None for a missing gradient."""
        self.roots, self.ends, self.without_zeros = roots, ends, without_zeros
        self.order = reachable(roots, set(ends))[0]

    def run(self, gradients: Gradients, size_of: Callable[[Any], Any]) -> list[torch.Tensor | None]:
        """Takes a gradient for each root, and gives one for each end. `size_of` reads a node's sizes."""
        sums: dict[Edge, torch.Tensor] = {}

        def add(edge: Edge, gradient: torch.Tensor) -> None:
            sums[edge] = sums[edge] + gradient if edge in sums else gradient

        reached = set()
        for edge, gradient in zip(self.roots, gradients, strict=True):
            if gradient is not None:
                add(edge, gradient)
                reached.add(edge[0])
        for node in filter(reached.__contains__, self.order):
            reached.update(target for target, _ in node.next_functions)
            given = [sums.pop((node, at), None) for at in range(len(private.input_forms(node)))]
            if is_custom(node) and node not in self.without_zeros:
                given = _with_zeros(node, given, size_of)
            elif all(gradient is None for gradient in given) and not is_custom(node):
                continue
            results: Any = _custom_gradients(node, given) if is_custom(node) else node(*given)
            results = results if isinstance(results, tuple | list) else [results]
            for at, (edge, gradient) in enumerate(zip(node.next_functions, results, strict=True)):
                if edge[0] is not None and gradient is not None:
                    source = f"{node.name()} returned an invalid gradient at index {at}"
                    add(edge, _conformed(gradient, edge, size_of, source))
        return [sums.get(edge) for edge in self.ends]


def in_own_pass(function: Callable[..., _T], *args: Any) -> _T:
    """Calls it inside a backward pass that wants every gradient.

    A node asks the pass around it which to compute, and one that was given `inputs=` would not know it.
    """
    results, has_grad = list[_T](), torch.is_grad_enabled()

    def work(_: torch.Tensor) -> None:
        results.append(private.at_vmap_depth(depth, in_grad_mode, has_grad, function, *args))

    leaf, depth = torch.zeros((), device="cpu", requires_grad=True), private.vmap_depth()
    private.set_only_hook(leaf, work)
    private.at_vmap_depth(0, private.run_backward, (leaf,), (leaf.detach(),), False, False, (), True, True)
    return results.pop()
