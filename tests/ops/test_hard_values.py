"""Products and norms on hard values: flat, sparse, cancelling and nearly overflowing.

Every case of the op harness on floats of one dtype runs on each kind, with its usual number of ulps.
"""

import math
import pickle

import pytest
import torch
import torch.nn.functional as TF
from helpers import as_ours, as_torch, assert_close, assert_equal, counts
from op_cases import CASES
from test_ops import WIDEST, Sample, device, run_sample  # noqa: F401

import dsgraph as dg
from dsgraph.nn import functional as F

PRODUCTS, NORMS = ("matmul", "conv2d", "attention"), ("layer_norm", "rms_norm", "group_norm")
OFFSET = 30


def flat(op, values, position):
    return torch.full_like(values, -7e8 if op in NORMS and values.dtype is not torch.float16 else 0.75)


def sparse(op, values, position):
    """The first operand also has a long run of zeros."""
    values = values.abs() * (torch.rand(values.shape) < 0.1)
    if position == 0:
        values[..., : values.shape[-1] * 2 // 3] = 0
    return values


def cancelling(op, values, position):
    """A large mean, under small differences or under weights of both signs."""
    if position == 0:
        return values + (3 if op == "attention" else OFFSET)
    return values.sign()


def nearly_overflowing(op, values, position):
    """Sums of squares, or of products, come near the dtype's largest number, or pass float16's."""
    if position != (2 if op == "attention" else 0):
        return values
    if values.dtype is torch.float16:
        return values * (5000 if op != "matmul" and op != "conv2d" else 50)
    largest = torch.finfo(values.dtype).max
    return values * (math.sqrt(largest) / 1e3 if op in NORMS else largest / 1e6)


KINDS = [flat, sparse, cancelling, nearly_overflowing]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("op", PRODUCTS + NORMS)
def test_op(op, kind, device, request):  # noqa: F811
    """But for the widest instruction set, the cases take turns."""
    is_whole = request.node.callspec.params["device"] == WIDEST or request.config.getoption("--long")
    for position, case in enumerate(CASES[op]):
        is_of_floats = not any(map(callable, case.operands[:2]))
        if is_of_floats and (is_whole or (position + KINDS.index(kind)) % len(KINDS) == 0):
            for name in ("float32", ("float16", "bfloat16", "float64")[position % 3]):
                sample = Sample(op, case, getattr(torch, name), False, reshape=kind)
                if kind is cancelling and op in NORMS:  # the mean is one of the terms
                    sample.scale = sample.expected.abs() + OFFSET
                run_sample(sample, "channels_last" if position % 2 else "row_major", device)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("value", [0.7, -7e8, 3.3e30])
def test_norms_of_equal_values_are_zero_and_have_eagers_gradients(value, dtype, layout, device):  # noqa: F811
    x = as_ours(torch.full((2, 6, 9, 77), value, dtype=dtype).contiguous(memory_format=layout)).to(device)
    for norm in (
        lambda x: F.layer_norm(x, (77,), eps=1e-12),
        lambda x: F.group_norm(x, 2, eps=1e-12),
        lambda x: F.batch_norm(x, None, None, training=True, eps=1e-12),
    ):
        result, given = norm(x.requires_grad_()), torch.randn(2, 6, 9, 77, dtype=dtype)
        assert not result.any()
        gradient = as_torch(dg.autograd.grad(result, x, as_ours(given).to(device))[0])
        assert_close(gradient.std(), given.std() * 1e6, rtol=0.02, atol=0)  # the slope is rsqrt(eps)


# ---- Half types round once ----


def one(value, rank, dtype):
    return torch.full((1,) * rank, value, dtype=dtype)


@pytest.mark.parametrize(
    ("dtype", "factor", "bias", "exact"), [(torch.float16, 320, -64000, 38400), (torch.bfloat16, 19, -360, 1)]
)
@pytest.mark.parametrize("channels", [1, 2])
def test_a_bias_is_added_before_rounding(dtype, factor, bias, exact, channels, device):  # noqa: F811
    """The product alone overflows float16, or needs more bits than bfloat16 has."""
    x, bias = torch.eye(channels, dtype=dtype) * factor, torch.full((channels,), bias, dtype=dtype)
    for function, operand in ((F.linear, x), (F.conv2d, x[..., None, None])):
        graphed = dg.Graphed(function, strict=True)
        for _ in range(2):
            result = graphed(*(as_ours(each).to(device) for each in (operand, operand, bias)))
            assert result.dtype is as_ours(x).dtype and result.flatten()[0].item() == exact


@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.baddbmm(x, x, x.mT, beta=0, alpha=1 / 64),
        lambda x: torch.baddbmm(x, x, x.mT, beta=-400),
        lambda x: torch.addmm(x[0], x[0], x[0], alpha=0.125, beta=2),
        lambda x: TF.linear(x[0], x[0], x[0, 0] * -200),
    ],
)
def test_torchs_products_do_not_overflow_before_alpha_and_the_bias(function, place):
    graphed = dg.Graphed(function, strict=True)
    for value in (1, 200, 208):
        x = torch.full((1, 2, 2), value, dtype=torch.float16)
        assert_close(graphed(x.to(place)).cpu(), function(x.float()).half(), rtol=2e-3, atol=0)
    assert counts(graphed) == (1, 2, 0)


def test_gradients_through_a_widened_product(device):  # noqa: F811
    for ours, theirs, shapes in (
        (F.linear, TF.linear, [(5, 8), (3, 8), (3,)]),
        (F.conv2d, TF.conv2d, [(2, 4, 5, 5), (3, 4, 3, 3), (3,)]),
    ):
        operands = [torch.randint(-2, 3, shape).half() for shape in shapes]
        variables = [as_ours(x).to(device).requires_grad_() for x in operands]
        wide = [x.float().requires_grad_() for x in operands]
        expected = [x.half() for x in torch.autograd.grad(theirs(*wide).sum(), wide)]
        for function in (ours, *[dg.Graphed(ours, differentiable=True, strict=True)] * 2):
            assert_equal(dg.autograd.grad(function(*variables).sum(), variables), expected)


# ---- Winograd's method ----


def convolved(x, weight):
    return as_torch(F.conv2d(as_ours(x), as_ours(weight), padding=1))


def masks(shape):
    """From a few dots to blobs, in all channels or in each by itself."""
    for channels in (1, shape[1]):
        for share in (0.002, 0.05, 0.5):
            dots = (torch.rand(shape[0], channels, *shape[2:]) < share).float()
            yield dots.expand(shape)
            yield 1 - TF.max_pool2d(dots, 5, 1, 2).expand(shape)


SHAPES = [(1, 16, 8, 8), (2, 35, 13, 18), (1, 64, 61, 50), (1, 200, 14, 14)]


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("device", [("cpu", name) for name in dg._C.instruction_sets()], indirect=True)
def test_zeros_and_signs_are_exact(shape, device):  # noqa: F811
    size = 40, shape[1], 3, 3
    for weight in (torch.ones(size), torch.rand(size), torch.rand(size) * (torch.rand(size) < 0.01)):
        for mask in masks(shape):
            x = mask * torch.randn(shape).square()
            assert_equal(
                convolved(x, weight).sign(), TF.conv2d(x.double(), weight.double(), padding=1).sign().float()
            )


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("factor", [1e-30, 1e-3, 1e3, 1e6, 1e30])
@pytest.mark.parametrize("share", [0.002, 0.3])
def test_an_error_is_bounded_by_its_own_window(shape, factor, share):
    weight = torch.randn(40, shape[1], 3, 3)
    x = torch.randn(shape) * torch.where(torch.rand(shape[0], 1, *shape[2:]) < share, factor, 1)
    error = (convolved(x, weight) - TF.conv2d(x.double(), weight.double(), padding=1)).abs()
    window = TF.max_pool2d(x.abs().amax(1, keepdim=True), 3, 1, 1)
    assert (error <= 1e-4 * window * weight.flatten(1).norm(dim=1)[:, None, None]).all()


@pytest.mark.parametrize("library", [dg, torch])
def test_winograd_can_be_switched_off(library):
    """Direct sums of small integers are exact, and the method's sixths are not."""
    x, layer = torch.randint(-9, 10, (1, 32, 12, 12)).float(), library.nn.Conv2d(32, 32, 3, bias=False).eval()
    weight = torch.randint(-9, 10, (32, 32, 3, 3)).float()
    convert = as_ours if library is dg else as_torch
    layer.load_state_dict({"weight": convert(weight)})
    exact = TF.conv2d(x.double(), weight.double()).float()
    direct = dg.Graphed(layer, winograd=False, strict=True)
    parts = dg.graph_submodules(
        library.nn.Sequential(pickle.loads(pickle.dumps(layer))), winograd=False
    ).eval()
    for graphed in (direct, pickle.loads(pickle.dumps(direct)), parts, dg.Graphed(lambda x: direct(x) + 0)):
        for _ in range(3):
            assert_equal(graphed(convert(x)), exact)
        assert dg.stats(graphed).replays == 2
    usual = dg.Graphed(layer)
    assert not torch.equal(as_torch([usual(convert(x)) for _ in range(2)][1]), exact)
