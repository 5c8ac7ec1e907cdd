"""The math warps of the strip kernels that expand their weights: each takes a piece at a time.

A warpgroup's four pieces share one product. Its columns are the experts' vectors, and each warp
keeps its own expert's. The arithmetic of a row is the GEMM's, step for step.
"""

from typing import Any

import cutlass
from cutlass import Constexpr, Float32, Int32, cute, select_

from moefp8.kernels.config import pieces
from moefp8.kernels.config.arguments import Curve, Routing, Strips, Vectors, Weights
from moefp8.kernels.config.spec import StripSpec
from moefp8.kernels.config.staging import OPERAND_BYTES, ROW_BYTES, STEP
from moefp8.kernels.config.strips import MATH_THREADS, MAX_TOP_K, ROWS, UNITS
from moefp8.kernels.device import formats
from moefp8.kernels.device.isa import activation, halves, mma, numerics, ptx
from moefp8.kernels.device.isa import tops as running
from moefp8.kernels.device.isa.numerics import fma, times
from moefp8.kernels.device.strips import chosen, ends, loader, piece_loader, vector
from moefp8.kernels.device.strips.piece_loader import Piece, Slot


def _entry(spec: StripSpec, job: Any, piece: Int32) -> Int32:
    return ptx.shared_memory() + piece_loader.offsets(spec, job).board + piece * pieces.ENTRY_BYTES


@cute.jit
def gate_up(
    spec: Constexpr[StripSpec],
    job: Strips,
    b: Weights,
    routing: Routing,
    curve: Curve,
    bias: Vectors,
) -> None:
    ptx.wait_for_previous_kernel()
    ids, at = chosen.read_ids(job, routing.tokens == 0), piece_loader.offsets(spec, job)
    vector.prepare(spec, job, at, vector.steps(spec, job))
    experts = chosen.for_the_math(job, routing, ids, ptx.shared_memory() + at.posted)
    own = piece_loader.share(spec, job, experts.total)
    _multiply(spec, job, b, bias, experts, own)
    for i in cutlass.range(cute.arch.thread_idx()[0], own.strips * ROWS, MATH_THREADS, unroll=1):
        first = _entry(spec, job, i // ROWS * own.each) + i % ROWS * 8
        both = [ptx.load(first + h * pieces.ENTRY_BYTES, Float32, 2) for h in range(1 + spec.gated)]
        parts = [[numerics.plus(value, added)] for added, value in both]
        rank, row = piece_loader.place(spec, job, own.first + i // ROWS)
        result, column = activation.activate(spec.activation, curve, parts)[0], row + i % ROWS
        ends.store_activation(spec, job, rank, column, result, column < job.n)


@cute.jit
def down(spec: Constexpr[StripSpec], job: Strips, b: Weights, bias: Vectors) -> None:
    ptx.see_finished_kernels()  # the ids and the gates
    experts, lane = chosen.known(job, chosen.read_ids(job)), cute.arch.lane_idx()
    at, own = piece_loader.offsets(spec, job), piece_loader.share(spec, job, experts.total)
    posted = ptx.shared_memory() + at.posted + lane % MAX_TOP_K * 4  # to spare a register
    ptx.store(posted, ends.gate_of(job, experts), where=cute.arch.thread_idx()[0] < MAX_TOP_K)
    ptx.wait_for_previous_kernel()
    column, is_own = (own.first + cute.arch.warp_idx()) * ROWS + lane, lane < ROWS
    added = ends.added_to(spec, job, column, is_own & (column < job.n))
    vector.prepare(spec, job, at, vector.steps(spec, job) * experts.total)
    _multiply(spec, job, b, bias, experts, own)
    for strip in cutlass.range(cute.arch.warp_idx(), own.strips, UNITS, unroll=1):
        rows, inside = _entry(spec, job, strip * own.each), is_own & (column < job.n)
        ends.store_sum(
            spec, job, rows, experts.total, ptx.load(posted, Float32), added, column, inside
        )
        column += UNITS * ROWS
        added = ends.added_to(
            spec, job, column, is_own & (column < job.n) & (strip + UNITS < own.strips)
        )


def _rows(spec: StripSpec) -> list[Int32]:
    """A thread's two, of its piece. Eight lanes read different banks, and a pair is adjacent."""
    i = cute.arch.lane_idx() // 4
    if spec.staging.row_bytes == ROW_BYTES:
        return [i, i + 8]
    even = (i & 4) * 2 + (i & 1) * 4 + (i & 2)
    return [even, even + 1]


@cute.jit
def _multiply(
    spec: Constexpr[StripSpec], job: Strips, b: Weights, bias: Vectors, experts: Any, own: Any
) -> None:
    """Onto the board. A warp with no piece of its own multiplies what its slot last held."""
    warp, index, phase = cute.arch.warp_idx(), Int32(0), Int32(0)
    for first in cutlass.range(0, own.pieces, job.slots, unroll=1):
        its = piece_loader.piece(spec, job, own, experts.total, first, warp)
        entry, expert = (
            _entry(spec, job, first + warp),
            cute.arch.shuffle_sync(experts.expert, its.rank),
        )
        _post_bias(spec, job, bias, entry, its, expert)
        units = _units(spec, job, b, its, expert)
        leader = piece_loader.piece(spec, job, own, experts.total, first, warp & 4)
        base = _first_rank(spec, own, leader)
        sums, tops = _no_sums(spec)
        for step in cutlass.range(piece_loader.stages_of_a_round(spec, job), unroll=1):
            slot = piece_loader.slot(spec, job, index, warp & (job.slots - 1))
            ptx.wait(slot.full, phase)
            if ((warp & 4) < job.slots) & (first + (warp & 4) < own.pieces):
                _step(spec, job, b, slot, step, (base, its), sums, tops)
            else:
                _release(slot)
            index, phase = loader.advance(job, index, phase)
        _post(spec, entry, (base, its), units, sums, tops)
    vector.sync()


def _first_rank(spec: StripSpec, own: Any, leader: Piece) -> Int32:
    """Whose vector is a warpgroup's first column."""
    return (
        Int32(select_(own.each > pieces.COLUMNS, leader.rank, Int32(0))) if spec.down else Int32(0)
    )


def _post_bias(spec: StripSpec, job: Any, bias: Any, entry: Int32, its: Piece, expert: Any) -> None:
    lane = cute.arch.lane_idx()
    own = its.real & (lane < ROWS)
    value = ends.bias_of(job, bias, expert, its.half, its.row + lane, own)
    ptx.store(entry + lane * 8, value, where=own)


def _units(spec: StripSpec, job: Any, b: Any, its: Piece, expert: Int32) -> list:
    return [
        formats.unit(spec, b, expert, its.half * job.n + row, its.real & (row < job.n))
        for row in (its.row + within for within in _rows(spec))
    ]


def _top(spec: StripSpec) -> int | None:
    return formats.module_of(spec.weights).TOP if spec.operand == "fp8" else None


def _no_sums(spec: StripSpec) -> tuple[Any, Any]:
    sums, tops = cute.make_rmem_tensor(4, Float32), cute.make_rmem_tensor(1, Int32)
    sums.fill(0.0)
    tops.fill(running.first(_top(spec) or 0))
    return sums, tops


def _release(slot: Slot) -> None:
    cute.arch.sync_warp()
    ptx.arrive(slot.empty, cute.arch.lane_idx() == 0)


def _loaded(spec: StripSpec, b: Any, slot: Slot, d: int) -> tuple[list, Any]:
    own, rows, count = cute.arch.lane_idx() % 4, _rows(spec), spec.staging.bits // 4

    def entry(index: int, j: int = 0) -> Any:
        if not spec.staging.planes:
            return ptx.load(slot.scale, Float32)
        size, entries = spec.staging.planes[index]
        number = (d * entries + own * (entries // 4) >> formats.shift(spec, b)) + j
        address = slot.planes + pieces.plane_bytes(spec, index) + (number * ROWS + rows[0]) * size
        if size == 2:
            return ptx.load(address)
        return halves.bytes_of(ptx.load_low(address, 16), 0, 0x4140)

    chunks = [(4 * d + own) * count + i for i in range(count)]
    codes = [
        [word for at in chunks for word in ptx.load(slot.codes + mma.swizzled(row, at), count=4)]
        for row in rows
    ]
    return codes, formats.module_of(spec.weights).scales(entry, b)


def _step(
    spec: StripSpec, job: Any, b: Any, slot: Slot, step: Int32, whose: tuple, sums: Any, tops: Any
) -> None:
    (base, its), module, depth = whose, formats.module_of(spec.weights), pieces.depth(spec)
    at, start, pitch = piece_loader.offsets(spec, job), ptx.shared_memory(), vector.pitch(spec, job)
    chunks = STEP * OPERAND_BYTES[spec.operand] // mma.CHUNK * pitch
    vectors = mma.interleaved(start + at.vector, pitch) + base + step * depth * chunks
    loaded = [_loaded(spec, b, slot, d) for d in range(depth)]
    values = activation.values_of(sums)
    if spec.operand == "bf16":
        for d, (codes, scales) in enumerate(loaded):
            words = formats.operand(spec, codes, module.bf16_factors(scales, b))
            values = mma.start_interleaved(values, words, vectors + d * chunks, pitch)
        values = mma.finish_products(values)
    else:
        rank = Int32(select_(its.real, its.rank, Int32(0))) if spec.down else 0
        unit = start + at.vector_scales + (rank * vector.steps(spec, job) + step * depth) * 4
        scaled, history, products = ptx.load(unit, Float32, depth), [tops[0]], []
        for d, (codes, scales) in enumerate(loaded):
            if _top(spec) is not None:
                history.append(running.raised(history[-1], module.exponents(scales, b)))
            factors = module.fp8_factors(start + at.tables, history[-1], scales, b)
            words = formats.operand(spec, codes, factors)
            products += mma.start_interleaved([], words, vectors + d * chunks, pitch)
        products, tops[0] = mma.finish_products(products), history[-1]
        for d in range(depth):
            if _top(spec) is not None:
                values = _times_rows(values, running.conversions(*history[d : d + 2]))
            values = [fma(products[4 * d + i], scaled[d], value) for i, value in enumerate(values)]
    _release(slot)
    activation.assign(sums, values)


def _times_rows(values: list[Float32], rows: list[Float32]) -> list[Float32]:
    return [times(value, rows[i // 2]) for i, value in enumerate(values)]


def _post(spec: StripSpec, entry: Int32, whose: tuple, units: list, sums: Any, tops: Any) -> None:
    (base, its), values = whose, activation.values_of(sums)
    if (top := _top(spec)) is not None:
        values = _times_rows(values, running.units(tops[0], top))
    column = its.rank - base if spec.down else Int32(0)
    has_column = its.real & (cute.arch.lane_idx() % 4 == column // 2)
    for h, (row, unit) in enumerate(zip(_rows(spec), units, strict=True)):
        value = Float32(select_(column % 2 == 0, *values[2 * h : 2 * h + 2]))
        value = value if unit is None else times(value, unit)
        if spec.down:  # in a larger batch, an expert's result passes through BF16
            value = numerics.through(value, "bfloat16")
        ptx.store(entry + row * 8 + 4, value, where=has_column)
