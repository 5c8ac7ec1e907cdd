"""How a few tokens' products with float weights are spread over the card."""

import functools
from typing import NamedTuple

from moefp8.core.constants import ceil_div
from moefp8.kernels.config import projection
from moefp8.kernels.config.spec import OVER_HALF, SHARED_BYTES

FEWEST_STAGES = 3  # that keep memory busy


class ProjectionChoice(NamedTuple):
    blocks: int
    stages: int


@functools.lru_cache(maxsize=1024)
def choose(tokens: int, k: int, strips: int, normed: bool, sms: int) -> ProjectionChoice | None:
    """None if the tokens leave no room for the stages."""
    rounds = ceil_div(strips, sms)
    blocks, needed = ceil_div(strips, rounds), rounds * ceil_div(k, projection.CHANNELS)
    fixed, each = (projection.offsets(stages, tokens, k, normed).end for stages in (0, 1))
    for room in (OVER_HALF, SHARED_BYTES):  # the first leaves room for a strip kernel
        stages = min(needed, (room - fixed) // (each - fixed))
        if stages >= min(needed, FEWEST_STAGES):
            return ProjectionChoice(blocks, stages)
    return None
