"""The running units of two rows' sums.

A row's sums count in units of the largest scale that it has met so far, its *top*. Each group's
distance below the top goes into its FP8 values, so a product needs only its token's scale. When a
top rises, which it soon stops doing, the sums shrink by the same power of two.

A thread has two rows. Their scales' exponents, and their tops, travel as the halves of one word.
"""

from typing import Any

from cutlass import Float32, Int32

from moefp8.kernels.config.staging import TABLE_BYTES
from moefp8.kernels.device.isa import numerics, ptx
from moefp8.kernels.device.isa.numerics import BOTH, ONE

FARTHEST = 31  # below a top, where every value has become zero


def first(unit: int) -> int:
    """The least tops whose unit is a normal number."""
    return (unit + 1) * BOTH


def _halves(operation: str, a: Int32, b: Any) -> Int32:
    return ptx.asm(f"{operation}.u16x2 $0, $1, $2;", a, b, outputs=[Int32], pure=True)


def larger(a: Int32, b: Int32) -> Int32:
    return _halves("max", a, b)


def rises(tops: Int32, exponents: Int32) -> Any:
    """Whether either is above its top, and so borrows from its half's highest bit."""
    return (tops - exponents) & ~(0x7FFF * BOTH) != 0


def raised(tops: Int32, exponents: Int32) -> Int32:
    """The tops after one more step, whose channels are in four threads."""
    return numerics.across_lanes(larger(tops, exponents), larger, 1, 2)


def below(tables: Int32, tops: Int32, exponents: Int32) -> list[Int32]:
    """The address of the table for each row's distance."""
    both, text = _halves("min", tops - exponents, FARTHEST * BOTH), "dp2a.lo.u32.u32 $0, $1, $2, 0;"
    return [
        tables + ptx.asm(text, both, TABLE_BYTES << 8 * row, outputs=[Int32], pure=True)
        for row in range(2)
    ]


def _powers(exponents: Int32) -> list[Float32]:
    return [(half << 23).bitcast(Float32) for half in (exponents, exponents >> 16)]


def units(tops: Int32, unit: int) -> list[Float32]:
    """What an FP8 one stands for, in each row."""
    return _powers(tops - unit * BOTH)


def inverse_units(tops: Int32, unit: int) -> list[Float32]:
    return _powers((2 * ONE + unit) * BOTH - tops)


def conversions(before: Int32, after: Int32) -> list[Float32]:
    """From the units of earlier tops to those of later ones."""
    return _powers(ONE * BOTH - _halves("min", after - before, ONE * BOTH))
