"""The two strip kernels. Each block serves one token.

The gate/up kernel writes activations, by rank. The down kernel holds a strip of all the token's
experts, so it makes the weighted sum itself. FP8 weights go by `loader` and `products`, and those
that are expanded by `piece_loader` and `piece_products`.
"""

from typing import Any, TypeAlias

import cutlass
from cutlass import Constexpr, GridConstant, cute
from cutlass.experimental.cuda import tensor_map as tma

from moefp8.kernels.config import pieces, strips
from moefp8.kernels.config.arguments import Curve, Routing, Strips, Vectors
from moefp8.kernels.config.spec import WARP, StripSpec
from moefp8.kernels.config.staging import ROW_BYTES, STEP
from moefp8.kernels.config.strips import MATH_THREADS, ROWS, UNITS
from moefp8.kernels.device import formats
from moefp8.kernels.device.isa import ptx
from moefp8.kernels.device.isa.maps import tensor_map
from moefp8.kernels.device.strips import loader, piece_loader, piece_products, products

Map: TypeAlias = GridConstant[tma.TensorMap]


@cute.kernel
def strip_product(
    spec: Constexpr[StripSpec],
    job: Strips,
    b: Any,
    routing: Routing,
    curve: Curve,
    bias: Vectors,
    b_map: Map,
    first_plane: Map,
    second_plane: Map,
) -> None:
    warp = cute.arch.warp_idx()
    maps = tuple(map(ptx.map_address, (b_map, first_plane, second_plane)))
    if warp == UNITS:
        for i in cutlass.range_constexpr(1 + len(spec.staging.planes)):
            ptx.prefetch_map(maps[i])
    elif warp == 0:
        if ptx.is_one_lane():
            for index in cutlass.range(job.stages, unroll=1):
                _initialise(spec, job, index)
            cute.arch.mbarrier_init_fence()
    elif cutlass.const_expr(spec.staging.tables and spec.operand == "fp8"):  # noqa: SIM102
        if warp == 1:
            tables = ptx.shared_memory() + piece_loader.offsets(spec, job).tables
            formats.module_of(spec.weights).write_tables(tables)
    cute.arch.sync_threads()
    if warp == UNITS:
        _loader(spec).load_weights(spec, job, b, routing, maps)
    elif cutlass.const_expr(spec.down):
        _math(spec).down(spec, job, b, bias)
    else:
        _math(spec).gate_up(spec, job, b, routing, curve, bias)


def _loader(spec: StripSpec) -> Any:
    return piece_loader if spec.expands else loader


def _math(spec: StripSpec) -> Any:
    return piece_products if spec.expands else products


def _initialise(spec: StripSpec, job: Any, index: Any) -> None:
    own = (piece_loader.slot if spec.expands else loader.stage)(spec, job, index)
    ptx.barrier_init(own.full, pieces.full_arrivals(spec) if spec.expands else strips.FULL_ARRIVALS)
    ptx.barrier_init(own.empty, strips.EMPTY_ARRIVALS)


def _maps(spec: StripSpec, job: Any, b: Any) -> list[Any]:
    """Of the codes, and of each plane. One that goes unused repeats the first."""
    halves = 1 + spec.gated
    shape = [job.k // (STEP // spec.staging.row_bytes), job.n, halves, job.experts]
    strides = [b.row_stride, b.row_stride * job.n, b.group_stride]
    rows = (ROWS, 1) if spec.expands else (ROWS // halves, halves)
    codes = tensor_map(b.address, 1, shape, strides, (ROW_BYTES, *rows, 1))

    def box(plane: Any) -> tuple:
        return *rows, plane.entries * pieces.depth(spec) >> formats.shift(spec, b), 1

    return [codes, *formats.plane_maps(spec, b, [job.k, *shape[1:]], box), codes, codes][:3]


@cute.jit
def launch(
    spec: Constexpr[StripSpec],
    job: Strips,
    b: Any,
    routing: Routing,
    curve: Curve,
    bias: Vectors,
    stream: Any,
) -> None:
    strip_product(spec, job, b, routing, curve, bias, *_maps(spec, job, b)).launch(
        grid=(job.blocks, job.tokens, 1),
        block=(MATH_THREADS + WARP, 1, 1),
        smem=job.shared_bytes,
        min_blocks_per_mp=2,
        preferred_smem_carveout=100,
        stream=stream,
        use_pdl=True,
    )
