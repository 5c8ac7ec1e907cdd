"""How a stage of codes becomes FP8 products: 64 rows and 128 channels at a time.

The sums count in each row's running units: see `isa/tops.py`.
"""

import functools
import operator
from typing import Any

from cutlass import Constexpr, Float32, Int32, cute

from moefp8.kernels.config.spec import MMA_ROWS, GemmSpec
from moefp8.kernels.device import formats
from moefp8.kernels.device.gemm import pipeline
from moefp8.kernels.device.gemm.epilogues import Output, Part
from moefp8.kernels.device.gemm.pipeline import Stage, Tile
from moefp8.kernels.device.isa import mma, ptx
from moefp8.kernels.device.isa import tops as running
from moefp8.kernels.device.isa.numerics import fma, times

IN_FLIGHT = 64  # tokens, over all the products that are started before the first is waited for


def _row(part: Part, p: int) -> Int32:
    """The first of this thread's two rows in a stage. The other is 8 further."""
    return (part.first_pass + p) * MMA_ROWS + part.warp % 4 * 16 + cute.arch.lane_idx() // 4


def _scales(spec: GemmSpec, b: Any, stage: Stage, part: Part, d: int, p: int) -> Any:
    def entry(index: int, j: int = 0) -> Int32:
        size, where = spec.staging.planes[index].size, formats.has_plane(spec, b, index)
        own = pipeline.entry(spec, b, stage, index, _row(part, 0), d, j) + p * MMA_ROWS * size
        upper, lower = (ptx.load_low(own + r * size, 8 * size, where) for r in (0, 8))
        return upper | lower << 16

    return formats.module_of(spec.weights).scales(entry, b)


def _operand(spec: GemmSpec, stage: Stage, part: Part, d: int, p: int, found: list) -> list[Int32]:
    row = part.first_pass * MMA_ROWS + part.warp % 4 * 16
    own = stage.weights + row * spec.weight_row_bytes + cute.arch.lane_idx() * 16
    own += (d * spec.tile_n + p * MMA_ROWS) * spec.weight_row_bytes
    rows = [ptx.load(own + r * 8 * spec.weight_row_bytes, count=4) for r in range(2)]
    return formats.operand(spec, rows, found)


def first_tops(spec: GemmSpec) -> Any:
    """For each pass of a new tile, or None if its sums have no running units."""
    if not spec.expands or spec.operand != "fp8" or formats.module_of(spec.weights).TOP is None:
        return None
    tops = cute.make_rmem_tensor(spec.passes, Int32)
    tops.fill(running.first(formats.module_of(spec.weights).TOP))
    return tops


def units(spec: GemmSpec, b: Any, out: Output, tile: Tile, part: Part) -> list[list[Any]]:
    """For each pass and row, where the format has a factor for each."""

    def unit(p: int, further: int) -> Any:
        within = part.warp * 16 + cute.arch.lane_idx() // 4 if spec.gated else _row(part, p)
        row = tile.column + within + further
        return formats.unit(spec, b, tile.expert, p * spec.gated * out.n + row, row < out.n)

    return [[unit(p, further) for further in (0, 8)] for p in range(spec.passes)]


def step(
    spec: GemmSpec, b: Any, sums: Any, tops: Any, part: Part, stage: Stage, phase: Int32, width: int
) -> None:
    """For the first `width` tokens."""
    work = [(d, p) for d in range(spec.depth) for p in range(spec.passes)]
    tokens, batch = mma.descriptor(stage.tokens), max(1, IN_FLIGHT // width)
    module, tables = formats.module_of(spec.weights), pipeline.buffers(spec).tables
    ptx.wait(stage.full, phase)
    scales = {unit: _scales(spec, b, stage, part, *unit) for unit in work}
    for units in (work[i : i + batch] for i in range(0, len(work), batch)):
        own: list[Any] = [None] * len(units)
        if tops is not None:
            # Each pass's tops before these units, and then each unit's own.
            history = cute.make_rmem_tensor(spec.passes + len(units), Int32)
            for i, p in enumerate([*range(spec.passes), *(p for _, p in units)]):
                history[i] = tops[p]
            exponents = [module.exponents(scales[unit], b) for unit in units]
            _raise_tops(spec, sums, tops, history, units, exponents, width)
            own = [history[spec.passes + j] for j in range(len(units))]
        found = [module.fp8_factors(tables, own[j], scales[u], b) for j, u in enumerate(units)]
        products: list[Float32] = []
        for (d, p), rows in zip(units, found, strict=True):
            words = _operand(spec, stage, part, d, p, rows)
            products += mma.start_product_of(words, tokens + d * spec.tile_m * 8, width)
        products = mma.finish_products(products)
        for j, (d, p) in enumerate(units):
            if tops is not None and len(units) > 1:  # few sums: a branch would cost more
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
        _multiply(spec, sums, p, width, running.units(tops[p], formats.module_of(spec.weights).TOP))
