"""Words that hold two 16-bit numbers."""

from typing import Any

from cutlass import Float32, Int32

from moefp8.kernels.device.isa.numerics import BOTH, ONE
from moefp8.kernels.device.isa.ptx import asm

# Codes become BF16 by moving their bits, which leaves them tiny, and their scales make up for it.
# They make up for all but this power of two, so that a scale of up to as much does not overflow.
HEADROOM = 32
SIGNS = 0x8000 * BOTH


def _signed(value: Any) -> Any:
    return value - (value >> 31 << 32) if isinstance(value, int) else value


def _word(text: str, *inputs: Any) -> Int32:
    return asm(text, *map(_signed, inputs), outputs=[Int32], pure=True)


def bytes_of(low: Int32, high: Any, selector: Any) -> Int32:
    """Each nibble of the selector picks one of their eight bytes, or with 8 added its sign."""
    return _word("prmt.b32 $0, $1, $2, $3;", low, high, selector)


def mixed(words: list[Int32]) -> list[Int32]:
    """Eight bytes in the order 0 4 1 5 2 6 3 7."""
    return [bytes_of(words[0], words[1], selector) for selector in (0x5140, 0x7362)]


def twice(pair: Int32, half: int) -> Int32:
    return bytes_of(pair, 0, 0x3232 if half else 0x1010)


def masked(word: Int32, mask: int, added: int = 0) -> Int32:
    """`word & mask | added`, for both halves."""
    return _word("lop3.b32 $0, $1, $2, $3, 0xEA;", word, mask * BOTH, added * BOTH)


def product(word: Int32, factor: int) -> Int32:
    """Of integers. It runs beside the logic unit, which expanding keeps busy."""
    return _word("mul.lo.u32 $0, $1, $2;", word, factor)


def fma(a: Int32, b: Any, c: Any, kind: str = "bf16") -> Int32:
    return _word(f"fma.rn.{kind}x2 $0, $1, $2, $3;", a, b, c)


def times(a: Int32, b: Any, kind: str = "bf16") -> Int32:
    return fma(a, b, SIGNS, kind)  # Ampere and Ada have no plain product


def minus(a: Int32, b: Int32, kind: str = "bf16") -> Int32:
    minus_one = 0xBF80 if kind == "bf16" else 0xBC00
    return fma(b, minus_one * BOTH, a, kind)


def power(exponent: int) -> int:
    """2 ** exponent in BF16, twice."""
    return (ONE + exponent << 7) * BOTH


def rounded(value: Float32, kind: str = "bf16") -> Int32:
    """Twice."""
    return _word(f"cvt.rn.{kind}x2.f32 $0, $1, $1;", value)


def to_fp8(first: Int32, second: Int32) -> Int32:
    """Four bytes, from two words of FP16."""
    text = """{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f16x2 low, $1;
        cvt.rn.satfinite.e4m3x2.f16x2 high, $2; mov.b32 $0, {low, high}; }"""
    return _word(text, first, second)
