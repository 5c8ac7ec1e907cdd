"""A counting sort of the slots by expert. Each block places one slice of them.

The order of an expert's rows depends on timing. No result does: rows are computed independently,
and the weighted sum finds them through `position`.
"""

from typing import Any

import cutlass
from cutlass import Constexpr, Int32, Int64, cute, select_

from moefp8.kernels.config.arguments import Sort
from moefp8.kernels.config.spec import LINE, MAX_EXPERTS, SMALL_BLOCK, WARP, CountSpec
from moefp8.kernels.device.isa import ptx
from moefp8.kernels.device.isa.numerics import quotient, running_sum

UNROLL = 4
WARPS = SMALL_BLOCK // WARP
SHARED_BYTES = (MAX_EXPERTS + WARPS) * 4


def _entry(expert: Any) -> Int32:
    """In shared memory: first the expert's count, and later its next free row."""
    return ptx.shared_memory() + expert * 4


def _bounds(order: Any, block: Int32) -> tuple[Int32, Int32]:
    size = quotient(order.slots + order.slices - 1, order.slices)
    return block * size, cutlass.min((block + 1) * size, order.slots)


def _read_slots(order: Any, first: Int32, stop: Int32) -> list[tuple[Int32, Int32, Any]]:
    """A thread's next slots, their experts, and whether those exist."""
    slots = [first + i * SMALL_BLOCK + cute.arch.thread_idx()[0] for i in range(UNROLL)]
    found = []
    for slot in slots:
        address = order.ids + Int64(slot) * order.id_bytes
        low = ptx.load(address, where=slot < stop)
        high = ptx.load(address + 4, where=(slot < stop) & (order.id_bytes == 8))
        found.append((slot, low, (slot < stop) & (high == 0) & (low >= 0) & (low < order.experts)))
    return found


def _count_slots(order: Any, first: Int32, stop: Int32) -> None:
    for _, expert, known in _read_slots(order, first, stop):
        ptx.increment(_entry(expert), known)


def _place_slots(order: Any, first: Int32, stop: Int32) -> None:
    for slot, expert, known in _read_slots(order, first, stop):
        row = ptx.fetch_and_increment(_entry(expert), known)
        ptx.store(order.source + Int64(row) * 4, quotient(slot, order.top_k), where=known)
        position = select_(known, row, Int32(-1))
        ptx.store(order.position + Int64(slot) * 4, position, where=slot < stop)


@cute.jit
def _count_slice(order: Sort, block: Int32) -> None:
    for expert in cutlass.range(cute.arch.thread_idx()[0], order.experts, SMALL_BLOCK, unroll=1):
        ptx.store(_entry(expert), 0)
    cute.arch.sync_threads()
    start, stop = _bounds(order, block)
    for first in cutlass.range(start, stop, UNROLL * SMALL_BLOCK, unroll=1):
        _count_slots(order, first, stop)
    cute.arch.sync_threads()


def _sum_before(value: Int32) -> tuple[Int32, Int32]:
    """The sum over the block's earlier threads, and over all of them."""
    warp, within = cute.arch.warp_idx(), running_sum(value)
    ptx.store(_entry(MAX_EXPERTS + warp), within, where=cute.arch.lane_idx() == WARP - 1)
    cute.arch.sync_threads()
    sums = [s for i in range(0, WARPS, 4) for s in ptx.load(_entry(MAX_EXPERTS + i), count=4)]
    earlier = sum(select_(i < warp, s, Int32(0)) for i, s in enumerate(sums))
    return earlier + within - value, sum(sums)


@cute.jit
def sort_slice(order: Sort, block: Int32) -> None:
    thread = cute.arch.thread_idx()[0]
    ptx.store(order.counters + thread * LINE, 0, where=(block == 0) & (thread < order.lines))
    if order.slices == 1:
        _count_slice(order, block)
    placed = Int32(0)
    for window in cutlass.range(0, order.experts, SMALL_BLOCK, unroll=1):
        expert = window + thread
        exists = expert < order.experts
        total, earlier = Int32(0), Int32(0)
        if order.slices == 1:
            total = ptx.load(_entry(expert), where=exists)
        else:
            for first in cutlass.range(0, order.slices, 8, unroll=1):
                for i in cutlass.range_constexpr(8):
                    entry = order.table + Int64((first + i) * order.experts + expert) * 4
                    count = ptx.load(entry, where=exists & (first + i < order.slices))
                    total += count
                    earlier += select_(first + i < block, count, Int32(0))
        start, everyone = _sum_before(total)
        ptx.store(_entry(expert), placed + start + earlier, where=exists)
        end = placed + start + total
        ptx.store(order.ends + Int64(expert) * 4, end, where=exists & (block == 0))
        placed += everyone
        cute.arch.sync_threads()
    first_slot, stop = _bounds(order, block)
    for first in cutlass.range(first_slot, stop, UNROLL * SMALL_BLOCK, unroll=1):
        _place_slots(order, first, stop)


@cute.kernel
def count(order: Sort) -> None:
    ptx.wait_for_previous_kernel()
    ptx.start_next_kernel()
    block = cute.arch.block_idx()[0]
    _count_slice(order, block)
    for expert in cutlass.range(cute.arch.thread_idx()[0], order.experts, SMALL_BLOCK, unroll=1):
        entry = order.table + Int64(block * order.experts + expert) * 4
        ptx.store(entry, ptx.load(_entry(expert)))


@cute.jit
def launch(spec: Constexpr[CountSpec], order: Sort, stream: Any) -> None:
    count(order).launch(
        grid=(order.slices, 1, 1),
        block=(SMALL_BLOCK, 1, 1),
        smem=SHARED_BYTES,
        stream=stream,
        use_pdl=not ptx.before_hopper(),
    )
