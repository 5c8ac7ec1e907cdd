"""Block-scaled FP8 expert layers for mixture-of-experts models."""

import importlib
from typing import TYPE_CHECKING, Any

from moefp8.core.activation import Activation
from moefp8.core.formats import (
    Format,
    FP8Tensor,
    INT4Tensor,
    MXFP4Tensor,
    NVFP4Tensor,
    format_named,
)
from moefp8.layers import (
    ExpertParallel,
    FP4Experts,
    FP8Experts,
    FP8Linear,
    FP8MoE,
    QuantizedExperts,
    Router,
    SharedExpert,
)
from moefp8.layers.offloading import offload_experts
from moefp8.matmul import gemm, grouped_gemm, masked_gemm
from moefp8.quant import quantize, quantize_mxfp4, quantize_weight
from moefp8.routing import route

if TYPE_CHECKING:
    from moefp8.hf import (
        FP8ExpertsConfig,
        convert,
        from_pretrained,
        optimize,
        replace_experts,
        replace_routers,
        update_weights,
    )

__version__ = "0.3.0"

__all__ = [
    "Activation",
    "ExpertParallel",
    "FP4Experts",
    "FP8Experts",
    "FP8ExpertsConfig",
    "FP8Linear",
    "FP8MoE",
    "FP8Tensor",
    "Format",
    "INT4Tensor",
    "MXFP4Tensor",
    "NVFP4Tensor",
    "QuantizedExperts",
    "Router",
    "SharedExpert",
    "convert",
    "format_named",
    "from_pretrained",
    "gemm",
    "grouped_gemm",
    "masked_gemm",
    "offload_experts",
    "optimize",
    "quantize",
    "quantize_mxfp4",
    "quantize_weight",
    "replace_experts",
    "replace_routers",
    "route",
    "update_weights",
]


def __getattr__(name: str) -> Any:
    """The names for whole models import transformers, which takes seconds, on first use."""
    if name in __all__:
        return getattr(importlib.import_module("moefp8.hf"), name)
    raise AttributeError(f"module 'moefp8' has no attribute {name!r}")
