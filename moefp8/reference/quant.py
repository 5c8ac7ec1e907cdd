"""Quantising activations."""

import torch.nn.functional as F
from torch import Tensor

from moefp8.core.constants import SCALE_BLOCK, blocks
from moefp8.core.formats.fp8 import FP8Tensor, quantize_blocks


def quantize(x: Tensor) -> FP8Tensor:
    k = x.shape[-1]
    padded = F.pad(x.float(), (0, -k % SCALE_BLOCK)).unflatten(-1, (blocks(k), SCALE_BLOCK))
    data, scale = quantize_blocks(padded, (-1,))
    return FP8Tensor(data.flatten(-2)[..., :k].contiguous(), scale)
