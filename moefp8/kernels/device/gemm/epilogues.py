"""What happens to a finished tile: a plain store, or an activation and requantising.

Here are a swapped tile's, and what `wide/epilogues.py` shares with them.
No row beyond `tile.rows` is written, because it belongs to the next expert or to the caller.
"""

from typing import Any, NamedTuple

import cutlass
from cutlass import Constexpr, Float32, Int32, Int64, cute, select_

from moefp8.core.constants import SCALE_BLOCK
from moefp8.kernels.config.arguments import FLOAT32, Matrix
from moefp8.kernels.config.spec import MMA_ROWS, WARP, WIDE, GemmSpec
from moefp8.kernels.config.staging import dealt
from moefp8.kernels.device.gemm import pipeline
from moefp8.kernels.device.gemm.loaders import group_of
from moefp8.kernels.device.gemm.pipeline import Tile
from moefp8.kernels.device.isa import activation, numerics, ptx
from moefp8.kernels.device.isa.numerics import SIZE, larger, largest_magnitude


class Output(NamedTuple):
    matrix: Matrix
    slab_map: Int64  # the tensor maps of a wide store: for a whole slab, and for one row of it
    row_map: Int64
    curve: Any = None  # an activation's Curve,
    bias: Any = None  # its Vectors,
    n: Any = None  # and its columns


class Part(NamedTuple):
    """A warp's share of a tile."""

    row: Int32  # its first token
    first_pass: Int32  # in passes of 128 weight rows, or of 64 in a swapped tile
    warp: Int32


def sync_math_warps(spec: GemmSpec) -> None:
    cute.arch.barrier(barrier_id=1, number_of_threads=spec.math_warps * WARP)


def scale_address(out: Output, tile: Tile, row: Int32) -> Int64:
    block = tile.column // SCALE_BLOCK * out.matrix.scale_block_stride
    return out.matrix.scales + block + (tile.row + row) * out.matrix.scale_row_stride


def experts_own(spec: GemmSpec, out: Output, tile: Tile) -> Output:
    """An activation that gathers no tokens is for the masked layout: a matrix for each expert."""
    if spec.gather:
        return out
    whole = out.matrix
    address = whole.address + tile.expert * whole.group_stride
    scales = whole.scales + tile.expert * whole.scale_group_stride
    return out._replace(matrix=whole._replace(address=address, scales=scales))


def has_bias(spec: GemmSpec) -> bool:
    """Whether it may have one."""
    return spec.epilogue.activation in ("gated", "ungated")


def lane_of(spec: GemmSpec) -> Int32:
    """A wide tile that expands, or has a bias, has no registers to keep addresses for the next."""
    lane = cute.arch.lane_idx()
    return ptx.pinned(lane) if (has_bias(spec) or spec.expands) and spec.tile_m == WIDE else lane


def prefetch_bias(spec: GemmSpec, out: Output, tile: Tile) -> None:
    """At a tile's start, so that its end does not wait for memory."""
    if has_bias(spec):
        lane, bias = lane_of(spec), out.bias
        column = tile.column + lane % 4 * WARP
        index = column + lane // 4 * out.n
        address = bias.address + tile.expert * bias.stride
        address += index * select_(bias.type == FLOAT32, Int32(4), Int32(2))
        ptx.prefetch_line(
            address, (bias.address != 0) & (lane // 4 <= spec.gated) & (column < out.n)
        )


def bias_of(out: Output, tile: Tile, half: Any, column: Int32) -> Float32:
    """Of gate or up, at a column of the tile."""
    row, column = out.bias.address + tile.expert * out.bias.stride, tile.column + column
    exists = (column < out.n) & (out.bias.address != 0)
    return numerics.load_float(row, half * out.n + column, out.bias.type, exists)


@cute.jit
def activated(
    spec: Constexpr[GemmSpec], out: Output, tile: Tile, part: Part, parts: list, add_bias: Constexpr
) -> list[Float32]:
    """From a thread's gate and up values, or its up values alone."""
    registers = [activation.in_registers(values) for values in parts]
    if cutlass.const_expr(has_bias(spec)):  # noqa: SIM102
        if out.bias.address != 0:
            add_bias(spec, out, tile, part, registers)
    values = [activation.values_of(tensor) for tensor in registers]
    return activation.activate(spec.epilogue.activation, out.curve, values)


def _add_bias(spec: GemmSpec, out: Output, tile: Tile, part: Part, registers: list) -> None:
    for half, values in enumerate(registers):
        own = [
            bias_of(out, tile, half, _column(spec, part) + 8 * r) for r in range(spec.own_columns)
        ]
        for i in range(cute.size(values)):
            values[i] = numerics.plus(values[i], own[i // 2 % spec.own_columns])


def own_tokens(part: Part, tokens: int) -> list[tuple[int, Int32]]:
    """For each token that a thread has of a swapped tile: its first value, and its row."""
    first = part.row + cute.arch.lane_idx() % 4 * 2
    return [(4 * j + i, 8 * j + i + first) for j in range(tokens // 8) for i in range(2)]


def swapped_store(
    spec: GemmSpec, problem: Any, out: Output, tile: Tile, part: Part, values: list[Float32]
) -> None:
    """Straight from the registers, in whole sectors: a warp has 16 columns of each token.

    The result's rows must be padded to whole 8 bytes.
    """
    lane, size, per_pass = lane_of(spec), SIZE[spec.out], len(values) // spec.passes
    first = tile.column + part.first_pass * MMA_ROWS + part.warp % 4 * 16
    start = out.matrix.address + group_of(problem, tile) * out.matrix.group_stride
    for i in range(0, len(values), 4):
        four, row = values[i : i + 4], part.row + i % per_pass * 2
        if spec.out == "float32":
            pieces = [
                (lane % 4 * 2 + j % 2, lane // 4 + j // 2 * 8, [value])
                for j, value in enumerate(four)
            ]
        else:
            pieces = [(lane // 4, lane % 2 * 8 + (lane & 2) * 2, _along_rows(four, spec.out))]
        for down, across, words in pieces:
            column, step = first + across, i // per_pass * MMA_ROWS
            address = start + (tile.row + row + down) * out.matrix.row_stride + Int64(column) * size
            inside = (row + down < tile.rows) & (column + step < problem.n)
            ptx.store(address + step * size, *words, where=inside, keep=spec.banded)


def _along_rows(values: list[Float32], dtype: str) -> list[Int32]:
    """From two columns of two tokens, to four adjacent columns of one token."""
    low, high = map(ptx.transposed, numerics.pack(values, dtype))
    odd = cute.arch.lane_idx() % 2 == 1
    other = cute.arch.shuffle_sync_bfly(select_(odd, low, high), 1)
    return [select_(odd, other, low), select_(odd, high, other)]


def _column(spec: GemmSpec, part: Part) -> Int32:
    """This thread's first, of a swapped activation's 128. Any second is 8 further."""
    return part.warp * (8 * spec.own_columns) + lane_of(spec) // 4


def _largest_of_eight(lane: Int32, values: list[Float32]) -> tuple[Any, list[Float32]]:
    """The largest of each value among lanes 4 apart, which share the results out as they go.

    Returns the index of this lane's first, and its results.
    """
    first = 0
    for distance in (4, 8, 16):
        half, upper = len(values) // 2, lane & distance != 0
        kept = given = values
        if half:
            pairs = list(zip(values[:half], values[half:], strict=True))
            kept = [Float32(select_(upper, b, a)) for a, b in pairs]
            given = [Float32(select_(upper, a, b)) for a, b in pairs]
            first += Int32(upper) * half
        others = (cute.arch.shuffle_sync_bfly(value, distance) for value in given)
        values = list(map(larger, kept, others))
    return first, values


def swapped_activation(
    spec: GemmSpec, out: Output, tile: Tile, part: Part, values: list[Float32]
) -> None:
    """Each warp has 8 or 16 of a token's 128 channels."""
    lane, columns, half = lane_of(spec), spec.own_columns, len(values) // spec.passes
    parts = [values[i : i + half] for i in range(0, len(values), half)]
    if columns == 1:
        parts = [[v for i, v in enumerate(values) if i // 2 % 2 == up] for up in range(2)]
    h = activated(spec, out, tile, part, parts, _add_bias)
    out, tokens = experts_own(spec, out, tile), 2 * half
    own = [h[t // 2 * 2 * columns + t % 2 :: 2][:columns] for t in range(tokens // 4)]
    inverses = _store_scales(spec, out, tile, part, own, lane)
    channel, further = _column(spec, part), 8
    if spec.expands:
        channel, further = dealt(channel, mixed=spec.staging.mixed), dealt(further)
    start = out.matrix.address + tile.column + channel
    for (i, row), its in zip(own_tokens(part, tokens), own, strict=True):
        inverse = cute.arch.shuffle_sync(inverses[2 * i // WARP], (row - part.row) & (WARP - 1))
        pair, real = numerics.to_fp8(its[0], its[-1], inverse), row < tile.rows
        address = ptx.offset(start, tile.row + row, Int32(out.matrix.row_stride))
        for column in range(columns):
            ptx.store_low(address + column * further, pair >> 8 * column, 8, where=real)


def _store_scales(
    spec: GemmSpec, out: Output, tile: Tile, part: Part, own: list, lane: Int32
) -> list[Float32]:
    """From the values of each of a thread's tokens. Returns the inverses, a token to a lane."""
    tokens, board = 4 * len(own), pipeline.buffers(spec).board
    first, magnitudes = _largest_of_eight(lane, list(map(largest_magnitude, own)))
    for t, magnitude in enumerate(magnitudes):
        row = part.row + lane % 4 * 2 + ((first + t) >> 1) * 8 + ((first + t) & 1)
        ptx.store(board + row * spec.board_pitch + part.warp * 4, magnitude)
    sync_math_warps(spec)
    rows = [part.row + first + lane % min(tokens, WARP) for first in range(0, tokens, WARP)]
    entries = [  # each warp works every scale out, a lane to a token
        [
            magnitude
            for warp in range(0, spec.math_warps, 4)
            for magnitude in ptx.load(board + row * spec.board_pitch + warp * 4, Float32, 4)
        ]
        for row in rows
    ]
    sync_math_warps(spec)
    inverses = []
    for row, entry in zip(rows, entries, strict=True):
        scale, inverse = numerics.scale_and_inverse(largest_magnitude(entry))
        writes = (row < tile.rows) & (part.warp == 0) & (lane < tokens)
        ptx.store(scale_address(out, tile, row), scale, where=writes)
        inverses.append(inverse)
    return inverses
