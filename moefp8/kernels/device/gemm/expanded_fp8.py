"""How a stage of codes becomes FP8 products: 64 rows and 128 channels at a time.

The sums count in each row's running units: see `isa/tops.py`.
"""

import functools
import operator
from typing import Any

import cutlass
from cutlass import Constexpr, Float32, Int32, cute

from moefp8.kernels.config.spec import MMA_ROWS, WIDE, GemmSpec
from moefp8.kernels.device import formats
from moefp8.kernels.device.gemm import pipeline
from moefp8.kernels.device.gemm.epilogues import Output, Part, lane_of
from moefp8.kernels.device.gemm.pipeline import Stage, Tile
from moefp8.kernels.device.isa import mma, ptx
from moefp8.kernels.device.isa import tops as running
from moefp8.kernels.device.isa.numerics import fma, times

OVERLAPPED = 48  # tokens, up to which a short tile has registers for two products


def _first_row(part: Part, p: int) -> Int32:
    """Of this warp's 16 in a stage. Each four lanes have one, and the one that is 8 further."""
    return (part.first_pass + p) * MMA_ROWS + part.warp % 4 * 16


def _scales(spec: GemmSpec, b: Any, stage: Stage, part: Part, d: int, p: int) -> Any:
    row = _first_row(part, 0) + cute.arch.lane_idx() // 4

    def entry(index: int, j: int = 0) -> Int32:
        size = spec.staging.planes[index].size
        own = pipeline.entry(spec, b, stage, index, row, d, j) + p * MMA_ROWS * size
        upper, lower = (ptx.load_low(own + r * size, 8 * size) for r in (0, 8))
        return upper | lower << 16

    return formats.module_of(spec.weights).scales(entry, b)


def _codes(spec: GemmSpec, stage: Stage, part: Part, d: int, p: int) -> list[list[Int32]]:
    own = stage.weights + _first_row(part, 0) * spec.weight_row_bytes + cute.arch.lane_idx() * 16
    own += (d * spec.tile_n + p * MMA_ROWS) * spec.weight_row_bytes
    return [ptx.load(own + r * 8 * spec.weight_row_bytes, count=4) for r in range(2)]


def first_tops(spec: GemmSpec) -> Any:
    """For each pass of a new tile, or None if its sums have no running units."""
    if not spec.expands or spec.operand != "fp8" or formats.module_of(spec.weights).TOP is None:
        return None
    tops = cute.make_rmem_tensor(spec.passes, Int32)
    tops.fill(running.first(formats.module_of(spec.weights).TOP))
    return tops


def units(spec: GemmSpec, b: Any, out: Output, tile: Tile, part: Part) -> list[list[Any]]:
    """For each pass and row, where the format has a factor for each."""
    row_of_eight = lane_of(spec) // 4

    def unit(p: int, further: int) -> Any:
        within = part.warp * 16 if spec.gated else _first_row(part, p)
        row = tile.column + within + row_of_eight + further
        return formats.unit(spec, b, tile.expert, p * spec.gated * out.n + row, row < out.n)

    return [[unit(p, further) for further in (0, 8)] for p in range(spec.passes)]


def step(
    spec: GemmSpec, b: Any, sums: Any, tops: Any, part: Part, stage: Stage, phase: Int32, width: int
) -> None:
    """For the first `width` tokens."""
    work = [(d, p) for d in range(spec.depth) for p in range(spec.passes)]
    ptx.wait(stage.full, phase)
    scales = [_scales(spec, b, stage, part, *unit) for unit in work]
    run = _overlapped if width <= OVERLAPPED and spec.tile_m < WIDE else _in_turn
    run(spec, b, sums, tops, part, stage, list(zip(work, scales, strict=True)), width)
    cute.arch.sync_warp()
    pipeline.release(spec, stage)


def _tokens(spec: GemmSpec, stage: Stage, d: int, first: int = 0) -> Int32:
    return mma.descriptor(stage.tokens) + (d * spec.tile_m + first) * 8


def _overlapped(
    spec: GemmSpec, b: Any, sums: Any, tops: Any, part: Part, stage: Stage, work: list, width: int
) -> None:
    """Each product runs while the next is expanded. The sums are few, so they always convert."""
    module, tables = formats.module_of(spec.weights), pipeline.buffers(spec).tables
    passes, history = [p for (_, p), _ in work], None
    if tops is not None:  # each pass's tops before this stage, and then each product's own
        history = cute.make_rmem_tensor(spec.passes + len(work), Int32)
        for i, p in enumerate([*range(spec.passes), *passes]):
            history[i] = tops[p]
        exponents = [module.exponents(scales, b) for _, scales in work]
        _raise_history(spec, tops, history, passes, exponents)

    def start(j: int) -> list[Float32]:
        (d, p), scales = work[j]
        own = None if history is None else history[spec.passes + j]
        found = module.fp8_factors(tables, own, scales, b)
        operand = formats.operand(spec, _codes(spec, stage, part, d, p), found)
        return mma.start_product_of(operand, _tokens(spec, stage, d), width)

    ahead = start(0)
    for j, ((d, p), _) in enumerate(work):
        product, is_last = ahead, j + 1 == len(work)
        if not is_last:
            ahead = start(j + 1)
        if history is not None:  # the passes take turns
            _multiply(
                spec, sums, p, width, running.conversions(history[j], history[spec.passes + j])
            )
        _add(spec, sums, stage, d, p, mma.finish_products(product, leaving=int(not is_last)))


@cute.jit
def _raise_history(
    spec: Constexpr[GemmSpec], tops: Any, history: Any, passes: Constexpr[list], exponents: list
) -> None:
    """Step by step, so that a row's bits do not depend on the stage's depth."""
    if _any_rises([tops[p] for p in passes], exponents):
        for j in cutlass.range_constexpr(len(passes)):
            tops[passes[j]] = running.raised(tops[passes[j]], exponents[j])
            history[spec.passes + j] = tops[passes[j]]


def _any_rises(tops: list[Int32], exponents: list[Int32]) -> Any:
    changes = (running.larger(top, own) ^ top for top, own in zip(tops, exponents, strict=True))
    return cute.arch.vote_any_sync(functools.reduce(operator.or_, changes) != 0)


def _in_turn(
    spec: GemmSpec, b: Any, sums: Any, tops: Any, part: Part, stage: Stage, work: list, width: int
) -> None:
    """More tokens than the registers have room for take two products of one operand."""
    module, tables = formats.module_of(spec.weights), pipeline.buffers(spec).tables
    codes, size = _codes(spec, stage, part, *work[0][0]), width if width <= WIDE else width // 2
    for j, ((d, p), scales) in enumerate(work):
        if tops is not None:
            _raise_tops(spec, sums, tops, p, module.exponents(scales, b), width)
        found = module.fp8_factors(tables, None if tops is None else tops[p], scales, b)
        operand, product = formats.operand(spec, codes, found), list[Float32]()
        for first in range(0, width, size):
            product = mma.start_product_of(operand, _tokens(spec, stage, d, first), size, product)
            product = mma.finish_products(product)
            if j + 1 < len(work) and first + size == width:  # where the operand has just been
                codes = _codes(spec, stage, part, *work[j + 1][0])
            _add(spec, sums, stage, d, p, product, first)


@cute.jit
def _raise_tops(
    spec: Constexpr[GemmSpec],
    sums: Any,
    tops: Any,
    p: Constexpr[int],
    exponents: Int32,
    width: Constexpr[int],
) -> None:
    before = tops[p]
    if _any_rises([before], [exponents]):
        tops[p] = running.raised(before, exponents)
        _multiply(spec, sums, p, width, running.conversions(before, tops[p]))


def _multiply(spec: GemmSpec, sums: Any, p: int, width: int, rows: list[Float32]) -> None:
    for i in range(width // 2):
        at = p * spec.tile_m // 2 + i
        sums[at] = times(sums[at], rows[i // 2 % 2])


def _add(
    spec: GemmSpec, sums: Any, stage: Stage, d: int, p: int, product: list[Float32], first: int = 0
) -> None:
    """The product is of the tokens from `first` on."""
    count = spec.scales_at_once
    own = stage.token_scales + cute.arch.lane_idx() % 4 * 4 * count
    for start in range(0, len(product), 2 * count):
        tokens = ptx.load(own + (d * spec.tile_m + first + 2 * start) * 4, Float32, count)
        for i in range(2 * count):
            at = (p * spec.tile_m + first) // 2 + start + i
            sums[at] = fma(product[start + i], tokens[i // 4 * 2 + i % 2], sums[at])


def last_units(spec: GemmSpec, tops: Any) -> list[list[Float32]]:
    """What a sum of one stands for at the tile's end, in each pass and row."""
    unit = formats.module_of(spec.weights).TOP
    return [running.units(tops[p], unit) for p in range(spec.passes)]
