"""Choosing a kernel from a problem's shape: pure functions, with no autotuning.

The tile comes from a small model of the time, and the multicast from two rules. The model was
fitted by least squares to a run of `benchmarks/sweep.py --seed 0` on an H200, and then given an
H100's memory rate.
"""

import functools
import math
from typing import NamedTuple

from moefp8.constants import SCALE_BLOCK, blocks, ceil_div, round_up
from moefp8.kernels import blackwell_choice
from moefp8.kernels.spec import MMA_ROWS, WIDE, Float, GemmSpec, Loop, Out, PortableSpec, Share

NARROW = (8, 16, 32, 64)
SAMPLES = (-1.28, -0.52, 0.0, 0.52, 1.28)  # the middles of a normal distribution's fifths
SMALL_RESULT = 20e6  # bytes that can stay in L2 until the next kernel reads them
LARGE_WEIGHTS = 5e7  # bytes: more than L2 holds
LONG_GEMM = 8e11  # products, which take over a millisecond


class Shape(NamedTuple):
    """What the host knows of a GEMM."""

    experts: int
    rows: int  # expected, over all experts
    most: int  # rows that one expert is expected to have at most
    n: int
    k: int


class Choice(NamedTuple):
    spec: GemmSpec
    blocks: int  # in the grid
    counted: bool  # tiles are handed out by a counter, not round robin
    streamed: bool  # each weight is read once


class Costs(NamedTuple):
    """In microseconds. A step is 128 channels of one tile."""

    memory: float = 3.4e-7  # a byte
    narrow_loads: float = 0.00104  # a step, for each row of either operand
    narrow_products: float = 3.3e-5  # a step, for each value of the result
    narrow_store: float = 1.5e-4  # a value
    wide_steps: tuple[float, float] = (0.388, 0.705)  # for 128 and 256 weight rows
    wide_stores: tuple[float, float] = (0.65, 1.5)
    short_tile: float = 0.6  # a wide tile of up to 64 rows, as a part of a full one
    counter: float = 50  # the time above which handing out tiles by a counter pays


COSTS = Costs()


def narrow(tile_m: int, tile_n: int, out: Out, gather: bool = False) -> GemmSpec:
    return GemmSpec(tile_m, tile_n, "none", out, gather, depth=min(256 // tile_n, 128 // tile_m))


def wide(tile_n: int, share: Share, out: Out, gather: bool = False) -> GemmSpec:
    return GemmSpec(WIDE, tile_n, share, out, gather)


def portable(tile_m: int, tile_n: int, out: Out, gather: bool = False) -> GemmSpec:
    return PortableSpec(tile_m, tile_n, "none", out, gather, depth=max(1, 128 // tile_n))


def unfused(tile_m: int, loop: Loop = "hopper") -> GemmSpec:
    """For a gate/up GEMM whose fused tiles would be too few to fill the card."""
    return (narrow if loop == "hopper" else portable)(tile_m, 64, "float32", gather=True)


@functools.cache
def _tiles(out: Out, gather: bool, share: Share, loop: Loop) -> list[GemmSpec]:
    if loop == "blackwell" and not gather:
        return [*blackwell_choice.variants(out)]
    widths = (256,) if out == "swiglu" else (64, 128, 256)
    if loop != "hopper":
        return [portable(m, n, out, gather) for m in NARROW for n in widths]
    specs = [narrow(m, n, out, gather) for m in NARROW for n in widths if m * n < 64 * 256]
    return specs + [wide(n, share, out, gather) for n in widths if n >= 128]


def candidates(out: Out, gather: bool = False, loop: Loop = "hopper") -> list[GemmSpec]:
    """Every Spec that `choose` can return."""
    return list(
        dict.fromkeys(_tiles(out, gather, "none", loop) + _tiles(out, gather, "weights", loop))
    )


def _active(shape: Shape) -> float:
    """How many experts have rows."""
    return min(shape.experts, shape.rows)


def _heights(shape: Shape) -> list[float]:
    """Likely row counts of those experts."""
    mean = shape.rows / _active(shape)
    spread = 0 if shape.experts == 1 else max(math.sqrt(mean), mean / 6)
    return [min(shape.most, max(1, mean + z * spread)) for z in SAMPLES]


def _slower(a: float, b: float) -> float:
    """Of two things that overlap, though not perfectly."""
    return (a**4 + b**4) ** (1 / 4)


def estimate(spec: GemmSpec, shape: Shape, sms: int, costs: Costs = COSTS) -> float:
    """Microseconds after the launch. Each wave of tiles takes its own time or the memory's."""
    active, heights = _active(shape), _heights(shape)
    counts = [math.ceil(rows / spec.tile_m) for rows in heights]
    longest = typical = 1.0
    if spec.swapped:
        values = spec.tile_m * spec.tile_n
        loads = costs.narrow_loads * (spec.tile_m + spec.tile_n)
        step, store = _slower(loads, costs.narrow_products * values), costs.narrow_store * values
    else:
        step, store = costs.wide_steps[spec.tile_n // 256], costs.wide_stores[spec.tile_n // 256]
        short = sum(0 < rows % WIDE <= MMA_ROWS for rows in heights)
        typical -= (1 - costs.short_tile) * short / sum(counts)
        longest = 1.0 if heights[-1] > MMA_ROWS else costs.short_tile
    tile = round_up(blocks(shape.k), spec.depth) * step + store
    weights = active * shape.n * shape.k * spec.tile_n / spec.columns
    memory = costs.memory * (weights + shape.rows * (shape.k + 2 * shape.n))

    def time(row_tiles: float) -> float:
        tiles = max(1, row_tiles) * ceil_div(shape.n, spec.columns)
        full = math.ceil(tiles / sms - 1e-6) - 1
        last = _slower(longest * tile, memory * (tiles - full * sms) / tiles)
        return full * _slower(typical * tile, memory * sms / tiles) + last

    # The host does not know the sizes, so a count near a whole wave may fall on either side.
    mean = active * sum(counts) / len(counts)
    doubt = math.sqrt(active) * (counts[-1] - counts[0]) / 3
    return sum(time(mean + z * doubt) for z in SAMPLES) / len(SAMPLES)


def _options(shape: Shape, out: Out, gather: bool, loop: Loop) -> list[GemmSpec]:
    """The tiles worth comparing, with the multicast that suits the shape."""
    _, _, typical, _, tall = _heights(shape)
    if loop == "blackwell" and not gather:
        return [blackwell_choice.pick(tall, shape.n, out)]
    streaming = shape.experts > 1 and _active(shape) * shape.n * shape.k > LARGE_WEIGHTS
    # Sharing weights spares a second read from memory where an expert has a second tile of rows.
    rereads = streaming and tall > WIDE and typical < 2.25 * WIDE
    # It also saves power, which is what limits a GEMM that runs for milliseconds.
    products = shape.rows * shape.n * shape.k * (2 if out == "swiglu" else 1)
    throttled = typical > WIDE and products > LONG_GEMM
    specs = _tiles(out, gather, "weights" if rereads or throttled else "none", loop)
    busy = min(shape.most, specs[-1].tile_m, typical + 3 * math.sqrt(typical))
    return [spec for spec in specs if not streaming or spec.tile_m >= busy]


@functools.lru_cache(maxsize=4096)
def choose(
    shape: Shape,
    out: Out,
    sms: int,
    gather: bool = False,
    costs: Costs = COSTS,
    loop: Loop = "hopper",
) -> Choice:
    times = {spec: estimate(spec, shape, sms, costs) for spec in _options(shape, out, gather, loop)}
    best = min(times.values())
    # Over many waves a wider tile gains a little more than the model knows: it moves less data.
    limit = best * (1.04 if best > 2 * costs.counter else 1)
    close = [spec for spec in reversed(times) if times[spec] <= limit]
    spec = max(close, key=lambda spec: (spec.tile_n, -times[spec]))
    counted = shape.experts > 1 and best > costs.counter
    small = shape.rows * shape.n * (1 if spec.swiglu else 2) < SMALL_RESULT
    readers = 2 if spec.share == "weights" else 1
    streamed = _heights(shape)[-1] <= spec.tile_m * readers and (small or gather)
    return Choice(spec, sms - sms % spec.cluster, counted, streamed)


def choose_labelled(shape: Shape, out: Float, sms: int, loop: Loop = "hopper") -> Choice:
    """The host cannot tell padding from rows here, and a tile must be a label's 128 rows."""
    if loop == "blackwell":
        tall = blackwell_choice.pick(WIDE, shape.n, out)
        return Choice(tall, sms - sms % tall.cluster, counted=True, streamed=False)
    specs = [
        wide(n, "none", out) if loop == "hopper" else portable(MMA_ROWS, n, out) for n in (256, 128)
    ]
    spec = min(specs, key=lambda spec: estimate(spec, shape._replace(experts=1), sms))
    return Choice(spec, sms, counted=True, streamed=False)


def choose_layer(
    tokens: int, top_k: int, experts: int, hidden: int, inter: int, sms: int, loop: Loop = "hopper"
) -> tuple[Choice, Choice]:
    """For the gate/up GEMM and the down GEMM. The sort zeroes their counters at no cost."""
    shape = Shape(experts, tokens * top_k, tokens, inter, hidden)
    first = choose(shape, "swiglu", sms, gather=True, loop=loop)
    few_rows = first.spec.swapped and _heights(shape)[-1] <= first.spec.tile_m
    few_tiles = _active(shape) * blocks(inter) < 0.8 * sms
    if few_rows and few_tiles and inter % SCALE_BLOCK == 0:
        first = first._replace(spec=unfused(first.spec.tile_m, loop))
    second = choose(shape._replace(n=hidden, k=inter), "bfloat16", sms, loop=loop)
    return first._replace(counted=True), second._replace(counted=True)
