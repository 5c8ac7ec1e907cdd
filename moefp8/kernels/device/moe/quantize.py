"""Quantising rows: half a warp to a scale block. The first blocks of the grid may sort instead."""

from typing import Any

import cutlass
from cutlass import Constexpr, Float32, Int32, Int64, cute, select_

from moefp8.core.constants import SCALE_BLOCK, blocks, ceil_div, round_up
from moefp8.kernels.config.arguments import Routing, Rows, Sort
from moefp8.kernels.config.spec import SMALL_BLOCK, VECTOR, QuantizeSpec
from moefp8.kernels.device.isa import numerics, ptx
from moefp8.kernels.device.isa.numerics import SIZE
from moefp8.kernels.device.moe import route, sort

LANES = SCALE_BLOCK // VECTOR


def _unroll(spec: QuantizeSpec) -> int:
    """Scale blocks to a half warp. SwiGLU runs here only for a few rows, where latency counts."""
    return 1 if spec.also == "swiglu" else 4


def _sorts(spec: QuantizeSpec) -> bool:
    return spec.also in ("sort", "route and sort")


def _per_block(spec: QuantizeSpec) -> int:
    return SMALL_BLOCK // LANES * _unroll(spec)


@cute.kernel
def quantize(spec: Constexpr[QuantizeSpec], rows: Rows, order: Sort, job: Routing) -> None:
    if cutlass.const_expr(spec.also == "swiglu"):
        # The down GEMM's weights depend on nothing that is still running.
        ptx.start_next_kernel()
    ptx.wait_for_previous_kernel()
    block = cute.arch.block_idx()[0]
    if cutlass.const_expr(spec.also == "route and sort"):  # noqa: SIM102
        if block == 0:  # a warp to a token, and done before the GEMM prefetches by the ids
            route.route_token(job, cute.arch.warp_idx())
            cute.arch.sync_threads()
    ptx.start_next_kernel()
    if cutlass.const_expr(not _sorts(spec)):
        _quantize_blocks(spec, rows, block)
    elif block < order.slices:
        sort.sort_slice(order, block)
    else:
        _quantize_blocks(spec, rows, block - order.slices)


def _load_words(address: Int64, left: Int32, dtype: str) -> list[Int32]:
    """Eight values' worth. `left` is how many the row still has."""
    step = 16 // SIZE[dtype]
    parts = range(VECTOR // step)
    return [w for i in parts for w in ptx.load(address + 16 * i, count=4, where=i * step < left)]


def _quantize_blocks(spec: QuantizeSpec, rows: Any, block: Int32) -> None:
    thread, size = cute.arch.thread_idx()[0], SIZE[spec.dtype]
    per_row, loaded = blocks(rows.width), []
    for i in range(_unroll(spec)):  # all loads are in flight before the first is used
        unit = block * _per_block(spec) + i * (SMALL_BLOCK // LANES) + thread // LANES
        row = numerics.quotient(unit, per_row)
        column = (unit - row * per_row) * SCALE_BLOCK + thread % LANES * VECTOR
        left = select_(row < rows.height, rows.width - column, Int32(0))
        address = rows.address + row * rows.stride + column * size
        words = _load_words(address, left, spec.dtype)
        if spec.also == "swiglu":
            words += _load_words(address + rows.width * size, left, spec.dtype)
        loaded.append((row, column, left, words))

    for row, column, left, words in loaded:
        values = numerics.unpack(words, spec.dtype)
        if spec.also == "swiglu":
            values = [numerics.swiglu(values[i], values[i + VECTOR]) for i in range(VECTOR)]
        values = [select_(i < left, value, Float32(0)) for i, value in enumerate(values)]
        magnitude = numerics.largest_magnitude(values)
        magnitude = numerics.across_lanes(magnitude, numerics.larger, 1, 2, 4, 8)
        scale, inverse = numerics.scale_and_inverse(magnitude)
        pairs = [numerics.to_fp8(values[i], values[i + 1], inverse) for i in range(0, VECTOR, 2)]
        data = [pairs[i] | (pairs[i + 1] << 16) for i in (0, 2)]
        inside = (row < rows.height) & (column < round_up(rows.width, 16))  # pads with zeros
        ptx.store(rows.data + row * rows.data_stride + column, *data, where=inside)
        group = numerics.quotient(row, rows.group)
        at = (group * per_row + column // SCALE_BLOCK - group) * rows.group + row
        ptx.store(rows.scales + Int64(at) * 4, scale, where=inside & (thread % LANES == 0))


@cute.jit
def launch(
    spec: Constexpr[QuantizeSpec], rows: Rows, order: Sort, job: Routing, stream: Any
) -> None:
    grid = order.slices + ceil_div(rows.height * blocks(rows.width), _per_block(spec))
    shared = 0
    if cutlass.const_expr(_sorts(spec)):
        shared = cutlass.max(sort.SHARED_BYTES, sort.WARPS * job.experts * route.WARP_BYTES)
    quantize(spec, rows, order, job).launch(
        grid=(grid, 1, 1),
        block=(SMALL_BLOCK, 1, 1),
        smem=shared,
        stream=stream,
        use_pdl=not ptx.is_ada(),
    )
