"""Each operation in plain PyTorch: the specification, and the path taken without kernels."""

from moefp8.core.checks import FP8
from moefp8.core.formats.fp8 import Pair, dequantize
from moefp8.reference.layer import (
    activated,
    experts,
    finished,
    masked_experts,
    row_by_row,
    swiglu,
    weighted_sum,
)
from moefp8.reference.matmul import (
    LABEL_BLOCK,
    Product,
    gemm,
    grouped_gemm,
    invariant_gemm,
    labelled_gemm,
    masked_gemm,
)
from moefp8.reference.projection import normed, project
from moefp8.reference.quant import quantize
from moefp8.reference.routing import route

__all__ = [
    "FP8",
    "LABEL_BLOCK",
    "Pair",
    "Product",
    "activated",
    "dequantize",
    "experts",
    "finished",
    "gemm",
    "grouped_gemm",
    "invariant_gemm",
    "labelled_gemm",
    "masked_experts",
    "masked_gemm",
    "normed",
    "project",
    "quantize",
    "route",
    "row_by_row",
    "swiglu",
    "weighted_sum",
]
