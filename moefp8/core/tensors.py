"""Where pickles of version 0.2 look for the record."""

from moefp8.core.formats.fp8 import FP8Tensor

__all__ = ["FP8Tensor"]
