"""Block-scaled FP8 matrix products, `a @ b.T`, accumulated in float32.

The result is BF16, or has the dtype of `out` (BF16, FP16 or FP32).
"""

from collections.abc import Callable

import torch
from torch import Tensor

from moefp8 import ops
from moefp8.core import checks
from moefp8.core.autograd import inference_only
from moefp8.core.formats.fp8 import FP8Tensor, Pair, checked_fp8


def gemm(a: Pair, b: Pair, *, out: Tensor | None = None) -> Tensor:
    """Multiply a [M, K] by b [N, K]."""
    a = checked_fp8("a", a, ("M", "K"), weight=False)
    b = checked_fp8("b", b, ("N", a.data.shape[1]), weight=True, device=a.data.device)
    return multiply(ops.gemm, a, b, out)


def grouped_gemm(a: Pair, b: Pair, ends: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Multiply a [M, K], sorted by expert with no padding, by b [E, N, K].

    `ends` is int32 [E], the cumulative row counts. Rows past `ends[-1]` are not written.
    """
    a = checked_fp8("a", a, ("M", "K"), weight=False)
    b = checked_fp8("b", b, ("E", "N", a.data.shape[1]), weight=True, device=a.data.device)
    checks.tensor("ends", ends, (torch.int32,), b.data.shape[:1], a.data.device)
    return multiply(ops.grouped_gemm, a, b, out, (ends,))


def masked_gemm(
    a: Pair,
    b: Pair,
    counts: Tensor,
    *,
    expected_rows: int | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Multiply the first `counts[e]` rows of each a[e] in [E, capacity, K] by b[e] in [E, N, K].

    The other rows are not written. `expected_rows`, the mean count, is only a hint for speed.
    """
    a = checked_fp8("a", a, ("E", "capacity", "K"), weight=False)
    experts, capacity, k = a.data.shape
    b = checked_fp8("b", b, (experts, "N", k), weight=True, device=a.data.device)
    checks.tensor("counts", counts, (torch.int32,), (experts,), a.data.device)
    if expected_rows is None:
        expected_rows = capacity
    checks.integer("expected_rows", expected_rows, 0)
    return multiply(ops.masked_gemm, a, b, out, (counts,), (expected_rows,))


def multiply(
    operation: Callable[..., None],
    a: FP8Tensor,
    b: FP8Tensor,
    out: Tensor | None,
    sizes: tuple[Tensor, ...] = (),
    hints: tuple[int, ...] = (),
) -> Tensor:
    """Run one of `ops`' GEMMs on checked operands."""
    shape = (*a.data.shape[:-1], b.data.shape[-2])
    if out is None:
        out = a.data.new_empty(shape, dtype=torch.bfloat16)
    else:
        checks.output("out", out, shape, a.data.device)

    def fill(*operands: Tensor) -> Tensor:
        operation(*operands, *sizes, out, *hints)  # torch.compile refuses a strided `out=`
        return out

    result = inference_only(fill, *a, *b)
    # A result that refuses gradients is a copy. `out` must refuse them too.
    return out if result is out else out.copy_(result)
