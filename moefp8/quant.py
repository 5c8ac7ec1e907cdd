"""Quantising to block-scaled FP8, and to MXFP4."""

from torch import Tensor

from moefp8 import ops
from moefp8.core import checks
from moefp8.core.autograd import inference_only
from moefp8.core.formats import BLOCK_FP8, MXFP4, FP8Tensor, MXFP4Tensor


def quantize(x: Tensor) -> FP8Tensor:
    """Quantise activations [..., K], with one scale per token and 128 channels."""
    checks.tensor("x", x, checks.FLOATS, ("...", "K"))
    return FP8Tensor(*inference_only(ops.quantize, x))


def quantize_weight(w: Tensor) -> FP8Tensor:
    """Quantise weights [..., N, K], with one scale per 128 x 128 block."""
    return FP8Tensor(*BLOCK_FP8.quantize(w))


def quantize_mxfp4(w: Tensor) -> MXFP4Tensor:
    """Quantise weights [..., N, K] to MXFP4. K must be a multiple of 32."""
    return MXFP4Tensor(*MXFP4.quantize(w))
