"""Choosing a kernel from a problem's shape: pure functions, with no autotuning.

The tile, the multicast and the way that tiles are handed out are those for which the model in
`costs.py` gives the least time.
"""

import functools
from dataclasses import replace
from typing import NamedTuple

from moefp8.core.constants import SCALE_BLOCK, blocks
from moefp8.kernels.config.arguments import Problem
from moefp8.kernels.config.spec import (
    BF16,
    FLOAT32,
    GATED,
    UNGATED,
    WIDE,
    Epilogue,
    Float,
    GemmSpec,
    Loop,
    PortableSpec,
    Share,
)
from moefp8.kernels.tuning import band_choice, blackwell_choice, expanding_choice
from moefp8.kernels.tuning.costs import COSTS, Costs, Shape, estimate
from moefp8.kernels.tuning.form import PLAIN, Form

NARROW = (8, 16, 32, 64)
TALL = 1.28  # deviations from the mean: nine experts in ten have fewer rows
FEW_WAVES = 4  # and twice as many where weights are expanded
DEEP = 256  # channels, beyond which a tile has several stages
SMALL_RESULT = 20e6  # bytes that can stay in L2 until the next kernel reads them
LARGE_WEIGHTS = 5e7  # bytes: more than L2 holds


class Choice(NamedTuple):
    spec: GemmSpec
    blocks: int  # in the grid
    counted: bool  # tiles are handed out by a counter, not round robin
    streamed: bool  # each weight is read once
    prefetch: int = 0  # in the layer: bytes of the first token's experts, for each lane of a block
    band: int = 0  # columns, for a banded Spec: a power of two, and whole tiles
    drops: bool = False  # for the layer's down GEMM: the weighted sum drops the scratch from L2

    def problem(
        self, layout: int, experts: int, m: int, n: int, k: int, sizes: int, counter: int
    ) -> Problem:
        """For a GEMM that waits for all before it. `sizes` and `counter` are addresses."""
        problem = Problem(layout, experts, m, n, k, self.blocks, self.streamed, False, sizes)
        return problem._replace(counter=counter) if self.counted else problem


def narrow(tile_m: int, tile_n: int, epilogue: Epilogue, gather: bool = False) -> GemmSpec:
    return GemmSpec(
        tile_m, tile_n, "none", epilogue, gather, depth=min(256 // tile_n, 128 // tile_m)
    )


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


def _options(
    shape: Shape, epilogue: Epilogue, gather: bool, loop: Loop, least: float
) -> list[GemmSpec]:
    """The tiles worth comparing. They have at least `least` rows, if there are such."""
    if loop == "blackwell" and not gather:
        return [blackwell_choice.pick(max(least, shape.height(TALL)), shape.n, epilogue)]
    specs = _tiles(epilogue, gather, loop)
    least = min(max(least, shape.height(0) / 8), specs[-1].tile_m)
    most = 16 * max(least, shape.height(TALL))
    return [spec for spec in specs if least <= spec.tile_m <= most]


def _fastest(specs: list[GemmSpec], shape: Shape, sms: int, costs: Costs = COSTS) -> Choice:
    # Only ragged wide tiles differ enough in cost to need a counter.
    ways = [(spec, False) for spec in specs]
    ways += [(spec, True) for spec in specs if shape.experts > 1 and not spec.swapped]
    spec, counted = min(ways, key=lambda way: estimate(way[0], shape, sms, costs, way[1]))
    return Choice(spec, sms - sms % spec.cluster, counted, _streams(spec, shape))


def _streams(spec: GemmSpec, shape: Shape) -> bool:
    small = shape.rows * shape.n * (1 if spec.activates else 2) < SMALL_RESULT
    readers = 2 if spec.share == "weights" else 1
    return shape.height(TALL) <= spec.tile_m * readers and (small or spec.gather)


@functools.lru_cache(maxsize=4096)
def choose(
    shape: Shape,
    out: Float,
    sms: int,
    costs: Costs = COSTS,
    loop: Loop = "hopper",
) -> Choice:
    return _fastest(_options(shape, Epilogue(out), False, loop, least=0), shape, sms, costs)


@functools.lru_cache(maxsize=4096)
def choose_labelled(shape: Shape, out: Float, sms: int, loop: Loop = "hopper") -> Choice:
    """The host cannot tell padding from rows here, and a tile must lie within a label's 128."""
    as_one = shape._replace(experts=1)
    tall = [
        s for s in _options(as_one, Epilogue(out), False, loop, least=WIDE) if s.share != "weights"
    ]
    return _fastest(tall, as_one, sms)._replace(counted=True, streamed=False)


@functools.cache
def masked_candidates(form: Form, loop: Loop) -> tuple[GemmSpec, ...]:
    """The layer's gate/up tiles, with no gather. To keep them few, SwiGLU has none of its own."""
    tiles = _tiles(UNGATED if form.epilogue == UNGATED else GATED, True, loop)
    return tuple(replace(spec, gather=False) for spec in tiles if spec.share == "none")


@functools.lru_cache(maxsize=4096)
def choose_masked(shape: Shape, form: Form, sms: int, loop: Loop = "hopper") -> Choice:
    """For the gate/up GEMM of `masked_experts`."""
    return _fastest(list(masked_candidates(form, loop)), shape, sms)


def _is_streaming(shape: Shape) -> bool:
    return shape.experts > 1 and shape.active * shape.n * shape.k > LARGE_WEIGHTS


def _kept_in_l2(down: Choice, shape: Shape, sms: int, form: Form) -> Choice:
    """The down GEMM, changed so that its result does not go to memory, where that can be done."""
    if not _is_streaming(shape) or form.finish == "norm":
        return down
    if shape.rows * (2 * shape.n + shape.k) < SMALL_RESULT:
        return down._replace(drops=down.streamed)
    if not form.expands and (bands := band_choice.pick(shape, sms)):
        return Choice(bands.spec, bands.blocks, True, True, band=bands.columns, drops=True)
    return down._replace(streamed=False)


def _choose_routed(shape: Shape, epilogue: Epilogue, sms: int, gather: bool, loop: Loop) -> Choice:
    """Routing has hot experts. Where weights come from memory, their tiles must hold them too."""
    streaming, mean = _is_streaming(shape), shape.height(0)
    least = min(shape.most, mean + 3 * mean**0.5) if streaming else 0
    # In the layer, the sort zeroes the counters, and a tile that starts with more weights at hand
    # gains what a deeper one would from reading longer pieces of rows.
    costs = COSTS._replace(counter=0, shallow=0)
    specs = _options(shape, epilogue, gather, loop, least)
    choice = _fastest(specs, shape, sms, costs)._replace(counted=True)
    tile_m, tile_n = choice.spec.tile_m, choice.spec.tile_n
    if streaming and not gather and loop == "hopper" and tile_m <= 16 and shape.k > DEEP:
        # With few tokens, the widest tile ends the GEMM on a longer tail, and gains nothing.
        return choice._replace(spec=narrow(tile_m, min(tile_n, 128), epilogue))
    return choice


def choose_layer(
    tokens: int,
    top_k: int,
    experts: int,
    hidden: int,
    inter: int,
    sms: int,
    loop: Loop = "hopper",
    form: Form = PLAIN,
) -> tuple[Choice, Choice]:
    """For the gate/up GEMM and the down GEMM."""
    shape = Shape(experts, tokens * top_k, tokens, inter, hidden)
    down = shape._replace(n=hidden, k=inter)
    if form.expands:
        first = _choose_expanding(form, shape, form.epilogue, sms, True, loop)
        second = _choose_expanding(form, down, BF16, sms, False, loop)
    else:
        first = _choose_routed(shape, form.epilogue, sms, True, loop)
        second = _choose_routed(down, BF16, sms, False, loop)
    if loop == "hopper":
        second = _kept_in_l2(second, down, sms, form)
    # Fused tiles are long. With few waves of them, the last leaves memory idle.
    few_rows = shape.height(TALL) <= first.spec.tile_m
    waves = FEW_WAVES * (1 + form.expands) if first.spec.tile_m == NARROW[0] else 0.8
    if few_rows and shape.active * blocks(inter) < waves * sms:
        fitting = (s for s in slim_tiles(inter, loop, form) if s.tile_m == first.spec.tile_m)
        first = first._replace(spec=next(fitting, first.spec))
    # What memory delivers during the sort, which grows with the slots, and between the GEMMs.
    during_sort = 1024 if shape.rows <= 16 else 2048 if shape.rows <= 128 else 4096
    # With fewer experts, the down GEMM's stages hold those of the first token already.
    between = 1024 * (shape.active >= 4 * top_k)
    return (
        first._replace(prefetch=during_sort * first.streamed),
        second._replace(prefetch=between * second.streamed),
    )


def _choose_expanding(
    form: Form, shape: Shape, epilogue: Epilogue, sms: int, gather: bool, loop: Loop
) -> Choice:
    spec = expanding_choice.pick(form, shape, epilogue, gather, sms, loop)
    return Choice(spec, sms, counted=True, streamed=spec.tile_m < 64 and _streams(spec, shape))
