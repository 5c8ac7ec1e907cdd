"""Weight formats. Each module has a record of tensors, and the `Format` that travels with it."""

from moefp8.core.formats.base import (
    FORMATS,
    PRECISIONS,
    SCALE_SUFFIX,
    Field,
    Format,
    Weight,
    format_named,
)
from moefp8.core.formats.fp8 import BLOCK_FP8, FP8Tensor
from moefp8.core.formats.int4 import INT4, INT4Tensor
from moefp8.core.formats.mxfp4 import MXFP4, MXFP4Tensor
from moefp8.core.formats.nvfp4 import NVFP4, NVFP4Tensor

__all__ = [
    "BLOCK_FP8",
    "FORMATS",
    "INT4",
    "MXFP4",
    "NVFP4",
    "PRECISIONS",
    "SCALE_SUFFIX",
    "FP8Tensor",
    "Field",
    "Format",
    "INT4Tensor",
    "MXFP4Tensor",
    "NVFP4Tensor",
    "Weight",
    "format_named",
]
