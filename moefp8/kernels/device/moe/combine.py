"""The weighted sum of each token's expert rows: in float32, in slot order, with no atomics."""

from typing import Any

import cutlass
from cutlass import Constexpr, Float32, Int32, Int64, cute, select_

from moefp8.core.constants import ceil_div
from moefp8.kernels.config.arguments import BFLOAT16, FLOAT16, Combine, Finish, Vectors
from moefp8.kernels.config.spec import VECTOR, CombineSpec
from moefp8.kernels.device.isa import numerics, ptx
from moefp8.kernels.device.isa.numerics import SIZE

THREADS = 128
UNROLL = 8  # rows in flight
BIAS_UNROLL = 4


@cute.kernel
def combine(spec: Constexpr[CombineSpec], job: Combine, finish: Finish, bias: Vectors) -> None:
    ptx.start_next_kernel()
    # The sort ended before the down GEMM let this kernel start, so only `y` needs the wait.
    ptx.see_finished_kernels()
    unit = cute.arch.block_idx()[0] * THREADS + cute.arch.thread_idx()[0]
    token = numerics.quotient(unit, job.vectors)
    vector = unit - token * job.vectors
    total = cute.make_rmem_tensor(VECTOR, Float32)
    total.fill(0.0)
    if cutlass.const_expr(spec.finish == "bias"):
        for first in cutlass.range(0, job.top_k, BIAS_UNROLL, unroll=1):
            if bias.type == BFLOAT16:
                _add_biases(job, finish, bias, "bfloat16", token, vector, first, total)
            elif bias.type == FLOAT16:
                _add_biases(job, finish, bias, "float16", token, vector, first, total)
            else:
                _add_biases(job, finish, bias, "float32", token, vector, first, total)
    for first in cutlass.range(0, job.top_k, UNROLL, unroll=1):
        _add_rows(job, token, vector, first, total)
    store(spec, job, unit, token, total)


def read_slot(job: Any, token: Int32, k: Int32) -> tuple[Int32, Float32, Any]:
    """The sorted row of a token's choice k, its gate, and whether it has an expert."""
    slot, exists = token * job.top_k + k, (token < job.tokens) & (k < job.top_k)
    row = ptx.load(job.position + Int64(slot) * 4, where=exists)
    return row, numerics.load_float(job.gates, slot, job.gate_type, exists), exists & (row >= 0)


def read_expert(job: Any, finish: Any, token: Int32, k: Int32) -> Int32:
    """Of use only if the slot has one."""
    address = finish.ids + Int64(token * job.top_k + k) * finish.id_bytes
    return ptx.load(address, where=(token < job.tokens) & (k < job.top_k))


def _add(total: Any, values: list[Float32], gate: Float32, known: Any) -> None:
    weight = select_(known, gate, Float32(0))
    for i, value in enumerate(values):
        total[i] = numerics.fma(value, weight, total[i])


def _add_biases(
    job: Any,
    finish: Any,
    bias: Any,
    dtype: str,
    token: Int32,
    vector: Int32,
    first: Int32,
    total: Any,
) -> None:
    """While the down GEMM still runs."""
    slots = [read_slot(job, token, first + i) for i in range(BIAS_UNROLL)]
    experts = [read_expert(job, finish, token, first + i) for i in range(BIAS_UNROLL)]
    column, left = bias.address + vector * VECTOR * SIZE[dtype], finish.hidden - vector * VECTOR
    rows = [
        numerics.vector_words(column + e * bias.stride, select_(known, left, Int32(0)), dtype)
        for e, (_, _, known) in zip(experts, slots, strict=True)
    ]
    for words, (_, gate, known) in zip(rows, slots, strict=True):
        _add(total, numerics.unpack(words, dtype), gate, known)


def _add_rows(job: Any, token: Int32, vector: Int32, first: Int32, total: Any) -> None:
    slots = [read_slot(job, token, first + i) for i in range(UNROLL)]
    ptx.wait_for_previous_kernel()
    column = job.y + Int64(vector) * 16
    rows = [
        ptx.load(ptx.offset(column, row, job.vectors * 16), count=4, where=known)
        for row, _, known in slots
    ]
    for words, (_, gate, known) in zip(rows, slots, strict=True):
        _add(total, numerics.unpack(words, "bfloat16"), gate, known)


def store(spec: CombineSpec, job: Any, unit: Int32, token: Int32, total: Any) -> None:
    words = numerics.pack([total[i] for i in range(VECTOR)], spec.dtype)
    address = job.out + Int64(unit) * (4 * len(words))
    for i in range(0, len(words), 4):
        ptx.store(address + 4 * i, *words[i : i + 4], where=token < job.tokens)


@cute.jit
def launch(
    spec: Constexpr[CombineSpec],
    job: Combine,
    finish: Finish,
    bias: Vectors,
    norm: Vectors,
    stream: Any,
) -> None:
    combine(spec, job, finish, bias).launch(
        grid=(ceil_div(job.tokens * job.vectors, THREADS), 1, 1),
        block=(THREADS, 1, 1),
        stream=stream,
        use_pdl=not ptx.is_ada(),
    )
