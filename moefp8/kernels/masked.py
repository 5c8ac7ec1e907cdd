"""The GEMM on a buffer of fixed capacity for each expert."""

import torch
from torch import Tensor

from moefp8.core.formats import FP8Tensor
from moefp8.kernels.config.arguments import MASKED
from moefp8.kernels.product import multiply
from moefp8.kernels.tuning.heuristics import Choice, Shape


def masked_gemm(
    a: FP8Tensor,
    b: FP8Tensor,
    counts: Tensor,
    out: Tensor,
    expected_rows: int,
    choice: Choice | None = None,
) -> None:
    """Expert e has the first `counts[e]` rows of a[e]."""
    capacity, (experts, n, k) = out.shape[1], b.data.shape
    shape = masked_shape(experts, capacity, expected_rows, n, k)
    multiply(MASKED, a, b, out, shape, choice, counts, lambda: real_rows(counts, capacity))


def real_rows(counts: Tensor, capacity: int) -> Tensor:
    return torch.arange(capacity, device=counts.device) < counts[:, None]


def masked_shape(experts: int, capacity: int, expected_rows: int, n: int, k: int) -> Shape:
    rows = experts * min(max(1, expected_rows), capacity)
    return Shape(experts, rows, capacity, n, k, hinted=True)
