"""MXFP4. In FP8, each distance below a row's top has a table, and is exact up to 2^14."""

from collections.abc import Callable
from typing import Any

from cutlass import Float32, Int32, cute

from moefp8.core.constants import MX_TOP
from moefp8.kernels.config.staging import TABLE_BYTES
from moefp8.kernels.device.isa import e2m1, halves, ptx
from moefp8.kernels.device.isa import tops as running
from moefp8.kernels.device.isa.numerics import ONE

BF16_UNIT = 2.0**halves.HEADROOM
TOP = MX_TOP


def scales(entry: Callable[..., Int32], b: Any) -> Int32:
    return entry(0)


def bf16_factors(scales: Int32, b: Any) -> list[Int32]:
    pair = halves.times(scales << 7, halves.power(-e2m1.BF16_EXPONENT - halves.HEADROOM))
    return [halves.twice(pair, row) for row in range(2)]


def as_bf16(words: list[Int32], factor: Int32) -> list[Int32]:
    return [halves.times(pair, factor) for word in words for pair in e2m1.widened(word)]


def write_tables(tables: Int32) -> None:
    lane = cute.arch.lane_idx()
    factor = ((ONE + TOP - lane) << 23).bitcast(Float32)
    ptx.store(tables + lane * TABLE_BYTES, *e2m1.table(factor))


def exponents(scales: Int32, b: Any) -> Int32:
    return scales


def fp8_factors(tables: Int32, tops: Int32, scales: Int32, b: Any) -> list[list[Int32]]:
    return [ptx.load(table, count=2) for table in running.below(tables, tops, scales)]


def as_fp8(words: list[Int32], table: list[Int32]) -> list[Int32]:
    return e2m1.looked_up(words, [table] * len(words))
