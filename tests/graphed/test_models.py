"""Real models, wrapped as they are."""

import copy

import pytest
import torch
import workloads
from helpers import assert_close, cpu_only
from sklearn.datasets import load_sample_image
from transformers import AutoImageProcessor, AutoModel, AutoModelForImageClassification, AutoTokenizer

import dsgraph as dg

pytestmark = cpu_only  # the GPU's are in tests/cuda


@pytest.mark.parametrize("name", workloads.BUILDERS)
def test_workload(name):
    workload = workloads.build(name)
    graphed = dg.Graphed(workload.module, strict=True)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            graphed(*workload.inputs())
            args = workload.inputs()
            assert workloads.relative_error(graphed(*args), workload.module(*args)) < 1e-4
    stats = dg.stats(graphed)
    assert (stats.captures, stats.replays, stats.foreign_ops) == (2, 2, 0)


@pytest.mark.pretrained
def test_resnet_50_on_photographs():
    name = "microsoft/resnet-50"
    model, processor = (
        AutoModelForImageClassification.from_pretrained(name),
        AutoImageProcessor.from_pretrained(name),
    )
    flower, temple = (
        processor(load_sample_image(file).copy(), return_tensors="pt") for file in ("flower.jpg", "china.jpg")
    )
    graphed = dg.Graphed(model, strict=True)
    graphed(**flower)
    actual = graphed(**temple)
    with torch.no_grad():
        expected = model(**temple)
    assert type(actual) is type(expected)
    assert workloads.relative_error(actual.logits, expected.logits) < 1e-5
    assert actual.logits.topk(5).indices.tolist() == expected.logits.topk(5).indices.tolist()
    assert (dg.stats(graphed).replays, dg.stats(graphed).foreign_ops) == (1, 0)


@pytest.mark.pretrained
def test_minilm_on_padded_sentences():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    model, tokenizer = AutoModel.from_pretrained(name), AutoTokenizer.from_pretrained(name)
    batches = [
        ["The ferry leaves at dawn.", "Nobody had told the harbour master about the storm.", "Rain."],
        ["Bread needs time more than it needs kneading.", "Yes.", "A cat slept on the warm printer."],
        ["Trains run late when leaves fall on the line.", "She tuned the piano twice.", "It held."],
    ]
    graphed, exact_model = dg.Graphed(model, strict=True), copy.deepcopy(model).double()
    for sentences in batches:
        tokens = tokenizer(sentences, padding="max_length", max_length=16, return_tensors="pt")
        assert not tokens["attention_mask"].all()
        with torch.no_grad():
            actual, eager, exact = (call(**tokens).to_tuple() for call in (graphed, model, exact_model))
        assert workloads.relative_error(actual, eager) < 1e-5
        # Single elements of eager's own result are 2e-5 from the truth, so that is the yardstick.
        assert workloads.relative_error(actual, exact) < 3 * workloads.relative_error(eager, exact)
    assert (dg.stats(graphed).replays, dg.stats(graphed).foreign_ops) == (2, 0)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_a_transformer_encoder_keeps_its_fast_path():
    model = torch.nn.TransformerEncoder(
        torch.nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 2
    ).eval()
    graphed = dg.Graphed(model)
    padding = torch.arange(5) >= torch.tensor([[5], [3]])
    with torch.no_grad():
        for x in torch.randn(2, 2, 5, 16):
            assert_close(graphed(x), model(x))
        assert dg.stats(graphed).replays == 1
        for x in torch.randn(2, 2, 5, 16):
            assert_close(graphed(x, src_key_padding_mask=padding), model(x, src_key_padding_mask=padding))


def test_a_transformer_layer_follows_the_fast_path_switch():
    layer = torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
    graphed = dg.Graphed(layer, strict=True)
    bias = -(torch.arange(5.0) - torch.arange(5.0)[:, None]).abs()  # the two paths read this differently
    with torch.no_grad():
        for enabled in (False, False, True, True):
            torch.backends.mha.set_fastpath_enabled(enabled)
            x = torch.randn(2, 5, 8)
            assert_close(graphed(x, bias), layer(x, bias))
    assert dg.stats(graphed).replays == 2
