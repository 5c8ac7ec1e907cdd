"""The GEMM on rows that are sorted by expert."""

import torch
from torch import Tensor

from moefp8.core.formats import FP8Tensor
from moefp8.kernels.config.arguments import CONTIGUOUS, LABELLED
from moefp8.kernels.product import multiply
from moefp8.kernels.tuning.heuristics import Choice, Shape


def grouped_gemm(
    a: FP8Tensor, b: FP8Tensor, ends: Tensor, out: Tensor, choice: Choice | None = None
) -> None:
    """Experts are ragged and unpadded: expert e has the rows from `ends[e - 1]` to `ends[e]`."""
    m, (experts, n, k) = len(out), b.data.shape

    def real_rows() -> Tensor:
        return torch.arange(m, device=out.device) < ends.max()

    shape = Shape(experts, m, m, n, k)
    multiply(CONTIGUOUS, a, b, out, shape, choice, ends, real_rows)


def labelled_gemm(
    a: FP8Tensor, b: FP8Tensor, labels: Tensor, out: Tensor, choice: Choice | None = None
) -> None:
    """Each 128 rows hold one expert's rows and then padding, which `labels` marks with -1."""
    m, (experts, n, k) = len(out), b.data.shape
    shape = Shape(experts, m, m, n, k)
    multiply(LABELLED, a, b, out, shape, choice, labels, lambda: (labels >= 0) & (labels < experts))
