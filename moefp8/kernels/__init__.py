"""The host side of the GPU kernels: choose a Spec, load its kernel, launch it."""

from moefp8.kernels.memory import addressable, empty_quantized
from moefp8.kernels.support import run_on, why_not

__all__ = ["addressable", "empty_quantized", "run_on", "why_not"]
