"""From MXFP4 to the FP8 operand of an MMA, in registers.

Thread q of each four holds group q of a row's 128 channels, as they lie in memory: 32 codes under
one scale. The MMA sees them in another order, so tokens are `dealt` to match.
"""

from typing import Any

from cutlass import Float32, Int32, cute

from moefp8.core.constants import E2M1, MX_TOP
from moefp8.kernels.config.mxfp4_spec import TABLE_BYTES, TABLES
from moefp8.kernels.device.isa import numerics, ptx

BOTH = 0x10001  # a number in each half of a word
ONE = 127  # as a float32's exponent


def dealt(channel: Any) -> Any:
    """Where a channel lies among a token's 128. Fours stay together."""
    return (channel & 24) << 2 | (channel & 4) << 2 | (channel & 96) >> 3 | channel & 3


def write_tables(tables: Int32) -> None:
    """For a warp. Table d has the magnitudes of a group whose scale is 2^d below the largest."""
    lane = cute.arch.lane_idx()
    factor = ((ONE + MX_TOP - lane) << 23).bitcast(Float32)
    pairs = [numerics.to_fp8(Float32(E2M1[i]), Float32(E2M1[i + 1]), factor) for i in (0, 2, 4, 6)]
    ptx.store(tables + lane * TABLE_BYTES, pairs[0] | pairs[1] << 16, pairs[2] | pairs[3] << 16)


# A thread has two rows. Their scale bytes travel as the halves of one word, and so do their *tops*:
# the largest byte so far along each row.

FIRST_TOPS = (MX_TOP + 1) * BOTH  # the least whose unit is a normal number


def _halves(operation: str, a: Int32, b: Any) -> Int32:
    return ptx.asm(f"{operation}.u16x2 $0, $1, $2;", a, b, outputs=[Int32], pure=True)


def larger(a: Int32, b: Int32) -> Int32:
    return _halves("max", a, b)


def raised(tops: Int32, scales: Int32) -> Int32:
    """The tops after one more block, whose four groups are in four threads."""
    return numerics.across_lanes(larger(tops, scales), larger, 1, 2)


def look_up(tables: Int32, tops: Int32, scales: Int32) -> list[list[Int32]]:
    """The table of each row's group."""
    offsets = _halves("min", tops - scales, (TABLES - 1) * BOTH) * TABLE_BYTES
    return [ptx.load(tables + offset, count=2) for offset in (offsets & 0xFFFF, offsets >> 16)]


def _powers(exponents: Int32) -> list[Float32]:
    return [(half << 23).bitcast(Float32) for half in (exponents, exponents >> 16)]


def units(tops: Int32) -> list[Float32]:
    """What an FP8 one stands for, in each row."""
    return _powers(tops - MX_TOP * BOTH)


def conversions(before: Int32, after: Int32) -> list[Float32]:
    """From the units of earlier tops to those of later ones."""
    return _powers(ONE * BOTH - _halves("min", after - before, ONE * BOTH))


def expand(codes: Int32, table: list[Int32]) -> list[Int32]:
    """Eight codes as two words of FP8: magnitudes from the table, and signs from the top bits."""
    text = """{ .reg .b32 index, even, signs;
        and.b32 index, $2, 0x77777777; shl.b32 even, $2, 4;
        prmt.b32 signs, even, $2, 0x7362; prmt.b32 even, even, $2, 0x5140;
        prmt.b32 $0, $3, $4, index; shr.u32 index, index, 16; prmt.b32 $1, $3, $4, index;
        lop3.b32 $0, $0, even, 0x80808080, 0xF8; lop3.b32 $1, $1, signs, 0x80808080, 0xF8; }"""
    return ptx.asm(text, codes, *table, outputs=[Int32] * 2, pure=True)
