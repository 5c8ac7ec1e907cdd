"""The interpreter notices faults that are planted in a kernel's PTX."""

import itertools
import re
import sys

import pytest
import torch
from formulas import assert_right
from helpers import random_batch, random_experts

from moefp8.kernels import layer
from moefp8.kernels.config.spec import GemmSpec
from moefp8.kernels.runtime import cache

interpreter = sys.modules.get("interpreter")
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not interpreter, reason="needs -p interpreter")]
FAULTS = {
    "no wait": (r"@!done bra AGAIN;", "", "."),
    "no arrival": (
        r"cp\.async\.mbarrier\.arrive[^;]*",
        "prefetch.global.L2 [0]",
        "every warp waits",
    ),
    "stores past the end": (r"(st\.global\S* \[%rd\d+)", r"\1+1048576", "in no tensor"),
    "misaligned rows": (r"(ldmatrix.* \+ )\d+", r"\g<1>8", "shared address is misaligned"),
    "two fragments swapped": (r"(mma\.sync.*?}, {)(%r\d+), (%r\d+)", r"\1\3, \2", "assert"),
}


@pytest.fixture
def plant(monkeypatch):
    def load_with(pattern, replacement):
        def load(spec, arch):
            text, library = interpreter.kernel.compiled(spec, arch)
            if isinstance(spec, GemmSpec):
                text, count = re.subn(pattern, replacement, text)
                if not count:
                    pytest.fail(f"no {pattern} in {spec}")
            return interpreter.kernel.interpreted(text, library)

        monkeypatch.setattr(cache, "load", load)

    layer._launches.cache_clear()
    yield load_with
    layer._launches.cache_clear()


def run():
    module = random_experts(3, 1024, 128, "cuda")
    assert_right(module, *random_batch(module, 9))


def test_a_change_that_is_no_fault_passes(plant):
    plant(r"nanosleep\.u32 \d+", "nanosleep.u32 1")
    run()


def test_no_overrun_can_reach_another_tensor():
    tensors = [torch.empty(64, device="cuda") for _ in range(8)]
    starts = sorted(t.data_ptr() for t in tensors)
    assert min(b - a for a, b in itertools.pairwise(starts)) > 2**36
    assert tensors[0][3:].data_ptr() == tensors[0].data_ptr() + 12


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_noticed(plant, name):
    *change, message = FAULTS[name]
    plant(*change)
    with pytest.raises((AssertionError, RuntimeError), match=message):
        run()
