"""The twins' operations in Triton, on the current device."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moefp8.offload.twins import MEMORY, PLACE_BITS, USE, Choice

# Enough bytes on their way to fill the link, from few enough blocks to leave the GPU to the GEMMs.
BLOCKS, WORDS, WARPS = 16, 8192, 8


def choose(
    ids: Tensor, places: Tensor, scores: Tensor, counts: Tensor, kept: int, slots: int, every: bool
) -> Choice:
    ids, width = ids.contiguous(), triton.next_power_of_2(len(places))
    choice = Choice(places.new_empty(ids.shape), torch.empty_like(places), torch.empty_like(places))
    sizes = ids.numel(), len(places), kept, slots
    constants = every, width, 1024 if every else 16, MEMORY, USE, PLACE_BITS
    warps = 8 if every else min(8, triton.cdiv(width, 256))
    _choose[(1,)](ids, places, scores, counts, *choice, *sizes, *constants, num_warps=warps)
    return choice


@triton.jit(
    do_not_specialize=["pairs", "experts", "kept", "slots"], do_not_specialize_on_alignment=["ids"]
)
def _choose(
    ids,
    places,
    scores,
    counts,
    found,
    order,
    wanted,
    pairs,
    experts,
    kept,
    slots,
    EVERY: tl.constexpr,
    WIDTH: tl.constexpr,
    STEP: tl.constexpr,
    MEMORY: tl.constexpr,
    USE: tl.constexpr,
    PLACE_BITS: tl.constexpr,
):
    """One block, with a lane for each expert."""
    expert = tl.arange(0, WIDTH)
    exists = expert < experts
    place = tl.load(places + expert, exists, -1)
    needed = exists
    if not EVERY:
        score = tl.load(scores + expert, exists, 0)
        uses = tl.zeros([WIDTH], tl.int32)
        for first in range(0, pairs, STEP):
            pair = first + tl.arange(0, STEP)
            named = tl.load(ids + pair, pair < pairs, -1)
            uses += tl.sum((named[:, None] == expert[None, :]).to(tl.int32), 0)
        needed &= uses > 0
    missing = needed & (place >= slots)
    if not EVERY:
        score = score * MEMORY // 256 + needed.to(tl.int32) * USE
        misses, rank = tl.sum(missing.to(tl.int32)), tl.cumsum(missing.to(tl.int32))
        tl.atomic_add(counts, tl.sum(needed.to(tl.int32)).to(tl.int64), sem="relaxed")
        tl.atomic_add(counts + 1, misses.to(tl.int64), sem="relaxed")
        idle = ~needed & (place >= kept) & (place < slots)
        key = tl.where(idle, (score << PLACE_BITS) + place, 0x7FFFFFFF)
        for turn in range(tl.minimum(misses, tl.sum(idle.to(tl.int32)))):
            least = tl.min(key)
            place = tl.where(missing & (rank == turn + 1), least % (1 << PLACE_BITS), place)
            place = tl.where(key == least, slots, place)
            key = tl.where(key == least, 0x7FFFFFFF, key)
        tl.debug_barrier()  # several threads may read an element that one of them writes
        tl.store(scores + expert, score, exists)
    waiting = ((place >= slots) & needed).to(tl.int32)
    resting = ((place >= slots) & ~needed).to(tl.int32)
    later = tl.where(needed, tl.cumsum(waiting), tl.sum(waiting) + tl.cumsum(resting))
    place = tl.where(place >= slots, slots + later - 1, place)
    tl.debug_barrier()
    tl.store(places + expert, place, exists)
    tl.store(order + place, expert, exists)
    tl.store(wanted + place, tl.where(missing, expert, -1), exists)
    tl.debug_barrier()  # each thread now reads places that others wrote
    for first in range(0, pairs, STEP):
        pair = first + tl.arange(0, STEP)
        named = tl.load(ids + pair, pair < pairs, -1)
        known = (named >= 0) & (named < experts)
        tl.store(found + pair, tl.load(places + named, known, -1), pair < pairs)


def copy(host: Tensor, kept: int, wanted: Tensor, rows: Tensor) -> None:
    host, rows, count = host.view(torch.int32), rows.view(torch.int32), len(wanted)
    sizes = kept, count, host.shape[1], rows.stride(0), triton.next_power_of_2(count)
    _copy[(BLOCKS,)](host, wanted, rows, *sizes, WORDS, num_warps=WARPS)


@triton.jit(do_not_specialize=["kept", "count"], do_not_specialize_on_alignment=["wanted"])
def _copy(host, wanted, rows, kept, count, words, stride, WIDTH: tl.constexpr, WORDS: tl.constexpr):
    """The blocks share each row, so that one miss fills the link as many do."""
    row = tl.arange(0, WIDTH)
    expert = tl.load(wanted + row, row < count, -1)
    key = tl.where(expert >= 0, expert * WIDTH + row, -1)
    blocks, chunks = tl.num_programs(0), tl.cdiv(words, WORDS)
    chunk = tl.program_id(0)
    for _ in range(tl.sum((expert >= 0).to(tl.int32))):
        most = tl.max(key)
        key = tl.where(key == most, -1, key)
        source = host + (most // WIDTH - kept).to(tl.int64) * words
        target = rows + (most % WIDTH).to(tl.int64) * stride
        while chunk < chunks:
            at = chunk * WORDS + tl.arange(0, WORDS)
            tl.store(target + at, tl.load(source + at, at < words), at < words)
            chunk += blocks
        chunk -= chunks
