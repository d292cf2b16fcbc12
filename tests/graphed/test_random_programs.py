"""Seeded random programs of views, in-place writes, broadcasts and layout changes, replayed against eager."""

import pytest
import torch
from helpers import as_ours, as_torch, assert_close

import dsgraph as dg


def some_view(x, rng):
    if x.ndim == 0 or x.numel() == 0:
        return x[None] if x.ndim < 4 else x
    axis = rng.randrange(x.ndim)
    before, size = (slice(None),) * axis, x.shape[axis]
    views = [
        lambda: x.transpose(axis, rng.randrange(x.ndim)),
        lambda: x[(*before, slice(rng.randrange(size), None, rng.choice([1, 2])))],
        lambda: x[(*before, slice(rng.randrange(size) + 1))],
        lambda: x[(*before, rng.randrange(size))],
        lambda: x.unsqueeze(axis) if x.ndim < 4 else x,
        lambda: x.reshape(-1),
        lambda: x.reshape(2, -1) if x.numel() % 2 == 0 else x,
        lambda: x.reshape(-1, 3) if x.numel() % 3 == 0 else x,
    ]
    return rng.choice(views)()


def partner(x, pool, rng):
    """Another tensor that broadcasts to `x`."""
    fitting = [
        y
        for y in pool
        if y.ndim <= x.ndim and all(b in (1, a) for a, b in zip(x.shape[::-1], y.shape[::-1], strict=False))
    ]
    return rng.choice(fitting)


def run(seed, library, tensors):
    rng = Choices(seed)
    pool = list(tensors)
    for _ in range(14):
        x = rng.choice(pool[-4:] if rng.randrange(5) < 3 else pool)
        y, axis = partner(x, pool, rng), rng.randrange(max(x.ndim, 1))
        steps = [
            *[lambda x=x: some_view(x, rng)] * 6,
            lambda x=x, y=y: x * y + 1,
            lambda x=x, y=y: library.where(x > y, x.tanh(), y),
            lambda x=x: x.clone(),
            lambda x=x: x.contiguous(),
            lambda x=x, axis=axis: x.sum(axis, keepdim=True),
            lambda x=x, axis=axis: library.stack([x, -x], axis) if x.ndim < 4 else x,
            lambda x=x: x @ x.transpose(-1, -2) / 9 if x.ndim > 1 else x,
            lambda x=x: library.nn.functional.max_pool2d(x, 1) if x.ndim == 4 and x.numel() else x,
            lambda x=x: library.ones(tuple(x.shape), dtype=x.dtype),
            lambda x=x, y=y: x.add_(y.clone()),
            lambda x=x, y=y: x.copy_(y.clone()),
            lambda x=x: x.mul_(-0.5),
            lambda x=x: x.fill_(3),
        ]
        pool.append(rng.choice(steps)())
    return pool[-5:]


class Choices:
    """Stands in for random.Random, whose draws a recording would rightly decline."""

    def __init__(self, seed):
        self.state = seed * 7919 + 1

    def randrange(self, bound):
        self.state = (self.state * 6364136223846793005 + 1442695040888963407) % 2**64
        return (self.state >> 33) % bound

    def choice(self, options):
        return options[self.randrange(len(options))]


def inputs():
    shared = torch.randn(3, 4, 6, dtype=torch.float64)
    return [
        shared[1:],
        shared[:2, :, ::2].mT,
        torch.randn(2, 3, 2, 2, dtype=torch.float64),
        torch.randn(6, dtype=torch.float64),
    ]


def sharing(tensors):
    """For each pair, whether a write to the first shows in the second."""
    found = []
    for written in tensors:
        for x in tensors:
            x.zero_()
        written.fill_(1)
        found.append([bool(x.any()) for x in tensors])
    return found


@pytest.mark.parametrize("library", [torch, dg], ids=["torch", "dsgraph"])
@pytest.mark.parametrize("first_seed", range(0, 600, 100))
def test_replay_equals_eager(library, first_seed, device):
    def call(function, seed, values):
        torch.manual_seed(values)
        tensors = [x if library is torch else as_ours(x) for x in inputs()]
        return [as_torch(x) for x in (*function(seed, library, tensors), *tensors)]

    for seed in range(first_seed, first_seed + (100 if device == "cpu" else 10)):  # a GPU's each compile
        graphed = dg.Graphed(run, strict=True)
        call(graphed, seed, 1)
        actual, expected = call(graphed, seed, 2), call(run, seed, 2)
        assert dg.stats(graphed).replays == 1, seed
        assert_close(actual, expected, msg=f"seed {seed}")
        assert [x.stride() for x in actual] == [x.stride() for x in expected], seed
        assert sharing(actual) == sharing(expected), seed
