"""Glue for Colonels and Humming: a Triton sort by expert, into blocks of any height."""

import torch
import triton
import triton.language as tl
from cases import zeros
from triton import cdiv, next_power_of_2

from peers import glue

ONE_LAUNCH_SLOTS = (128, 512, 2048)
MAX_HEIGHT = 256


@triton.jit
def label(
    count,
    starts,
    row_slot,
    block_expert,
    total,
    slots,
    experts,
    m,
    E: tl.constexpr,
    BLOCKS: tl.constexpr,
):
    """Program e finds where expert e starts, labels its blocks and marks their padding."""
    me, e = tl.program_id(0), tl.arange(0, E)
    padded = (count + m - 1) // m * m
    start, own = tl.sum(tl.where(e < me, padded, 0)), tl.sum(tl.where(e == me, count, 0))
    blocks = (own + m - 1) // m
    tl.store(starts + me, start)
    if me == experts - 1:
        tl.store(starts + experts, start + blocks * m)
        tl.store(total, start + blocks * m)
    if BLOCKS:
        i = tl.arange(0, 256)
        tl.store(row_slot + start + own + i, slots, own + i < blocks * m)
        for first in range(0, blocks, 256):
            tl.store(block_expert + start // m + first + i, me, first + i < blocks)
    return start


@triton.jit(do_not_specialize=["slots", "experts", "m"])
def sort_few(
    ids,
    places,
    starts,
    block_expert,
    total,
    slots,
    experts,
    m,
    E: tl.constexpr,
    BLOCKS: tl.constexpr,
    S: tl.constexpr,
):
    slot = tl.arange(0, S)
    expert = tl.load(ids + slot, slot < slots, 0)
    count = tl.histogram(expert, E) - tl.where(tl.arange(0, E) == 0, S - slots, 0)
    start = label(count, starts, places, block_expert, total, slots, experts, m, E, BLOCKS)
    mine = (expert == tl.program_id(0)) & (slot < slots)
    row = start + tl.cumsum(mine.to(tl.int32), 0) - 1
    if BLOCKS:
        tl.store(places + row, slot, mine)
    else:
        tl.store(places + slot, row, mine)


@triton.jit(do_not_specialize=["slots", "experts", "m"])
def lay_out(
    counts,
    places,
    starts,
    block_expert,
    total,
    slots,
    experts,
    m,
    E: tl.constexpr,
    BLOCKS: tl.constexpr,
):
    count = tl.load(counts + tl.arange(0, E), tl.arange(0, E) < experts, 0)
    label(count, starts, places, block_expert, total, slots, experts, m, E, BLOCKS)


@triton.jit(do_not_specialize=["slots", "experts"])
def place(ids, ranks, starts, places, counts, slots, experts, BLOCKS: tl.constexpr):
    """Also clears `counts` for the next call."""
    slot = tl.program_id(0) * 256 + tl.arange(0, 256)
    inside = slot < slots
    row = tl.load(starts + tl.load(ids + slot, inside, 0)) + tl.load(ranks + slot, inside, 0)
    if BLOCKS:
        tl.store(places + row, slot, inside)
    else:
        tl.store(places + slot, row, inside)
    tl.store(counts + slot, 0, slot < experts)


class Sort:
    """Sorts the slots by expert, in one launch up to 2048 slots and in three beyond.

    With a block height `m`, `places` holds each row's slot (`slots` for padding), as vLLM's
    moe_align_block_size does. Without, it holds each slot's row, and `starts` the E + 1 offsets.
    """

    def __init__(self, experts: int, tokens: int, top_k: int, m: int | None = None) -> None:
        self.experts, self.slots, self.m, self.in_blocks = (
            experts,
            tokens * top_k,
            m or 1,
            m is not None,
        )
        assert self.m <= MAX_HEIGHT and experts <= 2048
        blocks = (self.slots + min(self.slots, experts) * (self.m - 1)) // self.m
        self.places, self.block_expert = zeros(blocks * self.m) + self.slots, zeros(blocks)
        self.counts, self.starts, self.ranks = zeros(experts), zeros(experts + 1), zeros(self.slots)
        self.total = zeros(1) + blocks * self.m
        self.needless = self.in_blocks and tokens == 1  # one token's experts all differ
        if self.needless:
            self.places[:: self.m] = torch.arange(self.slots, device="cuda")

    def __call__(self, ids: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """(places, each block's expert, the number of rows)."""
        if self.needless:
            return self.places, ids.view(-1), self.total
        experts, slots = self.experts, self.slots
        layout = (self.places, self.starts, self.block_expert, self.total, slots, experts, self.m)
        layout += (max(32, next_power_of_2(experts)), self.in_blocks)
        if size := next((s for s in ONE_LAUNCH_SLOTS if s >= slots), 0):
            sort_few[(experts,)](ids, *layout, size, num_warps=8 if size > 512 else 4)
        else:
            grid = (cdiv(slots, 256),)
            glue.rank_slots[grid](ids, self.counts, self.ranks, slots, 256)
            lay_out[(experts,)](self.counts, *layout)
            place[grid](
                ids,
                self.ranks,
                self.starts,
                self.places,
                self.counts,
                slots,
                experts,
                self.in_blocks,
            )
        return self.places, self.block_expert, self.total
