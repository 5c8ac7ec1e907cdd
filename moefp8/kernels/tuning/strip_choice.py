"""When the layer runs on the strip kernels, and how."""

from typing import NamedTuple

from moefp8.core.constants import blocks, ceil_div
from moefp8.kernels.config import strips
from moefp8.kernels.config.spec import SHARED_BYTES, UNGATED, Loop
from moefp8.kernels.tuning.form import Form

MOST_TOKENS = 4
MOST_UNITS = 256  # in a strip: their vector and their products must leave room for the stages
REPEATED = 5e6  # bytes of weights that may be read twice, for the time that fewer launches save
RESIDENT = 16e6  # bytes of down weights that the stages of all blocks hold, nearly
AHEAD = 2e6  # bytes of those to prefetch, or twice that for one token's longer vector
ALONE = 10  # stages of a kernel that does not share its multiprocessor with the other
TOGETHER = SHARED_BYTES - 1024  # for both kernels, since each block costs a kilobyte more


class StripChoice(NamedTuple):
    blocks: tuple[int, int]  # for each token: of the gate/up kernel, and of the down kernel
    stages: tuple[int, int]
    lead: int  # stages that gate/up has left to load when down may start
    prefetch: int  # bytes of each expert's down weights, for each block of gate/up


def takes(form: Form, loop: Loop) -> bool:
    return loop == "hopper" and not form.expands and form.finish != "norm"


def choose(
    tokens: int, top_k: int, experts: int, hidden: int, inter: int, sms: int, loop: Loop, form: Form
) -> StripChoice | None:
    """Each token reads its own experts, so an expert that two have chosen is read twice."""
    units = blocks(hidden), top_k * blocks(inter)
    pairs = tokens * (tokens - 1) // 2
    repeated = pairs * top_k**2 / experts * 3 * hidden * inter
    fits = top_k <= strips.MAX_TOP_K and max(units) <= MOST_UNITS and tokens <= sms
    if not (takes(form, loop) and fits) or tokens > MOST_TOKENS or repeated > REPEATED:
        return None
    height = strips.ROWS if form.epilogue == UNGATED else strips.ROWS // 2
    counts = top_k * ceil_div(inter, height), ceil_div(hidden, strips.ROWS)
    # As few blocks as take the same number of rounds, so that they end together.
    first, second = (ceil_div(count, ceil_div(count, sms // tokens)) for count in counts)
    resident = tokens * top_k * hidden * inter <= RESIDENT
    stages, lead = ([6, 6], 2) if resident else ([4, 8], 4)
    ahead = min(AHEAD * (1 if resident or tokens > 1 else 2) / (tokens * top_k), hidden * inter)
    while sum(strips.offsets(*both).end for both in zip(stages, units, strict=True)) > TOGETHER:
        stages[stages[1] > stages[0]] -= 1
    if sum(stages) <= ALONE:  # two such short rings are slower than one kernel after the other
        stages = [ALONE, ALONE]
    return StripChoice((first, second), (stages[0], stages[1]), lead, int(ahead / first) & -16)
