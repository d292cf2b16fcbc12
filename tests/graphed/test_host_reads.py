"""Contract row 13: a value read on the host is checked on every replay."""

import collections

import pytest
import torch
from helpers import counts

import dsgraph as dg

pytestmark = pytest.mark.usefixtures("inference")


def test_each_branch_gets_a_variant_and_a_mismatch_has_no_effect(make):
    calls = make([0])

    def function(x):
        calls.add_(1)
        return x * 2 if (x > 0).all() else x - 1

    graphed = dg.Graphed(function, strict=True)
    assert [graphed(make([value])).item() for value in (1.0, -1.0, 2.0, -2.0, 3.0)] == [2, -2, 4, -3, 6]
    assert (calls.item(), counts(graphed)) == (5, (2, 3, 0))


@pytest.mark.parametrize(
    "read",
    [
        lambda n: n.item(),
        int,
        lambda n: n.reshape(1).tolist()[0],
        lambda n: len(torch.zeros(9)[:n]),
        lambda n: len(torch.zeros(n)),
        lambda n: torch.tensor([n, n]).sum() // 2,
        lambda n: torch.arange(9)[None][:, [n, n]].sum() // 2,
        lambda n: len(torch.zeros(9).tensor_split(n)),
        lambda n: int(f"{n}"),
        lambda n: torch.LongTensor([n]),
        lambda n: torch.Tensor([n]),
        lambda n: torch.tensor(collections.deque([n])),
        lambda n: 2 if torch.equal(n, torch.tensor(2)) else 3,
    ],
)
def test_ways_of_reading(read):
    graphed = dg.Graphed(lambda n: torch.ones(1) * read(n), strict=True)
    assert [graphed(torch.tensor(n)).item() for n in (2, 3, 2, 3)] == [2, 3, 2, 3]
    assert counts(graphed) == (2, 2, 0)


def test_too_many_variants_decline_while_the_old_ones_go_on_replaying():
    graphed = dg.Graphed(lambda n: n * n.item())
    with pytest.warns(dg.EagerWarning) as caught:
        assert [graphed(torch.tensor(n)).item() for n in (0, 1, 2, 3, 4, 5, 1)] == [0, 1, 4, 9, 16, 25, 1]
    assert [warning.message.reason for warning in caught] == ["host-read"]
    assert counts(graphed) == (4, 1, 2)


def test_a_read_after_a_random_draw_declines():
    graphed = dg.Graphed(lambda x: x + 1 if (x + torch.rand(1)).sum() > 0 else x, strict=True)
    with pytest.raises(dg.CaptureError) as caught:
        graphed(torch.ones(1))
    assert caught.value.reason == "host-read"


def test_a_read_of_a_constant_costs_no_check():
    graphed = dg.Graphed(
        lambda x: x * torch.arange(4).sum().item() * torch.rand(1).ge(0) * torch.ones(1).item(), strict=True
    )
    assert [graphed(torch.tensor([value])).item() for value in (1.0, 2.0)] == [6, 12]
    assert counts(graphed) == (1, 1, 0)
