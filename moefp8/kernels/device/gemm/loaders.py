"""What the warps that fill the stages have in common.

Scales come by `cp.async`, which takes any strides and any first row, unlike TMA. Whatever lies
beyond the end of K arrives as zeros, scales included, and so adds nothing.
"""

from typing import Any

import cutlass
from cutlass import Constexpr, Int32, Int64, cute, select_

from moefp8.core.constants import ceil_div, round_up
from moefp8.kernels.config.arguments import MASKED
from moefp8.kernels.config.protocol import LOOKAHEAD
from moefp8.kernels.config.spec import GemmSpec
from moefp8.kernels.config.staging import OPERAND_BYTES, ROW_BYTES, STEP
from moefp8.kernels.device.gemm.pipeline import Tile
from moefp8.kernels.device.isa import ptx
from moefp8.kernels.device.isa.mma import CHUNK, CHUNKS, swizzled


def steps(spec: GemmSpec, problem: Any) -> Int32:
    """Stages in one tile."""
    count = ceil_div(problem.k, STEP * spec.depth)
    return cutlass.max(count, spec.least_steps) if spec.least_steps > 1 else count


def token_width(spec: GemmSpec, problem: Any) -> Int32:
    """The bytes of a token's row. Dealt channels fill whole blocks."""
    return round_up(problem.k, STEP) * OPERAND_BYTES[spec.operand] if spec.expands else problem.k


def when_to_ask(count: Int32) -> Int32:
    """The step at which this lane asks for the next tile. Only one lane ever does."""
    step = select_(cute.arch.lane_idx() == 0, cutlass.max(count - LOOKAHEAD, 0), Int32(-1))
    return ptx.pinned(step)


def within_k(spec: GemmSpec, problem: Any, step: Int32, d: Any) -> Any:
    return spec.depth == spec.least_steps == 1 or (step * spec.depth + d) * STEP < problem.k


def group_of(problem: Any, tile: Tile) -> Int32:
    """Which matrix of tokens, and of the result, a tile is in."""
    return select_(problem.layout == MASKED, tile.expert, Int32(0))


@cute.jit
def load_box(
    spec: Constexpr[GemmSpec],
    target: Int32,
    full: Int32,
    tensor_map: Int64,
    at: tuple,
    policy: Int64,
    shared: Any,
    turn: Int32,
) -> None:
    """The blocks of a cluster take turns at the boxes that both need."""
    if cutlass.const_expr(spec.cluster == 1 or spec.collective):
        ptx.tma_load(target, full, tensor_map, at, policy, both=False)
    elif shared:
        if (turn & 1) == cute.arch.block_idx_in_cluster():
            ptx.tma_load(target, full, tensor_map, at, policy, both=True)
    else:
        ptx.tma_load(target, full, tensor_map, at, policy, both=False)


@cute.jit
def copy_box(
    target: Int32,
    source: Int64,
    stride: Int64,
    rows: Constexpr[int],
    real: tuple[Int32, Int32],
    thread: Int32,
    threads: Constexpr[int],
) -> None:
    """`load_box` without TMA. Beyond the `real` (rows, bytes) it gives zeros, and reads nothing."""
    row, chunk, at_once = thread // CHUNKS, thread % CHUNKS, threads // CHUNKS
    source += row * stride + chunk * CHUNK
    if (real[0] >= rows) & (real[1] >= ROW_BYTES):
        for first in cutlass.range_constexpr(0, rows, at_once):
            place = target + swizzled(row + first % 8, chunk) + first // 8 * 8 * ROW_BYTES
            ptx.copy_chunk(place, source)
            source = ptx.stepped(source, at_once * stride)
    else:
        size = cutlass.min(cutlass.max(real[1] - chunk * CHUNK, 0), CHUNK)
        for own in cutlass.range(row, rows, at_once, unroll=1):
            place = target + swizzled(own, chunk)
            ptx.copy_chunk(place, source, select_(own < real[0], size, Int32(0)))
            source = ptx.stepped(source, at_once * stride)
