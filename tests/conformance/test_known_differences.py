"""Where a replay's NaNs are not eager's. In both, torch's come from its kernel, not the formula."""

import math

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_close

import dsgraph as dg

pytestmark = pytest.mark.xfail(strict=True, raises=AssertionError)


def test_infinite_weight_in_group_norm():
    """Torch computes x * scale - mean * scale, and so has NaNs for some of our infinities."""
    x, weight = torch.randn(1, 4, 5, 5), torch.ones(4)
    graphed = dg.Graphed(F.group_norm, strict=True)
    graphed(x, 2, weight)
    weight[0] = math.inf
    assert_close(graphed(x, 2, weight), F.group_norm(x, 2, weight))


def test_nan_value_behind_a_causal_mask():
    """Both skip hidden keys in blocks, and multiply the rest by zero. Our blocks are smaller."""
    query, key, value = torch.randn(3, 1, 1, 100, 8)
    graphed = dg.Graphed(lambda *args: F.scaled_dot_product_attention(*args, is_causal=True), strict=True)
    graphed(query, key, value)
    value[0, 0, -1] = math.nan
    assert_close(graphed(query, key, value), dg.unwrap(graphed)(query, key, value))
