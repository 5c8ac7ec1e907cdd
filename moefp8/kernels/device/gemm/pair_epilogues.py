"""What happens to a tile with BF16 operands. Each thread stores its own values, and waits for none.

A thread's values are, pass by pass: for each 8 tokens, two of them in each of its pair's rows.
"""

from typing import Any

from cutlass import Float32, Int32, cute, select_

from moefp8.kernels.config import pairs
from moefp8.kernels.config.spec import GemmSpec
from moefp8.kernels.config.staging import STEP, dealt
from moefp8.kernels.device import formats
from moefp8.kernels.device.gemm import epilogues
from moefp8.kernels.device.gemm.epilogues import Output, Part
from moefp8.kernels.device.gemm.expanded_bf16 import is_odd
from moefp8.kernels.device.gemm.loaders import group_of
from moefp8.kernels.device.gemm.pipeline import Tile
from moefp8.kernels.device.isa import activation, halves, numerics, ptx


def _column(spec: GemmSpec, warp: Int32, p: int, h: int) -> Int32:
    i = cute.arch.lane_idx() // 4
    return pairs.column(spec, warp, i, p) + (i % 2 ^ h)


def row_terms(spec: GemmSpec, b: Any, out: Output, tile: Tile, warp: Int32) -> list[list[tuple]]:
    """For each pass and row: the factor of its sums, and its bias. Either may be None."""

    def terms(p: int, h: int) -> tuple:
        own, half = _column(spec, warp, p, h), pairs.half(spec, cute.arch.lane_idx() // 4, p)
        row = tile.column + own
        unit = formats.unit(spec, b, tile.expert, half * out.n + row, row < out.n)
        return unit, epilogues.bias_of(out, tile, half, own) if epilogues.has_bias(spec) else None

    return [[terms(p, h) for h in range(2)] for p in range(spec.passes)]


def _final(value: Float32, unit: Any, bias: Any) -> Float32:
    value = value if unit is None else numerics.times(value, unit)
    return value if bias is None else numerics.plus(value, bias)


def finish(
    spec: GemmSpec, problem: Any, out: Output, tile: Tile, part: Part, values: list, terms: list
) -> None:
    size = len(values) // spec.passes
    passes = [
        [_final(value, *terms[p][i // 2 % 2]) for i, value in enumerate(values[p * size :][:size])]
        for p in range(spec.passes)
    ]
    start = out.matrix.address + group_of(problem, tile) * out.matrix.group_stride
    start += tile.row * out.matrix.row_stride
    (_store_activated if spec.activates else _store)(spec, out, tile, part, start, passes)


def _store_activated(
    spec: GemmSpec, out: Output, tile: Tile, part: Part, start: Any, passes: list
) -> None:
    """Dealt, in rows that are padded to whole steps. Weights beyond the last row are zeros."""
    if spec.shares_gates:  # only the lanes that have the gates store
        passes = [passes[0], [cute.arch.shuffle_sync_bfly(value, 16) for value in passes[0]]]
        tile = tile._replace(rows=Int32(select_(cute.arch.lane_idx() < 16, tile.rows, Int32(0))))
    h = activation.activate(spec.epilogue.activation, out.curve, passes)
    within = tile.column & STEP // 2 if spec.shares_gates else 0  # a half tile's place in its step
    own = [within + _column(spec, part.warp, 0, r) for r in range(2)]
    columns = [tile.column - within + dealt(column, "bf16") for column in own]
    starts = [start + 2 * column for column in columns]
    for i, row in epilogues.own_tokens(part, 2 * len(h)):
        (word,) = numerics.pack([h[i], h[i + 2]], "bfloat16")
        for first, half in zip(starts, (word, word >> 16), strict=True):
            address = ptx.offset(first, row, Int32(out.matrix.row_stride))
            ptx.store_low(address, half, 16, where=row < tile.rows)


def _store(spec: GemmSpec, out: Output, tile: Tile, part: Part, start: Any, passes: list) -> None:
    """The result's rows must be padded to whole 8 bytes."""
    column = tile.column + pairs.column(spec, part.warp, cute.arch.lane_idx() // 4, 0)
    order = Int32(select_(is_odd(), Int32(0x1032), Int32(0x3210)))
    start, rows = start + 2 * column, Int32(select_(column < out.n, tile.rows, Int32(0)))
    for i, row in epilogues.own_tokens(part, 2 * len(passes[0])):
        words = [numerics.pack([own[i], own[i + 2]], "bfloat16")[0] for own in passes]
        address = ptx.offset(start, row, Int32(out.matrix.row_stride))
        ptx.store(address, *(halves.bytes_of(word, 0, order) for word in words), where=row < rows)
