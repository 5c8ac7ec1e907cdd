"""One warp fills a ring of stages with weights, and waits for no kernel. Eight multiply them.

The strips of up to four matrices are numbered in turn, and blocks take them round robin. Tokens are
the rows of an `mma.sync`, and a strip's rows are its columns. A thread reads the same 8 channels of
both, so the order in which the instruction sees them does not matter.
"""

from typing import Any

import cutlass
from cutlass import Constexpr, Float32, Int32, Int64, as_numeric, cute, select_

from moefp8.kernels.config import projection
from moefp8.kernels.config.arguments import FLOAT32, Curve, Linear, Projection
from moefp8.kernels.config.projection import (
    CHANNELS,
    GROUP,
    PITCH,
    ROWS,
    STAGE_BYTES,
    TOKENS,
    WARPS,
)
from moefp8.kernels.config.spec import WARP, ProjectSpec
from moefp8.kernels.config.staging import STEP
from moefp8.kernels.device.isa import mma, numerics, ptx
from moefp8.kernels.device.isa.numerics import SIZE, plus, through, times
from moefp8.kernels.device.projection import tokens

LOADS = 2 * STEP // (4 * mma.CHUNK)  # that a thread makes of each operand, for a stage


@cute.kernel
def project(spec: Constexpr[ProjectSpec], job: Projection, curve: Curve, parts: tuple) -> None:
    warp = cute.arch.warp_idx()
    if warp == 0:  # noqa: SIM102
        if ptx.is_one_lane():
            for index in cutlass.range(job.stages, unroll=1):
                full, empty = _barriers(job, index)
                ptx.barrier_init(full, projection.FULL_ARRIVALS)
                ptx.barrier_init(empty, projection.EMPTY_ARRIVALS)
            cute.arch.mbarrier_init_fence()
    cute.arch.sync_threads()
    if warp == WARPS:
        _load_weights(job, parts)
    else:
        _multiply(spec, job, curve, parts)


def _barriers(job: Any, index: Int32) -> tuple[Int32, Int32]:
    full = tokens.addresses(job).barriers + index * 16
    return full, full + 8


def _advance(job: Any, index: Int32, phase: Int32) -> tuple[Int32, Int32]:
    wraps = index == job.stages - 1
    return select_(wraps, Int32(0), index + 1), phase ^ Int32(wraps)


def _part_of(parts: tuple, strip: Int32) -> Any:
    """One that is not there starts beyond the last strip."""
    own = parts[0]
    for part in parts[1:]:
        own = Linear(
            *(
                as_numeric(select_(strip >= part.first, *both))
                for both in zip(part, own, strict=True)
            )
        )
    return own


def _row_of(parts: tuple, strip: Int32, within: Int32) -> tuple[Int64, Any]:
    """Its address, and whether it exists."""
    part = _part_of(parts, strip)
    row = (strip - part.first) * ROWS + within
    return part.weights + row * part.stride, row < part.n


@cute.jit
def _load_weights(job: Projection, parts: tuple) -> None:
    lane, block = cute.arch.lane_idx(), cute.arch.block_idx()[0]
    index, phase = Int32(0), Int32(1)
    for strip in cutlass.range(block, job.strips, job.blocks, unroll=1):
        source, exists = _row_of(parts, strip, lane)
        exists &= lane < ROWS
        rows = numerics.count_lanes(exists)
        for first in cutlass.range(0, job.k, CHANNELS, unroll=1):
            size, (full, empty) = 2 * cutlass.min(job.k - first, CHANNELS), _barriers(job, index)
            ptx.wait(empty, phase)
            if lane == 0:
                ptx.arrive_expecting(full, rows * size)
            cute.arch.sync_warp()
            target = ptx.shared_memory() + index * STAGE_BYTES + lane * PITCH
            ptx.bulk_load(target, full, source + 2 * first, size, exists)
            index, phase = _advance(job, index, phase)
    ptx.start_next_kernel()


@cute.jit
def _multiply(spec: Constexpr[ProjectSpec], job: Projection, curve: Curve, parts: tuple) -> None:
    tokens.fetch_norm(job)
    block, thread = cute.arch.block_idx()[0], cute.arch.thread_idx()[0]
    ptx.wait_for_previous_kernel()
    own = thread // (ROWS * TOKENS) * job.blocks  # a thread finishes one value of a group
    terms = _terms(spec, job, parts, block + own)
    tokens.prepare(spec, job, curve)
    index, phase, board = Int32(0), Int32(0), tokens.addresses(job).board
    for group in cutlass.range(block, job.strips, GROUP * job.blocks, unroll=1):
        entry = board + cute.arch.warp_idx() * _warp_bytes(job) + cute.arch.lane_idx() * 8
        for _strip in cutlass.range(
            group, cutlass.min(group + GROUP * job.blocks, job.strips), job.blocks, unroll=1
        ):
            sums = cute.make_rmem_tensor(4 * LOADS, Float32)
            sums.fill(0.0)
            for first in cutlass.range(0, job.k, CHANNELS, unroll=1):
                _step(spec, job, index, phase, first, sums)
                index, phase = _advance(job, index, phase)
            _post(job, entry, sums)
            entry += WARPS * _warp_bytes(job)
        tokens.sync()
        _finish(spec, job, parts, group + own, terms)
        terms = _terms(spec, job, parts, group + GROUP * job.blocks + own)
        tokens.sync()  # the board is free


def _warp_bytes(job: Any) -> Int32:
    """On the board, for one strip."""
    return job.tokens * ROWS * 4


def _post(job: Any, entry: Int32, sums: Any) -> None:
    own = (plus(plus(sums[i], sums[4 + i]), plus(sums[8 + i], sums[12 + i])) for i in range(2))
    ptx.store(entry, *own, where=cute.arch.lane_idx() // 4 < job.tokens)


def _step(spec: ProjectSpec, job: Any, index: Int32, phase: Int32, first: Int32, sums: Any) -> None:
    lane, (full, empty) = cute.arch.lane_idx(), _barriers(job, index)
    row, byte = lane // 4, cute.arch.warp_idx() * 2 * STEP + lane % 4 * mma.CHUNK
    weights = ptx.shared_memory() + index * STAGE_BYTES + row * PITCH + byte
    own = tokens.addresses(job).tokens + row * projection.token_pitch(job.k) + 2 * first + byte
    places = [4 * mma.CHUNK * i for i in range(LOADS)]
    inside = [byte + place < 2 * (job.k - first) for place in places]
    a = [
        ptx.load(own + at, count=4, where=ok & (row < job.tokens))
        for at, ok in zip(places, inside, strict=True)
    ]
    ptx.wait(full, phase)
    b = [ptx.load(weights + at, count=4, where=ok) for at, ok in zip(places, inside, strict=True)]
    kind = "bf16" if spec.dtype == "bfloat16" else "f16"
    for j in (0, 2):
        for i in range(LOADS):
            c = [sums[4 * i + n] for n in range(4)]
            c = mma.multiply_add([a[i][j], 0, a[i][j + 1], 0], b[i][j : j + 2], c, kind)
            for n, value in enumerate(c):
                sums[4 * i + n] = value
    cute.arch.sync_warp()
    ptx.arrive(empty, lane == 0)


def _place(job: Any, parts: tuple, strip: Int32) -> tuple[Any, Int32, Int32, Any]:
    """This thread's part, token and row, and whether there is such a value."""
    thread, part = cute.arch.thread_idx()[0], _part_of(parts, strip)
    token, row = thread // ROWS % TOKENS, (strip - part.first) * ROWS + thread % ROWS
    return part, token, row, (strip < job.strips) & (token < job.tokens) & (row < part.n)


def _terms(spec: ProjectSpec, job: Any, parts: tuple, strip: Int32) -> tuple:
    """Its bias, gate and residual, loaded ahead."""
    part, token, row, exists = _place(job, parts, strip)
    kind, is_first = Int32(list(SIZE).index(spec.dtype)), exists & (part.first == 0)
    gate, residual = job.gate + token * job.gate_stride, job.residual + token * job.residual_stride
    return (
        numerics.load_float(part.bias, row, kind, exists & (part.bias != 0)),
        numerics.load_float(gate, 0, kind, is_first & (job.gate != 0)),
        numerics.load_float(residual, row, kind, is_first & (job.residual != 0)),
    )


def _finish(spec: ProjectSpec, job: Any, parts: tuple, strip: Int32, terms: tuple) -> None:
    (part, token, row, exists), (value, gate, residual) = _place(job, parts, strip), terms
    thread, size = cute.arch.thread_idx()[0], ROWS * TOKENS
    first = tokens.addresses(job).board + thread // size * WARPS * _warp_bytes(job)
    places = [first + thread % size * 4 + warp * _warp_bytes(job) for warp in range(WARPS)]
    for other in [ptx.load(place, Float32, where=exists) for place in places]:
        value = plus(value, other)
    wide, narrow = part.type == FLOAT32, through(value, spec.dtype)
    sigmoid = through(numerics.reciprocal(1 + cute.math.exp(-gate)), spec.dtype)
    gated = through(times(narrow, sigmoid), spec.dtype)
    narrow = plus(Float32(select_((part.first == 0) & (job.gate != 0), gated, narrow)), residual)
    index = Int64(token * part.n + row)
    ptx.store(part.out + index * 4, value, where=exists & wide)
    word = numerics.pack([narrow, narrow], spec.dtype)[0]
    ptx.store_low(part.out + index * 2, word, 16, where=exists & (part.type != FLOAT32))


@cute.jit
def launch(
    spec: Constexpr[ProjectSpec],
    job: Projection,
    curve: Curve,
    first: Linear,
    second: Linear,
    third: Linear,
    fourth: Linear,
    stream: Any,
) -> None:
    project(spec, job, curve, (first, second, third, fourth)).launch(
        grid=(job.blocks, 1, 1),
        block=((WARPS + 1) * WARP, 1, 1),
        smem=job.shared_bytes,
        min_blocks_per_mp=2,
        preferred_smem_carveout=100,
        stream=stream,
        use_pdl=True,
    )
