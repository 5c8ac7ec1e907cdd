"""Keeping the experts' results in L2, between the down GEMM and the weighted sum.

While weights stream through L2, a small result stays there by itself. A larger one can be made a
band of columns at a time, and summed on the multiprocessors that the GEMM leaves free. That pays
while weights are read about once, L2 holds a band or two beside the activations, which every band
reads again, and the memory that is spared is worth more than those multiprocessors.
"""

from typing import NamedTuple

from moefp8.core.constants import round_up
from moefp8.kernels.config.spec import LINE, SMALL_BLOCK, VECTOR, WIDE, GemmSpec
from moefp8.kernels.runtime.card import Card
from moefp8.kernels.tuning.costs import Shape

# As parts of L2.
BAND = 0.28  # if it can be that narrow
MOST_ACTIVATIONS = 0.19
MOST_HELD = 0.46  # the activations and one band
LEFT_OVER = 0.5  # of the result, what may still be unsummed when the GEMM ends

MOST_SUMMING = 0.32  # of the multiprocessors
THROUGH_L2 = 5e6  # bytes a microsecond
SHALLOW = 256  # channels, up to which an expert's second row of tiles costs little
SHORTEST_TILE = 1.1  # microseconds, below which a block cannot keep up with memory
READS, ROUND_TRIP = 0.95, 0.79  # of the peak bandwidth, what each reaches
SUMMING_THREADS = 65536  # of a band: enough to fill the free multiprocessors

TILES = (
    GemmSpec(32, 128, depth=2, banded=True),
    GemmSpec(32, 256, banded=True),
    GemmSpec(64, 128, depth=2, banded=True),
    GemmSpec(128, 256, banded=True),
    GemmSpec(128, 128, banded=True),
)


class Bands(NamedTuple):
    spec: GemmSpec
    blocks: int
    band: int  # columns
    width: int  # the vectors of a token that the sum takes at a time


def pick(shape: Shape, card: Card) -> Bands | None:
    """For a down GEMM whose weights come from memory, and whose result L2 cannot hold whole."""
    result, weights = 2 * shape.rows * shape.n, shape.active * shape.n * shape.k
    # A few too many for the sum cost 1%. With a few too few it falls behind, and never catches up.
    needed = max(0, result - LEFT_OVER * card.l2) / weights
    summing = min(MOST_SUMMING, needed)
    reading = weights / (READS * card.bandwidth)
    banded = (reading + 2 * result / THROUGH_L2) * (1 + 2 * summing**2)
    activations = shape.rows * round_up(shape.k, LINE)
    # A sum that lags keeps bands there longer, beside the activations in each half of L2.
    room = max(0, BAND * card.l2 - 2 * activations * (needed > summing))
    columns = max(TILES[-1].tile_n, _power_of_two(min(room / result, 0.5) * shape.n))
    if (
        banded > reading + 2 * result / (ROUND_TRIP * card.bandwidth)
        or shape.height(1 if shape.k > SHALLOW else -0.5) > WIDE
        or 2 * shape.n % LINE
        or activations > MOST_ACTIVATIONS * card.l2
        or activations + 2 * shape.rows * columns > MOST_HELD * card.l2
        or shape.n > columns * (SMALL_BLOCK - 2)  # a thread of the sort zeroes each counter
    ):
        return None
    width = max(LINE // 16, _power_of_two(SUMMING_THREADS / shape.most))
    blocks = max(1, round(card.sms * (1 - summing)))
    return Bands(_tile(shape, card, columns), blocks, columns, min(width, columns // VECTOR))


def _power_of_two(most: float) -> int:
    return 1 << max(0, int(most).bit_length() - 1)


def _tile(shape: Shape, card: Card, columns: int) -> GemmSpec:
    """The shortest that holds nearly every expert. A deep, narrow one reads memory better."""
    mean = shape.height(0)
    height = min(mean + 2 * mean**0.5, WIDE)
    duration = TILES[0].tile_n * shape.k * card.sms / card.bandwidth
    deep = shape.fills_deep_stages and duration >= SHORTEST_TILE
    fitting = (spec for spec in TILES if spec.tile_m >= height and spec.tile_n <= columns)
    return next(spec for spec in fitting if deep or spec.depth == 1)
