"""The weighted sum of rows that each pass through an RMS norm first: a block to a token.

Its warps first find each row's size, and then all threads add. Both go in a fixed order.
"""

from typing import Any

import cutlass
from cutlass import Constexpr, Float32, Int32, Int64, cute, select_

from moefp8.kernels.config.arguments import Combine, Finish, Vectors
from moefp8.kernels.config.spec import SMALL_BLOCK, VECTOR, WARP, CombineSpec
from moefp8.kernels.device.isa import numerics, ptx
from moefp8.kernels.device.isa.numerics import fma, plus, times
from moefp8.kernels.device.moe.combine import read_expert, read_slot, store


@cute.kernel
def normed_combine(
    spec: Constexpr[CombineSpec], job: Combine, finish: Finish, bias: Vectors, norm: Vectors
) -> None:
    ptx.start_next_kernel()
    ptx.wait_for_previous_kernel()
    token, lane, factors = cute.arch.block_idx()[0], cute.arch.lane_idx(), ptx.shared_memory()
    for k in cutlass.range(cute.arch.warp_idx(), job.top_k, SMALL_BLOCK // WARP, unroll=1):
        squares = Float32(0)
        for vector in cutlass.range(lane, job.vectors, WARP, unroll=2):
            squares = _add_squares(_row(job, finish, bias, norm, token, k, vector)[0], squares)
        mean = numerics.across_lanes(squares, plus, 1, 2, 4, 8, 16) / Float32(finish.hidden)
        ptx.store(factors + k * 4, _factor(job, token, k, mean + finish.norm_eps), where=lane == 0)
    cute.arch.sync_threads()
    for vector in cutlass.range(cute.arch.thread_idx()[0], job.vectors, SMALL_BLOCK, unroll=1):
        total = cute.make_rmem_tensor(VECTOR, Float32)
        total.fill(0.0)
        for k in cutlass.range(job.top_k, unroll=2):
            values = _row(job, finish, bias, norm, token, k, vector)[1]
            factor = ptx.load(factors + k * 4, Float32)
            for i in cutlass.range_constexpr(VECTOR):
                total[i] = fma(values[i], factor, total[i])
        store(spec, job, token, vector, total)


def _row(
    job: Any, finish: Any, bias: Any, norm: Any, token: Int32, k: Int32, vector: Int32
) -> tuple[list[Float32], list[Float32]]:
    """Eight values of a slot's row: those whose size counts, and those that are divided by it."""
    (row, _, known), expert = read_slot(job, token, k), read_expert(job, finish, token, k)
    left = select_(known, finish.hidden - vector * VECTOR, Int32(0))
    address = ptx.offset(job.y + Int64(vector) * 16, row, job.vectors * 16)
    y = numerics.unpack(numerics.vector_words(address, left, "bfloat16"), "bfloat16")
    added, weights = (numerics.load_vector(v, expert, vector * VECTOR, left) for v in (bias, norm))
    y = numerics.within(list(map(plus, y, added)), left)
    first = finish.norm_first != 0
    one = select_(first, Float32(1), Float32(0))
    weighted = [times(value, plus(weight, one)) for value, weight in zip(y, weights, strict=True)]
    return [select_(first, *pair) for pair in zip(weighted, y, strict=True)], weighted


def _add_squares(values: list[Float32], total: Float32) -> Float32:
    for value in values:
        total = fma(value, value, total)
    return total


def _factor(job: Any, token: Int32, k: Int32, mean_square: Float32) -> Float32:
    _, gate, known = read_slot(job, token, k)
    return select_(known, gate / cute.math.sqrt(mean_square), Float32(0))


@cute.jit
def launch(
    spec: Constexpr[CombineSpec],
    job: Combine,
    finish: Finish,
    bias: Vectors,
    norm: Vectors,
    stream: Any,
) -> None:
    normed_combine(spec, job, finish, bias, norm).launch(
        grid=(job.tokens, 1, 1),
        block=(SMALL_BLOCK, 1, 1),
        smem=job.top_k * 4,
        stream=stream,
        use_pdl=not ptx.before_hopper(),
    )
