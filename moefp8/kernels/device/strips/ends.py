"""What every strip kernel does with a row's sums: biases, the weighted sum and the stores."""

from typing import Any

from cutlass import Constexpr, Float32, Int32, cute, select_

from moefp8.core.constants import SCALE_BLOCK, round_up
from moefp8.kernels.config.spec import StripSpec
from moefp8.kernels.config.strips import MAX_TOP_K, ROWS
from moefp8.kernels.device.isa import numerics, ptx
from moefp8.kernels.device.isa.numerics import SIZE


def bias_of(job: Any, bias: Any, expert: Int32, half: Any, column: Int32, wanted: Any) -> Float32:
    exists = wanted & (bias.address != 0) & (column < job.n)
    row = bias.address + expert * bias.stride
    return numerics.load_float(row, half * job.n + column, bias.type, exists)


def gate_of(job: Any, chosen: Any) -> Float32:
    """Lane r gets that of rank r, or zero."""
    has_rank = cute.arch.lane_idx() < chosen.total
    return numerics.load_float(job.gates, chosen.slot, job.gate_type, has_rank)


def store_activation(
    spec: StripSpec, job: Any, rank: Int32, column: Int32, value: Float32, where: Any
) -> None:
    _store(job, spec.between, rank * round_up(job.n, SCALE_BLOCK) + column, value, where)


def added_to(spec: StripSpec, job: Any, column: Int32, where: Any) -> Float32:
    """What the caller adds to the result, if anything."""
    row = job.added + cute.arch.block_idx()[1] * job.added_stride
    kind = Int32(list(SIZE).index(spec.dtype))
    return numerics.load_float(row, column, kind, where & (job.added != 0))


@cute.jit
def store_sum(
    spec: Constexpr[StripSpec],
    job: Any,
    rows: Int32,
    experts: Int32,
    gate: Float32,
    added: Float32,
    column: Int32,
    where: Any,
) -> None:
    """For a warp. `rows` has a bias and a sum for each rank and each of 16 columns."""
    total = Float32(0)
    if experts <= MAX_TOP_K // 2:  # the block's next strip waits for this chain
        total = _weighted_sum(rows, experts, gate, MAX_TOP_K // 2)
    else:
        total = _weighted_sum(rows, experts, gate, MAX_TOP_K)
    both = numerics.plus(numerics.through(total, spec.dtype), added)
    _store(job, spec.dtype, column, Float32(select_(job.added != 0, both, total)), where)


def _weighted_sum(rows: Int32, experts: Int32, gate: Float32, most: int) -> Float32:
    """As in `combine`: the biases and then the rows, in slot order. Ranks to spare add zeros."""
    first, ranks = rows + cute.arch.lane_idx() % ROWS * 8, range(most)
    pairs = [ptx.load(first + rank * ROWS * 8, Float32, 2, rank < experts) for rank in ranks]
    gates, total = [cute.arch.shuffle_sync(gate, rank) for rank in ranks], Float32(0)
    for values in zip(*pairs, strict=True):
        for value, weight in zip(values, gates, strict=True):
            total = numerics.fma(value, weight, total)
    return total


def _store(job: Any, dtype: str, index: Int32, value: Float32, where: Any) -> None:
    address = job.target + cute.arch.block_idx()[1] * job.target_stride + index * SIZE[dtype]
    word = numerics.pack([value, value], dtype)[0]
    if dtype == "float32":
        ptx.store(address, word, where=where)
    else:
        ptx.store_low(address, word, 16, where=where)
