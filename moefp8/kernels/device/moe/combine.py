"""The weighted sum of each token's expert rows: in float32, in slot order, with no atomics.

The grid has a row of blocks for each band of columns. Behind a banded GEMM, a row starts when its
band is written, and finds it in L2. Eight lanes share a line of each of a token's rows.
"""

from typing import Any

import cutlass
from cutlass import Constexpr, Float32, Int32, Int64, cute, select_

from moefp8.core.constants import ceil_div
from moefp8.kernels.config.arguments import BFLOAT16, FLOAT16, Combine, Finish, Vectors
from moefp8.kernels.config.spec import LINE, VECTOR, CombineSpec
from moefp8.kernels.device.isa import numerics, ptx
from moefp8.kernels.device.isa.numerics import SIZE

THREADS = 128
UNROLL = LINE // 16  # rows in flight, one for each of those lanes to look up
BIAS_UNROLL = 4


@cute.kernel
def combine(spec: Constexpr[CombineSpec], job: Combine, finish: Finish, bias: Vectors) -> None:
    ptx.start_next_kernel()
    # The sort ended before the down GEMM let this kernel start, so only `y` needs the wait.
    ptx.see_finished_kernels()
    unit = cute.arch.block_idx()[0] * THREADS + cute.arch.thread_idx()[0]
    band, token = cute.arch.block_idx()[1], numerics.quotient(unit, job.band)
    vector = band * job.band + unit - token * job.band
    if band == 0:
        _drop_lines(job.x, job.x_lines, unit)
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
    store(spec, job, token, vector, total)
    # Only now: dropping a line that is still on its way stalls L2.
    if job.drops != 0:
        cute.arch.sync_warp()
        for first in cutlass.range(0, job.top_k, UNROLL, unroll=1):
            _drop_rows(job, token, vector, first)
    if _is_last(band):
        _drop_lines(job.h, job.h_lines, unit)


def _is_last(band: Int32) -> Any:
    return band == cute.arch.grid_dim()[1] - 1


@cute.jit
def _wait_for_band(job: Combine) -> None:
    band = cute.arch.block_idx()[1]
    if _is_last(band):
        ptx.wait_for_previous_kernel()
    else:
        if cute.arch.thread_idx()[0] == 0:
            ptx.wait_for_count(job.progress + band * LINE, job.warps)
        cute.arch.sync_threads()


@cute.jit
def _drop_lines(start: Int64, lines: Int32, unit: Int32) -> None:
    for line in cutlass.range(unit, lines, cute.arch.grid_dim()[0] * THREADS, unroll=1):
        ptx.discard(ptx.offset(start, line, LINE))


def _drop_rows(job: Any, token: Int32, vector: Int32, first: Int32) -> None:
    own = cute.arch.lane_idx() % UNROLL
    row, _, known = read_slot(job, token, first + own)
    line = ptx.offset(job.y + Int64(vector - own) * 16, row, job.vectors * 16)
    ptx.discard(line, known & (vector < job.vectors))


def read_slot(job: Any, token: Int32, k: Int32) -> tuple[Int32, Float32, Any]:
    """The sorted row of a token's choice k, its gate, and whether it has an expert."""
    slot, exists = token * job.top_k + k, (token < job.tokens) & (k < job.top_k)
    row = ptx.load(job.position + Int64(slot) * 4, where=exists)
    return row, numerics.load_float(job.gates, slot, job.gate_type, exists), exists & (row >= 0)


def read_expert(job: Any, finish: Any, token: Int32, k: Int32) -> Int32:
    """Of use only if the slot has one."""
    address = finish.ids + Int64(token * job.top_k + k) * finish.id_bytes
    return ptx.load(address, where=(token < job.tokens) & (k < job.top_k))


def _add(total: Any, values: list[Float32], weight: Float32) -> None:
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
        _add(total, numerics.unpack(words, dtype), select_(known, gate, Float32(0)))


def _add_rows(job: Any, token: Int32, vector: Int32, first: Int32, total: Any) -> None:
    lane = cute.arch.lane_idx()
    row, gate, known = read_slot(job, token, first + lane % UNROLL)
    row, gate = Int32(select_(known, row, Int32(-1))), Float32(select_(known, gate, Float32(0)))
    _wait_for_band(job)
    column, inside = job.y + Int64(vector) * 16, vector < job.vectors
    owners = [(lane & -UNROLL) + i for i in range(UNROLL)]
    rows = [
        ptx.load(ptx.offset(column, its, job.vectors * 16), count=4, where=inside & (its >= 0))
        for its in [cute.arch.shuffle_sync(row, owner) for owner in owners]
    ]
    cute.arch.sync_warp()
    for words, owner in zip(rows, owners, strict=True):
        _add(total, numerics.unpack(words, "bfloat16"), cute.arch.shuffle_sync(gate, owner))


def store(spec: CombineSpec, job: Any, token: Int32, vector: Int32, total: Any) -> None:
    words = numerics.pack([total[i] for i in range(VECTOR)], spec.dtype)
    address = job.out + Int64(token * job.vectors + vector) * (4 * len(words))
    inside = (token < job.tokens) & (vector < job.vectors)
    for i in range(0, len(words), 4):
        ptx.store(address + 4 * i, *words[i : i + 4], where=inside)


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
        grid=(ceil_div(job.tokens * job.band, THREADS), ceil_div(job.vectors, job.band), 1),
        block=(THREADS, 1, 1),
        min_blocks_per_mp=8,  # or the assembler saves registers by loading one row at a time
        preferred_smem_carveout=-1,  # the default, which that would change
        stream=stream,
        use_pdl=not ptx.before_hopper(),
    )
