"""graph_submodules, for both libraries' modules."""

import copy
import gc
import inspect
import pickle
import weakref

import numpy as np
import pytest
import torch
from helpers import assert_close, counts

import dsgraph as dg
from dsgraph._control import wrappers_of
from dsgraph._record import self_check


class Selecting:
    """Keeps the positive scores, so that neither it nor its head can be replayed whole."""

    def __init__(self, nn):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 8), nn.ReLU())
        self.head = nn.Sequential(nn.Linear(8, 8), self.Filter())

    def forward(self, x):
        return self.head(self.body(x))


class Positive:
    def forward(self, x):
        return x[x > 0]


class TorchFilter(Positive, torch.nn.Module): ...


class OwnFilter(Positive, dg.nn.Module): ...


class TorchModel(Selecting, torch.nn.Module):
    Filter = TorchFilter


class OwnModel(Selecting, dg.nn.Module):
    Filter = OwnFilter


class Kit:
    def __init__(self, library, device):
        self.library, self.nn, self.device = library, library.nn, device

    def model(self):
        return (TorchModel if self.library is torch else OwnModel)(self.nn).to(self.device).eval()

    def input(self, rows=3):
        return self.library.tensor(np.random.standard_normal((rows, 4)).astype("float32"), device=self.device)

    def check(self, model, eager, calls=1, rows=3):
        """Holds every result until the end."""
        inputs = [self.input(rows) for _ in range(calls)]
        with self.library.no_grad():
            assert_close([model(x) for x in inputs], [eager(x) for x in inputs])

    def pair(self, **options):
        """A model in which all that can replay is about to, and its plain twin."""
        eager = self.model()
        model = dg.graph_submodules(copy.deepcopy(eager), **options)
        self.check(model, eager, 3)
        return model, eager


@pytest.fixture(
    params=[
        pytest.param((torch, "cpu"), id="torch"),
        pytest.param((torch, "cuda"), id="torch-cuda", marks=pytest.mark.cuda),
        pytest.param((dg, "cpu"), id="dsgraph"),
        pytest.param((dg, "cuda"), id="dsgraph-cuda", marks=pytest.mark.cuda),
    ]
)
def kit(request):
    return Kit(*request.param)


def replaying(model):
    return {name: wrapper.replays for name, wrapper in wrappers_of(model).items() if wrapper.replays}


def test_a_model_that_replays_whole_is_one_program(kit):
    eager = kit.model().body
    model = copy.deepcopy(eager)
    assert dg.graph_submodules(model) is model
    kit.check(model, eager, 3)
    assert counts(model) == (1, 2, 0) and replaying(model) == {"": 2}


@pytest.mark.parametrize("strict", [False, True])
def test_declines_lead_quietly_to_the_children_and_are_kept(kit, strict):
    model, eager = kit.pair(strict=strict)
    kit.check(model, eager, 2)
    assert replaying(model) == {"body": 3, "head.0": 2}
    assert counts(model) == (2, 5, 5 + 4 + 3) and dg.stats(model).programs == 2
    assert counts(model.body) == (1, 3, 0)
    declines = {name: wrapper.declines for name, wrapper in wrappers_of(model).items() if wrapper.declines}
    assert list(declines) == ["", "head", "head.1"]
    for ((_, place), reason), *others in map(dict.items, declines.values()):
        assert reason == "data-dependent" and "test_submodules.py" in place and not others


def test_a_fault_of_ours_is_not_an_expected_decline(kit, monkeypatch):
    monkeypatch.setattr(self_check, "_agree", lambda *_: False)
    with pytest.warns(dg.EagerWarning, match="Please report"):
        dg.graph_submodules(kit.model().body)(kit.input())
    with pytest.raises(dg.CaptureError, match="Please report"):
        dg.graph_submodules(kit.model().body, strict=True)(kit.input())


def test_the_model_looks_as_it_did_and_unwrap_restores_it(kit):
    model, eager = kit.pair()
    assert [(name, type(m)) for name, m in model.named_modules()] == [
        (name, type(m)) for name, m in eager.named_modules()
    ]
    assert list(model.state_dict()) == list(eager.state_dict()) and repr(model) == repr(eager)
    assert inspect.signature(model.forward) == inspect.signature(eager.forward)
    assert dg.unwrap(model) is model
    assert [list(vars(m)) for m in model.modules()] == [list(vars(m)) for m in eager.modules()]
    kit.check(model, eager)
    for function in (dg.stats, dg.reset, dg.unwrap):
        with pytest.raises(TypeError, match="a model from graph_submodules"):
            function(model)


def test_reset_and_options_reach_every_module(kit):
    model, eager = kit.pair(max_programs=1)
    kit.check(model, eager, 3, rows=5)
    assert (dg.stats(model).captures, dg.stats(model).programs) == (4, 2)
    dg.reset(model)
    assert not any(vars(dg.stats(model)).values()) and not wrappers_of(model)["head"].declines
    kit.check(dg.graph_submodules(model, enabled=False), eager, 4)
    assert counts(model)[:2] == (0, 0)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))], ids=["copy", "pickle"]
)
def test_a_copy_is_graphed_and_has_its_own_weights(kit, duplicate):
    model, eager = kit.pair(max_programs=7)
    twin, other = duplicate(model), kit.model()
    assert counts(twin) == (0, 0, 0) and wrappers_of(twin)["body"].options.max_programs == 7
    twin.load_state_dict(other.state_dict())
    before = counts(model)
    kit.check(twin, other, 4)
    assert replaying(twin) == {"body": 2, "head.0": 1} and counts(model) == before
    kit.check(model, eager)


def test_a_shallow_copy_does_not_call_the_original(kit):
    model, eager = kit.pair()
    twin = copy.copy(model.body)
    twin.forward = lambda x: x * 2
    kit.check(twin, lambda x: x * 2)
    kit.check(model, eager)


def test_changes_to_the_model_are_followed(kit):
    model, eager = kit.pair()
    weights, layer = kit.model().state_dict(), kit.nn.Linear(8, 8).to(kit.device).eval()
    for each in (model, eager):
        each.load_state_dict(weights)
        each.body[1].forward = lambda x: x.tanh()
        each.head[0] = copy.deepcopy(layer)
    kit.check(model, eager, 4)
    assert dg.stats(model.body).captures == 2
    kit.check(dg.graph_submodules(model), eager, 4)
    assert replaying(model) == {"body": 2, "head.0": 1}


def test_a_hook_fires_on_every_call_and_the_rest_still_replays():
    kit, seen = Kit(torch, "cpu"), []
    model, eager = kit.pair()
    model.body[1].register_forward_hook(lambda module, args, result: seen.append(result))
    kit.check(model, eager, 4)
    assert len(seen) == 4 and replaying(model)["body.0"] == 3


def test_training_keeps_every_gradient(kit):
    """Even of a part in evaluation mode that was frozen when it was recorded."""
    eager = kit.model().train()
    eager.body.eval().requires_grad_(False)
    model = dg.graph_submodules(copy.deepcopy(eager))
    for step in range(4):
        x = kit.input()
        for each in (model, eager):
            each.body.requires_grad_(step >= 2)
            each(x).sum().backward()
    assert replaying(model) == {"body": 1}
    assert_close([p.grad for p in model.parameters()], [p.grad for p in eager.parameters()])


def test_differentiable_parts_replay_their_backward_passes():
    kit = Kit(dg, "cpu")
    eager = kit.model().train()
    model = dg.graph_submodules(copy.deepcopy(eager), differentiable=True)
    for x in [kit.input() for _ in range(4)]:
        for each in (model, eager):
            each(x).sum().backward()
    assert replaying(model) == {"body": 2, "head.0": 1}
    assert_close([p.grad for p in model.parameters()], [p.grad for p in eager.parameters()])


def test_ever_new_shapes_are_not_recorded_again_by_the_children(kit):
    eager = kit.model().body
    model = dg.graph_submodules(copy.deepcopy(eager), dynamic=False)
    for rows in range(1, 13):
        kit.check(model, eager, rows=rows)
    assert wrappers_of(model)[""].eager_calls > 0
    assert [dg.stats(child).captures for child in model.children()] == [0, 0]


def test_it_is_recorded_inline_by_an_outer_wrapper(kit):
    model, eager = kit.pair()
    outer = dg.Graphed(model.body, strict=True)
    kit.check(outer, eager.body, 3)
    assert counts(outer) == (1, 2, 0)


def test_a_dropped_model_is_freed(kit):
    model, _ = kit.pair()
    references = [weakref.ref(module) for module in model.modules()]
    del model
    gc.collect()
    assert not any(reference() is not None for reference in references)


def test_bad_arguments_leave_the_model_alone():
    model = torch.nn.Linear(2, 2)
    for target, options, message in [
        (model.forward, {}, "expected a dsgraph or torch module"),
        (dg.Graphed(model), {}, "got Graphed"),
        (model, {"methods": ["forward"]}, "takes no methods"),
        (model, {"stricter": True}, "stricter"),
    ]:
        with pytest.raises(TypeError, match=message):
            dg.graph_submodules(target, **options)
    with pytest.raises(TypeError):
        dg.stats(model)
