"""Quantising."""

import torch
import torch.nn.functional as F
from torch import Tensor

from moefp8.core.checks import FP8
from moefp8.core.constants import E2M1, FP8_MAX, MIN_SCALE, MX_GROUP, SCALE_BLOCK, blocks
from moefp8.core.mxfp4 import BIAS, MXFP4Tensor, powers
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


def quantize_mxfp4(w: Tensor) -> MXFP4Tensor:
    """For one finite [N, K] matrix. A group's scale is the least that clips none of its values."""
    groups = w.float().unflatten(-1, (w.shape[-1] // MX_GROUP, MX_GROUP))
    largest = groups.abs().amax(-1)
    fraction, exponent = torch.frexp(largest)  # and 6 is 0.75 * 2^3
    scale = torch.where(largest > 0, BIAS + exponent - 3 + (fraction > 0.75), 0).clamp_min(0)
    size = groups.abs() / powers(scale)[..., None]
    codes = groups.signbit().to(torch.uint8) << 3
    for code in range(1, len(E2M1)):  # to nearest, and ties to the even code
        middle = (E2M1[code - 1] + E2M1[code]) / 2
        codes += size > middle if code % 2 else size >= middle
    codes = codes.flatten(-2)
    return MXFP4Tensor(codes[:, ::2] | codes[:, 1::2] << 4, scale.to(torch.uint8))
