"""E2M1 codes, eight to a word, as wider numbers."""

from cutlass import Float32, Int32

from moefp8.core.constants import E2M1
from moefp8.kernels.device.isa import halves, numerics, ptx


def table(factor: Float32) -> list[Int32]:
    """The eight magnitudes times this, in FP8."""
    pairs = [numerics.to_fp8(Float32(E2M1[i]), Float32(E2M1[i + 1]), factor) for i in (0, 2, 4, 6)]
    return [pairs[0] | pairs[1] << 16, pairs[2] | pairs[3] << 16]


def looked_up(codes: Int32, table: list[Int32]) -> list[Int32]:
    """Two words of FP8: magnitudes from the table, and signs from the codes' top bits.

    The dot product is a shift by 16 that runs beside the logic unit, which bounds short tiles.
    """
    text = """{ .reg .b32 index, even, signs;
        and.b32 index, $2, 0x77777777; shl.b32 even, $2, 4;
        prmt.b32 signs, even, $2, 0x7362; prmt.b32 even, even, $2, 0x5140;
        prmt.b32 $0, $3, $4, index; dp2a.lo.u32.u32 index, index, 256, 0;
        prmt.b32 $1, $3, $4, index;
        lop3.b32 $0, $0, even, 0x80808080, 0xF8; lop3.b32 $1, $1, signs, 0x80808080, 0xF8; }"""
    return ptx.asm(text, codes, *table, outputs=[Int32] * 2, pure=True)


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
