"""What the passes and the memory planner make of a recording, read from the program's text."""

import re

import pytest
import torch
from helpers import assert_close, assert_equal, only_program, randn

import dsgraph as dg
from dsgraph.nn import functional as F

NOT_STEPS = {"input", "constant", "view", "output"}


def steps(function, *shapes):
    """Checks a replay against eager, and names its steps, with their chains."""
    graphed = dg.Graphed(function, strict=True)
    graphed(*(randn(*shape) for shape in shapes))
    args = [randn(*shape) for shape in shapes]
    assert_close(graphed(*args), function(*args))
    lines = [
        re.findall(r"(\w+)\((?!\d)", line.split(" : ")[0]) for line in str(only_program(graphed)).splitlines()
    ]
    return [" ".join(names) for names in lines if names[0] not in NOT_STEPS]


def test_literals_fold_and_dead_code_goes():
    def function(x):
        x.exp()
        return x + (dg.arange(6.0, device=x.device).reshape(2, 3).T.reshape(6) * 2).cumsum(0)

    assert steps(function, (6,)) == ["add"]


def test_identities_and_common_subexpressions_go():
    assert steps(lambda x: (x.clone() * 1).sum() + (x / 1).to(dg.float32, copy=True).sum(), (6,)) == [
        "sum",
        "add",
    ]


def test_adding_zero_stays_because_it_changes_negative_zero():
    graphed = dg.Graphed(lambda x: 1 / (x + 0.0), strict=True)
    assert [graphed(dg.tensor(-0.0)).item() for _ in range(2)] == [float("inf")] * 2


def test_a_chain_is_one_step_and_a_shared_value_is_computed_once():
    def function(x, y):
        shared = x.tanh()
        return dg.where(shared > y, shared * y, shared - 1), shared

    assert steps(function, (4, 5), (5,)) == ["tanh", "fused gt mul sub where"]


def test_an_epilogue_is_found_behind_a_reshape():
    def function(x, weight, bias):
        return F.gelu(F.linear(x, weight, bias)) + x

    assert steps(function, (2, 3, 8), (8, 8), (8,)) == ["matmul add gelu add"]


def test_a_network_changes_layout_only_at_its_end():
    def function(x, first, second):
        y = F.silu(F.group_norm(F.conv2d(x, first), 2))
        return F.max_pool2d(F.conv2d(F.interpolate(y, scale_factor=2), second).relu(), 2)

    assert steps(function, (1, 3, 8, 8), (4, 3, 3, 3), (5, 4, 1, 1)) == [
        "conv2d",
        "group_norm silu",
        "nearest",
        "conv2d relu",
        "max_pool2d",
        "cast",
    ]


def test_writes_to_separate_parts_of_a_temporary_need_no_copy():
    def function(x):
        left, right = (x @ x).split(2, 1)
        return left.exp_() + right.neg_()

    assert steps(function, (4, 4)) == ["matmul", "fused exp neg add"]


@pytest.mark.parametrize("dtype", [dg.float32, dg.float16, dg.bfloat16, dg.uint8, dg.int32])
def test_a_long_chain_rounds_exactly_as_its_ops_do(dtype):
    def function(*xs):
        total = xs[0]
        for x in xs[1:]:
            total = dg.maximum(total * x + xs[0], x) % 100
        return total

    graphed = dg.Graphed(function, strict=True)
    for _ in range(2):
        xs = [(abs(randn(70, 33)) * 9).to(dtype) for _ in range(40)]
        assert_equal(graphed(*xs), function(*xs))


def test_an_unused_lookup_still_raises():
    graphed = dg.Graphed(lambda table, index: (table[index], index + 1)[1], strict=True)
    graphed(torch.ones(3), torch.tensor([1]))
    with pytest.raises(IndexError):
        graphed(torch.ones(3), torch.tensor([3]))


def test_temporaries_share_the_arena(device):
    def function(x):
        for _ in range(30):
            x = x.softmax(-1)
        return x

    graphed = dg.Graphed(function, strict=True)
    graphed(randn(100, 100))
    anchors = 0 if device == "cpu" else 2
    assert only_program(graphed).arena_bytes < (2.1 + anchors) * 100 * 100 * 4


def test_an_epilogue_sees_a_half_result_rounded():
    graphed = dg.Graphed(lambda a, b: (a @ b).to(dg.float32), strict=True)
    a, b = dg.tensor([[256, 1]], dtype=dg.bfloat16), dg.ones(2, 1, dtype=dg.bfloat16)
    assert [graphed(a, b).item() for _ in range(2)] == [256, 256]


def test_on_a_gpu_a_batch_norm_takes_no_launch_of_its_own(device):
    def function(x, weight, mean, variance):
        return F.batch_norm(F.conv2d(x, weight), mean, variance, mean, mean, eps=100).relu().sum()

    found = steps(function, (1, 3, 6, 6), (4, 3, 1, 1), (4,), (4,))
    assert [step.split()[0] for step in found if "rsqrt" in step] == [
        "fused" if device == "cpu" else "conv2d"
    ]
