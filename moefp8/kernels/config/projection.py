"""The sizes and the shared memory of the kernel that multiplies a few tokens by 16-bit weights.

A stage is 1,024 channels of a *strip* of 8 rows, and each math warp takes 128 of those channels.
The functions here take Python's integers on the host, and traced ones in a kernel.
"""

from typing import NamedTuple

from moefp8.core.constants import round_up
from moefp8.kernels.config.spec import WARP
from moefp8.kernels.config.staging import STEP

ROWS = TOKENS = WARPS = 8
PARTS = 4  # matrices in one launch
MATH_THREADS = WARPS * WARP
CHANNELS = WARPS * STEP
SKEW = 64  # bytes after each row, so that two rows lie in different banks
PITCH = 2 * CHANNELS + SKEW
STAGE_BYTES = ROWS * PITCH
GROUP = MATH_THREADS // (ROWS * TOKENS)  # strips whose warps' sums are added up together
FULL_ARRIVALS, EMPTY_ARRIVALS = 1, WARPS


class Offsets(NamedTuple):
    """The stages come first."""

    tokens: int
    norm: int  # its weight
    squares: int  # each warp's sum of them
    board: int  # float32 [GROUP, WARPS, tokens, ROWS]
    barriers: int
    end: int


def token_pitch(k: int) -> int:
    return round_up(2 * k, 2 * SKEW) + SKEW


def offsets(stages: int, tokens: int, k: int, normed: int) -> Offsets:
    first = stages * STAGE_BYTES
    norm = first + tokens * token_pitch(k)
    squares = norm + normed * 2 * k
    board = squares + WARPS * 4
    barriers = board + GROUP * WARPS * tokens * ROWS * 4
    return Offsets(first, norm, squares, board, barriers, barriers + stages * 16)
