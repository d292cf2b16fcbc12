"""Backward passes as users meet them: hooks, modes, writes, mistakes, and memory."""

import copy
import gc
import pickle
import threading
import weakref

import numpy as np
import pytest
from gradient_cases import TORCH, Library
from helpers import assert_close
from random_functions import SHAPE, mixed_function

import dsgraph as dg

OURS = Library(is_ours=True)


def leaf(*values):
    return dg.tensor(values or [1.0, 2.0], requires_grad=True)


def values(tensor):
    return tensor.numpy().tolist()


def test_gradients_accumulate_in_memory_of_their_own():
    x, y, seed = leaf(), leaf(), dg.ones(2)
    (x + y).backward(seed)
    (x * 3).backward(seed)
    assert (values(x.grad), values(y.grad), values(seed)) == ([4, 4], [1, 1], [1, 1])
    assert not x.grad.requires_grad
    x.grad = None
    x.sum().backward()
    x.grad[0] = 5
    assert values(x.grad) == [5, 1]


def test_grad_leaves_the_leaves_alone():
    x, unused = leaf(), leaf()
    middle = x * x
    found = dg.autograd.grad((middle * 3).sum(), [middle, x, unused, x], allow_unused=True)
    assert [g if g is None else values(g) for g in found] == [[3, 3], [6, 12], None, [6, 12]]
    assert x.grad is None
    with pytest.raises(RuntimeError, match="no gradient reaches input 0"):
        dg.autograd.grad(x.sum(), unused)


def test_create_graph_gives_higher_derivatives():
    x = dg.tensor(2.0, requires_grad=True)
    y, found = x * x * x * x, []
    for _ in range(4):
        (y,) = dg.autograd.grad(y, x, create_graph=True)
        found.append(y.item())
    assert found == [32, 48, 48, 24]


def test_hooks_see_and_replace_gradients_in_turn():
    x, seen = leaf(), []
    y = x * 2
    y.grad_fn.register_hook(lambda sent, arrived: seen.append((values(sent[0]), sent[1], values(arrived[0]))))
    y.grad_fn.register_hook(lambda sent, arrived: (sent[0] + 1, None))
    y.grad_fn.register_prehook(lambda arrived: (arrived[0] * 5,))
    y.register_hook(lambda gradient: gradient + 2)
    y.register_hook(lambda gradient: gradient * 100).remove()
    x.register_hook(lambda gradient: -gradient)
    y.sum().backward()
    assert seen == [([30, 30], None, [15, 15])]
    assert values(x.grad) == [-31, -31]


def test_an_exception_in_a_hook_leaves_the_engine_usable():
    x = leaf()
    y = x.exp()
    total = y.sum()
    with y.register_hook(lambda gradient: 1 / 0), pytest.raises(ZeroDivisionError):
        total.backward(retain_graph=True)
    with pytest.raises(RuntimeError, match="not in a backward pass"):
        dg.autograd.current_execution_order()
    assert x.grad is None and (x * 1).requires_grad
    total.backward()
    assert_close(x.grad, y.detach())


def twice(x):
    y = x.sin().sum()
    y.backward()
    y.backward()


def saved_input_changes(x):
    middle = x * 1
    y = middle.sin().sum()
    middle[0].add_(1)
    y.backward()


def saved_weight_changes(x):
    y = (x * x).sum()
    with dg.no_grad():
        x.mul_(2)
    y.backward()


def hooked(hook):
    def run(x):
        x.register_hook(hook)
        x.sum().backward()

    return run


def assign_grad(x):
    x.grad = dg.ones(3)


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (twice, RuntimeError, "retain_graph"),
        (saved_input_changes, RuntimeError, "SinBackward.*in place"),
        (saved_weight_changes, RuntimeError, "MulBackward.*in place"),
        (lambda x: x.add_(1), RuntimeError, "a leaf that requires grad"),
        (lambda x: x[0].zero_(), RuntimeError, "a view of a leaf"),
        (lambda x: x.__setitem__(0, 1.0), RuntimeError, "leaf that requires grad"),
        (lambda x: x.sin().backward(), RuntimeError, r"shape \(2,\) and so needs a gradient"),
        (
            lambda x: x.sin().backward(dg.ones(1)),
            ValueError,
            r"shape \(2,\), but its gradient has shape \(1,\)",
        ),
        (lambda x: dg.autograd.backward([x, x], [x]), ValueError, "2 outputs, but 1 gradients"),
        (lambda x: x.detach().sum().backward(), RuntimeError, "does not require grad"),
        (lambda x: dg.autograd.grad(x.sum(), [3]), TypeError, "input 0 must be a dsgraph tensor"),
        (lambda x: dg.tensor([1], requires_grad=True), TypeError, "float"),
        (lambda x: x.register_hook(3), TypeError, "callable"),
        (hooked(lambda gradient: gradient[:1]), ValueError, "a hook's gradient"),
        (hooked(lambda gradient: "text"), TypeError, "a hook's gradient"),
        (assign_grad, ValueError, "shape"),
        (lambda x: dg.Node(), TypeError, "cannot create"),
    ],
)
def test_a_mistake_gets_a_clear_error(mistake, error, message):
    with pytest.raises(error, match=message):
        mistake(leaf())


def test_no_grad_is_a_context_and_a_decorator_for_one_thread():
    x, elsewhere = leaf(), []

    @dg.no_grad()
    def called():
        return x * 2

    @dg.no_grad
    def generated():
        yield x * 2

    with dg.no_grad():
        thread = threading.Thread(target=lambda: elsewhere.append(x * 2))
        thread.start()
        thread.join()
        inside = x * 2
    items = generated()
    results = [inside, called(), next(items), x * 2, *elsewhere]
    assert [y.requires_grad for y in results] == [False, False, False, True, True]


def test_threads_run_their_own_passes_into_one_leaf():
    x = dg.ones(50_000, requires_grad=True)

    def work():
        for _ in range(25):
            (x * 2).sum().backward()

    threads = [threading.Thread(target=work) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert set(values(x.grad)) == {200}


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_of_a_leaf_is_another_leaf(duplicate):
    x = leaf()
    twin = duplicate(x)
    twin.sum().backward()
    assert x.grad is None and values(twin.grad) == [1, 1]


def test_random_views_and_writes_give_torchs_gradients(seeds):
    for seed in seeds:
        function, found = mixed_function(seed), []
        arrays, weights = np.random.uniform(-1, 1, (2, 3, *SHAPE))
        for m in (OURS, TORCH):
            inputs = [m.tensor(x, requires_grad=True) for x in arrays]
            total = sum((y * m.tensor(w)).sum() for y, w in zip(function(m, *inputs), weights, strict=True))
            (total + sum(inputs).sum()).backward()
            found.append([total.detach(), *(x.grad for x in inputs)])
        assert_close(*found, msg=lambda message, seed=seed: f"seed {seed}: {message}")


@pytest.mark.parametrize("step", [lambda y: y * 1, lambda y: y[:]], ids=["ops", "views"])
def test_a_million_nodes_need_no_recursion(step):
    def run():
        y = x = leaf(1.0)
        first = weakref.ref((y := step(y)).grad_fn)
        for _ in range(999_999):
            y = step(y)
        y.backward()
        del y
        outcome.extend([values(x.grad), first()])

    outcome, size = [], threading.stack_size(256 << 10)
    try:
        thread = threading.Thread(target=run)
        thread.start()
        thread.join()
    finally:
        threading.stack_size(size)
    assert outcome == [[1], None]


@pytest.mark.parametrize(
    "tie",
    [
        lambda x, y: y.register_hook(lambda gradient: y),
        lambda x, y: x.register_hook(lambda gradient: y),
        lambda x, y: y.grad_fn.register_hook(lambda sent, arrived: y),
        lambda x, y: y.grad_fn.next_functions[0][0].register_prehook(lambda arrived: y),
        lambda x, y: (y * y).sum().backward(create_graph=True),
    ],
)
def test_cycles_are_collected(tie):
    x = leaf()
    y = x.exp()
    tie(x, y)
    watched = [weakref.ref(y.grad_fn), weakref.ref(x)]
    del x, y
    gc.collect()
    assert [reference() for reference in watched] == [None, None]


def test_a_saved_result_makes_no_cycle():
    y = leaf().exp()
    node = weakref.ref(y.grad_fn)
    del y
    assert node() is None
