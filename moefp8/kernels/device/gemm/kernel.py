"""The GEMM: persistent and warp-specialised, for every layout and every epilogue."""

from typing import Any, TypeAlias

import cutlass
from cutlass import Constexpr, GridConstant, Int32, Int64, cute, select_
from cutlass.experimental.cuda import tensor_map as tma

from moefp8.kernels.config.arguments import BY_L2, MASKED, Matrix, Problem
from moefp8.kernels.config.spec import RESERVED, SLAB_ROWS, WARP, WARPGROUP, GemmSpec
from moefp8.kernels.config.staging import ROW_BYTES, STEP
from moefp8.kernels.device import formats
from moefp8.kernels.device.gemm import (
    mainloop,
    pipeline,
    scheduler,
    token_loader,
    weight_loader,
)
from moefp8.kernels.device.gemm.epilogues import Output
from moefp8.kernels.device.gemm.loaders import token_width
from moefp8.kernels.device.isa import ptx
from moefp8.kernels.device.isa.maps import tensor_map
from moefp8.kernels.device.isa.numerics import SIZE

Map: TypeAlias = GridConstant[tma.TensorMap]
PREFETCH_WARPS = 8  # that prefetch a short GEMM's first lines; more delay its loads


@cute.kernel
def gemm(
    spec: Constexpr[GemmSpec],
    problem: Problem,
    a: Matrix,
    b: Any,
    out: Matrix,
    curve: Any,
    bias: Any,
    a_map: Map,
    b_map: Map,
    third_map: Map,
    fourth_map: Map,
) -> None:
    """See `tensor_maps`."""
    maps = tuple(map(ptx.map_address, (a_map, b_map, third_map, fourth_map)))
    if cute.arch.warp_idx() == 1:
        ptx.prefetch_map(maps[1])
        ptx.prefetch_map(maps[0])
        for i in cutlass.range_constexpr(len(spec.staging.planes)):
            ptx.prefetch_map(maps[2 + i])
        if cutlass.const_expr(spec.buffers.end > spec.buffers.tables):
            formats.module_of(spec.weights).write_tables(pipeline.buffers(spec).tables)
    output = Output(out, maps[2], maps[3], curve, bias, problem.n)
    _take_roles(spec, problem, a, b, output, maps)


@cute.kernel
def portable_gemm(
    spec: Constexpr[GemmSpec],
    problem: Problem,
    a: Matrix,
    b: Any,
    out: Matrix,
    curve: Any,
    bias: Any,
) -> None:
    output = Output(out, Int64(0), Int64(0), curve, bias, problem.n)
    _take_roles(spec, problem, a, b, output, (None, None, None))


@cute.jit
def _take_roles(
    spec: Constexpr[GemmSpec], problem: Problem, a: Matrix, b: Any, out: Output, maps: tuple
) -> None:
    warp = cute.arch.warp_idx()
    if warp == 0:
        if ptx.is_one_lane():
            pipeline.initialise(spec)
    elif cutlass.const_expr(spec.swapped and not spec.gather):  # noqa: SIM102
        if (warp >= 2) & (warp < 2 + PREFETCH_WARPS):
            thread = cute.arch.thread_idx()[0] - 2 * WARP
            weight_loader.prefetch_first_tile(spec, problem, b, thread)
    _sync_cluster(spec)  # no barrier is used, from either block, before it exists

    if warp < spec.math_warps:
        if cutlass.const_expr(spec.shifts_registers):
            cute.arch.setmaxregister_increase(spec.math_registers)
        if warp == 0:
            weight_loader.prefetch_weights(spec, problem, b)
        mainloop.multiply(spec, problem, b, out, warp)
    else:
        if cutlass.const_expr(spec.shifts_registers):
            cute.arch.setmaxregister_decrease(spec.loader_registers)
        role = warp - spec.math_warps
        if role == 0:
            if cute.arch.block_idx()[0] % spec.cluster == 0:
                scheduler.schedule(spec, problem)
        elif role == 1:
            weight_loader.load_weights(spec, problem, b, maps[1:])
        else:
            token_loader.load_tokens(spec, problem, a, maps[0], role - 2)
        if cutlass.const_expr(spec.loop == "portable"):
            ptx.wait_for_copies()  # without TMA, a warp must not end before its loads have

    if cutlass.const_expr(spec.cluster > 1):
        _sync_cluster(spec)  # a block stays until its partner has stopped signalling it


def _sync_cluster(spec: GemmSpec) -> None:
    if spec.cluster == 1:
        cute.arch.sync_threads()
    else:
        cute.arch.sync_warp()
        cute.arch.cluster_arrive_relaxed()
        cute.arch.cluster_wait()


def tensor_maps(spec: GemmSpec, problem: Any, a: Any, b: Any, out: Any) -> list[Any]:
    """For a and b, and then for b's planes, or for a slab of a wide tile's result and a row of it.

    One that goes unused repeats b's.
    """
    groups = select_(problem.layout == MASKED, problem.experts, Int32(1))
    box = weight_loader.weight_box(spec)
    shape = [problem.k // (STEP // box[0]), problem.n, box[2], problem.experts]
    strides = [b.row_stride, b.row_stride * problem.n, b.group_stride]
    swizzle, paired = box[0] == ROW_BYTES, Int32(problem.paired == BY_L2)
    maps = [tensor_map(b.address, 1, shape, strides, box, swizzle, paired)] * 4
    planes = formats.plane_maps(
        spec, b, [problem.k, *shape[1:]], lambda plane: weight_loader.plane_box(spec, b, plane)
    )
    maps[2 : 2 + len(planes)] = planes
    if not spec.gather:
        shape, strides = (
            [token_width(spec, problem), problem.m, groups],
            [a.row_stride, a.group_stride],
        )
        maps[0] = tensor_map(a.address, 1, shape, strides, token_loader.token_box(spec))
    if not (spec.swapped or spec.activates):
        shape, strides = [problem.n, problem.m, groups], [out.row_stride, out.group_stride]
        size = SIZE[spec.out]
        for i, rows in ((2, SLAB_ROWS), (3, 1)):
            maps[i] = tensor_map(out.address, size, shape, strides, (ROW_BYTES // size, rows, 1))
    return maps


def launch(spec: GemmSpec, problem: Any, a: Any, b: Any, out: Any, stream: Any) -> None:
    """For an epilogue that only stores."""
    launch_activating(spec, problem, a, b, out, None, None, stream)


@cute.jit
def launch_activating(
    spec: Constexpr[GemmSpec],
    problem: Problem,
    a: Matrix,
    b: Any,
    out: Matrix,
    curve: Any,
    bias: Any,
    stream: Any,
) -> None:
    if cutlass.const_expr(spec.loop == "portable"):
        kernel = portable_gemm(spec, problem, a, b, out, curve, bias)
    else:
        kernel = gemm(spec, problem, a, b, out, curve, bias, *tensor_maps(spec, problem, a, b, out))
    kernel.launch(
        grid=(problem.blocks, 1, 1),
        block=((spec.math_groups + 1) * WARPGROUP, 1, 1),
        cluster=(spec.cluster, 1, 1) if spec.cluster > 1 else None,
        smem=spec.shared_bytes,
        min_blocks_per_mp=2 if 2 * spec.shared_bytes + RESERVED <= spec.shared_limit else 1,
        preferred_smem_carveout=100,
        stream=stream,
        use_pdl=not ptx.before_hopper(),
    )
