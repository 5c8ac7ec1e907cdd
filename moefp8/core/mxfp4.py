"""MXFP4 tensors: E2M1 values, with a power of two for each 32 channels."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from moefp8.core import checks
from moefp8.core.constants import E2M1, MX_GROUP, MX_SPREAD, MX_TOP, SCALE_BLOCK, blocks
from moefp8.core.tensors import FP8Tensor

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

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        data, scale = checked_mxfp4(("data", "scale"), *self, ("...", "K/2"))
        return _values(data, powers(scale)).to(dtype)

    def at(self, index: object) -> "MXFP4Tensor":
        """One expert."""
        return MXFP4Tensor(self.data[index], self.scale[index])  # type: ignore[index]

    def split(self, parts: int, dim: int) -> list["MXFP4Tensor"]:
        """Equal parts of the rows, such as gate and up."""
        return list(map(MXFP4Tensor, self.data.chunk(parts, dim), self.scale.chunk(parts, dim)))


def checked_mxfp4(
    names: tuple[str, str],
    data: Tensor,
    scale: Tensor,
    shape: Sequence[int | str],
    device: torch.device | None = None,
) -> MXFP4Tensor:
    *lead, width = checks.tensor(names[0], data, (torch.uint8,), shape, device).shape
    if width % GROUP_BYTES:
        raise ValueError(
            f"{names[0]} must have rows of whole groups of {MX_GROUP} values, which is "
            f"{GROUP_BYTES} bytes, got shape {list(data.shape)}"
        )
    checks.tensor(names[1], scale, (torch.uint8,), (*lead, width // GROUP_BYTES), data.device)
    return MXFP4Tensor(data, scale)


def powers(scale: Tensor) -> Tensor:
    """The float32 numbers that scale bytes stand for. From their bits, since `exp2` may round."""
    bits = (scale.int() << 23).clamp_min_(1 << 22)  # 2^-127 is subnormal
    return bits.view(torch.float32).masked_fill_(scale == NAN, torch.nan)


def _values(data: Tensor, factors: Tensor) -> Tensor:
    signed = torch.tensor([*E2M1, *(-v for v in E2M1)], dtype=torch.float32, device=data.device)
    pairs = torch.cartesian_prod(signed, signed).flip(1)  # for each byte, its low and high value
    values = F.embedding(data.int(), pairs).view(*factors.shape, MX_GROUP)
    return values.mul_(factors[..., None]).flatten(-2)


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


def to_fp8(weight: MXFP4Tensor) -> FP8Tensor:
    """The same values in block FP8, but for groups that are out of range of their `block_tops`."""
    *lead, n, width = weight.data.shape
    data = weight.data.new_empty((*lead, n, 2 * width), dtype=checks.FP8)
    scale = data.new_empty((*lead, blocks(n), blocks(2 * width)), dtype=torch.float32)
    for index in itertools.product(*map(range, lead)):  # the temporaries are ten times its size
        matrix = weight.at(index)
        tops = block_tops(matrix.scale).clamp_min(MX_TOP + 1)  # a block's scale stays normal
        shifts = (BIAS + MX_TOP + matrix.scale.int() - tops).clamp_min(0)
        data[index] = _values(matrix.data, powers(shifts))
        scale[index] = powers(tops[::SCALE_BLOCK, ::GROUPS] - MX_TOP)
    return FP8Tensor(data, scale)
