"""How each format's codes become an operand, in registers. `config/staging.py` says what is loaded.

A thread expands 32 channels of two rows at a time. A *pair* is a word with a number for each of
those rows in its halves. `b` is the `Weights` argument. A format's module has:

- `scales(entry, b)`: what it needs of the planes. `entry(plane, j)` loads a pair: the j-th entries
  among those channels. A format without planes gets its block's scale from `entry(0)`.
- `bf16_factors(scales, b)`: for each row, what expanding it needs.
- `as_bf16(words, factors)`: a row's 32 codes as 16 words, in `staging.dealt`'s order. An operand of
  one stands for a weight of `BF16_UNIT`.

For FP8 operands, unless its codes are that already:

- `write_tables(address)`, for one warp, if its staging has tables.
- `exponents(scales, b)`: a pair of float32 exponents, by which `isa/tops.py` keeps each row's
  units, with `TOP` as its `unit`. Or `TOP` is None, and an operand of one stands for `FP8_UNIT`.
- `fp8_factors(tables, tops, scales, b)`, and `as_fp8(words, factors)`, which gives 8 words.
"""

import importlib
from typing import Any

from cutlass import Float32, Int32, Int64

from moefp8.kernels.config.staging import STAGINGS, STEP
from moefp8.kernels.device.isa import ptx
from moefp8.kernels.device.isa.maps import tensor_map
from moefp8.kernels.device.isa.numerics import times


def module_of(weights: str) -> Any:
    return importlib.import_module(f"{__name__}.{weights}")


def operand(spec: Any, rows: list[list[Int32]], factors: list) -> list[Int32]:
    """The MMA's registers for one step, from each row's words of codes."""
    expand = getattr(module_of(spec.weights), f"as_{spec.operand}")
    upper, lower = map(expand, rows, factors)
    return [word for both in zip(upper, lower, strict=True) for word in both]


def unit(spec: Any, b: Any, expert: Int32, row: Int32, exists: Any) -> Float32 | None:
    """What a row's sums are multiplied by at their end, apart from any running units."""
    own = module_of(spec.weights)
    fixed = own.BF16_UNIT if spec.operand == "bf16" else own.FP8_UNIT if own.TOP is None else 1
    if not STAGINGS[spec.weights].row_factors:
        return None if fixed == 1 else Float32(fixed)
    address = b.more + expert * b.more_group_stride + Int64(row) * b.more_stride
    return times(ptx.load(address, Float32, where=exists), fixed)


def shift(spec: Any, b: Any) -> Any:
    """A step has its planes' entries, shifted right by this."""
    return b.shift if STAGINGS[spec.weights].varies else 0


def plane_bytes(spec: Any, b: Any, rows: int) -> Any:
    """That the planes have for one step of this many rows."""
    return rows * STAGINGS[spec.weights].plane_bytes() >> shift(spec, b)


def plane_of(b: Any, index: int) -> tuple[Int64, Int64, Int64]:
    """Its address, and its strides between a row's entries and between experts."""
    if index:
        return b.more, b.more_stride, b.more_group_stride
    return b.scales, b.scale_block_stride, b.scale_group_stride


def plane_maps(spec: Any, b: Any, shape: list, box: Any) -> list[Any]:
    """Tensor maps, for weights of [K, N, gate or up, expert]. `box` takes a `Plane`."""
    (k, n, parts, experts), maps = shape, []
    for index, plane in enumerate(STAGINGS[spec.weights].planes):
        own = plane_of(b, index)
        entries = k // (STEP // plane.entries) >> shift(spec, b)
        strides = [Int64(n) * plane.size if parts > 1 else own[1], *own[1:]]
        extents = [n, parts, entries, experts]
        maps.append(tensor_map(own[0], plane.size, extents, strides, box(plane), False))
    return maps
