"""Graphed(differentiable=True)."""

import copy
import functools
import gc
import threading

import numpy as np
import pytest
import simulator
import trained_models
from gradient_cases import Library
from helpers import assert_close, assert_equal, counts
from random_functions import SHAPE, mixed_function

import dsgraph as dg

each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])


def trainable(target, **options):
    return dg.Graphed(target, differentiable=True, **{"strict": True} | options)


def randn(*shape, device="cpu"):
    return dg.tensor(np.random.standard_normal(shape), dtype=dg.float32, device=device, requires_grad=True)


def mlp(device="cpu"):
    return dg.nn.Sequential(dg.nn.Linear(4, 8), dg.nn.SiLU(), dg.nn.Linear(8, 2)).to(device)


def gradients(outputs, inputs):
    return dg.autograd.grad(sum((y * y).sum() for y in outputs), inputs, allow_unused=True)


def check_random_function(seed, device):
    function = functools.partial(mixed_function(seed), Library(is_ours=True, device=device))
    graphed, wanted = trainable(function), [seed % 3 != 0, True, seed % 2 == 0]
    for _ in range(2):
        arrays = np.random.uniform(-1, 1, (3, *SHAPE))
        inputs = [
            dg.tensor(x, device=device, requires_grad=flag) for x, flag in zip(arrays, wanted, strict=True)
        ]
        found, expected = graphed(*inputs), function(*inputs)
    assert counts(graphed) == (1, 1, 0), seed
    assert_close(found, expected)
    assert [y.requires_grad for y in found] == [y.requires_grad for y in expected], seed
    variables, used = [x for x in inputs if x.requires_grad], slice(seed % 3, None)
    assert_close(*(gradients([*ys[used], *variables], variables) for ys in (found, expected)))


def test_random_functions_give_eagers_gradients(seeds):
    for seed in seeds:
        check_random_function(seed, "cpu")


@pytest.mark.cuda
def test_random_functions_on_cuda(seeds):
    for seed in seeds[::75]:
        check_random_function(seed, "cuda")


@each_device
def test_saved_values_outlive_other_calls_eviction_and_the_wrapper(device):
    model = mlp(device)
    graphed, inputs = trainable(model, max_programs=1), [randn(n, 4, device=device) for n in (3, 3, 3, 5, 5)]
    outputs = [graphed(x) for x in inputs]
    assert counts(graphed) == (2, 3, 0) and dg.stats(graphed).programs == 1
    assert [node.name() for node in dg.autograd.execution_order(outputs[1])] == [
        "GraphBackward",
        *["AccumulateGrad"] * 5,
    ]
    dg.reset(graphed)
    del graphed
    gc.collect()
    variables = [*inputs, *model.parameters()]
    assert_close(gradients(outputs, variables), gradients(map(model, inputs), variables))


@each_device
def test_gradients_accumulate_and_are_never_overwritten(device):
    model = mlp(device)
    plain, graphed, held, expected = copy.deepcopy(model), trainable(model), [], []
    for _ in range(4):
        x = randn(3, 4, device=device)
        for target, kept in ((graphed, held), (plain, expected)):
            target(x).sum().backward()
            kept.append(x.grad)
            x.grad = None
    assert_close(
        [*held, *(w.grad for w in model.parameters())], [*expected, *(w.grad for w in plain.parameters())]
    )
    assert counts(graphed) == (1, 3, 0)


@pytest.mark.cuda
@pytest.mark.simulated
def test_a_training_step_is_two_graph_launches():

    graphed, x, seed = trainable(mlp("cuda")), randn(3, 4, device="cuda"), dg.ones(3, 2, device="cuda")
    for _ in range(5):
        before = simulator.counts()["graph_launches"]
        dg.autograd.grad(graphed(x), x, seed)
    assert simulator.counts()["graph_launches"] - before == 2


def test_it_follows_grad_mode_and_frozen_weights():
    model, x = mlp(), randn(3, 4).detach()
    graphed = trainable(model)
    for _ in range(2):
        with dg.no_grad():
            assert not graphed(x).requires_grad
        assert graphed(x).requires_grad
    model[0].requires_grad_(False)
    for _ in range(2):
        graphed(x).sum().backward()
    assert [weight.grad is None for weight in model.parameters()] == [True, True, False, False]
    assert counts(graphed) == (3, 3, 0)


def test_batch_norm_tied_weights_and_hooks_on_weights():
    model = dg.nn.Sequential(
        *(layer for _ in range(2) for layer in (dg.nn.Conv2d(2, 2, 1), dg.nn.BatchNorm2d(2), dg.nn.SiLU()))
    )
    model[3].weight = model[0].weight
    plain, graphed = copy.deepcopy(model), trainable(model)
    for step in range(4):
        x = randn(3, 2, 4, 4)
        for target in (graphed, plain):
            if step == 2:
                target[1].bias.register_hook(lambda gradient: gradient * 3)
            target(x)[0].sum().backward()
    assert_close(
        *([*m.state_dict().values(), *(w.grad for w in m.parameters())] for m in (model, plain)),
        rtol=1e-4,
        atol=1e-4,
    )
    assert dg.stats(graphed).replays >= 2


def test_a_state_is_fed_back_through_many_replays():
    layer = dg.nn.Linear(4, 16)

    def step(hidden, cell):
        return trained_models.lstm_cell(layer(hidden), cell)

    graphed, start, found = trainable(step), (randn(2, 4), randn(2, 4)), []
    for target in (graphed, step):
        state = start
        for _ in range(6):
            state = target(*state)
        found.append(gradients(state[:1], [*start, *layer.parameters()]))
    assert_close(*found)
    assert counts(graphed) == (1, 5, 0)


def test_threads_train_through_one_wrapper():
    model, inputs, found = mlp(), [randn(3, 4) for _ in range(4)], {}
    graphed = trainable(model)

    def work(x):
        found[id(x)] = [gradients([graphed(x)], [x])[0] for _ in range(50)]

    threads = [threading.Thread(target=work, args=(x,)) for x in inputs]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for x in inputs:
        assert_close(found[id(x)], gradients([model(x)], [x]) * 50)


def test_a_replay_has_eagers_errors_and_refuses_create_graph():
    model, x = mlp(), randn(3, 4)
    graphed = trainable(model)
    graphed(x)
    total = graphed(x).sum()
    with pytest.raises(RuntimeError, match="create_graph cannot pass through a replayed graph"):
        dg.autograd.grad(total, x, create_graph=True)
    assert_equal(dg.autograd.grad(total, x, retain_graph=True), dg.autograd.grad(total, x))
    with pytest.raises(RuntimeError, match="retain_graph"):
        total.backward()
    total = graphed(x).sum()
    with dg.no_grad():
        model[2].weight.add_(1)
    with pytest.raises(RuntimeError, match="in place"):
        total.backward()


class Doubling(dg.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 1)
    backward = staticmethod(lambda ctx, gradient: gradient * 2)


def hooked(x, y):
    middle = x * y
    middle.register_hook(lambda gradient: gradient * 2)
    return middle.sin()


def written_without_grad(x, y):
    middle = x + y
    with dg.no_grad():
        middle.mul_(2)
    return middle.sin()


@pytest.mark.parametrize(
    ("function", "overlaps", "reason"),
    [
        (hooked, False, "hooks"),
        (lambda x, y: Doubling.apply(x) * y, False, "autograd"),
        (written_without_grad, False, "autograd"),
        (lambda x, y: dg.cat([x[:0], y.detach()]), False, "autograd"),
        (lambda x, y: x * y, True, "overlap"),
    ],
)
def test_what_a_replay_would_lose_declines(function, overlaps, reason):
    graphed, base = trainable(function, strict=False), randn(6)
    args = (base[:3], base[1:4] if overlaps else base[3:])
    with pytest.warns(dg.EagerWarning) as caught:
        for _ in range(3):
            assert_equal(
                *(dg.autograd.grad(f(*args).sum(), base, retain_graph=True) for f in (graphed, function))
            )
    assert [warning.message.reason for warning in caught] == [reason]


def test_a_convolutional_network_learns_digits_with_eagers_losses():
    images, labels = trained_models.digits()
    one_hot, held_out = np.eye(10, dtype=np.float32)[labels], slice(1440, None)
    batches = [(dg.tensor(images[i : i + 32]), dg.tensor(one_hot[i : i + 32])) for i in range(0, 1440, 32)]
    model = trained_models.digit_classifier(dg)
    plain, graphed, curves = copy.deepcopy(model), trainable(model), []
    for target in (graphed, plain):
        weights = list(target.parameters())
        steps = (trained_models.training_step(dg, target, weights, batch, 0.15) for batch in batches * 15)
        curves.append(np.array([loss.item() for loss in steps]))
    assert counts(graphed) == (1, len(curves[0]) - 1, 0)
    # Rounding differences grow once they flip a ReLU, so whole runs are compared by the epoch.
    np.testing.assert_allclose(*(curve.reshape(15, -1).mean(1) for curve in curves), rtol=0.05)
    # Single steps are compared from equal weights.
    start = trained_models.digit_classifier(dg)
    graphed = trainable(start)
    for batch in batches:
        plain = copy.deepcopy(start)
        losses = [
            trained_models.training_step(dg, x, list(x.parameters()), batch, 0.15) for x in (graphed, plain)
        ]
        assert_close(
            *(
                [loss.detach(), *(w.detach() for w in x.parameters())]
                for loss, x in zip(losses, (start, plain), strict=True)
            )
        )
    assert (model.scores(dg.tensor(images[held_out])).argmax(1).numpy() == labels[held_out]).mean() > 0.95


def test_a_result_that_feeds_another_never_shows_a_partial_gradient():
    def function(x):
        h = (x * 2).reshape(1, 2)
        return h, (h * h).sum(), x * 5

    graphed, x = trainable(function), dg.ones(2).requires_grad_()
    graphed(x)
    h, loss, other = graphed(x)
    with pytest.raises(RuntimeError, match="from another"):
        dg.autograd.grad(loss + h.sum(), h)
    with h.register_hook(lambda grad: grad * 0), pytest.raises(RuntimeError, match="from another"):
        loss.backward()
    assert x.grad is None
    h.register_hook(lambda grad: grad * 10)
    assert dg.autograd.grad((h + other).sum(), x, retain_graph=True)[0].tolist() == [25, 25]
    h, loss, other = graphed(x)
    loss.register_hook(lambda grad: grad * 10)
    assert dg.autograd.grad(loss + h.sum(), x)[0].tolist() == [82, 82]


@pytest.mark.parametrize("of_argument", [False, True])
@pytest.mark.parametrize("detaches", [False, True])
def test_views_among_results_follow_a_write_that_gives_them_a_history(of_argument, detaches):
    def function(given):
        whole = given if of_argument else given * 2
        return whole, (whole.detach() if detaches else whole)[:2]

    graphed = trainable(function)
    for _ in range(3):
        x = dg.ones(3).requires_grad_()
        whole, part = graphed(dg.zeros(3))
        part.add_(x[:2])
        (whole + x).sum().backward()
        assert x.grad.tolist() == ([1, 1, 1] if detaches else [2, 2, 1])
    assert dg.stats(graphed).replays == 2


@pytest.mark.parametrize("is_leaf", [lambda x: x.is_leaf, lambda x: x.grad_fn is None])
def test_a_branch_on_where_an_argument_came_from_declines(is_leaf):
    graphed, x = trainable(lambda x: x * (2 if is_leaf(x) else 3), strict=False), dg.ones(1).requires_grad_()
    with pytest.warns(dg.EagerWarning, match="is_leaf"):
        assert graphed(x).item() == 2
    assert graphed(x * 1).item() == 3
