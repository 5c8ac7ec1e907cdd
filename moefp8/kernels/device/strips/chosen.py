"""A token's experts: given, or chosen by the gate/up kernel from the router's logits."""

from typing import Any, NamedTuple

import cutlass
from cutlass import Constexpr, Int32, cute

from moefp8.kernels.config.arguments import Routing, Strips
from moefp8.kernels.config.spec import WARP, StripSpec
from moefp8.kernels.config.strips import MATH_THREADS
from moefp8.kernels.device.isa import choice, ptx

_POSTED = f"2, {MATH_THREADS + WARP}"  # a barrier, and its threads


class Chosen(NamedTuple):
    """The token's slots that name an expert. Lane r holds the r-th, and r is its *rank*."""

    total: Int32
    slot: Int32
    expert: Int32


def read_ids(job: Any, given: Any = True) -> list[Int32]:
    """The two words of an id for each lane. `known` takes them, once they are needed."""
    lane = cute.arch.lane_idx()
    address = job.ids + (cute.arch.block_idx()[1] * job.top_k + lane) * job.id_bytes
    exists = (lane < job.top_k) & given
    return [
        ptx.load(address, where=exists),
        ptx.load(address + 4, where=exists & (job.id_bytes == 8)),
    ]


def known(job: Any, ids: list[Int32]) -> Chosen:
    lane, (low, high) = cute.arch.lane_idx(), ids
    exists = (lane < job.top_k) & (high == 0) & (low >= 0) & (low < job.experts)
    mask = Int32(cute.arch.vote_ballot_sync(exists))
    source = ptx.asm("fns.b32 $0, $1, 0, $2;", mask, lane + 1, outputs=[Int32], pure=True) & 31
    slot = cute.arch.block_idx()[1] * job.top_k + source
    return Chosen(Int32(cute.arch.popc(mask)), slot, cute.arch.shuffle_sync(low, source))


@cute.jit
def for_the_loader(spec: Constexpr[StripSpec], job: Strips, routing: Routing, posted: Int32) -> Any:
    """It starts by waiting for what it needs."""
    if cutlass.const_expr(spec.down):
        ptx.start_next_kernel()
        ptx.see_finished_kernels()  # the ids and the weights
        return known(job, read_ids(job))
    ptx.wait_for_previous_kernel()
    low, high = read_ids(job, routing.tokens == 0)
    if routing.tokens != 0:
        low = _route(job, routing, posted)
    return known(job, [low, high])


@cute.jit
def _route(job: Strips, routing: Routing, posted: Int32) -> Int32:
    """Every block makes the choice for itself, in the memory of its first stage."""
    lane, token, memory = cute.arch.lane_idx(), cute.arch.block_idx()[1], ptx.shared_memory()
    divisor = choice.rank_experts(routing, token, memory)
    own = cutlass.min(lane, job.top_k - 1)
    expert, gate = choice.ranked(routing, memory, own, divisor)
    ptx.store(posted + own * 4, expert)
    cute.arch.fence_proxy("async.shared", space="cta")  # before TMA writes that stage
    cute.arch.sync_warp()
    ptx.asm(f"bar.arrive {_POSTED};")
    # The down kernel reads these before its wait, but starts only once this warp has let it.
    if cute.arch.block_idx()[0] == job.blocks - 1:
        choice.store(routing, token, own, expert, gate)
        ptx.asm("fence.acq_rel.gpu;")
        cute.arch.sync_warp()
    return expert


@cute.jit
def for_the_math(job: Strips, routing: Routing, ids: list, posted: Int32) -> Any:
    """Of the gate/up kernel, with `read_ids(job, routing.tokens == 0)`."""
    low, lane = ids[0], cute.arch.lane_idx()
    if routing.tokens != 0:
        ptx.asm(f"bar.sync {_POSTED};")
        low = ptx.load(posted + lane * 4, where=lane < job.top_k)
    return known(job, [low, ids[1]])
