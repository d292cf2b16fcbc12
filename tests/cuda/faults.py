"""A pytest plugin, for test_faults_are_caught.py, that breaks the product in one way for each test."""

import functools

import pytest
import simulator

import dsgraph as dg
from dsgraph._capture.tensors import OwnTensors
from dsgraph._torch import gpu


def drop_stream_waits(monkeypatch):
    with simulator.ignore("cuStreamWaitEvent"):
        yield


def allocate_during_capture(monkeypatch):
    def capture_and_allocate(device, enqueue, capture=gpu.capture):
        return capture(device, lambda stream: (enqueue(stream), dg.zeros(12345678, device=device)))

    monkeypatch.setattr(gpu, "capture", capture_and_allocate)
    yield


def return_outputs_uncloned(monkeypatch):
    allocator = OwnTensors.allocator
    monkeypatch.setattr(OwnTensors, "allocator", lambda self, like: functools.cache(allocator(self, like)))
    yield


def remove_a_barrier(monkeypatch):
    with simulator.rewriting("__syncthreads(); // all are written", ""):
        yield


def overrun_by_one(monkeypatch):
    with simulator.rewriting("if (i < k.count)", "if (i <= k.count)"):
        yield


# A test, its fault, and what the failure has to say. The last two change kernels, so they come with tests
# whose kernels no earlier one has compiled.
FAULTS = {
    "test_streams_take_turns_in_one_arena": (drop_stream_waits, "== [1, 2, 3, 4, 5]"),
    "test_a_dead_graphs_stream_serves_the_next": (allocate_during_capture, "cuMemAlloc_v2"),
    "test_a_model_replays_with_its_held_outputs_intact[block-f32]": (return_outputs_uncloned, "< 1e-05"),
    "test_op[cuda-softmax]": (remove_a_barrier, "no barrier between"),
    "test_op[cuda-neg]": (overrun_by_one, "out of bounds"),
}


def pytest_collection_modifyitems(items):
    items[:] = [item for name in FAULTS for item in items if item.name == name]


@pytest.fixture(autouse=True)
def fault(request, monkeypatch, simulated):
    yield from FAULTS[request.node.name][0](monkeypatch)
