"""Quantised models, weights that are cast, and dtypes that only torch can compute in."""

import copy

import pytest
import torch
from helpers import assert_close, assert_equal, counts, cpu_only, foreign_ops, only_program
from torch import nn
from torchao import quantization
from torchao.kernel import intmm
from torchao.quantization import Int8DynamicActivationInt8WeightConfig as Dynamic
from torchao.quantization import Int8WeightOnlyConfig as WeightOnly

import dsgraph as dg

pytestmark = pytest.mark.usefixtures("inference")

CONFIGS = {
    "weights": WeightOnly,
    "weights in groups": lambda: WeightOnly(granularity=quantization.granularity.PerGroup(32)),
    "dynamic": Dynamic,
    "dynamic, by tensor": lambda: Dynamic(granularity=quantization.PerTensor()),
    "dynamic and asymmetric": lambda: Dynamic(act_mapping_type=quantization.MappingType.ASYMMETRIC),
}


def quantised(config, dtype=torch.float32):
    with torch.inference_mode(False), torch.no_grad():
        model = nn.Sequential(nn.Linear(64, 96), nn.ReLU(), nn.Linear(96, 40, bias=False)).eval().to(dtype)
        quantization.quantize_(model, config)
    return model


def step_ops(graphed):
    program = only_program(graphed)
    nodes = list(program.nodes())
    return [(nodes[position][0], nodes[position][5]) for position, *_ in program.steps()]


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2e-2)])
@pytest.mark.parametrize("name", CONFIGS)
def test_a_quantised_model_replays_whole_at_any_size(name, dtype, tolerance):
    model = quantised(CONFIGS[name](), dtype)
    graphed = dg.Graphed(model, strict=True)
    for rows in (5, 5, 1, 1, 2, 3, 17, 50):
        x = torch.randn(2, rows, 64, dtype=dtype)
        assert_close(graphed(x), model(x), rtol=0, atol=tolerance)
    assert counts(graphed) == (3, 5, 0) and foreign_ops(graphed) == []


@cpu_only
def test_int8_weights_are_read_in_place_with_the_scales_fused():
    graphed = dg.Graphed(quantised(WeightOnly()), strict=True)
    graphed(torch.randn(3, 64))
    assert step_ops(graphed) == [("matmul", (3, 96)), ("matmul", (3, 40))]


def test_what_torchao_does_for_vnni_stays_out_of_the_program(monkeypatch):
    model, x = quantised(Dynamic()), torch.randn(3, 64)
    plain = dg.Graphed(model, strict=True)
    plain(x)
    monkeypatch.setattr(torch._C._cpu, "_is_vnni_supported", lambda: True, raising=False)
    assert intmm._cpu_is_vnni_supported()
    graphed = dg.Graphed(model, strict=True)
    assert_close([graphed(x), graphed(x)], [model(x)] * 2)
    assert step_ops(graphed) == step_ops(plain) and intmm._cpu_is_vnni_supported()


def _requantise(model):
    with torch.inference_mode(False), torch.no_grad():
        model[0].weight = nn.Parameter(torch.randn(96, 64))
        quantization.quantize_(model[0], WeightOnly())


CHANGES = {
    "values": lambda model: model[0].weight.qdata.data.neg_(),
    "scales": lambda model: model[0].weight.scale.data.mul_(2),
    "a new tensor of scales": lambda model: setattr(model[0].weight, "scale", model[0].weight.scale * 3),
    "a setting": lambda model: setattr(model[0].weight, "act_quant_kwargs", None),
    "a nested setting": lambda model: setattr(model[0].weight.act_quant_kwargs, "reduce_range", True),
    "a checkpoint": lambda model: model.load_state_dict(quantised(Dynamic()).state_dict()),
    "another weight": _requantise,
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_inside_a_quantised_weight_is_seen(name):
    model, x = quantised(Dynamic()), torch.randn(3, 64)
    graphed = dg.Graphed(model, strict=True)
    before = graphed(x)
    graphed(x)
    with torch.inference_mode(False), torch.no_grad():
        CHANGES[name](model)
    assert not torch.equal(model(x), before)
    assert_close([graphed(x), graphed(x)], [model(x)] * 2)


def test_a_quantised_wrapper_can_be_copied():
    graphed, x = dg.Graphed(quantised(WeightOnly()), strict=True), torch.randn(3, 64)
    expected = graphed(x)
    with torch.inference_mode(False), torch.no_grad():
        other = copy.deepcopy(graphed)
    assert_close([other(x), other(x)], [expected] * 2)


def test_quantised_weights_on_any_device(place):
    with torch.inference_mode(False), torch.no_grad():
        model = quantised(WeightOnly()).to(place)
    graphed = dg.Graphed(model, strict=True)
    for x in torch.randn(3, 5, 64).to(place):
        assert_close(graphed(x), model(x))
    assert counts(graphed) == (1, 2, 0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@cpu_only
def test_autocast_copies_no_weight(dtype):
    model = nn.Sequential(
        nn.Conv2d(16, 24, 3, bias=False), nn.Flatten(), nn.Linear(384, 50, bias=False)
    ).eval()
    graphed = dg.Graphed(model, strict=True)
    for x in torch.randn(3, 2, 16, 6, 6):
        model[2].weight.data += 0.01
        with torch.autocast("cpu", dtype):
            assert_close(graphed(x), model(x), rtol=2e-2, atol=2e-2)
    assert all(shape[0] == 2 for _, shape in step_ops(graphed))


# ---- Dtypes that only torch computes in ----


class Spectrogram(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("window", torch.hann_window(32))
        self.head = nn.Linear(17, 5)

    def forward(self, samples):
        spectrum = torch.stft(samples / 32768, 32, 8, window=self.window, return_complex=True)
        return self.head(spectrum.abs().square().clamp(min=1e-10).log().mT)


def test_an_stft_front_end_of_int16_samples():
    model = Spectrogram().eval()
    graphed = dg.Graphed(model, strict=True)
    for length in (200, 200, 232, 301, 444):
        samples = torch.randint(-3000, 3000, (2, length), dtype=torch.int16)
        assert_close(graphed(samples), model(samples), rtol=1e-4, atol=1e-4)
    assert counts(graphed) == (2, 3, 0)
    assert set(foreign_ops(graphed)) == {"div.Tensor", "_fft_r2c.default", "abs.default"}


def rotated(x):
    turns = torch.polar(torch.ones_like(x[..., ::2]), x[..., ::2] * 3)
    return torch.view_as_real(torch.view_as_complex((x * 2).unflatten(-1, (-1, 2))) * turns).flatten(-2) + 1


def written_through_a_real_view(x):
    z = torch.complex(x, -x)
    z.imag.mul_(2)
    z[0] = 1j
    return z.abs() + z.real


PASSING = {
    "rotary": rotated,
    "a write through a view": written_through_a_real_view,
    "a complex result": lambda x: torch.complex(x + 1, x).double().T,
    "complex128": lambda x: (torch.complex(x.double(), x.double()) * 2).T.contiguous(),
    "int16": lambda x: ((x * 100).to(torch.int16) + 1)[:, ::2].clone(),
    "float8": lambda x: (x + 1).to(torch.float8_e4m3fn).float() * 2,
    "bits of a float": lambda x: (x + 1).view(torch.int32) >> 3,
}


@pytest.mark.filterwarnings("ignore:Casting complex values")
@pytest.mark.parametrize("name", PASSING)
def test_other_dtypes_pass_through_foreign_steps(name, place):
    graphed = dg.Graphed(PASSING[name], strict=True)
    for x in torch.randn(3, 5, 8).to(place):
        assert_close(graphed(x), PASSING[name](x))
    assert counts(graphed) == (1, 2, 0)


def test_a_lazy_conjugate_is_never_read_as_its_memory():
    graphed, z = dg.Graphed(lambda z: z * 2), torch.randn(3, dtype=torch.cfloat)
    assert_equal([graphed(z), graphed(z)], [z * 2] * 2)
    with pytest.warns(dg.EagerWarning, match="conjugate"):
        assert_equal(graphed(z.conj()), z.conj() * 2)


def test_results_that_share_memory_as_two_dtypes_go_on_sharing_it():
    graphed = dg.Graphed(lambda x: (z := torch.complex(x, x), torch.view_as_real(z)))
    with pytest.warns(dg.EagerWarning, match="two dtypes"):
        results = [graphed(torch.randn(3)) for _ in range(2)]
    assert results[1][0].data_ptr() == results[1][1].data_ptr()
