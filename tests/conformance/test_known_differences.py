"""Where a replay's NaNs are not torch's, because of how torch's kernel is written. See docs/contract.md."""

import math

import torch
import torch.nn.functional as F
from helpers import assert_close

import dsgraph as dg


def test_an_infinite_weight_in_group_norm_spoils_the_same_elements():
    """Torch computes x * scale - mean * scale, and so has NaNs for some of our infinities."""
    x, weight = torch.randn(1, 4, 5, 5), torch.ones(4)
    graphed = dg.Graphed(F.group_norm, strict=True)
    graphed(x, 2, weight)
    weight[0] = math.inf
    actual = graphed(x, 2, weight)
    assert_close(actual, F.group_norm(x, 2) * weight[:, None, None])
    assert torch.equal(actual.isfinite(), F.group_norm(x, 2, weight).isfinite())


def test_a_nan_value_behind_a_causal_mask_reaches_no_query_that_it_would_not_in_torch():
    """Both skip hidden keys in blocks, and multiply the rest by zero. Our blocks are smaller."""
    query, key, value = torch.randn(3, 1, 1, 100, 8)
    graphed = dg.Graphed(lambda *args: F.scaled_dot_product_attention(*args, is_causal=True), strict=True)
    clean = graphed(query, key, value)
    value[0, 0, -1] = math.nan
    actual, eager = graphed(query, key, value), dg.unwrap(graphed)(query, key, value)
    assert actual[0, 0, -1].isnan().all() and eager[actual.isnan()].isnan().all()
    assert_close(actual[~actual.isnan()], clean[~actual.isnan()])
