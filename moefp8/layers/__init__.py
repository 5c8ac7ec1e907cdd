"""Modules that hold FP8 weights."""

from moefp8.layers.experts import FP8Experts
from moefp8.layers.linear import FP8Linear
from moefp8.layers.moe import FP8MoE, Router

__all__ = ["FP8Experts", "FP8Linear", "FP8MoE", "Router"]
