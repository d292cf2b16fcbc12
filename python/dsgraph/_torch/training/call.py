"""What a recorded or rehearsed call does to autograd's state, and how its replays do the same."""

import enum
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch

from dsgraph._base.errors import Decline, Unsettled
from dsgraph._base.objects import leaves
from dsgraph._base.symbols import Size
from dsgraph._torch import hooks, private
from dsgraph._torch.grad_mode import drop_history
from dsgraph._torch.schema import tensors_in
from dsgraph._torch.training import aliases, backward, grads, nodes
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


class Tensors(NamedTuple):
    """What only the recorder, or the rehearsal, knows of a tensor."""

    is_own: Callable[[Any], bool]
    """Whether the call has made it, or has made it a leaf that requires grad."""
    is_borrowed: Callable[[Any], bool]
    """Whether it lies in the caller's memory."""
    is_constant: Callable[[Any], bool]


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
        self._variables = [x for x in callers if x.requires_grad]
        self._owners: dict[Edge, torch.Tensor] = {}
        self._first_node, self._hooks_before = private.next_age(), hooks.number_made()
        self.slots, self.grads = Slots(keeps_all=like is not None), grads.Grads(callers)
        self.symbols: Sequence[Size] = ()
        self.changed_grads: list[int] = []
        self.live_slots: list[int] = []
        """A rehearsal takes these two from the recorded call."""
        self.outline: list[tuple[type, bool]] = []
        """The type of each node, and whether it takes None for a missing gradient."""
        self._saved: list[Slot] = []
        self._reattach: Callable[[], None] | None = None
        self._is_taken_over = False
        self._without_zeros = weakref.WeakSet[Any]()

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

    def note_no_zeros(self, node: object) -> None:
        """This custom function takes None for a missing gradient. Its node cannot be asked that later."""
        self._without_zeros.add(node)

    def _variables_by_edge(self) -> dict[Edge, torch.Tensor]:
        self._owners = self._owners or {nodes.edge_of(x): x for x in self._variables}
        if len(self._owners) < len(self._variables):
            raise Decline("overlap", "two of its arguments or weights have the very same history")
        return self._owners

    def _walk(self, roots: list[Edge]) -> tuple[list[Any], dict[Edge, torch.Tensor]]:
        """Gives the nodes, and the tensors that they lead to."""
        order, met = nodes.reachable(roots, self._variables_by_edge())
        if any(private.age_of(node) < self._first_node for node in order):
            raise Decline(
                "autograd", "its history leads to a tensor that is neither an argument nor a weight"
            )
        ends = {edge: self._owners[edge] if edge in self._owners else edge[0].variable for edge in met}
        return order, ends

    def note_backward(self, outputs: Any, is_own: Callable[[Any], bool], *, accumulates: bool) -> None:
        """A backward pass from these is about to run inside the call."""
        roots = [nodes.edge_of(x) for x in tensors_in(outputs) if x.requires_grad]
        for edge, tensor in self._walk(roots)[1].items():
            if accumulates and not nodes.is_leaf(edge[0]):
                raise Decline(
                    "autograd", "its backward pass goes on into the history of an argument or a weight"
                )
            if nodes.is_leaf(edge[0]) and not is_own(tensor):
                (self.grads.note_accumulation if accumulates else self.grads.note_use)(edge[0].variable)

    # ---- After it ----

    def check(self) -> None:
        if hooks.number_made() != self._hooks_before:
            raise Unsettled("hooks", "it registers a hook on every call")
        if any(x.grad_fn is not before for x, before in zip(self.callers, self._histories, strict=True)):
            raise Decline("autograd", "it gives an argument or a weight a new history, by writing to it")

    def write(self, recipe: Writer, tensors: Tensors) -> None:
        """Adds the calls that set gradients and attach histories."""
        self._write_grads(recipe)
        if not (results := [x for x in recipe.new_tensors if x.grad_fn is not None]):
            return
        own, borrowed = ([x for x in results if tensors.is_borrowed(x) == wanted] for wanted in (False, True))
        roots, views = aliases.roots_among(own, borrowed, self._variables_by_edge())
        attach = self._write_history(recipe, roots, tensors) if roots else None
        for pair in views:
            recipe.add_call(backward.attach_view, *map(recipe.value, pair))
        if attach:
            own_views = [pair for pair in views if any(pair[1] is root for root in roots)]
            self._reattach = functools.partial(_reattach, attach, roots, own_views)

    def _write_grads(self, recipe: Writer) -> None:
        changed = set(map(id, self.grads.changed()))
        self.changed_grads = (
            self._like.changed_grads
            if self._like
            else [at for at, x in enumerate(self.callers) if id(x) in changed]
        )
        if not (owners := [self.callers[at] for at in self.changed_grads]):
            return
        values = [leaf.grad for leaf in owners]
        recipe.add_call(
            grads.set_grads, *(recipe.sequence([*map(recipe.value, each)]) for each in (owners, values))
        )
        recorded = self._like or self
        for at, leaf, grad in zip(self.changed_grads, owners, values, strict=True):
            if grad is not None and id(recorded.callers[at]) in recorded.grads.cleared:
                recipe.allocate_with(grads.recycled, grad, leaf)

    def _take_slots(self) -> None:
        slots = self.slots.all()
        if self._like and len(slots) != len(self._like.slots.all()):
            raise Decline("autograd", "it saves other tensors when its sizes are symbols")
        self.live_slots = (
            self._like.live_slots if self._like else [at for at, slot in enumerate(slots) if slot]
        )
        self._saved = [slot for at in self.live_slots if (slot := slots[at])]

    def _write_history(self, recipe: Writer, roots: list[Any], tensors: Tensors) -> Callable[[], None]:
        """Gives the same call for the recorded results."""
        edges = list(map(nodes.edge_of, roots))
        order, ends = self._walk(edges)
        for node in filter(nodes.is_custom, order):
            _check_context(node)
        self.outline = [(type(node), nodes.is_custom(node) and node in self._without_zeros) for node in order]
        outline = (self._like or self).outline
        if [kind for kind, _ in outline] != list(map(type, order)):
            raise Decline("autograd", "it has another history when its sizes are symbols")
        without_zeros = {node for node, (_, takes_none) in zip(order, outline, strict=True) if takes_none}
        ends = {edge: x for edge, x in ends.items() if edge in self._owners or not tensors.is_own(x)}
        if not ends or not ends.keys() <= self._owners.keys():
            raise Decline("autograd", "its result's history leads to no argument or weight, or to others too")
        self._take_slots()
        backward_pass = backward.Backward(
            nodes.Nodes(edges, list(ends), without_zeros), self.symbols, self._runner
        )
        saved: list[Any] = [slot.tensor for slot in self._saved if not slot.error()]
        recipe.add_call(
            backward.attach,
            recipe.fixed(backward_pass),
            recipe.sequence([*map(recipe.value, roots)]),
            recipe.sequence(
                [recipe.fixed(x.clone()) if tensors.is_constant(x) else recipe.unchecked(x) for x in saved]
            ),
            recipe.sequence([*map(recipe.value, ends.values())]),
            recipe.fixed(tuple(self.symbols)),
        )
        return functools.partial(backward.attach, backward_pass, roots, saved, [*ends.values()], ())

    def empty_slots(self) -> None:
        """Its nodes serve the replays from now on."""
        usable = {id(slot): at for at, slot in enumerate(slot for slot in self._saved if not slot.error())}
        for slot in filter(None, self.slots.all()):
            slot.empty(usable.get(id(slot)))

    def take_over(self) -> None:
        """The call will be replayed."""
        if self._reattach:
            self.empty_slots()
            self._is_taken_over = True

    def close(self) -> None:
        """Leaves the call's results their own histories, or gives them those that a replay's would have."""
        reattach, self._reattach = self._reattach, None
        if reattach and self._is_taken_over:
            reattach()
        else:
            self.slots.give_back()


def _reattach(attach: Callable[[], None], roots: list[torch.Tensor], views: aliases.Views) -> None:
    for tensor in (*(view for view, _ in views), *roots):
        drop_history(tensor)
    attach()
    for pair in views:
        backward.attach_view(*pair)
