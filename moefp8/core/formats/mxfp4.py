"""MXFP4: E2M1 values, with a power of two for each 32 channels."""

import warnings
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from moefp8.core.checks import FP8
from moefp8.core.constants import MX_GROUP, MX_SPREAD, MX_TOP, SCALE_BLOCK
from moefp8.core.formats import base, nibbles
from moefp8.core.formats.base import SCALE_SUFFIX, Field, Format, Weight
from moefp8.core.formats.fp8 import FP8Tensor

BIAS = 127  # of a scale byte
NAN = 255  # the scale byte that stands for no number
GROUP_BYTES = MX_GROUP // 2
GROUPS = SCALE_BLOCK // MX_GROUP  # in one block of channels


class MXFP4Tensor(NamedTuple):
    """uint8 data [..., N, K/2], low nibble first, and uint8 scales [..., N, K/32].

    value = code's E2M1 value * 2^(scale - 127).
    """

    data: Tensor
    scale: Tensor

    @property
    def format(self) -> Format:
        return MXFP4

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        return base.dequantized(self, dtype)

    def at(self, index: object) -> "MXFP4Tensor":
        return base.at(self, index)

    def split(self, parts: int, dim: int) -> list["MXFP4Tensor"]:
        return base.split(self, parts, dim)


class _MXFP4(Format):
    record = MXFP4Tensor

    def expand(self, weight: MXFP4Tensor) -> Tensor:
        return _values(weight.data, powers(weight.scale))

    def round(self, matrix: Tensor) -> MXFP4Tensor:
        """A group's scale is the least that clips none of its values."""
        groups, largest = nibbles.finite_groups(matrix, self)
        fraction, exponent = torch.frexp(largest)  # and 6 is 0.75 * 2^3
        scale = torch.where(largest > 0, BIAS + exponent - 3 + (fraction > 0.75), 0).clamp_min(0)
        codes = nibbles.nearest(groups / powers(scale)[..., None])
        return MXFP4Tensor(nibbles.packed(codes.flatten(-2)), scale.to(torch.uint8))

    def review(self, weight: MXFP4Tensor, label: str) -> None:
        least, most = map(int, weight.scale.aminmax())
        if most == NAN:
            raise ValueError(f"{label} has the scale byte {most}, which stands for NaN")
        if most - least > MX_SPREAD:
            _warn_of_range(weight, label, row_tops, "row")

    def to_fp8(self, matrices: MXFP4Tensor, label: str) -> Weight:
        """The same values, but for groups that are out of range of their `block_tops`."""
        _warn_of_range(matrices, label, block_tops, "128 x 128 block")
        return super().to_fp8(matrices, label)

    def matrix_in_fp8(self, matrix: MXFP4Tensor) -> FP8Tensor:
        tops = block_tops(matrix.scale).clamp_min(MX_TOP + 1)  # a block's scale stays normal
        shifts = (BIAS + MX_TOP + matrix.scale.int() - tops).clamp_min(0)
        data = _values(matrix.data, powers(shifts)).to(FP8)
        return FP8Tensor(data, powers(tops[::SCALE_BLOCK, ::GROUPS] - MX_TOP))


_FIELDS = (
    Field("data", "", torch.uint8, 1, 2),
    Field("scale", SCALE_SUFFIX, torch.uint8, 1, MX_GROUP),
)
MXFP4 = base.register(_MXFP4("mxfp4", _FIELDS, MX_GROUP))


def powers(scale: Tensor) -> Tensor:
    """The float32 numbers that scale bytes stand for. From their bits, since `exp2` may round."""
    bits = (scale.int() << 23).clamp_min_(1 << 22)  # 2^-127 is subnormal
    return bits.view(torch.float32).masked_fill_(scale == NAN, torch.nan)


def _values(data: Tensor, factors: Tensor) -> Tensor:
    return nibbles.grouped_values(data, MX_GROUP).mul_(factors[..., None]).flatten(-2)


def block_tops(scale: Tensor) -> Tensor:
    """For each group of a matrix, the largest scale byte of its 128 x 128 block."""
    n, groups = scale.shape
    padded = F.pad(scale, (0, -groups % GROUPS, 0, -n % SCALE_BLOCK))
    tops = padded.unflatten(1, (-1, GROUPS)).unflatten(0, (-1, SCALE_BLOCK)).amax((1, 3))
    return tops.repeat_interleave(SCALE_BLOCK, 0).repeat_interleave(GROUPS, 1)[:n, :groups]


def row_tops(scale: Tensor) -> Tensor:
    return scale.amax(-1, keepdim=True)


def groups_out_of_range(matrix: MXFP4Tensor, tops: Tensor) -> Tensor:
    """How many groups that are not zero lie too far below their `tops` to be exact in FP8."""
    low = tops - matrix.scale > MX_SPREAD
    return (matrix.data.unflatten(-1, (-1, GROUP_BYTES))[low] & 0x77).any(-1).sum()


def _warn_of_range(
    matrices: MXFP4Tensor, label: str, tops: Callable[[Tensor], Tensor], where: str
) -> None:
    if count := int(sum(groups_out_of_range(m, tops(m.scale)) for m in base.each(matrices))):
        warnings.warn(
            f"{label} has {count} groups of {MX_GROUP} weights whose scale is more than "
            f"2^{MX_SPREAD} below another in its {where}. The FP8 operands of a GPU round them, "
            "at worst to zero",
            stacklevel=2,
        )
