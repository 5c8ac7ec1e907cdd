"""The weighted sum of each token's expert rows: in float32, in slot order, with no atomics.

Behind a banded GEMM, a row of the grid starts when its band of columns is written, and finds it in
L2. Few multiprocessors are free then, so a thread takes several vectors. The last band has the
whole card, and rows enough for one each. Eight lanes share a line of each of a token's rows.
"""

from collections.abc import Iterator
from typing import Any

import cutlass
from cutlass import Constexpr, Float32, Int32, Int64, cute, select_

from moefp8.core.constants import ceil_div
from moefp8.kernels.config.arguments import BFLOAT16, FLOAT16, Combine, Finish, Vectors
from moefp8.kernels.config.spec import LINE, VECTOR, WARP, CombineSpec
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
    row, token = cute.arch.block_idx()[1], numerics.quotient(unit, job.width)
    if row == 0:
        _drop_lines(job.x, job.x_lines, unit)
    slots = _slots(job, token, Int32(0))
    if cutlass.const_expr(spec.finish != "bias"):
        _wait_for_band(job)
    band = cutlass.min(row, job.early_bands)
    first = band * job.band + (row - band) * job.width
    end = first + Int32(select_(row < job.early_bands, job.band, job.width))
    while first < end:
        _sum(spec, job, finish, bias, token, first + unit - token * job.width, slots)
        first += job.width
    if row == job.early_bands:
        _drop_lines(job.h, job.h_lines, unit)


@cute.jit
def _sum(
    spec: Constexpr[CombineSpec],
    job: Combine,
    finish: Finish,
    bias: Vectors,
    token: Int32,
    vector: Int32,
    slots: tuple[Int32, Float32],
) -> None:
    """`slots` are the token's first eight, which are most often all."""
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
        _wait_for_band(job)
    _add_rows(job, vector, *slots, total)
    for first in cutlass.range(UNROLL, job.top_k, UNROLL, unroll=1):
        _add_rows(job, vector, *_slots(job, token, first), total)
    store(spec, job, token, vector, total)
    # Only now: dropping a line that is still on its way stalls L2.
    if job.drops != 0:
        cute.arch.sync_warp()
        _drop_rows(job, vector, slots[0])
        for first in cutlass.range(UNROLL, job.top_k, UNROLL, unroll=1):
            _drop_rows(job, vector, _slots(job, token, first)[0])


@cute.jit
def _wait_for_band(job: Combine) -> None:
    band = cute.arch.block_idx()[1]
    if band >= job.early_bands:
        ptx.wait_for_previous_kernel()
    else:
        if cute.arch.thread_idx()[0] == 0:
            ptx.wait_for_count(job.progress + band * LINE, job.warps)
        cute.arch.sync_threads()


@cute.jit
def _drop_lines(start: Int64, lines: Int32, unit: Int32) -> None:
    for line in cutlass.range(unit, lines, cute.arch.grid_dim()[0] * THREADS, unroll=1):
        ptx.discard(ptx.offset(start, line, LINE))


def _drop_rows(job: Any, vector: Int32, row: Int32) -> None:
    own = cute.arch.lane_idx() % UNROLL
    line = ptx.offset(job.y + Int64(vector - own) * 16, row, job.vectors * 16)
    ptx.discard(line, (row >= 0) & (vector < job.vectors))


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


def _slots(job: Any, token: Int32, first: Int32) -> tuple[Int32, Float32]:
    """A row and its gate for each of eight lanes. Without an expert they are -1 and 0."""
    row, gate, known = read_slot(job, token, first + cute.arch.lane_idx() % UNROLL)
    return Int32(select_(known, row, Int32(-1))), Float32(select_(known, gate, Float32(0)))


def _of_eight(value: Any) -> Iterator[Any]:
    """Each value of the eight lanes that share a line, when it is due."""
    segments = (WARP - UNROLL) << 8 | WARP - 1
    return (cute.arch.shuffle_sync(value, i, mask_and_clamp=segments) for i in range(UNROLL))


def _add_rows(job: Any, vector: Int32, row: Int32, gate: Float32, total: Any) -> None:
    column, inside = job.y + Int64(vector) * 16, vector < job.vectors
    policy = ptx.policy_of(job.streamed)
    rows = [
        ptx.load_under(policy, ptx.offset(column, its, job.vectors * 16), inside & (its >= 0))
        for its in list(_of_eight(row))
    ]
    cute.arch.sync_warp()
    for words, weight in zip(rows, _of_eight(gate), strict=True):
        _add(total, numerics.unpack(words, "bfloat16"), weight)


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
    last = ceil_div(job.vectors - job.early_bands * job.band, job.width)
    combine(spec, job, finish, bias).launch(
        grid=(ceil_div(job.tokens * job.width, THREADS), job.early_bands + last, 1),
        block=(THREADS, 1, 1),
        # Without this, the assembler saves registers by loading one row at a time.
        min_blocks_per_mp=8 if spec.finish == "nothing" else 6,
        preferred_smem_carveout=-1,  # the default, which that would change
        stream=stream,
        use_pdl=not ptx.before_hopper(),
    )
