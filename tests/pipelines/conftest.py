import helpers
import pytest


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request, monkeypatch):
    """Where `randn` puts dsgraph's tensors."""
    monkeypatch.setattr(helpers, "DEVICE", request.param)
    return request.param
