"""Contract rows 6 to 10: the target's weights, attributes and caches."""

import gc
import sys
import threading
import types
import weakref

import numpy as np
import pytest
import torch
from helpers import assert_close, counts, cpu_only, only_program, randn
from torch import nn

import dsgraph as dg
from dsgraph._torch import layout_probe

SCALE = 2.0


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.drop = nn.Conv2d(16, 16, 3), nn.BatchNorm2d(16), nn.Dropout(1.0)
        self.table = torch.randn(16, 1, 1)
        self.config = {"gains": [1.0], "array": np.ones(2)}
        self.table.gain = 1.0
        self.view = types.MappingProxyType(behind := {"gain": 1.0})
        self.set_gain = behind.__setitem__

    def forward(self, x):
        y = self.drop(self.norm(self.conv(x.to(self.conv.weight.dtype))))
        return (y + self.table) * self.config["gains"][-1] * self.factor()

    def factor(self):
        array = self.config["array"]
        return SCALE * float(array[0].sum()) * self.shared["gain"] * self.view["gain"] * self.table.gain


def follows(change):
    """Changes a block between replays, checks the results, and returns the counts."""
    block = type("OwnBlock", (Block,), {"shared": {"gain": 1.0}})().eval()
    graphed = dg.Graphed(block, strict=True)
    x = torch.randn(1, 16, 10, 10)
    graphed(x)
    before = graphed(x)
    change(block)
    for _ in range(2):
        after = graphed(x)
        assert_close(after, block(x), rtol=1e-4, atol=1e-4)
    assert after.dtype != before.dtype or not torch.allclose(after, before, rtol=0, atol=0.05)
    return counts(graphed)


@pytest.mark.parametrize(
    "change",
    [
        lambda m: m.conv.weight.mul_(2),
        lambda m: m.conv.weight.data.add_(0.1),
        lambda m: m.conv.bias.detach().numpy().fill(3),
        lambda m: m.norm.running_var.fill_(9),
        lambda m: m.table.neg_(),
        lambda m: m.load_state_dict(Block().state_dict()),
    ],
)
def test_new_contents_are_seen_with_no_new_capture(change):
    assert follows(change) == (1, 3, 0)


@pytest.mark.parametrize(
    "change",
    [
        lambda m: setattr(m.conv.weight, "data", torch.randn(16, 16, 3, 3) / 9),
        lambda m: setattr(m.conv.weight, "data", m.conv.weight.data.mT),
        lambda m: setattr(m.conv, "bias", nn.Parameter(torch.ones(16))),
        lambda m: setattr(m.table, "data", m.table + 1),
        lambda m: setattr(m.table, "gain", 2.0),
        lambda m: m.shared.update(gain=2.0),
        lambda m: m.set_gain("gain", 2.0),
        lambda m: setattr(m.config["array"], "shape", (1, 2)),
        lambda m: m.load_state_dict(Block().state_dict(), assign=True),
        lambda m: m.double(),
        lambda m: setattr(m, "conv", nn.Conv2d(16, 16, 3)),
        lambda m: setattr(m.norm, "forward", torch.tanh),
        lambda m: setattr(type(m), "forward", lambda self, x: self.conv(x)),
        lambda m: setattr(m.norm, "eps", 3.0),
        lambda m: m.config["gains"].append(3.0),
        lambda m: m.config["array"].fill(2),
        lambda m: m.drop.train(),
    ],
)
def test_a_changed_target_is_noticed_on_the_next_call(change):
    assert follows(change) == (2, 2, 0)


@pytest.mark.parametrize("where", ["state", "argument"])
def test_a_class_that_has_changed_very_often_is_still_guarded(where):
    """Python 3.13 stops giving versions to such a class."""
    base, other = type("Base", (), {"gain": 2}), type("Other", (), {"gain": 5})
    settings = type("Settings", (base,), {})()
    for number in range(1100):
        base.count = number
        assert settings.count == number
    args = [settings] if where == "argument" else []
    graphed = dg.Graphed((lambda x, s: x * s.gain) if args else (lambda x: x * settings.gain), strict=True)
    changes = [
        lambda: None,
        lambda: setattr(base, "gain", 3),
        lambda: setattr(type(settings), "gain", 4),
        lambda: delattr(type(settings), "gain"),
        lambda: setattr(type(settings), "__bases__", (other,)),
    ]
    for change, gain in zip(changes, [2, 3, 4, 3, 5], strict=True):
        change()
        assert graphed(torch.ones(1), *args).item() == gain
        replays = dg.stats(graphed).replays
        assert graphed(torch.ones(1), *args).item() == gain
        assert dg.stats(graphed).replays == replays + 1


def test_a_module_that_is_converted_to_half_and_back():
    model = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8)).eval()
    graphed = dg.Graphed(model, strict=True)
    for dtype in (torch.float32, torch.float16, torch.bfloat16, torch.float32):
        x = torch.randn(3, 8, dtype=dtype)
        graphed.to(dtype)(x)
        assert_close(graphed(x), model(x), rtol=0, atol=8 * torch.finfo(dtype).eps)
    assert counts(graphed) == (4, 4, 0)


def test_a_global_that_a_helper_method_names_is_guarded(monkeypatch):
    assert follows(lambda m: monkeypatch.setattr(sys.modules[__name__], "SCALE", 5.0)) == (2, 2, 0)


def test_a_closure_cell_is_guarded():
    gain = 2
    graphed = dg.Graphed(lambda x: x * gain, strict=True)
    graphed(dg.ones(1))
    gain = 3
    assert graphed(dg.ones(1)).item() == 3


@dg.no_grad()
def test_a_dsgraph_module_follows_its_weights_and_attributes(device):
    model = dg.nn.Sequential(dg.nn.Linear(4, 4), dg.nn.LayerNorm(4)).to(device)
    graphed = dg.Graphed(model, strict=True)
    x = randn(2, 4)
    changes = [
        lambda: None,
        lambda: model[0].weight.copy_(randn(4, 4)),
        lambda: setattr(model[0].bias, "data", randn(4)),
        lambda: setattr(model[1], "eps", 1.0),
        lambda: model.append(dg.nn.ReLU()),
    ]
    for change in changes:
        change()
        assert_close([graphed(x), graphed(x)], [model(x)] * 2)
    assert counts(graphed) == (4, 6, 0)


def test_rebound_weights_are_let_go():
    model = nn.Linear(4, 4).eval()
    graphed = dg.Graphed(model, strict=True)
    graphed(torch.ones(4))
    old = [weakref.ref(parameter.untyped_storage()) for parameter in model.parameters()]
    model.weight = nn.Parameter(torch.ones(4, 4))
    model.bias.data = torch.ones(4)
    assert graphed(torch.ones(4)).tolist() == [5] * 4
    assert [reference() for reference in old] == [None, None]


@pytest.mark.parametrize("library", [torch, dg])
def test_memory_that_another_thread_rebinds_lasts_until_the_replay_ends(library):
    # Large enough to be unmapped when freed.
    weight, x = library.ones(3000, 3000), library.ones(3000, 3000)
    graphed = dg.Graphed(lambda x: x[:64] @ weight, strict=True)

    def rebind():
        for tensor in (weight, x):
            tensor.data = spares.pop()

    spares = [library.ones(3000, 3000) for _ in range(2)]
    graphed(x)
    thread = threading.Timer(0.002, rebind)
    thread.start()
    assert graphed(x)[-1, -1].item() == 3000
    thread.join()


@cpu_only  # a GPU's arena would hold these weights, which lie on the CPU
def test_a_wrapper_keeps_no_copy_of_the_weights():
    model = nn.Sequential(
        nn.Conv2d(512, 512, 3, padding=1), nn.BatchNorm2d(512), nn.Flatten(), nn.Linear(512 * 64, 512)
    ).eval()
    graphed = dg.Graphed(model, strict=True)
    x = torch.randn(1, 512, 8, 8)
    graphed(x)
    weight_bytes = sum(p.nbytes for p in model.parameters())
    assert only_program(graphed).constant_bytes < 64
    assert dg.stats(graphed).bytes < weight_bytes / 10
    # Through NumPy, so that no version counter moves.
    for parameter in model.parameters():
        parameter.detach().numpy()[...] *= -0.5
    assert_close(graphed(x), model(x))
    assert counts(graphed) == (1, 1, 0)


def test_the_recorded_calls_tensors_are_not_kept():
    graphed = dg.Graphed(lambda x: nn.functional.layer_norm(x, (4,)).sort().values, strict=True)
    gc.disable()
    try:
        x = torch.randn(4)
        references = [weakref.ref(x), weakref.ref(graphed(x))]
        del x
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()


@pytest.mark.parametrize("library", [torch, dg])
@dg.no_grad()
def test_batch_norm_statistics_move_once_per_call(library):
    wrapped, plain = library.nn.BatchNorm2d(3), library.nn.BatchNorm2d(3)
    graphed = dg.Graphed(wrapped, strict=True)
    for _ in range(4):
        x = library.tensor(np.random.rand(2, 3, 4, 4).astype(np.float32))
        assert_close(graphed(x), plain(x))
    assert_close(list(wrapped.state_dict().values()), list(plain.state_dict().values()))
    assert (wrapped.num_batches_tracked.item(), counts(graphed)) == (4, (1, 3, 0))


def test_a_key_value_cache_is_written_once_per_call(inference):
    cache, position = torch.zeros(4, 2), torch.zeros(1, dtype=torch.int64)

    def step(x):
        cache.index_copy_(0, position, x)
        position.add_(1)
        return cache.sum(0)

    graphed = dg.Graphed(step, strict=True)
    assert [graphed(torch.full((1, 2), value))[0].item() for value in (1.0, 2.0, 4.0)] == [1, 3, 7]
    assert (cache[:, 0].tolist(), counts(graphed)) == ([1, 2, 4, 0], (1, 2, 0))


class Caching(nn.Module):
    table = None

    def forward(self, x):
        if self.table is None:
            self.table = torch.arange(3.0)
        self.recent = [self.table]
        return x + self.table


def test_a_cache_filled_on_first_use_settles_and_stays_valid(inference):
    model = Caching()
    graphed = dg.Graphed(model, strict=True)
    for value in range(4):
        assert graphed(torch.zeros(3) + value).tolist() == [value, value + 1, value + 2]
    model(torch.zeros(3))  # stores another list of the same tensor
    assert graphed(torch.zeros(3)).tolist() == model.recent[0].tolist() == [0, 1, 2]
    assert counts(graphed) == (1, 3, 1)


def test_torchs_layout_is_recognised_and_shows_a_change_of_dtype_alone():
    assert all(layout_probe.probe())
    held = torch.ones(2)
    graphed = dg.Graphed(lambda: held + 0, strict=True)
    assert [graphed().tolist() for _ in range(3)] == [[1, 1]] * 3
    held.data = held.view(torch.int32)
    assert graphed().tolist() == [0x3F800000] * 2


def test_a_storage_that_moves_under_its_tensor_is_noticed():
    held = torch.ones(2)
    graphed = dg.Graphed(lambda: held + 0, strict=True)
    assert [graphed().tolist() for _ in range(3)] == [[1, 1]] * 3
    held.untyped_storage().resize_(1 << 20)
    held.fill_(2)
    assert graphed().tolist() == [2, 2]
    torch.utils.swap_tensors(held, torch.full((2,), 3.0))
    assert graphed().tolist() == [3, 3]


def test_a_copy_on_write_clone_is_not_written_through():
    held = torch.zeros(2)
    graphed = dg.Graphed(lambda: held.add_(1).sum(), strict=True)
    assert [graphed().item() for _ in range(3)] == [2, 4, 6]
    clone = torch._lazy_clone(held)
    assert (graphed().item(), clone.tolist()) == (8, [3, 3])
