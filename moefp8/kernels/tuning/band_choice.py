"""Keeping the experts' results in L2, between the down GEMM and the weighted sum.

While weights stream through L2, a small result stays there by itself. A larger one can be made a
band of columns at a time, and summed on the multiprocessors that the GEMM leaves free. That pays
while each weight is read once and L2 holds a band or two beside the activations, which every band
reads again. Past these limits the sum falls behind, and the layer is slower than with no bands.
"""

from typing import NamedTuple

from moefp8.core.constants import round_up
from moefp8.kernels.config.spec import LINE, SMALL_BLOCK, GemmSpec
from moefp8.kernels.tuning.costs import Shape

BAND = 6.5e6  # bytes in a band, if it can be that narrow
MOST_ACTIVATIONS = 10e6  # bytes
MOST_HELD = 24e6  # bytes of the activations and one band
SHALLOW = 384  # channels, up to which a tile is so short that it must be wide

LOW, LOW_WIDE, MIDDLE, TALL = TILES = (
    GemmSpec(32, 128, depth=2, banded=True),
    GemmSpec(32, 256, banded=True),
    GemmSpec(64, 128, depth=2, banded=True),
    GemmSpec(128, 256, banded=True),
)


class Bands(NamedTuple):
    spec: GemmSpec
    blocks: int
    columns: int


def pick(shape: Shape, sms: int) -> Bands | None:
    """For a down GEMM whose weights come from memory, and whose result L2 cannot hold whole."""
    spec = _tile(shape)
    columns = max(spec.tile_n, 1 << max(0, int(BAND / (2 * shape.rows)).bit_length() - 1))
    band, activations = 2 * shape.rows * columns, shape.rows * round_up(shape.k, LINE)
    if (
        2 * shape.n % LINE
        or activations > MOST_ACTIVATIONS
        or activations + band > MOST_HELD
        or shape.height(1) > TALL.tile_m
        or shape.n > columns * (SMALL_BLOCK - 1)  # a thread of the sort zeroes each band's count
    ):
        return None
    return Bands(spec, max(1, round(sms * _gemm_share(shape, band))), columns)


def _tile(shape: Shape) -> GemmSpec:
    mean = shape.height(0)
    rows = mean + 2 * mean**0.5
    if rows <= LOW.tile_m:
        return LOW_WIDE if shape.k <= SHALLOW else LOW
    return MIDDLE if rows <= MIDDLE.tile_m and shape.k > SHALLOW else TALL


def _gemm_share(shape: Shape, band: int) -> float:
    """Of the multiprocessors. A few too few cost 1%, and a few too many leave the sum behind.

    The larger a band, the less the sum may lag before L2 loses it.
    """
    result = 2 * shape.height(0) / shape.k  # bytes, for each byte of the weights
    share = 0.92 - 0.6 * min(result, 0.4)
    return share if band <= BAND else min(share, max(0.54, 1 - band / 30e6))
