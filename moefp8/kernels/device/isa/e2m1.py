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
    pairs = [numerics.to_fp8(*map(Float32, E2M1[i : i + 2]), factor) for i in range(0, 8, 2)]
    ptx.store(tables + lane * TABLE_BYTES, pairs[0] | pairs[1] << 16, pairs[2] | pairs[3] << 16)


def _halves(operation: str, a: Int32, b: Any) -> Int32:
    return ptx.asm(f"{operation}.u16x2 $0, $1, $2;", a, b, outputs=[Int32], pure=True)


def look_up(tables: Int32, first: Int32, second: Int32) -> tuple[list[Any], list[Float32]]:
    """From the scale bytes of a thread's two rows: their groups' tables, and the rows' scales."""
    own = first | second << 16
    top = _halves("max", own, (MX_TOP + 1) * BOTH)  # so that a row's scale is a normal number
    top = numerics.across_lanes(top, lambda a, b: _halves("max", a, b), 1, 2)
    offsets = _halves("min", top - own, (TABLES - 1) * BOTH) * TABLE_BYTES
    found = [ptx.load(tables + offset, count=2) for offset in (offsets & 0xFFFF, offsets >> 16)]
    exponents = top - MX_TOP * BOTH
    return found, [(half << 23).bitcast(Float32) for half in (exponents, exponents >> 16)]


def expand(codes: Int32, table: list[Int32]) -> list[Int32]:
    """Eight codes as two words of FP8: magnitudes from the table, and signs from the top bits."""
    text = """{ .reg .b32 index, even, signs;
        and.b32 index, $2, 0x77777777; shl.b32 even, $2, 4;
        prmt.b32 signs, even, $2, 0x7362; prmt.b32 even, even, $2, 0x5140;
        prmt.b32 $0, $3, $4, index; shr.u32 index, index, 16; prmt.b32 $1, $3, $4, index;
        lop3.b32 $0, $0, even, 0x80808080, 0xF8; lop3.b32 $1, $1, signs, 0x80808080, 0xF8; }"""
    return ptx.asm(text, codes, *table, outputs=[Int32] * 2, pure=True)
