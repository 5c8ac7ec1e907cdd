"""Choosing a kernel from a problem's shape: pure functions, with no autotuning.

The tile, the multicast and the way that tiles are handed out are those for which the model in
`costs.py` gives the least time.
"""

import functools
from dataclasses import replace
from typing import NamedTuple

from moefp8.core.constants import SCALE_BLOCK
from moefp8.kernels.config.arguments import BY_L2, BY_LOADER, UNPAIRED, Problem
from moefp8.kernels.config.spec import (
    FLOAT32,
    GATED,
    LINE,
    UNGATED,
    WIDE,
    Epilogue,
    Float,
    GemmSpec,
    Loop,
    PortableSpec,
    Share,
)
from moefp8.kernels.runtime.card import Card
from moefp8.kernels.tuning import blackwell_choice, expanding_choice
from moefp8.kernels.tuning.costs import COSTS, Costs, Shape, estimate
from moefp8.kernels.tuning.form import PLAIN, Form

NARROW = (8, 16, 32, 64)
TALL = 1.28  # deviations from the mean: nine experts in ten have fewer rows
SMALL_RESULT = 0.4  # of L2, what can stay there until the next kernel reads it
FEW_ROWS = 48  # of an expert, up to which a GEMM has time to wait for two stages at once


class Choice(NamedTuple):
    spec: GemmSpec
    blocks: int  # in the grid
    counted: bool  # tiles are handed out by a counter, not round robin
    streamed: bool  # each weight is read once
    prefetch: int = 0  # in the layer: bytes of the first token's experts, for each lane of a block
    band: int = 0  # columns, for a banded Spec: a power of two, and whole tiles
    drops: bool = False  # for the layer's down GEMM: the weighted sum drops the scratch from L2
    spares: bool = False  # or its reads leave L2 first, and so spare what is still there
    width: int = 0  # the vectors of a token that it takes at a time, if not a band's
    paired: int = UNPAIRED

    def problem(
        self, layout: int, experts: int, m: int, n: int, k: int, sizes: int, counter: int
    ) -> Problem:
        """For a GEMM that waits for all before it. `sizes` and `counter` are addresses."""
        problem = Problem(layout, experts, m, n, k, self.blocks, self.streamed, False, sizes)
        return problem._replace(counter=counter if self.counted else 0, paired=self.paired)


def narrow(tile_m: int, tile_n: int, epilogue: Epilogue, gather: bool = False) -> GemmSpec:
    depth = 2 if epilogue.activation and tile_m <= 32 else min(256 // tile_n, 128 // tile_m)
    return GemmSpec(tile_m, tile_n, "none", epilogue, gather, depth)


def wide(tile_n: int, share: Share, epilogue: Epilogue, gather: bool = False) -> GemmSpec:
    return GemmSpec(WIDE, tile_n, share, epilogue, gather)


def portable(tile_m: int, tile_n: int, epilogue: Epilogue, gather: bool = False) -> GemmSpec:
    return PortableSpec(tile_m, tile_n, "none", epilogue, gather, depth=max(1, 128 // tile_n))


WITNESS = portable(64, 128, FLOAT32)  # to which a Blackwell kernel is held at its first use


def slim_tiles(inter: int, loop: Loop = "hopper", form: Form = PLAIN) -> list[GemmSpec]:
    """For a gate/up GEMM whose activating tiles would be too few to fill the card."""
    if form.operand == "bf16":  # only FP8's activation has a kernel of its own
        return []
    if form.expands:
        return [s for s in expanding_choice.variants(form, FLOAT32, gather=True) if s.tile_n == 64]
    if inter % SCALE_BLOCK:  # then gate and up are not one matrix with one grid of scales
        return []
    return [(narrow if loop == "hopper" else portable)(m, 64, FLOAT32, gather=True) for m in NARROW]


@functools.cache
def _tiles(epilogue: Epilogue, gather: bool, loop: Loop) -> tuple[GemmSpec, ...]:
    if loop == "blackwell" and not gather:
        return tuple(blackwell_choice.variants(epilogue))
    widths = (128,) if epilogue == UNGATED else (256,) if epilogue.activation else (64, 128, 256)
    if loop != "hopper":
        return tuple(portable(m, n, epilogue, gather) for m in NARROW for n in widths)
    shares: tuple[Share, ...] = ("none", "weights")
    swapped = [narrow(m, n, epilogue, gather) for m in NARROW for n in widths if m * n < 64 * 256]
    return *swapped, *(
        wide(n, share, epilogue, gather) for share in shares for n in widths if n >= 128
    )


def candidates(epilogue: Epilogue, gather: bool = False, loop: Loop = "hopper") -> list[GemmSpec]:
    """Every Spec that `choose` can return."""
    return list(_tiles(epilogue, gather, loop))


def options(
    shape: Shape, epilogue: Epilogue, gather: bool, loop: Loop, least: float
) -> list[GemmSpec]:
    """The tiles worth comparing. They have at least `least` rows, if there are such."""
    if loop == "blackwell" and not gather:
        return [blackwell_choice.pick(max(least, shape.height(TALL)), shape.n, epilogue)]
    specs = _tiles(epilogue, gather, loop)
    least = min(max(least, shape.height(0) / 8), specs[-1].tile_m)
    most = 16 * max(least, shape.height(TALL))
    return [spec for spec in specs if least <= spec.tile_m <= most]


def fastest(specs: list[GemmSpec], shape: Shape, card: Card, costs: Costs = COSTS) -> Choice:
    # Only ragged wide tiles differ enough in cost to need a counter.
    ways = [(spec, False) for spec in specs]
    ways += [(spec, True) for spec in specs if shape.experts > 1 and not spec.swapped]
    spec, counted = min(ways, key=lambda way: estimate(way[0], shape, card, costs, way[1]))
    return choice_of(spec, shape, card, counted)


def choice_of(spec: GemmSpec, shape: Shape, card: Card, counted: bool) -> Choice:
    """With what L2 should do about its weights."""
    small = shape.rows * shape.n * (1 if spec.activates else 2) < SMALL_RESULT * card.l2
    readers = 2 if spec.share == "weights" else 1
    once = shape.height(TALL) <= spec.tile_m * readers
    paired = BY_LOADER if once and shape.height(0) <= FEW_ROWS else UNPAIRED
    if not card.has_fast_memory and shape.k * spec.staging.bits // 8 % (2 * LINE) == 0:
        paired = BY_L2
    blocks = card.sms - card.sms % spec.cluster
    return Choice(spec, blocks, counted, once and (small or spec.gather), paired=paired)


@functools.lru_cache(maxsize=4096)
def choose(
    shape: Shape,
    out: Float,
    card: Card,
    costs: Costs = COSTS,
    loop: Loop = "hopper",
) -> Choice:
    return fastest(options(shape, Epilogue(out), False, loop, least=0), shape, card, costs)


@functools.lru_cache(maxsize=4096)
def choose_labelled(shape: Shape, out: Float, card: Card, loop: Loop = "hopper") -> Choice:
    """The host cannot tell padding from rows here, and a tile must lie within a label's 128."""
    as_one = shape._replace(experts=1)
    tall = [
        s for s in options(as_one, Epilogue(out), False, loop, least=WIDE) if s.share != "weights"
    ]
    return fastest(tall, as_one, card)._replace(counted=True, streamed=False)


@functools.cache
def masked_candidates(form: Form, loop: Loop) -> tuple[GemmSpec, ...]:
    """The layer's gate/up tiles, with no gather. To keep them few, SwiGLU has none of its own."""
    tiles = _tiles(UNGATED if form.epilogue == UNGATED else GATED, True, loop)
    return tuple(replace(spec, gather=False) for spec in tiles if spec.share == "none")


@functools.lru_cache(maxsize=4096)
def choose_masked(shape: Shape, form: Form, card: Card, loop: Loop = "hopper") -> Choice:
    """For the gate/up GEMM of `masked_experts`."""
    return fastest(list(masked_candidates(form, loop)), shape, card)
