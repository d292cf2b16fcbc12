import os

import numpy as np
import pytest
import real_nvrtc
import simulator
import torch


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="give the seeded tests many more cases")
    parser.addoption("--simulator", action="store_true", help="use the CUDA simulator even if there is a GPU")


def simulates(config):
    # Torch has to look for a GPU before the simulator loads its stub of a driver.
    return not torch.cuda.is_available() or config.getoption("--simulator")


def pytest_report_header(config):
    return f"cuda tests run on: {'the simulator' if simulates(config) else torch.cuda.get_device_name()}"


def pytest_collection_modifyitems(config, items):
    def is_left_out(item):
        if item.get_closest_marker("hardware" if simulates(config) else "simulated"):
            return True
        # The mode matters to the recorder, which is the same for both back ends.
        chosen = item.callspec.params if hasattr(item, "callspec") else {}
        repeats = chosen.get("device") == "cuda" and chosen.get("inference") is torch.inference_mode
        return repeats and not config.getoption("--long")

    config.hook.pytest_deselected(items=[item for item in items if is_left_out(item)])
    items[:] = [item for item in items if not is_left_out(item)]


@pytest.fixture(scope="session")
def simulated(request, tmp_path_factory):
    """Points dsgraph, here and in subprocesses, at the simulator and an empty kernel cache, if need be.

    At the end, NVIDIA's real compiler gets every kernel that this process has given to the simulated one.
    """
    if simulates(request.config):
        os.environ.update(simulator.environment(), DSGRAPH_CACHE_DIR=str(tmp_path_factory.mktemp("kernels")))
    yield simulates(request.config)
    if simulates(request.config):
        assert real_nvrtc.problems(simulator.programs()) == ""


@pytest.fixture(autouse=True)
def no_violations(request):
    watched = request.node.get_closest_marker("cuda") and request.getfixturevalue("simulated")
    yield
    if watched:
        simulator.reset()
        assert simulator.violations() == []


@pytest.fixture(autouse=True)
def seeded():
    np.random.seed(0)
    torch.manual_seed(0)


@pytest.fixture(params=[torch.no_grad, torch.inference_mode], ids=["no_grad", "inference_mode"])
def inference(request):
    """Torch sends ops to a recorder in different forms under these two."""
    with request.param():
        yield
