"""Weight formats. Each module has a record of tensors, and the `Format` that travels with it."""

from moefp8.core.formats.base import FORMATS, SCALE_SUFFIX, Field, Format, Weight, format_named
from moefp8.core.formats.fp8 import BLOCK_FP8, FP8Tensor
from moefp8.core.formats.mxfp4 import MXFP4, MXFP4Tensor

__all__ = [
    "BLOCK_FP8",
    "FORMATS",
    "MXFP4",
    "SCALE_SUFFIX",
    "FP8Tensor",
    "Field",
    "Format",
    "MXFP4Tensor",
    "Weight",
    "format_named",
]
