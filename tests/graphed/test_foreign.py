"""Ops that torch runs inside a program."""

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_close, assert_equal, counts

import dsgraph as dg

pytestmark = pytest.mark.usefixtures("inference")

SEEN = []


@torch.library.custom_op("dsgraph_tests::note", mutates_args=())
def note(x: torch.Tensor) -> None:
    SEEN.append(x)


@torch.library.custom_op("dsgraph_tests::double_", mutates_args=("x",))
def double_(x: torch.Tensor) -> None:
    x.mul_(2)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x * 2).topk(2).values + 1,
        lambda x: x.T.flip(0).exp(),
        lambda x: x.clone().index_add_(0, torch.tensor([0, 0]), x[1:]),
        lambda x: torch.add(x, 1, out=torch.empty(0)),
        lambda x: F.max_pool2d(x[None], 2, return_indices=True),
        lambda x: torch.native_layer_norm(x + 1, (4,), None, None, 1e-5)[2][1:] * 2,
        lambda x: x[:1].expand(3, 4).cumprod(0),
    ],
)
def test_an_op_that_we_lack_is_one_foreign_step(function):
    graphed = dg.Graphed(function, strict=True)
    for _ in range(3):
        x = torch.randn(3, 4)
        assert_close(graphed(x), function(x))
    assert (counts(graphed), dg.stats(graphed).foreign_ops) == ((1, 2, 0), 1)


def test_custom_ops_run_once_per_call_in_order_and_may_keep_their_inputs():
    def function(x):
        y = x + 1
        torch.ops.dsgraph_tests.note(y * 1)
        torch.ops.dsgraph_tests.double_(y)
        torch.ops.dsgraph_tests.note(y * 1)
        torch.ops.dsgraph_tests.note(torch.zeros(1))
        return y

    SEEN.clear()
    graphed = dg.Graphed(function, strict=True)
    assert [graphed(torch.tensor([value])).item() for value in (1.0, 2.0, 3.0)] == [4, 6, 8]
    assert [x.item() for x in SEEN] == [2, 4, 0, 3, 6, 0, 4, 8, 0]
    assert counts(graphed) == (1, 2, 0)


def test_random_ops_draw_what_eager_draws():
    generator = torch.Generator()

    def function(x):
        torch.rand(3)  # unused, but it moves the generator
        return (
            F.dropout(x.T, 0.5)
            + torch.randn(4, 3, generator=generator)
            + x.repeat(4, 8)[:, :5].normal_().amax()
        )

    def run(target):
        torch.manual_seed(1)
        generator.manual_seed(2)
        return [*(target(torch.ones(3, 4)) for _ in range(3)), torch.get_rng_state(), generator.get_state()]

    graphed = dg.Graphed(function, strict=True)
    assert_equal(run(graphed), run(function))
    assert counts(graphed) == (1, 2, 0)


def test_a_foreign_steps_error_is_eagers_and_the_wrapper_goes_on():
    graphed = dg.Graphed(lambda x: torch.linalg.cholesky(x * 4), strict=True)
    graphed(torch.eye(2))
    with pytest.raises(torch.linalg.LinAlgError):
        graphed(-torch.eye(2))
    assert_close(graphed(torch.eye(2)), 2 * torch.eye(2))
    assert counts(graphed) == (1, 1, 1)


@torch.library.custom_op("dsgraph_tests::positives", mutates_args=())
def positives(x: torch.Tensor) -> torch.Tensor:
    return x[x > 0]


positives.register_fake(torch.empty_like)  # untrue, whenever some element is not positive


def test_a_foreign_result_of_another_shape_is_an_error_and_not_a_wrong_value():
    graphed = dg.Graphed(lambda x: torch.ops.dsgraph_tests.positives(x).sum(), strict=True)
    assert [graphed(torch.tensor([1.0, value])).item() for value in (2.0, 3.0)] == [3, 4]
    with pytest.raises(RuntimeError, match="another shape"):
        graphed(torch.tensor([1.0, -1.0]))


def test_a_generator_argument_is_bound_on_each_call():
    held = torch.Generator()

    def function(x, generators):
        first, second = (torch.randn(3, generator=generator) for generator in generators)
        return x + first - 2 * second + torch.rand(3, generator=held)

    def run(target):
        held.manual_seed(9)
        results = []
        for seed in range(4):
            new = [torch.Generator().manual_seed(2 * seed + step) for step in range(2)]
            for generators in (new, new[:1] * 2, [held, new[1]]):
                results += [target(torch.ones(3), generators), *(g.get_state() for g in generators)]
        return results

    graphed = dg.Graphed(function, strict=True)
    assert_close(run(graphed), run(function))
    assert counts(graphed) == (3, 9, 0)
