"""Whole transformers models with FP8 experts. Only this package imports transformers."""

from moefp8.hf import implementation  # noqa: F401 (it registers itself with transformers)
from moefp8.hf.conversion import convert
from moefp8.hf.generation import optimize
from moefp8.hf.loading import from_pretrained
from moefp8.hf.quantizer import FP8ExpertsConfig
from moefp8.hf.routers import replace_routers
from moefp8.hf.swap import replace_experts

__all__ = [
    "FP8ExpertsConfig",
    "convert",
    "from_pretrained",
    "optimize",
    "replace_experts",
    "replace_routers",
]
