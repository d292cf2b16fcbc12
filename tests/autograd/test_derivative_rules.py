"""Every derivative rule: against finite differences, against torch, and eager against graphed."""

import functools
import itertools

import numpy as np
import pytest
import torch
from gradient_cases import CASES, TORCH, Library
from helpers import as_torch, assert_close, assert_equal, counts

import dsgraph as dg
from dsgraph import _C

OURS = Library(is_ours=True)
each_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


def leaves(m, arrays, wanted=None, dtype="float64"):
    wanted = wanted or [True] * len(arrays)
    options = {"dtype": getattr(m, dtype), "device": m.device}
    return [m.tensor(x, requires_grad=flag, **options) for x, flag in zip(arrays, wanted, strict=True)]


def gradients(m, function, inputs, seed, **options):
    """Zeros stand for an absent one."""
    y, wanted = function(*inputs), [x for x in inputs if x.requires_grad]
    cotangent = m.tensor(seed, dtype=y.dtype, device=m.device)
    found = (
        m.autograd.grad(y, wanted, cotangent, allow_unused=True, **options)
        if y.requires_grad
        else [None] * len(wanted)
    )
    return [x.detach() * 0 if g is None else g for x, g in zip(wanted, found, strict=True)]


def problem(case):
    arrays = case.arrays()
    return arrays, np.random.uniform(-1, 1, case.function(TORCH, *leaves(TORCH, arrays)).shape)


def assert_matches_differences(function, arrays):
    """For a function from tensors to a single value."""
    inputs = leaves(OURS, arrays)
    for array, gradient in zip(arrays, gradients(OURS, function, inputs, 1.0), strict=True):
        expected = np.empty(array.shape)
        for index in np.ndindex(array.shape):
            values, centre = [], array[index]
            for step in (1e-6, -1e-6):
                array[index] = centre + step
                values.append(function(*leaves(OURS, arrays)).item())
            array[index] = centre
            expected[index] = (values[0] - values[1]) / 2e-6
        np.testing.assert_allclose(gradient.numpy(), expected, rtol=1e-6, atol=1e-7)


def test_every_op_with_a_derivative_has_a_case():
    without = set("argmax argmax_pool2d eq ne lt le gt ge bitwise_and bitwise_or bitwise_xor".split())
    assert set(_C.op_names()) - without == {name.partition("-")[0] for name in CASES} - {"view", "update"}


@each_case
def test_first_and_second_derivatives_match_finite_differences(case):
    arrays, seed = problem(case)
    weights = [np.random.uniform(-1, 1, x.shape) for x in arrays]

    def value(*inputs):
        return (case.function(OURS, *inputs) * seed).sum()

    def slope(*inputs):
        # The sine makes the gradient that arrives depend on the inputs too.
        found = gradients(OURS, lambda *xs: case.function(OURS, *xs).sin(), inputs, seed, create_graph=True)
        return sum((g * w).sum() for g, w in zip(found, weights, strict=True))

    assert_matches_differences(value, arrays)
    assert_matches_differences(slope, arrays)


@each_case
def test_it_agrees_with_torch_under_every_mask(case):
    arrays, seed = problem(case)
    ours, theirs = (functools.partial(case.function, m) for m in (OURS, TORCH))
    for wanted in list(itertools.product((False, True), repeat=len(arrays)))[1:]:
        expected = gradients(TORCH, theirs, leaves(TORCH, arrays, wanted), seed)
        assert_close(gradients(OURS, ours, leaves(OURS, arrays, wanted), seed), expected)

        _, found = dg.autograd.vjp(ours, arrays, seed, stop_gradients=[not flag for flag in wanted])
        assert all(g is None for g, flag in zip(found, wanted, strict=True) if not flag)
        assert_close(list(itertools.compress(found, wanted)), expected)

        inputs = leaves(OURS, arrays, wanted)
        assert_close(gradients(OURS, dg.trace(ours, *inputs), inputs, seed), expected)


def check_precision(case, device, dtype, error, graphs):
    arrays, seed = problem(case)
    m = Library(is_ours=True, device=device)
    inputs = leaves(m, arrays, dtype=dtype)
    seed = torch.tensor(seed).to(getattr(torch, dtype)).double().numpy()
    exact = leaves(TORCH, [as_torch(x.detach()).double().numpy() for x in inputs])
    expected = gradients(TORCH, functools.partial(case.function, TORCH), exact, seed)
    function = functools.partial(case.function, m)
    if graphs:
        function = dg.Graphed(function, differentiable=True, strict=True)
        function(*inputs)
    for x, found, wanted in zip(inputs, gradients(m, function, inputs, seed), expected, strict=True):
        assert (found.dtype, found.device) == (x.dtype, x.device)
        assert_close(as_torch(found).double(), wanted, rtol=error, atol=error)
    assert not graphs or counts(function) == (1, 1, 0)


FILLED = {name: case for name, case in CASES.items() if all(map(all, case.shapes))}


@pytest.mark.parametrize("case", FILLED.values(), ids=FILLED)
def test_graphed_float32(case):
    check_precision(case, "cpu", "float32", 2e-5, graphs=True)


HALF = """tanh gelu mean softmax layer_norm matmul-linear conv2d-strided max_pool2d bilinear
    attention-mask""".split()


@pytest.mark.parametrize(("dtype", "error"), [("float16", 4e-3), ("bfloat16", 3e-2)])
@pytest.mark.parametrize("name", HALF)
def test_half_precision(name, dtype, error):
    check_precision(CASES[name], "cpu", dtype, error, graphs=False)


def pytest_generate_tests(metafunc):
    """Each new kernel costs the simulator a compilation, so by default it gets a case for each family."""
    if "cuda_case" in metafunc.fixturenames:
        few = """gelu amax cumsum group_norm update gather-embedding conv2d-same conv2d-strided max_pool2d
            avg_pool2d bilinear attention-causal"""
        metafunc.parametrize("cuda_case", FILLED if metafunc.config.getoption("--long") else few.split())
        metafunc.parametrize("graphs", [False, True] if metafunc.config.getoption("--long") else [True])


@pytest.mark.cuda
def test_on_cuda(cuda_case, graphs):
    check_precision(CASES[cuda_case], "cuda", "float32", 2e-5, graphs)


KINKS = [0.0, -0.0, 1.0, -1.0, 3.0, -3.0, np.inf, -np.inf, np.nan]


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: x.relu(),
        lambda m, x: x.abs(),
        lambda m, x: x.clamp(-1, 1),
        lambda m, x: x.maximum(m.constant(1.0)) + x.minimum(x),
        lambda m, x: x[:6] ** m.constant(0.0) + m.constant(0.0) ** x[:6].abs(),
        lambda m, x: m.stack([x[:6], x[:6].abs()]).amax(0),
        lambda m, x: m.F.max_pool2d(x[:8].abs().reshape(1, 1, 4, 2), (1, 2)),
        lambda m, x: m.F.embedding(m.constant([0, 2, 2]), x.reshape(3, 3), padding_idx=-1),
    ],
)
def test_ties_and_kinks_go_as_in_torch(function):
    found = []
    for m in (OURS, TORCH):
        (x,) = leaves(m, [np.array(KINKS)])
        function(m, x).sum().backward()
        found.append(x.grad)
    assert_equal(*found)


def test_a_gradient_has_its_own_tensors_dtype():
    narrow, wide = (
        dg.tensor([1.0, 2.0], dtype=dtype, requires_grad=True) for dtype in (dg.float16, dg.float64)
    )
    (dg.cat([narrow * wide, narrow]).sum(dtype=dg.float32) + narrow.to(dg.int64).sum()).backward()
    assert_equal((narrow.grad, wide.grad), (torch.tensor([2, 3]).half(), torch.tensor([1, 2]).double()))
