"""Memory and reference counts stay flat over many replays, and over many wrappers."""

import ctypes
import gc
import sys
import weakref

import pytest
import simulator
from helpers import counts
from subjects import Pure, Writing, gradient_of_layers, layers

import dsgraph as dg
from dsgraph import _C


class MallocInfo(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_size_t)
        for name in "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost".split()
    )


def malloc_bytes():
    libc = ctypes.CDLL(None)
    if sanitized := getattr(libc, "__sanitizer_get_current_allocated_bytes", None):
        sanitized.restype = ctypes.c_size_t
        return sanitized()
    libc.mallinfo2.restype = MallocInfo
    info = libc.mallinfo2()
    return info.uordblks + info.hblkhd


@pytest.fixture(autouse=True)
def quick_collections():
    gc.freeze()
    yield
    gc.unfreeze()


def growth(action, repeats, watched):
    """In Python's blocks, malloc's bytes and each object's references, after a tenth more to warm up."""

    def measure_after(count):
        for _ in range(count):
            action()
        sys._clear_type_cache()
        gc.collect()
        return [sys.getallocatedblocks(), malloc_bytes(), *map(sys.getrefcount, watched)]

    before = measure_after(repeats // 10)
    return [after - start for after, start in zip(measure_after(repeats), before, strict=True)]


def assert_flat(action, repeats, *objects):
    """The least that could leak each time is a block, 32 bytes or a reference. Caches move by less."""
    shared = [None, True, False, (), _C.Tensor, _C.Graphed, _C.Replay, _C.Program, _C.Snapshot, _C.Recording]
    blocks, size, *references = growth(action, repeats, [*objects, *shared])
    print(f"{repeats} repeats: {blocks} blocks, {size} bytes, references {references}")
    assert blocks < repeats / 2 and size < 16 * repeats + 4096
    assert not any(references[: len(objects)]) and max(map(abs, references)) < repeats / 2


def scaled(x, weight, *, factor):
    return {"product": x * weight * factor, "views": (x[1:], weight)}


def test_many_replays(library):
    x, weight, factor, graphed = library.ones(4), library.ones(4), 1.5, dg.Graphed(scaled, strict=True)
    assert_flat(lambda: graphed(x, weight, factor=factor), 100_000, x, weight, factor, graphed)
    assert counts(graphed) == (1, 109_999, 0)


def test_many_replays_with_writes_checks_and_foreign_steps(library, long):
    subject = Writing(library)
    x, graphed, repeats = subject.input(), dg.Graphed(subject, strict=True), 100_000 if long else 2000
    assert_flat(lambda: graphed(x), repeats, x, subject, subject.weight, subject.writes)
    assert dg.stats(graphed).replays == subject.writes.item() - 1 == repeats * 11 // 10 - 1


def test_many_calls_into_tensors(library):
    x, out, graphed = library.ones(2, 3), library.ones(3, 2).T, dg.Graphed(lambda x: x + 1, strict=True)
    assert_flat(lambda: dg.call_into(graphed, out, x), 10_000, x, out, graphed)


def test_many_replays_that_fail(library):
    table, graphed = library.ones(3, 2), dg.Graphed(library.nn.functional.embedding, strict=True)
    graphed(library.tensor([1]), table)
    bad = library.tensor([7])

    def fail():
        with pytest.raises(IndexError):
            graphed(bad, table)

    assert_flat(fail, 1000, bad, table, graphed)


@pytest.mark.parametrize("how", ["eager", "replayed", "recorded", "traced"])
def test_many_backward_passes(how):
    x, weight = dg.ones(3, 6, requires_grad=True), dg.ones(6, 6, requires_grad=True)
    kept = dg.Graphed(layers, differentiable=True, strict=True)
    wrap = {
        "eager": lambda function: function,
        "replayed": lambda _: kept,
        "recorded": lambda function: dg.Graphed(function, differentiable=True, strict=True),
        "traced": lambda function: dg.trace(function, x, weight),
    }[how]
    assert_flat(lambda: gradient_of_layers(x, weight, wrap), 1000, x, weight, dg.Node)


def test_many_wrappers(library, long):
    subject = Pure(library) if long else library.nn.functional.relu
    x = Pure(library).input()

    def live():
        graphed = dg.Graphed(subject, strict=True)
        graphed(x), graphed(x)
        reference = weakref.ref(graphed)
        del graphed
        assert reference() is None

    assert_flat(live, 1000, x, subject)


@pytest.mark.cuda
@pytest.mark.simulated
@pytest.mark.parametrize("new_wrappers", [False, True], ids=["replays", "wrappers"])
def test_on_a_gpu(new_wrappers, long):
    subject = Writing(dg, "cuda")
    x, kept, seen = subject.input(), dg.Graphed(subject, strict=True), []
    for _ in range(2):
        for _ in range((20 if new_wrappers else 100) * (25 if long else 1)):
            graphed = dg.Graphed(subject, strict=True) if new_wrappers else kept
            graphed(x), graphed(x), graphed(x)
        dg.cuda.synchronize()
        now = simulator.counts()
        seen.append((now["live_bytes"], now["live_graphs"], sys.getrefcount(x), sys.getrefcount(subject)))
    assert seen[0] == seen[1] and seen[0][1] > 0
