"""The math warpgroups, on Hopper's WGMMA or on the portable loop's products.

The tensor cores know nothing of scales, so each 128 channels are multiplied into scratch registers
and then added, times the token's and the weights' scale, to a float32 accumulator. While one
warpgroup adds, the other keeps the tensor cores busy. Every tile shape does the same operations in
the same order, so a token's result does not depend on the tile that it falls in.

A thread's value i of a [64, n] fragment is in row 16 * warp + lane // 4 + 8 * (i // 2 % 2) and
column 8 * (i // 4) + 2 * (lane % 4) + i % 2.
"""

from typing import Any

import cutlass
from cutlass import Constexpr, Float32, Int32, cute

from moefp8.kernels.config.arguments import Problem
from moefp8.kernels.config.spec import MMA_ROWS, GemmSpec
from moefp8.kernels.device.gemm import (
    bands,
    epilogues,
    expanded_bf16,
    expanded_fp8,
    pair_epilogues,
    pipeline,
    portable,
    relay,
)
from moefp8.kernels.device.gemm.epilogues import Output, Part
from moefp8.kernels.device.gemm.loaders import steps
from moefp8.kernels.device.gemm.pipeline import Stage, Tile
from moefp8.kernels.device.gemm.wide import loop as wide
from moefp8.kernels.device.isa import mma, ptx
from moefp8.kernels.device.isa.activation import values_of
from moefp8.kernels.device.isa.mma import ROW
from moefp8.kernels.device.isa.numerics import fma, times


@cute.jit
def multiply(spec: Constexpr[GemmSpec], problem: Problem, b: Any, out: Output, warp: Int32) -> None:
    index, phase, passed = Int32(0), Int32(0), Int32(0)
    tile = pipeline.next_tile(spec, index, phase)
    relay.report(spec, problem, Int32(0), tile.expert)
    while tile.expert >= 0:
        epilogues.prefetch_bias(spec, out, tile)
        if cutlass.const_expr(spec.swapped):
            part = _swapped_part(spec, warp)
            index, phase = _swapped_tile(spec, problem, b, out, tile, part, index, phase, passed)
        else:
            index, phase = wide.multiply(spec, problem, out, tile, warp, index, phase, passed)
        passed, before = bands.band_of(spec, problem, tile), tile.expert
        tile = pipeline.next_tile(spec, index, phase)
        relay.report(spec, problem, before, tile.expert)
    bands.report(spec, problem, passed, tile)
    if cutlass.const_expr(not spec.swapped):
        cute.arch.cp_async_bulk_wait_group(0, read=True)  # shared memory must outlive the stores


@cute.jit
def _swapped_tile(
    spec: Constexpr[GemmSpec],
    problem: Problem,
    b: Any,
    out: Output,
    tile: Tile,
    part: Part,
    index: Int32,
    phase: Int32,
    passed: Int32,
) -> tuple[Int32, Int32]:
    """Weights take the MMA's 64 rows, in one or two passes, and tokens take its columns."""
    accumulator = cute.make_rmem_tensor(spec.passes * spec.group_tokens // 2, Float32)
    accumulator.fill(0.0)
    # The tallest FP8 tiles have no registers in which to hold their rows' terms meanwhile.
    run, ahead = spec.run, spec.operand == "bf16" or not spec.shifts_registers
    terms = _row_terms(spec, b, out, tile, part) if cutlass.const_expr(ahead) else None
    tops = expanded_fp8.first_tops(spec)
    index, phase = _swapped_steps(
        spec, problem, b, accumulator, tops, tile, part, index, phase, spec.widths[0]
    )
    if cutlass.const_expr(tops is not None):
        terms = expanded_fp8.last_units(spec, tops)
    elif cutlass.const_expr(not ahead):
        terms = _row_terms(spec, b, out, tile, part)
    bands.report(spec, problem, passed, tile)
    for first in cutlass.range_constexpr(0, spec.group_tokens, run):
        if first == 0 or tile.rows > first:
            _finish_run(spec, problem, out, tile, part, values_of(accumulator), first, terms)
    return index, phase


@cute.jit
def _swapped_steps(
    spec: Constexpr[GemmSpec],
    problem: Problem,
    b: Any,
    accumulator: Any,
    tops: Any,
    tile: Tile,
    part: Part,
    index: Int32,
    phase: Int32,
    width: Constexpr[int],
) -> tuple[Int32, Int32]:
    """With products of this many tokens, or of more if the tile has more."""
    if width == spec.group_tokens or tile.rows <= width:
        for _step in cutlass.range(steps(spec, problem), unroll=1):
            stage = pipeline.stage(spec, index)
            if cutlass.const_expr(spec.loop == "portable" and spec.expands):
                portable.expanding_step(spec, b, accumulator, part.warp, stage, phase, width)
            elif cutlass.const_expr(spec.loop == "portable"):
                portable.step(spec, accumulator, part, stage, phase, tile.rows)
            elif cutlass.const_expr(spec.operand == "bf16"):
                expanded_bf16.step(spec, b, accumulator, part.warp, stage, phase, width)
            elif cutlass.const_expr(spec.expands):
                expanded_fp8.step(spec, b, accumulator, tops, part, stage, phase, width)
            else:
                _swapped_step(spec, accumulator, part, stage, phase, width)
            index, phase = pipeline.advance(spec, index, phase)
    elif cutlass.const_expr(width < spec.group_tokens):
        wider = width + spec.widths.step
        index, phase = _swapped_steps(
            spec, problem, b, accumulator, tops, tile, part, index, phase, wider
        )
    return index, phase


def _row_terms(spec: GemmSpec, b: Any, out: Output, tile: Tile, part: Part) -> Any:
    """What the epilogue needs of each row."""
    if spec.operand == "bf16":
        return pair_epilogues.row_terms(spec, b, out, tile, part.warp)
    return expanded_fp8.units(spec, b, out, tile, part) if spec.staging.row_factors else None


def _finish_run(
    spec: GemmSpec,
    problem: Any,
    out: Output,
    tile: Tile,
    part: Part,
    values: list,
    first: int,
    terms: Any,
) -> None:
    """The epilogue, for a run of a warpgroup's tokens."""
    run = spec.run
    starts = range(first // 2, len(values), spec.group_tokens // 2)
    values = [value for start in starts for value in values[start : start + run // 2]]
    part = part._replace(row=part.row + first)
    if spec.operand == "bf16":
        pair_epilogues.finish(spec, problem, out, tile, part, values, terms)
        return
    if terms is not None:
        values = [times(v, terms[2 * i // run][i // 2 % 2]) for i, v in enumerate(values)]
    if spec.activates:
        epilogues.swapped_activation(spec, out, tile, part, values)
    else:
        epilogues.swapped_store(spec, problem, out, tile, part, values)


def _swapped_part(spec: GemmSpec, warp: Int32) -> Part:
    """The warpgroups split the weights, or the tokens if there is only one pass of weights."""
    if spec.tile_n == MMA_ROWS:
        return Part(warp // 4 * spec.group_tokens, Int32(0), warp)
    return Part(Int32(0), warp // 4 * spec.passes, warp)


def _swapped_step(
    spec: GemmSpec, accumulator: Any, part: Part, stage: Stage, phase: Int32, width: int
) -> None:
    size = width // 2
    weights = mma.descriptor(stage.weights) + part.first_pass * MMA_ROWS * ROW
    tokens = mma.descriptor(stage.tokens) + part.row * ROW
    work = [(d, p) for d in range(spec.depth) for p in range(spec.passes)]
    operands = [
        (weights + (d * spec.tile_n + p * MMA_ROWS) * ROW, tokens + d * spec.tile_m * ROW)
        for d, p in work
    ]
    ptx.wait(stage.full, phase)
    products = mma.start_products(operands, width)
    own = stage.token_scales + part.row * 4 + cute.arch.lane_idx() % 4 * 8
    token_scales = [
        [ptx.load(own + (d * spec.tile_m + row) * 4, Float32, 2) for row in range(0, 2 * size, 8)]
        for d in range(spec.depth)
    ]
    weight_scales = [pipeline.weight_scale(spec, stage, part.first_pass, d, p) for d, p in work]
    products = mma.finish_products(products)
    pipeline.release(spec, stage)
    for j, (d, p) in enumerate(work):
        for i in range(size):
            scale = times(token_scales[d][i // 4][i % 2], weight_scales[j])
            at = p * spec.group_tokens // 2 + i
            accumulator[at] = fma(products[j * size + i], scale, accumulator[at])
