"""The datacentre Blackwell GEMM, on the scheduler, loaders and epilogue of the Hopper one.

It has not been run on a Blackwell GPU: see docs/blackwell.md.
"""

from typing import Any

from cutlass import Constexpr, Int64, cute

from moefp8.kernels.config.arguments import Matrix, Problem
from moefp8.kernels.config.blackwell_spec import BlackwellSpec
from moefp8.kernels.config.protocol import TOKEN_WARPS
from moefp8.kernels.config.spec import WARP
from moefp8.kernels.device.gemm import scheduler
from moefp8.kernels.device.gemm.blackwell import loop
from moefp8.kernels.device.gemm.epilogues import Output
from moefp8.kernels.device.gemm.kernel import Map, tensor_maps
from moefp8.kernels.device.gemm.token_loader import load_tokens
from moefp8.kernels.device.gemm.weight_loader import load_weights
from moefp8.kernels.device.isa import ptx, tcgen05

PATIENCE = 10 * 10**9  # nanoseconds: a wait at a barrier traps after this, and does not hang
MATH_WARPS = 8
MMA_WARP, SCHEDULER_WARP, WEIGHT_WARP, FIRST_TOKEN_WARP = range(MATH_WARPS, MATH_WARPS + 4)


@cute.kernel
def blackwell_gemm(
    spec: Constexpr[BlackwellSpec],
    problem: Problem,
    a: Matrix,
    b: Matrix,
    out: Matrix,
    a_map: Map,
    b_map: Map,
) -> None:
    warp = cute.arch.warp_idx()
    if warp == 0:
        with cute.arch.elect_one():
            loop.initialise(spec)
    elif warp == 1:
        ptx.prefetch_map(ptx.map_address(b_map))
        ptx.prefetch_map(ptx.map_address(a_map))
    _meet(spec)  # the barriers exist, and so does the block that shares the allocation
    if warp == MMA_WARP:
        tcgen05.allocate(loop.address_slot(spec), spec.tensor_columns, spec.cluster)
    _meet(spec)
    memory = ptx.load(loop.address_slot(spec))
    # Someone else's kernel may take any time to end, which must not count against a bounded wait.
    if problem.early == 0:
        ptx.wait_for_previous_kernel()

    if warp < MATH_WARPS:
        loop.accumulate(spec, problem, Output(out, Int64(0), Int64(0)), memory, warp)
    elif warp == MMA_WARP:
        loop.issue(spec, problem, memory)
    elif warp == SCHEDULER_WARP:
        if cute.arch.block_idx()[0] % spec.cluster == 0:
            scheduler.schedule(spec, problem)
    elif warp == WEIGHT_WARP:
        load_weights(spec, problem, b, (ptx.map_address(b_map),))
    else:
        load_tokens(spec, problem, a, ptx.map_address(a_map), warp - FIRST_TOKEN_WARP)

    _meet(spec)  # neither block uses tensor memory, or signals the other, any more
    if warp == MMA_WARP:
        tcgen05.free(memory, spec.tensor_columns, spec.cluster)


def _meet(spec: BlackwellSpec) -> None:
    """A barrier for the whole cluster, which orders shared memory and tensor memory."""
    tcgen05.fence_before_signal()
    cute.arch.sync_warp()
    if spec.collective:
        cute.arch.cluster_arrive()
        cute.arch.cluster_wait()
    else:
        cute.arch.sync_threads()
    tcgen05.fence_after_wait()


@cute.jit
def launch(
    spec: Constexpr[BlackwellSpec], problem: Problem, a: Matrix, b: Matrix, out: Matrix, stream: Any
) -> None:
    a_map, b_map = tensor_maps(spec, problem, a, b, out)[:2]
    blackwell_gemm(spec, problem, a, b, out, a_map, b_map).launch(
        grid=(problem.blocks, 1, 1),
        block=((FIRST_TOKEN_WARP + TOKEN_WARPS) * WARP, 1, 1),
        cluster=(spec.cluster, 1, 1) if spec.collective else None,
        smem=spec.shared_bytes,
        min_blocks_per_mp=1,
        preferred_smem_carveout=100,
        stream=stream,
        use_pdl=True,
    )
