"""A model of a GEMM's time, from what the host knows of it and of the card.

`benchmarks/fit.py` fits the costs to sweeps of random shapes. They only have to rank kernels.
"""

import functools
import math
import statistics
from typing import NamedTuple

from moefp8.core.constants import blocks, ceil_div, round_up
from moefp8.kernels.config.spec import MMA_ROWS, WIDE, GemmSpec
from moefp8.kernels.runtime.card import Card


def _quantiles(count: int) -> list[float]:
    return [statistics.NormalDist().inv_cdf((i + 0.5) / count) for i in range(count)]


_FINE, _COARSE = _quantiles(15), _quantiles(5)


class Shape(NamedTuple):
    """What the host knows of a GEMM."""

    experts: int
    rows: int  # expected, over all experts
    most: int  # rows that one expert is expected to have at most
    n: int
    k: int
    hinted: bool = False  # `rows` is a guess, not a total that the experts divide

    @property
    def active(self) -> int:
        """How many experts have rows."""
        return min(self.experts, self.rows)

    @property
    def fills_deep_stages(self) -> bool:
        """Whether stages of two steps leave little padding."""
        return blocks(self.k) % 2 == 0 or blocks(self.k) > 8

    def height(self, deviations: float) -> float:
        """The rows of an expert that is this far from the mean."""
        mean = self.rows / self.active
        spread = 0 if self.experts == 1 else max(math.sqrt(mean), mean / 6)
        return min(self.most, max(1, mean + deviations * spread))


class Costs(NamedTuple):
    """In microseconds, or as fractions. A step is 128 channels of one tile."""

    memory: float = 1.1  # its time, over that at its peak bandwidth
    result: float = 0.871  # of the result's bytes, the part that does not stay in L2
    shallow: float = 0.0282  # more, for swapped tiles that read 128 bytes of a row at a time
    reread: float = 0.000867  # of the weights, for each step that lies between two row tiles' reads
    miss: float = 0.00133  # a step's row of weights, when one block reads it from memory

    narrow_start: float = 3.01
    narrow_row: float = 0.00105  # a step, for each row of either operand
    narrow_value: float = 2.82e-5  # a step, for each value of the result
    narrow_store: float = 5.58e-5  # a value

    wide_start: float = 3.52
    wide_step_128: float = 0.31
    wide_step_256: float = 0.557
    wide_store_128: float = 0.442
    wide_store_256: float = 1.25
    last_store: float = 0.271  # of a wide store, the part that only the last one shows
    short_tile: float = 0.569  # a wide tile of up to 64 rows, as a part of a full one

    heat: float = 0.627  # how much slower wide steps become once power limits the clock
    half_heat: float = 2.61e10  # the products at which half of that shows
    shared_heat: float = 0.159  # of that, the part that multicast saves
    cluster: float = 0.0469  # more for each tile, because two blocks wait for each other
    cluster_start: float = 0.219

    counter: float = 0.859  # the launch that zeroes it
    counted_tile: float = 0.768  # the scheduler's time for a tile, with a counter
    dealt_tile: float = 0.556  # and round robin
    drift: float = 0.106  # more for ragged wide tiles of one step, when they go round robin


COSTS = Costs()


# There the sort zeroes the counters, and a tile that starts with more weights at hand gains what a
# deeper one would. The last two are fitted to whole layers on both cards.
IN_LAYER = COSTS._replace(counter=0, shallow=0, cluster=0.03, wide_store_256=1.05)


class _RowTiles(NamedTuple):
    counts: list[int]  # of likely experts
    mean: float
    doubt: float  # the standard deviation of their total
    short: float  # the part of them that has at most 64 rows


@functools.lru_cache(maxsize=4096)
def _row_tiles(shape: Shape, tile_m: int) -> _RowTiles:
    heights = [shape.height(z) for z in _FINE]
    counts = [math.ceil(rows / tile_m) for rows in heights]
    deviation = _deviation(counts)
    if not shape.hinted:  # then only the padding is unknown
        padding = [count - rows / tile_m for count, rows in zip(counts, heights, strict=True)]
        deviation = min(deviation, _deviation(padding))
    short = sum(0 < rows % tile_m <= MMA_ROWS for rows in heights) / sum(counts)
    return _RowTiles(counts, statistics.fmean(counts), math.sqrt(shape.active) * deviation, short)


def _deviation(values: list) -> float:
    mean = statistics.fmean(values)
    return math.sqrt(statistics.fmean([(value - mean) ** 2 for value in values]))


def _slower(a: float, b: float, c: float = 0) -> float:
    """Of things that overlap, though not perfectly."""
    return math.cbrt(a**3 + b**3 + c**3)


def _tile(spec: GemmSpec, shape: Shape, costs: Costs) -> tuple[float, float]:
    """The time of one full tile, and what a launch takes beyond its tiles."""
    steps, shared = round_up(blocks(shape.k), spec.depth), spec.cluster - 1
    if spec.swapped:
        values = spec.tile_m * spec.tile_n
        step = _slower(costs.narrow_row * (spec.tile_m + spec.tile_n), costs.narrow_value * values)
        store = costs.narrow_store * values
        return steps * step + store, costs.narrow_start + store
    step, store = costs.wide_step_128, costs.wide_store_128
    if spec.tile_n > WIDE:
        step, store = costs.wide_step_256, costs.wide_store_256
    products = shape.rows * shape.n * shape.k * spec.tile_n / spec.columns
    heat = costs.heat * products / (products + costs.half_heat) * (1 - costs.shared_heat * shared)
    start = costs.wide_start + costs.last_store * store + costs.cluster_start * shared
    return (steps * step * (1 + heat) + store) * (1 + costs.cluster * shared), start


def _bytes(spec: GemmSpec, shape: Shape, counts: list[int], costs: Costs) -> float:
    if spec.swapped:
        waste = costs.shallow / spec.depth
    else:
        reads = statistics.fmean([ceil_div(count, spec.cluster) for count in counts])
        waste = costs.reread * (reads - 1) * blocks(shape.k)
    weights = shape.active * shape.n * shape.k * spec.tile_n / spec.columns * (1 + waste)
    return weights + shape.rows * (shape.k + 2 * costs.result * shape.n)


def estimate(
    spec: GemmSpec, shape: Shape, card: Card, costs: Costs = COSTS, counted: bool = False
) -> float:
    """Microseconds. Each wave of tiles takes its own time or the memory's."""
    rows, sms = _row_tiles(shape, spec.tile_m), card.sms
    width, steps = ceil_div(shape.n, spec.columns), blocks(shape.k)
    tile, start = _tile(spec, shape, costs)
    memory = costs.memory * _bytes(spec, shape, rows.counts, costs) / card.bandwidth
    typical, longest, drift = tile, tile, 0.0
    if not spec.swapped:
        typical *= 1 - (1 - costs.short_tile) * rows.short
        longest *= 1 if shape.height(_FINE[-1]) > MMA_ROWS else costs.short_tile
        drift = 0 if counted or shape.experts == 1 else costs.drift / steps
    misses = steps * spec.tile_n * costs.miss / rows.mean
    typical = _slower(typical, misses, costs.counted_tile if counted else costs.dealt_tile)
    idle_partners = 0.0
    if spec.cluster > 1:
        idle_partners = shape.active * statistics.fmean([c * width % 2 for c in rows.counts])

    def time(row_tiles: float) -> float:
        tiles = max(1, row_tiles) * width + idle_partners
        full = math.ceil(tiles / sms - 1e-6) - 1
        last = _slower(longest, misses, memory * (tiles - full * sms) / tiles)
        return (full * _slower(typical, memory * sms / tiles) + last) * (1 + drift * (full > 0))

    # The host does not know the sizes, so a count near a whole wave may fall on either side.
    times = [time(shape.active * rows.mean + z * rows.doubt) for z in _COARSE]
    return start + costs.counter * counted + statistics.fmean(times)
