"""vjp, and the work that a stopped position does not cause."""

import re
from collections import Counter

import numpy as np
import pytest
from helpers import assert_close, assert_equal, counts, randn

import dsgraph as dg
from dsgraph.autograd import vjp
from dsgraph.nn import functional as F


def ops_of(function, *args):
    """The ops that a call runs, since a trace holds each of them."""
    names = Counter(re.findall(r"= (\w+)\(", str(dg.trace(function, *args))))
    return Counter(
        {
            name: n
            for name, n in names.items()
            if name not in ("input", "output", "view", "constant", "detach")
        }
    )


def test_tanh():
    _, (gradient,) = vjp(dg.tanh, [dg.tensor(1.0)], dg.tensor(2.0))
    assert gradient.item() == pytest.approx(0.83995, abs=1e-5)
    assert not gradient.requires_grad


def test_divide():
    def divide(mask):
        return lambda x, y, seed: vjp(dg.div, [x, y], seed, stop_gradients=mask)[1]

    args = dg.full((1, 4), 2.0), dg.ones(4), dg.ones(1, 4)
    assert_equal(divide(None)(*args), [dg.ones(1, 4), dg.full((4,), -2.0)])
    first, second = divide([False, True])(*args)
    assert_equal(first, dg.ones(1, 4))
    assert second is None
    assert ops_of(divide([False, True]), *args) == {"div": 2}
    assert ops_of(divide([True, True]), *args) == {"div": 1}


def test_a_list_input_has_a_list_mask():
    seed = randn(5)
    y, grads = vjp(dg.cat, ([randn(2), randn(3)],), seed, stop_gradients=([True, False],))
    assert y.shape == (5,) and type(grads) is tuple and type(grads[0]) is list and grads[0][0] is None
    assert_equal(grads[0][1], seed[2:])


@pytest.mark.parametrize(
    ("function", "shapes", "op", "by_mask"),
    [
        (F.linear, [(3, 4), (5, 4), (5,)], "matmul", {"TTT": 1, "TTF": 1, "FTT": 2, "TFT": 2, "FFF": 3}),
        (F.conv2d, [(1, 2, 5, 5), (3, 2, 3, 3)], "conv2d", {"TT": 1, "TF": 1, "FT": 2}),
        (F.conv2d, [(1, 2, 5, 5), (3, 2, 3, 3)], "matmul", {"TT": 0, "TF": 1, "FT": 0}),
        (
            F.scaled_dot_product_attention,
            [(1, 2, 3, 4)] * 3,
            "matmul",
            {"TTT": 0, "TTF": 2, "FTT": 3, "FFF": 5},
        ),
    ],
)
def test_composite_rules_do_only_what_is_wanted(function, shapes, op, by_mask):
    inputs = [randn(*shape) for shape in shapes]
    seed = dg.ones(function(*inputs).shape)
    for letters, expected in by_mask.items():
        mask = [letter == "T" for letter in letters]
        ops = ops_of(lambda *xs, mask=mask: vjp(function, xs, seed, stop_gradients=mask), *inputs)
        assert ops[op] == expected, letters
        assert not all(mask) or ops == ops_of(function, *inputs)


def test_nothing_is_saved_for_a_stopped_position():
    def overwrites_the_first(x, y):
        x = x * 1
        product = x * y
        x.zero_()  # only y's gradient reads it
        return product

    x, y, seed = randn(3), randn(3), dg.ones(3)
    assert_equal(vjp(overwrites_the_first, [x, y], seed, stop_gradients=[False, True])[1][0], y)
    with pytest.raises(RuntimeError, match="in place"):
        vjp(overwrites_the_first, [x, y], seed)


def test_an_absent_gradient_stays_absent():
    def both(x, y, seed):
        return vjp(lambda x, y: (x.sin(), y.exp().sin()), [x, y], (seed, None))[1]

    args = randn(3), randn(3), randn(3)
    assert both(*args)[1] is None
    assert ops_of(both, *args) == {"sin": 2, "exp": 1, "cos": 1, "mul": 1}


def test_one_tensor_in_two_positions_and_numpy_inputs():
    x = np.array([3.0, 4.0])
    assert_equal(vjp(lambda a, b: a * a * b, [x, x], np.ones(2))[1], [dg.tensor(2 * x * x), dg.tensor(x * x)])


def test_it_nests():
    def slope(x):
        return vjp(dg.sin, x, dg.ones(3))[1][0]

    x = randn(3)
    assert_close(vjp(slope, x, dg.ones(3))[1][0], -x.sin())


def test_it_can_be_traced_and_graphed():
    layer = dg.nn.Linear(4, 2).requires_grad_(False)

    def step(x, y, seed):
        return vjp(lambda x, y: layer(x * y).tanh(), [x, y], seed, stop_gradients=[False, True])

    graphed, traced = dg.Graphed(step, strict=True), dg.trace(step, randn(3, 4), randn(4), randn(3, 2))
    for _ in range(3):
        args = randn(3, 4), randn(4), randn(3, 2)
        y, (gradient, _) = step(*args)
        for found, (found_gradient, stopped) in (graphed(*args), traced(*args)):
            assert_close([found, found_gradient], [y, gradient])
            assert stopped is None
    assert counts(graphed) == (1, 2, 0)


@pytest.mark.parametrize(
    ("seed", "mask", "error", "message"),
    [
        (dg.ones(4), ([True],), ValueError, r"stop_gradients\[0\] must be a list of 2.*a list of 1"),
        (dg.ones(4), (True, False), ValueError, "stop_gradients must be a list of 1"),
        (dg.ones(4), ([1, 0],), TypeError, "must hold bools"),
        (dg.ones(1), None, ValueError, r"shape \(4,\), but its gradient has shape \(1,\)"),
        ([dg.ones(4)] * 2, None, ValueError, "output_grads must be one value"),
    ],
)
def test_a_mistake_gets_a_clear_error(seed, mask, error, message):
    with pytest.raises(error, match=message):
        vjp(dg.cat, ([dg.ones(2), dg.ones(2)],), seed, stop_gradients=mask)
