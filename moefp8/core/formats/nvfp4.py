"""NVFP4: E2M1 values, with an FP8 scale for each 16 channels and a float32 one for each row."""

from typing import NamedTuple

import torch
from torch import Tensor

from moefp8.core.checks import FP8
from moefp8.core.constants import E2M1, FP8_MAX, MIN_SCALE, NV_GROUP, NV_UNIT
from moefp8.core.formats import base, nibbles
from moefp8.core.formats.base import SCALE_SUFFIX, Field, Format
from moefp8.core.formats.fp8 import FP8Tensor, in_blocks

_LARGEST_BYTE = 0x7E  # of a scale: above it come NaN and the negative numbers


class NVFP4Tensor(NamedTuple):
    """uint8 data [..., N, K/2], low nibble first, E4M3 scales [..., N, K/16] and float32 [..., N].

    value = code's E2M1 value * scale * global_scale.
    """

    data: Tensor
    scale: Tensor
    global_scale: Tensor

    @property
    def format(self) -> Format:
        return NVFP4

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        return base.dequantized(self, dtype)

    def at(self, index: object) -> "NVFP4Tensor":
        return base.at(self, index)

    def split(self, parts: int, dim: int) -> list["NVFP4Tensor"]:
        return base.split(self, parts, dim)


class _NVFP4(Format):
    record = NVFP4Tensor
    precision = "bf16"

    def expand(self, weight: NVFP4Tensor) -> Tensor:
        return _locally_scaled(weight).mul_(weight.global_scale[..., None])

    def fp8_values(self, weight: NVFP4Tensor) -> Tensor:
        rounded = _locally_scaled(weight).div_(NV_UNIT).to(FP8).float()
        return rounded.mul_(NV_UNIT * weight.global_scale[..., None])

    def matrix_in_fp8(self, matrix: NVFP4Tensor) -> FP8Tensor:
        least, most = matrix.global_scale.aminmax()
        if least != most:  # as in no published file. The `fp8_values` would be rounded again
            return in_blocks(self.expand(matrix))
        return in_blocks(self.fp8_values(matrix), unit=most)

    def round(self, matrix: Tensor) -> NVFP4Tensor:
        """A matrix's rows get one global scale, which is all that the published files can hold."""
        groups, largest = nibbles.finite_groups(matrix, self)
        steps = largest / E2M1[-1]
        whole = (steps.amax((-2, -1), keepdim=True) / FP8_MAX).clamp_min(MIN_SCALE)
        whole = whole.reciprocal().reciprocal()  # which survives a file that holds its reciprocal
        scale = (steps / whole).clamp_max_(FP8_MAX).to(FP8)
        steps = scale.float() * whole
        codes = nibbles.nearest(groups / steps.masked_fill_(steps == 0, torch.inf)[..., None])
        each_row = whole[..., 0].expand(matrix.shape[:-1]).contiguous()
        return NVFP4Tensor(nibbles.packed(codes.flatten(-2)), scale, each_row)

    def review(self, weight: NVFP4Tensor, label: str) -> None:
        if weight.scale.view(torch.uint8).max() > _LARGEST_BYTE:
            raise ValueError(f"{label} has a scale that is negative or NaN")
        if not weight.global_scale.isfinite().all():
            raise ValueError(f"{label} has a global scale that is NaN or infinite")


def _locally_scaled(weight: NVFP4Tensor) -> Tensor:
    values = nibbles.grouped_values(weight.data, NV_GROUP)
    return values.mul_(weight.scale.float()[..., None]).flatten(-2)


_FIELDS = (
    Field("data", "", torch.uint8, 1, 2),
    Field("scale", SCALE_SUFFIX, FP8, 1, NV_GROUP),
    Field("global_scale", "_global_scale", torch.float32, 1, None),
)
NVFP4 = base.register(_NVFP4("nvfp4", _FIELDS, NV_GROUP))
