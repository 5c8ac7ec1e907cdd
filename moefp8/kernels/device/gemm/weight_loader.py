"""The warp that fills the stages with weights, and tells the math warps which tile they are in."""

from typing import Any

import cutlass
from cutlass import Constexpr, Int32, Int64, Uint32, cute, select_

from moefp8.core.constants import SCALE_BLOCK, blocks
from moefp8.kernels.config.arguments import BY_LOADER, Problem
from moefp8.kernels.config.protocol import weight_copy_lanes, weight_scale_lanes
from moefp8.kernels.config.spec import BOX_ROWS, MMA_ROWS, WARP, GemmSpec
from moefp8.kernels.config.staging import ROW_BYTES, STEP, Plane
from moefp8.kernels.config.tiles import SHARED_WEIGHTS
from moefp8.kernels.device import formats
from moefp8.kernels.device.gemm import pipeline, scheduler
from moefp8.kernels.device.gemm.loaders import copy_box, load_box, steps, when_to_ask, within_k
from moefp8.kernels.device.gemm.pipeline import Stage, Tile
from moefp8.kernels.device.isa import ptx
from moefp8.kernels.device.isa.mma import CHUNK, swizzled


def weight_box(spec: GemmSpec) -> tuple[int, ...]:
    """In [K, row, gate or up, expert]. A gated box is 64 gate rows and then their 64 up rows."""
    if spec.gated:
        return spec.weight_row_bytes, MMA_ROWS, 2, 1
    return spec.weight_row_bytes, min(spec.tile_n, BOX_ROWS), 1, 1


def plane_box(spec: GemmSpec, b: Any, plane: Plane) -> tuple[Any, ...]:
    """For a box of weights: [row, gate or up, entry, expert]."""
    return *weight_box(spec)[1:3], plane.entries * spec.depth >> formats.shift(spec, b), 1


@cute.jit
def prefetch_weights(spec: Constexpr[GemmSpec], problem: Problem, b: Any) -> None:
    """While no tokens have come, bring weights that are sure to be needed into L2.

    The gate/up GEMM does so during the sort. The down GEMM's stages fill while the gate/up GEMM
    still has use for memory, so it waits for that one's end. A stale id costs only its prefetch.
    """
    if problem.sure_bytes > 0:
        if problem.early != 0:
            ptx.wait_for_previous_kernel()
        block = cute.arch.block_idx()[0]
        expert = ptx.load(problem.sure_experts + block % problem.sure_count * problem.id_bytes)
        start = (block // problem.sure_count * WARP + cute.arch.lane_idx()) * problem.sure_bytes
        size = (problem.n * (spec.tile_n // spec.columns) - 1) * b.row_stride
        exists = (expert >= 0) & (expert < problem.experts) & (start + problem.sure_bytes <= size)
        ptx.prefetch(b.address + expert * b.group_stride + start, problem.sure_bytes, exists)


def prefetch_first_tile(spec: GemmSpec, problem: Any, b: Any, thread: Int32) -> None:
    """A line for each thread, so that memory is busy while the pipeline starts.

    The previous kernel may still write the weights. That is safe, because L2 sees its writes.
    """
    row = cute.arch.block_idx()[0] * spec.tile_n + (thread & (spec.tile_n - 1))
    k = Int32(Uint32(thread) // spec.tile_n) * ROW_BYTES
    exists = scheduler.is_one_row(spec, problem) & (row < problem.n) & (k < problem.k)
    ptx.prefetch_line(b.address + row * b.row_stride + k, exists)


def _weight_boxes(spec: GemmSpec, tile: Tile, step: Any) -> list[tuple]:
    """Where a stage's boxes start, in the order that they lie in it."""
    _, rows, halves, _ = weight_box(spec)
    return [
        ((step * spec.depth + d) * spec.weight_row_bytes, tile.column + row, Int32(0), tile.expert)
        for d in range(spec.depth)
        for row in range(0, spec.tile_n // halves, rows)
    ]


def _weight_scales(spec: GemmSpec, problem: Any, b: Any, tile: Tile) -> tuple[Int64, Any]:
    """The address of this lane's scale in a tile's first stage, and whether it has such a row.

    Even lanes copy the scale of the tile's first 128 rows; odd lanes that of the rest.
    """
    lane, n_blocks = cute.arch.lane_idx(), Int32(blocks(Uint32(problem.n)))
    row = Int32(Uint32(tile.column) // SCALE_BLOCK) + lane % 2 * (n_blocks if spec.gated else 1)
    address = b.scales + tile.expert * b.scale_group_stride + row * b.scale_row_stride
    return address + lane // 2 * b.scale_block_stride, row < n_blocks * (1 + spec.gated)


def _load_weight_boxes(
    spec: GemmSpec, b: Any, maps: tuple, tile: Tile, stage: Stage, step: Int32, policy: Int64
) -> None:
    boxes = _weight_boxes(spec, tile, step)
    size = spec.operands.tokens
    ptx.store(stage.tile, *pipeline.words(tile), where=step == 0)
    ptx.arrive_expecting(stage.full, size + formats.plane_bytes(spec, b, spec.depth * spec.tile_n))
    across = len(boxes) // spec.depth
    # Memory is faster when the pieces of a row are asked for together.
    for i in sorted(range(len(boxes)), key=lambda i: i % across):
        target, shared = stage.weights + i * (size // len(boxes)), tile.shared == SHARED_WEIGHTS
        load_box(spec, target, stage.full, maps[0], boxes[i], policy, shared, step + i)
    for index, plane in enumerate(spec.staging.planes):
        entries = plane.entries * spec.depth
        for i, (_, row, half, expert) in enumerate(boxes[:across]):
            target = pipeline.plane(spec, stage, index)
            target += i * (entries * plane.size * spec.tile_n // across)
            # Under a policy of their own, they would fill L2, and push out weights not yet used.
            at = row, half, step * (entries >> formats.shift(spec, b)), expert
            ptx.tma_load(target, stage.full, maps[1 + index], at, policy, both=False)


def _copy_weights(
    spec: GemmSpec, problem: Any, b: Any, tile: Tile, stage: Stage, step: Int32
) -> None:
    lane, (_, rows, halves, _) = cute.arch.lane_idx(), weight_box(spec)
    ptx.store(stage.tile, *pipeline.words(tile), where=(step == 0) & (lane == 0))
    ptx.arrive(stage.full, lane == 0)
    if spec.expands:
        for d in range(spec.depth):
            _copy_codes(spec, problem, b, tile, stage, step, d)
        for index in range(len(spec.staging.planes)):
            _copy_plane(spec, problem, b, tile, stage, step, index)
        return
    for i, (k, row, _, expert) in enumerate(_weight_boxes(spec, tile, step)):
        for half in range(halves):
            source = b.address + expert * b.group_stride + k
            source += (Int64(row) + half * problem.n) * b.row_stride
            target = stage.weights + (i * halves + half) * rows * ROW_BYTES
            real = problem.n - row, problem.k - k
            copy_box(target, source, b.row_stride, rows, real, lane, WARP)


def _origin(spec: GemmSpec, row: Any) -> tuple[Any, Any]:
    """Of a stage's row: its column in the tile, and 1 if it is an up row beside a gate."""
    if spec.gated:
        return row // BOX_ROWS * MMA_ROWS + row % MMA_ROWS, row // MMA_ROWS % 2
    return row, 0


def _lane_in(chunks: int) -> tuple[Int32, Int32]:
    """This lane's row and chunk, among rows of so many: a power of two."""
    return cute.arch.lane_idx() >> chunks.bit_length() - 1, cute.arch.lane_idx() & chunks - 1


def _place(spec: GemmSpec, row: Any, chunk: Any) -> Int32:
    width = spec.weight_row_bytes
    return swizzled(row, chunk) if width == ROW_BYTES else row * width + chunk * CHUNK


@cute.jit
def _copy_codes(
    spec: Constexpr[GemmSpec],
    problem: Problem,
    b: Any,
    tile: Tile,
    stage: Stage,
    step: Int32,
    d: Constexpr[int],
) -> None:
    """Expanding leaves few issue slots, so only a tile at an edge asks which rows are real."""
    width, chunks = spec.weight_row_bytes, spec.weight_row_bytes // CHUNK
    (row, chunk), at_once = _lane_in(chunks), WARP // chunks
    k = (step * spec.depth + d) * width
    left = (problem.k >> (spec.staging.bits == 4)) - k
    target = stage.weights + d * spec.tile_n * width
    source = b.address + tile.expert * b.group_stride + (tile.column + row) * b.row_stride
    source += k + chunk * CHUNK
    up = problem.n * b.row_stride
    if (tile.column + spec.columns <= problem.n) & (left >= width) & (b.row_stride < 2**31):
        starts = source, source + up
        for first in cutlass.range_constexpr(0, spec.tile_n, at_once):
            column, half = _origin(spec, first)
            place = target + _place(spec, row + first % 8, chunk) + first // 8 * 8 * width
            ptx.copy_chunk(place, ptx.offset(starts[half], Int32(b.row_stride), column))
    else:
        size = cutlass.min(cutlass.max(left - chunk * CHUNK, 0), CHUNK)
        for later in cutlass.range(0, spec.tile_n, at_once, unroll=2):
            across, is_up = _origin(spec, later)
            real = select_(tile.column + row + across < problem.n, size, Int32(0))
            address = source + across * b.row_stride + is_up * up
            ptx.copy_chunk(target + _place(spec, row + later, chunk), address, real)


def _copy_plane(
    spec: GemmSpec, problem: Any, b: Any, tile: Tile, stage: Stage, step: Int32, index: int
) -> None:
    """As TMA would lay it out. A format's widths are such that no chunk is partly real."""
    (size, entries), box = spec.staging.planes[index], min(spec.tile_n, BOX_ROWS)
    chunks, shift = spec.tile_n * size // CHUNK, formats.shift(spec, b)
    own, chunk = _lane_in(chunks)
    row = chunk * (CHUNK // size)
    column, half = _origin(spec, row)
    address, stride, group_stride = formats.plane_of(b, index)
    count, total = entries * spec.depth >> shift, problem.k // (STEP // entries) >> shift
    source = address + tile.expert * group_stride + (step * count + own) * stride
    source += Int64(half * problem.n + tile.column + column) * size
    within = (row // box * spec.depth * entries + own) * box + row % box
    target = pipeline.plane(spec, stage, index) + within * size
    left = select_(tile.column + column < problem.n, total - step * count - own, Int32(0))
    for first in range(0, entries * spec.depth, WARP // chunks):
        place, inside = target + first * box * size, own + first < count
        ptx.copy(place, source + first * stride, CHUNK, first < left, where=inside)


@cute.jit
def load_weights(spec: Constexpr[GemmSpec], problem: Problem, b: Any, maps: tuple) -> None:
    """`maps` are the tensor maps of the codes, and of each plane."""
    lane = cute.arch.lane_idx()
    copies_scale, copies = lane < weight_scale_lanes(spec), lane < weight_copy_lanes(spec)
    policy = ptx.policy_of(problem.streamed)
    count = steps(spec, problem)
    asking = when_to_ask(count)

    index, phase, turn = Int32(0), Int32(1), Int32(0)
    tile = scheduler.next_tile(spec, problem, turn)
    if problem.early == 0:
        ptx.wait_for_previous_kernel()
    while tile.expert >= 0:
        scales, has_row = _weight_scales(spec, problem, b, tile)
        for step in cutlass.range(count, unroll=1):
            pipeline.ask_for_next(spec, step == asking)
            stage = pipeline.stage(spec, index)
            ptx.wait(stage.empty, phase)
            if cutlass.const_expr(spec.depth * spec.weight_row_bytes == ROW_BYTES):  # noqa: SIM102
                if (problem.paired == BY_LOADER) & (step & 1 == 0) & (step + 1 < count):
                    following, its_phase = pipeline.advance(spec, index, phase)
                    ptx.wait(pipeline.stage(spec, following).empty, its_phase)
            if cutlass.const_expr(spec.loop == "portable"):
                _copy_weights(spec, problem, b, tile, stage, step)
            else:
                with cute.arch.elect_one():
                    _load_weight_boxes(spec, b, maps, tile, stage, step, policy)
            if cutlass.const_expr(not spec.staging.planes):
                real = has_row & within_k(spec, problem, step, lane // 2)
                ptx.copy(stage.weight_scales + lane * 4, scales, 4, real, where=copies_scale)
                scales = ptx.stepped(scales, spec.depth * b.scale_block_stride)
            if cutlass.const_expr(weight_copy_lanes(spec) > 0):
                ptx.arrive_after_copies(stage.full, copies)
            index, phase = pipeline.advance(spec, index, phase)
        turn += 1
        tile = scheduler.next_tile(spec, problem, turn)

    last = pipeline.stage(spec, index)
    ptx.wait(last.empty, phase)
    ptx.store(last.tile, *pipeline.words(tile), where=lane == 0)
    ptx.arrive(last.full, lane == 0)
    ptx.arrive(last.full, copies)
