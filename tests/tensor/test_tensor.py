"""Tensor's functions against torch's, and what they say about bad input."""

import copy
import itertools
import operator

import numpy as np
import pytest
import torch
from helpers import DTYPES, as_ours, assert_close, assert_equal, randn

import dsgraph as dg


def sample(name, shape):
    return (torch.rand(shape) * 5 + 1).to(getattr(torch, name))


@pytest.mark.parametrize("function", [operator.add, operator.mul, operator.truediv, operator.lt, operator.eq])
def test_promotion_is_torchs(function):
    tensors = [sample(name, shape) for name in DTYPES for shape in ((), (3,))]
    for pair in itertools.product(tensors, [*tensors, True, 3, 2.5]):
        for a, b in (pair, pair[::-1]):
            expected = function(a, b)  # for uint8 with int8, it is in a dtype that we lack
            assert_close(
                function(as_ours(a), as_ours(b)),
                expected.int() if expected.dtype is torch.int16 else expected,
            )


EXPRESSIONS = """
 i.to(m.uint8).any()
x[1]; x[-1, 1:]; x[..., ::2]; x[None, :, None, 2]; x[5:]; x[:, -9:9]; x[()]; x[0, 0, 0]; x[[1, 0, -1]]
x[:, i]; x[..., i[:, None], i]; x[i % 2, :, i]; x[0, :, i]; x[x > 0]; x[:, x[0] > 0]; x[[]]
x.reshape(4, -1); x.view(-1); x.transpose(0, 2).reshape(6, 4); x.flatten(1); x[0, 0, 0].flatten()
x[:0].reshape(0, 7); x.permute(2, 0, 1); x.transpose(-1, 0); x[0].T; x[:1].expand(5, 2, -1, 4)
x[:1, :1].squeeze(); x[:1].squeeze((0, 1)); x.unsqueeze(-1); x.split(2, 1); x.split([1, 0, 3], dim=-1)
m.cat([x, i[:, None].expand(2, 3, 1)], 2); m.stack((x, -x), -1); x.transpose(0, 1).clone()
x.transpose(0, 1).contiguous(); x.transpose(0, 2) + 1; x.to(m.int32); x.to("cpu", m.float64); x.sum()
x.sum((0, -1), keepdim=True); i.sum(); (x > 0).sum(1); i.sum(dtype=m.float32); x.mean(1); x[0, 0, 0].sum(0)
x.amax(1); x.amin((0, 2)); x.argmax(); x.argmax(-1, keepdim=True); (x > 1).any(0); x.all(); x[:0].any()
x[:0].all(0); x.cumsum(1); (x > 0).cumsum(0); x.softmax(0); x[0, 0, 0].softmax(0); m.softmax(x, dim=-1)
x @ x[0].T; x[0, 0] @ x[0, 1]; x @ x[0, 0]; x[0, :, 0] @ x; x[:, None] @ x.transpose(1, 2)
i[None] @ i[:, None]; x**2; x**3; abs(x) ** 0.5; abs(x) ** -0.5; x**-1; 2**x; i**2; i**0.5; x // 0.7
-i // 2; -i % 2; 5 % (i + 1); 1 - x; +x; m.add(x, x, alpha=2); x.sub(1, alpha=3)
m.div(-i, 2, rounding_mode="trunc"); x.div(other=2, rounding_mode="floor"); ~i; ~(x > 0); i & 1; i | 4
(x > 0) ^ (x > 1); x.logical_and(i[:, None]); m.logical_not(i); m.logical_or(i, i * 0); x.clamp(-0.5, 0.5)
i.clamp(max=1.5); m.clamp(x, min=x[0]); m.where(x > 0, x, 0); m.where(i > 0, 1, 2.5); m.maximum(x, x[0])
i.exp(); i.round(); (x * 0 + 2.5).round(); m.zeros(2, 3); m.ones((2,), dtype=m.int32); m.zeros(())
m.full((2,), 7); m.full((1,), True); m.arange(5); m.arange(1, 2, 0.25); m.arange(5, 0, -2); m.arange(0)
m.tensor([[1, 2.5]]); m.tensor(3); x.clone().add_(1).mul_(x).clamp_(0); x.clone().exp_(); x.clone().zero_()
x.clone().fill_(2); x.clone().copy_(i[:, None])
"""


@pytest.mark.parametrize(
    "expression", [e.strip() for line in EXPRESSIONS.strip().splitlines() for e in line.split(";")]
)
def test_an_expression_means_what_it_does_in_torch(expression):
    x, i = torch.randn(2, 3, 4), torch.tensor([2, 0, 1])
    expected = eval(expression, {"m": torch, "x": x, "i": i})
    actual = eval(expression, {"m": dg, "x": as_ours(x), "i": as_ours(i)})
    assert_close(actual, expected)
    if isinstance(expected, torch.Tensor):
        assert actual.is_contiguous() == expected.is_contiguous()
        assert np.shares_memory(actual.numpy(), x.numpy()) == np.shares_memory(expected.numpy(), x.numpy())


@pytest.mark.parametrize(
    "statement",
    [
        "x[0] = 5",
        "x[:, 1] = x[0, 0]",
        "x[0] = x[1:]",
        "x[x > 0] = -1",
        "x += 1",
        "x[1] *= x[0]",
        "x **= 2",
        "x[0, 1:] = x[0, :-1].clone()",
    ],
)
def test_a_write_means_what_it_does_in_torch(statement):
    expected = torch.randn(2, 3, 4)
    actual = as_ours(expected.clone())
    for x in (expected, actual):
        exec(statement, {"x": x})
    assert_equal(actual, expected)


def test_a_write_from_overlapping_memory_reads_the_old_values():
    x = dg.arange(2000)
    x[1:] = x[:-1]
    assert x.tolist() == [0, *range(1999)]


@pytest.mark.parametrize(
    ("statement", "error", "message"),
    [
        ("x + dg.ones(4)", ValueError, r"add: shapes \(2, 3\) and \(4,\)"),
        ("x @ x", ValueError, r"matmul: shapes \(2, 3\) and \(2, 3\)"),
        ("x @ x.T.to(dg.float64)", TypeError, "float32 and float64"),
        ("x.sum(2)", IndexError, "sum: dimension 2"),
        ("x.sum((0, -2))", ValueError, "twice"),
        ("x.sum(2**80)", IndexError, "sum: dimension"),
        ("x[:0].amax(0)", ValueError, "amax: dimension 0 .* is empty"),
        ("dg.arange(3).mean()", TypeError, "mean: int64"),
        ("x[2]", IndexError, "index 2 .* size 2"),
        ("x[2**80]", IndexError, "index"),
        ("x[[0, -3]]", IndexError, "index -3 .* size 2"),
        ("x[[0], [3]]", IndexError, "index 3 .* size 3"),
        ("x[0, 0, 0]", IndexError, "too many indices"),
        ("x[(None,) * 7]", IndexError, "at most 8"),
        ("x[1.5]", IndexError, "float"),
        ("x[x[0] > 0]", IndexError, "mask"),
        ("x[::-1]", ValueError, "step"),
        ("x[[0]] = 1", TypeError, "assignment"),
        ("x.reshape(4, -1)", ValueError, r"reshape: .*\(2, 3\) into \(4, -1\)"),
        ("x.reshape(-1, -1)", ValueError, "reshape"),
        ("x.reshape(2**62, 2**62, 0)", ValueError, "too large"),
        ("x.T.view(6)", ValueError, "use reshape"),
        ("x.permute(0, 0)", ValueError, "permute"),
        ("x.expand(3, 3)", ValueError, "expand"),
        ("x.split([1, 2])", ValueError, "add up to 2"),
        ("x.split(0)", ValueError, "positive"),
        ("dg.cat([x, x.T])", ValueError, r"cat: shapes \(2, 3\) and \(3, 2\)"),
        ("dg.cat([])", ValueError, "cat"),
        ("dg.stack([x, x[0]])", ValueError, "stack"),
        ("dg.zeros(-1)", ValueError, "zeros: negative"),
        ("dg.zeros(2**40, 2**40)", ValueError, "too large"),
        ("dg.zeros([1] * 9)", ValueError, "at most 8"),
        ("dg.zeros(2**47)", MemoryError, "562949953421312 bytes"),
        ("x[0, :1].expand(2**24, 1) + x[0, :1].expand(2**23)", MemoryError, "bytes"),
        ("dg.zeros(1.5)", TypeError, "integers"),
        ("dg.arange(0, 1, 0)", ValueError, "arange"),
        ("dg.arange(float('nan'))", ValueError, "arange"),
        ("dg.arange(3) // 0", ZeroDivisionError, "zero"),
        ("dg.arange(3) ** -1", ValueError, "negative"),
        ("dg.arange(3).add_(0.5)", TypeError, "add_: a float32 result"),
        ("x[0].add_(x)", ValueError, "add_: shape"),
        ("x[:1].expand(2, 3).zero_()", ValueError, "share memory"),
        ("x & x", TypeError, "bitwise_and: float32"),
        ("x + 2**80", OverflowError, "too"),
        ("dg.full((1,), 300, dtype=dg.uint8)", OverflowError, "uint8 cannot hold 300"),
        ("x.to(dg.uint8).clamp(min=300)", OverflowError, "uint8 cannot hold 300"),
        ("x + 'text'", TypeError, "str"),
        ("dg.exp([1.0])", TypeError, "exp: expected a dsgraph tensor"),
        ("dg.where(x, x, x)", TypeError, "bool"),
        ("bool(x)", ValueError, "not one value"),
        ("len(x[0, 0])", TypeError, "0-d"),
        ("dg.tensor(['a'])", TypeError, "dtype"),
        ("dg.tensor(np.zeros(1, np.int16))", TypeError, "int16"),
        ("dg.tensor([[1], [1, 2]])", ValueError, "inhomogeneous"),
        ("x.to('mps')", ValueError, "no device 'mps'"),
        ("x.to('cuda:-1')", ValueError, "no device"),
        ("dg.set_num_threads(0)", ValueError, "1 to 256"),
    ],
)
def test_bad_input(statement, error, message):
    with pytest.raises(error, match=message):
        exec(statement, {"dg": dg, "np": np, "x": dg.ones(2, 3)})


def test_a_bound_beyond_the_dtype_does_not_wrap_into_it():
    assert dg.tensor([0, 200], dtype=dg.uint8).clamp(-1, 256).tolist() == [0, 200]
    assert dg.tensor([0, 200], dtype=dg.int32).clamp(1, 2**32).tolist() == [1, 200]


def test_the_lowest_integer_divided_by_minus_one_wraps():
    lowest = dg.tensor([-(2**63)])
    assert ((lowest // -1).item(), (lowest % -1).item()) == (-(2**63), 0)


def test_python_protocols():
    x = dg.tensor([[1.5, 2.0], [3.0, 4.0]])
    assert [row.tolist() for row in x] == x.tolist() == [[1.5, 2.0], [3.0, 4.0]]
    assert (len(x), float(x[0, 0]), int(x[0, 0]), "abc"[dg.tensor(1)], x.size(-1), x.stride()) == (
        2,
        1.5,
        1,
        "b",
        2,
        (2, 1),
    )
    assert {x: 1}[x] == 1
    duplicate = copy.deepcopy(dg.nn.Parameter(x))
    x.zero_()
    assert (type(duplicate), duplicate[0, 0].item()) == (dg.nn.Parameter, 1.5)


def test_repr():
    assert repr(dg.tensor([[1.5, 2], [3, 4]])) == "tensor([[1.5, 2. ],\n        [3. , 4. ]])"
    assert repr(dg.ones(2, dtype=dg.bfloat16)) == "tensor([1., 1.], dtype=dsgraph.bfloat16)"
    assert repr(dg.tensor(3)) == "tensor(3)"
    assert repr(dg.zeros(0, 2)) == "tensor([], shape=(0, 2))"
    assert len(repr(randn(500, 500))) < 600


def test_alpha_scales_after_promotion():
    assert dg.tensor([0]).sub(dg.tensor([200], dtype=dg.uint8), alpha=2).tolist() == [-400]
