"""dg.nn against torch.nn, with the weights carried over through a safetensors file."""

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch
from helpers import as_ours, assert_close, counts, randn
from huggingface_hub import hf_hub_download
from transformers import AutoModel

import dsgraph as dg
from dsgraph.nn import functional as F

LAYERS = [
    (lambda nn: nn.Linear(5, 7), (2, 3, 5)),
    (lambda nn: nn.Linear(5, 7, bias=False), (5,)),
    (lambda nn: nn.Conv2d(4, 6, (3, 2), stride=2, padding=1, groups=2), (2, 4, 9, 8)),
    (lambda nn: nn.Conv2d(4, 6, 2, padding="same", dilation=(1, 2)), (4, 9, 8)),
    *(
        (lambda nn, mode=mode: nn.Conv2d(2, 3, 3, padding=2, padding_mode=mode), (1, 2, 5, 4))
        for mode in ("reflect", "replicate", "circular")
    ),
    (lambda nn: nn.BatchNorm2d(4), (2, 4, 3, 3)),
    (lambda nn: nn.BatchNorm2d(4, momentum=None, affine=False), (2, 4, 3, 3)),
    (lambda nn: nn.BatchNorm2d(4, track_running_stats=False), (2, 4, 3, 3)),
    (lambda nn: nn.LayerNorm((3, 5)), (2, 3, 5)),
    (lambda nn: nn.GroupNorm(2, 6), (2, 6, 5)),
    (
        lambda nn: nn.Sequential(
            nn.GELU(), nn.SiLU(), nn.Sequential(nn.Linear(3, 3), nn.GELU("tanh"), nn.ReLU(True))
        ),
        (4, 3),
    ),
]


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(("build", "shape"), LAYERS)
def test_a_layer_loads_torchs_weights_and_agrees(build, shape, tmp_path):
    theirs, ours = build(torch.nn).requires_grad_(False), build(dg.nn).requires_grad_(False)
    for parameter in theirs.parameters():
        parameter.normal_()
    safetensors.torch.save_file(theirs.state_dict(), tmp_path / "weights")
    ours.load_state_dict(safetensors.numpy.load_file(tmp_path / "weights"))
    assert list(ours.state_dict()) == list(theirs.state_dict())
    graphed = dg.Graphed(ours, strict=True)
    for training in (True, True, False, False):
        x = torch.randn(shape)
        assert_close(graphed.train(training)(as_ours(x)), theirs.train(training)(x))
    assert counts(graphed) == (2, 2, 0)


@pytest.mark.pretrained
def test_real_weights_load_from_safetensors():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    weights = safetensors.numpy.load_file(hf_hub_download(name, "model.safetensors"))
    model = dg.nn.Module()
    model.embeddings = dg.nn.Module()
    model.embeddings.word_embeddings = dg.nn.Embedding(30522, 384)
    model.embeddings.LayerNorm = dg.nn.LayerNorm(384, eps=1e-12)
    assert model.load_state_dict(weights, strict=False).missing_keys == []
    ids = torch.tensor([[101, 7592, 102]])
    ours, theirs = model.embeddings, AutoModel.from_pretrained(name).requires_grad_(False).embeddings
    assert_close(
        ours.LayerNorm(ours.word_embeddings(ids.numpy())), theirs.LayerNorm(theirs.word_embeddings(ids))
    )


def test_a_bad_state_dict_names_every_fault_and_loads_nothing():
    model = dg.nn.Sequential(dg.nn.Linear(2, 2), dg.nn.Linear(2, 2))
    state = {
        "0.weight": np.zeros((2, 2)),
        "0.bias": np.zeros(3),
        "1.weight": np.zeros((2, 2)),
        "extra": np.zeros(1),
    }
    with pytest.raises(
        RuntimeError, match=r"0.bias has shape \(3,\).*missing keys: 1.bias; unexpected keys: extra"
    ):
        model.load_state_dict(state)
    assert model[0].weight.all()


def test_assign_shares_the_arrays():
    model, array = dg.nn.Linear(2, 1, bias=False), np.ones((1, 2), np.float32)
    model.load_state_dict({"weight": array}, assign=True)
    array *= 2
    assert model(dg.ones(2)).item() == 4 and type(model.weight) is dg.nn.Parameter


def test_shared_modules_and_conversion():
    layer = dg.nn.BatchNorm2d(2)
    model = dg.nn.ModuleList([layer, layer]).half()
    assert (len(model), len(list(model.parameters())), len(model.state_dict())) == (2, 2, 10)
    assert [buffer.dtype for buffer in model.buffers()] == [dg.float16, dg.float16, dg.int64]
    assert repr(model[1:]) == "ModuleList(\n  (0): BatchNorm2d(2)\n)"


@pytest.mark.parametrize("amounts", [(1, 2), (0, 0), (-1, 2, 1, -2), (0, 1, 0, 0, 2, 0)])
def test_constant_padding(amounts):
    x = torch.randn(2, 3, 4)
    assert_close(F.pad(as_ours(x), amounts, value=7), torch.nn.functional.pad(x, amounts, value=7))


@pytest.mark.parametrize("batch", [(), (3,), (2, 1, 3)])
def test_attention_takes_any_number_of_batch_dimensions(batch):
    tensors = [torch.randn(*batch, 5, 4), torch.randn(7, 4), torch.randn(7, 2), torch.rand(5, 7) < 0.8]
    expected = torch.nn.functional.scaled_dot_product_attention(*tensors, scale=0.3)
    assert_close(F.scaled_dot_product_attention(*map(as_ours, tensors), scale=0.3), expected)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda x: F.conv2d(x, randn(2, 4, 1, 1)),
            ValueError,
            r"conv2d: input \(1, 3, 4, 4\) does not match weight",
        ),
        (lambda x: F.conv2d(x, randn(2, 3, 5, 5)), ValueError, "does not fit"),
        (lambda x: F.conv2d(x, randn(2, 3, 1, 1), stride=0), ValueError, "stride"),
        (lambda x: F.conv2d(x, randn(2, 3, 1, 1), padding=2**62), ValueError, "padding"),
        (lambda x: F.conv2d(x, randn(2, 3, 1, 1), groups=0), ValueError, "groups=0"),
        (lambda x: F.conv2d(x, randn(2, 3, 1, 1), randn(1)), ValueError, r"shape \(2,\)"),
        (lambda x: F.max_pool2d(x, 2, padding=2), ValueError, "half"),
        (lambda x: F.group_norm(x, 2), ValueError, "2 equal groups"),
        (lambda x: F.layer_norm(x, (3,)), ValueError, "normalized_shape"),
        (lambda x: F.embedding(dg.tensor([-1]), x[0, 0]), IndexError, "index -1"),
        (lambda x: F.embedding(x, x[0, 0]), TypeError, "int64"),
        (lambda x: F.interpolate(x, size=0), ValueError, "output size"),
        (lambda x: F.interpolate(x, size=2, mode="bicubic"), ValueError, "bicubic"),
        (lambda x: F.pad(x, (4, 0), "reflect"), ValueError, "reflect"),
        (lambda x: F.scaled_dot_product_attention(x, x[..., :2], x), ValueError, "query and key"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call(randn(1, 3, 4, 4))
