"""Every kernel compiles with no GPU, no spills, and nothing that its GPU lacks or serialises.

The checks read the machine code itself, and each is shown a kernel that it must reject.
"""

import importlib.metadata
import itertools
import re
import subprocess

import pytest
from variants import everything, name

from moefp8.kernels import layer
from moefp8.kernels.config.spec import (
    MAX_EXPERTS,
    SHARED_BYTES,
    SWIGLU,
    ActivateSpec,
    CombineSpec,
    GemmSpec,
    PortableSpec,
    StripSpec,
)
from moefp8.kernels.runtime import support

pytest.importorskip("cutlass", reason="the CuTe DSL is not installed")
pytestmark = pytest.mark.slow
SHARED_LIMITS = {"sm_80": 163, "sm_86": 99, "sm_89": 99, "sm_100a": 227, "sm_120a": 99}  # in KB
SMALLEST_LIMIT = 1024 * min(SHARED_LIMITS.values())


def machine_code(spec, folder, arch="sm_90a"):
    from moefp8.kernels.device.build import build

    build(spec, arch, folder / "kernel.o", "launch", keep_assembly=True)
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
    products = re.findall(r"[QH]GMMA.*", code)
    assert products
    return 4 * sum("gsb0" in line for line in products) > len(products)


@pytest.mark.parametrize("spec", everything("hopper"), ids=name)
def test_the_kernel_compiles_cleanly(spec, tmp_path):
    code = machine_code(spec, tmp_path)
    assert "sm_90a" in code and not spills(code)
    if isinstance(spec, GemmSpec):
        assert not is_serialised(code)
        assert "UTMALDG" in code and ("MULTICAST" in code) == (spec.share != "none")
        assert ("USETMAXREG" in code) == (spec.tile_m >= (64 if spec.expands else 128))
        assert "CCTL.IVALL" in code  # before the scheduler reads sizes that it has not waited for
        assert spec.stages >= 3 and spec.shared_bytes <= SHARED_BYTES
    if isinstance(spec, StripSpec):
        assert not is_serialised(code)


def hopper_only(folder):
    """What the PTX in this folder has of the instructions that came after Ada."""
    (assembly,) = folder.glob("*.ptx")
    newer = r"wgmma|\.bulk|tensormap|cluster|griddepcontrol|try_wait|expect_tx|elect\.|stmatrix"
    return set(re.findall(newer + r"|setmaxnreg|fence\.proxy|tcgen05", assembly.read_text()))


PORTABLE_CASES = [
    pytest.param(spec, arch, id=f"{name(spec)}-{arch}")
    for spec, arch in itertools.product(everything("portable"), SHARED_LIMITS)
    if support.has_kernel(spec, arch)
]


@pytest.mark.filterwarnings("ignore:.*This static loop has")
@pytest.mark.parametrize(("spec", "arch"), PORTABLE_CASES)
def test_the_portable_kernel_compiles_cleanly(spec, arch, tmp_path):
    code = machine_code(spec, tmp_path, arch)
    assert arch in code and not spills(code)
    if arch.startswith("sm_8"):
        assert not hopper_only(tmp_path)
    if isinstance(spec, GemmSpec):
        assert ("HMMA" if arch == "sm_100a" or spec.expands else "QMMA") in code
        assert "LDGSTS" in code and "UTMALDG" not in code
        assert spec.stages >= 2 and spec.shared_bytes <= SMALLEST_LIMIT


@pytest.mark.parametrize("arch", ["sm_90a", "sm_100f", "sm_120f"])
def test_the_largest_portable_tile_compiles_for_the_other_targets(arch, tmp_path):
    assert not spills(
        machine_code(PortableSpec(64, 256, epilogue=SWIGLU, gather=True), tmp_path, arch)
    )


@pytest.mark.parametrize("arch", ["sm_80", "sm_89"])
def test_hopper_stands_for_an_older_card_with_that_cards_own_ptx(arch, tmp_path):
    """Line for line, but for registers' names and repeats: the compiler may merge a comparison."""
    specs = [spec for spec in everything("portable") if support.has_kernel(spec, arch)]
    # One of each kind of kernel, operand and epilogue.
    kinds = {(type(s), getattr(s, "operand", 0), getattr(s, "activates", 0)): s for s in specs}
    for i, spec in enumerate(kinds.values()):
        texts = []
        for target in (arch, f"{arch}@sm_90"):
            (folder := tmp_path / f"{i}{target}").mkdir()
            assert target[-5:] in machine_code(spec, folder, target)
            text = next(folder.glob("*.ptx")).read_text()
            texts.append(set(re.sub(r"\.target .*|%[a-z]+<?\d+", "", text).splitlines()))
        assert texts[0] == texts[1], spec


def test_routing_and_sorting_fit_the_smallest_shared_memory():
    from moefp8.kernels.device.moe import route, sort

    alone, folded = route.WARPS * MAX_EXPERTS, sort.WARPS * layer.ROUTED_EXPERTS
    most = max(sort.SHARED_BYTES, max(alone, folded) * route.WARP_BYTES)
    assert most <= SMALLEST_LIMIT


@pytest.mark.parametrize("spec", [CombineSpec("bfloat16"), ActivateSpec("gated")], ids=name)
def test_a_read_before_the_wait_follows_an_invalidation(spec, tmp_path):
    """The first instruction that concerns global memory drops L1, which may hold older values."""
    order = re.findall(r"CCTL\.IVALL|\bLDG\b|ACQBULK", machine_code(spec, tmp_path))
    assert order[:2] == ["CCTL.IVALL", "LDG"] and "ACQBULK" in order


def test_the_weighted_sum_has_eight_rows_in_flight_and_drops_them_last(tmp_path):
    code = machine_code(CombineSpec("bfloat16"), tmp_path)
    order = re.findall(r"LDG\.E\.NA\.128|FFMA|STG|RML2", code)
    steps = [(step, len(list(run))) for step, run in itertools.groupby(order)]
    assert steps[:3] == [("RML2", 1), ("LDG.E.NA.128", 8), ("FFMA", 64)]  # and then any further
    assert steps[-2:] == [("STG", 1), ("RML2", 3)] and order.count("RML2") == 4


def test_no_warp_releases_a_stage_straight_after_its_wait(tmp_path, monkeypatch):
    """A lane that had not yet looked at the barrier could miss its phase."""
    from cutlass import cute

    from moefp8.kernels.device.gemm import pipeline
    from moefp8.kernels.device.isa import mma, ptx

    traced = []

    def note(module, name):
        original = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *args: (traced.append(name), original(*args))[1])

    note(ptx, "wait"), note(cute.arch, "sync_warp"), note(mma, "finish_products")
    note(pipeline, "release_at")
    machine_code(GemmSpec(128, 128), tmp_path)
    before = {first for first, then in itertools.pairwise(traced) if then == "release_at"}
    assert before == {"sync_warp", "finish_products"}


def test_a_hopper_instruction_is_noticed(tmp_path):
    machine_code(GemmSpec(8, 128), tmp_path)
    assert hopper_only(tmp_path) >= {"wgmma", ".bulk", "griddepcontrol", "try_wait"}


def test_a_spill_is_noticed(tmp_path):
    assert spills(machine_code(GemmSpec(64, 256, depth=2), tmp_path))


def test_a_serialised_wgmma_is_noticed(tmp_path, monkeypatch):
    from moefp8.kernels.device.isa import mma

    finish = mma.finish_products

    def touch_too_early(fragments):
        return finish([value + 1 for value in fragments])

    monkeypatch.setattr(mma, "finish_products", touch_too_early)
    assert is_serialised(machine_code(GemmSpec(128, 128), tmp_path))
