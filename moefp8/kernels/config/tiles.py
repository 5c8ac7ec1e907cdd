"""The tile scheduler's arithmetic.

These are branch-free functions of non-negative integers, so the same code runs in the kernel and,
under the property tests, on Python's.

An expert's rows and the result's columns form a grid of tiles. An *item* is the work of one
cluster: one tile, or two that have an operand in common. Two-block clusters take the columns in
pairs. Within a pair of columns, two row tiles of one column share weights, and the two tiles of one
row share activations. So whichever operand is preferred, an odd row or column left over shares the
other one, and multicast stays on for any tile counts. No item spans two experts. When both counts
are odd, the last tile's partner is a tile of no rows, which only does its half of the loading.

A collective MMA cannot change from tile to tile, so its blocks always take the two tiles of one
row. The partner of an odd last column lies beyond the weights: it loads its half of the tokens,
multiplies them by zeros, and stores nothing.
"""

from typing import NamedTuple

from moefp8.core.constants import ceil_div
from moefp8.kernels.config.spec import GemmSpec
from moefp8.kernels.config.staging import STEP

BAND = 16  # row tiles that are finished, across all columns, before the next: they stay in L2
ALONE, SHARED_WEIGHTS, SHARED_ACTIVATIONS = range(3)


class Place(NamedTuple):
    row: int  # the first, counted from the expert's
    rows: int  # those that the expert really has
    column: int  # the first
    shared: int  # the operand that is multicast


def least(a: int, b: int) -> int:
    return a - (a - b) * (a > b)


def items(spec: GemmSpec, rows: int, n: int) -> int:
    """How many an expert of this many rows has."""
    return _items(spec, ceil_div(rows, spec.tile_m), _width(spec, n))


def _width(spec: GemmSpec, n: int) -> int:
    """In tiles. Activations are padded to whole steps, which half a tile would not write."""
    return 2 * ceil_div(n, STEP) if spec.shares_gates else ceil_div(n, spec.columns)


def _items(spec: GemmSpec, height: int, width: int) -> int:
    if spec.collective:
        return height * ceil_div(width, 2)
    return ceil_div(height * width, spec.cluster)


def place(spec: GemmSpec, rows: int, n: int, item: int, rank: int) -> Place:
    """The tile that block `rank` of a cluster takes, of an expert's item number `item`."""
    width = _width(spec, n)
    band, whole = item // _items(spec, BAND, width), ceil_div(rows, spec.tile_m)
    if spec.swapped:
        height = least(BAND, whole - band * BAND)
    else:  # a short last band would wait for its weights, so it joins the one before
        bands = (whole + BAND // 2) // BAND
        last = bands - (bands > 0)
        band = least(band, last)
        height = BAND * (band != last) + (whole - band * BAND) * (band == last)
    within = item - band * _items(spec, BAND, width)
    across = within // height
    down = within - across * height
    if spec.cluster == 1:
        row, column, shared = down, across, ALONE
    elif spec.collective:
        row, column, shared = down, 2 * across + rank, ALONE
    else:
        lone_column = (across == width // 2) * 1
        paired_rows = height // 2 * 2 * (spec.share == "weights")
        stacked = (down < paired_rows) * (1 - lone_column)
        abreast = 1 - stacked - lone_column
        row = lone_column * (2 * down + rank) + stacked * (down // 2 * 2 + rank) + abreast * down
        column = 2 * across + stacked * (down % 2) + abreast * rank
        shared = SHARED_WEIGHTS + abreast * (SHARED_ACTIVATIONS - SHARED_WEIGHTS)
    first = least((band * BAND + row) * spec.tile_m, rows)
    return Place(first, least(spec.tile_m, rows - first), column * spec.columns, shared)
