"""Seeded random programs of views, writes, broadcasts, aliases and branches, replayed against eager."""

import pytest
import torch
from helpers import as_ours, as_torch, assert_close, counts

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


def host_read(x, rng):
    above = x > 0.1234  # no step makes this value, so rounding cannot decide
    reads = [
        lambda: bool(above.any()),
        lambda: bool(x.sum() > 0.1234),
        lambda: (above.sum() % 2).item(),
        lambda: any(above.reshape(-1)[:1].tolist()),
    ]
    return int(rng.choice(reads)())


def run(seed, library, tensors):
    """Returns some tensors, and what it read on the host. Each read decides all the steps after it."""
    rng = Choices(seed)
    pool, path = list(tensors), []
    branches = [rng.randrange(14) for _ in range(seed % 3)]  # a signature keeps four variants
    for step in range(14):
        for _ in range(branches.count(step)):
            path.append(host_read(rng.choice(pool), rng))
            rng.state += path[-1]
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
    return pool[-5:], tuple(path)


class Choices:
    """Stands in for random.Random, whose draws a recording would rightly decline."""

    def __init__(self, seed):
        self.state = seed * 7919 + 1

    def randrange(self, bound):
        self.state = (self.state * 6364136223846793005 + 1442695040888963407) % 2**64
        return (self.state >> 33) % bound

    def choice(self, options):
        return options[self.randrange(len(options))]


class Model:
    """Its weights join the pool, so programs read them, write them and return views of them."""

    def __init__(self, seed, library):
        torch.manual_seed(0)
        self.seed, self.library = seed, library
        self.matrix, self.vector = self.randn(4, 6), self.randn(6)
        self.tied = self.matrix.T[::2]

    def randn(self, *shape):
        x = torch.randn(shape, dtype=torch.float64)
        return x if self.library is torch else as_ours(x)

    def __call__(self, tensors):
        first, last = [self.tied, *tensors[:2], self.vector], [*tensors[2:], self.matrix]
        return run(self.seed, self.library, first + last if self.seed % 2 else last + first)

    def inputs(self, aliasing):
        """Shapes and strides are the same whatever the aliasing, so only that tells the calls apart."""
        shared, vector = self.randn(3, 4, 6), self.randn(6)
        overlapping = self.randn(3, 4, 6) if aliasing == "none" else shared
        second_vector = {
            "same argument": vector,
            "part of an argument": shared[2, 1],
            "a weight": self.vector,
            "part of a weight": self.matrix[2],
        }.get(aliasing, self.randn(6))
        crossed = overlapping[:2, :, ::2].transpose(1, 2)
        return [shared[1:], crossed, self.randn(2, 3, 2, 2), vector, second_vector]


ALIASINGS = ["none", "overlap", "same argument", "part of an argument", "a weight", "part of a weight"]


def sharing(tensors):
    """For each pair, whether a write to the first shows in the second."""
    found = []
    for x in tensors:
        x.zero_()
    for written in tensors:
        written.fill_(1)
        found.append([bool(x.any()) for x in tensors])
        written.zero_()
    return found


def check_program(seed, library):
    """Calls it until it replays, and for some seeds again with other aliasing. Its weights carry over."""
    twin, graphed = Model(seed, library), dg.Graphed(Model(seed, library), strict=True)
    rng, variants, calls = Choices(seed), set(), 0

    def call(function, model, aliasing):
        torch.manual_seed(calls)
        tensors = model.inputs(aliasing)
        results, path = function(tensors)
        return [as_torch(x) for x in (*results, *tensors, model.matrix, model.vector)], path

    for aliasing in [rng.choice(ALIASINGS) for _ in range(1 if seed % 5 else 2)]:
        replays = dg.stats(graphed).replays
        while dg.stats(graphed).replays == replays:
            calls += 1
            actual, path = call(graphed, dg.unwrap(graphed), aliasing)
            expected, expected_path = call(twin, twin, aliasing)
            variants.add((aliasing, path))
            assert path == expected_path and counts(graphed) == (len(variants), calls - len(variants), 0), (
                seed
            )
            assert_close(actual, expected, msg=f"seed {seed}")
            assert [x.stride() for x in actual] == [x.stride() for x in expected], seed
    assert sharing(actual) == sharing(expected), seed


@pytest.mark.parametrize("library", [torch, dg], ids=["torch", "dsgraph"])
@pytest.mark.parametrize("batch", range(6))
def test_replay_equals_eager(library, batch, device, request):
    quick, long = (25, 150) if device == "cpu" else (3, 9)  # a GPU's programs each compile
    for seed in range(1000 * batch, 1000 * batch + (long if request.config.getoption("--long") else quick)):
        check_program(seed, library)
