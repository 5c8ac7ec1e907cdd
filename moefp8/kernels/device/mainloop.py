"""The math warpgroups.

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

from moefp8.constants import SCALE_BLOCK
from moefp8.kernels.arguments import Problem
from moefp8.kernels.device import epilogues, pipeline, ptx
from moefp8.kernels.device.epilogues import Output, Part
from moefp8.kernels.device.loaders import steps
from moefp8.kernels.device.numerics import fma, times
from moefp8.kernels.device.pipeline import Tile
from moefp8.kernels.spec import MMA_ROWS, GemmSpec

PASS = 128  # weight rows in one pass of a wide tile: a wider scratch would not fit the registers
ROW = SCALE_BLOCK // 16  # one operand row, in a descriptor's units


@cute.jit
def multiply(spec: Constexpr[GemmSpec], problem: Problem, out: Output, warp: Int32) -> None:
    group = warp // 4
    index, phase = Int32(0), Int32(0)
    tile = _next_tile(spec, index, phase)
    while tile.expert >= 0:
        if cutlass.const_expr(spec.swapped):
            index, phase = _swapped_tile(spec, problem, out, tile, warp, index, phase)
        elif tile.rows > MMA_ROWS:
            # Each warpgroup takes 64 tokens through all the passes.
            part = Part(group * MMA_ROWS + warp % 4 * 16, Int32(0), warp)
            passes = spec.tile_n // PASS
            index, phase = _wide_tile(spec, problem, out, tile, part, passes, index, phase)
        elif (tile.rows > 0) & (group < spec.tile_n // PASS):
            # An expert's short last tile: each takes the same 64 tokens through one pass.
            part = Part(warp % 4 * 16, group, warp)
            index, phase = _wide_tile(spec, problem, out, tile, part, 1, index, phase)
        else:
            for _step in cutlass.range(steps(spec, problem), unroll=1):
                stage = pipeline.stage(spec, index)
                ptx.wait(stage.full, phase)
                pipeline.release(spec, stage)
                index, phase = pipeline.advance(spec, index, phase)
        tile = _next_tile(spec, index, phase)
    cute.arch.cp_async_bulk_wait_group(0, read=True)  # shared memory must outlive the last stores


def _next_tile(spec: GemmSpec, index: Int32, phase: Int32) -> Tile:
    stage = pipeline.stage(spec, index)
    ptx.wait(stage.full, phase)
    return pipeline.read_tile(stage.tile)


def _values(accumulator: Any) -> list[Float32]:
    return [accumulator[i] for i in range(cute.size(accumulator))]


@cute.jit
def _wide_tile(
    spec: Constexpr[GemmSpec],
    problem: Problem,
    out: Output,
    tile: Tile,
    part: Part,
    passes: Constexpr[int],
    index: Int32,
    phase: Int32,
) -> tuple[Int32, Int32]:
    accumulator = cute.make_rmem_tensor(passes * PASS // 2, Float32)
    accumulator.fill(0.0)
    first = pipeline.stage(spec, 0)
    # Opaque to the assembler, which would otherwise work them out again ahead of each product.
    tokens = cute.arch.make_warp_uniform(ptx.descriptor(first.tokens) + (part.row & MMA_ROWS) * ROW)
    weights = cute.arch.make_warp_uniform(ptx.descriptor(first.weights) + part.first_pass * PASS * ROW)
    landed = Int32(1)
    for _step in cutlass.range(steps(spec, problem), unroll=2 if spec.tune & 2 else 1):
        if cutlass.const_expr(spec.tune & 1):
            ptx.wait(pipeline.stage(spec, index).full, phase)
        elif landed == 0:
            ptx.wait(pipeline.stage(spec, index).full, phase)
        index, phase, landed = _wide_step(spec, accumulator, part, tokens, weights, index, phase)
    if cutlass.const_expr(spec.swiglu):
        epilogues.wide_swiglu(out, tile, part, _values(accumulator), spec)
    else:
        epilogues.wide_store(spec, problem, out, tile, part, _values(accumulator))
    return index, phase


def _wide_step(
    spec: GemmSpec, accumulator: Any, part: Part, tokens: Int32, weights: Int32, index: Int32, phase: Int32
) -> tuple[Int32, Int32, Int32]:
    """Multiply one stage. Returns the next, and whether that is known to have landed."""
    stage, passes = pipeline.stage(spec, index), 2 * cute.size(accumulator) // PASS
    tokens, weights = (first + index * (spec.operand_bytes // 16) for first in (tokens, weights))
    index, phase = pipeline.advance(spec, index, phase)
    product: list[Float32] = []
    for p in range(passes):
        product = ptx.start_products([(tokens, weights + p * PASS * ROW)], PASS, over=product)
        # Shared memory is read while the tensor cores work, and before the stage is released.
        if p == 0:
            row = stage.token_scales + (part.row + cute.arch.lane_idx() // 4) * 4
            token_scales = [ptx.load(row + i * 8 * 4, Float32) for i in range(2)]
            if spec.swiglu or passes == 2:
                weight_scales = ptx.load(stage.weight_scales, Float32, 2)
            else:
                weight_scales = [ptx.load(stage.weight_scales + part.first_pass * 4, Float32)]
            scales = [[times(t, w) for t in token_scales] for w in weight_scales]
        if p == passes - 1:
            landed = Int32(0) if spec.tune & 1 else ptx.has_completed(pipeline.stage(spec, index).full, phase)
        product = ptx.finish_products(product)
        if p == passes - 1:
            pipeline.release(spec, stage)
        for i, value in enumerate(product):
            scale = scales[2 * i // len(product) if spec.swiglu else p][i // 2 % 2]
            at = p * len(product) + i
            accumulator[at] = fma(value, scale, accumulator[at])
    return index, phase, landed


@cute.jit
def _swapped_tile(
    spec: Constexpr[GemmSpec],
    problem: Problem,
    out: Output,
    tile: Tile,
    warp: Int32,
    index: Int32,
    phase: Int32,
) -> tuple[Int32, Int32]:
    """Weights take the MMA's 64 rows and tokens its columns. The warpgroups split the weights."""
    slices = spec.tile_n // spec.math_groups // MMA_ROWS
    accumulator = cute.make_rmem_tensor(slices * spec.tile_m // 2, Float32)
    accumulator.fill(0.0)
    for _step in cutlass.range(steps(spec, problem), unroll=1):
        _swapped_step(spec, accumulator, warp // 4, slices, index, phase)
        index, phase = pipeline.advance(spec, index, phase)
    if cutlass.const_expr(spec.swiglu):
        epilogues.swapped_swiglu(spec, out, tile, warp, _values(accumulator))
    else:
        epilogues.swapped_store(spec, problem, out, tile, warp, _values(accumulator))
    return index, phase


def _swapped_step(
    spec: GemmSpec, accumulator: Any, group: Int32, slices: int, index: Int32, phase: Int32
) -> None:
    stage, size = pipeline.stage(spec, index), spec.tile_m // 2
    weights = ptx.descriptor(stage.weights) + group * slices * MMA_ROWS * ROW
    tokens = ptx.descriptor(stage.tokens)
    work = [(d, s) for d in range(spec.depth) for s in range(slices)]
    pairs = [
        (weights + (d * spec.tile_n + s * MMA_ROWS) * ROW, tokens + d * spec.tile_m * ROW)
        for d, s in work
    ]
    ptx.wait(stage.full, phase)
    products = ptx.finish_products(ptx.start_products(pairs, spec.tile_m))
    own_tokens = stage.token_scales + cute.arch.lane_idx() % 4 * 8
    for j, (d, s) in enumerate(work):
        which = s if spec.swiglu else group if slices == 2 else 0
        weight_scale = ptx.load(stage.weight_scales + (2 * d + which) * 4, Float32)
        for first in range(0, size, 4):
            token_scales = ptx.load(own_tokens + (d * spec.tile_m + 2 * first) * 4, Float32, 2)
            for i in range(first, first + 4):
                scale = times(token_scales[i % 2], weight_scale)
                at = s * size + i
                accumulator[at] = fma(products[j * size + i], scale, accumulator[at])
    cute.arch.sync_warp()
    pipeline.release(spec, stage)
