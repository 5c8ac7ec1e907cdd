"""How a stage of MXFP4 weights becomes products: 64 rows and 128 channels at a time.

A row's sums count in units of the largest scale that it has met so far, its top. Each group's
distance below the top goes into its FP8 values, so a product needs only its token's scale. When a
top rises, which it soon stops doing, the sums shrink by the same power of two.
"""

import functools
import operator
from typing import Any

from cutlass import Constexpr, Float32, Int32, cute

from moefp8.core.constants import SCALE_BLOCK
from moefp8.kernels.config.mxfp4_spec import GROUPS, TABLE_BYTES, TABLES
from moefp8.kernels.config.spec import MMA_ROWS, GemmSpec
from moefp8.kernels.device.gemm import pipeline
from moefp8.kernels.device.gemm.epilogues import Part
from moefp8.kernels.device.gemm.pipeline import Stage
from moefp8.kernels.device.isa import e2m1, mma, ptx
from moefp8.kernels.device.isa.numerics import fma, times

IN_FLIGHT = 64  # tokens, over all the products that are started before the first is waited for


def tables(spec: GemmSpec) -> Int32:
    return pipeline.epilogue_memory(spec) + spec.epilogue_bytes - TABLES * TABLE_BYTES


def _scales(spec: GemmSpec, stage: Stage, part: Part, d: int, p: int) -> Int32:
    """Scale bytes lie as TMA left them: for each box of rows, [groups, rows]."""
    lane, box = cute.arch.lane_idx(), min(spec.tile_n, SCALE_BLOCK)
    first = part.first_pass * MMA_ROWS
    start = pipeline.scale_bytes(spec, stage) + first // box * box * GROUPS * spec.depth
    own = start + lane % 4 * box + first % box + part.warp % 4 * 16 + lane // 4
    own += d * GROUPS * box + p * MMA_ROWS
    return ptx.load_byte(own) | ptx.load_byte(own + 8) << 16


def _operand(spec: GemmSpec, stage: Stage, part: Part, d: int, p: int, found: list) -> list[Int32]:
    row = part.first_pass * MMA_ROWS + part.warp % 4 * 16
    own = stage.weights + row * spec.weight_row_bytes + cute.arch.lane_idx() * 16
    own += (d * spec.tile_n + p * MMA_ROWS) * spec.weight_row_bytes
    rows = [ptx.load(own + r * 8 * spec.weight_row_bytes, count=4) for r in range(2)]
    words = []
    for codes in zip(*rows, strict=True):
        upper, lower = map(e2m1.expand, codes, found)
        words += [upper[0], lower[0], upper[1], lower[1]]
    return words


def first_tops(spec: GemmSpec) -> Any:
    """For each pass of a new tile."""
    tops = cute.make_rmem_tensor(spec.passes, Int32)
    tops.fill(e2m1.FIRST_TOPS)
    return tops


def step(
    spec: GemmSpec, sums: Any, tops: Any, part: Part, stage: Stage, phase: Int32, width: int
) -> None:
    """For the first `width` tokens."""
    work = [(d, p) for d in range(spec.depth) for p in range(spec.passes)]
    tokens, batch = mma.descriptor(stage.tokens), max(1, IN_FLIGHT // width)
    ptx.wait(stage.full, phase)
    scales = {unit: _scales(spec, stage, part, *unit) for unit in work}
    for units in (work[i : i + batch] for i in range(0, len(work), batch)):
        # Each pass's tops before these units, and then each unit's own.
        history = cute.make_rmem_tensor(spec.passes + len(units), Int32)
        for i, p in enumerate([*range(spec.passes), *(p for _, p in units)]):
            history[i] = tops[p]
        _raise_tops(spec, sums, tops, history, units, [scales[unit] for unit in units], width)
        own = [history[spec.passes + j] for j in range(len(units))]
        found = [
            e2m1.look_up(tables(spec), *pair)
            for pair in zip(own, map(scales.get, units), strict=True)
        ]
        products: list[Float32] = []
        for (d, p), rows in zip(units, found, strict=True):
            words = _operand(spec, stage, part, d, p, rows)
            products += mma.start_product_of(words, tokens + d * spec.tile_m * 8, width)
        products = mma.finish_products(products)
        for j, (d, p) in enumerate(units):
            if len(units) > 1:  # few sums, for which a branch would cost more than it spares
                _multiply(spec, sums, p, width, e2m1.conversions(history[p], own[j]))
                history[p] = own[j]
            _add(spec, sums, stage, d, p, products[j * width // 2 : (j + 1) * width // 2])
    cute.arch.sync_warp()
    pipeline.release(spec, stage)


@cute.jit
def _raise_tops(
    spec: Constexpr[GemmSpec],
    sums: Any,
    tops: Any,
    history: Any,
    units: Constexpr[list],
    scales: list,
    width: Constexpr[int],
) -> None:
    if _any_rises(tops, units, scales):
        _raise_each(spec, sums, tops, history, units, scales, width)


def _any_rises(tops: Any, units: list, scales: list) -> Any:
    changes = (
        e2m1.larger(tops[p], own) ^ tops[p] for (_, p), own in zip(units, scales, strict=True)
    )
    return cute.arch.vote_any_sync(functools.reduce(operator.or_, changes) != 0)


def _raise_each(
    spec: GemmSpec, sums: Any, tops: Any, history: Any, units: list, scales: list, width: int
) -> None:
    """Block by block, so that a row's bits do not depend on the stage's depth."""
    for j, ((_, p), own) in enumerate(zip(units, scales, strict=True)):
        tops[p] = history[spec.passes + j] = e2m1.raised(tops[p], own)
        if len(units) == 1:
            _multiply(spec, sums, p, width, e2m1.conversions(history[p], tops[p]))


def _multiply(spec: GemmSpec, sums: Any, p: int, width: int, rows: list[Float32]) -> None:
    for i in range(width // 2):
        at = p * spec.tile_m // 2 + i
        sums[at] = times(sums[at], rows[i // 2 % 2])


def _add(spec: GemmSpec, sums: Any, stage: Stage, d: int, p: int, product: list[Float32]) -> None:
    own = stage.token_scales + cute.arch.lane_idx() % 4 * 8
    for first in range(0, len(product), 4):
        tokens = ptx.load(own + (d * spec.tile_m + 2 * first) * 4, Float32, 2)
        for i in range(first, first + 4):
            at = p * spec.tile_m // 2 + i
            sums[at] = fma(product[i], tokens[i % 2], sums[at])


def finish(spec: GemmSpec, sums: Any, tops: Any, width: int) -> None:
    """From each row's units to plain numbers."""
    for p in range(spec.passes):
        _multiply(spec, sums, p, width, e2m1.units(tops[p]))
