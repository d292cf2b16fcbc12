import numpy as np
import pytest
import torch


@pytest.fixture(autouse=True)
def seeded():
    np.random.seed(0)
    torch.manual_seed(0)


@pytest.fixture(params=[torch.no_grad, torch.inference_mode], ids=["no_grad", "inference_mode"])
def inference(request):
    """Torch sends ops to a recorder in different forms under these two."""
    with request.param():
        yield
