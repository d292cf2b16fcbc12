"""Torch's own operator samples, replayed on other values than the recorded ones."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from differential import OWN_KERNELS, REPLAYED, WITH_FOREIGN
from gradients import BOTH_REPLAYED


def test_op_db(request):
    """The share is of all the drawn samples that eager accepts, whether or not their op can be replayed."""
    program = [sys.executable, Path(__file__).with_name("op_samples.py")]
    done = subprocess.run(
        program + ["--long"] * request.config.getoption("--long"), capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
    report = json.loads(done.stdout.splitlines()[-1])
    assert not report["failures"], "\n".join(report["failures"])
    assert len(report["not run"]) < 0.02 * report["ops"], report["not run"]  # those only for GPUs
    totals = {outcome: sum(ops.values()) for outcome, ops in report["outcomes"].items()}
    print(totals)
    share = {outcome: totals[outcome] / sum(totals.values()) for outcome in REPLAYED}
    print({outcome: f"{each:.1%}" for outcome, each in share.items()})
    assert sum(share.values()) >= 0.9, totals
    assert share[OWN_KERNELS] >= 0.27 and share[WITH_FOREIGN] <= 0.5, totals


def test_op_db_gradients(request):
    program = [sys.executable, Path(__file__).with_name("op_gradients.py")]
    done = subprocess.run(
        program + ["--long"] * request.config.getoption("--long"), capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
    outcomes, failures = json.loads(done.stdout.splitlines()[-1]).values()
    assert not failures, "\n".join(failures)
    totals = {outcome: sum(ops.values()) for outcome, ops in outcomes.items()}
    print(totals)
    assert totals[BOTH_REPLAYED] >= 0.9 * (sum(totals.values()) - totals["rejected by eager"]), totals


@pytest.mark.cuda
@pytest.mark.simulated
def test_op_db_with_torchs_cuda_tensors(request, cuda_python):
    """The simulator gives the CPU's values or raises, and replays give eager's."""
    every = "1" if request.config.getoption("--long") else "12"
    program = [*cuda_python, Path(__file__).with_name("op_samples_on_cuda.py"), "--replay-every", every]
    done = subprocess.run(program, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    outcomes, failures = json.loads(done.stdout.splitlines()[-1]).values()
    print(outcomes)
    assert not failures, "\n".join(failures)
    assert (
        outcomes["computed"] > 10 * outcomes["raised"] and sum(outcomes.get(way, 0) for way in REPLAYED) > 50
    )
