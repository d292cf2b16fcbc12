import functools
import math
import types

import numpy as np
import pytest
import torch

import dsgraph as dg
from dsgraph import _C
from dsgraph._explain.programs import kept_by
from dsgraph._record import session
from dsgraph._wrapper.wrapper import wrapper_of

FLOATS = ("float16", "bfloat16", "float32", "float64")
INTEGERS = ("uint8", "int8", "int32", "int64")
DTYPES = ("bool", *INTEGERS, *FLOATS)
DEVICE = "cpu"
"""Where `randn` puts its tensors."""


cpu_only = pytest.mark.parametrize("device", ["cpu"], indirect=True)


def as_torch(value):
    return torch.from_dlpack(value.cpu()) if isinstance(value, dg.Tensor) else value


def as_ours(value):
    return dg.from_dlpack(value) if isinstance(value, torch.Tensor) else value


def randn(*shape):
    return dg.tensor(np.random.standard_normal(shape), dtype=dg.float32, device=DEVICE)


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


def out_of_sight(function):
    """Gives a stand-in for native code with state of its own: no guard follows what the function reads."""
    variables = {"__name__": "dsgraph._hidden", "hidden": types.ModuleType("hidden")}
    variables["hidden"].call = functools.partial(_C.unwatched, function)
    return eval("lambda *args: hidden.call(*args)", variables)


def counts(graphed):
    stats = dg.stats(graphed)
    return stats.captures, stats.replays, stats.eager_calls


def only_program(graphed):
    (replay,) = wrapper_of(graphed)[0].kept_replays()
    return replay.program


def foreign_ops(graphed):
    """The ops that torch runs in any of its programs."""
    kept = kept_by({"": wrapper_of(graphed)[0]})
    return [
        each.entry.foreign_ops[node.index_attribute]
        for each in kept
        for node in each.nodes
        if node.op == "foreign"
    ]


def build_programs_for(monkeypatch, device, *, tf32=False, asserts=False):
    """Makes every recording think that the call has used this device, under these of torch's rules."""
    monkeypatch.setattr(session, "MOST_UPLOADED", math.inf)
    start = session.Session.__init__

    def start_there(self, *args, **kwargs):
        start(self, *args, **kwargs)
        self._recording.use_device(device)
        self._recording.follow_rules(tf32, asserts)

    monkeypatch.setattr(session.Session, "__init__", start_there)
