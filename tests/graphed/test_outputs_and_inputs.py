"""Contract rows 1 and 2: results are the caller's, and inputs are written only as the target writes them."""

import gc

import numpy as np
import pytest
import torch
from helpers import assert_close, assert_equal, counts, randn

import dsgraph as dg

pytestmark = pytest.mark.usefixtures("inference")


def test_fifty_held_outputs_stay_right_and_outlive_the_wrapper():
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 16, 3), torch.nn.ReLU(), torch.nn.Conv2d(16, 16, 3)).eval()
    graphed = dg.Graphed(model, strict=True)
    inputs = [torch.randn(1, 3, 12, 12) for _ in range(50)]
    held = [graphed(x) for x in inputs]
    assert counts(graphed) == (1, 49, 0)
    del graphed
    gc.collect()
    assert_close(held, [model(x) for x in inputs])


def test_fifty_held_outputs_of_a_dsgraph_module(device):
    model = dg.nn.Sequential(dg.nn.Linear(8, 32), dg.nn.GELU(), dg.nn.Linear(32, 4)).to(device).eval()
    graphed = dg.Graphed(model, strict=True)
    inputs = [randn(5, 8) for _ in range(50)]
    held = [graphed(x) for x in inputs]
    assert counts(graphed) == (1, 49, 0)
    assert_close(held, [model(x) for x in inputs])


def test_outputs_can_be_fed_back_written_and_resized():
    graphed = dg.Graphed(lambda x: x * 2 + 1, strict=True)
    history = [torch.zeros(3)]
    for _ in range(5):
        history.append(graphed(history[-1]))
    history[3].zero_().resize_(100)
    assert [x[0].item() for x in history] == [0, 1, 3, 0, 15, 31]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.permute(2, 0, 3, 1) + 1,
        lambda x: torch.nn.functional.max_pool2d(x.contiguous(memory_format=torch.channels_last), 2),
        lambda x: torch.nn.functional.max_pool2d(x, 2),
        lambda x: x.exp()[:, 1:, ::2].mT,
        lambda x: x.sum(0).expand(7, -1, -1, -1),
        lambda x: x[:0] * 2,
        lambda x: x.sum(),
    ],
)
def test_outputs_have_eagers_strides(function):
    graphed = dg.Graphed(function, strict=True)
    graphed(torch.randn(2, 3, 4, 6))
    x = torch.randn(2, 3, 4, 6)
    actual, expected = graphed(x), function(x)
    assert counts(graphed) == (1, 1, 0)
    assert_close(actual, expected)
    assert (actual.stride(), actual.storage_offset()) == (expected.stride(), expected.storage_offset())


def test_outputs_alias_each_other_inputs_and_weights_as_in_eager(make):
    weight = make([1.0, 2.0, 3.0])

    def function(x):
        y = x + weight
        return y, y, y[1:], x, x[1:], weight, weight[:2]

    graphed = dg.Graphed(function, strict=True)
    graphed(make([0.0, 0.0, 0.0]))
    x = make([9.0, 10.0, 20.0, 30.0])[1:]
    y, same_y, tail_of_y, same_x, tail_of_x, same_weight, head_of_weight = graphed(x)
    assert counts(graphed) == (1, 1, 0)
    assert same_y is y and same_x is x and same_weight is weight
    for view in (tail_of_y, tail_of_x, head_of_weight):
        view.fill_(-1)
    assert [t.tolist() for t in (y, x, weight)] == [[11, -1, -1], [10, -1, -1], [-1, -1, 3]]


def test_folded_and_merged_outputs_are_separate_tensors():
    graphed = dg.Graphed(
        lambda x: (x + 1, x + 1, x * 1, x.clone(), torch.arange(2.0), torch.arange(2.0)), strict=True
    )
    x = torch.ones(2)
    for _ in range(3):
        results = graphed(x)
        for step, result in enumerate(results):
            result += 10 * step
        assert [r.tolist() for r in results] == [[2, 2], [12, 12], [21, 21], [31, 31], [40, 41], [50, 51]]
    assert x.tolist() == [1, 1]
    assert counts(graphed) == (1, 2, 0)


def test_the_first_calls_inputs_are_not_used_as_slots():
    graphed = dg.Graphed(lambda x: x.clone().relu_().add_(1), strict=True)
    first = torch.tensor([-1.0, 2.0])
    graphed(first)
    graphed(torch.tensor([5.0, 6.0]))
    assert first.tolist() == [-1, 2]


def test_writes_to_inputs_are_seen_once_and_in_order(make):
    def swap_and_bump(a, b):
        old = a.clone()
        a.copy_(b)
        b.copy_(old)
        a[1:] += 100
        return a + b

    graphed = dg.Graphed(swap_and_bump, strict=True)
    for start in (0.0, 10.0, 20.0):
        a, b = make([start, 1.0]), make([2.0, 3.0])
        assert graphed(a, b).tolist() == [start + 2, 104]
        assert (a.tolist(), b.tolist()) == ([2, 103], [start, 1])
    assert counts(graphed) == (1, 2, 0)


def test_a_write_leaves_the_gaps_of_a_strided_input_alone():
    graphed = dg.Graphed(lambda x: x.mul_(2), strict=True)
    for _ in range(2):
        whole = torch.ones(3, 4)
        graphed(whole[:, ::2])
        assert whole.tolist() == [[2, 1, 2, 1]] * 3
    assert counts(graphed) == (1, 1, 0)


def test_autograd_sees_a_replayed_write_but_not_one_through_data():
    with torch.inference_mode(False), torch.no_grad():
        graphed = dg.Graphed(lambda x, y: (x.add_(1), y.data.add_(1))[0], strict=True)
        graphed(torch.ones(2), torch.ones(2))
        x, y = torch.ones(2), torch.ones(2)
        graphed(x, y)
        assert counts(graphed) == (1, 1, 0)
        assert (x._version, y._version, y.tolist()) == (1, 0, [2, 2])


def test_a_read_only_input_is_refused_as_in_eager():
    graphed = dg.Graphed(lambda x: x.add_(1), strict=True)
    graphed(dg.zeros(3))
    frozen = np.zeros(3, np.float32)
    frozen.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        graphed(dg.from_numpy(frozen))
    assert_equal(dg.from_numpy(frozen), dg.zeros(3))


def test_a_new_tensors_attributes_are_rebuilt():
    def function(x):
        result = x * 2
        result.notes = [result, x + 1, "fresh"]
        return result

    graphed = dg.Graphed(function, strict=True)
    inputs = torch.randn(3, 4)
    for x, result in [(x, graphed(x)) for x in inputs]:
        assert result.notes[0] is result and result.notes[2] == "fresh"
        assert_close(result.notes[:2], [x * 2, x + 1])
    out = torch.zeros(4)
    assert_close(dg.call_into(graphed, out, inputs[0]), inputs[0] * 2)
    assert dg.stats(graphed).replays == 3 and not vars(out)
