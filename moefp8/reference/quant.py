"""Quantising."""

import torch.nn.functional as F
from torch import Tensor

from moefp8.core.checks import FP8
from moefp8.core.constants import FP8_MAX, MIN_SCALE, SCALE_BLOCK, blocks
from moefp8.core.tensors import FP8Tensor, Pair


def _quantize_blocks(x: Tensor, dims: tuple[int, ...]) -> Pair:
    # Products rather than quotients by a constant: those round alike on every device.
    scale = (x.abs().amax(dims, keepdim=True) * (1 / FP8_MAX)).clamp_min(MIN_SCALE)
    data = (x * scale.reciprocal()).clamp_(-FP8_MAX, FP8_MAX).to(FP8)
    return data, scale.squeeze(dims)


def quantize(x: Tensor) -> FP8Tensor:
    k = x.shape[-1]
    padded = F.pad(x.float(), (0, -k % SCALE_BLOCK)).unflatten(-1, (blocks(k), SCALE_BLOCK))
    data, scale = _quantize_blocks(padded, (-1,))
    return FP8Tensor(data.flatten(-2)[..., :k].contiguous(), scale)


def quantize_weight(w: Tensor) -> FP8Tensor:
    """For one [N, K] matrix."""
    n, k = w.shape
    padded = F.pad(w.float(), (0, -k % SCALE_BLOCK, 0, -n % SCALE_BLOCK))
    tiled = padded.reshape(blocks(n), SCALE_BLOCK, blocks(k), SCALE_BLOCK)
    data, scale = _quantize_blocks(tiled, (1, 3))
    return FP8Tensor(data.reshape(padded.shape)[:n, :k], scale)
