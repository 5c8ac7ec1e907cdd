"""INT4: codes from 0 to 15, with a scale and perhaps a zero point for each group of channels."""

import itertools
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from moefp8.core import checks
from moefp8.core.constants import INT4_TOP, INT4_ZERO, SCALE_BLOCK
from moefp8.core.formats import base, nibbles
from moefp8.core.formats.base import SCALE_SUFFIX, Field, Format

GROUPS = (32, 64, 128)
SCALE_TYPES = (torch.bfloat16, torch.float16)
LARGEST = 15


class INT4Tensor(NamedTuple):
    """uint8 data [..., N, K/2], low nibble first, and BF16 or FP16 scales [..., N, K/G].

    value = (code - zero) * scale. G is 32, 64 or 128. `zero` is uint8, of the scales' shape, and is
    8 if absent.
    """

    data: Tensor
    scale: Tensor
    zero: Tensor | None = None

    @property
    def format(self) -> Format:
        data = checks.tensor("data", self.data, (torch.uint8,), ("...", "K/2"))
        scale = checks.tensor("scale", self.scale, SCALE_TYPES, ("...", "K/G"))
        for group in GROUPS:
            if scale.shape[-1] * group == 2 * data.shape[-1]:
                return variant(group, scale.dtype, self.zero is not None)
        raise ValueError(
            "scale must have one for each 32, 64 or 128 of a row's "
            f"{2 * data.shape[-1]} channels, got shape {list(scale.shape)}"
        )

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        return base.dequantized(self, dtype)

    def at(self, index: object) -> "INT4Tensor":
        return base.at(self, index)

    def split(self, parts: int, dim: int) -> list["INT4Tensor"]:
        return base.split(self, parts, dim)


class _INT4(Format):
    record = INT4Tensor
    precision = "bf16"

    @property
    def family(self) -> str:
        return "int4_zero" if len(self.fields) > 2 else "int4"

    def expand(self, weight: INT4Tensor) -> Tensor:
        codes = nibbles.grouped_values(weight.data, self.group, range(LARGEST + 1))
        codes -= INT4_ZERO if weight.zero is None else weight.zero[..., None]
        return codes.mul_(weight.scale[..., None]).flatten(-2)

    def fp8_values(self, weight: INT4Tensor) -> Tensor:
        """In units that follow the largest scale so far along the row, block by block."""
        per_block, k = SCALE_BLOCK // self.group, self.shape(weight)[-1]
        sizes = F.pad(weight.scale.float().abs(), (0, -weight.scale.shape[-1] % per_block))
        tops = sizes.unflatten(-1, (-1, per_block)).amax(-1).cummax(-1).values
        exponents = (tops.view(torch.int32) >> 23).clamp_min(INT4_TOP + 1) - INT4_TOP
        units = (exponents << 23).view(torch.float32).repeat_interleave(SCALE_BLOCK, -1)[..., :k]
        return self.expand(weight).div_(units).half().to(checks.FP8).float().mul_(units)

    def round(self, matrix: Tensor) -> INT4Tensor:
        """As compressed-tensors does: a group's range, or its mirror image too, spans 15 steps."""
        groups, half = nibbles.finite_groups(matrix, self)
        if has_zero := len(self.fields) > 2:
            low, high = groups.amin(-1).float().clamp_max(0), groups.amax(-1).float().clamp_min(0)
            half = high / 2 - low / 2
        scale = (half / (LARGEST / 2)).to(self.fields[1].dtype)
        if not scale.isfinite().all():
            raise ValueError(f"w is too large for scales in {scale.dtype}")
        steps = scale.float().masked_fill(scale == 0, 1)
        zero = (-low / steps).round_().clamp_(0, LARGEST) if has_zero else None
        codes = (groups / steps[..., None]).round_()
        codes += INT4_ZERO if zero is None else zero[..., None]
        data = nibbles.packed(codes.clamp_(0, LARGEST).to(torch.uint8).flatten(-2))
        return INT4Tensor(data, scale, None if zero is None else zero.to(torch.uint8))

    def review(self, weight: INT4Tensor, label: str) -> None:
        if not torch.stack(weight.scale.aminmax()).isfinite().all():
            raise ValueError(f"{label} has a scale that is NaN or infinite")
        if weight.zero is not None and (most := int(weight.zero.max())) > LARGEST:
            raise ValueError(f"{label} has the zero point {most}, and codes end at {LARGEST}")


def _name(group: int, scale_type: torch.dtype, has_zero: bool) -> str:
    settings = f"-g{group}" * (group != GROUPS[0]) + "-fp16" * (scale_type == torch.float16)
    return "int4" + settings + "-zero" * has_zero


def _registered(group: int, scale_type: torch.dtype, has_zero: bool) -> Format:
    fields = (
        Field("data", "", torch.uint8, 1, 2),
        Field("scale", SCALE_SUFFIX, scale_type, 1, group),
        Field("zero", "_zero_point", torch.uint8, 1, group),
    )
    return base.register(_INT4(_name(group, scale_type, has_zero), fields[: 2 + has_zero], group))


_VARIANTS = {
    settings: _registered(*settings)
    for settings in itertools.product(GROUPS, SCALE_TYPES, (False, True))
}


def variant(group: int, scale_type: torch.dtype, has_zero: bool) -> Format:
    """From "int4", which has groups of 32 and BF16 scales, to "int4-g128-fp16-zero"."""
    return _VARIANTS[group, scale_type, has_zero]


INT4 = base.format_named("int4")
