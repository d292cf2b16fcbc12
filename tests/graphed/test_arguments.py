"""Contract rows 3, 4 and 5: what makes two calls alike, and how structures go in and come out."""

import collections
import dataclasses
import math
import types

import numpy as np
import pytest
import torch
from helpers import assert_close, assert_equal, counts, randn

import dsgraph as dg

pytestmark = pytest.mark.usefixtures("inference")


def test_shape_dtype_and_strides_each_get_a_program_but_an_offset_does_not():
    function = lambda x: x * 2 + x.sum(-1, keepdim=True)  # noqa: E731
    graphed = dg.Graphed(function, strict=True)
    makers = [
        lambda: torch.randn(2, 3),
        lambda: torch.randn(1, 3),
        lambda: torch.randn(2, 3, dtype=torch.float64),
        lambda: torch.randint(9, (2, 3)),
        lambda: torch.randn(3, 2).T,
        lambda: torch.randn(1, 3).expand(2, 3),
        lambda: torch.randn(0, 3),
        lambda: torch.randn(5, 3)[3:],
    ]
    for make in makers * 2:
        x = make()
        assert_close(graphed(x), function(x))
    assert counts(graphed) == (7, 9, 0)


def test_aliasing_between_inputs_is_part_of_the_key():
    def function(a, b):
        a.add_(1)
        return b * 1, a is b

    graphed = dg.Graphed(function, strict=True)
    pairs = [
        lambda x: (x[:2], x[2:]),
        lambda x: (x[:2], x[:2]),
        lambda x: (x[:2],) * 2,
        lambda x: (x[:2], x[1:3]),
        lambda x: (x[1:3], x[:2]),
    ]
    for pair in pairs * 2:
        (actual, same), (expected, expected_same) = (
            graphed(*pair(torch.arange(4.0))),
            function(*pair(torch.arange(4.0))),
        )
        assert (actual.tolist(), same) == (expected.tolist(), expected_same)
    assert counts(graphed) == (5, 5, 0)


def test_an_input_that_is_also_a_weight():
    weight = torch.ones(2)
    graphed = dg.Graphed(lambda x: x.add_(1) * weight, strict=True)
    assert [graphed(x).tolist()[0] for x in (weight, torch.ones(2), weight, torch.ones(2))] == [4, 4, 9, 6]
    assert counts(graphed) == (2, 2, 0)


def test_python_values_are_keyed_by_type_and_value():
    graphed = dg.Graphed(lambda x, value: (x, repr(value)), strict=True)
    values = [
        1,
        1.0,
        True,
        0.0,
        -0.0,
        math.nan,
        2**70,
        2**70 + 1,
        -1,
        None,
        "1",
        b"1",
        "é",
        1j,
        (1,),
        [1],
        slice(1),
        range(1),
        np.float32(1),
        np.float64(1),
        torch.float16,
        torch.device("cpu"),
        dg.int32,
        {1},
        torch.relu,
    ]
    for value in (value for value in values for _ in range(2)):
        assert graphed(torch.ones(1), value)[1] == repr(value)
    assert counts(graphed) == (len(values), len(values), 0)


def test_keyword_order_does_not_matter_and_names_do():
    graphed = dg.Graphed(lambda *, a, b, method=0: a - b + method, strict=True)
    one, five = torch.ones(1), torch.full((1,), 5.0)
    assert [
        graphed(a=one, b=five).item(),
        graphed(b=one, a=five).item(),
        graphed(b=one, method=1, a=five).item(),
    ] == [-4, 4, 5]
    assert counts(graphed) == (2, 1, 0)


def test_a_function_argument_is_keyed_by_its_code_and_closure():
    graphed = dg.Graphed(lambda x, f: f(x), strict=True)
    results = [graphed(torch.ones(1), lambda x, k=k: x * k).item() for k in (2, 3, 2, 3)]
    assert (results, counts(graphed)) == ([2, 3, 2, 3], (2, 2, 0))


def test_numpy_arrays_are_data():
    weight = randn(3, 2).cpu()
    ours = dg.Graphed(lambda array: array @ weight + array.shape[0], strict=True)
    theirs = dg.Graphed(lambda array: torch.from_numpy(array) * 2, strict=True)
    for _ in range(3):
        array = np.random.rand(4, 3).astype(np.float32)
        assert_close(ours(array), dg.tensor(array @ weight.numpy() + 4))
        assert_equal(theirs(array), torch.tensor(array * 2))
    assert counts(ours) == counts(theirs) == (1, 2, 0)


Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Record:
    value: torch.Tensor
    label: str


@dataclasses.dataclass(frozen=True, slots=True)
class Slotted:
    value: torch.Tensor


class Plain:
    def __init__(self, value):
        self.value = value * 1
        self.itself = self


@pytest.mark.parametrize(
    ("pack", "unpack"),
    [
        (lambda t: (1, (t,)), lambda s: s[1][0]),
        (lambda t: [t, None], lambda s: s[0]),
        (lambda t: {"a": {"b": t}}, lambda s: s["a"]["b"]),
        (lambda t: collections.OrderedDict(z=1, a=t), lambda s: s["a"]),
        (lambda t: collections.defaultdict(list, a=[t]), lambda s: s["a"][0]),
        (lambda t: Pair("x", t), lambda s: s.right),
        (lambda t: Record(t, "label"), lambda s: s.value),
        (lambda t: types.SimpleNamespace(value=t), lambda s: s.value),
        (Slotted, lambda s: s.value),
        (Plain, lambda s: s.itself.value),
    ],
)
def test_structures_go_in_and_come_out(pack, unpack):
    graphed = dg.Graphed(lambda structure: pack(unpack(structure) + 1), strict=True)
    results = [graphed(pack(torch.full((2,), value))) for value in (1.0, 2.0, 3.0)]
    assert counts(graphed) == (1, 2, 0)
    assert [unpack(result)[0].item() for result in results] == [2, 3, 4]
    assert type(results[2]) is type(results[0]) and results[1] is not results[2]


def test_torchs_own_result_types_and_model_outputs_are_rebuilt():
    from transformers.modeling_outputs import BaseModelOutput

    graphed = dg.Graphed(lambda x: (x.sort(), x.shape, BaseModelOutput(last_hidden_state=x + 1)), strict=True)
    graphed(torch.tensor([0.0, 1.0]))
    ordered, shape, output = graphed(torch.tensor([5.0, 4.0]))
    assert counts(graphed) == (1, 1, 0)
    assert (ordered.indices.tolist(), type(shape), type(output)) == ([1, 0], torch.Size, BaseModelOutput)
    assert output.last_hidden_state is output["last_hidden_state"] and output.attentions is None
    assert output[0].tolist() == [6, 5]


def test_writes_to_argument_objects_are_redone():
    def function(record, log, table):
        record.value, record.label = record.value * 2, "done"
        log.append(record.value + 1)
        del table["old"]
        table["new"] = log
        return record

    graphed = dg.Graphed(function, strict=True)
    for value in (1.0, 2.0, 3.0):
        record, log, table = Record(torch.tensor(value), "new"), ["first"], {"old": 1, "kept": 2}
        assert graphed(record, log, table) is record
        assert (record.value.item(), record.label, log[0], log[1].item()) == (
            2 * value,
            "done",
            "first",
            2 * value + 1,
        )
        assert list(table) == ["kept", "new"] and table["new"] is log
    assert counts(graphed) == (1, 2, 0)


def test_a_tensors_python_attributes_are_keyed_and_their_writes_redone():
    def function(x):
        x.scaled = x * x.gain

    graphed = dg.Graphed(function, strict=True)
    for gain in (2, 3, 2):
        x = torch.ones(1)
        x.gain = gain
        graphed(x)
        assert x.scaled.item() == gain
    assert counts(graphed) == (2, 1, 0)
