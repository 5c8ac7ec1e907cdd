"""The math warps' first work: the tokens go to shared memory, normed or activated on their way."""

from typing import Any

import cutlass
from cutlass import Constexpr, Float32, Int32, cute, select_

from moefp8.kernels.config import projection
from moefp8.kernels.config.arguments import Curve, Projection
from moefp8.kernels.config.projection import MATH_THREADS, WARPS
from moefp8.kernels.config.spec import VECTOR, WARP, ProjectSpec
from moefp8.kernels.device.isa import activation, numerics, ptx
from moefp8.kernels.device.isa.numerics import fma, plus, times

UNROLL = 4


def sync() -> None:
    cute.arch.barrier(barrier_id=1, number_of_threads=MATH_THREADS)


def addresses(job: Any) -> Any:
    at = projection.offsets(job.stages, job.tokens, job.k, Int32(job.norm != 0))
    return type(at)(*(ptx.shared_memory() + offset for offset in at))


@cute.jit
def fetch_norm(job: Projection) -> None:
    """Its weight, which need not wait for the previous kernel."""
    if job.norm != 0:
        for byte in cutlass.range(
            cute.arch.thread_idx()[0] * 16, 2 * job.k, MATH_THREADS * 16, unroll=1
        ):
            ptx.copy_chunk(addresses(job).norm + byte, job.norm + byte)


@cute.jit
def prepare(spec: Constexpr[ProjectSpec], job: Projection, curve: Curve) -> None:
    """Each token has 2 ** `team_shift` warps."""
    warp, team = cute.arch.warp_idx(), Int32(WARP) << job.team_shift
    token, own = warp >> job.team_shift, (cute.arch.thread_idx()[0] & (team - 1)) * 16
    size = Int32(select_(token < job.tokens, 2 * job.k, Int32(0)))
    row = addresses(job).tokens + token * projection.token_pitch(job.k)
    squares = Float32(0)
    if job.up == 0:
        for first in cutlass.range(own, size, UNROLL * 16 * team, unroll=1):
            squares = _copy(
                spec, job.x + token * job.x_stride, row, (first, size, 16 * team), squares
            )
    else:
        for byte in cutlass.range(own, size, 16 * team, unroll=1):
            sources = job.x + token * job.x_stride, job.up + token * job.up_stride
            words = [ptx.load(source + byte, count=4) for source in sources]
            h = activation.activate("gated", curve, [numerics.unpack(w, spec.dtype) for w in words])
            ptx.store(row + byte, *numerics.pack(h, spec.dtype))
    if job.norm != 0:
        factor = _factor(job, token, squares)
        for byte in cutlass.range(own, size, 16 * team, unroll=1):
            _norm(spec, job, token, row, byte, factor)
    sync()


def _copy(spec: ProjectSpec, source: Any, row: Int32, span: tuple, squares: Float32) -> Float32:
    first, size, stride = span
    places = [first + i * stride for i in range(UNROLL)]
    loaded = [ptx.load(source + byte, count=4, where=byte < size) for byte in places]
    for byte, words in zip(places, loaded, strict=True):
        ptx.store(row + byte, *words, where=byte < size)
        own = Float32(0)
        for value in numerics.unpack(words, spec.dtype):
            own = fma(value, value, own)
        squares = plus(squares, own)
    return squares


def _factor(job: Any, token: Int32, squares: Float32) -> Float32:
    board = addresses(job).squares
    total = numerics.across_lanes(squares, plus, 1, 2, 4, 8, 16)
    ptx.store(board + cute.arch.warp_idx() * 4, total, where=cute.arch.lane_idx() == 0)
    ptx.wait_for_copies()
    sync()
    total = Float32(0)
    for warp, value in enumerate(
        v for i in range(0, WARPS, 4) for v in ptx.load(board + 4 * i, Float32, 4)
    ):
        total = plus(total, select_(Int32(warp) >> job.team_shift == token, value, Float32(0)))
    mean = fma(total, job.inverse_k, job.eps)
    return ptx.asm("rsqrt.approx.f32 $0, $1;", mean, outputs=[Float32], pure=True)


def _norm(spec: ProjectSpec, job: Any, token: Int32, row: Int32, byte: Int32, factor: Any) -> None:
    sources = (ptx.load(start + byte, count=4) for start in (row, addresses(job).norm))
    values, weights = (numerics.unpack(words, spec.dtype) for words in sources)
    units = [times(value, factor) for value in values]
    rounded = numerics.unpack(numerics.pack(units, spec.dtype), spec.dtype)
    units = [Float32(select_(job.rounded != 0, rounded[i], units[i])) for i in range(VECTOR)]
    scaled = [times(u, plus(weight, job.offset)) for u, weight in zip(units, weights, strict=True)]
    words = numerics.pack(scaled, spec.dtype)
    ptx.store(row + byte, *words)
    ptx.store(job.normed + token * (2 * job.k) + byte, *words, where=cute.arch.block_idx()[0] == 0)
