"""The two GEMMs of a layer, and what they keep in L2."""

import math
from dataclasses import replace

from moefp8.core.constants import blocks
from moefp8.kernels.config.arguments import BY_L2, UNPAIRED
from moefp8.kernels.config.spec import BF16, MMA_ROWS, WARP, WIDE, Epilogue, Loop
from moefp8.kernels.runtime.card import Card
from moefp8.kernels.tuning import band_choice, expanding_choice, heuristics
from moefp8.kernels.tuning.costs import IN_LAYER, Shape
from moefp8.kernels.tuning.form import PLAIN, Form
from moefp8.kernels.tuning.heuristics import SMALL_RESULT, TALL, Choice

DEEP = 256  # channels, beyond which a tile has several stages
MOST_PREFETCHED = 8192  # bytes, by one lane

# As parts of L2.
MIDDLING_RESULT = 0.65  # most of which stays there
LARGE_RESULT = 10  # up to which its end, which is still there, is worth sparing
PREFETCHED = 0.28  # during the sort
CROWDED = 0.7  # with gate/up's tokens and result


def choose(
    tokens: int,
    top_k: int,
    experts: int,
    hidden: int,
    inter: int,
    card: Card,
    loop: Loop = "hopper",
    form: Form = PLAIN,
) -> tuple[Choice, Choice]:
    """For the gate/up GEMM and the down GEMM."""
    shape = Shape(experts, tokens * top_k, tokens, inter, hidden)
    down = shape._replace(n=hidden, k=inter)
    first = _gemm(form, shape, form.epilogue, card, loop)
    second = _gemm(form, down, BF16, card, loop)
    if loop == "hopper":
        second = _kept_in_l2(second, down, card, form)
    # Fused tiles are long. Less than a wave of them leaves memory idle.
    tile_m, few = first.spec.tile_m, card.sms * (0.6 if form.expands else 1)
    if shape.height(TALL) <= tile_m and shape.active * blocks(inter) < few:
        slim = (s for s in heuristics.slim_tiles(inter, loop, form) if s.tile_m == tile_m)
        first = first._replace(spec=next(slim, first.spec))
    # Memory idles during an activation's own kernel. With fewer experts, the down GEMM's stages
    # hold those of the first token already.
    between = 1024 * (not first.spec.activates and shape.active >= 4 * top_k)
    prefetch = _during_sort(first, shape, card) * first.streamed
    return (
        first._replace(prefetch=prefetch, streamed=_can_stream(first, shape, card)),
        second._replace(prefetch=between * second.streamed),
    )


def _gemm(form: Form, shape: Shape, epilogue: Epilogue, card: Card, loop: Loop) -> Choice:
    """Routing has hot experts. Where weights come from memory, their tiles must hold them too."""
    gather = epilogue != BF16
    if form.expands:
        spec = expanding_choice.pick(form, shape, epilogue, gather, card.sms, loop)
        choice = heuristics.choice_of(spec, shape, card, counted=True)
        keeps_up = spec.tile_m < MMA_ROWS or spec.math_groups > 2  # with memory
        return choice._replace(streamed=choice.streamed and keeps_up)
    streaming, mean = _is_streaming(shape, card), shape.height(0)
    least = min(shape.most, mean + 3 * mean**0.5) if streaming else 0
    specs = heuristics.options(shape, epilogue, gather, loop, least)
    choice = heuristics.fastest(specs, shape, card, IN_LAYER)._replace(counted=True)
    tile_m, tile_n = choice.spec.tile_m, choice.spec.tile_n
    deep = shape.k > DEEP and shape.fills_deep_stages
    if streaming and not gather and loop == "hopper" and tile_m <= 32 and deep:
        # With few tokens, the widest tile ends the GEMM on a longer tail, and gains nothing.
        return choice._replace(spec=heuristics.narrow(tile_m, min(tile_n, 128), epilogue))
    if streaming and gather and tile_m == WIDE and mean <= WIDE and not blocks(shape.n) % 2:
        # An expert far over the mean has a second row of tiles, which should not read them again.
        return heuristics.choice_of(replace(choice.spec, share="weights"), shape, card, True)
    return choice


def _is_streaming(shape: Shape, card: Card) -> bool:
    return shape.experts > 1 and shape.active * shape.n * shape.k > card.l2


def _can_stream(first: Choice, shape: Shape, card: Card) -> bool:
    """Streamed lines leave L2 first. If it pairs them and is crowded, that costs up to 4%."""
    kept = 2 * shape.most * shape.k + shape.rows * shape.n  # each half of L2 has the tokens
    return first.streamed and (first.paired != BY_L2 or kept < CROWDED * card.l2)


def _kept_in_l2(down: Choice, shape: Shape, card: Card, form: Form) -> Choice:
    """The down GEMM, changed so that its result does not go to memory, where that can be done."""
    if not _is_streaming(shape, card) or form.finish == "norm":
        return down
    size = shape.rows * (2 * shape.n + shape.k) / card.l2
    if size < SMALL_RESULT:
        return down._replace(drops=down.streamed)
    if not form.expands and (bands := band_choice.pick(shape, card)):
        whole_rows = blocks(shape.k) <= bands.spec.depth  # in one stage, so already read together
        crowded = down.paired == BY_L2 and not bands.spec.swapped  # see `_can_stream`
        paired = UNPAIRED if whole_rows or crowded else down.paired
        return down._replace(streamed=True, drops=True, paired=paired, **bands._asdict())
    stays = size < MIDDLING_RESULT and shape.height(0) <= down.spec.tile_m
    return down._replace(streamed=stays, drops=stays, spares=size < LARGE_RESULT)


def _during_sort(first: Choice, shape: Shape, card: Card) -> int:
    """The bytes that each lane prefetches, as a power of two. Expanding is slow to use them up."""
    share = PREFETCHED
    if shape.rows <= 128 and first.spec.expands:
        share /= 2
    elif shape.rows <= 1024 and first.spec.tile_m <= 16 and not first.spec.expands:
        share *= 2
    return min(MOST_PREFETCHED, 2 ** round(math.log2(share * card.l2 / (card.sms * WARP))))
