"""Quantising rows: four lanes to a scale block. The first blocks of the grid may sort instead."""

from typing import Any

import cutlass
from cutlass import Constexpr, Int32, Int64, cute, select_

from moefp8.core.constants import SCALE_BLOCK, blocks, ceil_div, round_up
from moefp8.kernels.config.arguments import IN_ORDER, MIXED, Routing, Rows, Sort
from moefp8.kernels.config.spec import SMALL_BLOCK, VECTOR, QuantizeSpec
from moefp8.kernels.config.staging import dealt
from moefp8.kernels.device.isa import halves, numerics, ptx
from moefp8.kernels.device.isa.numerics import SIZE
from moefp8.kernels.device.moe import route, sort

LANES = 4  # more would spend longer on addresses and scales than fast memory takes
FURTHER = range(0, SCALE_BLOCK, LANES * VECTOR)  # a thread's vectors, from its first
PER_BLOCK = SMALL_BLOCK // LANES


@cute.kernel
def quantize(spec: Constexpr[QuantizeSpec], rows: Rows, order: Sort, job: Routing) -> None:
    if cutlass.const_expr(spec.also == "nothing"):
        ptx.start_next_kernel()  # a linear layer's weights depend on nothing that is still running
    ptx.wait_for_previous_kernel()
    block = cute.arch.block_idx()[0]
    if cutlass.const_expr(spec.also == "route and sort"):  # noqa: SIM102
        if block == 0:  # a warp to a token, and done before the GEMM prefetches by the ids
            route.route_token(job, cute.arch.warp_idx())
            cute.arch.sync_threads()
    ptx.start_next_kernel()
    if cutlass.const_expr(spec.also == "nothing"):
        _quantize_blocks(spec, rows, block)
    elif block < order.slices:
        sort.sort_slice(order, block)
    else:
        _quantize_blocks(spec, rows, block - order.slices)


@cute.jit
def _quantize_blocks(spec: Constexpr[QuantizeSpec], rows: Rows, block: Int32) -> None:
    row, column = place(rows, block, LANES)
    left = Int32(select_(row < rows.height, rows.width - column, Int32(0)))
    vectors = _load(spec, rows, row, column, left)
    if rows.width % VECTOR == 0:
        _store(spec, rows, row, column, vectors)
    else:
        _store(spec, rows, row, column, _within(vectors, left))


def _load(spec: QuantizeSpec, rows: Any, row: Int32, column: Int32, left: Int32) -> list:
    size, start = SIZE[spec.dtype], rows.address + row * rows.stride + column * SIZE[spec.dtype]
    words = [numerics.vector_words(start + i * size, left - i, spec.dtype) for i in FURTHER]
    return [numerics.unpack(own, spec.dtype) for own in words]


def _within(vectors: list, left: Int32) -> list:
    return [numerics.within(values, left - i) for i, values in zip(FURTHER, vectors, strict=True)]


def _store(spec: QuantizeSpec, rows: Any, row: Int32, column: Int32, vectors: list) -> None:
    if spec.operand == "fp8":
        store_quantized(rows, row, column, row < rows.height, vectors)
        return
    own = column & SCALE_BLOCK - 1
    start = rows.data + row * rows.data_stride + 2 * (column - own + dealt(own, "bf16"))
    for m, words in enumerate(zip(*map(numerics.paired, vectors), strict=True)):
        ptx.store(start + 2 * dealt(m, "bf16"), *words, where=row < rows.height)


def place(rows: Any, block: Int32, lanes: int) -> tuple[Int32, Int32]:
    """The row of the scale block that these lanes share, and this thread's first column in it."""
    thread, per_row = cute.arch.thread_idx()[0], blocks(rows.width)
    unit = block * (SMALL_BLOCK // lanes) + thread // lanes
    row = numerics.quotient(unit, per_row)
    return row, (unit - row * per_row) * SCALE_BLOCK + (thread & lanes - 1) * VECTOR


def store_quantized(rows: Any, row: Int32, column: Int32, exists: Any, vectors: list) -> None:
    """A thread has one vector of the block, or every fourth, which dealing puts side by side."""
    data, scale = numerics.quantized(vectors)
    own, start = column & SCALE_BLOCK - 1, rows.data + row * rows.data_stride + column
    for i, words in zip(FURTHER, data, strict=False):
        inside = column + i < round_up(rows.width, 16)
        ptx.store(start + i, *words, where=exists & (rows.dealt == IN_ORDER) & inside)
    for half, further in enumerate((0, dealt(4))):
        words = [Int32(select_(rows.dealt == MIXED, halves.mixed(w)[half], w[half])) for w in data]
        ptx.store(
            start + (dealt(own) - own) + further, *words, where=exists & (rows.dealt != IN_ORDER)
        )
    group = numerics.quotient(row, rows.group)
    at = (group * blocks(rows.width) + column // SCALE_BLOCK - group) * rows.group + row
    ptx.store(rows.scales + Int64(at) * 4, scale, where=exists & (own == 0))


@cute.jit
def launch(
    spec: Constexpr[QuantizeSpec], rows: Rows, order: Sort, job: Routing, stream: Any
) -> None:
    grid = order.slices + ceil_div(rows.height * blocks(rows.width), PER_BLOCK)
    shared = 0
    if cutlass.const_expr(spec.also != "nothing"):
        shared = cutlass.max(sort.SHARED_BYTES, sort.WARPS * job.experts * route.WARP_BYTES)
    quantize(spec, rows, order, job).launch(
        grid=(grid, 1, 1),
        block=(SMALL_BLOCK, 1, 1),
        smem=shared,
        stream=stream,
        use_pdl=not ptx.before_hopper(),
    )
