"""Top-k routing: one warp to a token."""

from typing import Any

import cutlass
from cutlass import Constexpr, Int32, cute

from moefp8.core.constants import ceil_div
from moefp8.kernels.config.arguments import Routing
from moefp8.kernels.config.spec import WARP, RouteSpec
from moefp8.kernels.device.isa import choice, ptx
from moefp8.kernels.device.isa.choice import WARP_BYTES

WARPS = 2  # with the most experts, more would not fit Ada's shared memory


@cute.jit
def route_token(job: Routing, token: Int32) -> None:
    """For a whole warp, with `WARP_BYTES` of shared memory for each expert."""
    memory = ptx.shared_memory() + cute.arch.warp_idx() * job.experts * WARP_BYTES
    if token < job.tokens:
        divisor = choice.rank_experts(job, token, memory)
        for k in cutlass.range(cute.arch.lane_idx(), job.top_k, WARP, unroll=1):
            choice.store(job, token, k, *choice.ranked(job, memory, k, divisor))


@cute.kernel
def route(job: Routing) -> None:
    ptx.wait_for_previous_kernel()
    ptx.start_next_kernel()
    route_token(job, cute.arch.block_idx()[0] * WARPS + cute.arch.warp_idx())


@cute.jit
def launch(spec: Constexpr[RouteSpec], job: Routing, stream: Any) -> None:
    route(job).launch(
        grid=(ceil_div(job.tokens, WARPS), 1, 1),
        block=(WARPS * WARP, 1, 1),
        smem=WARPS * job.experts * WARP_BYTES,
        stream=stream,
        use_pdl=not ptx.before_hopper(),
    )
