"""Ops whose backward is the user's."""

import weakref

import pytest
from helpers import assert_close

import dsgraph as dg
from dsgraph.autograd import Function


class ScaledExp(Function):
    @staticmethod
    def forward(ctx, x, scale):
        y = (x * scale).exp()
        assert not y.requires_grad
        ctx.save_for_backward(None, y)
        ctx.scale = scale
        return y

    @staticmethod
    def backward(ctx, gradient):
        nothing, y = ctx.saved_tensors
        assert nothing is None and ctx.needs_input_grad == (True, False)
        return gradient * y * ctx.scale, None


def leaf():
    return dg.tensor([0.5, 1.0], requires_grad=True)


def test_it_is_one_node_and_can_be_differentiated_twice():
    x = leaf()
    y = ScaledExp.apply(x, 3)
    assert [node.name() for node in dg.autograd.execution_order(y)] == ["ScaledExpBackward", "AccumulateGrad"]
    (first,) = dg.autograd.grad(y.sum(), x, create_graph=True)
    (second,) = dg.autograd.grad(first.sum(), x)
    assert_close([first.detach(), second], [3 * y.detach(), 9 * y.detach()])


def test_what_it_saves_is_watched_and_freed():
    y = ScaledExp.apply(leaf(), 1)
    with dg.no_grad():
        y.add_(1)
    with pytest.raises(RuntimeError, match=r"ScaledExpBackward.*in place"):
        y.sum().backward()
    node = weakref.ref(ScaledExp.apply(leaf(), 1).grad_fn)
    assert node() is None


@pytest.mark.parametrize("materializes", [True, False])
def test_several_outputs(materializes):
    arrived = []

    class Several(Function):
        @staticmethod
        def forward(x):
            return x, x * 2, x * 3, "text"

        @staticmethod
        def setup_context(ctx, inputs, output):
            ctx.mark_non_differentiable(output[2])
            ctx.set_materialize_grads(materializes)

        @staticmethod
        def backward(ctx, same, doubled, tripled, text):
            arrived.append(doubled if doubled is None else doubled.numpy().tolist())
            return -same

    x = leaf()
    same, doubled, tripled, text = Several.apply(x)
    assert (x.is_leaf, doubled.requires_grad, tripled.requires_grad, text) == (True, True, False, "text")
    same.sum().backward()
    assert arrived == [[0, 0] if materializes else None] and x.grad.numpy().tolist() == [-1, -1]


@pytest.mark.parametrize(
    ("forward", "backward", "error", "message"),
    [
        (lambda ctx, x: x * 1, lambda ctx, g: (g, g), ValueError, "2 gradients for 1 inputs"),
        (lambda ctx, x: x * 1, lambda ctx, g: dg.ones(3), ValueError, "shape"),
        (lambda ctx, x: x * 1, lambda ctx, g: "text", TypeError, "str"),
        (lambda ctx, x: x.mul_(2), lambda ctx, g: g, RuntimeError, "clone it first"),
        (lambda ctx, x: ctx.save_for_backward(3), None, TypeError, "expected tensors"),
    ],
)
def test_a_mistake_gets_a_clear_error(forward, backward, error, message):
    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    with pytest.raises(error, match=message):
        type("Wrong", (Function,), methods).apply(leaf() * 1).sum().backward()


class Reversal(Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, grad):
        return -grad


class Twice(Function):
    @staticmethod
    def forward(ctx, x):
        y = x * 2
        return y, y[:]

    @staticmethod
    def backward(ctx, first, second):
        return (first + second) * 2


@pytest.mark.parametrize("pick", [lambda h: h, lambda h: h[:]])
def test_an_output_that_is_its_input_is_refused_after_a_write_to_that(pick):
    x = dg.ones(2).requires_grad_()
    h = (x * 1).mul_(3)
    y = Reversal.apply(pick(h))
    assert dg.autograd.grad(y.sum(), x, retain_graph=True)[0].tolist() == [-3, -3]
    part = y[:1]
    h.mul_(2)
    for outdated in y, part:
        with pytest.raises(RuntimeError, match="shares memory"):
            outdated.sum()
        assert "6." in repr(outdated)
    assert dg.autograd.grad(h.sum(), x)[0].tolist() == [6, 6]


def test_outputs_that_share_memory_are_refused_after_a_write_to_either():
    x = dg.ones(2).requires_grad_()
    first, second = Twice.apply(x)
    with pytest.raises(RuntimeError, match="cannot follow"):
        second.mul_(3)
    first.mul_(3)
    with pytest.raises(RuntimeError, match="shares memory"):
        second.sum()
    assert dg.autograd.grad(first.sum(), x)[0].tolist() == [6, 6]
