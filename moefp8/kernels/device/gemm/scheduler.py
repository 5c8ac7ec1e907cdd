"""The scheduler warp: it turns item numbers into tiles, from sizes that it reads on the device.

Each cluster starts on the item with its own number. After that it takes items from a counter,
which balances tiles of unequal cost and keeps neighbouring tiles close in time, and so in L2.
Without a counter, items go round robin.
"""

from typing import Any

import cutlass
from cutlass import Constexpr, Int32, Int64, Uint32, cute, select_

from moefp8.kernels.config import tiles
from moefp8.kernels.config.arguments import CONTIGUOUS, DENSE, LABELLED, Problem
from moefp8.kernels.config.spec import WARP, GemmSpec
from moefp8.kernels.device.gemm import pipeline
from moefp8.kernels.device.gemm.pipeline import Tile
from moefp8.kernels.device.isa import ptx
from moefp8.kernels.device.isa.numerics import count_lanes, running_sum

EXPERTS_PER_LANE = 8


def is_one_row(spec: GemmSpec, problem: Any) -> Any:
    """A dense GEMM with one row of tiles is over in microseconds, and needs no scheduler."""
    if spec.cluster > 1 or spec.gather or not spec.swapped:
        return False
    return (problem.layout == DENSE) & (problem.m <= spec.tile_m)


@cute.jit
def next_tile(spec: Constexpr[GemmSpec], problem: Problem, turn: Int32) -> Tile:
    """For a loader warp: its block's tile number `turn`."""
    column = (cute.arch.block_idx()[0] + turn * problem.blocks) * spec.columns
    expert = select_(column < problem.n, Int32(0), Int32(-1))
    tile = Tile(expert, Int32(0), column, problem.m, Int32(tiles.ALONE))
    if not is_one_row(spec, problem):
        tile = pipeline.collect(spec, turn & 1)
    return tile


@cute.jit
def schedule(spec: Constexpr[GemmSpec], problem: Problem) -> None:
    if not is_one_row(spec, problem):
        _post_tiles(spec, problem)


@cute.jit
def _post_tiles(spec: Constexpr[GemmSpec], problem: Problem) -> None:
    if (problem.early == 0) & ((problem.layout != DENSE) | (problem.counter != 0)):
        ptx.wait_for_previous_kernel()
    elif problem.early != 0:
        ptx.see_finished_kernels()  # the sizes come from the sort
    item = cute.arch.block_idx()[0] // spec.cluster
    if cutlass.const_expr(spec.banded):
        _walk_bands(spec, problem, item)
    elif (problem.layout == DENSE) | (problem.layout == LABELLED):
        _walk_rows(spec, problem, item)
    else:
        _walk_experts(spec, problem, Int32(0), item, Int32(0), Int32(0))
    pipeline.post(spec, Tile(Int32(-1), Int32(0), Int32(0), Int32(0), Int32(0)))


@cute.jit
def _walk_rows(spec: Constexpr[GemmSpec], problem: Problem, item: Int32) -> None:
    """All rows form one grid of tiles."""
    phase = Int32(0)
    while item < _items(spec, problem, problem.m):
        tile = _tile(spec, problem, Int32(0), Int32(0), problem.m, item)
        if cutlass.const_expr(spec.takes_labels):  # noqa: SIM102
            if problem.layout == LABELLED:
                tile = _apply_labels(spec, problem, tile)
        if count_lanes(tile.rows > 0) > 0:
            phase = _hand_over(spec, tile, phase)
        item = _next_item(spec, problem, item)


@cute.jit
def _walk_bands(spec: Constexpr[GemmSpec], problem: Problem, item: Int32) -> None:
    """Each band is a GEMM of its own over all experts, whose items follow the band's before it."""
    passed, phase, width = Int32(0), Int32(0), Int32(1) << problem.band_shift
    for first in cutlass.range(0, problem.n, width, unroll=1):
        band = _narrowed(problem, cutlass.min(width, problem.n - first))
        item, passed, phase = _walk_experts(spec, band, first, item, passed, phase)


@cute.jit
def _walk_experts(
    spec: Constexpr[GemmSpec],
    problem: Problem,
    first_column: Int32,
    item: Int32,
    passed: Int32,
    phase: Int32,
) -> tuple[Int32, Int32, Int32]:
    """Items only rise, so the warp slides a window over the experts, and searches it twice."""
    lane, window = cute.arch.lane_idx(), Int32(0)
    while window < problem.experts:
        own = Int32(0)
        for i in cutlass.range_constexpr(EXPERTS_PER_LANE):
            rows = _span(problem, window + lane * EXPERTS_PER_LANE + i)[1]
            own += _items(spec, problem, rows)
        lane_end = passed + running_sum(own)
        passed = cute.arch.shuffle_sync(lane_end, WARP - 1)
        while item < passed:
            # A banded GEMM has short tiles, so the next ticket travels during the search.
            early = _ticket(problem) if cutlass.const_expr(spec.banded) else None
            owner = count_lanes(lane_end <= item)
            rest = item - cute.arch.shuffle_sync(lane_end - own, owner)
            first_expert = window + owner * EXPERTS_PER_LANE
            start, rows = _span(problem, first_expert + lane % EXPERTS_PER_LANE)
            count = _items(spec, problem, rows)
            end = running_sum(count, EXPERTS_PER_LANE)
            which = count_lanes((lane < EXPERTS_PER_LANE) & (end <= rest))
            start = cute.arch.shuffle_sync(start, which)
            rows = cute.arch.shuffle_sync(rows, which)
            rest -= cute.arch.shuffle_sync(end - count, which)
            tile = _tile(spec, problem, first_expert + which, start, rows, rest)
            phase = _hand_over(spec, _moved(tile, first_column), phase)
            item = _next_item(spec, problem, item, early)
        window += WARP * EXPERTS_PER_LANE
    return item, passed, phase


def _narrowed(problem: Any, n: Int32) -> Any:
    return problem._replace(n=n)


def _moved(tile: Tile, columns: Int32) -> Tile:
    return tile._replace(column=tile.column + columns)


def _span(problem: Any, expert: Int32) -> tuple[Int32, Int32]:
    """An expert's first row and row count, forced inside the tensor."""
    exists = expert < problem.experts
    entry = problem.sizes + Int64(expert) * 4
    follows = exists & (expert > 0) & (problem.layout == CONTIGUOUS)
    start, end = ptx.load(entry - 4, where=follows), ptx.load(entry, where=exists)
    start = cutlass.min(cutlass.max(start, 0), problem.m)
    return start, cutlass.min(cutlass.max(end, start), problem.m) - start


def _items(spec: GemmSpec, problem: Any, rows: Int32) -> Int32:
    """Unsigned here and below, because dividing signed integers takes more steps."""
    return Int32(tiles.items(spec, Uint32(rows), Uint32(problem.n)))


def _tile(spec: GemmSpec, problem: Any, expert: Any, start: Any, rows: Any, item: Any) -> Tile:
    """Even lanes get the tile of the cluster's first block, and odd lanes that of the second."""
    rank = cute.arch.lane_idx() & (spec.cluster - 1)
    place = tiles.place(spec, *map(Uint32, (rows, problem.n, item, rank)))
    row, rows, column, shared = map(Int32, place)
    return Tile(expert, start + row, column, rows, shared)


def _apply_labels(spec: GemmSpec, problem: Any, tile: Tile) -> Tile:
    """A tile belongs to the expert of its first row, and has the rows that carry that label."""
    lane = cute.arch.lane_idx()
    found = []
    for rank in range(spec.cluster):
        row, rows = (cute.arch.shuffle_sync(value, rank) for value in (tile.row, tile.rows))
        places = [i + lane for i in range(0, spec.tile_m, WARP)]
        labels = [ptx.load(problem.sizes + Int64(row + i) * 4, where=i < rows) for i in places]
        expert = cute.arch.shuffle_sync(labels[0], 0)
        known = (expert >= 0) & (expert < problem.experts)
        pairs = zip(places, labels, strict=True)
        count = sum(count_lanes(known & (i < rows) & (label == expert)) for i, label in pairs)
        found.append((select_(known, expert, Int32(0)), count))
    expert, rows = (select_(lane % 2 == 0, *both) for both in zip(found[0], found[-1], strict=True))
    shared = select_(found[0][0] == found[-1][0], tile.shared, Int32(tiles.ALONE))
    return Tile(expert, tile.row, tile.column, rows, shared)


def _hand_over(spec: GemmSpec, tile: Tile, phase: Int32) -> Int32:
    pipeline.post(spec, tile)
    ptx.wait(pipeline.mailbox(spec).empty, phase)
    return phase ^ 1


def _ticket(problem: Any) -> Int32:
    draws = (problem.counter != 0) & (cute.arch.lane_idx() == 0)
    return ptx.fetch_and_increment(problem.counter, draws)


def _next_item(spec: GemmSpec, problem: Any, item: Int32, ticket: Any = None) -> Int32:
    counted, ticket = problem.counter != 0, _ticket(problem) if ticket is None else ticket
    return (
        select_(counted, cute.arch.shuffle_sync(ticket, 0), item) + problem.blocks // spec.cluster
    )
