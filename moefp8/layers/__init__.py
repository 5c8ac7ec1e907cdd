"""Modules that hold quantised weights."""

from moefp8.layers.experts import FP8Experts
from moefp8.layers.fp4_experts import FP4Experts
from moefp8.layers.linear import FP8Linear
from moefp8.layers.moe import FP8MoE, Router, SharedExpert
from moefp8.layers.parallel import ExpertParallel
from moefp8.layers.quantized import QuantizedExperts

__all__ = [
    "ExpertParallel",
    "FP4Experts",
    "FP8Experts",
    "FP8Linear",
    "FP8MoE",
    "QuantizedExperts",
    "Router",
    "SharedExpert",
]
