"""How a stage of codes becomes FP8 products: 64 rows and 128 channels at a time.

The sums count in each row's running units: see `isa/tops.py`.
"""

import functools
import operator
from typing import Any

from cutlass import Constexpr, Float32, Int32, cute

from moefp8.kernels.config.spec import BOX_ROWS, MMA_ROWS, GemmSpec
from moefp8.kernels.device import formats
from moefp8.kernels.device.gemm import pipeline
from moefp8.kernels.device.gemm.epilogues import Part
from moefp8.kernels.device.gemm.pipeline import Stage
from moefp8.kernels.device.isa import mma, ptx
from moefp8.kernels.device.isa import tops as running
from moefp8.kernels.device.isa.numerics import fma, times

IN_FLIGHT = 64  # tokens, over all the products that are started before the first is waited for


def _scales(spec: GemmSpec, stage: Stage, part: Part, d: int, p: int) -> list:
    """Of the thread's two rows."""
    lane, box = cute.arch.lane_idx(), min(spec.tile_n, BOX_ROWS)
    first = part.first_pass * MMA_ROWS

    def entry(further: int, index: int) -> Int32:
        size, entries = spec.staging.planes[index]
        own = pipeline.plane(spec, stage, index) + first // box * box * entries * spec.depth * size
        own = own + lane % 4 * box * size + first % box * size + part.warp % 4 * 16 * size
        own = own + lane // 4 * size + (d * entries * box + p * MMA_ROWS) * size
        return ptx.load_low(own + further * size, 8 * size)

    return [formats.module_of(spec.weights).scales(functools.partial(entry, r)) for r in (0, 8)]


def _exponents(spec: GemmSpec, scales: list) -> Int32:
    upper, lower = map(formats.module_of(spec.weights).exponent, scales)
    return upper | lower << 16


def _factors(spec: GemmSpec, tops: Int32, scales: list) -> list:
    own, tables = formats.module_of(spec.weights), pipeline.buffers(spec).tables
    below = running.below(tops, _exponents(spec, scales))
    return [own.fp8_factors(tables, *row) for row in zip(below, scales, strict=True)]


def _operand(spec: GemmSpec, stage: Stage, part: Part, d: int, p: int, found: list) -> list[Int32]:
    row = part.first_pass * MMA_ROWS + part.warp % 4 * 16
    own = stage.weights + row * spec.weight_row_bytes + cute.arch.lane_idx() * 16
    own += (d * spec.tile_n + p * MMA_ROWS) * spec.weight_row_bytes
    rows = [ptx.load(own + r * 8 * spec.weight_row_bytes, count=4) for r in range(2)]
    words = []
    for codes in zip(*rows, strict=True):
        upper, lower = map(formats.module_of(spec.weights).as_fp8, codes, found)
        words += [upper[0], lower[0], upper[1], lower[1]]
    return words


def first_tops(spec: GemmSpec) -> Any:
    """For each pass of a new tile."""
    tops = cute.make_rmem_tensor(spec.passes, Int32)
    tops.fill(running.first(formats.module_of(spec.weights).UNIT))
    return tops


def step(
    spec: GemmSpec, sums: Any, tops: Any, part: Part, stage: Stage, phase: Int32, width: int
) -> None:
    """For the first `width` tokens."""
    work = [(d, p) for d in range(spec.depth) for p in range(spec.passes)]
    tokens, batch = mma.descriptor(stage.tokens), max(1, IN_FLIGHT // width)
    ptx.wait(stage.full, phase)
    scales = {unit: _scales(spec, stage, part, *unit) for unit in work}
    exponents = {unit: _exponents(spec, scales[unit]) for unit in work}
    for units in (work[i : i + batch] for i in range(0, len(work), batch)):
        # Each pass's tops before these units, and then each unit's own.
        history = cute.make_rmem_tensor(spec.passes + len(units), Int32)
        for i, p in enumerate([*range(spec.passes), *(p for _, p in units)]):
            history[i] = tops[p]
        _raise_tops(spec, sums, tops, history, units, [exponents[unit] for unit in units], width)
        own = [history[spec.passes + j] for j in range(len(units))]
        found = [_factors(spec, top, scales[unit]) for top, unit in zip(own, units, strict=True)]
        products: list[Float32] = []
        for (d, p), rows in zip(units, found, strict=True):
            words = _operand(spec, stage, part, d, p, rows)
            products += mma.start_product_of(words, tokens + d * spec.tile_m * 8, width)
        products = mma.finish_products(products)
        for j, (d, p) in enumerate(units):
            if len(units) > 1:  # few sums, for which a branch would cost more than it spares
                _multiply(spec, sums, p, width, running.conversions(history[p], own[j]))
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
    exponents: list,
    width: Constexpr[int],
) -> None:
    if _any_rises(tops, units, exponents):
        _raise_each(spec, sums, tops, history, units, exponents, width)


def _any_rises(tops: Any, units: list, exponents: list) -> Any:
    changes = (
        running.larger(tops[p], own) ^ tops[p] for (_, p), own in zip(units, exponents, strict=True)
    )
    return cute.arch.vote_any_sync(functools.reduce(operator.or_, changes) != 0)


def _raise_each(
    spec: GemmSpec, sums: Any, tops: Any, history: Any, units: list, exponents: list, width: int
) -> None:
    """Block by block, so that a row's bits do not depend on the stage's depth."""
    for j, ((_, p), own) in enumerate(zip(units, exponents, strict=True)):
        tops[p] = history[spec.passes + j] = running.raised(tops[p], own)
        if len(units) == 1:
            _multiply(spec, sums, p, width, running.conversions(history[p], tops[p]))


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
        _multiply(
            spec, sums, p, width, running.units(tops[p], formats.module_of(spec.weights).UNIT)
        )
