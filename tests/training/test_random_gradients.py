"""Seeded random programs of views, writes, cuts and aliases give eager's gradients, at changing sizes."""

import random
import warnings

import pytest
import torch
from helpers import assert_close

import dsgraph as dg


def without_grad(x, y):
    with torch.no_grad():
        return x * y


def written_in_part(x, y):
    result = x * 1
    result[1:].mul_(y.detach()[1:]).add_(y[1:])
    return result


STEPS = [
    torch.add, torch.mul, torch.maximum, without_grad, written_in_part,
    lambda x, y: x.tanh(),
    lambda x, y: (x - y).relu_(),
    lambda x, y: x.detach(),
    lambda x, y: (x * 2).mT.contiguous().mT,
    lambda x, y: (x + 1)[:, :1].expand_as(y),
    lambda x, y: (y - 1).flatten().view_as(x),
    lambda x, y: x.softmax(0) * y.sum(1, keepdim=True),
    lambda x, y: x @ (y.mT @ x).tanh() / x.shape[0],
    lambda x, y: torch.cat([x, y], 1)[:, 2:6],
    lambda x, y: torch.stack([x, y]).mean(0),
    lambda x, y: torch.where(x > 0.1234, x, y),
    lambda x, y: torch.nn.functional.dropout(x, 0.3),
    lambda x, y: torch.nn.functional.layer_norm(x, (4,), y[0], y[-1]),
    lambda x, y: x.float().double() + y.unbind(1)[2][:, None],
    lambda x, y: x.cumsum(0).flip(1),
    lambda x, y: x * 3 if (y > 0.1234).any() else y,
]  # fmt: skip


def program_of(rng):
    steps = [(rng.choice(STEPS), rng.randrange(-3, 0), rng.randrange(3 + at)) for at in range(9)]
    chosen = rng.sample(range(4, 12), 3)

    def program(x, y, weight):
        pool = [x, y, weight.expand_as(x) * 1]
        for step, first, second in steps:
            pool.append(step(pool[first], pool[second]))
        return [pool[at] for at in chosen]

    return program


def outcome(function, seed, rows, used):
    torch.manual_seed(seed)
    leaves = [
        torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((rows, 4), (4, rows), 4)
    ]
    results = function(leaves[0] * 2, leaves[1].T, leaves[2])
    losses = [(results[at] * torch.randn(rows, 4)).sum() for at in used if results[at].requires_grad]
    gradients = torch.autograd.grad(sum(losses), leaves, allow_unused=True) if losses else ()
    return results, [x.requires_grad for x in results], gradients


@pytest.mark.parametrize("first", range(0, 40, 10))
def test_random_programs(first, request):
    replays = backward_replays = 0
    count = 200 if request.config.getoption("--long") else 10
    for seed in range(first * 100, first * 100 + count):
        rng = random.Random(seed)
        program, cases = program_of(rng), [rng.sample(range(3), rng.randint(1, 3)) for _ in range(2)]
        graphed = dg.Graphed(program, differentiable=True)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for at, rows in enumerate([5, 5, 6, 7, 9, 10, 11, 3, 5, 12]):
                used = cases[at in (1, 8)]
                assert_close(
                    outcome(graphed, at, rows, used),
                    outcome(program, at, rows, used),
                    msg=f"seed {seed}: {{}}".format,
                )
        assert not {each.message.reason for each in caught} & {"internal", "self-check"}
        stats = dg.stats(graphed)
        replays += stats.replays
        backward_replays += stats.backward.replays if stats.backward else 0
    assert replays > 5 * count and backward_replays > 2 * count
