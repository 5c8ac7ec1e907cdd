"""When the layer runs on the strip kernels, and how."""

from typing import NamedTuple

from moefp8.core.constants import blocks, ceil_div
from moefp8.kernels.config import pieces, strips
from moefp8.kernels.config.spec import SHARED_BYTES, Float, Loop, StripSpec
from moefp8.kernels.config.staging import STAGINGS
from moefp8.kernels.tuning.form import Form

MOST_TOKENS = 4
MOST_UNITS = 256  # in a strip: their vector and their products must leave room for the stages
REPEATED = 5e6  # bytes of weights that may be read twice, for the time that fewer launches save
MOST_EXPANDED = 130e6  # bytes of weights, beyond which the GEMMs' faster expanding is worth more
RESIDENT = 16e6  # bytes of down weights that the stages of all blocks hold, nearly
AHEAD = 2e6  # bytes of those to prefetch, or twice that for one token's longer vector
ALONE = 10  # stages of a kernel that does not share its multiprocessor with the other
FIRST_ALONE = 6  # enough for FP8's gate/up, whose strips follow each other with no pause
SHORT = 11  # stages of two rings together
TOGETHER = SHARED_BYTES - 1024  # for both kernels, since each block costs a kilobyte more


class StripChoice(NamedTuple):
    blocks: tuple[int, int]  # for each token: of the gate/up kernel, and of the down kernel
    stages: tuple[int, int]
    lead: int  # stages that gate/up has left to load when down may start
    prefetch: int  # bytes of each expert's down weights, for each block of gate/up
    slots: tuple[int, int] = (strips.UNITS, strips.UNITS)  # of a stage, where weights are expanded


def takes(form: Form, loop: Loop, dtype: Float = "bfloat16") -> bool:
    """To keep them few, the kernels that expand weights take only BF16 tokens."""
    return loop == "hopper" and form.finish != "norm" and (dtype == "bfloat16" or not form.expands)


def specs(form: Form, dtype: Float) -> list[StripSpec]:
    kinds = form.epilogue.activation, None
    return [StripSpec(dtype, kind, form.weights, form.operand) for kind in kinds]


def shared_bytes(
    choice: StripChoice, both: list[StripSpec], top_k: int, hidden: int, inter: int
) -> list[int]:
    def size(spec: StripSpec, grid: int, stages: int, slots: int) -> int:
        n, k = (hidden, inter) if spec.down else (inter, hidden)
        if spec.expands:
            return pieces.shared_bytes(spec, stages, slots, n, k, top_k, grid)
        return strips.offsets(stages, blocks(k) * (top_k if spec.down else 1)).end

    return list(map(size, both, choice.blocks, choice.stages, choice.slots))


def choose(
    tokens: int,
    top_k: int,
    experts: int,
    hidden: int,
    inter: int,
    sms: int,
    loop: Loop,
    form: Form,
    dtype: Float = "bfloat16",
) -> StripChoice | None:
    """Each token reads its own experts, so an expert that two have chosen is read twice."""
    size, pairs = STAGINGS[form.weights].bits / 8, tokens * (tokens - 1) // 2
    repeated = pairs * top_k**2 / experts * 3 * hidden * inter * size
    fits = top_k <= strips.MAX_TOP_K and max(blocks(hidden), top_k * blocks(inter)) <= MOST_UNITS
    if (
        not (takes(form, loop, dtype) and fits)
        or tokens > min(sms, MOST_TOKENS)
        or repeated > REPEATED
    ):
        return None
    both, matrix = specs(form, dtype), hidden * inter * size
    if form.expands and 3 * tokens * top_k * matrix > MOST_EXPANDED:
        return None
    height = strips.ROWS // (1 + (both[0].gated and not form.expands))
    counts = top_k * ceil_div(inter, height), ceil_div(hidden, strips.ROWS)
    # As few blocks as take the same number of rounds, so that they end together.
    rounds = [ceil_div(count, sms // tokens) for count in counts]
    first, second = map(ceil_div, counts, rounds)
    resident = tokens * top_k * matrix <= RESIDENT
    stages, lead = [6, 6] if resident and form.expands else [4, 8], 2 if resident else 4
    ahead = min(AHEAD * (1 if resident or tokens > 1 else 2) / (tokens * top_k), matrix)
    slots = [strips.UNITS] * 2
    if form.expands:  # a block of few pieces has narrower stages, and more of them
        held = (n * pieces.per_strip(spec, top_k) for n, spec in zip(rounds, both, strict=True))
        slots = [next(size for size in (2, 4, 8) if size >= min(count, 8)) for count in held]

    def with_stages(counts: list[int]) -> StripChoice:
        own = [count * strips.UNITS // size for count, size in zip(counts, slots, strict=True)]
        ending = lead * strips.UNITS // slots[0], int(ahead / first) & -16
        return StripChoice((first, second), (own[0], own[1]), *ending, (slots[0], slots[1]))

    def sizes() -> list[int]:
        return shared_bytes(with_stages(stages), both, top_k, hidden, inter)

    while sum(sizes()) > TOGETHER and min(stages) > 1:
        stages[stages[1] > stages[0]] -= 1
    if sum(stages) <= SHORT - 3 * form.expands:  # slower than one kernel after the other
        stages = [ALONE if form.expands else FIRST_ALONE, ALONE]
        while max(sizes()) > SHARED_BYTES and stages[1] > 1:
            stages = [min(count, stages[1] - 1) for count in stages]
    return with_stages(stages) if min(stages) > 1 else None
