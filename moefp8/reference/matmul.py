"""The GEMM in each layout."""

from collections.abc import Callable

import torch
from torch import Tensor

from moefp8.core.constants import SCALE_BLOCK, blocks
from moefp8.core.formats import BLOCK_FP8, Weight
from moefp8.core.formats.fp8 import FP8Tensor, dequantize

LABEL_BLOCK = 128  # rows that share an expert in DeepGEMM's contiguous layout
Product = Callable[[FP8Tensor, Weight], Tensor]


def gemm(a: FP8Tensor, b: Weight) -> Tensor:
    with torch.autocast(a.data.device.type, enabled=False):
        return dequantize(*a) @ b.format.fp8_values(b).T


def invariant_gemm(a: FP8Tensor, b: Weight) -> Tensor:
    """`gemm` in which a row's bits do not depend on the other rows.

    A BLAS orders its sums by the shape. A block of FP8 products sums exactly in float64, in any
    order.
    """
    if b.format != BLOCK_FP8:  # the values carry their scales, and still have few bits
        values = b.format.fp8_values(b)
        b = FP8Tensor(values, values.new_ones(*map(blocks, values.shape)))
    b_scale = b.scale.double().repeat_interleave(SCALE_BLOCK, 0)[: len(b.data)]
    total = b_scale.new_zeros((len(a.data), len(b.data)))
    for block in range(b_scale.shape[1]):
        columns = slice(block * SCALE_BLOCK, (block + 1) * SCALE_BLOCK)
        exact = a.data[:, columns].double() @ b.data[:, columns].double().T
        total += exact.mul_(a.scale[:, block, None]).mul_(b_scale[:, block])
    return total.float()


def bf16_gemm(a: Tensor, b: Weight, batch_invariant: bool = False) -> Tensor:
    """Of BF16 rows, in float32. In float64, their short products sum alike in any order."""
    wide = torch.float64 if batch_invariant else torch.float32
    with torch.autocast(a.device.type, enabled=False):
        return (a.to(wide) @ b.format.expand(b).bfloat16().to(wide).T).float()


def grouped_gemm(
    a: FP8Tensor, b: FP8Tensor, ends: Tensor, out: Tensor, gemm: Product = gemm
) -> None:
    start = 0
    stops = ends.tolist()
    if stops != sorted(stops) or (stops and not 0 <= stops[0] <= stops[-1] <= len(out)):
        raise ValueError(f"ends must rise from 0 to at most a's {len(out)} rows, got {stops}")
    for e, stop in enumerate(stops):
        if stop > start:
            out[start:stop] = gemm(a.at(slice(start, stop)), b.at(e))
        start = stop


def checked_counts(counts: Tensor, name: str, capacity: int) -> list[int]:
    sizes = counts.tolist()
    if not all(0 <= size <= capacity for size in sizes):
        raise ValueError(f"counts must be from 0 to {name}'s capacity of {capacity}, got {sizes}")
    return sizes


def masked_gemm(
    a: FP8Tensor, b: FP8Tensor, counts: Tensor, out: Tensor, gemm: Product = gemm
) -> None:
    for e, size in enumerate(checked_counts(counts, "a", out.shape[1])):
        if size:
            out[e, :size] = gemm(a.at(e).at(slice(size)), b.at(e))


def labelled_gemm(a: FP8Tensor, b: FP8Tensor, labels: Tensor, out: Tensor) -> None:
    """Row m is multiplied by b[labels[m]], or not written if its label is -1.

    In each block of LABEL_BLOCK rows, the real rows come first and share one expert.
    """
    for index, block in enumerate(labels.split(LABEL_BLOCK)):
        found, start = block.tolist(), index * LABEL_BLOCK
        size = len(found) - found.count(-1)
        if not size:
            continue
        e, rows = found[0], slice(start, start + size)
        if not 0 <= e < len(b.data) or found[:size] != [e] * size:
            raise ValueError(
                f"each block of {LABEL_BLOCK} row labels must hold one expert from 0 to "
                f"{len(b.data) - 1} and then -1, got {block.unique_consecutive().tolist()} "
                f"from row {start}"
            )
        out[rows] = gemm(a.at(rows), b.at(e))
