"""A wide tile's way out, a pass at a time, through slabs of shared memory that are a warp's own."""

import functools
from typing import Any

import cutlass
from cutlass import Constexpr, Float32, Int32, cute, select_

from moefp8.core.constants import SCALE_BLOCK
from moefp8.kernels.config.arguments import Problem
from moefp8.kernels.config.spec import (
    BOARD_BYTES,
    MMA_ROWS,
    PADDED_ROW,
    SLAB_BYTES,
    SLAB_ROWS,
    SLABS,
    WARP,
    GemmSpec,
)
from moefp8.kernels.config.staging import ROW_BYTES
from moefp8.kernels.device.gemm import epilogues, pipeline
from moefp8.kernels.device.gemm.epilogues import Output, Part
from moefp8.kernels.device.gemm.loaders import group_of
from moefp8.kernels.device.gemm.pipeline import Tile
from moefp8.kernels.device.isa import mma, numerics, ptx
from moefp8.kernels.device.isa.activation import assign, in_registers, values_of
from moefp8.kernels.device.isa.numerics import SIZE, across_lanes, larger, largest_magnitude


def finish_pass(
    spec: GemmSpec, problem: Any, out: Output, tile: Tile, part: Part, values: list[Float32]
) -> list[Float32]:
    """Stores it. Or returns its activations, and then the largest of each of a thread's rows.

    A gated pass holds 64 gate columns and their up columns, so two hold one scale's worth.
    """
    if not spec.activates:
        _store(spec, problem, out, tile, part, values)
        return []
    half = len(values) // 2
    parts = [values[:half], values[half:]] if spec.gated else [values]
    h = epilogues.activated(spec, out, tile, part, parts, _add_bias)
    return [*h, *(largest_magnitude(_row(h, r)) for r in range(2))]


@cute.jit
def finish_pass_meanwhile(
    spec: Constexpr[GemmSpec], problem: Problem, out: Output, tile: Tile, part: Part, values: list
) -> list[Float32]:
    """While a product runs. Only a branch keeps the assembler from putting the activation off."""
    if cutlass.const_expr(not spec.activates):
        return finish_pass(spec, problem, out, tile, part, values)
    held = in_registers(values[: len(values) // 2 + 2])
    if part.row < tile.rows:
        assign(held, finish_pass(spec, problem, out, tile, part, values))
    return values_of(held)


def _row(values: list[Float32], r: int) -> list[Float32]:
    return [value for i, value in enumerate(values) if i // 2 % 2 == r]


def _slabs(spec: GemmSpec, part: Part) -> Int32:
    return pipeline.buffers(spec).slabs + part.warp * spec.slab_bytes


def _add_bias(spec: GemmSpec, out: Output, tile: Tile, part: Part, registers: list) -> None:
    """A thread has many columns, so the warp first brings each once, into its idle slab."""
    lane, slab, columns = epilogues.lane_of(spec), _slabs(spec, part), 2 * cute.size(registers[0])
    first = part.first_pass * MMA_ROWS
    places = [(half, c + lane) for half in range(len(registers)) for c in range(0, columns, WARP)]
    loaded = [epilogues.bias_of(out, tile, half, first + column) for half, column in places]
    for (half, column), value in zip(places, loaded, strict=True):
        ptx.store(slab + (half * columns + column) * 4, value)
    cute.arch.sync_warp()
    for half, values in enumerate(registers):
        for j in range(0, cute.size(values), 4):
            own = ptx.load(slab + lane % 4 * 8 + (half * columns + 2 * j) * 4, Float32, 2)
            for i in range(j, j + 4):
                values[i] = numerics.plus(values[i], own[i % 2])
    cute.arch.sync_warp()


def finish_tile(spec: GemmSpec, out: Output, tile: Tile, part: Part, passes: list) -> None:
    """Requantises what `finish_pass` returned. The result's rows must be padded to whole blocks."""
    if not spec.activates:
        return
    lane, slab = epilogues.lane_of(spec), _slabs(spec, part)
    out = epilogues.experts_own(spec, out, tile)
    h = [value for own in passes for value in own[:-2]]
    magnitudes = [functools.reduce(larger, [own[r - 2] for own in passes]) for r in range(2)]
    inverses = _store_scales(spec, out, tile, part, magnitudes, lane, 2 * len(h) < SCALE_BLOCK)
    own = slab + (lane >> 2) * PADDED_ROW + (lane & 3) * 2
    for r in range(2):
        values = _row(h, r)
        for j in range(0, len(values), 2):
            place = own + (8 * r * PADDED_ROW + 4 * j)
            numerics.store_fp8(place, values[j], values[j + 1], inverses[r])
    cute.arch.sync_warp()
    chunks = len(h) // 8  # of 16 bytes in a row
    row, column = lane >> chunks.bit_length() - 1, (lane & chunks - 1) * 16
    start = out.matrix.address + (tile.column + part.first_pass * MMA_ROWS + column)
    for first in range(0, SLAB_ROWS, WARP // chunks):
        words = ptx.load(slab + row * PADDED_ROW + column + first * PADDED_ROW, count=4)
        down = part.row + row + first
        address = ptx.offset(start, tile.row + down, Int32(out.matrix.row_stride))
        ptx.store(address, *words, where=down < tile.rows)
    cute.arch.sync_warp()


def _store_scales(
    spec: GemmSpec, out: Output, tile: Tile, part: Part, magnitudes: list, lane: Int32, halved: bool
) -> list[Float32]:
    """Returns the inverses for a thread's two rows. Even lanes work out one, and odd the other."""
    odd = lane & 1
    kept, given = (Float32(select_(odd == r, *magnitudes)) for r in range(2))
    magnitude = across_lanes(larger(kept, cute.arch.shuffle_sync_bfly(given, 1)), larger, 2)
    own, writes = (lane >> 2) + 8 * odd, lane & 2 == 0
    if halved:  # the other warpgroup has the other pass
        board = pipeline.buffers(spec).board + own * 4
        ptx.store(board + part.warp * BOARD_BYTES, magnitude, where=writes)
        epilogues.sync_math_warps(spec)
        magnitude = larger(magnitude, ptx.load(board + (part.warp ^ 4) * BOARD_BYTES, Float32))
        epilogues.sync_math_warps(spec)
    scale, inverse = numerics.scale_and_inverse(magnitude)
    writes &= (part.row + own < tile.rows) & (part.first_pass == 0)
    ptx.store(epilogues.scale_address(out, tile, part.row + own), scale, where=writes)
    return [cute.arch.shuffle_sync(inverse, lane & -4 | r) for r in range(2)]


def _in_slab(slab: Int32, row: Int32, chunk: Any) -> Int32:
    return slab + mma.swizzled(row, chunk)


@cute.jit
def _store(
    spec: Constexpr[GemmSpec], problem: Problem, out: Output, tile: Tile, part: Part, values: list
) -> None:
    lane = cute.arch.lane_idx()
    columns = ROW_BYTES // SIZE[spec.out]
    per_slab = columns // 2
    count = len(values) // per_slab
    batch = min(count, SLABS)
    rows = tile.rows - part.row
    row, group = tile.row + part.row, group_of(problem, tile)
    slabs = _slabs(spec, part)
    if rows > 0:
        for first in cutlass.range_constexpr(0, count, batch):
            cute.arch.cp_async_bulk_wait_group(0, read=True)
            cute.arch.sync_warp()
            for i in cutlass.range_constexpr(batch):
                some = values[(first + i) * per_slab : (first + i + 1) * per_slab]
                _fill_slab(slabs + i * SLAB_BYTES, some, spec.out)
            cute.arch.fence_proxy("async.shared", space="cta")
            cute.arch.sync_warp()
            column = tile.column + part.first_pass * SCALE_BLOCK + first * columns
            if rows >= SLAB_ROWS:
                with cute.arch.elect_one():
                    for i in cutlass.range_constexpr(batch):
                        at = (column + i * columns, row, group)
                        ptx.tma_store(out.slab_map, at, slabs + i * SLAB_BYTES, spec.banded)
            elif lane < rows:
                for i in cutlass.range_constexpr(batch):
                    at = (column + i * columns, row + lane, group)
                    ptx.tma_store(
                        out.row_map, at, slabs + i * SLAB_BYTES + lane * ROW_BYTES, spec.banded
                    )
            cute.arch.cp_async_bulk_commit_group()


def _fill_slab(slab: Int32, values: list[Float32], dtype: str) -> None:
    lane, words = cute.arch.lane_idx(), numerics.pack(values, dtype)
    for j in range(len(words) // 4):
        four = words[4 * j : 4 * j + 4]
        if dtype == "float32":
            address = _in_slab(slab, lane // 4, 2 * j + lane % 4 // 2) + lane % 2 * 8
            ptx.store(address, *four[:2])
            ptx.store(address + 8 * ROW_BYTES, *four[2:])
        else:
            ptx.store_matrices(_in_slab(slab, lane % 16, 2 * j + lane // 16), four)
