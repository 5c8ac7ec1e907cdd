"""The two warps that fill the stages with tokens: in boxes, or gathered row by row."""

from typing import Any

import cutlass
from cutlass import Constexpr, Int32, Int64, cute, select_

from moefp8.core.constants import ceil_div
from moefp8.kernels.config.arguments import Matrix, Problem
from moefp8.kernels.config.protocol import TOKEN_WARPS, tokens_by_tma
from moefp8.kernels.config.spec import MMA_ROWS, WARP, GemmSpec
from moefp8.kernels.config.staging import ROW_BYTES
from moefp8.kernels.config.tiles import SHARED_ACTIVATIONS
from moefp8.kernels.device.gemm import pipeline, relay, scheduler
from moefp8.kernels.device.gemm.loaders import (
    copy_box,
    group_of,
    load_box,
    steps,
    token_width,
    when_to_ask,
    within_k,
)
from moefp8.kernels.device.gemm.pipeline import Stage, Tile
from moefp8.kernels.device.isa import ptx
from moefp8.kernels.device.isa.mma import CHUNK, CHUNKS

TOKEN_THREADS = TOKEN_WARPS * WARP


def token_box(spec: GemmSpec) -> tuple[int, ...]:
    """In [K, row, group]."""
    return ROW_BYTES, min(spec.held_tokens, MMA_ROWS), 1


@cute.jit
def load_tokens(
    spec: Constexpr[GemmSpec], problem: Problem, a: Matrix, a_map: Any, warp: Int32
) -> None:
    lane = cute.arch.lane_idx()
    thread = warp * WARP + lane
    count = steps(spec, problem)
    asking = when_to_ask(count)
    relay.wait_at_start(spec, problem)

    index, phase, turn = Int32(0), Int32(1), Int32(0)
    tile = scheduler.next_tile(spec, problem, turn)
    relay.wait_for(spec, problem, Int32(0), tile.expert)
    while tile.expert >= 0:
        scales = _scale_rows(spec, problem, a, tile, thread)
        offsets = _gathered_rows(spec, problem, a, tile, thread)
        for step in cutlass.range(count, unroll=1):
            pipeline.ask_for_next(spec, step == asking)
            stage = pipeline.stage(spec, index)
            ptx.wait(stage.empty, phase)
            if cutlass.const_expr(spec.gather):
                _gather(spec, problem, a, tile, stage, step, thread, offsets)
            elif cutlass.const_expr(spec.loop == "portable"):
                _copy_tokens(spec, problem, a, tile, stage, step, thread)
            elif warp == 0:
                with cute.arch.elect_one():
                    _load_token_boxes(spec, problem, a_map, tile, stage, step)
            _copy_token_scales(spec, problem, a, tile, stage, step, thread, scales)
            ptx.arrive_after_copies(stage.full)
            index, phase = pipeline.advance(spec, index, phase)
        turn, before = turn + 1, tile.expert
        tile = scheduler.next_tile(spec, problem, turn)
        relay.wait_for(spec, problem, before, tile.expert)

    last = pipeline.stage(spec, index)
    ptx.wait(last.empty, phase)
    ptx.arrive(last.full)
    if cutlass.const_expr(tokens_by_tma(spec)):
        ptx.arrive(last.full, thread == 0)


@cute.jit
def _load_token_boxes(
    spec: Constexpr[GemmSpec], problem: Problem, a_map: Int64, tile: Tile, stage: Stage, step: Int32
) -> None:
    """A box may run into the next expert's rows. That is harmless: they are never stored."""
    box_rows = token_box(spec)[1]
    boxes = spec.held_tokens // box_rows
    if cutlass.const_expr(spec.collective):  # each block loads its half, real or not
        first = tile.row + cute.arch.block_idx_in_cluster() * spec.held_tokens
        tile = Tile(tile.expert, first, tile.column, Int32(spec.held_tokens), tile.shared)
    needed = ceil_div(tile.rows, box_rows)
    ptx.arrive_expecting(stage.full, needed * spec.token_rows * box_rows * ROW_BYTES)
    for i in cutlass.range_constexpr(spec.token_rows * boxes):
        if i % boxes < needed:
            k = (step * spec.token_rows + i // boxes) * ROW_BYTES
            at = (k, tile.row + i % boxes * box_rows, group_of(problem, tile))
            target = stage.tokens + i * box_rows * ROW_BYTES
            shared = tile.shared == SHARED_ACTIVATIONS
            policy = Int64(ptx.EVICT_NORMAL)
            load_box(spec, target, stage.full, a_map, at, policy, shared, step + i)


def _copy_tokens(
    spec: GemmSpec, problem: Any, a: Any, tile: Tile, stage: Stage, step: Int32, thread: Int32
) -> None:
    """The arrival that follows the scales' copies covers these too."""
    first = a.address + group_of(problem, tile) * a.group_stride + tile.row * a.row_stride
    for d in range(spec.token_rows):
        k = (step * spec.token_rows + d) * ROW_BYTES
        target, real = (
            stage.tokens + d * spec.tile_m * ROW_BYTES,
            (tile.rows, token_width(spec, problem) - k),
        )
        copy_box(target, first + k, a.row_stride, spec.tile_m, real, thread, TOKEN_THREADS)


def _token(spec: GemmSpec, problem: Any, tile: Tile, row: Int32) -> Int32:
    """Where a row of the tile comes from."""
    if spec.gather:
        return ptx.load(problem.source + Int64(tile.row + row) * 4, where=row < tile.rows)
    return tile.row + row


def _scale_rows(spec: GemmSpec, problem: Any, a: Any, tile: Tile, thread: Int32) -> Any:
    """The addresses of the scales that this thread copies into a tile's first stage."""
    if not spec.scaled_tokens:
        return None
    first = a.scales + group_of(problem, tile) * a.scale_group_stride
    addresses = cute.make_rmem_tensor(ceil_div(spec.scaled_tokens, TOKEN_THREADS), Int64)
    for turn in range(cute.size(addresses)):
        i = thread + turn * TOKEN_THREADS
        token = _token(spec, problem, tile, i % spec.tile_m)
        addresses[turn] = (
            first + token * a.scale_row_stride + i // spec.tile_m * a.scale_block_stride
        )
    return addresses


def _copy_token_scales(
    spec: GemmSpec,
    problem: Any,
    a: Any,
    tile: Tile,
    stage: Stage,
    step: Int32,
    thread: Int32,
    addresses: Any,
) -> None:
    total = spec.scaled_tokens
    for turn in range(ceil_div(total, TOKEN_THREADS)):
        i = thread + turn * TOKEN_THREADS
        real = (i % spec.tile_m < tile.rows) & within_k(spec, problem, step, i // spec.tile_m)
        inside = i < total if total % TOKEN_THREADS else None
        target = stage.token_scales + spec.scale_slot(i) * 4
        ptx.copy(target, addresses[turn], 4, real, where=inside)
        addresses[turn] = ptx.stepped(addresses[turn], spec.depth * a.scale_block_stride)


def _gathered_rows(spec: GemmSpec, problem: Any, a: Any, tile: Tile, thread: Int32) -> list[Int32]:
    """The offsets of the rows that this thread gathers a chunk of: every eighth of the tile."""
    rows = range(0, spec.tile_m * spec.gather, TOKEN_THREADS // CHUNKS)
    return [
        _token(spec, problem, tile, row + thread // CHUNKS) * Int32(a.row_stride) for row in rows
    ]


@cute.jit
def _gather(
    spec: Constexpr[GemmSpec],
    problem: Problem,
    a: Matrix,
    tile: Tile,
    stage: Stage,
    step: Int32,
    thread: Int32,
    offsets: list,
) -> None:
    """The rows must be padded with zeros to whole chunks.

    As in CUTLASS's `cp.async` main loops, the barrier alone orders these copies before the WGMMAs.
    """
    row, chunk = thread // CHUNKS, thread % CHUNKS
    stride = TOKEN_THREADS // CHUNKS
    together = (spec.widths.step if spec.swapped else MMA_ROWS) // stride  # as a product takes them
    start = step * spec.token_rows * ROW_BYTES + chunk * CHUNK
    target, column = stage.tokens + row * ROW_BYTES + (chunk ^ row) * CHUNK, a.address + start
    for first in cutlass.range_constexpr(0, len(offsets), together):
        if first == 0 or first * stride < tile.rows:
            for i in cutlass.range_constexpr(first, first + together):
                source = ptx.offset(column, offsets[i])
                for d in cutlass.range_constexpr(spec.token_rows):
                    inside = start + d * ROW_BYTES < token_width(spec, problem)
                    real = i * stride < select_(inside, tile.rows - row, Int32(0))
                    place = target + (d * spec.tile_m + i * stride) * ROW_BYTES
                    ptx.copy(place, source + d * ROW_BYTES, CHUNK, real)
