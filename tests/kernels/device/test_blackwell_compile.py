"""Every Blackwell kernel compiles with no GPU, fits the card, and cannot wait for ever."""

import re

import pytest
import stand_in
from test_compile import machine_code, spills

from moefp8 import kernels
from moefp8.kernels.config.blackwell_spec import BlackwellSpec
from moefp8.kernels.config.spec import SHARED_BYTES

pytest.importorskip("cutlass", reason="the CuTe DSL is not installed")
pytestmark = pytest.mark.slow

SPECS = [spec for spec in kernels.all_specs("blackwell") if isinstance(spec, BlackwellSpec)]
BUILDS = [(spec, "sm_100a") for spec in SPECS] + [(spec, "sm_100f") for spec in SPECS[::4]]
# What the PTX manual's patterns ask for, from the wait for a buffer to the arrival that frees it.
ISSUING = r"try_wait fence::after_thread_sync mma mma mma mma commit"
READING = r"try_wait fence::after_thread_sync (ld wait::ld )+fence::before_thread_sync arrive"


def compiled(spec, arch, folder):
    """The PTX and the machine code."""
    code = machine_code(spec, folder, arch)
    (file,) = folder.glob("*.ptx")
    return file.read_text(), code


def unbounded_waits(text):
    waits = [line for line in text.splitlines() if re.search(r"mbarrier\.(try|test)_wait", line)]
    assert waits
    return [line for line in waits if not re.search(r"%globaltimer.*trap;", line)]


def is_fenced(text):
    order = " ".join(re.findall(r"(?:tcgen05|mbarrier)\.([\w:]+)", text))
    return all(re.search(pattern, order) for pattern in (ISSUING, READING))


def test_both_forms_and_every_type_are_built():
    assert len({(spec.cluster, spec.out) for spec in SPECS}) == 2 * 3
    assert {spec.cluster for spec, arch in BUILDS if arch == "sm_100f"} == {1, 2}


@pytest.mark.parametrize(
    ("spec", "arch"), BUILDS, ids=[f"{s.tile_m}-{s.cluster}-{s.out}-{arch}" for s, arch in BUILDS]
)
def test_the_kernel_compiles_cleanly(spec, arch, tmp_path):
    text, code = compiled(spec, arch, tmp_path)
    assert f".target {arch}" in text and not spills(code)
    # Four of the 13 warps share a quarter of the register file.
    assert max(map(int, re.findall(r"\bR(\d+)", code))) < 128
    assert f"tcgen05.mma.cta_group::{spec.cluster}.kind::f8f6f4" in text
    assert set(re.findall(r"cta_group::(\d)", text)) == {str(spec.cluster)}
    assert "UTCQMMA" in code and ("UTCQMMA.2CTA" in code) == spec.collective
    assert ("UTCBAR.2CTA.MULTICAST" in code) == spec.collective
    assert not unbounded_waits(text) and is_fenced(text)

    allocated, freed = map(int, re.findall(r"tcgen05\.(?:de)?alloc\.[^,]*, (\d+);", text))
    assert allocated == freed == spec.tensor_columns and allocated in (32, 64, 128, 256, 512)
    # Over half, so that two such blocks never compete for one multiprocessor's tensor memory.
    assert SHARED_BYTES // 2 < spec.shared_bytes <= SHARED_BYTES
    assert spec.operands.end % 1024 == 0 and spec.shared_bytes % 16 == 0


@pytest.mark.parametrize("spec", stand_in.SPECS[2:5:2], ids=["alone", "collective"])
def test_the_stand_ins_compile_for_hopper(spec, tmp_path):
    with stand_in.standing_in(spec):
        text, _ = compiled(spec, stand_in.ARCH, tmp_path)
    assert "mma.sync" in text and "tcgen05" not in text


def test_an_unbounded_wait_is_noticed(tmp_path, monkeypatch):
    from moefp8.kernels.device.gemm.blackwell import kernel as blackwell_kernel

    monkeypatch.setattr(blackwell_kernel, "PATIENCE", None)
    assert unbounded_waits(compiled(SPECS[0], "sm_100a", tmp_path)[0])


@pytest.mark.parametrize("fence", ["fence_before_signal", "fence_after_wait"])
def test_a_missing_fence_is_noticed(fence, tmp_path, monkeypatch):
    from moefp8.kernels.device.isa import tcgen05

    monkeypatch.setattr(tcgen05, fence, lambda: None)
    assert not is_fenced(compiled(SPECS[0], "sm_100a", tmp_path)[0])


@pytest.mark.parametrize("spec", SPECS[:5], ids=lambda spec: f"{spec.tile_m}-{spec.cluster}")
def test_the_barriers_lie_apart_from_all_else_in_shared_memory(spec, monkeypatch):
    from moefp8.kernels.config.blackwell_spec import BUFFERS
    from moefp8.kernels.device.gemm import pipeline
    from moefp8.kernels.device.gemm.blackwell import loop as blackwell_loop
    from moefp8.kernels.device.isa import ptx

    monkeypatch.setattr(ptx, "shared_memory", lambda: 0)
    monkeypatch.setattr(blackwell_loop, "Int32", int)
    buffers = [blackwell_loop.buffer_of(spec, turn) for turn in range(3 * BUFFERS)]
    assert [buffer.phase for buffer in buffers] == [0] * BUFFERS + [1] * BUFFERS + [0] * BUFFERS
    assert {b.column for b in buffers} == set(range(0, spec.tensor_columns, spec.tile_m))
    words = [pipeline.stage(spec, spec.stages - 1).empty]
    words += [blackwell_loop.peer_full(spec, index) for index in range(spec.stages)]
    words += [barrier for buffer in buffers[:BUFFERS] for barrier in (buffer.full, buffer.empty)]
    words += [blackwell_loop.address_slot(spec), pipeline.mailbox(spec).tile]
    assert words == sorted(set(words)) and not any(word % 8 for word in words)
