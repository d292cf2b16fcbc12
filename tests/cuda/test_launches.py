"""How much a GPU has to run for each layer of a transformer: kernels, library calls and copies alike."""

import copy

import pytest
import simulator
import torch
import torch.nn.functional as F
from helpers import assert_close, only_program
from on_device import DEVICE, ERRORS, assert_replays, randn, warmed
from transformers import BertConfig, BertModel, LlamaConfig, LlamaForCausalLM, StaticCache
from workloads import relative_error

import dsgraph as dg

pytestmark = [pytest.mark.cuda, pytest.mark.usefixtures("exact_inference")]

SIZES = {"vocab_size": 50, "hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4}


def work_of(call):
    """Its result, and the work that it gave the device."""
    before = simulator.counts()["work"]
    result = call()
    return result, simulator.counts()["work"] - before


def decode_work(layers, dtype, batch):
    config = LlamaConfig(num_hidden_layers=layers, num_key_value_heads=2, **SIZES)
    model = LlamaForCausalLM(config).eval().to(DEVICE, dtype)
    tokens = torch.randint(50, (batch, 6), device=DEVICE)
    cache = StaticCache(config, max_cache_len=16)
    model(tokens[:, :3], cache=cache)
    eager_cache, graphed = copy.deepcopy(cache), dg.Graphed(model, strict=True)
    for token in tokens[:, 3:].T.contiguous().unsqueeze(2):
        logits, work = work_of(lambda token=token: graphed(token, cache=cache).logits)
        assert relative_error(logits.cpu(), model(token, cache=eager_cache).logits.cpu()) <= ERRORS[dtype]
    assert dg.stats(graphed).replays == 2
    assert [layer.cumulative_length.item() for layer in cache.layers] == [6] * layers
    return work


@pytest.mark.simulated
@pytest.mark.parametrize(
    ("dtype", "batch", "launches"), [(torch.bfloat16, 3, 15), (torch.float32, 1, 16)], ids=str
)
def test_a_llama_decode_layer_takes_at_most_16_launches(dtype, batch, launches):
    """Seven products, two norms, the gate, one for both rotations, attention, and three writes to the cache.

    In float32, attention gives its heads in an order that the model has to copy.
    """
    assert decode_work(3, dtype, batch) - decode_work(2, dtype, batch) == launches


def encode_work(layers, dtype, batch):
    model = BertModel(BertConfig(num_hidden_layers=layers, **SIZES)).eval().to(DEVICE, dtype)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):  # they start as zeros
            parameter.copy_(torch.randn(parameter.shape) / 4)
    tokens = torch.randint(50, (batch, 7), device=DEVICE)
    mask = torch.tensor([[1] * 5 + [0] * 2] * batch, device=DEVICE)
    graphed = warmed(model, tokens, mask)
    states, work = work_of(lambda: graphed(tokens, mask).last_hidden_state)
    assert relative_error(states.cpu(), model(tokens, mask).last_hidden_state.cpu()) <= ERRORS[dtype]
    return work


@pytest.mark.simulated
@pytest.mark.parametrize(("dtype", "batch"), [(torch.float32, 1), (torch.float16, 2)], ids=str)
def test_a_bert_layer_takes_10_launches(dtype, batch):
    """Six products, two norms, GELU and attention."""
    assert encode_work(2, dtype, batch) - encode_work(1, dtype, batch) == 10


@pytest.mark.simulated
def test_efficient_attention_is_one_launch():
    def attend(x):
        return F.scaled_dot_product_attention(x, x, x, is_causal=True)

    x = randn(1, 2, 8, 16)
    graphed = assert_replays(attend, lambda: (randn(1, 2, 8, 16),))
    assert work_of(lambda: graphed(x))[1] == 1 + 2  # with the copies in and out


@pytest.mark.parametrize(
    ("dtype", "options"),
    [(torch.float32, {}), (torch.float64, {"elementwise_affine": False}), (torch.bfloat16, {"eps": 1e-7})],
    ids=str,
)
def test_torchs_rms_norm_is_one_step(dtype, options):
    norm = torch.nn.RMSNorm((3, 8), device=DEVICE, dtype=dtype, **options)
    for weight in norm.parameters():
        weight.copy_(torch.randn(3, 8))
    # The values are small enough for eps to matter.
    graphed = assert_replays(norm, lambda: (randn(5, 3, 8, dtype=dtype) * 1e-4,), ERRORS.get(dtype, 1e-12))
    program = only_program(graphed)
    assert [program.nodes()[position][0] for position, *_ in program.steps()] == ["rms_norm"]


def test_an_rms_norms_statistics_come_from_torch():
    def function(x):
        return torch.ops.aten._fused_rms_norm(x, [8], None, 0.1)

    x = randn(5, 8)
    assert_close(warmed(function, randn(5, 8))(x), function(x))


@pytest.mark.simulated
def test_many_small_steps_take_few_launches():
    def function(x):
        return torch.cat([row * x[-1] + 1 for row in x[:-1]])

    x = torch.randint(9, (41, 3), device=DEVICE)
    graphed = warmed(function, x)
    result, work = work_of(lambda: graphed(x))
    assert_close(result.cpu(), function(x.cpu()))
    # Bundles of 32 and 8, the first too large for one launch; the cat, in eights; the copies in and out.
    assert work == 3 + 5 + 2
