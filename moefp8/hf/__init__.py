"""Whole transformers models with FP8 experts. Only this package imports transformers."""

import sys

from moefp8.hf import implementation  # noqa: F401 (it registers itself with transformers)
from moefp8.hf.generation import optimize
from moefp8.hf.loading import FP8ExpertsConfig, from_pretrained, parallel, quantizer
from moefp8.hf.routers import replace_routers
from moefp8.hf.saving import conversion, convert, origin
from moefp8.hf.swap import replace_experts
from moefp8.hf.updating import update_weights

__all__ = [
    "FP8ExpertsConfig",
    "convert",
    "from_pretrained",
    "optimize",
    "replace_experts",
    "replace_routers",
    "update_weights",
]

# Where version 0.2 had these modules. Its pickles name them.
for _module in (conversion, origin, parallel, quantizer):
    sys.modules[f"{__name__}.{_module.__name__.rpartition('.')[2]}"] = _module
