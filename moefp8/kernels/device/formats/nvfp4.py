"""NVFP4. A code times its scale is exact in BF16. For FP8, each scale's table rounds it."""

from collections.abc import Callable
from typing import Any

from cutlass import Float32, Int32, cute

from moefp8.core.constants import NV_UNIT
from moefp8.kernels.config.spec import WARP
from moefp8.kernels.config.staging import STAGINGS, TABLE_BYTES
from moefp8.kernels.device.formats.fp8 import BF16_EXPONENT
from moefp8.kernels.device.isa import e2m1, halves, numerics, ptx

BF16_UNIT = 2.0**halves.HEADROOM
TOP, FP8_UNIT = None, NV_UNIT


def scales(entry: Callable[..., Int32], b: Any) -> list[Int32]:
    return [entry(0, j) for j in range(2)]


def bf16_factors(scales: list[Int32], b: Any) -> list[list[Int32]]:
    rest = halves.power(-e2m1.BF16_EXPONENT - halves.HEADROOM)
    pairs = [halves.times(halves.times(s << 4, halves.power(-BF16_EXPONENT)), rest) for s in scales]
    return [[halves.twice(pair, row) for pair in pairs] for row in range(2)]


def as_bf16(words: list[Int32], factors: list[Int32]) -> list[Int32]:
    pairs = [(i // 2, pair) for i, word in enumerate(words) for pair in e2m1.widened(word)]
    return [halves.times(pair, factors[group]) for group, pair in pairs]


def write_tables(tables: Int32) -> None:
    for first in range(0, STAGINGS["nvfp4"].tables, WARP):
        byte = first + cute.arch.lane_idx()
        factor = numerics.times((byte << 20).bitcast(Float32), 2.0**-BF16_EXPONENT / FP8_UNIT)
        ptx.store(tables + byte * TABLE_BYTES, *e2m1.table(factor))


def fp8_factors(tables: Int32, tops: None, scales: list[Int32], b: Any) -> list[list]:
    pairs = [halves.masked(pair, 0x7F) * TABLE_BYTES for pair in scales]
    rows = [pair & 0xFFFF for pair in pairs], [pair >> 16 for pair in pairs]
    return [[ptx.load(tables + offset, count=2) for offset in row] for row in rows]


def as_fp8(words: list[Int32], tables: list[list[Int32]]) -> list[Int32]:
    return e2m1.looked_up(words, [tables[i // 2] for i in range(len(words))])
