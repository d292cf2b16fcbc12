"""`python -m dsgraph`."""

import json
import subprocess
import sys

import pytest

from dsgraph._cli.main import main

MODELS = """
import collections, ctypes, os, threading, types
import torch
import dsgraph as dg
from neighbour import WIDTH

print("loading")
elsewhere = types.ModuleType("elsewhere")
exec("calls = 0\\ndef tick():\\n    global calls\\n    calls += 1\\n    return calls", vars(elsewhere))


class Net(torch.nn.Module):
    def __init__(self, finish):
        super().__init__()
        self.body, self.finish = torch.nn.Linear(WIDTH, WIDTH), finish

    def forward(self, x):
        return self.finish(self.body(x))


def with_a_foreign_op():
    return Net(torch.atan), {"x": torch.randn(2, WIDTH)}


def with_a_mask():
    return Net(lambda y: y[y > -100]), torch.randn(2, WIDTH)


def stale():
    return Net(lambda y: y * elsewhere.tick()), [torch.randn(2, WIDTH)]


def escaping():
    return (lambda x: x.numpy().sum()), (dg.ones(3),)


def hard_to_copy():
    model, x = with_a_mask()
    model.lock, model.product = threading.Lock(), model.body.weight * 2
    return model, x


def lazy():
    return torch.nn.LazyLinear(3), torch.randn(2, WIDTH)


def tokenized():
    return Net(abs), collections.UserDict(x=torch.randn(2, WIDTH))


def noisy():
    os.write(1, b"unbuffered")
    ctypes.CDLL(None).puts(b"buffered")
    return dg.nn.ReLU(), dg.ones(3)


def conjugates():
    return torch.nn.Identity(), torch.ones(2, dtype=torch.cfloat).conj()


def no_arguments():
    return Net(abs)
"""


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    (tmp_path / "my models.py").write_text(MODELS)
    (tmp_path / "neighbour.py").write_text("WIDTH = 8")
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr("dsgraph._cli.survey._SECONDS", 0.01)

    def run(*arguments):
        given = [each.replace("FILE", str(tmp_path / "my models.py")) for each in arguments]
        monkeypatch.setattr(sys, "argv", ["dsgraph", *given])
        return main(), *capsys.readouterr()

    return run


def test_with_no_model_it_tries_an_autoencoder():
    done = subprocess.run([sys.executable, "-m", "dsgraph"], capture_output=True, text=True, check=True)
    summary, _, report = done.stdout.partition("\n\n")
    assert summary.startswith("result    replays match eager, with dsgraph.Graphed\n")
    assert [line[:10].strip() for line in summary.splitlines()[1:]] == [
        "eager", "graphed", "ready in", "memory", "foreign", "declines",
    ]  # fmt: skip
    assert "GFLOP/s" in report and done.stderr.startswith("dsgraph: checking")


def test_json_is_all_that_goes_to_standard_output(run):
    status, out, err = run("FILE:with_a_foreign_op", "--json", "--device", "cpu")
    found = json.loads(out)
    assert all(found.pop(key) > 0 for key in ("eager_ms", "graphed_ms", "ready_ms", "memory_bytes"))
    expected = {"wrapper": "Graphed", "matches": True, "problem": None, "declines": []}
    assert (status, found, "loading" in err) == (0, {**expected, "foreign_ops": {"atan.default": 1}}, True)


def test_a_model_that_declines_is_tried_in_parts(run):
    status, out, _ = run("FILE:with_a_mask", "--json")
    found = json.loads(out)
    assert (status, found["wrapper"], found["matches"]) == (0, "graph_submodules", True)
    (decline,) = found["declines"]
    assert decline["reason"] == "data-dependent" and "my models.py:" in decline["place"]


@pytest.mark.parametrize(
    ("name", "wrapper"), [("hard_to_copy", "graph_submodules"), ("lazy", "Graphed"), ("tokenized", "Graphed")]
)
def test_ordinary_models_are_measured(run, name, wrapper):
    status, out, _ = run(f"FILE:{name}", "--json")
    found = json.loads(out)
    assert (status, found["wrapper"], found["matches"]) == (0, wrapper, True)


def test_what_native_code_prints_stays_out_of_the_json(run, tmp_path):
    command = [sys.executable, "-m", "dsgraph", f"{tmp_path}/my models.py:noisy", "--json"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert json.loads(done.stdout)["matches"] and done.stderr.count("buffered") == 2


def test_a_model_whose_modules_all_decline_says_so(run):
    status, out, _ = run("FILE:conjugates")
    assert status == 0 and "none of its modules could be captured" in out


def test_a_function_that_declines_is_no_failure(run):
    status, out, _ = run("FILE:escaping")
    assert status == 0 and "it does not help: the target does not replay (escape)" in out


def test_a_mismatch_fails(run):
    status, out, _ = run("FILE:stale")
    assert status == 1 and "MISMATCH: result differs from eager's" in out


@pytest.mark.cuda
def test_on_a_gpu(run):
    status, out, _ = run("--device", "cuda")
    assert status == 0 and "replays match eager" in out and "on cuda:0" in out and "GFLOP/s" in out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["FILE"], "expected path/to/file.py:factory"),
        (["absent.py:make"], "there is no file 'absent.py'"),
        (["FILE:make"], "has no function 'make'; it has Net, with_a_foreign_op"),
        (["FILE:WIDTH"], "has no function 'WIDTH'"),
        (["FILE:no_arguments"], "has to return (module, args), and returned a Net"),
        (["--device", "tpu"], "tpu"),
    ],
)
def test_a_mistake_gets_one_line(run, arguments, message):
    status, out, err = run(*arguments)
    (line,) = err.removeprefix("loading\n").splitlines()
    assert (status, out) == (2, "") and message in line
