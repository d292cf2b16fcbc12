import numpy as np
import torch

import dsgraph as dg
from dsgraph._capture.wrapper import wrapper_of

FLOATS = ("float16", "bfloat16", "float32", "float64")
INTEGERS = ("uint8", "int32", "int64")
DTYPES = ("bool", *INTEGERS, *FLOATS)


def as_torch(value):
    return torch.from_dlpack(value.cpu()) if isinstance(value, dg.Tensor) else value


def as_ours(value):
    return dg.from_dlpack(value) if isinstance(value, torch.Tensor) else value


def randn(*shape):
    return dg.tensor(np.random.standard_normal(shape), dtype=dg.float32)


def assert_close(actual, expected, **tolerances):
    """Shape, dtype and values, for tensors of either kind and for tuples and lists of them."""
    if isinstance(expected, tuple | list):
        assert len(actual) == len(expected)
        for pair in zip(actual, expected, strict=True):
            assert_close(*pair, **tolerances)
    else:
        torch.testing.assert_close(as_torch(actual), as_torch(expected), equal_nan=True, **tolerances)


def assert_equal(actual, expected):
    assert_close(actual, expected, rtol=0, atol=0)


def counts(graphed):
    stats = dg.stats(graphed)
    return stats.captures, stats.replays, stats.eager_calls


def only_program(graphed):
    (replay,) = wrapper_of(graphed)[0].kept_replays()
    return replay.program
