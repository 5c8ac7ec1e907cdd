"""The portable main loop's products, on `ldmatrix` and `mma.sync`.

Four warps' fragments make up one of WGMMA's, so the epilogues are those of Hopper's swapped tiles,
and weights are expanded into the same registers.
"""

import itertools
from typing import Any

import cutlass
from cutlass import Constexpr, Float32, Int32, cute

from moefp8.kernels.config.spec import MMA_ROWS, GemmSpec
from moefp8.kernels.config.staging import ROW_BYTES, STEP
from moefp8.kernels.device import formats
from moefp8.kernels.device.gemm import expanded_bf16, pipeline
from moefp8.kernels.device.gemm.epilogues import Part
from moefp8.kernels.device.gemm.pipeline import Stage
from moefp8.kernels.device.isa import mma, ptx
from moefp8.kernels.device.isa.mma import swizzled
from moefp8.kernels.device.isa.numerics import fma, times

RUN = 32  # tokens that are multiplied, or skipped, together
HELD = 32  # tokens' rows of 128 bytes, that a warp has the registers for


@cute.jit
def step(
    spec: Constexpr[GemmSpec], accumulator: Any, part: Part, stage: Stage, phase: Int32, rows: Int32
) -> None:
    run = min(spec.group_tokens, RUN)
    ptx.wait(stage.full, phase)
    for d in cutlass.range_constexpr(spec.depth):
        _run(spec, accumulator, part, stage, d, 0)
    if cutlass.const_expr(run < spec.group_tokens):  # noqa: SIM102
        if rows > run:
            for d in cutlass.range_constexpr(spec.depth):
                _run(spec, accumulator, part, stage, d, run)
    pipeline.release_together(spec, stage)


def _run(spec: GemmSpec, accumulator: Any, part: Part, stage: Stage, d: int, first: int) -> None:
    size, run = spec.group_tokens // 2, min(spec.group_tokens, RUN)
    passes = cute.size(accumulator) // size
    weight_row = d * spec.tile_n + part.first_pass * MMA_ROWS + part.warp % 4 * 16
    token_row = d * spec.tile_m + part.row + first
    operands = stage.weights + weight_row * ROW_BYTES, stage.tokens + token_row * ROW_BYTES
    # Where FP8 is emulated, the assembler widens all the operands in sight at once, and spills.
    unroll = 1 if spec.depth * passes * spec.group_tokens > RUN else 4
    products = _products(*operands, passes, run, unroll)
    own = stage.token_scales + token_row * 4 + cute.arch.lane_idx() % 4 * 8
    token_scales = [ptx.load(own + row * 4, Float32, 2) for row in range(0, run, 8)]
    for p in range(passes):
        weight_scale = pipeline.weight_scale(spec, stage, part.first_pass, d, p)
        for i in range(run // 2):
            at, scale = p * size + first // 2 + i, times(token_scales[i // 4][i % 2], weight_scale)
            accumulator[at] = fma(products[p * run // 2 + i], scale, accumulator[at])


@cute.jit
def _products(
    weights: Int32, tokens: Int32, passes: Constexpr[int], n: Constexpr[int], unroll: Constexpr[int]
) -> Any:
    """One warp's [16, 128] by [n, 128] product for each pass, with their fragments end to end.

    The addresses are those of the warp's first rows. A pass starts 64 rows after the last.
    """
    lane = cute.arch.lane_idx()
    weights += swizzled(lane % 16, lane // 16)
    tokens += swizzled((lane % 8 + lane // 16 * 8) % n, lane // 8 % 2)
    values = cute.make_rmem_tensor(passes * n // 2, Float32)
    values.fill(0.0)
    for k in cutlass.range(0, STEP, mma.MMA_DEPTH, unroll=unroll):
        _add_products(values, weights ^ k, tokens ^ k, n)
    return values


def _add_products(values: Any, weights: Int32, tokens: Int32, n: int) -> None:
    b = [w for row in range(0, n, 16) for w in mma.load_matrices(tokens, row * ROW_BYTES)]
    for p, first in enumerate(range(0, cute.size(values), n // 2)):
        a = mma.load_matrices(weights, p * MMA_ROWS * ROW_BYTES)
        for j in range(n // 8):
            places = range(first + 4 * j, first + 4 * j + 4)
            sums = mma.multiply_add(a, b[2 * j : 2 * j + 2], [values[i] for i in places])
            for i, value in zip(places, sums, strict=True):
                values[i] = value


@cute.jit
def expanding_step(
    spec: Constexpr[GemmSpec],
    b: Any,
    sums: Any,
    warp: Int32,
    stage: Stage,
    phase: Int32,
    width: Constexpr[int],
) -> None:
    """BF16 products for the first `width` tokens, in the order of `expanded_bf16.step`."""
    ptx.wait(stage.full, phase)
    if cutlass.const_expr(spec.tile_m < spec.tallest):
        _add_expanded(spec, b, sums, warp, stage, width, None)
    else:  # with a whole step in sight, the assembler would spill
        for half in cutlass.range(2, unroll=1):
            _add_expanded(spec, b, sums, warp, stage, width, half)
    if cutlass.const_expr(not _is_held(spec)):
        pipeline.release_together(spec, stage)


def _is_held(spec: GemmSpec) -> bool:
    """Whether a stage fits the registers. There are few, so it is released before its products."""
    return spec.tile_m * spec.token_rows <= HELD


def _add_expanded(
    spec: GemmSpec, b: Any, sums: Any, warp: Int32, stage: Stage, width: int, half: Int32 | None
) -> None:
    """For all of a stage's channels, or for one half."""
    lane, own = cute.arch.lane_idx(), formats.module_of(spec.weights)
    start = stage.tokens if half is None else stage.tokens + half * (spec.tile_m * ROW_BYTES)
    starts = [start + swizzled(lane % 8, lane // 8 + 4 * i) for i in range(2)]
    quarters = range(4 if half is None else 2)
    work = list(itertools.product(range(spec.depth), quarters, range(0, width, 8)))

    def tokens(d: int, quarter: int, first: int) -> list[Int32]:
        """32 channels of eight."""
        row = (2 * d + quarter // 2) * spec.tile_m + first
        return mma.load_matrices(starts[quarter % 2], row * ROW_BYTES)

    rows = [
        [expanded_bf16.loaded(spec, b, stage, warp, d, p, half) for p in range(spec.passes)]
        for d in range(spec.depth)
    ]
    held = {place: tokens(*place) for place in work if _is_held(spec)}
    if held:
        pipeline.release_together(spec, stage)
    for d, quarter, first in work:
        if quarter == first == 0:
            words = [formats.operand(spec, codes, own.bf16_factors(s, b)) for codes, s in rows[d]]
        eight = held[d, quarter, first] if held else tokens(d, quarter, first)
        for k, p in itertools.product(range(2), range(spec.passes)):
            a, at = words[p][8 * quarter + 4 * k :][:4], (p * spec.tile_m + first) // 2
            four = [sums[at + i] for i in range(4)]
            for i, value in enumerate(mma.multiply_add(a, eight[2 * k :][:2], four, "bf16")):
                sums[at + i] = value
