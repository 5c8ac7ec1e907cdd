"""How a stage of MXFP4 weights becomes products: 64 rows and 128 channels at a time.

A row's four scales there become one float32 scale, and an offset for each group that goes into its
FP8 values. From then on, the products are scaled and added as FP8's are.
"""

from typing import Any

from cutlass import Float32, Int32, cute

from moefp8.core.constants import SCALE_BLOCK
from moefp8.kernels.config.mxfp4_spec import GROUPS, TABLE_BYTES, TABLES
from moefp8.kernels.config.spec import MMA_ROWS, GemmSpec
from moefp8.kernels.device.gemm import pipeline
from moefp8.kernels.device.gemm.epilogues import Part
from moefp8.kernels.device.gemm.pipeline import Stage
from moefp8.kernels.device.isa import e2m1, mma, ptx
from moefp8.kernels.device.isa.activation import values_of
from moefp8.kernels.device.isa.numerics import fma, times

IN_FLIGHT = 64  # tokens, over all the products that are started before the first is waited for


def tables(spec: GemmSpec) -> Int32:
    return pipeline.epilogue_memory(spec) + spec.epilogue_bytes - TABLES * TABLE_BYTES


def _scales(spec: GemmSpec, stage: Stage, part: Part, d: int, p: int) -> tuple[list, list]:
    """Scale bytes lie as TMA left them: for each box of rows, [groups, rows]."""
    lane, box = cute.arch.lane_idx(), min(spec.tile_n, SCALE_BLOCK)
    first = part.first_pass * MMA_ROWS
    start = pipeline.scale_bytes(spec, stage) + first // box * box * GROUPS * spec.depth
    own = start + lane % 4 * box + first % box + part.warp % 4 * 16 + lane // 4
    own += d * GROUPS * box + p * MMA_ROWS
    return e2m1.look_up(tables(spec), ptx.load_byte(own), ptx.load_byte(own + 8))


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


def step(
    spec: GemmSpec, accumulator: Any, scratch: Any, part: Part, stage: Stage, phase: Int32
) -> None:
    """For the first tokens of a warpgroup: as many as `scratch` has room for."""
    width = 2 * cute.size(scratch)
    work = [(d, p) for d in range(spec.depth) for p in range(spec.passes)]
    tokens = mma.descriptor(stage.tokens + part.row * SCALE_BLOCK)
    batch = max(1, IN_FLIGHT // width)
    ptx.wait(stage.full, phase)
    for units in (work[i : i + batch] for i in range(0, len(work), batch)):
        scales = [_scales(spec, stage, part, *unit) for unit in units]
        products: list[Float32] = []
        for (d, p), (found, _) in zip(units, scales, strict=True):
            words, over = (
                _operand(spec, stage, part, d, p, found),
                values_of(scratch) * (batch == 1),
            )
            products += mma.start_product_of(words, tokens + d * spec.tile_m * 8, width, over)
        products = mma.finish_products(products)
        for j, (unit, (_, row_scales)) in enumerate(zip(units, scales, strict=True)):
            product = products[j * width // 2 : (j + 1) * width // 2]
            _add(spec, accumulator, part, stage, *unit, product, row_scales)
        for i in range(width // 2):
            scratch[i] = products[i]
    cute.arch.sync_warp()
    pipeline.release(spec, stage)


def _add(
    spec: GemmSpec, total: Any, part: Part, stage: Stage, d: int, p: int, product: list, rows: list
) -> None:
    """Add a product, times its tokens' scales and those of its two `rows`."""
    own = stage.token_scales + part.row * 4 + cute.arch.lane_idx() % 4 * 8
    for first in range(0, len(product), 4):
        tokens = ptx.load(own + (d * spec.tile_m + 2 * first) * 4, Float32, 2)
        for i in range(first, first + 4):
            at = p * spec.group_tokens // 2 + i
            total[at] = fma(product[i], times(tokens[i % 2], rows[i // 2 % 2]), total[at])
