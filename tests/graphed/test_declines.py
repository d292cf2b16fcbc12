"""What cannot be replayed runs eagerly, is right, and says why once."""

import functools
import itertools
import random
import re
import types
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from helpers import assert_close, counts
from torch import nn

import dsgraph as dg
from dsgraph._base.errors import ADVICE
from dsgraph._record import self_check


class Counting(nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x * self.calls


class Rebinding(nn.Module):
    def __init__(self):
        super().__init__()
        self.total = torch.zeros(4)

    def forward(self, x):
        self.total.data = self.total + x
        return self.total * 1


class SharedLog(nn.Module):
    def forward(self, x):
        self.log.append(0)
        return x * len(self.log)


def in_a_worker(x):
    with ThreadPoolExecutor(1) as pool:
        return x * pool.submit(lambda: x.sum().item()).result()


def writing_to_numpy(x):
    array = np.zeros(4, np.float32)
    return x + torch.from_numpy(array).add_(1)


def twice_in_one_op(x):
    y = x * 1
    torch._amp_foreach_non_finite_check_and_unscale_([y, y], torch.zeros(1), torch.full((1,), 2.0))
    return y


# Guards stop at a Python module, so this tensor is of unknown origin.
elsewhere = types.ModuleType("elsewhere")
elsewhere.tensor = torch.ones(4)


def hooked():
    model = nn.Sequential(nn.ReLU())
    model[0].register_forward_hook(lambda module, args, output: output + 1)
    return model


def holding(make, use):
    def build():
        held = make()
        return lambda x: x * use(held)

    return build


def reseeding(x):
    torch.manual_seed(3)
    return x + torch.rand(4)


TARGETS = {
    "counter": ("state", Counting),
    "data rebound": ("state", Rebinding),
    "iterator": ("state", holding(lambda: iter(range(99)), next)),
    "itertools.count": ("random", holding(itertools.count, next)),
    "random": ("random", lambda: lambda x: x * random.random()),
    "random.Random": ("random", holding(lambda: random.Random(0), lambda r: r.randrange(99))),
    "numpy.random": ("random", lambda: lambda x: x * np.random.rand()),
    "numpy Generator": ("random", holding(lambda: np.random.default_rng(0), lambda r: r.random())),
    "reseeding": ("random", lambda: reseeding),
    "nonzero": ("data-dependent", lambda: lambda x: (x > 0).nonzero()),
    "mask": ("data-dependent", lambda: lambda x: x[x > 0]),
    "nms": ("data-dependent", lambda: lambda x: torchvision.ops.nms(torch.arange(16.0).view(4, 4), x, 0.5)),
    "numpy()": ("escape", lambda: lambda x: torch.tensor(x.numpy() * 2)),
    "dlpack": ("escape", lambda: lambda x: torch.from_dlpack(torch.to_dlpack(x + 1))),
    "storage offset": ("escape", lambda: lambda x: x.as_strided((2,), (1,), 1) * 1),
    "unknown tensor": ("unknown-tensor", lambda: lambda x: x + elsewhere.tensor),
    "class-level list": ("state", lambda: type("Fresh", (SharedLog,), {"log": []})()),
    "worker thread": ("escape", lambda: in_a_worker),
    "write to NumPy": ("escape", lambda: writing_to_numpy),
    "formatted": ("escape", lambda: lambda x: x * len(f"{x}")),
    "grad attribute": ("state", lambda: lambda x: x * (x.grad is None)),
    "aliased writes": ("unsupported", lambda: twice_in_one_op),
    "write to an expansion": ("unsupported", lambda: lambda x: x.expand(2, 4).fill_(2) * 1),
    "hook": ("hooks", hooked),
    "conjugate": ("unsupported", lambda: lambda x: (torch.fft.fft(x).conj() * 2).real * 1),
    "reinterpreted": ("unsupported", lambda: lambda x: x.view(torch.int32) + x),
    "reshaped input": ("argument", lambda: lambda x: x.unsqueeze_(0) * 1),
    "training": ("grad", lambda: nn.Linear(4, 4)),
}


@pytest.mark.parametrize("name", TARGETS)
def test_a_decline_is_right_and_warns_once(name):
    reason, build = TARGETS[name]
    inputs = [torch.randn(4) for _ in range(6)]

    def run(wrap):
        for seed in (random.seed, np.random.seed, torch.manual_seed):
            seed(3)
        target = wrap(build())
        return target, [target(x.clone()) for x in inputs]

    with pytest.warns(dg.EagerWarning) as caught:
        graphed, results = run(dg.Graphed)
    assert_close(results, run(lambda target: target)[1])
    assert [(warning.message.reason, warning.filename) for warning in caught] == [(reason, __file__)]
    assert counts(graphed) == (0, 0, 6)
    with pytest.raises(dg.CaptureError) as error:
        run(lambda target: dg.Graphed(target, strict=True))
    assert error.value.reason == reason


@pytest.mark.parametrize("library", [torch, dg], ids=["torch", "dsgraph"])
def test_a_count_in_a_cached_tensor_is_read_anew_on_each_call(library):
    buffer = functools.cache(lambda: library.zeros(4))
    graphed = dg.Graphed(lambda x: x + float(buffer().add_(1)[0]))
    with pytest.warns(dg.EagerWarning) as caught:
        assert [graphed(library.zeros(1)).item() for _ in range(8)] == list(range(1, 9))
    assert [warning.message.reason for warning in caught] == ["host-read"]


def test_the_message_names_the_users_line():
    def function(x):
        y = x + 1
        return y.numpy()

    for x in (torch.ones(1), dg.ones(1)):
        with pytest.raises(
            dg.CaptureError, match=rf"test_declines.py:{function.__code__.co_firstlineno + 2}\)"
        ):
            dg.Graphed(function, strict=True)(x)


@pytest.mark.parametrize(
    "use",
    [
        lambda a: dg.tensor(a * 2),
        lambda a: dg.ones(2) * float(a[0]),
        lambda a: dg.ones(2) * float(np.asarray(a)[0]),
        lambda a: dg.ones(2) * a.sum(),
        lambda a: dg.tensor([a, a]),
        lambda a: torch.tensor(a),
        lambda a: torch.ones(2) * np.mean(a),
    ],
)
def test_numpy_computing_with_an_argument_declines(use):
    graphed = dg.Graphed(use)
    with pytest.warns(dg.EagerWarning, match="NumPy"):
        for _ in range(3):
            array = np.random.rand(2).astype(np.float32)
            assert_close(graphed(array), use(array))


@pytest.mark.parametrize(
    "argument",
    [
        torch.ones(2, dtype=torch.uint8).view(torch.float8_e8m0fnu),
        torch.ones(2).to_sparse(),
        torch.ones(2, device="meta"),
        torch.ones(2, dtype=torch.cfloat).conj().imag,
        bytearray(2),
        np.ones(4)[::-1],
    ],
    ids=["dtype", "sparse", "meta", "negated", "bytearray", "reversed"],
)
def test_an_argument_that_cannot_be_read_declines(argument):
    graphed = dg.Graphed(lambda x: x)
    with pytest.warns(dg.EagerWarning, match="argument"):
        assert graphed(argument) is argument


def test_nesting_past_the_limit_declines():
    nested = []
    for _ in range(100_000):
        nested = [nested]
    with pytest.raises(dg.CaptureError, match="256 deep"):
        dg.Graphed(len, strict=True)(nested)


def test_a_hook_added_later_fires_and_removing_it_resumes_replay():
    model = nn.Sequential(nn.ReLU())
    graphed = dg.Graphed(model)
    x = torch.ones(1)
    graphed(x)
    for register in (model[0].register_forward_hook, nn.modules.module.register_module_forward_hook):
        with register(lambda module, args, output: output * 0), pytest.warns(dg.EagerWarning, match="hooks"):
            assert graphed(x).item() == 0
        replays = dg.stats(graphed).replays
        assert graphed(x).item() == graphed(x).item() == 1
        assert dg.stats(graphed).replays == replays + 1


def test_gradients_flow_through_a_declined_call_and_not_through_inference():
    model = nn.Linear(2, 1).eval()
    graphed = dg.Graphed(model)
    assert not any(graphed(torch.ones(2)).requires_grad for _ in range(2))
    x = torch.ones(2, requires_grad=True)
    with pytest.warns(dg.EagerWarning, match="requires grad"):
        graphed(x).backward()
    assert_close(x.grad, model.weight[0].detach())
    assert model.weight.requires_grad


def test_a_target_that_stops_changing_is_tried_again():
    model = Counting()
    graphed = dg.Graphed(model)
    with pytest.warns(dg.EagerWarning):
        for _ in range(3):
            graphed(torch.ones(1))
    model.forward = lambda x: x + 1
    assert all(graphed(torch.ones(1)).item() == 2 for _ in range(70))
    assert dg.stats(graphed).replays > 0


def test_the_self_check_catches_a_wrong_program(monkeypatch):
    from dsgraph._torch.lowering.rules import RULES

    monkeypatch.setitem(RULES, "sin.default", dg.cos)
    graphed = dg.Graphed(torch.sin)
    x = torch.randn(self_check._MOST_COMPARED * 3)
    with pytest.warns(dg.EagerWarning) as caught:
        assert_close([graphed(x), graphed(x)], [x.sin()] * 2)
    assert [warning.message.reason for warning in caught] == ["self-check"]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: nn.functional.soft_margin_loss(x, x.sign()),
        lambda x: nn.functional.layer_norm(x, (6,)).sum(-1),
    ],
    ids=["larger storage", "rounding noise"],
)
def test_the_self_check_passes_a_right_program(function):
    graphed = dg.Graphed(function, strict=True)
    for x in torch.randn(2, 4, 6):
        assert_close(graphed(x), function(x))


def test_the_self_check_allows_for_a_half_type_on_the_way_to_float32():
    layers = [layer for _ in range(8) for layer in (torch.nn.Linear(64, 64), torch.nn.LayerNorm(64))]
    model = torch.nn.Sequential(*layers).eval()
    graphed = dg.Graphed(lambda x: model(x).float(), strict=True)
    with torch.autocast("cpu", torch.bfloat16):
        for x in torch.randn(2, 4, 64):
            graphed(x)
    assert dg.stats(graphed).replays == 1


def test_an_argument_that_contains_itself_declines_and_one_that_refers_to_its_owner_does_not():
    loop = [torch.ones(1)]
    loop.append({"again": (loop,)})
    with pytest.raises(dg.CaptureError, match="contains itself"):
        dg.Graphed(len, strict=True)(loop)
    owner = types.SimpleNamespace(x=torch.ones(1))
    owner.parts = [types.SimpleNamespace(owner=owner)]
    graphed = dg.Graphed(lambda owner: owner.parts[0].owner.x * 2, strict=True)
    assert [graphed(owner).item() for _ in range(2)] == [2, 2]


def test_every_reason_has_advice_and_is_documented():
    root = Path(dg.__file__).parent
    sources = "".join(path.read_text() for path in root.rglob("*.py"))
    reasons = set(re.findall(r'(?:Decline|Unsettled|give_up|note)\(\s*"([a-z-]+)"', sources))
    page = (Path(__file__).parents[2] / "docs" / "contract.md").read_text()
    assert len(reasons) > 10 and reasons <= set(ADVICE)
    assert all(f"`{reason}`" in page for reason in ADVICE)
    with pytest.raises(dg.CaptureError, match=r"test_declines.py:\d+\)\. Use a mask with a fixed shape"):
        dg.Graphed(torch.nonzero, strict=True)(torch.ones(1))


def test_a_slot_that_stops_holding_tensors_declines():
    holder = types.SimpleNamespace(last=None)

    def function(x):
        before, holder.last = holder.last, x * 2
        return x + float(before[0]) if isinstance(before, np.ndarray) else x

    graphed = dg.Graphed(function)
    for _ in range(4):
        graphed(torch.ones(1))
    with pytest.warns(dg.EagerWarning, match="used to store tensors in 'last'"):
        for value in (1.0, 2.0):
            holder.last = np.array([value])
            assert graphed(torch.ones(1)).item() == 1 + value


@pytest.mark.parametrize("grad_mode", [False, True])
def test_forward_mode_tangents_flow_through_a_recorded_module(grad_mode):
    model, x, tangent = nn.Linear(3, 2).eval(), torch.randn(4, 3), torch.randn(4, 3)
    graphed, forward_ad = dg.Graphed(model), torch.autograd.forward_ad
    with torch.set_grad_enabled(grad_mode):
        graphed(x)
        with forward_ad.dual_level(), pytest.warns(dg.EagerWarning, match="forward-mode"):
            found = forward_ad.unpack_dual(graphed(forward_ad.make_dual(x, tangent))).tangent
        graphed(x)
    assert_close(found.detach(), tangent @ model.weight.detach().T)
    assert dg.stats(graphed).replays == 1


def test_torch_func_gets_the_gradients_of_a_model_in_evaluation_mode():
    model, x = dg.graph_submodules(nn.Sequential(nn.Linear(3, 2)).eval()), torch.randn(4, 3)
    model(x)
    weights = {name: weight.detach() for name, weight in model.named_parameters()}
    found = torch.func.grad(lambda given: torch.func.functional_call(model, given, x).sum())(weights)
    assert found["0.bias"].tolist() == [4, 4]
    assert_close(found["0.weight"], x.sum(0).expand(2, 3))


def test_a_lazy_module_replays_once_it_has_its_weights():
    model, x = torch.nn.LazyLinear(2).eval(), torch.ones(3, 4)
    graphed = dg.Graphed(model)
    with pytest.warns(dg.EagerWarning, match="hooks"):
        results = [graphed(x) for _ in range(3)]
    assert_close(results, [model(x).detach()] * 3)
    assert counts(graphed) == (1, 1, 1)


def test_a_dead_proxy_does_not_fail_the_call():
    model = torch.nn.ReLU()
    vars(model)["owner"] = weakref.proxy(torch.nn.Identity())
    assert dg.Graphed(lambda x, other: x + 1, strict=True)(torch.ones(1), model.owner).item() == 2
    with pytest.warns(dg.EagerWarning, match="ProxyType"):
        assert dg.Graphed(lambda x, other: x + 1, dynamic=False)(torch.ones(1), model.owner).item() == 2
    with pytest.warns(dg.EagerWarning, match="ProxyType"):
        assert dg.Graphed(model)(-torch.ones(1)).item() == 0
