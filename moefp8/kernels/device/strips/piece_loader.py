"""A block's pieces, the ring of stages, and the warp that fills it: see `config/pieces.py`."""

from typing import Any, NamedTuple

import cutlass
from cutlass import Constexpr, Int32, Int64, cute

from moefp8.core.constants import SCALE_BLOCK, blocks, ceil_div
from moefp8.kernels.config import pieces
from moefp8.kernels.config.arguments import Routing, Strips, Weights
from moefp8.kernels.config.spec import StripSpec
from moefp8.kernels.config.staging import ROW_BYTES
from moefp8.kernels.config.strips import ROWS, UNIT_BYTES, UNITS
from moefp8.kernels.device import formats
from moefp8.kernels.device.isa import ptx
from moefp8.kernels.device.isa.numerics import count_lanes, quotient
from moefp8.kernels.device.strips import chosen, loader


class Share(NamedTuple):
    """A block's strips, which are adjacent."""

    first: Int32
    strips: Int32
    each: Int32  # pieces in a strip
    pieces: Int32


class Piece(NamedTuple):
    rank: Int32
    half: Int32  # gate or up
    row: Int32
    real: Any


class Slot(NamedTuple):
    """Addresses: of one slot's parts, and of its stage's barriers."""

    codes: Int32
    planes: Int32
    scale: Int32
    full: Int32
    empty: Int32


def offsets(spec: StripSpec, job: Any) -> Any:
    return pieces.offsets(spec, job.stages, job.slots, job.k, job.top_k)


def slot(spec: StripSpec, job: Any, index: Any, own: Any = 0) -> Slot:
    at, start, number = offsets(spec, job), ptx.shared_memory(), index * job.slots + own
    notes = start + at.notes + index * pieces.NOTE_BYTES
    planes, full = start + at.planes + number * pieces.plane_bytes(spec), notes + UNITS * 4
    return Slot(start + number * UNIT_BYTES, planes, notes + own * 4, full, full + 8)


def share(spec: StripSpec, job: Any, experts: Int32) -> Share:
    total, block = pieces.strips(spec, job.n, experts), cute.arch.block_idx()[0]
    first, last = (quotient((block + i) * total, job.blocks) for i in range(2))
    each = Int32(pieces.per_strip(spec, experts))
    return Share(first, last - first, each, (last - first) * each)


def place(spec: StripSpec, job: Any, strip: Int32) -> tuple[Int32, Int32]:
    """The rank of a gate/up strip's expert, and a strip's first row."""
    rank = Int32(0) if spec.down else quotient(strip, ceil_div(job.n, ROWS))
    return rank, (strip - rank * ceil_div(job.n, ROWS)) * ROWS


def piece(spec: StripSpec, job: Any, own: Share, experts: Int32, first: Int32, at: Int32) -> Piece:
    """In slot `at` of the round that starts with the block's piece `first`."""
    strip = quotient(first + at, own.each)
    (rank, row), within = place(spec, job, own.first + strip), first + at - strip * own.each
    real = (at < job.slots) & (strip < own.strips)
    if spec.down:
        return Piece(within, Int32(0), row, real & (within < experts))
    return Piece(rank, within, row, real)


def stages_of_a_round(spec: StripSpec, job: Any) -> Int32:
    return pieces.steps(spec, job.k) // pieces.depth(spec)


@cute.jit
def load_weights(
    spec: Constexpr[StripSpec], job: Strips, b: Weights, routing: Routing, maps: tuple
) -> None:
    posted = ptx.shared_memory() + offsets(spec, job).posted
    experts, lane = chosen.for_the_loader(spec, job, routing, posted), cute.arch.lane_idx()
    own, count = share(spec, job, experts.total), stages_of_a_round(spec, job)
    left = quotient(own.pieces + job.slots - 1, job.slots) * count
    index, phase = Int32(0), Int32(1)
    for first in cutlass.range(0, own.pieces, job.slots, unroll=1):
        its = piece(spec, job, own, experts.total, first, lane)
        expert = cute.arch.shuffle_sync(experts.expert, its.rank)
        size = UNIT_BYTES + formats.plane_bytes(spec, b, ROWS * pieces.depth(spec))
        size *= count_lanes(its.real)
        for step in cutlass.range(count, unroll=1):
            if left == job.lead:  # as for FP8's strips
                ptx.start_next_kernel()
            left -= 1
            target = slot(spec, job, index, lane)
            ptx.wait(target.empty, phase)
            if lane == 0:
                ptx.arrive_expecting(target.full, size)
            cute.arch.sync_warp()
            if its.real:
                _load_slot(spec, b, maps, target, (its.row, its.half, expert), step)
            if cutlass.const_expr(not spec.staging.planes):
                row = its.row // SCALE_BLOCK + its.half * blocks(job.n)
                scale = b.scales + expert * b.scale_group_stride + row * b.scale_row_stride
                scale += step * b.scale_block_stride
                ptx.copy(target.scale, scale, 4, its.real, where=lane < UNITS)
                ptx.arrive_after_copies(target.full, lane < UNITS)
            index, phase = loader.advance(job, index, phase)
    loader.finish(spec, job, experts)


def _load_slot(spec: StripSpec, b: Any, maps: tuple, own: Slot, place: tuple, step: Int32) -> None:
    (row, half, expert), policy = place, Int64(ptx.EVICT_FIRST)
    ptx.tma_load(own.codes, own.full, maps[0], (step * ROW_BYTES, *place), policy, both=False)
    for index, plane in enumerate(spec.staging.planes):
        entry = step * (plane.entries * pieces.depth(spec) >> formats.shift(spec, b))
        target = own.planes + pieces.plane_bytes(spec, index)
        ptx.tma_load(target, own.full, maps[1 + index], (row, half, entry, expert), policy, False)
