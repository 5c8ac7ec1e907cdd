"""E2M1 codes, eight to a word, as wider numbers."""

from cutlass import Float32, Int32

from moefp8.core.constants import E2M1
from moefp8.kernels.device.isa import halves, numerics, ptx


def table(factor: Float32) -> list[Int32]:
    """The eight magnitudes times this, in FP8, and all negative."""
    values = [Float32(value) for value in E2M1[:8]]
    pairs = [numerics.to_fp8(values[i], values[i + 1], factor) | 0x8080 for i in (0, 2, 4, 6)]
    return [pairs[0] | pairs[1] << 16, pairs[2] | pairs[3] << 16]


def looked_up(words: list[Int32], tables: list[list[Int32]]) -> list[Int32]:
    """Two words of FP8 for each: negative numbers from its table, less the signs of positive codes.

    A code's top bit makes `prmt` give zero from a table of ones. The logic unit bounds short tiles,
    so the shifts by 16 are dot products, and the signs go by a multiply-add.
    """
    # The assembler would load a constant anew for each use, and cannot tell that this is one.
    ones = ptx.asm("min.u32 $0, $1, 0x01010101;", tables[0][1], outputs=[Int32], pure=True)
    text = """{ .reg .b32 index, upper, plus;
        and.b32 index, $2, 0x77777777; prmt.b32 $0, $3, $4, index;
        dp2a.lo.u32.u32 index, index, 256, 0; prmt.b32 $1, $3, $4, index;
        prmt.b32 plus, $5, $5, $2; mad.lo.s32 $0, plus, -128, $0;
        dp2a.lo.u32.u32 upper, $2, 256, 0;
        prmt.b32 plus, $5, $5, upper; mad.lo.s32 $1, plus, -128, $1; }"""
    return [
        four
        for codes, table in zip(words, tables, strict=True)
        for four in ptx.asm(text, codes, *table, ones, outputs=[Int32] * 2, pure=True)
    ]


BF16_EXPONENT = -126  # of the factor by which `widened` falls short


def widened(codes: Int32) -> list[Int32]:
    """Four words of BF16, of which word m has codes m and m + 4.

    One product puts a code both at the exponent's low end, and with its sign at the top.
    """
    return [
        halves.masked(halves.product(halves.masked(word, 0xF << at), 0x1040 >> at), 0x81C0)
        for word in (codes, halves.bytes_of(codes, 0, 0x0301))
        for at in (0, 4)
    ]
