"""Which of a call's results depend on which of its variables. Both go by their positions."""

import functools
import operator
from collections import defaultdict
from typing import Any, NamedTuple

from dsgraph._torch.training.nodes import Edge, Nodes


class Part(NamedTuple):
    """Results whose histories meet inside the call. Each part can have a backward pass of its own."""

    results: list[int]
    inner: list[int]
    """Those from which others are computed."""
    variables: list[list[int]]
    """In groups that the same results depend on."""
    kinds: list[tuple[list[int], list[int]]]
    """Results that depend on the same groups, and those groups."""


def parts_of(nodes: Nodes) -> list[Part]:
    # A set of results is a mask, with a bit for each.
    at_node, at_edge = defaultdict[Any, int](int), defaultdict[Edge, int](int)
    for at, (node, _) in enumerate(nodes.roots):
        at_node[node] |= 1 << at
    for node in nodes.order:
        for edge in node.next_functions:
            at_node[edge[0]] |= at_node[node]
            at_edge[edge] |= at_node[node]
    wholes: set[int] = set()
    for mask in {at_node[node] for node in nodes.order}:
        met = {whole for whole in wholes if whole & mask}
        wholes = wholes - met | {functools.reduce(operator.or_, met, mask)}
    return [_part(whole, nodes, at_edge) for whole in sorted(wholes)]


def _part(whole: int, nodes: Nodes, at_edge: dict[Edge, int]) -> Part:
    results = [at for at in range(len(nodes.roots)) if whole >> at & 1]
    groups, kinds = defaultdict[int, list[int]](list), defaultdict[tuple[int, ...], list[int]](list)
    for at, edge in enumerate(nodes.ends):
        if mask := at_edge.get(edge, 0) & whole:
            groups[mask].append(at)
    for at in results:
        kinds[tuple(group for group, mask in enumerate(groups) if mask >> at & 1)].append(at)
    inner = [at for at in results if nodes.roots[at] in at_edge]
    return Part(results, inner, [*groups.values()], [(own, [*needs]) for needs, own in kinds.items()])
