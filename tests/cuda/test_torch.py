"""Replays over torch's own CUDA tensors."""

import copy
import gc
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
import workloads
from helpers import assert_close, assert_equal, counts
from on_device import CLOSE, DEVICE, ERRORS, SECOND, assert_replays, randn, side_stream, warmed
from torch import nn

import dsgraph as dg
from dsgraph._base.errors import Decline
from dsgraph._record import session

pytestmark = [pytest.mark.cuda, pytest.mark.usefixtures("exact_inference")]

SEEN = []


@torch.library.custom_op("dsgraph_gpu_tests::note", mutates_args=())
def note(x: torch.Tensor) -> None:
    SEEN.append(x.sum().item())


def mlp():
    return nn.Sequential(nn.Linear(64, 256), nn.LayerNorm(256), nn.GELU(), nn.Linear(256, 64)).to(DEVICE)


def convnet():
    layers = [nn.Conv2d(8, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 8, 1)]
    return nn.Sequential(*layers, nn.GroupNorm(2, 8)).to(DEVICE)


@pytest.fixture(params=["our_graph", "torchs_graph"])
def target(request):
    """Of a batch of 64 features. A foreign step makes torch the owner of the capture."""
    model = mlp()
    return model if request.param == "our_graph" else lambda x: model(model(x).topk(64).values)


# ---- Inputs and results ----


def test_held_outputs_survive_later_calls(target, inference):
    assert_replays(target, lambda: (randn(8, 64),))


def test_an_input_may_lie_at_a_new_address_on_every_call(target):
    pool = randn(1024)
    inputs = [pool[offset : offset + 512].view(8, 64) for offset in range(20)]
    graphed = dg.Graphed(target, strict=True)
    assert_close([graphed(x) for x in inputs], [target(x.clone()) for x in inputs], **CLOSE)
    assert counts(graphed) == (1, 19, 0)


def test_a_large_input_may_too():
    """It is bound by address, and here there are more addresses than a program keeps captures for."""
    size = 9 << 20
    pool = randn(size + 12 * 64)
    graphed = dg.Graphed(lambda x: x * 2, strict=True)
    for offset in [*range(0, 12 * 64, 64)] * 2 + [0, 0, 0, 1, 1, 1]:
        x = pool[offset : offset + size]
        assert torch.equal(graphed(x), x * 2)


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_results_are_torchs_own_with_eagers_strides(memory_format):
    model = convnet().eval().to(memory_format=memory_format)
    x = randn(2, 8, 12, 12).contiguous(memory_format=memory_format)
    graphed, expected = warmed(model, x), model(x)
    gc.collect()
    before = torch.cuda.memory_allocated()
    result = graphed(x)
    assert torch.cuda.memory_allocated() - before >= result.nbytes
    assert_close(result, expected, check_stride=True, **CLOSE)
    result.resize_(4 * result.numel()).zero_()
    assert_close(graphed(x), expected, **CLOSE)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_a_transposition_of_ragged_tiles(dtype):
    assert_replays(lambda x: x.mT.contiguous(), lambda: (randn(3, 70, 45, dtype=dtype),), 0)


def test_changed_weights_are_seen():
    model, x = mlp(), randn(8, 64)
    graphed = warmed(model, x)
    model[0].weight.normal_(std=0.1)
    assert_close(graphed(x), model(x), **CLOSE)
    assert counts(graphed) == (1, 3, 0)


def test_cpu_tensors_as_arguments_and_results(inference):
    model = mlp()

    def function(x, scale):
        y = model(x.to(DEVICE)) * scale
        return y, y.cpu(), x + 1

    assert_replays(function, lambda: (torch.randn(8, 64), torch.rand(()) + 1))


@pytest.mark.parametrize("rows", [1, 256])
def test_a_pinned_argument_may_be_overwritten_once_the_call_returns(rows):
    model, x = mlp(), torch.randn(rows, 64).pin_memory()
    graphed = warmed(lambda x: model(x.to(DEVICE)), x)
    expected = model(x.to(DEVICE))
    torch.cuda._sleep(SECOND // 10)
    result = graphed(x)
    x.zero_()
    assert_close(result, expected, **CLOSE)


@pytest.mark.parametrize("place", ["dense", "transposed", "cpu"])
def test_call_into(target, place):
    out = {"dense": randn(8, 64), "transposed": randn(64, 8).T, "cpu": torch.empty(8, 64)}[place]
    graphed = dg.Graphed(target, strict=True)
    for _ in range(4):
        x, version = randn(8, 64), out._version
        assert dg.call_into(graphed, out, x) is out
        assert_close(out.to(DEVICE), target(x), **CLOSE)
        assert out._version > version
    assert counts(graphed) == (1, 3, 0)


# ---- State ----


@pytest.mark.parametrize("length", [8, 2048], ids=["copied", "bound_by_address"])
def test_caches_are_written_in_place(length, inference):
    def step(x, position, keys, values):
        keys.index_copy_(1, position, x)
        values[:, position] = x * 2
        values[:, -1] += 1
        return (x @ keys.mT / 8).softmax(-1) @ values

    caches = [[randn(4, length, 64), randn(4, length, 64)] for _ in range(2)]
    twins = copy.deepcopy(caches)
    graphed = dg.Graphed(step, strict=True)
    for i in range(7):
        args = randn(4, 1, 64), torch.tensor([i], device=DEVICE)
        assert_close(graphed(*args, *caches[i % 2]), step(*args, *twins[i % 2]), **CLOSE)
    assert_close(caches, twins)
    assert counts(graphed) == (1, 6, 0)


@pytest.mark.parametrize("cudnn", [True, False])
def test_batch_norm_in_training_updates_its_statistics_once_per_call(cudnn):
    torch.backends.cudnn.enabled = cudnn
    model = convnet().train()
    twin = copy.deepcopy(model)
    graphed = dg.Graphed(model, strict=True)
    for _ in range(5):
        x = randn(4, 8, 12, 12)
        assert_close(graphed(x), twin(x), **CLOSE)
    assert_close(list(model.buffers()), list(twin.buffers()), **CLOSE)
    assert counts(graphed) == (1, 4, 0)


def test_a_value_read_on_the_host_picks_the_variant():
    def function(x):
        return x.topk(2).values if x.sum() > 0 else x * 3

    graphed = dg.Graphed(function, strict=True)
    for sign in [1, -1] * 4:
        x = randn(8).abs() * sign
        assert_close(graphed(x), function(x))
    assert counts(graphed) == (2, 6, 0)


def test_evicting_a_program_harms_no_other(target):
    graphed = dg.Graphed(target, strict=True, max_programs=2)
    inputs = [randn(rows, 64) for rows in (8, 8, 4, 4, 8, 2, 2, 8, 4, 4, 8)]
    results = [graphed(x) for x in inputs]
    dg.reset(graphed)
    torch.cuda.empty_cache()
    assert_close(results, [target(x) for x in inputs], **CLOSE)


# ---- Streams ----


def test_a_replay_does_not_wait_for_the_device(target):
    x = randn(8, 64)
    graphed = warmed(target, x)
    awake = torch.cuda.Event()
    torch.cuda._sleep(SECOND)
    awake.record()
    torch.cuda.set_sync_debug_mode("error")
    try:
        result = graphed(x)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not awake.query()
    assert_close(result, target(x), **CLOSE)


@pytest.mark.parametrize("warm", [False, True], ids=["recorded_there", "recorded_elsewhere"])
def test_a_call_runs_on_torchs_current_stream(target, warm):
    inputs, results = [randn(8, 64) for _ in range(4)], []
    graphed = warmed(target, randn(8, 64)) if warm else dg.Graphed(target, strict=True)
    with torch.cuda.stream(side := side_stream()):
        for values in inputs:
            x = torch.zeros_like(values)
            torch.cuda._sleep(SECOND // 20)
            results.append(graphed(x.copy_(values)).clone())
            assert torch.cuda.current_stream() == side
    side.synchronize()
    assert_close(results, [target(x) for x in inputs], **CLOSE)
    assert dg.stats(graphed).captures == 1


def test_streams_hand_the_arena_over_with_no_help_from_the_caller(target):
    inputs, results = [randn(512, 64) for _ in range(30)], []
    graphed = warmed(target, inputs[0])
    # All three wake at the same moment, each with a queue of replays.
    torch.cuda._sleep(SECOND // 4)
    streams = [torch.cuda.current_stream(), side_stream(), side_stream()]
    for i, x in enumerate(inputs):
        with torch.cuda.stream(streams[i % 3]):
            results.append(graphed(x))
    torch.cuda.synchronize()
    assert_close(results, [target(x) for x in inputs], **CLOSE)


@pytest.mark.parametrize("own_streams", [False, True])
def test_threads(target, own_streams):
    inputs = [[randn(8, 64) for _ in range(25)] for _ in range(4)]
    graphed = warmed(target, inputs[0][0])
    start = threading.Barrier(len(inputs), timeout=60)

    # A thread must not wait for the whole device, or draw random numbers, while another may be capturing.
    def work(batch, stream):
        with torch.no_grad(), torch.cuda.stream(stream):
            start.wait()
            return [graphed(x) for x in batch]

    streams = [side_stream() if own_streams else None for _ in inputs]
    with ThreadPoolExecutor(len(inputs)) as pool:
        results = list(pool.map(work, inputs, streams))
    torch.cuda.synchronize()
    assert_close(results, [[target(x) for x in batch] for batch in inputs], **CLOSE)
    assert counts(graphed) == (1, 102, 0)


def test_inside_another_capture_it_declines_and_is_captured_as_eager_is(target):
    x = randn(8, 64)
    graphed = dg.Graphed(target)
    for _ in range(3):
        graphed(x)
    gc.collect()  # destroying an earlier test's graph would end the capture
    graph = torch.cuda.CUDAGraph()
    with pytest.warns(dg.EagerWarning, match="capture of another") as caught, torch.cuda.graph(graph):
        result = graphed(x)
    assert caught.pop(dg.EagerWarning).message.reason == "mode"
    x.normal_()
    graph.replay()
    assert_close([result, graphed(x)], [target(x)] * 2, **CLOSE)
    assert counts(graphed) == (1, 3, 1)


def test_dlpack_from_a_side_stream_of_torchs():
    for value in (1.0, 2.0, 3.0):  # the first round compiles, which would hide a race
        with torch.cuda.stream(side_stream()):
            x = torch.zeros(1024, device=DEVICE)
            torch.cuda._sleep(SECOND // 10)
            ours = dg.from_dlpack(x.fill_(value))
        assert_equal(ours * 2, torch.full((1024,), 2 * value))


def test_dlpack_to_a_side_stream_of_torchs():
    ones, side = dg.ones(1024, device=DEVICE), torch.cuda.Stream()
    for value in (1.0, 2.0, 3.0):
        scale = dg.tensor([value], device=DEVICE)
        torch.cuda._sleep(SECOND // 10)  # torch's default stream is dsgraph's too
        ours = ones * scale
        with torch.cuda.stream(side):
            shared = torch.from_dlpack(ours)
            assert shared.device.type == DEVICE
            assert_equal(shared.cpu(), torch.full((1024,), value))
            shared.zero_()
        side.synchronize()
        assert_equal(ours, torch.zeros(1024))


# ---- Foreign steps ----


@pytest.mark.parametrize("dtype", ERRORS, ids=str)
@pytest.mark.parametrize("masking", ["none", "causal", "boolean", "additive"])
def test_attention_runs_inside_the_graph(masking, dtype, activity):
    project = nn.Linear(64, 3 * 64).to(DEVICE, dtype)

    def attend(x, mask):
        query, key, value = project(x).unflatten(2, (3, 2, 32)).permute(2, 0, 3, 1, 4)
        y = F.scaled_dot_product_attention(query, key, value, mask, is_causal=masking == "causal")
        return y.transpose(1, 2).flatten(2).tanh()

    def make_args():
        """Torch pads a mask of this width, and its kernels insist on the padded strides."""
        scores = randn(2, 1, 13, 13, dtype=dtype)
        visible = (scores > 0) | torch.eye(13, dtype=torch.bool, device=DEVICE)
        return randn(2, 13, 64, dtype=dtype), {"boolean": visible, "additive": scores}.get(masking)

    graphed = assert_replays(attend, make_args, ERRORS[dtype])
    activity.clear()
    graphed(*make_args())
    assert activity == {"graphs": 1}


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x * 2).topk(3).values + 1,
        lambda x: x.T.flip(0).exp().topk(2)[1] * 2,
        lambda x: torch.atan2(x[:1].expand(8, 64), x + 1).tril(),
        lambda x: F.max_pool2d(x[None], 2, return_indices=True),
        lambda x: F.batch_norm(x.view(2, 4, 8, 8) * 2, None, None, x[0, :4], x[1, :4], training=True) + 1,
    ],
    ids=["topk", "indices", "broadcast", "deferred", "cudnn"],
)
def test_foreign_steps_share_one_graph_with_our_kernels(function, activity, inference):
    graphed = assert_replays(function, lambda: (randn(8, 64),))
    activity.clear()
    graphed(randn(8, 64))
    assert activity == {"graphs": 1}


def test_a_custom_op_runs_between_graphs_once_per_call(activity):
    def function(x):
        y = x + 1
        torch.ops.dsgraph_gpu_tests.note(y)
        return y.flip(0) * 2

    SEEN.clear()
    graphed = dg.Graphed(function, strict=True)
    for value in range(5):
        activity.clear()
        assert graphed(torch.full((2,), float(value), device=DEVICE)).tolist() == [2 * value + 2] * 2
    assert SEEN == [2, 4, 6, 8, 10]
    assert activity == {"steps": 1, "graphs": 1}


@pytest.mark.parametrize("source", ["default", "cpu", "generator", "mixed"])
def test_random_draws_and_the_generators_final_states_are_eagers(source, activity, inference):
    generator = torch.Generator(DEVICE)
    function, steady = {
        "default": (lambda x: F.dropout(x + torch.randn_like(x), 0.5) * 2, {"graphs": 1}),
        "cpu": (lambda x: (x + 1) * torch.rand(x.shape).to(x.device), {"steps": 1}),
        "generator": (lambda x: x + torch.rand(x.shape, device=x.device, generator=generator), {"steps": 1}),
        "mixed": (
            lambda x: torch.rand_like(x) + torch.randperm(64, device=x.device) + torch.randn_like(x),
            {"steps": 1, "graphs": 2},
        ),
    }[source]
    x = randn(8, 64)

    def draws(call):
        torch.manual_seed(1)
        generator.manual_seed(2)
        results = []
        for _ in range(5):
            activity.clear()
            results += [call(x), randn(3)]
        return results, [torch.get_rng_state(), torch.cuda.get_rng_state(), generator.get_state()]

    expected, expected_states = draws(function)
    results, states = draws(graphed := dg.Graphed(function, strict=True))
    assert_close(results, expected)
    assert_equal(states, expected_states)
    assert counts(graphed) == (1, 4, 0)
    assert activity == steady


def test_graphs_that_draw_may_be_captured_in_one_mode_and_launched_in_another():
    """Some versions of torch share the generator's state between all graphs."""
    x = torch.zeros(64, device=DEVICE)
    wrappers = {}
    for mode in (torch.inference_mode, torch.no_grad):
        with mode():
            wrappers[mode] = warmed(lambda x: x + torch.rand_like(x), x)
    for mode, graphed in wrappers.items():
        with mode():
            torch.manual_seed(1)
            result = graphed(x)
            torch.manual_seed(1)
            assert_equal(result, torch.rand_like(x))
        assert counts(graphed) == (1, 3, 0)


def test_a_bad_index_raises_at_torchs_next_wait(cuda_python):
    """In a process of its own: as in eager, it is a device-side assertion, which ends the context."""
    script = """
import os, torch, dsgraph as dg
torch.set_grad_enabled(False)
graphed = dg.Graphed(torch.nn.Embedding(10, 8).cuda(), strict=True)
good, bad = torch.tensor([[1, 9], [1, 10]]).cuda()
for _ in range(3):
    graphed(good).cpu()
torch.cuda._sleep(2_000_000_000)
result = graphed(bad)
print("queued", dg.stats(graphed).replays, flush=True)
try:
    torch.cuda.synchronize()
except RuntimeError as error:
    print("raised", error, flush=True)
os._exit(0)
"""
    child = subprocess.run([*cuda_python, "-c", script], capture_output=True, text=True, timeout=100)
    assert "queued 3" in child.stdout, child.stderr
    assert "device-side assert" in child.stdout.partition("raised")[2], child.stdout


# ---- Precision ----


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("build", "shape"), [(mlp, (8, 64)), (convnet, (2, 8, 12, 12))])
class TestHalfPrecision:
    def test_weights(self, build, shape, dtype):
        assert_replays(build().eval().to(dtype), lambda: (randn(*shape, dtype=dtype),), ERRORS[dtype])

    def test_autocast_is_part_of_the_key(self, build, shape, dtype, inference):
        model = build().eval()
        graphed = assert_replays(model, lambda: (randn(*shape),))
        with torch.autocast(DEVICE, dtype):
            assert_replays(model, lambda: (randn(*shape),), ERRORS[dtype], graphed)


@pytest.mark.parametrize("op", ["matmul", "conv"])
def test_the_tf32_switches_are_part_of_the_key(op):
    switches, function, args = {
        "matmul": (torch.backends.cuda.matmul, lambda a, b: a @ b, (randn(256, 256), randn(256, 256))),
        "conv": (
            torch.backends.cudnn,
            lambda x, w: F.conv2d(x, w),
            (randn(4, 64, 16, 16), randn(64, 64, 1, 1)),
        ),
    }[op]
    exact = function(*(x.double() for x in args))
    graphed = dg.Graphed(function, strict=True)
    for allowed in [True, False] * 3:
        switches.allow_tf32 = allowed
        assert workloads.relative_error(graphed(*args), exact) < (2e-3 if allowed else 2e-5)
    assert counts(graphed) == (2, 4, 0)


# ---- Whole models ----


def on_device(name, dtype):
    workload = workloads.build(name)
    module = workload.module.to(DEVICE, dtype)

    def make_args():
        return tuple(x.to(DEVICE, dtype if x.is_floating_point() else x.dtype) for x in workload.inputs())

    module(*make_args())  # the anchor generator moves its tensors on first use
    return module, make_args


HEAVY = "gpt2_8-float16", "resnet50-float16", "resnet50-float32", "rpn-float16"


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        pytest.param(name, dtype, marks=[pytest.mark.heavy] * (f"{name}-{dtype}" in HEAVY))
        for name in "mlp gru_steps mobilenet minilm_16 minilm_128 gpt2_8 resnet50 rpn".split()
        for dtype in ("float32", "float16")
    ],
)
def test_workload(name, dtype, activity):
    module, make_args = on_device(name, getattr(torch, dtype))
    graphed = assert_replays(module, make_args, 1e-3 if dtype == "float32" else 0.1)
    activity.clear()
    graphed(*make_args())
    assert activity["steps"] == 0


def test_tf32s_noise_in_a_deep_network_does_not_fail_the_self_check():
    torch.backends.cudnn.allow_tf32 = True
    assert_replays(*on_device("resnet50", torch.float32), 0.1)


@pytest.mark.parametrize("name", ["mlp", "gru_steps", "mobilenet", "minilm_16"])
def test_torchs_kernels_take_over_if_ours_fail_the_self_check(name, activity, monkeypatch):
    def fail(*args, **kwargs):
        raise Decline("self-check", "it is made to fail")

    module, make_args = on_device(name, torch.float32)
    graphed, args = dg.Graphed(module), make_args()
    with monkeypatch.context() as patch, pytest.warns(dg.EagerWarning, match="torch's own") as caught:
        patch.setattr(session, "check_outputs", fail)
        assert_close(graphed(*args), module(*args), **CLOSE)
    assert caught.pop(dg.EagerWarning).message.reason == "self-check"
    assert_replays(module, make_args, graphed=graphed)
    assert dg.stats(graphed).foreign_ops > 20
    activity.clear()
    graphed(*args)
    assert activity["graphs"] > 0 and activity["steps"] == 0
