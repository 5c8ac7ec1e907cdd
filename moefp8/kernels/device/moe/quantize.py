"""Quantising rows: half a warp to a scale block. The first blocks of the grid may sort instead."""

from typing import Any

import cutlass
from cutlass import Constexpr, Float32, Int32, Int64, cute, select_

from moefp8.core.constants import SCALE_BLOCK, blocks, ceil_div, round_up
from moefp8.kernels.config.arguments import IN_ORDER, MIXED, Routing, Rows, Sort
from moefp8.kernels.config.spec import SMALL_BLOCK, VECTOR, QuantizeSpec
from moefp8.kernels.config.staging import dealt
from moefp8.kernels.device.isa import halves, numerics, ptx
from moefp8.kernels.device.isa.numerics import SIZE
from moefp8.kernels.device.moe import route, sort

LANES = SCALE_BLOCK // VECTOR
UNROLL = 4  # scale blocks to a half warp
PER_BLOCK = SMALL_BLOCK // LANES * UNROLL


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


def _quantize_blocks(spec: QuantizeSpec, rows: Any, block: Int32) -> None:
    thread, loaded = cute.arch.thread_idx()[0], []
    for i in range(UNROLL):  # all loads are in flight before the first is used
        row, column = place(rows, block * PER_BLOCK + i * (SMALL_BLOCK // LANES) + thread // LANES)
        left = select_(row < rows.height, rows.width - column, Int32(0))
        address = rows.address + row * rows.stride + column * SIZE[spec.dtype]
        loaded.append((row, column, left, numerics.vector_words(address, left, spec.dtype)))
    for row, column, left, words in loaded:
        values = numerics.unpack(words, spec.dtype)
        store = store_quantized if spec.operand == "fp8" else _store_dealt
        store(rows, row, column, left, row < rows.height, values)


def _store_dealt(
    rows: Any, row: Int32, column: Int32, left: Int32, exists: Any, values: list[Float32]
) -> None:
    own = column % SCALE_BLOCK
    start = rows.data + row * rows.data_stride + 2 * (column - own + dealt(own, "bf16"))
    for m, word in enumerate(numerics.paired(values, left)):
        ptx.store(start + 2 * dealt(m, "bf16"), word, where=exists)


def place(rows: Any, unit: Int32) -> tuple[Int32, Int32]:
    """The row of a half warp's scale block, and this thread's first column in it."""
    per_row, lane = blocks(rows.width), cute.arch.thread_idx()[0] % LANES
    row = numerics.quotient(unit, per_row)
    return row, (unit - row * per_row) * SCALE_BLOCK + lane * VECTOR


def store_quantized(
    rows: Any, row: Int32, column: Int32, left: Int32, exists: Any, values: list[Float32]
) -> None:
    """For a half warp."""
    data, scale = numerics.quantized(values, left)
    own, start = (
        cute.arch.thread_idx()[0] % LANES * VECTOR,
        rows.data + row * rows.data_stride + column,
    )
    ptx.store(
        start, *data, where=exists & (rows.dealt == IN_ORDER) & (column < round_up(rows.width, 16))
    )
    dealt_data = [
        Int32(select_(rows.dealt == MIXED, *both))
        for both in zip(halves.mixed(data), data, strict=True)
    ]
    for word, further in zip(dealt_data, (0, dealt(4)), strict=True):
        ptx.store(
            start + (dealt(own) - own) + further, word, where=exists & (rows.dealt != IN_ORDER)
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
