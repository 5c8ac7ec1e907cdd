"""For FP8 weights: the ring of stages, and the warp that fills it."""

from typing import Any, NamedTuple

import cutlass
from cutlass import Constexpr, Int32, Int64, cute, select_

from moefp8.core.constants import SCALE_BLOCK, blocks, ceil_div
from moefp8.kernels.config import strips
from moefp8.kernels.config.arguments import Matrix, Routing, Strips
from moefp8.kernels.config.spec import StripSpec
from moefp8.kernels.config.staging import STEP
from moefp8.kernels.config.strips import ROWS, SCALE_LANES, UNIT_BYTES, UNITS
from moefp8.kernels.device.isa import ptx
from moefp8.kernels.device.isa.numerics import quotient
from moefp8.kernels.device.strips.chosen import Chosen, for_the_loader


class Stage(NamedTuple):
    """Addresses."""

    weights: Int32
    scales: Int32
    full: Int32
    empty: Int32


def offsets(spec: StripSpec, job: Any) -> Any:
    return strips.offsets(job.stages, units(spec, job, job.top_k))


def stage(spec: StripSpec, job: Any, index: Any) -> Stage:
    notes = ptx.shared_memory() + offsets(spec, job).notes + index * strips.NOTE_BYTES
    full = notes + SCALE_LANES * 4
    return Stage(ptx.shared_memory() + index * strips.STAGE_BYTES, notes, full, full + 8)


def advance(job: Any, index: Int32, phase: Int32) -> tuple[Int32, Int32]:
    wraps = index == job.stages - 1
    return select_(wraps, Int32(0), index + 1), phase ^ Int32(wraps)


def height(spec: StripSpec) -> int:
    """The columns of the result that a strip gives."""
    return ROWS // 2 if spec.gated else ROWS


def units(spec: StripSpec, job: Any, experts: Any) -> Int32:
    """In one strip, for a token with this many experts."""
    return blocks(job.k) * (experts if spec.down else 1)


def count(spec: StripSpec, job: Any, experts: Any) -> Int32:
    """Of the token's strips."""
    return ceil_div(job.n, height(spec)) * (1 if spec.down else experts)


def place(spec: StripSpec, job: Any, strip: Int32) -> tuple[Int32, Int32]:
    """The rank of a strip's first expert, and its first row."""
    if spec.down:
        return Int32(0), strip * ROWS
    each = count(spec, job, 1)
    rank = quotient(strip, each)
    return rank, (strip - rank * each) * height(spec)


@cute.jit
def load_weights(
    spec: Constexpr[StripSpec], job: Strips, b: Matrix, routing: Routing, maps: tuple
) -> None:
    posted = ptx.shared_memory() + offsets(spec, job).rows
    chosen = for_the_loader(spec, job, routing, posted)
    lane, block = cute.arch.lane_idx(), cute.arch.block_idx()[0]
    total, length = count(spec, job, chosen.total), units(spec, job, chosen.total)
    left = quotient(total - block + job.blocks - 1, job.blocks) * ceil_div(length, UNITS)
    index, phase = Int32(0), Int32(1)
    for strip in cutlass.range(block, total, job.blocks, unroll=1):
        first_rank, row = place(spec, job, strip)
        scale_row = row // SCALE_BLOCK + lane // UNITS * (blocks(job.n) if spec.gated else 0)
        for first in cutlass.range(0, length, UNITS, unroll=1):
            # The down kernel's loads should follow these with no gap, but not get ahead of them.
            if left == job.lead:
                ptx.start_next_kernel()
            left -= 1
            unit = first + lane % UNITS
            further = quotient(unit, blocks(job.k)) if cutlass.const_expr(spec.down) else 0
            expert = cute.arch.shuffle_sync(chosen.expert, first_rank + further)
            k_block = unit - further * blocks(job.k)
            scale = b.scales + expert * b.scale_group_stride + scale_row * b.scale_row_stride
            own = stage(spec, job, index)
            ptx.wait(own.empty, phase)
            if lane == 0:
                ptx.arrive_expecting(own.full, cutlass.min(length - first, UNITS) * UNIT_BYTES)
            cute.arch.sync_warp()
            if (lane < UNITS) & (unit < length):
                at = k_block * STEP, row, Int32(0), expert
                target = own.weights + lane * UNIT_BYTES
                ptx.tma_load(target, own.full, maps[0], at, Int64(ptx.EVICT_FIRST), both=False)
            copies, scale = lane < SCALE_LANES, scale + k_block * b.scale_block_stride
            ptx.copy(own.scales + lane * 4, scale, 4, unit < length, where=copies)
            ptx.arrive_after_copies(own.full, copies)
            index, phase = advance(job, index, phase)
    finish(spec, job, chosen)


def finish(spec: StripSpec, job: Any, chosen: Chosen) -> None:
    """The loader's last work."""
    ptx.start_next_kernel()
    if not spec.down:
        start = job.next_weights + chosen.expert * job.next_stride
        start += cute.arch.block_idx()[0] * job.next_bytes
        exists = (cute.arch.lane_idx() < chosen.total) & (job.next_bytes > 0)
        ptx.prefetch(start, job.next_bytes, exists)
    ptx.wait_for_copies()
