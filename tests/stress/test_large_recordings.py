"""Very long recordings replay rightly. benchmarks/large_recordings.py shows what they cost."""

import large_recordings
import pytest
import torch
from helpers import counts

import dsgraph as dg


@pytest.mark.parametrize("program", large_recordings.PROGRAMS)
def test_a_large_recording_replays(library, program, long):
    quick = 100_000 if program is large_recordings.chain else 3000
    ops = (100_000 if long else quick) if library is dg else (10_000 if long else 300)
    graphed = dg.Graphed(program, strict=True)
    graphed(large_recordings.example(library), ops)
    actual, expected = (
        library.stack(function(large_recordings.example(library, 5), ops)) for function in (graphed, program)
    )
    assert torch.equal(torch.from_dlpack(actual), torch.from_dlpack(expected))
    assert counts(graphed) == (1, 1, 0)
