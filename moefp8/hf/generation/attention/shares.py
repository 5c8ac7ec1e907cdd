"""FlexAttention for one token, with each head's keys shared out over the GPU.

A few key heads would occupy a few multiprocessors. So each head's query is asked several times, a
block mask gives each copy its own run of keys, and the results are then weighed together.
FlexAttention's own decoding kernel does the same, but only for a batch size that is compiled in.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

_ROWS = 16  # of queries in a tile, which is the least that tensor cores take
_BLOCKS = ((1, 128), (8, 32), (math.inf, 16))  # for each row, by the most rows that have so many
_TILE = 8192  # numbers in a block of keys


def takes(query: Tensor, key: Tensor, value: Tensor) -> bool:
    return (
        torch.compiler.is_compiling()
        and key.is_cuda
        and query.dtype == key.dtype == value.dtype != torch.float32
        and all(16 <= t.shape[-1] <= 1024 for t in (key, value))
    )


class Shares:
    """Which blocks of keys each copy of a query reads.

    The number of copies is compiled in, so it follows only the three kinds of batch.
    """

    def __init__(
        self, rows: int, heads: int, width: int, window: int | None, device: torch.device
    ) -> None:
        self.block = max(16, min(64, _TILE >> (width - 1).bit_length()))
        copies = max(1, next(blocks for most, blocks in _BLOCKS if rows <= most) // heads)
        copies = min(copies, -(-window // self.block)) if window else copies
        self.lengths = torch.zeros(rows, dtype=torch.int32, device=device)
        self.firsts, self.counts = (self.lengths.new_zeros(rows, heads, copies) for _ in range(2))

    def cover(self, lengths: Tensor) -> None:
        """Share out the first `lengths` keys of each row."""
        copies = self.firsts.shape[2]
        blocks = (lengths[:, None, None] + self.block - 1) // self.block
        each = (blocks + copies - 1) // copies
        firsts = torch.arange(copies, device=lengths.device) * each
        self.lengths.copy_(lengths)
        self.firsts.copy_(firsts)
        self.counts.copy_((blocks - firsts).clamp(min=0).minimum(each))


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    shares: Shares,
    scale: float,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """query is [B, key heads, group, D], and key and value are [B, key heads, size, D]."""
    (batch, heads, group, _), copies, lengths = query.shape, shares.firsts.shape[2], shares.lengths

    def in_use(sequence: Tensor, copy: Tensor, row: Tensor, place: Tensor) -> Tensor:
        return place < lengths[sequence // heads]

    def capped(score: Tensor, *where: Tensor) -> Tensor:
        return score if softcap is None else torch.tanh(score / softcap) * softcap

    mask = BlockMask(
        (group, key.shape[2]),
        shares.counts.view(-1, copies, 1),
        shares.firsts.view(-1, copies, 1, 1),
        *(None,) * 6,
        BLOCK_SIZE=(-(-group // _ROWS) * _ROWS, shares.block),
        mask_mod=in_use,
    )
    found: Any
    parts, found = flex_attention(
        query.flatten(0, 1)[:, None].expand(-1, copies, -1, -1),
        key.flatten(0, 1)[:, None],
        value.flatten(0, 1)[:, None],
        capped,
        mask,
        scale,
        enable_gqa=True,
        return_aux=AuxRequest(lse=True),
        kernel_options={
            "BACKEND": "TRITON",
            "BLOCK_M": _ROWS,
            "BLOCK_N": shares.block,
            "BLOCKS_ARE_CONTIGUOUS": True,  # so a copy needs the index of its first alone
            "num_warps": 4,
            "num_stages": 3 if key.shape[3] <= 256 else 2,
        },
    )
    parts, logs = (t.unflatten(0, (batch, heads)) for t in (parts, found.lse))
    return _combined(parts, logs, sinks)


def _combined(parts: Tensor, logs: Tensor, sinks: Tensor | None) -> Tensor:
    """parts is [B, key heads, copies, group, D], and logs has the log of each one's sum."""
    logs = logs[..., None].expand_as(parts)  # so that all three reductions make one kernel
    top = logs.amax(2, keepdim=True)
    weights = (logs - top).exp()
    total = weights.sum(2, keepdim=True)
    if sinks is not None:
        total = total + (sinks.view(parts.shape[1], 1, -1, 1) - top).exp()
    return (parts * (weights * total.reciprocal())).sum(2).to(parts.dtype)
