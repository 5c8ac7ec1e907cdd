"""One warp's choice of a token's experts.

Choices are made on integer keys that sort like the scores, so that one instruction finds a warp's
best, and so that "taken" and "dropped" can rank below every number.
"""

import operator
from collections.abc import Callable
from typing import Any

import cutlass
from cutlass import Float32, Int32, Int64, cute, select_

from moefp8.kernels.config.arguments import SOFTMAX, SQRT_SOFTPLUS, Routing
from moefp8.kernels.config.spec import WARP
from moefp8.kernels.device.isa import ptx
from moefp8.kernels.device.isa.numerics import across_lanes, larger, load_float

WARP_BYTES = 12  # a score, a key and a spare word
UNROLL, FEW = 8, 4  # experts that a lane has in hand
NONE = UNROLL * WARP
TAKEN = -(2**31)
DROPPED = TAKEN + 1
FLOAT_MAX = 3.4028234663852886e38
ALL_LANES = (1, 2, 4, 8, 16)


def _flip(bits: Int32) -> Int32:
    """From a float's bits to its key, and back."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


def _key(value: Float32) -> Int32:
    return _flip(Float32(select_(value == 0, Float32(0), value)).bitcast(Int32))


def _finite(value: Float32) -> Float32:
    """NaN becomes the lowest number."""
    return cute.arch.fmin(cute.arch.fmax(value, -FLOAT_MAX), FLOAT_MAX)


@cute.jit
def _best(keys: Int32, count: Int32, skip: Int32) -> tuple[Int32, Int32]:
    """The largest of `count` keys in shared memory but for the one at `skip`, and its index."""
    key, index = Int32(TAKEN), Int32(0)
    for first in cutlass.range(0, count, UNROLL * WARP, unroll=1):
        for j in cutlass.range_constexpr(UNROLL):
            i = first + j * WARP + cute.arch.lane_idx()
            other = ptx.load(keys + i * 4, where=i < count)
            better = (i < count) & (i != skip) & (other > key)
            key, index = select_(better, other, key), select_(better, i, index)
    top = cute.arch.warp_redux_sync(key, "max")
    return top, cute.arch.warp_redux_sync(select_(key == top, index, count), "min")


def _mark_taken(address: Int32) -> None:
    cute.arch.sync_warp()
    ptx.store(address, TAKEN, where=cute.arch.lane_idx() == 0)
    cute.arch.sync_warp()


@cute.jit
def _score(job: Routing, token: Int32, scores: Int32, keys: Int32) -> None:
    lane = cute.arch.lane_idx()
    top = Float32(-FLOAT_MAX)
    for first in cutlass.range(0, job.experts, UNROLL * WARP, unroll=1):
        top = larger(top, _fetch(job, token, first + lane, scores, keys))
    total = Float32(0)
    if job.scoring == SOFTMAX:
        top = across_lanes(top, larger, *ALL_LANES)
        for first in cutlass.range(lane, job.experts, FEW * WARP, unroll=1):
            total = _add_powers(job, scores, first, top, total)
        total = across_lanes(total, operator.add, *ALL_LANES)
    if job.scoring == SQRT_SOFTPLUS:
        for first in cutlass.range(lane, job.experts, FEW * WARP, unroll=1):
            _rescore(job, scores, keys, first, _sqrt_softplus)
    else:
        for first in cutlass.range(lane, job.experts, FEW * WARP, unroll=1):
            _rescore(job, scores, keys, first, _share_of(job.scoring == SOFTMAX, top, total))
    cute.arch.sync_warp()


def _own(job: Any, values: Int32, first: Int32) -> list[tuple[Int32, Float32]]:
    """A lane's next few experts and their values: one at a time, a lone warp is slow."""
    experts = [first + j * WARP for j in range(FEW)]
    return [(e, ptx.load(values + e * 4, Float32, where=e < job.experts)) for e in experts]


def _add_powers(job: Any, logits: Int32, first: Int32, top: Float32, total: Float32) -> Float32:
    for e, logit in _own(job, logits, first):
        total += Float32(select_(e < job.experts, cute.math.exp(logit - top), Float32(0)))
    return total


def _share_of(softmax: Any, top: Float32, total: Float32) -> Callable[[Float32], Float32]:
    """Softmax, or else the sigmoid."""

    def score(logit: Float32) -> Float32:
        power = cute.math.exp(select_(softmax, logit - top, -logit))
        return Float32(select_(softmax, power, Float32(1)) / select_(softmax, total, 1 + power))

    return score


def _rescore(job: Any, scores: Int32, keys: Int32, first: Int32, scoring: Callable) -> None:
    """From logits and biases, to scores and keys."""
    logits, biases = _own(job, scores, first), _own(job, keys, first)
    for (e, logit), (_, bias) in zip(logits, biases, strict=True):
        score = scoring(logit)
        ptx.store(scores + e * 4, score, where=e < job.experts)
        ptx.store(keys + e * 4, _key(_finite(score + bias)), where=e < job.experts)


def _sqrt_softplus(logit: Float32) -> Float32:
    """As in PyTorch, softplus is the logit itself above 20."""
    return cute.math.sqrt(
        Float32(select_(logit > 20, logit, cute.math.log1p(cute.math.exp(logit))))
    )


def _fetch(job: Any, token: Int32, first: Int32, logits: Int32, biases: Int32) -> Float32:
    """Copy some logits and biases to shared memory, all in flight at once. Returns the largest."""
    experts = [first + j * WARP for j in range(UNROLL)]
    row, top = Int64(token) * job.experts, Float32(-FLOAT_MAX)
    loaded = [
        (
            load_float(job.logits, row + e, job.logit_type, e < job.experts),
            load_float(job.bias, e, job.bias_type, (e < job.experts) & (job.bias != 0)),
        )
        for e in experts
    ]
    for e, (logit, bias) in zip(experts, loaded, strict=True):
        ptx.store(logits + e * 4, logit, where=e < job.experts)
        ptx.store(biases + e * 4, bias, where=e < job.experts)
        top = larger(top, select_(e < job.experts, logit, top))
    return top


@cute.jit
def _drop_groups(job: Routing, keys: Int32, group_keys: Int32) -> None:
    lane, size = cute.arch.lane_idx(), job.experts // job.groups
    for group in cutlass.range(job.groups, unroll=1):
        key, index = _best(keys + group * size * 4, size, Int32(-1))
        if (job.summed == 2) & (size > 1):
            second = _best(keys + group * size * 4, size, index)[0]
            key = _key(_flip(key).bitcast(Float32) + _flip(second).bitcast(Float32))
        ptx.store(group_keys + group * 4, key, where=lane == 0)
    cute.arch.sync_warp()
    for _kept in cutlass.range(job.top_groups, unroll=1):
        _mark_taken(group_keys + _best(group_keys, job.groups, Int32(-1))[1] * 4)
    for e in cutlass.range(lane, job.experts, WARP):
        ptx.store(keys + e * 4, DROPPED, where=ptx.load(group_keys + e // size * 4) != TAKEN)
    cute.arch.sync_warp()


@cute.jit
def rank_experts(job: Routing, token: Int32, memory: Int32) -> Float32:
    """With `WARP_BYTES` of shared memory for each expert. Returns the gates' divisor."""
    scores, keys, spare = memory, memory + job.experts * 4, memory + job.experts * 8
    _score(job, token, scores, keys)
    if job.top_groups < job.groups:
        _drop_groups(job, keys, spare)
    if job.experts <= UNROLL * WARP:
        _choose_in_registers(job, keys, spare)
    else:
        for k in cutlass.range(job.top_k, unroll=1):
            expert = _best(keys, job.experts, Int32(-1))[1]
            ptx.store(spare + k * 4, expert, where=cute.arch.lane_idx() == 0)
            _mark_taken(keys + expert * 4)
    total = Float32(0)
    if job.normalize != 0:
        for first in cutlass.range(0, job.top_k, UNROLL, unroll=1):
            total = _add_scores(job, scores, spare, first, total)
    return Float32(select_(job.normalize != 0, total + 1e-20, Float32(1)))


@cute.jit
def _choose_in_registers(job: Routing, keys: Int32, chosen: Int32) -> None:
    lane, own = cute.arch.lane_idx(), cute.make_rmem_tensor(UNROLL, Int32)
    for j in cutlass.range_constexpr(UNROLL):
        e = lane + j * WARP
        own[j] = select_(
            e < job.experts, ptx.load(keys + e * 4, where=e < job.experts), Int32(TAKEN)
        )
    for k in cutlass.range(job.top_k, unroll=1):
        ptx.store(chosen + k * 4, _take_best(own), where=lane == 0)
    cute.arch.sync_warp()


def _tree(merge: Callable[[Any, Any], Any], values: list) -> Any:
    middle = len(values) // 2
    return (
        merge(_tree(merge, values[:middle]), _tree(merge, values[middle:])) if middle else values[0]
    )


def _take_best(own: Any) -> Int32:
    keys = [own[j] for j in range(UNROLL)]
    experts = [cute.arch.lane_idx() + j * WARP for j in range(UNROLL)]
    best = _tree(cutlass.max, keys)
    top = cute.arch.warp_redux_sync(best, "max")
    # A lane finds its own best while the warp finds the best of all.
    first = _tree(
        cutlass.min,
        [Int32(select_(key == best, e, Int32(NONE))) for key, e in zip(keys, experts, strict=True)],
    )
    expert = cute.arch.warp_redux_sync(select_(best == top, first, Int32(NONE)), "min")
    for j, e in enumerate(experts):
        own[j] = select_(e == expert, Int32(TAKEN), keys[j])
    return expert


def _add_scores(job: Any, scores: Int32, chosen: Int32, first: Int32, total: Float32) -> Float32:
    ranks = [first + j for j in range(UNROLL)]
    experts = [ptx.load(chosen + k * 4, where=k < job.top_k) for k in ranks]
    for score in [
        ptx.load(scores + e * 4, Float32, where=k < job.top_k)
        for k, e in zip(ranks, experts, strict=True)
    ]:
        total += score
    return total


def ranked(job: Any, memory: Int32, k: Int32, divisor: Float32) -> tuple[Int32, Float32]:
    """Afterwards: choice k, and its gate."""
    expert = ptx.load(memory + job.experts * 8 + k * 4)
    return expert, ptx.load(memory + expert * 4, Float32) / divisor * job.scale


def store(job: Any, token: Int32, k: Int32, expert: Int32, gate: Float32) -> None:
    slot = (Int64(token) * job.top_k + k) * 4
    ptx.store(job.ids + slot, expert)
    ptx.store(job.gates + slot, gate)
