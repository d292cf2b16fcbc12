"""Tensors on a GPU: moving them, mixing devices, late errors, memory and DLPack."""

import copy
import threading

import numpy as np
import pytest
import simulator
import torch
from helpers import DTYPES, as_ours, as_torch, assert_close, assert_equal, randn

import dsgraph as dg
from dsgraph import _C
from dsgraph.nn import functional as F

pytestmark = pytest.mark.cuda


def test_every_way_of_making_one():
    made = [
        dg.tensor([0, 1], device="cuda"),
        dg.tensor(np.arange(2.0)[::-1][::-1], dtype=dg.int64, device="cuda:0"),
        dg.arange(2, device="cuda"),
        dg.arange(2).cuda(),
        dg.arange(2.0).to("cuda", dg.int64),
        dg.arange(2.0).to(dg.arange(1, device="cuda")),
        dg.cat([dg.zeros(1, dtype=dg.int64, device="cuda"), dg.full((1,), 1, device="cuda")]),
        copy.deepcopy(dg.ones(2, dtype=dg.int64, device="cuda").cumsum(0) - 1),
    ]
    assert dg.cuda.is_available()
    assert [(x.device, x.dtype, x.tolist()) for x in made] == [("cuda:0", dg.int64, [0, 1])] * len(made)
    assert made[0].to("cuda") is made[0].cuda() is made[0]
    assert repr(made[0]) == "tensor([0, 1], device='cuda:0')"


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "view",
    [
        lambda x: x,
        lambda x: x.T,
        lambda x: x[1:, ::3],
        lambda x: x[:1].expand(4, -1),
        lambda x: x[2, 3],
        lambda x: x[:0],
    ],
)
def test_a_round_trip_of_any_layout(view, dtype):
    source = as_ours((torch.rand(40, 70) * 2).to(getattr(torch, dtype)))
    assert_equal(view(source).cuda().cpu(), view(source))
    assert_equal(view(source.cuda()).cpu(), view(source))


@pytest.mark.parametrize("dtype", [dg.uint8, dg.float16, dg.float32, dg.float64], ids=str)
@pytest.mark.parametrize("shape", [(16, 16), (3, 70, 45), (2, 2, 33, 64)])
def test_tiled_transposition_alone_and_in_a_chain(shape, dtype):
    x = (abs(randn(*shape)) * 20).to(dtype).transpose(-1, -2)
    assert_equal(x.contiguous(), x.cpu())
    graphed = dg.Graphed(lambda x: (x + x.shape[0]).contiguous(), strict=True)
    assert_equal([graphed(x), graphed(x)], [x.cpu() + x.shape[0]] * 2)


def test_a_copy_between_devices_casts_broadcasts_and_leaves_the_gaps():
    for to, source in [("cuda", "cpu"), ("cpu", "cuda")]:
        whole = dg.zeros(2, 4, device=to)
        whole[:, ::2] = dg.tensor([1, 2], device=source)
        assert whole.tolist() == [[1, 0, 2, 0]] * 2


def test_the_host_may_change_its_memory_as_soon_as_an_upload_returns():
    for size in (8, 100_000):
        array = np.ones(size, np.float32)
        uploaded = dg.from_numpy(array).cuda()
        array[:] = 0
        assert uploaded.sum().item() == size


def test_numbers_and_indices_may_stay_on_the_host():
    x = dg.arange(6, device="cuda").reshape(2, 3)
    assert (x * dg.tensor(2) + 1)[[1], np.array([-1])].tolist() == [11]
    assert x[x > 3].tolist() == [4, 5]
    x[dg.tensor([True, False])] = 9
    assert x.tolist() == [[9, 9, 9], [3, 4, 5]]


@pytest.mark.parametrize("mode", ["constant", "reflect", "replicate", "circular"])
def test_padding(mode):
    x = randn(2, 3, 4, 5)
    assert_equal(F.pad(x, (1, 2, 3, 0), mode), F.pad(x.cpu(), (1, 2, 3, 0), mode))


@pytest.mark.parametrize(
    ("statement", "error", "message"),
    [
        ("x + dg.ones(2)", ValueError, "different devices, cuda:0 and cpu"),
        ("np.ones(2, np.float32) @ x", ValueError, "different devices"),
        ("dg.cat([x, x, x, x, x.cpu()])", ValueError, "different devices"),
        ("dg.ones(2)[x.to(dg.int64)]", ValueError, "different devices"),
        ("x.numpy()", TypeError, r"call \.cpu\(\) first"),
        ("np.asarray(x)", TypeError, "cuda:0"),
        ("x.to('cuda:63')", RuntimeError, "no device cuda:63"),
        ("x.to('cuda:64')", ValueError, "no device"),
        ("x.__dlpack__(stream=0)", ValueError, "no CUDA stream"),
        ("x.__dlpack__(dl_device=(1, 0), copy=False)", BufferError, "cannot export"),
        ("dg.ones(2**46, device='cuda')", MemoryError, "cannot allocate .* on cuda:0, which has .* MiB free"),
    ],
)
def test_bad_input(statement, error, message):
    x = dg.ones(2, device="cuda")
    with pytest.raises(error, match=message):
        exec(statement, {"dg": dg, "np": np, "x": x})
    assert x.sum().item() == 2


@pytest.mark.parametrize("wait", [lambda x: dg.cuda.synchronize(), dg.Tensor.tolist, dg.Tensor.cpu])
def test_a_bad_index_or_divisor_is_raised_once_by_the_next_wait(wait):
    x = dg.arange(3, device="cuda")
    x[x + 7][:1]
    with pytest.raises(IndexError, match=r"index [789] is out of range for a dimension of size 3"):
        wait(x)
    x // x
    with pytest.raises(ZeroDivisionError):
        wait(x)
    assert x.tolist() == [0, 1, 2]


def test_a_module_moves_with_its_integer_buffers():
    norm = dg.nn.BatchNorm2d(3).to("cuda", dg.float16)
    assert {(x.device, x.dtype) for x in norm.state_dict().values()} == {
        ("cuda:0", dg.float16),
        ("cuda:0", dg.int64),
    }
    norm(randn(2, 3, 4, 4).to(dg.float16))
    assert norm.cpu().num_batches_tracked.numpy() == 1


def test_64_bit_indexing(simulated):
    """It starts at a span of 2^30. The simulator would take too long to fill the 4 GiB that need it."""
    rows = _C.empty_strided((5, 8), (2 ** (28 if simulated else 30) + 8, 1), dg.uint8, "cuda")
    rows.copy_(dg.arange(40).reshape(5, 8))
    assert rows.sum(0).tolist() == [80 + 5 * column for column in range(8)]
    assert rows[[4], [7]].item() == 39
    del rows
    _C.cuda_trim()


def test_the_longest_chain_over_the_most_dimensions():
    tensors = [randn(*[2] * 8).permute(*range(7, -1, -1)) for _ in range(23)] + [randn(*[2] * 8)]
    graphed = dg.Graphed(lambda *xs: sum(xs[1:], xs[0]), strict=True)
    assert_equal(graphed(*tensors), graphed(*tensors))


def test_a_new_thread_needs_no_setting_up():
    x, results = randn(5, 5), []
    thread = threading.Thread(target=lambda: results.append((x @ x).cpu()))
    thread.start()
    thread.join()
    assert_close(results, [x.cpu() @ x.cpu()])


@pytest.mark.simulated
def test_a_second_device():
    x = randn(4, 4)
    other = x.to("cuda:1")
    graphed = dg.Graphed(lambda x: (x @ x).softmax(0), strict=True)
    results = [graphed(y) for y in (x, other, x, other)]
    assert [y.device for y in results] == ["cuda:0", "cuda:1"] * 2
    assert_equal(results[1:], [results[0]] * 3)
    with pytest.raises(ValueError, match="cuda:0 and cuda:1"):
        x + other
    with pytest.raises(dg.CaptureError, match="more than one GPU"):
        dg.Graphed(lambda x: x.to("cuda:1"), strict=True)(x)


# ---- Memory ----


@pytest.mark.simulated
def test_freed_memory_is_reused_with_no_wait(counted):
    x = randn(1000)
    (x + 1) * 2
    with counted() as seen:
        for _ in range(20):
            (x + 1) * 2
    assert (seen["allocations"], seen["synchronisations"]) == (0, 0)


@pytest.mark.simulated
def test_a_full_device_first_gets_the_cache_back():
    _C.cuda_trim()
    simulator.set_memory_limit(simulator.counts()["live_bytes"] + (10 << 20))
    for mebibytes in (6, 8, 7):
        assert dg.ones(mebibytes << 17, dtype=dg.int64, device="cuda")[-1].item() == 1
    with pytest.raises(MemoryError, match=r"for a uint8 tensor of shape \(20971520,\)"):
        dg.ones(20 << 20, dtype=dg.uint8, device="cuda")
    assert dg.ones(1, device="cuda").item() == 1


# ---- DLPack ----


class Producer:
    """Another library's tensor, whose values are written on a stream of its own."""

    def __init__(self, stream, values):
        self.stream, self.tensor = stream, dg.zeros(len(values), device="cuda")
        dg.cuda.synchronize()
        with stream:
            self.tensor.copy_(dg.tensor(values))

    def __dlpack_device__(self):
        return self.tensor.__dlpack_device__()

    def __dlpack__(self, stream):
        assert stream == 1
        with self.stream:
            return self.tensor.__dlpack__(stream=stream)


def test_an_import_waits_for_the_producers_stream(streams):
    assert dg.from_dlpack(Producer(streams[0], [1.0, 2.0])).tolist() == [1, 2]


def test_an_export_is_ready_on_the_consumers_stream_and_is_not_reused_under_it(streams):
    result = dg.zeros(1000, device="cuda")
    dg.cuda.synchronize()
    x = dg.ones(1000, device="cuda") * 3
    assert x.__dlpack_device__() == (2, 0)
    theirs = dg.from_dlpack(x.__dlpack__(stream=streams[0].handle))
    with streams[0]:
        result.copy_(theirs)
    del x, theirs
    assert dg.stack([dg.zeros(1000, device="cuda") for _ in range(9)]).sum().item() == 0
    with streams[0]:
        assert result.tolist() == [3] * 1000


def test_an_export_shares_memory_or_copies_to_the_cpu():
    x = dg.zeros(2, 3, device="cuda")
    dg.from_dlpack(x.T)[1] = 5
    assert np.from_dlpack(x, device="cpu").tolist() == [[0, 5, 0]] * 2
    assert as_torch(dg.from_dlpack(x[:0])).shape == (0, 3)
