"""Results with histories that share memory. A write to one has to show in the histories of the others."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch

from dsgraph import _C
from dsgraph._base.errors import Decline
from dsgraph._base.symbols import hint_of
from dsgraph._torch import private
from dsgraph._torch.templates.scalars import inner
from dsgraph._torch.training.nodes import Edge, edge_of, is_custom

Views = list[tuple[torch.Tensor, torch.Tensor]]
"""Each with the tensor that it takes its history from."""


def _origin(view: torch.Tensor, candidates: Mapping[Edge, torch.Tensor]) -> torch.Tensor:
    edge: Any = edge_of(view)
    while edge not in candidates and edge[0] and not is_custom(edge[0]) and len(edge[0].next_functions) == 1:
        edge = edge[0].next_functions[0]
    if (base := candidates.get(edge)) is None or base.dtype is not view.dtype or _may_repeat(base):
        raise Decline("autograd", "it returns a view whose history does not follow plainly from its base's")
    return base


def _may_repeat(tensor: torch.Tensor) -> bool:
    shape, strides = ([hint_of(inner(x)) for x in numbers] for numbers in (tensor.shape, tensor.stride()))
    return _C.may_repeat(shape, strides)


def roots_among(
    own: list[torch.Tensor], borrowed: list[torch.Tensor], callers: Mapping[Edge, torch.Tensor]
) -> tuple[list[torch.Tensor], Views]:
    """The results lie in the call's `own` memory, or in the caller's. A root gets the replay's grad_fn."""
    groups = defaultdict(list)
    for result in own:
        groups[id(private.base_of(result) if private.is_view(result) else result)].append(result)
    roots, views = [], [(view, _origin(view, callers)) for view in borrowed]
    for first, *others in groups.values():
        roots.append(root := private.base_of(first) if others and private.is_view(first) else first)
        views += [(x, _origin(x, {edge_of(root): root})) for x in (first, *others) if x is not root]
    return roots, views
