import functools

import helpers
import pytest
import torch

import dsgraph as dg


@pytest.fixture(autouse=True, params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request, monkeypatch):
    """Every test here runs on both back ends.

    On "cuda", `randn` and `make` give dsgraph tensors there, and every program is built for the GPU. So a
    test's torch tensors stay on the CPU, where the simulator can have them, and go through the anchors.
    """
    monkeypatch.setattr(helpers, "DEVICE", request.param)
    if request.param == "cuda":
        helpers.build_programs_for(monkeypatch, "cuda")
    return request.param


@pytest.fixture(params=["torch", "dsgraph"])
def make(request, device):
    return torch.tensor if request.param == "torch" else functools.partial(dg.tensor, device=device)
