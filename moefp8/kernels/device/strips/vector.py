"""The math warps' first work: the token's vector becomes an operand in shared memory.

It has *units* of 128 channels: those of the token, or of each expert's activations in turn.
"""

from typing import Any

import cutlass
from cutlass import Constexpr, Int32, cute, select_

from moefp8.core.constants import SCALE_BLOCK, blocks, round_up
from moefp8.kernels.config import pieces
from moefp8.kernels.config.arguments import Strips
from moefp8.kernels.config.spec import VECTOR, StripSpec
from moefp8.kernels.config.staging import OPERAND_BYTES, STEP, dealt
from moefp8.kernels.config.strips import MATH_THREADS, UNITS
from moefp8.kernels.device.isa import halves, mma, numerics, ptx
from moefp8.kernels.device.isa.mma import CHUNK
from moefp8.kernels.device.isa.numerics import SIZE

LANES = SCALE_BLOCK // VECTOR
AT_ONCE = MATH_THREADS // LANES  # units
FEW, MANY = 4, 8  # loads that a thread has in flight


def sync() -> None:
    cute.arch.barrier(barrier_id=1, number_of_threads=MATH_THREADS)


def steps(spec: StripSpec, job: Any) -> Int32:
    """The units of one expert, or of the token."""
    return pieces.steps(spec, job.k) if spec.expands else blocks(job.k)


def pitch(spec: StripSpec, job: Any) -> Int32:
    """Beside expanded weights, the vectors whose chunks take turns."""
    return job.top_k if spec.down else Int32(1)


@cute.jit
def prepare(spec: Constexpr[StripSpec], job: Strips, at: Any, units: Int32) -> None:
    """`at` has the offsets in shared memory."""
    done = Int32(0)
    if cutlass.const_expr(spec.down):  # its vector can be long, and memory idles until it is done
        many = MANY - 2 * (spec.expands and spec.between == "float32")  # or registers would spill
        done = round_up(cutlass.max(units - FEW * AT_ONCE, 0), many * AT_ONCE)
        _prepare_units(spec, job, at, units, Int32(0), done, many)
    _prepare_units(spec, job, at, units, done, units, FEW)
    cute.arch.fence_proxy("async.shared", space="cta")
    sync()


@cute.jit
def _prepare_units(
    spec: Constexpr[StripSpec],
    job: Strips,
    at: Any,
    units: Int32,
    start: Int32,
    stop: Int32,
    in_flight: Constexpr[int],
) -> None:
    for first in cutlass.range(start, stop, in_flight * AT_ONCE, unroll=1):
        loaded = [_read(spec, job, first + i * AT_ONCE, units) for i in range(in_flight)]
        for i in cutlass.range_constexpr(in_flight):
            if first + i * AT_ONCE < units:
                _write(spec, job, at, units, *loaded[i])


def _source_type(spec: StripSpec) -> str:
    return spec.between if spec.down else spec.dtype


def _split(spec: StripSpec, job: Any, unit: Int32) -> tuple[Any, Int32]:
    """A unit's rank, and its step."""
    rank = numerics.quotient(unit, steps(spec, job)) if spec.down else 0
    return rank, unit - rank * steps(spec, job)


def _read(spec: StripSpec, job: Any, first: Int32, units: Int32) -> tuple[Int32, Int32, list]:
    """A half warp's unit, the values that its row has from this thread on, and their words."""
    thread, dtype = cute.arch.thread_idx()[0], _source_type(spec)
    unit, column = first + thread // LANES, thread % LANES * VECTOR
    rank, within = _split(spec, job, unit)
    left = select_(unit < units, job.k - within * STEP - column, Int32(0))
    address = job.source + cute.arch.block_idx()[1] * job.source_stride
    address += ((rank * blocks(job.k) + within) * STEP + column) * SIZE[dtype]
    return unit, left, numerics.vector_words(address, left, dtype)


def _write(
    spec: StripSpec, job: Any, at: Any, units: Int32, unit: Int32, left: Int32, words: list
) -> None:
    lane, start = cute.arch.lane_idx() % LANES, ptx.shared_memory()
    values = numerics.within(numerics.unpack(words, _source_type(spec)), left)
    inside = unit < (units if spec.expands else round_up(units, UNITS))
    if spec.operand == "fp8":
        (data,), scale = numerics.quantized([values])
        data = halves.mixed(data) if spec.staging.mixed else data
        ptx.store(start + at.vector_scales + unit * 4, scale, where=inside & (lane == 0))
    else:
        data = numerics.paired(values)
    if not spec.expands:
        own = mma.swizzled(unit, lane // 2) + lane % 2 * 8
        ptx.store(start + at.vector + own, *data, where=inside)
        return
    (rank, step), size = _split(spec, job, unit), OPERAND_BYTES[spec.operand]
    byte = (step * STEP + dealt(lane * VECTOR, spec.operand)) * size
    own = start + at.vector + (byte // CHUNK * pitch(spec, job) + rank) * CHUNK + byte % CHUNK
    for i, word in enumerate(data):  # dealing puts each in the next chunk
        ptx.store(own + i * CHUNK * pitch(spec, job), word, where=inside)
