"""The Blackwell loop's whole test set: on its own card, or with stand-ins on Hopper."""

import pytest
import stand_in
import torch

from moefp8 import kernels
from moefp8.diagnostics.gemm_report import report
from moefp8.kernels.runtime import support


@pytest.mark.gpu
def test_the_blackwell_kernels_pass_their_test_set():
    device = torch.device("cuda", 0)
    arch = support.path(device).arch
    if arch == stand_in.ARCH:
        stand_in.precompile()
        specs = stand_in.SPECS
    elif "blackwell" in support.LOOPS[arch]:
        specs = [s for s in kernels.all_specs("blackwell") if getattr(s, "loop", "") == "blackwell"]
    else:
        pytest.skip("needs Hopper or datacentre Blackwell")
    assert report(specs, device)
