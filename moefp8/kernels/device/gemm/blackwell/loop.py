"""The Blackwell main loop: one warp starts the products, and eight scale and add them.

    loaders --ring of stages--> MMA warp --ring of buffers in tensor memory--> math warps

The tensor cores know nothing of float32 scales, so each stage's 128 channels get a buffer of their
own. The math warps add it, times the token's and the weights' scale, to registers. Every variant
does the same operations in the same order.

In the collective form only the first block, the leader, issues MMAs. Each block's loads complete
its own `full` barriers, and the other block's MMA warp passes that on to the leader.
"""

from typing import Any, NamedTuple

import cutlass
from cutlass import Constexpr, Float32, Int32, cute

from moefp8.kernels.config.arguments import Problem
from moefp8.kernels.config.blackwell_spec import (
    BARRIER_BYTES,
    BUFFERS,
    EXTRA_BYTES,
    MOST_STAGES,
    BlackwellSpec,
)
from moefp8.kernels.config.protocol import tensor_arrivals
from moefp8.kernels.device.gemm import epilogues, pipeline
from moefp8.kernels.device.gemm.epilogues import Output, Part
from moefp8.kernels.device.gemm.loaders import steps
from moefp8.kernels.device.gemm.pipeline import Stage
from moefp8.kernels.device.isa import mma, ptx, tcgen05
from moefp8.kernels.device.isa.numerics import fma, times

WARP_ROWS = 16  # weight rows of one math warp
BATCH = 32  # tokens that a math warp reads at a time: more would spill


class Buffer(NamedTuple):
    column: Int32  # its first, counted from the allocation's
    full: Int32  # completes in each block when the products are there
    empty: Int32  # completes in the leader when the math warps of both blocks have read them
    phase: Int32


def _barrier(spec: BlackwellSpec, number: Any) -> Int32:
    """These lie between the stages' notes and the mailbox."""
    return pipeline.mailbox(spec).tile - EXTRA_BYTES + number * BARRIER_BYTES


def peer_full(spec: BlackwellSpec, index: Int32) -> Int32:
    """Completes in the leader when the other block's stage is full."""
    return _barrier(spec, index)


def buffer_of(spec: BlackwellSpec, turn: Int32) -> Buffer:
    """For a block's stage number `turn`, counted over all its tiles."""
    index = turn & (BUFFERS - 1)
    full, empty = (_barrier(spec, MOST_STAGES + 2 * index + i) for i in range(2))
    return Buffer(index * spec.tile_m, full, empty, Int32((turn & BUFFERS) != 0))


def address_slot(spec: BlackwellSpec) -> Int32:
    """Where in shared memory the allocation leaves its address."""
    return _barrier(spec, MOST_STAGES + 2 * BUFFERS)


def initialise(spec: BlackwellSpec) -> None:
    """By one lane."""
    counts = tensor_arrivals(spec)
    for index in range(spec.stages):
        ptx.barrier_init(peer_full(spec, Int32(index)), counts.peer_full)
    for buffer in (buffer_of(spec, Int32(turn)) for turn in range(BUFFERS)):
        ptx.barrier_init(buffer.full, counts.buffer_full)
        ptx.barrier_init(buffer.empty, counts.buffer_empty)
    pipeline.initialise(spec)  # last, so that its fence covers these barriers too


@cute.jit
def issue(spec: Constexpr[BlackwellSpec], problem: Problem, memory: Int32) -> None:
    """The MMA warp. It releases no stage: the math warps do, once they have seen its product."""
    index, phase, turn = Int32(0), Int32(0), Int32(0)
    tile = pipeline.next_tile(spec, index, phase)
    while tile.expert >= 0:
        for _step in cutlass.range(steps(spec, problem), unroll=1):
            stage = pipeline.stage(spec, index)
            ptx.wait(stage.full, phase)
            if cutlass.const_expr(not spec.collective):
                _start(spec, stage, buffer_of(spec, turn), memory)
            elif cute.arch.block_idx_in_cluster() == 0:
                ptx.wait(peer_full(spec, index), phase)
                _start(spec, stage, buffer_of(spec, turn), memory)
            else:
                with cute.arch.elect_one():
                    ptx.arrive_in_cluster(ptx.in_block(peer_full(spec, index), 0), None)
            index, phase = pipeline.advance(spec, index, phase)
            turn += 1
        tile = pipeline.next_tile(spec, index, phase)


@cute.jit
def _start(spec: Constexpr[BlackwellSpec], stage: Stage, buffer: Buffer, memory: Int32) -> None:
    ptx.wait(buffer.empty, buffer.phase ^ 1)
    tcgen05.fence_after_wait()
    weights, tokens = mma.descriptor(stage.weights), mma.descriptor(stage.tokens)
    with cute.arch.elect_one():
        tcgen05.start_product(memory + buffer.column, weights, tokens, spec.tile_m, spec.cluster)
        tcgen05.commit(buffer.full, spec.cluster)


def row_group(warp: Any) -> Any:
    """Which 16 weight rows a math warp takes. It can read only lanes 32 * (warp % 4) and on."""
    return warp % 4 * 2 + warp // 4


@cute.jit
def accumulate(
    spec: Constexpr[BlackwellSpec], problem: Problem, out: Output, memory: Int32, warp: Int32
) -> None:
    """A math warp."""
    group = row_group(warp)
    own_lanes = memory + group * (WARP_ROWS * tcgen05.LANE)
    part = Part(Int32(0), group // 4, group)  # the warp that has these rows on Hopper
    index, phase, turn = Int32(0), Int32(0), Int32(0)
    tile = pipeline.next_tile(spec, index, phase)
    while tile.expert >= 0:
        sums = cute.make_rmem_tensor(spec.tile_m // 2, Float32)
        sums.fill(0.0)
        for _step in cutlass.range(steps(spec, problem), unroll=1):
            _add(spec, sums, pipeline.stage(spec, index), phase, buffer_of(spec, turn), own_lanes)
            index, phase = pipeline.advance(spec, index, phase)
            turn += 1
        values = [sums[i] for i in range(spec.tile_m // 2)]
        epilogues.swapped_store(spec, problem, out, tile, part, values)
        tile = pipeline.next_tile(spec, index, phase)


def _add(
    spec: BlackwellSpec, sums: Any, stage: Stage, phase: Int32, buffer: Buffer, own_lanes: Int32
) -> None:
    batch = min(BATCH, spec.tile_m)
    own_scales = stage.token_scales + cute.arch.lane_idx() % 4 * 8
    ptx.wait(stage.full, phase)  # for the scales
    weight_scale = ptx.load(stage.weight_scales, Float32)
    ptx.wait(buffer.full, buffer.phase)
    cute.arch.sync_warp()
    tcgen05.fence_after_wait()
    for first in range(0, spec.tile_m, batch):
        tokens = range(first, first + batch, 8)
        token_scales = [ptx.load(own_scales + token * 4, Float32, 2) for token in tokens]
        products = tcgen05.load(own_lanes + buffer.column + first, batch)
        if first + batch == spec.tile_m:
            _release(spec, stage, buffer)
        for i, product in enumerate(products):
            scale = times(token_scales[i // 4][i % 2], weight_scale)
            sums[first // 2 + i] = fma(product, scale, sums[first // 2 + i])


def _release(spec: BlackwellSpec, stage: Stage, buffer: Buffer) -> None:
    tcgen05.fence_before_signal()
    cute.arch.sync_warp()  # one lane arrives for all
    first_lane = cute.arch.lane_idx() == 0
    if spec.collective:
        ptx.arrive_in_cluster(ptx.in_block(buffer.empty, 0), first_lane)
    else:
        ptx.arrive(buffer.empty, first_lane)
    pipeline.release(spec, stage)
