"""MXFP4. Each distance below a row's top has a table of magnitudes, which is exact up to 2^14."""

from collections.abc import Callable

from cutlass import Float32, Int32, cute

from moefp8.core.constants import MX_TOP
from moefp8.kernels.config.staging import TABLE_BYTES
from moefp8.kernels.device.isa import e2m1, ptx
from moefp8.kernels.device.isa.numerics import ONE

UNIT = MX_TOP
as_fp8 = e2m1.looked_up


def scales(entry: Callable[..., Int32]) -> Int32:
    return entry(0)


def exponent(scales: Int32) -> Int32:
    return scales


def write_tables(tables: Int32) -> None:
    lane = cute.arch.lane_idx()
    factor = ((ONE + UNIT - lane) << 23).bitcast(Float32)
    ptx.store(tables + lane * TABLE_BYTES, *e2m1.table(factor))


def fp8_factors(tables: Int32, below: Int32, scales: Int32) -> list[Int32]:
    return ptx.load(tables + below, count=2)
