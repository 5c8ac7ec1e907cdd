"""A wide tile's products. A warpgroup takes 64 tokens through one or two passes of weights.

There are registers for only one product, so all that a warpgroup does between two of them keeps the
tensor cores waiting. Whatever can be is therefore done while one runs: waiting for the next stage,
reading its scales, and the first pass's epilogue. For that, the first pass takes the tile's last
two steps before the second takes either.
"""

from typing import Any, NamedTuple

import cutlass
from cutlass import Constexpr, Float32, Int32, cute

from moefp8.kernels.config.arguments import Problem
from moefp8.kernels.config.spec import MMA_ROWS, GemmSpec
from moefp8.kernels.device.gemm import bands, pipeline
from moefp8.kernels.device.gemm.epilogues import Output, Part
from moefp8.kernels.device.gemm.loaders import steps
from moefp8.kernels.device.gemm.pipeline import Stage, Tile
from moefp8.kernels.device.gemm.wide import epilogues
from moefp8.kernels.device.isa import mma, ptx
from moefp8.kernels.device.isa.activation import values_of
from moefp8.kernels.device.isa.mma import ROW
from moefp8.kernels.device.isa.numerics import fma, times

PASS = 128  # weight rows: a wider scratch would not fit the registers
SIZE = PASS // 2  # a thread's values of one pass


class Work(NamedTuple):
    """A thread's registers for one tile."""

    sums: Any
    scratch: Any  # the latest product
    factors: Any  # of the next stage: the scales of this thread's two tokens, and the weights'
    first: Stage  # see `_first_stage`


@cute.jit
def multiply(
    spec: Constexpr[GemmSpec],
    problem: Problem,
    out: Output,
    tile: Tile,
    warp: Int32,
    index: Int32,
    phase: Int32,
    passed: Int32,
) -> tuple[Int32, Int32]:
    """One tile, whose first stage is full. Returns the place in the ring after it."""
    group = warp // 4
    if tile.rows > MMA_ROWS:
        part = Part(group * MMA_ROWS + warp % 4 * 16, Int32(0), warp)
        index, phase = _passes(spec, problem, out, tile, part, False, index, phase, passed)
    elif (tile.rows > 0) & (group < spec.tile_n // PASS):
        # An expert's short last tile: each warpgroup takes the same tokens through one pass.
        part = Part(warp % 4 * 16, group, warp)
        index, phase = _passes(spec, problem, out, tile, part, True, index, phase, passed)
    else:
        for _step in cutlass.range(steps(spec, problem), unroll=1):
            stage = pipeline.stage(spec, index)
            ptx.wait(stage.full, phase)
            pipeline.release_together(spec, stage)
            index, phase = pipeline.advance(spec, index, phase)
        bands.report(spec, problem, passed, tile)
    return index, phase


@cute.jit
def _passes(
    spec: Constexpr[GemmSpec],
    problem: Problem,
    out: Output,
    tile: Tile,
    part: Part,
    short: Constexpr[bool],
    index: Int32,
    phase: Int32,
    passed: Int32,
) -> tuple[Int32, Int32]:
    passes = 1 if short else spec.tile_n // PASS
    sizes = passes * SIZE, SIZE, 2 + (2 if spec.gated else passes)
    sums, scratch, factors = (cute.make_rmem_tensor(size, Float32) for size in sizes)
    work = Work(sums, scratch, factors, _first_stage(spec, tile, part))
    _read_factors(spec, work, index)
    count = steps(spec, problem) - passes
    if short or count > 0:
        # A full tile's first step is apart from the loop, so that it need not zero any register.
        sums.fill(0.0)
        if cutlass.const_expr(not short):
            index, phase = _step(spec, work, short, index, phase)
        for _ in cutlass.range(0 if short else 1, count, unroll=1):
            index, phase = _step(spec, work, short, index, phase)
    else:
        sums.fill(ptx.pinned(count).bitcast(Float32))  # a plain zero would precede the branch
    return _last_steps(spec, problem, out, tile, part, work, index, phase, passed)


def _first_stage(spec: GemmSpec, tile: Tile, part: Part) -> Stage:
    """Stage 0 as this thread reads it: its own scales, and descriptors for the operands.

    They pass through a shuffle, or the assembler would work them out again before each product.
    """
    stage, lane, pinned = pipeline.stage(spec, 0), cute.arch.lane_idx(), cute.arch.make_warp_uniform
    notes = pinned(stage.token_scales)
    full, empty, weight_scales = (
        notes + (address - stage.token_scales)
        for address in (stage.full, stage.empty, stage.weight_scales)
    )
    # Were it to see that all lanes read the same weight scales, it would stall to copy them.
    zero = lane & tile.rows >> spec.tile_m.bit_length()
    return stage._replace(
        weights=pinned(mma.descriptor(stage.weights) + part.first_pass * PASS * ROW),
        tokens=pinned(mma.descriptor(stage.tokens) + (part.row & MMA_ROWS) * ROW),
        token_scales=notes + (part.row + lane // 4) * 4,
        weight_scales=weight_scales + (0 if spec.gated else part.first_pass * 4) + zero,
        full=full,
        empty=empty if spec.cluster == 1 else ptx.pinned(pipeline.own_empty(spec, empty)),
    )


def _stage(spec: GemmSpec, work: Work, index: Int32) -> Stage:
    descriptors = (d + index * (spec.operands.end // 16) for d in work.first[:2])
    return Stage(*descriptors, *(address + index * spec.notes.end for address in work.first[2:]))


def _read_factors(spec: GemmSpec, work: Work, index: Int32) -> None:
    stage, count = _stage(spec, work, index), cute.size(work.factors) - 2
    tokens = [ptx.load(stage.token_scales + i * 8 * 4, Float32) for i in range(2)]
    weights = ptx.load(stage.weight_scales, Float32, count)
    for i, factor in enumerate(tokens + (weights if count > 1 else [weights])):
        work.factors[i] = factor


def _meet(spec: GemmSpec, work: Work, index: Int32, phase: Int32) -> None:
    ptx.wait(_stage(spec, work, index).full, phase)
    _read_factors(spec, work, index)


def _scales(work: Work) -> list[list[Float32]]:
    factors = values_of(work.factors)
    return [[times(token, weight) for token in factors[:2]] for weight in factors[2:]]


def _start(work: Work, stage: Stage, p: int) -> list[Float32]:
    operands = [(stage.tokens, stage.weights + p * PASS * ROW)]
    return mma.start_products(operands, PASS, over=values_of(work.scratch))


def _add(spec: GemmSpec, work: Work, stage: Stage, p: int, product: list, scales: list) -> None:
    """Waits for a product. The last pass releases the stage."""
    product = mma.finish_products(product)
    if (p + 1) * SIZE == cute.size(work.sums):
        pipeline.release_at(spec, stage.empty)
    for i, value in enumerate(product):
        scale = scales[2 * i // SIZE if spec.gated else p][i // 2 % 2]
        work.sums[p * SIZE + i] = fma(value, scale, work.sums[p * SIZE + i])
        work.scratch[i] = value


def _step(
    spec: GemmSpec, work: Work, short: bool, index: Int32, phase: Int32
) -> tuple[Int32, Int32]:
    """A short tile is bound by memory, so it does not hold a stage while it waits for the next."""
    stage, passes = _stage(spec, work, index), cute.size(work.sums) // SIZE
    for p in range(passes):
        product = _start(work, stage, p)
        if p == 0:
            scales = _scales(work)
        if p == passes - 1:
            index, phase = pipeline.advance(spec, index, phase)
            if not short:
                _meet(spec, work, index, phase)
        _add(spec, work, stage, p, product, scales)
    if short:
        _meet(spec, work, index, phase)
    return index, phase


def _last_steps(
    spec: GemmSpec,
    problem: Any,
    out: Output,
    tile: Tile,
    part: Part,
    work: Work,
    index: Int32,
    phase: Int32,
    passed: Int32,
) -> tuple[Int32, Int32]:
    """As many as there are passes, and the epilogue."""
    passes, held = cute.size(work.sums) // SIZE, []
    done: list[list[Float32]] = []
    for i in range(passes):
        stage = _stage(spec, work, index)
        product, scales = _start(work, stage, 0), _scales(work)
        index, phase = pipeline.advance(spec, index, phase)
        if i + 1 < passes:
            _meet(spec, work, index, phase)
        _add(spec, work, stage, 0, product, scales)
        held.append((stage, scales))
    bands.report(spec, problem, passed, tile)
    if passes == 2:
        for stage, scales in held:
            product = _start(work, stage, 1)
            if not done:
                sums = values_of(work.sums)[:SIZE]
                done.append(epilogues.finish_pass_meanwhile(spec, problem, out, tile, part, sums))
            _add(spec, work, stage, 1, product, scales)
    last = part._replace(first_pass=part.first_pass + (passes - 1))
    done.append(epilogues.finish_pass(spec, problem, out, tile, last, values_of(work.sums)[-SIZE:]))
    epilogues.finish_tile(spec, out, tile, part, done)
    return index, phase
