"""How the down GEMM starts on the multiprocessors that the gate/up GEMM's last tiles leave idle.

A block's tiles come in the order of their experts. So a math warp of gate/up that gets a tile
beyond the *first experts* has written all that it will of theirs, and adds one to a count. Once the
count is full, the down GEMM works on those experts, and only for the others does it wait for the
kernel's end. No block of it starts before all of gate/up's have, and those never wait for it.
"""

from typing import Any

from cutlass import Constexpr, Int32, Uint32, const_expr, cute

from moefp8.kernels.config.arguments import Problem
from moefp8.kernels.config.spec import GemmSpec
from moefp8.kernels.device.isa import ptx


def _leaves_first(problem: Any, before: Int32, expert: Int32) -> Any:
    """Between two tiles' experts. The end, which is negative, lies beyond all."""
    return (before < problem.first_experts) & (Uint32(expert) >= Uint32(problem.first_experts))


@cute.jit
def report(spec: Constexpr[GemmSpec], problem: Problem, before: Int32, expert: Int32) -> None:
    """For a math warp, on getting a tile. Before its first, it is at expert 0."""
    if const_expr(spec.activates and spec.gather):  # noqa: SIM102
        if _leaves_first(problem, before, expert):
            cute.arch.sync_warp()
            if cute.arch.lane_idx() == 0:
                ptx.announce(problem.relay)
            cute.arch.sync_warp()


def _wait_for_all() -> None:
    """The next kernel, which starts only now, may rely on all before this one."""
    ptx.wait_for_previous_kernel()
    ptx.start_next_kernel()


@cute.jit
def wait_at_start(spec: Constexpr[GemmSpec], problem: Problem) -> None:
    """For the token loaders, on which every result depends."""
    if spec.gather or problem.first_experts == 0:
        _wait_for_all()
    else:
        ptx.wait_for_count(problem.relay, problem.relayed)
        if const_expr(not ptx.before_hopper()):
            cute.arch.fence_proxy("async.global")


@cute.jit
def wait_for(spec: Constexpr[GemmSpec], problem: Problem, before: Int32, expert: Int32) -> None:
    """For those, on getting a tile. Each band meets the experts anew, and then need not wait."""
    if const_expr(not spec.gather):  # noqa: SIM102
        if _leaves_first(problem, before, expert):
            _wait_for_all()
            ptx.see_finished_kernels()  # L1 may hold the others' scales from beside the first's
