"""Layers that are lowered to several of our ops. They replay with no foreign step, on any back end."""

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_close, counts, foreign_ops
from torch import nn

import dsgraph as dg

pytestmark = pytest.mark.usefixtures("inference")


def check(function, make_inputs, calls=3, **tolerances):
    graphed = dg.Graphed(function, strict=True)
    for _ in range(calls):
        inputs = make_inputs()
        actual, expected = (each(*inputs) for each in (graphed, function))
        assert_close(actual, expected, **{"rtol": 1e-4, "atol": 2e-5} | tolerances)
    assert foreign_ops(graphed) == []
    return graphed


LAYERS = {
    "transposed": (lambda: nn.ConvTranspose2d(8, 12, 4, 2, 1), (2, 8, 5, 6)),
    "transposed in groups": (lambda: nn.ConvTranspose2d(8, 12, 3, 2, 1, 1, groups=2), (1, 8, 5, 6)),
    "transposed along one axis": (lambda: nn.ConvTranspose1d(8, 4, 8, 4, 2), (2, 8, 21)),
    "3-D": (lambda: nn.Conv3d(4, 8, 3, (2, 1, 1), 1), (2, 4, 5, 6, 7)),
    "3-D, along the depth": (lambda: nn.Conv3d(4, 8, (3, 1, 1), padding=(1, 0, 0)), (2, 4, 5, 3, 4)),
    "3-D and transposed": (lambda: nn.ConvTranspose3d(4, 8, 3, 2, 1, 1), (1, 4, 3, 4, 5)),
    "instance norm": (lambda: nn.InstanceNorm2d(6, affine=True), (2, 6, 5, 7)),
    "instance norm of one image": (lambda: nn.InstanceNorm2d(6), (1, 6, 5, 7)),
    "padding": (
        lambda: nn.Sequential(nn.ReflectionPad2d((1, 3, 2, 0)), nn.ReplicationPad2d(2)),
        (2, 3, 5, 7),
    ),
    "activations": (
        lambda: nn.Sequential(
            nn.ELU(), nn.PReLU(3), nn.Mish(), nn.SELU(), nn.Softplus(), nn.LogSigmoid(), nn.CELU()
        ),
        (2, 3, 17),
    ),
    "log softmax": (lambda: nn.LogSoftmax(1), (3, 40, 2)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_layer(name, place):
    build, shape = LAYERS[name]
    graphed = check(build().eval().to(place), lambda: [torch.randn(shape).to(place)])
    assert counts(graphed) == (1, 2, 0)


def test_statistics(place):
    def function(x):
        return (
            x.var(1),
            x.std((0, 2), keepdim=True),
            *torch.var_mean(x),
            x.logsumexp(2),
            *x.max(1),
            *x.min(-1),
        )

    check(function, lambda: [torch.randn(3, 9, 20).to(place) + 10])


def test_equal_values_have_no_variance():
    check(lambda x: x.var(1), lambda: [torch.rand(4, 1).repeat(1, 777)], rtol=0, atol=0)


# ---- Recurrent layers ----


@pytest.fixture
def without_cudnn():
    """The simulator cannot run cuDNN's recurrent layers, which eager would use. Programs are the same."""
    with torch.backends.cudnn.flags(enabled=False):
        yield


def flat(result):
    output, state = result
    return output, *(state if isinstance(state, tuple) else [state])


@pytest.mark.usefixtures("without_cudnn")
@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (nn.LSTM, {}),
        (nn.LSTM, {"num_layers": 2, "bidirectional": True, "batch_first": True, "dropout": 0.5}),
        (nn.LSTM, {"num_layers": 2, "proj_size": 5, "bias": False}),
        (nn.GRU, {"num_layers": 2, "bidirectional": True}),
    ],
)
def test_recurrent_layer(kind, options, place):
    layer = kind(6, 8, **options).eval().to(place)

    def twice(x):
        first = layer(x)
        return *flat(first), *flat(layer(x, first[1]))

    check(twice, lambda: [torch.randn(3, 4, 6).to(place)])


def test_lstm_cell(place):
    cell = nn.LSTMCell(6, 8).to(place)
    check(lambda x: cell(x, cell(x)), lambda: [torch.randn(3, 6).to(place)])


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-12), (torch.bfloat16, 2e-2)])
def test_lstm_in_other_dtypes_and_unbatched(dtype, tolerance):
    layer = nn.LSTM(6, 8, dtype=dtype).eval()
    check(lambda x: flat(layer(x)), lambda: [torch.randn(7, 6, dtype=dtype)], rtol=0, atol=tolerance)


def test_one_lstm_template_serves_any_batch():
    layer, batches = nn.LSTM(6, 8).eval(), iter(range(2, 9))
    graphed = check(lambda x: flat(layer(x)), lambda: [torch.randn(5, next(batches), 6)], calls=7)
    assert counts(graphed) == (2, 5, 0)


def test_dropout_between_lstm_layers_draws_what_eager_draws():
    layer, x = nn.LSTM(6, 8, 2, dropout=0.5).requires_grad_(False), torch.randn(3, 4, 6)
    graphed = dg.Graphed(layer, strict=True)
    for seed in range(3):
        results = [(torch.manual_seed(seed), flat(each(x)))[1] for each in (graphed, layer)]
        assert_close(*results)


# ---- Transformer layers ----


def padding_mask(*lengths, longest=7):
    return torch.arange(longest) >= torch.tensor(lengths)[:, None]


@pytest.mark.parametrize("options", [{}, {"need_weights": False}, {"average_attn_weights": False}])
@pytest.mark.parametrize("masks", ["", "padding", "pairs", "padding pairs"])
def test_multi_head_attention(masks, options, place):
    layer = nn.MultiheadAttention(16, 2, batch_first=True).eval().to(place)

    def function(x, padding, pairs):
        padding, pairs = padding if "padding" in masks else None, pairs if "pairs" in masks else None
        return [y for y in layer(x, x, x, padding, attn_mask=pairs, **options) if y is not None]

    def inputs():
        """The last row is all padding, which gives NaNs."""
        given = (
            torch.randn(3, 7, 16),
            padding_mask(7, torch.randint(1, 7, ()), 0),
            torch.rand(7, 7).triu(1) > 0.5,
        )
        return [x.to(place) for x in given]

    check(function, inputs)


def encoder(place="cpu", *, nested=True, **options):
    layer = nn.TransformerEncoderLayer(16, 2, 24, batch_first=True, **options)
    model = nn.TransformerEncoder(layer, 2, nn.LayerNorm(16), enable_nested_tensor=nested)
    for weight in model.parameters():
        nn.init.normal_(weight, std=0.3)
    return model.eval().to(place)


@pytest.mark.parametrize("options", [{}, {"norm_first": True, "activation": "gelu"}])
def test_encoder(options, place):
    model = encoder(place, nested=False, **options)

    def function(x, padding, causal):
        return model(x), model(x, src_key_padding_mask=padding), model(x, causal, padding)

    causal = torch.ones(7, 7, dtype=torch.bool).triu(1)
    check(function, lambda: [x.to(place) for x in (torch.randn(2, 7, 16), padding_mask(7, 3), causal)])


@pytest.mark.filterwarnings("ignore:.*nested tensors")
class TestPaddedBatches:
    """Eager makes a nested tensor of these."""

    @staticmethod
    def masked(model):
        return lambda x, padding: model(x, src_key_padding_mask=padding)

    def test_one_program_serves_any_padding(self):
        lengths = iter([(7, 3, 1), (2, 7, 0), (5, 5, 5), (7, 7, 7)])

        def inputs():
            padding = padding_mask(*next(lengths))
            return torch.randn(3, 7, 16).masked_fill(padding[..., None], torch.nan), padding

        assert counts(check(self.masked(encoder()), inputs, calls=4)) == (1, 3, 0)

    def test_one_template_serves_any_size(self):
        sizes = iter(range(3, 10))

        def inputs():
            size = next(sizes)
            return torch.randn(size, size + 4, 16), padding_mask(*range(2, size + 2), longest=size + 4)

        assert counts(check(self.masked(encoder()), inputs, calls=7)) == (2, 5, 0)

    @pytest.mark.parametrize("checks_mask", [True, False])
    def test_padding_that_is_not_at_the_end(self, checks_mask):
        model, masks = encoder(), iter([padding_mask(7, 3), padding_mask(2, 5).flip(1)] * 2)
        model.mask_check = checks_mask
        check(self.masked(model), lambda: (torch.randn(2, 7, 16), next(masks)), calls=4)

    def test_a_batch_of_nothing_but_padding_raises_as_in_eager(self):
        graphed, x = dg.Graphed(self.masked(encoder())), torch.randn(2, 7, 16)
        graphed(x, padding_mask(3, 4))
        with pytest.raises(RuntimeError, match="non-zero numel"):
            graphed(x, padding_mask(0, 0))

    def test_a_layer_off_the_fast_path_gets_the_nested_tensor(self):
        model = encoder()
        model.layers[1].norm2.eps = 0.1
        function, inputs = self.masked(model), (torch.randn(2, 7, 16), padding_mask(3, 7))
        with pytest.warns(dg.EagerWarning, match="nested"):
            assert_close(dg.Graphed(function)(*inputs), function(*inputs))


# ---- What torch adds in place only if no mode is on ----


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (F.scaled_dot_product_attention, [(2, 1, 4), (2, 5, 4), (2, 5, 4), (3, 5)]),
        (F.scaled_dot_product_attention, [(2, 1, 4), (2, 5, 4), (2, 5, 4), (0, 5)]),
        (F.scaled_dot_product_attention, [(3, 4), (5, 4), (5, 4), (2, 3, 5)]),
        (F.linear, [(4,), (5, 4), (2, 5)]),
        (F.linear, [(2, 1, 4), (5, 4), (3, 5)]),
    ],
)
def test_an_addend_that_is_too_large_raises_as_in_eager(function, shapes):
    inputs = [torch.randn(shape) for shape in shapes]
    for each in (function, dg.Graphed(function)):
        with pytest.raises(RuntimeError, match=r"broadcast|expand"):
            each(*inputs)


def test_a_wider_bias_does_not_promote_the_result():
    inputs = (
        torch.randn(3, 2, 4).transpose(0, 1),
        torch.randn(5, 4),
        torch.randn(2, 1, 5, dtype=torch.float64),
    )
    with pytest.warns(dg.EagerWarning, match="does not fit"):
        assert_close(dg.Graphed(F.linear)(*inputs), F.linear(*inputs))
