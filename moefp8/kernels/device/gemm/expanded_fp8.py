"""How a stage of codes becomes FP8 products: 64 rows and 128 channels at a time.

The sums count in each row's running units: see `isa/tops.py`.
"""

from collections.abc import Iterator
from typing import Any

from cutlass import Constexpr, Float32, Int32, cute

from moefp8.kernels.config.spec import BOX_ROWS, MMA_ROWS, WIDE, GemmSpec
from moefp8.kernels.device import formats
from moefp8.kernels.device.gemm import pipeline
from moefp8.kernels.device.gemm.epilogues import Output, Part, lane_of
from moefp8.kernels.device.gemm.pipeline import Stage, Tile
from moefp8.kernels.device.isa import mma, ptx
from moefp8.kernels.device.isa import tops as running
from moefp8.kernels.device.isa.numerics import fma, times

EARLY = 32  # tokens, up to which there are registers for the next loads while a product runs


def _rows(spec: GemmSpec, part: Part) -> tuple[Int32, int]:
    """This warp's first row in a stage, and how far its second eight lie from its first eight."""
    if spec.own_columns == 1:
        return part.warp // 8 * BOX_ROWS + part.warp % 8 * 8, MMA_ROWS
    return part.first_pass * MMA_ROWS + part.warp % 4 * 16, 8


def _scales(spec: GemmSpec, b: Any, stage: Stage, part: Part, d: int, p: int) -> Any:
    first, further = _rows(spec, part)
    row = first + cute.arch.lane_idx() // 4

    def entry(index: int, j: int = 0) -> Int32:
        size = spec.staging.planes[index].size
        own = pipeline.entry(spec, b, stage, index, row, d, j) + p * MMA_ROWS * size
        upper, lower = (ptx.load_low(own + r * size, 8 * size) for r in (0, further))
        return upper | lower << 16

    return formats.module_of(spec.weights).scales(entry, b)


def _codes(spec: GemmSpec, stage: Stage, part: Part, d: int, p: int) -> list[list[Int32]]:
    first, further = _rows(spec, part)
    own = stage.weights + first * spec.weight_row_bytes + cute.arch.lane_idx() * 16
    own += (d * spec.tile_n + p * MMA_ROWS) * spec.weight_row_bytes
    return [ptx.load(own + r * further * spec.weight_row_bytes, count=4) for r in range(2)]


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

    def unit(p: int, second: int) -> Any:
        up, within = 0, _rows(spec, part)[0] + p * MMA_ROWS + 8 * second
        if spec.own_columns == 1:
            up, within = second, part.warp * 8
        elif spec.gated:
            up, within = p, part.warp * 16 + 8 * second
        row = tile.column + within + row_of_eight
        return formats.unit(spec, b, tile.expert, up * out.n + row, row < out.n)

    return [[unit(p, second) for second in range(2)] for p in range(spec.passes)]


def step(
    spec: GemmSpec, b: Any, sums: Any, tops: Any, part: Part, stage: Stage, phase: Int32, width: int
) -> None:
    """For the first `width` tokens. More than the registers have room for take two products."""
    module, tables = formats.module_of(spec.weights), pipeline.buffers(spec).tables
    work = [(d, p) for d in range(spec.depth) for p in range(spec.passes)]
    size = width if width <= spec.longest_product else width // 2
    early = width <= EARLY and spec.tile_m < WIDE and tops is not None
    ptx.wait(stage.full, phase)
    all_scales = [_scales(spec, b, stage, part, *unit) for unit in work]
    codes = _codes(spec, stage, part, *work[0])
    for j, ((d, p), scales) in enumerate(zip(work, all_scales, strict=True)):
        if tops is not None:
            _raise_tops(spec, sums, tops, p, module.exponents(scales, b), width)
        found = module.fp8_factors(tables, None if tops is None else tops[p], scales, b)
        operand, product = formats.operand(spec, codes, found), list[Float32]()
        for first in range(0, width, size):
            tokens = mma.descriptor(stage.tokens, clustered=False) + (d * spec.tile_m + first) * 8
            product = mma.start_product_of(operand, tokens, size, product)
            is_next = j + 1 < len(work) and first + size == width
            token_scales = _token_scales(spec, stage, d, first, size)
            if early:
                token_scales = iter(list(token_scales))
                if is_next:
                    codes = _codes(spec, stage, part, *work[j + 1])
                cute.arch.sync_warp()  # or the assembler would move them behind the wait
            product = mma.finish_products(product)
            if is_next and not early:
                codes = _codes(spec, stage, part, *work[j + 1])
            for i, scale in enumerate(token_scales):
                at = (p * spec.tile_m + first) // 2 + i
                sums[at] = fma(product[i], scale, sums[at])
    pipeline.release_together(spec, stage)


@cute.jit
def _raise_tops(
    spec: Constexpr[GemmSpec],
    sums: Any,
    tops: Any,
    p: Constexpr[int],
    exponents: Int32,
    width: Constexpr[int],
) -> None:
    """Step by step, so that a row's bits do not depend on the stage's depth."""
    before = tops[p]
    if cute.arch.vote_any_sync(running.rises(before, exponents)):
        tops[p] = running.raised(before, exponents)
        _multiply(spec, sums, p, width, running.conversions(before, tops[p]))


def _multiply(spec: GemmSpec, sums: Any, p: int, width: int, rows: list[Float32]) -> None:
    for i in range(width // 2):
        at = p * spec.tile_m // 2 + i
        sums[at] = times(sums[at], rows[i // 2 % 2])


def _token_scales(spec: GemmSpec, stage: Stage, d: int, first: int, size: int) -> Iterator[Float32]:
    """For each value of a product of the tokens from `first` on. Each is loaded when it is due."""
    count = spec.scales_at_once
    own = stage.token_scales + cute.arch.lane_idx() % 4 * 4 * count
    for token in range(first, first + size, 4 * count):
        scales = ptx.load(own + (d * spec.tile_m + token) * 4, Float32, min(count, size // 4))
        yield from (scales[i // 4 * 2 + i % 2] for i in range(2 * len(scales)))


def last_units(spec: GemmSpec, tops: Any) -> list[list[Float32]]:
    """What a sum of one stands for at the tile's end, in each pass and row."""
    unit = formats.module_of(spec.weights).TOP
    return [running.units(tops[p], unit) for p in range(spec.passes)]
