import subprocess
import sys

import dsgraph as dg


def run_python(*arguments):
    return subprocess.run(
        [sys.executable, *arguments], capture_output=True, text=True, check=True, timeout=120
    ).stdout


def test_the_main_job():
    output = run_python("-m", "dsgraph")
    assert "held outputs equal eager's" in output
    assert [line.split()[0] for line in output.splitlines() if "ms per call" in line] == ["eager", "graphed"]


def test_torch_is_never_loaded_and_may_come_later():
    script = """
import sys
import dsgraph as dg
graphed = dg.Graphed(lambda x: x + 1, strict=True)
print(graphed(graphed(dg.ones(1))).item(), "torch" in sys.modules)
import torch
print(graphed(graphed(torch.ones(1))).item(), dg.stats(graphed).replays, "torch._dynamo" in sys.modules)
"""
    assert run_python("-c", script).split() == ["3.0", "False", "3.0", "2", "False"]


def test_the_private_core_is_not_exported():
    assert {"Graphed", "Tensor", "exp", "float32", "nn", "stats"} <= set(dg.__all__)
    assert not any(hasattr(dg, name) for name in ("Recording", "apply", "as_strided", "cast"))
