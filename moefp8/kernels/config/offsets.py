"""The parts of a GEMM's shared memory. Each record has their offsets, and then their end.

The stages' operands come first, then the epilogue's buffers, each stage's notes and the mailbox.
"""

import itertools
from typing import NamedTuple


class Operands(NamedTuple):
    weights: int
    tokens: int
    planes: int
    end: int


class Buffers(NamedTuple):
    slabs: int  # rows on their way out
    board: int  # where the warps agree on a token's scale
    tables: int
    end: int


class Notes(NamedTuple):
    token_scales: int
    weight_scales: int
    post: int
    end: int


class Post(NamedTuple):
    """A tile and its two barriers: of a stage, or in the mailbox."""

    tile: int
    full: int
    empty: int
    end: int


def in_turn(*sizes: int) -> list[int]:
    return list(itertools.accumulate(sizes, initial=0))


POST = Post(*in_turn(16, 8, 8))
