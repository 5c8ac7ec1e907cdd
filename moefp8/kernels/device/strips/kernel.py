"""The two strip kernels. Each block serves one token, and takes strips round robin.

The gate/up kernel writes activations in float32, by rank. The down kernel holds a strip of all the
token's experts, so it makes the weighted sum itself.
"""

from typing import Any

import cutlass
from cutlass import Constexpr, Float32, GridConstant, Int32, cute, select_
from cutlass.experimental.cuda import tensor_map as tma

from moefp8.core.constants import SCALE_BLOCK, round_up
from moefp8.kernels.config import strips
from moefp8.kernels.config.arguments import Curve, Matrix, Strips, Vectors
from moefp8.kernels.config.spec import WARP, StripSpec
from moefp8.kernels.config.staging import ROW_BYTES
from moefp8.kernels.config.strips import MATH_THREADS, ROWS, UNITS
from moefp8.kernels.device.isa import activation, numerics, ptx
from moefp8.kernels.device.isa.maps import tensor_map
from moefp8.kernels.device.isa.numerics import SIZE
from moefp8.kernels.device.strips import loader, products


@cute.kernel
def strip_product(
    spec: Constexpr[StripSpec],
    job: Strips,
    b: Matrix,
    curve: Curve,
    bias: Vectors,
    b_map: GridConstant[tma.TensorMap],
) -> None:
    warp = cute.arch.warp_idx()
    if warp == UNITS:
        ptx.prefetch_map(ptx.map_address(b_map))
    elif warp == 0:  # noqa: SIM102
        if ptx.is_one_lane():
            for index in cutlass.range(job.stages, unroll=1):
                own = loader.stage(spec, job, index)
                ptx.barrier_init(own.full, strips.FULL_ARRIVALS)
                ptx.barrier_init(own.empty, strips.EMPTY_ARRIVALS)
            cute.arch.mbarrier_init_fence()
    cute.arch.sync_threads()
    if warp == UNITS:
        loader.load_weights(spec, job, b, ptx.map_address(b_map))
    elif cutlass.const_expr(spec.down):
        _down(spec, job, bias)
    else:
        _gate_up(spec, job, curve, bias)


def _bias(job: Any, bias: Any, expert: Int32, half: Any, column: Int32, wanted: Any) -> Float32:
    exists = wanted & (bias.address != 0) & (column < job.n)
    row = bias.address + expert * bias.stride
    return numerics.load_float(row, half * job.n + column, bias.type, exists)


def _target(job: Any) -> Any:
    return job.target + cute.arch.block_idx()[1] * job.target_stride


@cute.jit
def _gate_up(spec: Constexpr[StripSpec], job: Strips, curve: Curve, bias: Vectors) -> None:
    ptx.wait_for_previous_kernel()
    ids, units = loader.read_ids(job), loader.units(spec, job, 1)
    products.quantize_vector(spec, job, units)
    chosen = loader.choose(job, ids)
    thread, height = cute.arch.thread_idx()[0], loader.height(spec)
    index, phase, total = Int32(0), Int32(0), loader.count(spec, job, chosen.total)
    for strip in cutlass.range(cute.arch.block_idx()[0], total, job.blocks, unroll=1):
        rank, row = loader.place(spec, job, strip)
        column, added = row + thread % height, Float32(0)
        if cutlass.const_expr(spec.activation != "swiglu"):
            expert = cute.arch.shuffle_sync(chosen.expert, rank)
            added = _bias(job, bias, expert, thread // height, column, thread < ROWS)
        index, phase = products.multiply_strip(spec, job, units, index, phase)
        value = products.add_row(spec, job, Int32(1))
        products.sync()  # the board is free
        if cute.arch.warp_idx() == 0:
            result = _activated(spec, curve, numerics.plus(value, added))
            address = _target(job) + (rank * round_up(job.n, SCALE_BLOCK) + column) * 4
            ptx.store(address, result, where=(thread < height) & (column < job.n))


def _activated(spec: StripSpec, curve: Any, value: Float32) -> Float32:
    """In a gated strip, the first eight lanes have the gate, and the next eight have up."""
    parts = [[value]]
    if spec.gated:
        parts.append([cute.arch.shuffle_sync_bfly(value, ROWS // 2)])
    return activation.activate(spec.activation, curve, parts)[0]


@cute.jit
def _down(spec: Constexpr[StripSpec], job: Strips, bias: Vectors) -> None:
    ptx.see_finished_kernels()  # the ids and the gates
    chosen, thread = loader.choose(job, loader.read_ids(job)), cute.arch.thread_idx()[0]
    has_rank = cute.arch.lane_idx() < chosen.total
    gate = numerics.load_float(job.gates, chosen.slot, job.gate_type, has_rank)
    expert = cute.arch.shuffle_sync(chosen.expert, thread // ROWS)
    units, rows = loader.units(spec, job, chosen.total), loader.offsets(spec, job).rows
    rows += ptx.shared_memory()
    ptx.wait_for_previous_kernel()
    products.quantize_vector(spec, job, units)
    index, phase, total = Int32(0), Int32(0), loader.count(spec, job, chosen.total)
    for strip in cutlass.range(cute.arch.block_idx()[0], total, job.blocks, unroll=1):
        column = strip * ROWS + thread % ROWS
        added = _bias(job, bias, expert, 0, column, thread // ROWS < chosen.total)
        index, phase = products.multiply_strip(spec, job, units, index, phase)
        value = products.add_row(spec, job, chosen.total)
        # In a larger batch, an expert's result passes through BF16.
        rounded = numerics.unpack(numerics.pack([value, value], "bfloat16"), "bfloat16")[0]
        ptx.store(rows + thread * 8, added, rounded)
        products.sync()
        if cute.arch.warp_idx() == 0:
            result = _weighted_sum(rows, Float32(select_(has_rank, gate, Float32(0))))
            _store(spec, _target(job), column, result, (thread < ROWS) & (column < job.n))


def _weighted_sum(rows: Int32, gate: Float32) -> Float32:
    """As in `combine`: the biases and then the rows, in slot order. Ranks to spare add zeros."""
    first, ranks = rows + cute.arch.lane_idx() % ROWS * 8, range(strips.MAX_TOP_K)
    pairs = [ptx.load(first + rank * ROWS * 8, Float32, 2) for rank in ranks]
    gates, total = [cute.arch.shuffle_sync(gate, rank) for rank in ranks], Float32(0)
    for values in zip(*pairs, strict=True):
        for value, weight in zip(values, gates, strict=True):
            total = numerics.fma(value, weight, total)
    return total


def _store(spec: StripSpec, row: Any, column: Int32, value: Float32, where: Any) -> None:
    address, word = row + column * SIZE[spec.dtype], numerics.pack([value, value], spec.dtype)[0]
    if spec.dtype == "float32":
        ptx.store(address, word, where=where)
    else:
        ptx.store_low(address, word, 16, where=where)


@cute.jit
def launch(
    spec: Constexpr[StripSpec], job: Strips, b: Matrix, curve: Curve, bias: Vectors, stream: Any
) -> None:
    halves = ROWS // loader.height(spec)
    shape = [job.k, job.n, halves, job.experts]
    strides = [b.row_stride, b.row_stride * job.n, b.group_stride]
    b_map = tensor_map(b.address, 1, shape, strides, (ROW_BYTES, ROWS // halves, halves, 1))
    strip_product(spec, job, b, curve, bias, b_map).launch(
        grid=(job.blocks, job.tokens, 1),
        block=(MATH_THREADS + WARP, 1, 1),
        smem=loader.offsets(spec, job).end,
        min_blocks_per_mp=2,
        preferred_smem_carveout=100,
        stream=stream,
        use_pdl=True,
    )
