"""What a recorded or rehearsed call does to autograd's state, and how its replays do the same."""

import enum
import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch

from dsgraph._base.errors import Decline, Unsettled
from dsgraph._base.objects import leaves
from dsgraph._base.symbols import Size
from dsgraph._torch import hooks, private
from dsgraph._torch.grad_mode import drop_history
from dsgraph._torch.schema import tensors_in
from dsgraph._torch.training import backward, grads, nodes
from dsgraph._torch.training.nodes import Edge
from dsgraph._torch.training.saved import Slot, Slots

_CONSTANT = (
    type(None), bool, int, float, complex, str, bytes, slice, range, type(...), enum.Enum, type, torch.dtype,
    torch.device, torch.layout, torch.memory_format, torch.Size,
)  # fmt: skip


class Writer(Protocol):
    """A recipe. What its methods return stands for a value on every replay."""

    new_tensors: list[Any]

    def value(self, value: Any) -> Any: ...
    def fixed(self, value: object) -> Any: ...
    def sequence(self, items: Sequence[Any]) -> Any: ...
    def add_call(self, function: Callable[..., Any], *args: Any) -> Any: ...
    def unchecked(self, tensor: Any) -> Any: ...
    def allocate_with(self, function: Callable[..., Any], tensor: Any, argument: Any) -> None: ...


def _is_derived_plainly(view: torch.Tensor, base: torch.Tensor) -> bool:
    node: Any = view.grad_fn
    while node is not None and node is not base.grad_fn and not nodes.is_custom(node):
        node = node.next_functions[0][0] if len(node.next_functions) == 1 else None
    return node is not None and node is base.grad_fn and view.dtype is base.dtype


def _roots_among(results: list[torch.Tensor]) -> tuple[list[torch.Tensor], list[tuple[Any, Any]]]:
    """Results that are views of one tensor get their histories from it. Gives each with that tensor too."""
    groups = defaultdict(list)
    for result in results:
        groups[id(base := private.base_of(result) if private.is_view(result) else result)].append(
            (result, base)
        )
    roots = [group[0][len(group) > 1] for group in groups.values()]
    views = [(x, base) for group in groups.values() for x, base in group if len(group) > 1 and x is not base]
    if not all(_is_derived_plainly(*pair) for pair in views):
        raise Decline("autograd", "it returns views of one tensor whose histories do not follow from its")
    return roots, views


def _check_context(node: Any) -> None:
    for name, value in vars(node).items():
        if not all(isinstance(leaf, _CONSTANT) for leaf in leaves(value)):
            raise Decline(
                "autograd",
                f"{node.name()} keeps a tensor or an object in ctx.{name}, and not in save_for_backward",
            )


class TrainingCall:
    def __init__(
        self, callers: list[torch.Tensor], runner: backward.Runner | None, like: "TrainingCall | None" = None
    ) -> None:
        """Without a `runner`, no result may have a history. A rehearsal is `like` the recorded call."""
        self.callers, self._runner, self._like = callers, runner, like
        self._histories = [x.grad_fn for x in callers]
        self._owners = {nodes.edge_of(x): x for x in callers if x.grad_fn is not None}
        self._ids = set(map(id, callers))
        self._first_node, self._hooks_before = private.next_age(), hooks.number_made()
        self.slots, self.grads = Slots(keeps_all=like is not None), grads.Grads(callers)
        self.symbols: Sequence[Size] = ()
        self._changed: list[int] = []
        self._live: list[int] = []
        self._saved: list[Slot] = []
        self._reattach: Callable[[], None] | None = None

    def for_rehearsal(self, callers: list[torch.Tensor]) -> "TrainingCall":
        return TrainingCall(callers, self._runner, self)

    # ---- During the call ----

    def watching(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            has_threads = private.has_autograd_threads()
            try:
                private.set_autograd_threads(False)  # a GPU's backward pass has to stay in sight
                if self._runner:
                    self.slots.start()
                return function(*args, **kwargs)
            finally:
                self.slots.stop()
                private.set_autograd_threads(has_threads)

        return call

    def check_saving(self) -> None:
        if self._runner and not self.slots.are_filling():
            raise Decline("hooks", "it uses saved-tensor hooks, as activation checkpointing does")

    def _walk(self, roots: list[Edge]) -> tuple[list[Any], dict[Edge, torch.Tensor]]:
        """Gives the nodes, and the caller's tensors that they lead to."""
        order, met = nodes.reachable(roots, self._owners)
        if any(private.age_of(node) < self._first_node for node in order):
            raise Decline(
                "autograd", "its history leads to a tensor that is neither an argument nor a weight"
            )
        ends = {edge: edge[0].variable if nodes.is_leaf(edge[0]) else self._owners[edge] for edge in met}
        return order, ends

    def note_backward(self, outputs: Any, is_own: Callable[[Any], bool], *, accumulates: bool) -> None:
        """A backward pass from these is about to run inside the call."""
        roots = [
            nodes.edge_of(x.view_as(x) if x.is_leaf else x) for x in tensors_in(outputs) if x.requires_grad
        ]
        for edge, tensor in self._walk(roots)[1].items():
            if accumulates and not nodes.is_leaf(edge[0]):
                raise Decline(
                    "autograd", "its backward pass goes on into the history of an argument or a weight"
                )
            if nodes.is_leaf(edge[0]) and not is_own(tensor):
                (self.grads.note_accumulation if accumulates else self.grads.note_use)(tensor)

    # ---- After it ----

    def check(self) -> None:
        if hooks.number_made() != self._hooks_before:
            raise Unsettled("hooks", "it registers a hook on every call")
        if any(x.grad_fn is not before for x, before in zip(self.callers, self._histories, strict=True)):
            raise Decline("autograd", "it gives an argument or a weight a new history, by writing to it")

    def write(
        self, recipe: Writer, is_own: Callable[[Any], bool], is_constant: Callable[[Any], bool]
    ) -> None:
        """Adds the calls that set gradients and attach histories."""
        self._write_grads(recipe)
        if results := [x for x in recipe.new_tensors if x.grad_fn is not None]:
            if not all(is_own(x) and x.numel() for x in results):
                raise Decline(
                    "autograd", "it returns an empty tensor, or a view of the caller's, with a history"
                )
            self._write_histories(recipe, results, is_own, is_constant)

    def _write_grads(self, recipe: Writer) -> None:
        changed = set(map(id, self.grads.changed()))
        self._changed = (
            self._like._changed
            if self._like
            else [at for at, x in enumerate(self.callers) if id(x) in changed]
        )
        if not (owners := [self.callers[at] for at in self._changed]):
            return
        values = [leaf.grad for leaf in owners]
        recipe.add_call(
            grads.set_grads, *(recipe.sequence([*map(recipe.value, each)]) for each in (owners, values))
        )
        recorded = self._like or self
        for at, leaf, grad in zip(self._changed, owners, values, strict=True):
            if grad is not None and id(recorded.callers[at]) in recorded.grads.cleared:
                recipe.allocate_with(grads.recycled, grad, leaf)

    def _take_slots(self) -> None:
        slots = self.slots.all()
        if self._like and len(slots) != len(self._like.slots.all()):
            raise Decline("autograd", "it saves other tensors when its sizes are symbols")
        self._live = self._like._live if self._like else [at for at, slot in enumerate(slots) if slot]
        self._saved = [slot for at in self._live if (slot := slots[at])]

    def _write_histories(
        self,
        recipe: Writer,
        results: list[Any],
        is_own: Callable[[Any], bool],
        is_constant: Callable[[Any], bool],
    ) -> None:
        roots, views = _roots_among(results)
        edges = list(map(nodes.edge_of, roots))
        order, ends = self._walk(edges)
        for node in filter(nodes.is_custom, order):
            _check_context(node)
        ends = {edge: x for edge, x in ends.items() if not is_own(x)}
        if not ends or not all(id(x) in self._ids for x in ends.values()):
            raise Decline("autograd", "its result's history leads to no argument or weight, or to others too")
        self._take_slots()
        taken = {edge for node in order for edge in node.next_functions}
        inner = [at for at, edge in enumerate(edges) if edge in taken]
        backward_pass = backward.Backward(nodes.Nodes(edges, list(ends)), self.symbols, self._runner, inner)
        saved: list[Any] = [slot.tensor for slot in self._saved if not slot.error()]
        recipe.add_call(
            backward.attach,
            recipe.fixed(backward_pass),
            recipe.sequence([*map(recipe.value, roots)]),
            recipe.sequence(
                [recipe.fixed(x.clone()) if is_constant(x) else recipe.unchecked(x) for x in saved]
            ),
            recipe.sequence([*map(recipe.value, ends.values())]),
            recipe.fixed(tuple(self.symbols)),
        )
        for pair in views:
            recipe.add_call(backward.attach_view, *map(recipe.value, pair))
        self._reattach = functools.partial(_reattach, backward_pass, roots, saved, [*ends.values()], views)

    def empty_slots(self) -> None:
        """Its nodes serve the replays from now on."""
        usable = {id(slot): at for at, slot in enumerate(slot for slot in self._saved if not slot.error())}
        for slot in filter(None, self.slots.all()):
            slot.empty(usable.get(id(slot)))

    def hand_over(self) -> None:
        """The recorded call's results get the history that a replay's would have."""
        if reattach := self._reattach:
            self.empty_slots()
            self._reattach, self.slots = None, Slots()
            reattach()


def _reattach(
    backward_pass: backward.Backward,
    roots: list[Any],
    saved: list[Any],
    variables: list[Any],
    views: list[Any],
) -> None:
    for tensor in (*(view for view, _ in views), *roots):
        drop_history(tensor)
    backward.attach(backward_pass, roots, saved, variables, ())
    for pair in views:
        backward.attach_view(*pair)
