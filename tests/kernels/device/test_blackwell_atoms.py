"""The Blackwell loop's descriptors and layouts are those of the CuTe DSL's own atoms."""

import re

import pytest

from moefp8.kernels.config.spec import Epilogue
from moefp8.kernels.tuning.blackwell_choice import variants

cutlass = pytest.importorskip("cutlass", reason="the CuTe DSL is not installed")

from cutlass import AddressSpace, Constexpr, Float8E4M3FN, Float32, Int32, cute  # noqa: E402
from cutlass.cute import nvgpu  # noqa: E402
from cutlass.utils import blackwell_helpers  # noqa: E402

from moefp8.kernels.device.gemm.blackwell import loop as blackwell_loop  # noqa: E402
from moefp8.kernels.device.isa import mma, tcgen05  # noqa: E402

WEIGHTS, TOKENS, TARGET = 0x400, 0x34400, 64
each_variant = pytest.mark.parametrize(
    "spec", variants(Epilogue("float32")), ids=lambda spec: f"{spec.tile_m}-{spec.cluster}"
)


def traced(body, spec, folder):
    """The PTX of a kernel that does this."""

    @cute.kernel
    def kernel(spec: Constexpr):
        body(spec)

    @cute.jit
    def launch():
        kernel(spec).launch(grid=(2, 1, 1), block=(128, 1, 1), cluster=(spec.cluster, 1, 1))

    folder.mkdir(exist_ok=True)
    cute.compile(launch, options=f"--gpu-arch sm_100a --keep-ptx --dump-dir {folder}")
    (file,) = folder.glob("*.ptx")
    return file.read_text()


def their_mma(spec):
    """The DSL's MMA, and its accumulator."""
    group = nvgpu.tcgen05.CtaGroup.TWO if spec.collective else nvgpu.tcgen05.CtaGroup.ONE
    shape, major = (spec.tile_n * spec.cluster, spec.tile_m), nvgpu.OperandMajorMode.K
    mma = blackwell_helpers.make_trivial_tiled_mma(
        Float8E4M3FN, Float8E4M3FN, major, major, Float32, group, shape
    )
    layout = mma.make_fragment_C(mma.partition_shape_C(shape)).layout
    start = cute.make_ptr(Float32, TARGET, AddressSpace.tmem, assumed_align=16)
    return mma, cute.make_tensor(start, layout)


def their_product(spec):
    mma, result = their_mma(spec)
    tile = spec.tile_n * spec.cluster, spec.tile_m, 128

    def operand(address, make_layout, rows):
        layout = make_layout(mma, tile, Float8E4M3FN, 1)
        # Rows of 128 bytes under the 128-byte swizzle, as TMA leaves them.
        assert str(layout) == f"S<3,4,3> o 0 o (({rows},32),1,4,1):((128,1),0,32,0)"
        start = cute.make_ptr(Float8E4M3FN, address, AddressSpace.smem, assumed_align=1024)
        return cute.make_tensor(cute.recast_ptr(start, layout.inner), layout.outer)

    a = mma.make_fragment_A(operand(WEIGHTS, blackwell_helpers.make_smem_layout_a, spec.tile_n))
    b = mma.make_fragment_B(operand(TOKENS, blackwell_helpers.make_smem_layout_b, spec.held_tokens))
    for step in range(4):
        mma.set(nvgpu.tcgen05.Field.ACCUMULATE, step > 0)
        cute.gemm(mma, result, a[None, None, step, 0], b[None, None, step, 0], result)


def our_product(spec):
    operands = (mma.descriptor(Int32(address)) for address in (WEIGHTS, TOKENS))
    tcgen05.start_product(Int32(TARGET), *operands, spec.tile_m, spec.cluster)


def issued(code):
    """Each MMA's form, target, three descriptors and accumulate flag, by following constants."""
    known, found = {}, []
    for name, text in re.findall(r"\b((?:mov|add|setp|tcgen05\.mma)\.\S+)\s+([^;]*);", code):
        target, *sources = re.findall(r"[-%\w]+", text)
        values = [known[word] if word in known else int(word) for word in sources]
        if name.startswith("tcgen05"):
            form = name.removesuffix(".collector::a::discard")  # which is the default
            assert not any(values[3:-1])  # no lane is disabled
            found.append((form, known[target], *values[:3], bool(values[-1])))
        elif name.startswith("mov"):
            known[target] = sum(value << 32 * i for i, value in enumerate(values))
        else:
            known[target] = sum(values) if name == "add.s32" else values[0] != values[1]
    return found


@each_variant
def test_the_descriptors_are_the_dsls(spec, tmp_path):
    theirs = issued(traced(their_product, spec, tmp_path / "theirs"))
    assert len(theirs) == 4
    assert issued(traced(our_product, spec, tmp_path / "ours")) == theirs


@each_variant
def test_each_block_holds_the_rows_that_the_dsl_gives_it(spec, tmp_path):
    found = []

    def look(spec):
        mma, result = their_mma(spec)
        assert str(result.layout) == f"((128,{spec.tile_m}),1,1):(({tcgen05.LANE},1),0,0)"
        for rank in range(spec.cluster):
            own, m, n = mma.get_slice(rank), spec.tile_n * spec.cluster, spec.tile_m
            found.append(own.partition_A(cute.make_identity_tensor((m, 32)))[0])
            found.append(own.partition_B(cute.make_identity_tensor((n, 32)))[0])
            found.append(own.partition_C(cute.make_identity_tensor((m, n)))[0])

    traced(look, spec, tmp_path)
    rows = spec.tile_n, spec.held_tokens, spec.tile_n
    assert found == [(rank * count, 0) for rank in range(spec.cluster) for count in rows]


@each_variant
def test_a_math_warp_reads_the_fragment_that_the_epilogue_stores(spec, tmp_path):
    batch, theirs = min(blackwell_loop.BATCH, spec.tile_m), {}

    def look(spec):
        operation = nvgpu.tcgen05.Ld16x256bOp(nvgpu.tcgen05.Repetition(batch // 8))
        result = their_mma(spec)[1][(None, None), 0, 0]
        copy = nvgpu.tcgen05.make_tmem_copy(cute.make_copy_atom(operation, Float32), result)
        for thread in range(0, 128, 5):
            places = copy.get_slice(thread).partition_D(cute.make_identity_tensor(result.shape))
            for half in range(2):
                theirs[thread + 128 * half] = [places[i, half, 0] for i in range(batch // 2)]
        tcgen05.load(Int32(TARGET), batch)

    assert f".16x256b.x{batch // 8}." in traced(look, spec, tmp_path)
    for thread, places in theirs.items():
        first, lane = blackwell_loop.row_group(thread // 32) * blackwell_loop.WARP_ROWS, thread % 32
        assert places == [
            (first + lane // 4 + 8 * (i // 2 % 2), 8 * (i // 4) + 2 * (lane % 4) + i % 2)
            for i in range(batch // 2)
        ]
