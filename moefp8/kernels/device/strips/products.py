"""The math warps, for FP8 weights. They take strips round robin.

One WGMMA takes four units as its 64 rows, and eight blocks of the vector as its columns, and each
warp keeps the one column that belongs to its unit. So a strip's units are multiplied side by side,
and then added in the GEMM's order, which gives the GEMM's bits.
"""

from typing import Any

import cutlass
from cutlass import Constexpr, Float32, Int32, cute, select_

from moefp8.core.constants import blocks
from moefp8.kernels.config.arguments import Curve, Routing, Strips, Vectors
from moefp8.kernels.config.spec import MMA_ROWS, StripSpec
from moefp8.kernels.config.staging import ROW_BYTES
from moefp8.kernels.config.strips import ENTRY_BYTES, ROWS, UNITS
from moefp8.kernels.device.isa import activation, mma, numerics, ptx
from moefp8.kernels.device.strips import chosen, ends, loader, vector
from moefp8.kernels.device.strips.vector import sync

UNROLL = 8


@cute.jit
def gate_up(
    spec: Constexpr[StripSpec], job: Strips, b: Any, routing: Routing, curve: Curve, bias: Vectors
) -> None:
    ptx.wait_for_previous_kernel()
    ids, units = chosen.read_ids(job, routing.tokens == 0), loader.units(spec, job, 1)
    at = loader.offsets(spec, job)
    vector.prepare(spec, job, at, units)
    experts = chosen.for_the_math(job, routing, ids, ptx.shared_memory() + at.rows)
    thread, height = cute.arch.thread_idx()[0], loader.height(spec)
    index, phase, total = Int32(0), Int32(0), loader.count(spec, job, experts.total)
    for strip in cutlass.range(cute.arch.block_idx()[0], total, job.blocks, unroll=1):
        rank, row = loader.place(spec, job, strip)
        column, added = row + thread % height, Float32(0)
        if cutlass.const_expr(spec.activation != "swiglu"):
            expert = cute.arch.shuffle_sync(experts.expert, rank)
            added = ends.bias_of(job, bias, expert, thread // height, column, thread < ROWS)
        index, phase = multiply_strip(spec, job, units, index, phase)
        value = add_row(spec, job, Int32(1))
        sync()  # the board is free
        if cute.arch.warp_idx() == 0:
            result = _activated(spec, curve, numerics.plus(value, added))
            ends.store_activation(
                spec, job, rank, column, result, (thread < height) & (column < job.n)
            )


def _activated(spec: StripSpec, curve: Any, value: Float32) -> Float32:
    """In a gated strip, the first eight lanes have the gate, and the next eight have up."""
    parts = [[value]]
    if spec.gated:
        parts.append([cute.arch.shuffle_sync_bfly(value, ROWS // 2)])
    return activation.activate(spec.activation, curve, parts)[0]


@cute.jit
def down(spec: Constexpr[StripSpec], job: Strips, b: Any, bias: Vectors) -> None:
    ptx.see_finished_kernels()  # the ids and the gates
    experts, thread = chosen.known(job, chosen.read_ids(job)), cute.arch.thread_idx()[0]
    gate, expert = (
        ends.gate_of(job, experts),
        cute.arch.shuffle_sync(experts.expert, thread // ROWS),
    )
    units, at = loader.units(spec, job, experts.total), loader.offsets(spec, job)
    rows = ptx.shared_memory() + at.rows
    ptx.wait_for_previous_kernel()
    vector.prepare(spec, job, at, units)
    index, phase, total = Int32(0), Int32(0), loader.count(spec, job, experts.total)
    for strip in cutlass.range(cute.arch.block_idx()[0], total, job.blocks, unroll=1):
        column = strip * ROWS + thread % ROWS
        inside = (thread < ROWS) & (column < job.n)
        own = ends.bias_of(job, bias, expert, 0, column, thread // ROWS < experts.total)
        added = ends.added_to(spec, job, column, inside)
        index, phase = multiply_strip(spec, job, units, index, phase)
        value = add_row(spec, job, experts.total)
        # In a larger batch, an expert's result passes through BF16.
        ptx.store(rows + thread * 8, own, numerics.through(value, "bfloat16"))
        sync()
        if cute.arch.warp_idx() == 0:
            ends.store_sum(spec, job, rows, experts.total, gate, added, column, inside)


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
    blocks_of_vector = mma.descriptor(start + at.vector + first * ROW_BYTES)
    ptx.wait(stage.full, phase)
    products = mma.start_products([(weights, blocks_of_vector)], UNITS)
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
