"""Torch's part in a GPU's program, as far as it can be tested with torch on the CPU."""

import contextlib
import threading
import types

import pytest
import torch
from helpers import assert_close, build_programs_for, counts
from simulator import client
from simulator.client import api

import dsgraph as dg
from dsgraph._record import self_check
from dsgraph._torch import foreign, gpu, gpu_memory, lowering
from dsgraph._torch.schema import describe

pytestmark = pytest.mark.cuda
aten = torch.ops.aten


@pytest.fixture(autouse=True)
def programs_on_the_gpu(monkeypatch):
    build_programs_for(monkeypatch, "cuda")


@pytest.fixture
def fake_torch(monkeypatch):
    """Stands in for torch's graphs, and for its `roll` on the GPU. `during_capture` is called inside each."""
    fake = types.SimpleNamespace(stream=None, streams=[], pool={}, during_capture=lambda: None)

    class Graph:
        def capture_begin(self, capture_error_mode):
            fake.streams.append(fake.stream)
            with client.on_device(0):
                api.cuStreamBeginCapture_v2(fake.stream, client.THREAD_LOCAL)

        def capture_end(self):
            with client.on_device(0):
                nodes = client.end_capture(fake.stream)
                self.executable = client.create(api.cuGraphInstantiateWithFlags, nodes, 0)

        def replay(self):
            with client.on_device(0):
                api.cuGraphLaunch(self.executable, None)

    def roll(step, x):
        if fake.stream:
            fake.during_capture()
        else:  # a capture cannot allocate
            fake.pool[step] = dg.zeros(x.shape, device=x.device)
        result = fake.pool[step]
        result[1:], result[:1] = x[:-1], x[-1:]
        return (result,)

    def as_stream(handle=0, device=None):
        return types.SimpleNamespace(cuda_stream=handle, wait_stream=lambda other: None)

    @contextlib.contextmanager
    def on_stream(stream):
        fake.stream = stream.cuda_stream
        try:
            yield
        finally:
            fake.stream = None

    run = foreign.ForeignStep.__call__
    monkeypatch.setattr(
        foreign.ForeignStep, "__call__", lambda s, *xs: (roll if s.capturable else run)(s, *xs)
    )
    monkeypatch.setattr(gpu, "is_capturable", lambda op, *_: op.name == "roll.default")
    monkeypatch.setattr(gpu_memory, "pool_bytes", lambda graph: 0)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    monkeypatch.setattr(torch.cuda, "ExternalStream", as_stream)
    monkeypatch.setattr(torch.cuda, "current_stream", as_stream)
    monkeypatch.setattr(torch.cuda, "stream", on_stream)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    return fake


def rolled(x):
    return (x * 2).roll(1).exp()


@pytest.mark.simulated
@pytest.mark.parametrize(
    ("function", "graphs"), [(rolled, 1), (lambda x: rolled(rolled(x / 9).flip(0) / 9), 2)]
)
def test_foreign_steps_share_a_graph_unless_they_need_the_host(function, graphs, fake_torch, counted):
    graphed, inputs = dg.Graphed(function, strict=True), torch.randn(4, 6)
    graphed(inputs[0])
    with counted() as seen:
        assert_close([graphed(x) for x in inputs], [function(x) for x in inputs])
    assert (seen["graph_launches"], len(set(fake_torch.streams))) == (4 * graphs, graphs)


@pytest.mark.simulated
def test_a_dead_graphs_stream_serves_the_next(fake_torch):
    for _ in range(3):
        dg.Graphed(rolled, strict=True)(torch.ones(3))
    assert len(fake_torch.streams) == 3 and len(set(fake_torch.streams)) == 1


@pytest.mark.simulated
def test_an_exception_inside_torchs_capture_costs_only_the_graph(fake_torch):
    fake_torch.during_capture = lambda: 1 / 0
    graphed, inputs = dg.Graphed(rolled), torch.randn(3, 6)
    with pytest.warns(dg.EagerWarning, match="kernel by kernel.*ZeroDivisionError"):
        assert_close([graphed(x) for x in inputs], [rolled(x) for x in inputs])
    assert counts(graphed) == (1, 2, 0)


@pytest.mark.simulated
def test_ctrl_c_inside_torchs_capture_reaches_the_caller(fake_torch):
    def interrupt():
        fake_torch.during_capture = lambda: None
        raise KeyboardInterrupt

    fake_torch.during_capture = interrupt
    graphed, x = dg.Graphed(rolled, strict=True), torch.randn(6)
    with pytest.raises(KeyboardInterrupt):
        graphed(x)
    assert_close([graphed(x), graphed(x)], [rolled(x)] * 2)


@pytest.mark.simulated
def test_another_thread_waits_for_the_device_only_after_torchs_capture(fake_torch):
    waiter = threading.Thread(target=dg.cuda.synchronize)
    fake_torch.during_capture = lambda: (waiter.start(), waiter.join(0.2))
    graphed, x = dg.Graphed(rolled, strict=True), torch.randn(6)
    assert_close([graphed(x), graphed(x)], [rolled(x)] * 2)
    waiter.join()


def test_a_failed_self_check_leaves_every_op_to_torch(monkeypatch):
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.LayerNorm(4), torch.nn.GELU()).eval()
    graphed, inputs = dg.Graphed(model), torch.randn(3, 2, 4)
    with monkeypatch.context() as broken, pytest.warns(dg.EagerWarning, match="torch's own kernels"):
        broken.setattr(self_check, "_agree", lambda *_: False)
        first = graphed(inputs[0])
    with torch.no_grad():
        assert_close([first, *map(graphed, inputs[1:])], [model(x) for x in inputs])
    assert (counts(graphed), dg.stats(graphed).foreign_ops) == ((1, 1, 1), 3)


# ---- The rules for ops that torch uses only on a GPU, against what they stand for ----


def lowered(overload, *args):
    ours = [dg.from_dlpack(x.detach()).cuda() if isinstance(x, torch.Tensor) else x for x in args]
    return next(iter(lowering.lower(describe(overload).name, ours, {}, on_gpu=True)), None)


@pytest.mark.parametrize("bias", [True, False])
def test_the_fused_gru_cell(bias):
    cell, x, hidden = torch.nn.GRUCell(5, 7, bias), torch.randn(3, 5), torch.randn(3, 7)
    gates = x @ cell.weight_ih.T, hidden @ cell.weight_hh.T
    actual = lowered(aten._thnn_fused_gru_cell.default, *gates, hidden, cell.bias_ih, cell.bias_hh)
    assert_close(actual, cell(x, hidden))


def test_cudnns_batch_norm():
    x, (weight, bias, mean, variance) = torch.randn(2, 3, 4, 4).half(), torch.rand(4, 3)
    expected = torch.nn.functional.batch_norm(x, mean, variance, weight, bias, eps=0.1)
    operands = (x, weight, bias, mean, variance)
    assert_close(lowered(aten.cudnn_batch_norm.default, *operands, False, 0.5, 0.1), expected)
    assert_close(lowered(aten._batch_norm_no_update.default, *operands, 0.5, 0.1), expected)
    assert lowered(aten.cudnn_batch_norm.default, *operands, True, 0.5, 0.1) is None
    assert describe(aten.cudnn_batch_norm.default).written((*operands, True), {}) == [mean, variance]


def test_softmax_from_half_to_float():
    x = torch.randn(3, 9).half()
    assert_close(lowered(aten._softmax.default, x, 1, True), x.float().softmax(1))


def test_attention_draws_only_with_dropout():
    op, x = describe(aten._scaled_dot_product_efficient_attention.default), torch.ones(1)
    assert [op.draws((x, x, x, None, False, *rest), {}) for rest in [(), (0.0,), (0.1,)]] == [
        False,
        False,
        True,
    ]
