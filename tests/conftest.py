import pytest
import torch

from moefp8 import kernels


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        if not torch.cuda.is_available():
            pytest.skip("needs a Hopper GPU, and there is no CUDA device")
        if reason := kernels.why_not(torch.device("cuda", 0)):
            pytest.skip(reason)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """Runs a test on the PyTorch path and on the kernels."""
    return request.param


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)
