"""Block-scaled FP8 expert layers for mixture-of-experts models."""

from moefp8.layers import FP8Experts, FP8Linear, FP8MoE, Router
from moefp8.matmul import gemm, grouped_gemm, masked_gemm
from moefp8.quant import FP8Tensor, quantize, quantize_weight
from moefp8.routing import route

__all__ = [
    "FP8Experts",
    "FP8Linear",
    "FP8MoE",
    "FP8Tensor",
    "Router",
    "gemm",
    "grouped_gemm",
    "masked_gemm",
    "quantize",
    "quantize_weight",
    "route",
]
