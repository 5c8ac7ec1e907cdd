"""INT4 with zero points. One times a scale is not exact in BF16, so it is taken off first."""

from collections.abc import Callable
from typing import Any

from cutlass import Int32

from moefp8.kernels.device.formats import int4
from moefp8.kernels.device.isa import halves

_SHORT = 6  # code less zero point is held times 2 ** -this, so that its factor is a BF16
BF16_UNIT = 2.0**_SHORT
TOP, exponents, fp8_factors, as_fp8 = int4.TOP, int4.exponents, int4.fp8_factors, int4.as_fp8


def scales(entry: Callable[..., Int32], b: Any) -> tuple[Int32, Int32]:
    return entry(0), entry(1)


def bf16_factors(scales: tuple[Int32, Int32], b: Any) -> list[list[Int32]]:
    less_zero = halves.times(scales[1], halves.power(-int4.LEAST[0] - _SHORT) | halves.SIGNS)
    pairs = int4.in_bf16(scales[0], b), less_zero
    return [[halves.twice(pair, row) for pair in pairs] for row in range(2)]


def as_bf16(words: list[Int32], factors: list[Int32]) -> list[Int32]:
    (scale, less_zero), steps = factors, [halves.power(-least - _SHORT) for least in int4.LEAST]
    return [
        halves.times(halves.fma(codes, steps[i], less_zero), scale)
        for i, codes in int4.spread(words)
    ]
