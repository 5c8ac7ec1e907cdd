"""The weighted sum of each token's expert rows: in float32, in slot order, with no atomics."""

from typing import Any

import cutlass
from cutlass import Constexpr, Float32, Int32, Int64, cute, select_

from moefp8.core.constants import ceil_div
from moefp8.kernels.config.arguments import Combine
from moefp8.kernels.config.spec import VECTOR, CombineSpec
from moefp8.kernels.device.isa import numerics, ptx

THREADS = 128
UNROLL = 8  # rows in flight


@cute.kernel
def combine(spec: Constexpr[CombineSpec], job: Combine) -> None:
    ptx.start_next_kernel()
    unit = cute.arch.block_idx()[0] * THREADS + cute.arch.thread_idx()[0]
    token = numerics.quotient(unit, job.vectors)
    total = cute.make_rmem_tensor(VECTOR, Float32)
    total.fill(0.0)
    for first in cutlass.range(0, job.top_k, UNROLL, unroll=1):
        _add_rows(job, token, unit - token * job.vectors, first, total)
    _store(spec, job, unit, token, total)


def _add_rows(job: Any, token: Int32, vector: Int32, first: Int32, total: Any) -> None:
    # The sort ended before the down GEMM let this kernel start, so only `y` needs the wait.
    slots = []
    for i in range(UNROLL):
        slot, exists = token * job.top_k + first + i, (token < job.tokens) & (first + i < job.top_k)
        row = ptx.load(job.position + Int64(slot) * 4, where=exists)
        gate = numerics.load_float(job.gates, slot, job.gate_type, exists)
        slots.append((row, gate, exists & (row >= 0)))
    ptx.wait_for_previous_kernel()
    column = job.y + Int64(vector) * 16
    rows = [
        ptx.load(ptx.offset(column, row, job.vectors * 16), count=4, where=known)
        for row, _, known in slots
    ]
    for words, (_, gate, known) in zip(rows, slots, strict=True):
        weight = select_(known, gate, Float32(0))
        for i, value in enumerate(numerics.unpack(words, "bfloat16")):
            total[i] = numerics.fma(value, weight, total[i])


def _store(spec: CombineSpec, job: Any, unit: Int32, token: Int32, total: Any) -> None:
    words = numerics.pack([total[i] for i in range(VECTOR)], spec.dtype)
    address = job.out + Int64(unit) * (4 * len(words))
    for i in range(0, len(words), 4):
        ptx.store(address + 4 * i, *words[i : i + 4], where=token < job.tokens)


@cute.jit
def launch(spec: Constexpr[CombineSpec], job: Combine, stream: Any) -> None:
    combine(spec, job).launch(
        grid=(ceil_div(job.tokens * job.vectors, THREADS), 1, 1),
        block=(THREADS, 1, 1),
        stream=stream,
        use_pdl=not ptx.is_ada(),
    )
