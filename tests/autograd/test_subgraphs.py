"""Traces, their differentiable subgraphs, and where constants go."""

import re

import numpy as np
import pytest
from gradient_cases import Library
from helpers import assert_close, assert_equal, randn
from random_functions import SHAPE, mixed_function
from trained_models import lstm_cell

import dsgraph as dg


def variable(value):
    return dg.tensor(value, requires_grad=True)


def count(kind, graph):
    return len(re.findall(rf"\b{kind}\b", str(graph)))


def only_subgraph(function, *args, **options):
    (subgraph,) = dg.trace(function, *args).differentiable_subgraphs(**options)
    return subgraph


def items(tensors):
    return [tensor.item() for tensor in tensors]


def test_forward_returns_just_what_backward_needs():
    a, b = variable(2.0), variable(3.0)
    subgraph = only_subgraph(lambda a, b: a * b * a + b, a, b)
    y, *saved = subgraph.forward(a.detach(), b.detach())
    assert (y.item(), sorted(items(saved))) == (15, [2, 3, 6])
    assert items(subgraph.backward(dg.tensor(1.0), *saved)) == [12, 5]

    (y,) = subgraph(a, b)
    assert [node.name() for node in dg.autograd.execution_order(y)] == [
        "GraphBackward",
        *["AccumulateGrad"] * 2,
    ]
    assert items(dg.autograd.grad(y, [a, b])) == [12, 5]


def test_an_input_that_needs_no_gradient_costs_no_op():
    def function(a, b):
        d = b * b + b
        return d, (d + a) * a + b

    a, b = variable(2.0), dg.tensor(3.0)
    subgraph = only_subgraph(function, a, b)
    d, e = dg.trace(function, a, b)(a, b)
    assert (d.item(), e.item(), d.requires_grad) == (12, 31, False)
    assert items(dg.autograd.grad(e, a)) == [16]
    assert (count("mul", subgraph.backward), len(subgraph.backward), count("output", subgraph.backward)) == (
        2,
        3,
        1,
    )


def test_the_threshold_counts_ops_and_not_constants():
    x = variable([1.0, 2.0])
    assert dg.trace(lambda x: x * 2, x).differentiable_subgraphs() == []
    assert only_subgraph(lambda x: x * 2, x, threshold=1).num_inputs == 1
    assert len(only_subgraph(lambda x: x.sigmoid().sigmoid(), x).forward) == 2
    assert dg.trace(lambda x: x.sigmoid().sigmoid(), x).differentiable_subgraphs(3) == []


def test_an_lstm_cell_is_one_subgraph_with_tensor_inputs():
    def cell(x, hidden, state, from_input, from_state, bias):
        return lstm_cell(x @ from_input.T + hidden @ from_state.T + bias, state)

    inputs = [randn(*shape).requires_grad_() for shape in [(2, 3), (2, 4), (2, 4), (16, 3), (16, 4), (16,)]]
    assert only_subgraph(cell, *inputs).num_inputs == 6


def test_an_op_with_no_derivative_splits_only_what_depends_on_it():
    def gated(x):
        y = (x * 2 + 1).sin()
        return dg.where(y > 0, y * 2, y + 1)

    def unrelated(x):
        y = x.sin()
        return x > 0, x.argmax(), y.cos()

    x = variable([1.0, 2.0])
    assert [subgraph.num_inputs for subgraph in dg.trace(gated, x).differentiable_subgraphs()] == [1, 2]
    assert len(only_subgraph(unrelated, x).forward) == 2
    assert len(dg.trace(lambda x: (y := x.sin().sin()) * y.detach().cos(), x).differentiable_subgraphs()) == 2


def test_constants_fold_on_both_sides_of_the_boundary():
    c, x = randn(3), randn(3).requires_grad_()
    graph = dg.trace(lambda x: (x * 1) * (c * c), x)
    constants = count("constant", graph)
    (subgraph,) = graph.differentiable_subgraphs()
    assert count("constant", graph) == constants > 0 and subgraph.num_inputs == 1
    for part in (subgraph.forward, subgraph.backward, graph.optimize()):
        assert (len(part), count("mul", part), count("constant", part)) == (1, 1, 1)
    (y,) = subgraph.forward(x.detach())
    assert_equal([y, *subgraph.backward(dg.ones(3))], [x.detach() * (c * c), c * c])


def test_parameters_are_never_constants():
    layer, x = dg.nn.Linear(3, 2), randn(4, 3)
    graph = dg.trace(layer, x).optimize()
    assert count("constant", graph) == 0
    with dg.no_grad():
        layer.weight.mul_(2)
    assert_close(graph(x), layer(x))
    weights = [layer.weight, layer.bias]
    assert_close(dg.autograd.grad(graph(x).sum(), weights), dg.autograd.grad(layer(x).sum(), weights))


def test_a_graph_checks_its_arguments():
    graph = dg.trace(lambda xs, scale: {"y": xs[0] * scale}, [randn(2)], 3)
    assert graph([dg.ones(4)[::2]], 3)["y"].tolist() == [3, 3]
    with pytest.raises(ValueError, match=r"args\[0\]\[0\] is .*\(3,\)"):
        graph([randn(3)], 3)
    with pytest.raises(ValueError, match="traced with, 3"):
        graph([randn(2)], 4)
    with pytest.raises(dg.CaptureError, match="cannot trace"):
        dg.trace(lambda x: x.numpy().sum(), randn(2))


def test_traces_of_random_functions_give_eagers_gradients(seeds):
    library, total = Library(is_ours=True), 0
    for seed in seeds:
        function = mixed_function(seed)
        inputs = [variable(x) for x in np.random.uniform(-1, 1, (3, *SHAPE))]
        graph = dg.trace(lambda *xs, function=function: function(library, *xs), *inputs)
        total += len(graph.differentiable_subgraphs())
        expected = function(library, *inputs)
        for found in (graph(*inputs), graph.optimize()(*inputs)):
            assert_close(found, expected)
            roots = [sum((y * y).sum() for y in (*ys, *inputs)) for ys in (found, expected)]
            assert_close(*(dg.autograd.grad(root, inputs, retain_graph=True) for root in roots))
    assert total > len(seeds)


@pytest.mark.parametrize("columns", [2, 3])
@pytest.mark.parametrize("starts_transposed", [False, True])
def test_a_trace_reads_a_weight_that_is_rebound_in_another_order(columns, starts_transposed):
    values = dg.arange(2.0 * columns)
    forms = [values.reshape(2, columns), values.reshape(columns, 2).T]
    before, after = reversed(forms) if starts_transposed else forms
    weight, x = dg.nn.Parameter(before), dg.arange(float(columns))
    graph = dg.trace(lambda x: x * weight, x)
    weight.data = after
    assert graph(x).tolist() == (x * after).tolist()
    assert dg.autograd.grad(graph(x).sum(), weight)[0].tolist() == [x.tolist()] * 2
