"""The order of a backward pass: as specified, as reported, as observed, and as in torch."""

import random

import pytest
import torch
from random_functions import one_node_steps, run_steps

import dsgraph as dg
from dsgraph.autograd import current_execution_order, execution_order


def leaf(value=1.0):
    return dg.tensor(value, requires_grad=True)


def behind(roots):
    found, waiting = {}, [root.grad_fn for root in roots]
    while waiting:
        if (node := waiting.pop()) is not None and id(node) not in found:
            found[id(node)] = node
            waiting += [next_node for next_node, _ in node.next_functions]
    return list(found.values())


def observed_order(roots, inputs=None):
    """Also checks that both queries give it."""
    observed, reported = [], []

    def hook_for(node):
        def hook(gradients):
            observed.append(node)
            reported.append(current_execution_order())

        return hook

    for node in behind(roots):
        node.register_prehook(hook_for(node))
    planned = execution_order(roots, inputs)
    dg.autograd.backward(roots, inputs=inputs)
    assert observed == planned and all(order == planned for order in reported)
    return observed


def two_of_one(a, b):
    first, second = a.sin(), a.cos()
    return [first * second]


def one_of_each(a, b):
    first, second = b.sin(), a.cos()
    return [first * second]


def root_feeds_root(a, b):
    y = a.sin()
    return [y, y.cos()]


@pytest.mark.parametrize(
    ("forward", "only_a", "expected"),
    [
        (two_of_one, False, "Mul Cos Sin a"),
        (one_of_each, False, "Mul Cos a Sin b"),
        (lambda a, b: [a * a], False, "Mul a"),
        (lambda a, b: [b * a], False, "Mul b a"),
        (lambda a, b: [(a * b).sin()], True, "Sin Mul a"),
        (lambda a, b: [a.sin() + b.cos()], True, "Add Sin a"),
        (root_feeds_root, False, "Cos Sin a"),
        (lambda a, b: [a.sin()] * 2, False, "Sin a"),
    ],
)
def test_the_order(forward, only_a, expected):
    a, b = leaf(), leaf()
    order = observed_order(forward(a, b), [a] if only_a else None)
    names = [
        "ab"[node.variable is b] if node.name() == "AccumulateGrad" else node.name().removesuffix("Backward")
        for node in order
    ]
    assert names == expected.split()
    assert not only_a or b.grad is None


def test_repeated_roots_each_count():
    x = leaf(2.0)
    y = x * x
    dg.autograd.backward([y, y, y * 3, x])
    assert x.grad.item() == 21


def test_a_broadcast_is_reduced_inside_its_node():
    row, matrix = leaf([1.0, 2.0]), dg.ones(3, 2, dtype=dg.float64, requires_grad=True)
    node = (row * matrix).grad_fn
    assert isinstance(node, dg.Node) and node.name() == "MulBackward"
    assert [
        (n.name(), n.variable is x, i) for (n, i), x in zip(node.next_functions, (row, matrix), strict=True)
    ] == [("AccumulateGrad", True, 0)] * 2
    assert (row * 2).grad_fn.next_functions[1] == (None, 0)


def test_only_a_backward_pass_has_a_current_order():
    x, inner_orders = leaf(), []
    y = x.sin()

    def nested(gradient):
        before, other = current_execution_order(), leaf()
        other.register_hook(lambda _: inner_orders.append(current_execution_order()))
        dg.autograd.backward(other)
        assert current_execution_order() == before == execution_order(y)

    x.register_hook(nested)
    y.backward()
    assert [[node.name() for node in order] for order in inner_orders] == [["AccumulateGrad"]]
    with pytest.raises(RuntimeError, match="not in a backward pass"):
        current_execution_order()


def positions(order, values):
    """Each node as the position of the value that it is for."""
    return [
        next(i for i, x in enumerate(values) if x.grad_fn is node or x is getattr(node, "variable", None))
        for node in order
    ]


def test_random_graphs_run_in_torchs_order(seeds):
    for seed in seeds:
        steps, chance = one_node_steps(seed), random.Random(seed)
        ours = run_steps(steps, [leaf(0.5 + i) for i in range(3)])
        theirs = run_steps(steps, [torch.tensor(0.5 + i, requires_grad=True) for i in range(3)])
        roots = [-1, *(chance.randrange(3, len(ours)) for _ in range(chance.randrange(3)))]
        chosen = chance.choice([None, None, [0], [1, 2]])

        torchs = []
        for node in behind([theirs[i] for i in roots]):
            node.register_prehook(lambda _, node=node, order=torchs: order.append(node))
        torch.autograd.backward([theirs[i] for i in roots], inputs=chosen and [theirs[i] for i in chosen])
        order = observed_order([ours[i] for i in roots], chosen and [ours[i] for i in chosen])

        # Torch leaves the order of two leaves that become ready together to its heap.
        def settled(found):
            runs = [[]]
            for position in found:
                runs += [[position], []] if position >= 3 else []
                runs[-1] += [position] if position < 3 else []
            return [sorted(run) for run in runs]

        assert settled(positions(order, ours)) == settled(positions(torchs, theirs)), seed
        for x, expected in zip(ours[:3], theirs[:3], strict=True):
            assert (x.grad is None) == (expected.grad is None)
            assert x.grad is None or x.grad.item() == pytest.approx(expected.grad.item(), rel=1e-3, abs=1e-5)
