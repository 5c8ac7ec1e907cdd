"""The warps that fill the stages: one for weights and two for tokens.

Scales come by `cp.async`, which takes any strides and any first row, unlike TMA. Whatever lies
beyond the end of K arrives as zeros, scales included, and so adds nothing.
"""

from typing import Any

import cutlass
from cutlass import Constexpr, Int32, Int64, cute, select_

from moefp8.constants import SCALE_BLOCK, blocks, ceil_div
from moefp8.kernels.arguments import MASKED, Matrix, Problem
from moefp8.kernels.device import pipeline, ptx
from moefp8.kernels.device.pipeline import Stage, Tile
from moefp8.kernels.protocol import LOOKAHEAD, TOKEN_WARPS, weight_scale_lanes
from moefp8.kernels.spec import MMA_ROWS, WARP, GemmSpec
from moefp8.kernels.tiles import SHARED_ACTIVATIONS, SHARED_WEIGHTS

TOKEN_THREADS = TOKEN_WARPS * WARP
CHUNK = 16  # bytes that one thread gathers at a time; also the unit of the swizzle
CHUNKS = SCALE_BLOCK // CHUNK
PREFETCH = 2048  # bytes for each lane: over the grid, what memory delivers while the sort runs


def steps(spec: GemmSpec, problem: Any) -> Int32:
    """Stages in one tile."""
    return ceil_div(problem.k, SCALE_BLOCK * spec.depth)


def _when_to_ask(count: Int32) -> Int32:
    """The step at which this lane asks for the next tile. Only one lane ever does."""
    step = select_(cute.arch.lane_idx() == 0, cutlass.max(count - LOOKAHEAD, 0), Int32(-1))
    return ptx.pinned(step)


def _within_k(spec: GemmSpec, problem: Any, step: Int32, d: Any) -> Any:
    return spec.depth == 1 or step * spec.depth + d < blocks(problem.k)


def group_of(problem: Any, tile: Tile) -> Int32:
    """Which matrix of tokens, and of the result, a tile is in."""
    return select_(problem.layout == MASKED, tile.expert, Int32(0))


def weight_box(spec: GemmSpec) -> tuple[int, ...]:
    """In [K, row, gate or up, expert]. A SwiGLU box is 64 gate rows and then their 64 up rows."""
    if spec.swiglu:
        return SCALE_BLOCK, MMA_ROWS, 2, 1
    return SCALE_BLOCK, min(spec.tile_n, SCALE_BLOCK), 1, 1


def token_box(spec: GemmSpec) -> tuple[int, ...]:
    """In [K, row, group]."""
    return SCALE_BLOCK, min(spec.tile_m, MMA_ROWS), 1


@cute.jit
def _load_box(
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
    if cutlass.const_expr(spec.cluster == 1):
        ptx.tma_load(target, full, tensor_map, at, policy, both=False)
    elif shared:
        if (turn & 1) == cute.arch.block_idx_in_cluster():
            ptx.tma_load(target, full, tensor_map, at, policy, both=True)
    else:
        ptx.tma_load(target, full, tensor_map, at, policy, both=False)


@cute.jit
def prefetch_weights(spec: Constexpr[GemmSpec], problem: Problem, b: Matrix) -> None:
    """While the sort still runs, start to bring weights that are sure to be needed into L2."""
    if problem.sure_count > 0:
        block = cute.arch.block_idx()[0]
        expert = ptx.load(problem.sure_experts + block % problem.sure_count * problem.id_bytes)
        start = (block // problem.sure_count * WARP + cute.arch.lane_idx()) * PREFETCH
        size = (problem.n * (spec.tile_n // spec.columns) - 1) * b.row_stride
        exists = (expert >= 0) & (expert < problem.experts) & (start + PREFETCH <= size)
        ptx.prefetch(b.address + expert * b.group_stride + start, PREFETCH, exists)


@cute.jit
def load_weights(spec: Constexpr[GemmSpec], problem: Problem, b: Matrix, b_map: Int64) -> None:
    lane = cute.arch.lane_idx()
    copies_scale = lane < weight_scale_lanes(spec)
    policy = select_(problem.streamed != 0, Int64(ptx.EVICT_FIRST), Int64(ptx.EVICT_NORMAL))
    _, box_rows, halves, _ = weight_box(spec)
    boxes = spec.tile_n // (box_rows * halves)
    count = steps(spec, problem)
    asking = _when_to_ask(count)
    ptx.prefetch_map(b_map)
    if problem.early == 0:
        cute.arch.griddepcontrol_wait()

    index, phase, mail_phase = Int32(0), Int32(1), Int32(0)
    tile = pipeline.collect(spec, mail_phase)
    while tile.expert >= 0:
        # Even lanes copy the scale of the tile's first 128 rows; odd lanes that of the rest.
        n_blocks = blocks(problem.n)
        scale_row = tile.column // SCALE_BLOCK + lane % 2 * (n_blocks if spec.swiglu else 1)
        has_row = scale_row < n_blocks * halves
        scales = b.scales + tile.expert * b.scale_group_stride + scale_row * b.scale_row_stride
        scales += lane // 2 * b.scale_block_stride
        for step in cutlass.range(count, unroll=1):
            pipeline.ask_for_next(spec, step == asking)
            stage = pipeline.stage(spec, index)
            ptx.wait(stage.empty, phase)
            with cute.arch.elect_one():
                ptx.store(stage.tile, *pipeline.words(tile), where=step == 0)
                ptx.arrive_expecting(stage.full, spec.depth * spec.tile_n * SCALE_BLOCK)
                for i in cutlass.range_constexpr(spec.depth * boxes):
                    k = (step * spec.depth + i // boxes) * SCALE_BLOCK
                    at = (k, tile.column + i % boxes * box_rows, Int32(0), tile.expert)
                    target = stage.weights + i * box_rows * halves * SCALE_BLOCK
                    shared = tile.shared == SHARED_WEIGHTS
                    _load_box(spec, target, stage.full, b_map, at, policy, shared, step + i)
            real = has_row & _within_k(spec, problem, step, lane // 2)
            ptx.copy(stage.weight_scales + lane * 4, scales, 4, real, where=copies_scale)
            scales = ptx.stepped(scales, spec.depth * b.scale_block_stride)
            ptx.arrive_after_copies(stage.full, copies_scale)
            index, phase = pipeline.advance(spec, index, phase)
        mail_phase ^= 1
        tile = pipeline.collect(spec, mail_phase)

    last = pipeline.stage(spec, index)
    ptx.wait(last.empty, phase)
    ptx.store(last.tile, *pipeline.words(tile), where=lane == 0)
    ptx.arrive(last.full, lane == 0)
    ptx.arrive(last.full, copies_scale)


@cute.jit
def load_tokens(
    spec: Constexpr[GemmSpec], problem: Problem, a: Matrix, a_map: Any, warp: Int32
) -> None:
    lane = cute.arch.lane_idx()
    thread = warp * WARP + lane
    count = steps(spec, problem)
    asking = _when_to_ask(count)
    if cutlass.const_expr(not spec.gather):
        ptx.prefetch_map(a_map)
    # Every result depends on these warps, so nothing is written before the previous kernel has
    # ended. And the next kernel, which starts only now, may rely on all before this one.
    cute.arch.griddepcontrol_wait()
    cute.arch.griddepcontrol_launch_dependents()

    index, phase, mail_phase = Int32(0), Int32(1), Int32(0)
    tile = pipeline.collect(spec, mail_phase)
    while tile.expert >= 0:
        scales = _scale_rows(spec, problem, a, tile, thread)
        offsets = _gathered_rows(spec, problem, a, tile, thread)
        for step in cutlass.range(count, unroll=1):
            pipeline.ask_for_next(spec, step == asking)
            stage = pipeline.stage(spec, index)
            ptx.wait(stage.empty, phase)
            if cutlass.const_expr(spec.gather):
                _gather(spec, problem, a, tile, stage, step, thread, offsets)
            elif warp == 0:
                with cute.arch.elect_one():
                    _load_token_boxes(spec, problem, a_map, tile, stage, step)
            _copy_token_scales(spec, problem, a, tile, stage, step, thread, scales)
            ptx.arrive_after_copies(stage.full)
            index, phase = pipeline.advance(spec, index, phase)
        mail_phase ^= 1
        tile = pipeline.collect(spec, mail_phase)

    last = pipeline.stage(spec, index)
    ptx.wait(last.empty, phase)
    ptx.arrive(last.full)
    if cutlass.const_expr(not spec.gather):
        ptx.arrive(last.full, thread == 0)


@cute.jit
def _load_token_boxes(
    spec: Constexpr[GemmSpec], problem: Problem, a_map: Int64, tile: Tile, stage: Stage, step: Int32
) -> None:
    """A box may run into the next expert's rows. That is harmless: they are never stored."""
    box_rows = token_box(spec)[1]
    boxes = spec.tile_m // box_rows
    needed = ceil_div(tile.rows, box_rows)
    ptx.arrive_expecting(stage.full, needed * spec.depth * box_rows * SCALE_BLOCK)
    for i in cutlass.range_constexpr(spec.depth * boxes):
        if i % boxes < needed:
            k = (step * spec.depth + i // boxes) * SCALE_BLOCK
            at = (k, tile.row + i % boxes * box_rows, group_of(problem, tile))
            target = stage.tokens + i * box_rows * SCALE_BLOCK
            shared = tile.shared == SHARED_ACTIVATIONS
            policy = Int64(ptx.EVICT_NORMAL)
            _load_box(spec, target, stage.full, a_map, at, policy, shared, step + i)


def _token(spec: GemmSpec, problem: Any, tile: Tile, row: Int32) -> Int32:
    """Where a row of the tile comes from."""
    if spec.gather:
        return ptx.load(problem.source + Int64(tile.row + row) * 4, where=row < tile.rows)
    return tile.row + row


def _scale_rows(spec: GemmSpec, problem: Any, a: Any, tile: Tile, thread: Int32) -> Any:
    """The addresses of the scales that this thread copies into a tile's first stage."""
    first = a.scales + group_of(problem, tile) * a.scale_group_stride
    addresses = cute.make_rmem_tensor(ceil_div(spec.depth * spec.tile_m, TOKEN_THREADS), Int64)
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
    total = spec.depth * spec.tile_m
    for turn in range(cute.size(addresses)):
        i = thread + turn * TOKEN_THREADS
        real = (i % spec.tile_m < tile.rows) & _within_k(spec, problem, step, i // spec.tile_m)
        inside = i < total if total % TOKEN_THREADS else None
        ptx.copy(stage.token_scales + i * 4, addresses[turn], 4, real, where=inside)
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
    per_box = token_box(spec)[1] // stride
    for d in cutlass.range_constexpr(spec.depth):
        k = (step * spec.depth + d) * SCALE_BLOCK + chunk * CHUNK
        rows_left = select_(k < problem.k, tile.rows - row, Int32(0))
        target = stage.tokens + (d * spec.tile_m + row) * SCALE_BLOCK + (chunk ^ row) * CHUNK
        column = a.address + k
        for first in cutlass.range_constexpr(0, len(offsets), per_box):
            if first * stride < tile.rows:
                for i in cutlass.range_constexpr(first, first + per_box):
                    source = ptx.offset(column, offsets[i])
                    ptx.copy(
                        target + i * stride * SCALE_BLOCK, source, CHUNK, i * stride < rows_left
                    )
