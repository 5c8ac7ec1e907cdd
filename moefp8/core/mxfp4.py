"""Where pickles of version 0.2 look for the record."""

from moefp8.core.formats.mxfp4 import MXFP4Tensor

__all__ = ["MXFP4Tensor"]
