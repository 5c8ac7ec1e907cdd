"""The math warps: they quantise the token's vector, and multiply strips of weights by it.

One WGMMA takes four units as its 64 rows, and eight blocks of the vector as its columns, and each
warp keeps the one column that belongs to its unit. So a strip's units are multiplied side by side,
and then added in the GEMM's order, which gives the GEMM's bits.
"""

from typing import Any

import cutlass
from cutlass import Constexpr, Float32, Int32, cute, select_

from moefp8.core.constants import SCALE_BLOCK, blocks, round_up
from moefp8.kernels.config.arguments import Strips
from moefp8.kernels.config.spec import MMA_ROWS, VECTOR, StripSpec
from moefp8.kernels.config.staging import ROW_BYTES
from moefp8.kernels.config.strips import ENTRY_BYTES, MATH_THREADS, ROWS, UNITS
from moefp8.kernels.device.isa import mma, numerics, ptx
from moefp8.kernels.device.isa.numerics import SIZE
from moefp8.kernels.device.strips import loader

LANES = SCALE_BLOCK // VECTOR
AT_ONCE = MATH_THREADS // LANES  # blocks of the vector
FEW, MANY = 4, 8  # loads of the vector that a thread has in flight
UNROLL = 8


def sync() -> None:
    cute.arch.barrier(barrier_id=1, number_of_threads=MATH_THREADS)


@cute.jit
def quantize_vector(spec: Constexpr[StripSpec], job: Strips, units: Int32) -> None:
    done = Int32(0)
    if cutlass.const_expr(spec.down):  # its vector can be long, and memory idles until it is done
        done = round_up(cutlass.max(units - FEW * AT_ONCE, 0), MANY * AT_ONCE)
        _quantize_blocks(spec, job, units, Int32(0), done, MANY)
    _quantize_blocks(spec, job, units, done, units, FEW)
    cute.arch.fence_proxy("async.shared", space="cta")
    sync()


@cute.jit
def _quantize_blocks(
    spec: Constexpr[StripSpec],
    job: Strips,
    units: Int32,
    start: Int32,
    stop: Int32,
    in_flight: Constexpr[int],
) -> None:
    for first in cutlass.range(start, stop, in_flight * AT_ONCE, unroll=1):
        loaded = [_read(spec, job, first + i * AT_ONCE, units) for i in range(in_flight)]
        for i in cutlass.range_constexpr(in_flight):
            if first + i * AT_ONCE < units:
                _write(spec, job, units, *loaded[i])


def _source_type(spec: StripSpec) -> str:
    return "float32" if spec.down else spec.dtype


def _read(spec: StripSpec, job: Any, first: Int32, units: Int32) -> tuple[Int32, Int32, list]:
    """A half warp's block, the values that its row has from this thread on, and their words."""
    thread, dtype = cute.arch.thread_idx()[0], _source_type(spec)
    unit, column = first + thread // LANES, thread % LANES * VECTOR
    within = unit - numerics.quotient(unit, blocks(job.k)) * blocks(job.k) if spec.down else unit
    left = select_(unit < units, job.k - within * SCALE_BLOCK - column, Int32(0))
    address = job.source + cute.arch.block_idx()[1] * job.source_stride
    address += (unit * SCALE_BLOCK + column) * SIZE[dtype]
    return unit, left, numerics.vector_words(address, left, dtype)


def _write(spec: StripSpec, job: Any, units: Int32, unit: Int32, left: Int32, words: list) -> None:
    lane, at = cute.arch.lane_idx() % LANES, loader.offsets(spec, job)
    data, scale = numerics.quantized(numerics.unpack(words, _source_type(spec)), left)
    inside, start = unit < round_up(units, UNITS), ptx.shared_memory()
    ptx.store(start + at.vector + mma.swizzled(unit, lane // 2) + lane % 2 * 8, *data, where=inside)
    ptx.store(start + at.vector_scales + unit * 4, scale, where=inside & (lane == 0))


@cute.jit
def multiply_strip(
    spec: Constexpr[StripSpec], job: Strips, units: Int32, index: Int32, phase: Int32
) -> tuple[Int32, Int32]:
    """Onto the board."""
    for first in cutlass.range(0, units, UNITS, unroll=1):
        _step(spec, job, loader.stage(spec, job, index), phase, first)
        index, phase = loader.advance(job, index, phase)
    sync()
    return index, phase


def _step(spec: StripSpec, job: Any, stage: Any, phase: Int32, first: Int32) -> None:
    warp, lane = cute.arch.warp_idx(), cute.arch.lane_idx()
    start, at, unit = ptx.shared_memory(), loader.offsets(spec, job), first + warp
    weights = mma.descriptor(stage.weights + warp // 4 * MMA_ROWS * ROW_BYTES)
    vector = mma.descriptor(start + at.vector + first * ROW_BYTES)
    ptx.wait(stage.full, phase)
    products = mma.start_products([(weights, vector)], UNITS)
    scale = numerics.times(
        ptx.load(start + at.vector_scales + unit * 4, Float32),
        ptx.load(stage.scales + (lane % 2 * UNITS + warp) * 4, Float32),
    )
    entry = start + at.board + unit * ENTRY_BYTES
    ptx.store(entry + (ROWS + lane) * 4, scale, where=lane < 2)
    products = mma.finish_products(products)
    ptx.arrive(stage.empty, lane == 0)
    for half in range(2):
        value = Float32(select_(warp % 2 == 0, products[2 * half], products[2 * half + 1]))
        ptx.store(entry + (8 * half + lane // 4) * 4, value, where=lane % 4 == warp // 2)


@cute.jit
def add_row(spec: Constexpr[StripSpec], job: Strips, experts: Int32) -> Float32:
    """From the board: thread 16 * r + i adds up row i of the strip's expert r, if there is one."""
    thread, steps = cute.arch.thread_idx()[0], blocks(job.k)
    entry = ptx.shared_memory() + loader.offsets(spec, job).board
    entry += thread // ROWS * steps * ENTRY_BYTES
    product, scale = entry + thread % ROWS * 4, entry + (ROWS + thread % ROWS // 8) * 4
    total, count = Float32(0), Int32(select_(thread // ROWS < experts, steps, Int32(0)))
    for first in cutlass.range(0, count, UNROLL, unroll=1):
        total = _add_some(total, product, scale, first, count)
    return total


def _add_some(total: Float32, product: Int32, scale: Int32, first: Int32, count: Int32) -> Float32:
    pairs = [
        [
            ptx.load(address + (first + i) * ENTRY_BYTES, Float32, where=first + i < count)
            for address in (product, scale)
        ]
        for i in range(UNROLL)
    ]
    for value, factor in pairs:
        total = numerics.fma(value, factor, total)
    return total
