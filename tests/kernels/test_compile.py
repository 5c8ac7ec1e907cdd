"""Every kernel compiles for Hopper with no GPU, no spills and no serialised WGMMA.

The checks read the machine code itself, and each is shown a kernel that it must reject.
"""

import importlib.metadata
import re
import subprocess

import pytest
from variants import ALL, name

from moefp8.kernels.spec import SHARED_BYTES, GemmSpec

pytest.importorskip("cutlass", reason="the CuTe DSL is not installed")


def machine_code(spec, folder):
    from moefp8.kernels.device.build import build

    build(spec, "sm_90a", folder / "kernel.o", "launch", keep_assembly=True)
    files = importlib.metadata.files("nvidia-cuda-nvdisasm")
    nvdisasm = next(file.locate() for file in files if file.name == "nvdisasm")
    (cubin,) = folder.glob("*.cubin")
    return subprocess.run(
        [nvdisasm, "-c", cubin], capture_output=True, text=True, check=True
    ).stdout


def spills(code):
    return re.findall(r"\b(?:STL|LDL)\b", code)


def is_serialised(code):
    """Only the last WGMMA of each batch, of four or more, should set a barrier to wait on."""
    products = re.findall(r"QGMMA.*", code)
    assert products
    return 4 * sum("gsb0" in line for line in products) > len(products)


@pytest.mark.parametrize("spec", ALL, ids=name)
def test_the_kernel_compiles_cleanly(spec, tmp_path):
    code = machine_code(spec, tmp_path)
    assert "sm_90a" in code and not spills(code)
    if isinstance(spec, GemmSpec):
        assert not is_serialised(code)
        assert "UTMALDG" in code and ("MULTICAST" in code) == (spec.share != "none")
        assert ("USETMAXREG" in code) == (not spec.swapped)
        assert spec.stages >= 3 and spec.shared_bytes <= SHARED_BYTES


def test_a_spill_is_noticed(tmp_path):
    assert spills(machine_code(GemmSpec(64, 256, depth=2), tmp_path))


def test_a_serialised_wgmma_is_noticed(tmp_path, monkeypatch):
    from moefp8.kernels.device import ptx

    finish = ptx.finish_products

    def touch_too_early(fragments):
        return finish([value + 1 for value in fragments])

    monkeypatch.setattr(ptx, "finish_products", touch_too_early)
    assert is_serialised(machine_code(GemmSpec(128, 128), tmp_path))
