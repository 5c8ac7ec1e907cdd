"""INT4. A code in a float's low bits is that much above a round number. So is its zero point."""

from collections.abc import Callable
from typing import Any

from cutlass import Float32, Int32, select_

from moefp8.core.constants import INT4_TOP, INT4_ZERO
from moefp8.kernels.config.arguments import FLOAT16
from moefp8.kernels.device.isa import halves, numerics
from moefp8.kernels.device.isa import tops as running
from moefp8.kernels.device.isa.numerics import BOTH

BF16_UNIT = 1
TOP = INT4_TOP
_BF16_128, _FP16_1024, _FP16_64 = 0x4300, 0x6400, 0x5400  # the last counts in the second nibble


def scales(entry: Callable[..., Int32], b: Any) -> tuple[Int32, Int32]:
    """And the zero points. An absent plane gives zeros."""
    return entry(0), entry(1) | Int32(select_(b.more == 0, INT4_ZERO * BOTH, Int32(0)))


def bf16_factors(scales: tuple[Int32, Int32], b: Any) -> list[tuple[Int32, Int32]]:
    pair, zeros = scales
    (from_fp16,) = numerics.pack(numerics.unpack([pair], "float16"), "bfloat16")
    pair = Int32(select_(b.scale_type == FLOAT16, from_fp16, pair))
    zeros |= _BF16_128 * BOTH
    return [(halves.twice(pair, row), halves.twice(zeros, row)) for row in range(2)]


def as_bf16(words: list[Int32], factors: tuple[Int32, Int32]) -> list[Int32]:
    scale, zero = factors
    codes = [halves.masked(word >> 4 * m, 0xF, _BF16_128) for word in words for m in range(4)]
    return [halves.times(halves.minus(pair, zero), scale) for pair in codes]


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
    for word in words:
        mixed = []  # channels 0 4 1 5, and 2 6 3 7
        for own in (word, word >> 8):
            codes = halves.masked(own, 0xF, _FP16_1024), halves.masked(own, 0xF0, _FP16_64)
            values = (halves.minus(*both, "f16") for both in zip(codes, zeros, strict=True))
            mixed.append(halves.to_fp8(*(halves.times(value, step, "f16") for value in values)))
        fours += [halves.bytes_of(mixed[0], mixed[1], selector) for selector in (0x6420, 0x7531)]
    return fours
