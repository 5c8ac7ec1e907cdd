"""The GEMM's shared memory, and the barriers that pass it between the warps.

    scheduler --mailbox--> weight loader, token loaders --ring of stages--> math warpgroups

A stage's `full` barrier completes when all its loads have landed. Its `empty` barrier completes
when the math warps of *both* blocks of a cluster have read it, whether or not that tile was
multicast, because the next tile may be. The first stage of a tile also tells the math warps which
tile it is, and one last stage tells them that there are no more.
"""

from typing import Any, NamedTuple

from cutlass import Float32, Int32, cute, select_

from moefp8.kernels.config.offsets import POST, Buffers
from moefp8.kernels.config.protocol import arrivals
from moefp8.kernels.config.spec import BOX_ROWS, GemmSpec
from moefp8.kernels.device import formats
from moefp8.kernels.device.isa import ptx


class Tile(NamedTuple):
    expert: Int32  # negative once there are no more tiles
    row: Int32
    column: Int32
    rows: Int32
    shared: Int32


def words(tile: Tile) -> list[Any]:
    return [tile.expert, tile.row, tile.column, tile.rows * 4 + tile.shared]


def read_tile(address: Int32) -> Tile:
    expert, row, column, rest = map(cute.arch.make_warp_uniform, ptx.load(address, count=4))
    return Tile(expert, row, column, rest >> 2, rest & 3)


class Stage(NamedTuple):
    """Addresses. Operands are [depth, rows, 128], and scales [depth, rows or 2].

    Rows of 128 bytes are swizzled.
    """

    weights: Int32
    tokens: Int32
    token_scales: Int32
    weight_scales: Int32
    tile: Int32
    full: Int32
    empty: Int32


class Mailbox(NamedTuple):
    """Addresses. Each block has a mailbox, but only the first block's `empty` barrier is used."""

    tile: Int32
    full: Int32
    empty: Int32


def buffers(spec: GemmSpec) -> Buffers:
    """Addresses."""
    start = ptx.shared_memory() + spec.stages * spec.operands.end
    return Buffers(*(start + offset for offset in spec.buffers))


def stage(spec: GemmSpec, index: Any) -> Stage:
    operands = ptx.shared_memory() + index * spec.operands.end
    notes = buffers(spec).end + index * spec.notes.end
    return Stage(
        *(operands + offset for offset in spec.operands[:2]),
        *(notes + offset for offset in spec.notes[:2]),
        *(notes + spec.notes.post + offset for offset in POST[:3]),
    )


def plane(spec: GemmSpec, own: Stage, index: int) -> Int32:
    """For each box of rows, it holds [entries, rows]."""
    return own.tokens + (spec.operands.planes - spec.operands.tokens) + spec.plane_bytes(index)


def entry(spec: GemmSpec, b: Any, own: Stage, index: int, row: Int32, d: int, j: Any) -> Int32:
    """Where a plane has a row's j-th entry among this thread's channels, at depth d."""
    (size, entries), box = spec.staging.planes[index], min(spec.tile_n, BOX_ROWS)
    first, shift = cute.arch.lane_idx() % 4 * (entries // 4), formats.shift(spec, b)
    within = row // box * (spec.depth * entries * box) + row % box + (first >> shift) * box
    return plane(spec, own, index) + within * size + ((d * entries >> shift) + j) * (box * size)


def weight_scale(spec: GemmSpec, read: Stage, first_pass: Int32, d: int, p: int) -> Float32:
    """Of a warpgroup's pass p of 64 rows, at depth d of a swapped tile's stage."""
    row = p if spec.gated else first_pass // 2
    return ptx.load(read.weight_scales + 8 * d + 4 * row, Float32)


def mailbox(spec: GemmSpec) -> Mailbox:
    start = ptx.shared_memory() + spec.shared_bytes - POST.end
    return Mailbox(*(start + offset for offset in POST[:3]))


def initialise(spec: GemmSpec) -> None:
    """By one lane: the instruction takes one address at a time, and a loop over lanes is slow."""
    counts, mail = arrivals(spec), mailbox(spec)
    barriers = [(mail.full, counts.mail_full), (mail.empty, counts.mail_empty)]
    for index in range(spec.stages):
        own = stage(spec, index)
        barriers += [(own.full, counts.stage_full), (own.empty, counts.stage_empty)]
    for barrier, count in barriers:
        ptx.barrier_init(barrier, count)
    if not ptx.before_hopper():
        cute.arch.mbarrier_init_fence()


def advance(spec: GemmSpec, index: Int32, phase: Int32) -> tuple[Int32, Int32]:
    wraps = index == spec.stages - 1
    return select_(wraps, Int32(0), index + 1), phase ^ Int32(wraps)


def next_tile(spec: GemmSpec, index: Int32, phase: Int32) -> Tile:
    first = stage(spec, index)
    ptx.wait(first.full, phase)
    return read_tile(first.tile)


def release(spec: GemmSpec, read: Stage) -> None:
    """One arrival from this math warp at each block of the cluster."""
    release_at(spec, own_empty(spec, read.empty))


def own_empty(spec: GemmSpec, empty: Int32) -> Int32:
    """Where this lane releases a stage: lane r at block r."""
    return empty if spec.cluster == 1 else ptx.in_block(empty, cute.arch.lane_idx() & 1)


def release_at(spec: GemmSpec, own: Int32) -> None:
    lane = cute.arch.lane_idx()
    if spec.cluster == 1:
        ptx.arrive(own, lane == 0)
    else:
        ptx.arrive_in_cluster(own, lane < 2)


def release_together(spec: GemmSpec, read: Stage) -> None:
    """`release`, where no WGMMA has just brought the lanes together.

    They leave a wait one by one. Were the stage refilled before the last had looked, that lane
    would wait for a phase that has passed.
    """
    cute.arch.sync_warp()
    release(spec, read)


def post(spec: GemmSpec, tile: Tile) -> None:
    """Lane r puts its tile in the mailbox of block r."""
    mail, lane = mailbox(spec), cute.arch.lane_idx()
    if spec.cluster == 1:
        ptx.store(mail.tile, *words(tile), where=lane == 0)
        ptx.arrive(mail.full, lane == 0)
    else:
        there, full = (ptx.in_block(address, lane & 1) for address in (mail.tile, mail.full))
        ptx.send_in_cluster(there, full, words(tile), lane < 2)


def collect(spec: GemmSpec, phase: Int32) -> Tile:
    mail = mailbox(spec)
    ptx.wait(mail.full, phase)
    return read_tile(mail.tile)


def ask_for_next(spec: GemmSpec, one_lane: Any) -> None:
    """One arrival from this loader warp, which has read its mailbox, at the scheduler."""
    mail = mailbox(spec)
    if spec.cluster == 1:
        ptx.arrive(mail.empty, one_lane)
    else:
        ptx.arrive_in_cluster(ptx.in_block(mail.empty, 0), one_lane)
