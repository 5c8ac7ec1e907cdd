"""Quantising to block-scaled FP8, and to MXFP4."""

import itertools

import torch
from torch import Tensor

from moefp8 import ops, reference
from moefp8.core import checks
from moefp8.core.autograd import inference_only
from moefp8.core.constants import MX_GROUP, blocks
from moefp8.core.mxfp4 import MXFP4Tensor
from moefp8.core.tensors import FP8Tensor


def quantize(x: Tensor) -> FP8Tensor:
    """Quantise activations [..., K], with one scale per token and 128 channels."""
    checks.tensor("x", x, checks.FLOATS, ("...", "K"))
    return FP8Tensor(*inference_only(ops.quantize, x))


@torch.no_grad()
def quantize_weight(w: Tensor) -> FP8Tensor:
    """Quantise weights [..., N, K], with one scale per 128 x 128 block."""
    checks.tensor("w", w, checks.FLOATS, ("...", "N", "K"))
    *lead, n, k = w.shape
    data = w.new_empty(w.shape, dtype=reference.FP8)
    scale = w.new_empty((*lead, blocks(n), blocks(k)), dtype=torch.float32)
    # One matrix at a time, since the float32 temporaries are several times its size.
    for index in itertools.product(*map(range, lead)):
        data[index], scale[index] = reference.quantize_weight(w[index])
    return FP8Tensor(data, scale)


@torch.no_grad()
def quantize_mxfp4(w: Tensor) -> MXFP4Tensor:
    """Quantise weights [..., N, K] to MXFP4. K must be a multiple of 32."""
    *lead, n, k = checks.tensor("w", w, checks.FLOATS, ("...", "N", "K")).shape
    if k % MX_GROUP:
        raise ValueError(f"w must have a multiple of {MX_GROUP} channels, got {list(w.shape)}")
    data, scale = (w.new_empty((*lead, n, k // per), dtype=torch.uint8) for per in (2, MX_GROUP))
    for index in () if w.is_meta else itertools.product(*map(range, lead)):
        if not w[index].isfinite().all():
            raise ValueError("w holds NaN or infinity, which MXFP4 cannot")
        data[index], scale[index] = reference.quantize_mxfp4(w[index])
    return MXFP4Tensor(data, scale)
