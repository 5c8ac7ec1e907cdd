import importlib.util

import pytest
import torch

from moefp8 import kernels
from moefp8.kernels.runtime import cache, support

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
            pytest.skip("needs a GPU, and there is no CUDA device")
        if reason := kernels.why_not(torch.device("cuda", 0), "bf16"):
            pytest.skip(reason)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """Runs a test on the PyTorch path and on the kernels."""
    return request.param


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def skip_where_fp8_is_needed(request, monkeypatch):
    """On Ampere, a test ends at its first call for an FP8 kernel: the twin would meet itself."""
    gpu = request.node.get_closest_marker("gpu")
    if not (gpu and (reason := kernels.why_not(torch.device("cuda", 0)))):
        return

    def run_on(device, precision="fp8"):
        if device.type == "cuda" and precision == "fp8":
            pytest.skip(reason)
        return support.run_on(device, precision)

    monkeypatch.setattr(kernels, "run_on", run_on)
    monkeypatch.setattr(
        cache, "has_kernel", lambda *a: support.has_kernel(*a) or pytest.skip(reason)
    )
