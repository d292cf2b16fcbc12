import pytest
import torch

import dsgraph as dg


@pytest.fixture(params=[dg, torch], ids=["dsgraph", "torch"])
def library(request):
    return request.param


@pytest.fixture
def long(request):
    return request.config.getoption("--long")
