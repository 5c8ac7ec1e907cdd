"""Block-scaled FP8. As an FP8 operand it is not expanded: the MMA reads the stage itself."""

from collections.abc import Callable
from typing import Any

from cutlass import Float32, Int32

from moefp8.kernels.device.isa import halves, numerics

BF16_UNIT = 2.0**halves.HEADROOM
BF16_EXPONENT = -120  # of the factor by which E4M3's bits fall short, at a wider exponent's low end


def scales(entry: Callable[..., Float32], b: Any) -> Float32:
    return entry(0)


def bf16_factors(scales: Float32, b: Any) -> list[Int32]:
    return [halves.rounded(numerics.times(scales, 2.0**-BF16_EXPONENT / BF16_UNIT))] * 2


def as_bf16(words: list[Int32], factor: Int32) -> list[Int32]:
    """A byte with its sign spread over the next is one shift from its place."""
    spread = [
        halves.bytes_of(low, high, 0xC480 + 0x1111 * m)
        for low, high in zip(words[::2], words[1::2], strict=True)
        for m in range(4)
    ]
    return [halves.times(halves.masked(halves.product(w, 16), 0x87F0), factor) for w in spread]
