"""How a banded GEMM tells the weighted sum, which runs beside it, that a band is written.

A block's tiles come in the order of their bands. So a math warp that gets a tile of a later band
is past all before that one, whether or not it had tiles in them, and adds one to their counts. A
band is whole once its count is the number of math warps. The last band has no count: the weighted
sum waits for the kernel's end. The GEMM itself never waits for the sum.
"""

from typing import Any

import cutlass
from cutlass import Constexpr, Int32, cute, select_

from moefp8.kernels.config.arguments import Problem
from moefp8.kernels.config.spec import LINE, WARP, GemmSpec
from moefp8.kernels.device.gemm.pipeline import Tile
from moefp8.kernels.device.isa import ptx


def band_of(spec: GemmSpec, problem: Any, tile: Tile) -> Int32:
    """After the last tile, it is the last band."""
    if not spec.banded:
        return Int32(0)
    return Int32(select_(tile.expert < 0, problem.n - 1, tile.column)) >> problem.band_shift


@cute.jit
def report(spec: Constexpr[GemmSpec], problem: Problem, passed: Int32, tile: Tile) -> None:
    """The bands from `passed` up to this tile's. Call it late, when their stores have landed."""
    if cutlass.const_expr(spec.banded):
        band = band_of(spec, problem, tile)
        if band > passed:
            if cutlass.const_expr(not spec.swapped):
                cute.arch.cp_async_bulk_wait_group(0)
                cute.arch.fence_proxy("async.global")
            cute.arch.sync_warp()
            for done in cutlass.range(passed + cute.arch.lane_idx(), band, WARP, unroll=1):
                ptx.announce(problem.progress + done * LINE)
            cute.arch.sync_warp()
