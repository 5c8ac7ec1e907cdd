"""INT4 with the zero point 8.

As BF16, a code in either nibble of the low byte is that many of the least number. So one
multiply-add makes a weight, with one rounding, since 8 times a scale is exact.
"""

from collections.abc import Callable
from typing import Any

from cutlass import Float32, Int32, select_

from moefp8.core.constants import INT4_TOP, INT4_ZERO
from moefp8.kernels.config.arguments import FLOAT16
from moefp8.kernels.device.isa import halves, numerics
from moefp8.kernels.device.isa import tops as running
from moefp8.kernels.device.isa.numerics import BOTH

BF16_UNIT = 2.0**halves.HEADROOM
TOP = INT4_TOP
LEAST = (-133, -129)  # the exponent of a code of one, in each nibble
_FP16_1024, _FP16_64 = 0x6400, 0x5400  # whose last places are those nibbles'


def scales(entry: Callable[..., Int32], b: Any) -> tuple[Int32, Any]:
    """And the zero points."""
    return entry(0), Int32(INT4_ZERO * BOTH)


def in_bf16(pair: Int32, b: Any) -> Int32:
    (from_fp16,) = numerics.pack(numerics.unpack([pair], "float16"), "bfloat16")
    return Int32(select_(b.scale_type == FLOAT16, from_fp16, pair))


def spread(words: list[Int32]) -> list[tuple[int, Int32]]:
    """Each two codes in their dealt order, after the nibble that they are left in."""
    both = [own for word in words for own in (word, word >> 8)]
    return [(i, halves.masked(own, 0xF << 4 * i)) for own in both for i in range(2)]


def bf16_factors(scales: tuple[Int32, Any], b: Any) -> list[list[Int32]]:
    pair = in_bf16(scales[0], b)
    steps = [halves.power(-least - halves.HEADROOM) for least in LEAST]
    less_zero = halves.power(INT4_ZERO.bit_length() - 1 - halves.HEADROOM) | halves.SIGNS
    pairs = [halves.times(pair, factor) for factor in (*steps, less_zero)]
    return [[halves.twice(own, row) for own in pairs] for row in range(2)]


def as_bf16(words: list[Int32], factors: list[Int32]) -> list[Int32]:
    return [halves.fma(codes, factors[i], factors[2]) for i, codes in spread(words)]


def _floats(pair: Int32, b: Any) -> list[Float32]:
    both = zip(numerics.unpack([pair], "float16"), numerics.unpack([pair], "bfloat16"), strict=True)
    return [Float32(select_(b.scale_type == FLOAT16, *choices)) for choices in both]


def exponents(scales: tuple[Int32, Int32], b: Any) -> Int32:
    upper, lower = (value.bitcast(Int32) for value in _floats(scales[0], b))
    return halves.masked(halves.bytes_of(upper, lower, 0x7632) >> 7, 0xFF)


def fp8_factors(tables: Int32, tops: Int32, scales: tuple[Int32, Int32], b: Any) -> list[tuple]:
    steps = map(numerics.times, _floats(scales[0], b), running.inverse_units(tops, TOP))
    zeros = scales[1] | _FP16_1024 * BOTH, scales[1] << 4 | _FP16_64 * BOTH
    return [
        (halves.rounded(step, "f16"), *(halves.twice(pair, row) for pair in zeros))
        for row, step in enumerate(steps)
    ]


def as_fp8(words: list[Int32], factors: tuple) -> list[Int32]:
    """By way of FP16, which holds each value all but exactly."""
    step, *zeros = factors
    fours = []
    for own in (own for word in words for own in (word, word >> 8)):
        codes = halves.masked(own, 0xF, _FP16_1024), halves.masked(own, 0xF0, _FP16_64)
        values = (halves.minus(*both, "f16") for both in zip(codes, zeros, strict=True))
        fours.append(halves.to_fp8(*(halves.times(value, step, "f16") for value in values)))
    return fours
