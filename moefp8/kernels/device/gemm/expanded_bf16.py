"""How a stage of codes becomes BF16 products.

The scales are in the operand, so a tile's sums stay in the tensor cores from its first channel to
its last, in one order for every tile. `config/pairs.py` says which rows a thread takes.
"""

from typing import Any

from cutlass import Float32, Int32, cute, select_

from moefp8.kernels.config import pairs
from moefp8.kernels.config.spec import BOX_ROWS, GemmSpec
from moefp8.kernels.config.staging import ROW_BYTES
from moefp8.kernels.device import formats
from moefp8.kernels.device.gemm import pipeline
from moefp8.kernels.device.gemm.pipeline import Stage
from moefp8.kernels.device.isa import halves, mma, ptx

PRODUCTS = 8  # of 16 channels, in one step
BATCH = 4  # of those, that are started together


def is_odd() -> Any:
    """Whether this thread takes the rows of its pairs in the other order."""
    return cute.arch.lane_idx() & 4 != 0


def _scales(spec: GemmSpec, b: Any, stage: Stage, row: Int32, d: int, part: Any) -> Any:
    def entry(index: int, j: Any = 0) -> Any:
        if not spec.staging.planes:
            half = row // (BOX_ROWS // 2) % 2 if spec.gated else row // BOX_ROWS
            return ptx.load(stage.weight_scales + 8 * d + 4 * half, Float32)
        if part is not None and spec.staging.planes[index].entries > 4:
            j = part
        size, address = (
            spec.staging.planes[index].size,
            pipeline.entry(spec, b, stage, index, row, d, j),
        )
        both = ptx.load(address) if size == 2 else ptx.load_low(address, 16)
        orders = (0x1032, 0x3210) if size == 2 else (0x4041, 0x4140)
        return halves.bytes_of(both, 0, Int32(select_(is_odd(), *map(Int32, orders))))

    return formats.module_of(spec.weights).scales(entry, b)


def _codes(spec: GemmSpec, stage: Stage, row: Int32, d: int, part: Any) -> list[Int32]:
    start, own = stage.weights + d * spec.tile_n * spec.staging.row_bytes, cute.arch.lane_idx() % 4
    if spec.staging.row_bytes < ROW_BYTES:
        start += row * spec.staging.row_bytes + own * mma.CHUNK
        return ptx.load(start, count=4) if part is None else ptx.load(start + part * 8, count=2)
    parts = range(2) if part is None else [part]
    return [w for i in parts for w in ptx.load(start + mma.swizzled(row, 2 * own + i), count=4)]


def loaded(
    spec: GemmSpec, b: Any, stage: Stage, warp: Int32, d: int, p: int, part: Any = None
) -> tuple[list, Any]:
    """This thread's two rows of codes in pass p, at depth d, and their scales.

    With a `part`, 0 or 1, they are for only that half of its channels.
    """
    i = cute.arch.lane_idx() // 4
    row = pairs.row(spec, warp, i, p)
    codes = [_codes(spec, stage, row + (i % 2 ^ h), d, part) for h in range(2)]
    return codes, _scales(spec, b, stage, row, d, part)


def step(
    spec: GemmSpec, b: Any, sums: Any, warp: Int32, stage: Stage, phase: Int32, width: int
) -> None:
    """For the first `width` tokens. One pass is expanded while the one before it is multiplied."""
    work = [(d, p) for d in range(spec.depth) for p in range(spec.passes)]
    places = [
        range(p * spec.tile_m // 2, (p * spec.tile_m + width) // 2) for p in range(spec.passes)
    ]
    own, tokens = formats.module_of(spec.weights), mma.descriptor(stage.tokens)
    values = [[sums[at] for at in each] for each in places]
    ptx.wait(stage.full, phase)
    ahead = loaded(spec, b, stage, warp, *work[0])
    for u, (d, p) in enumerate(work):
        codes, scales = ahead
        if u + 1 < len(work):
            ahead = loaded(spec, b, stage, warp, *work[u + 1])
        words = formats.operand(spec, codes, own.bf16_factors(scales, b))
        for first in range(0, PRODUCTS, BATCH):
            offsets = [
                (2 * d + k // 4) * spec.tile_m * ROW_BYTES + k % 4 * 32
                for k in range(first, first + BATCH)
            ]
            some = words[4 * first : 4 * (first + BATCH)]
            values[p] = mma.add_products(values[p], some, tokens, offsets)
            mma.leave_running(1)
    done = mma.finish_products([value for each in values for value in each])
    pipeline.release(spec, stage)
    for at, value in zip((at for each in places for at in each), done, strict=True):
        sums[at] = value
