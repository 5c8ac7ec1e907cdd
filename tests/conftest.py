import importlib.util

import pytest
import torch

from moefp8 import kernels

pytest.register_assert_rewrite("decoding", "formulas", "helpers")

if importlib.util.find_spec("hypothesis"):
    from hypothesis import HealthCheck, settings

    common = settings(deadline=None, database=None, suppress_health_check=list(HealthCheck))
    settings.register_profile("quick", common, max_examples=40, derandomize=True)
    settings.register_profile("long", common, max_examples=1000, derandomize=False, print_blob=True)
    settings.load_profile("quick")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        if not torch.cuda.is_available():
            pytest.skip("needs a GPU with FP8, and there is no CUDA device")
        if reason := kernels.why_not(torch.device("cuda", 0)):
            pytest.skip(reason)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """Runs a test on the PyTorch path and on the kernels."""
    return request.param


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)
