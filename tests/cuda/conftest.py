import contextlib

import helpers
import pytest
import simulator

from dsgraph import _C


@pytest.fixture(autouse=True)
def on_the_gpu(monkeypatch):
    monkeypatch.setattr(helpers, "DEVICE", "cuda")


@pytest.fixture
def counted():
    """`with counted() as seen:` leaves in `seen` how far each of the simulator's counters has moved."""

    @contextlib.contextmanager
    def count():
        before, seen = simulator.counts(), {}
        yield seen
        seen.update({name: value - before[name] for name, value in simulator.counts().items()})

    return count


class Stream:
    """A side stream. Inside `with`, this thread's work goes there, as a torch program's does."""

    def __init__(self):
        self.handle = _C.cuda_new_stream("cuda")

    def __enter__(self):
        self.outer = _C.cuda_use_stream(self.handle)

    def __exit__(self, *_):
        _C.cuda_use_stream(self.outer)


@pytest.fixture
def streams():
    return Stream(), Stream()
