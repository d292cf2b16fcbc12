import pytest


@pytest.fixture
def seeds(request):
    return range(3000 if request.config.getoption("--long") else 150)
