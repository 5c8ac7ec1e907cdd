"""Block-scaled FP8, for weights and for activations."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from moefp8.core import checks
from moefp8.core.checks import FP8
from moefp8.core.constants import FP8_MAX, MIN_SCALE, SCALE_BLOCK, blocks
from moefp8.core.formats import base
from moefp8.core.formats.base import SCALE_SUFFIX, Field, Format

Pair = tuple[Tensor, Tensor]  # data and scales as a user may give them, in place of an FP8Tensor
_BINADE = 1 << 23  # what doubling a float32 adds to its bits


class FP8Tensor(NamedTuple):
    """FP8 data and float32 scales: value = data * scale. An axis's last block may be short."""

    data: Tensor
    scale: Tensor

    @property
    def format(self) -> Format:
        return BLOCK_FP8

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        data = checks.tensor("data", self.data, (FP8,), ("...", "K"))
        scale = checks.tensor("scale", self.scale, (torch.float32,))
        per_block = data.dim() > 1 and scale.shape[:-1] != data.shape[:-1]
        *lead, k = data.shape
        rows = (*lead[:-1], blocks(lead[-1])) if per_block else lead
        checks.tensor("scale", scale, (torch.float32,), (*rows, blocks(k)), data.device)
        return dequantize(data, scale).to(dtype)

    def at(self, index: object) -> "FP8Tensor":
        return base.at(self, index)

    def split(self, parts: int, dim: int) -> list["FP8Tensor"]:
        return base.split(self, parts, dim)


class _BlockFP8(Format):
    record = FP8Tensor

    def expand(self, weight: FP8Tensor) -> Tensor:
        return dequantize(*weight)

    def round(self, matrix: Tensor, unit: Tensor | None = None) -> FP8Tensor:
        return in_blocks(matrix, unit)


_SCALE = Field("scale", SCALE_SUFFIX, torch.float32, SCALE_BLOCK, SCALE_BLOCK)
BLOCK_FP8 = base.register(_BlockFP8("fp8", (Field("data", "", FP8, 1, 1), _SCALE), 1))


def in_blocks(matrix: Tensor, unit: Tensor | None = None) -> FP8Tensor:
    *lead, n, k = matrix.shape
    padded = F.pad(matrix, (0, -k % SCALE_BLOCK, 0, -n % SCALE_BLOCK))
    tiled = padded.reshape(*lead, blocks(n), SCALE_BLOCK, blocks(k), SCALE_BLOCK)
    data, scale = quantize_blocks(tiled, (-3, -1), unit)
    return FP8Tensor(data.reshape(padded.shape)[..., :n, :k], scale)


def quantize_blocks(x: Tensor, dims: tuple[int, ...], unit: Tensor | None = None) -> Pair:
    """Floats in FP8, with one scale over these axes. The products are in float32.

    With a float32 `unit`, each scale rises to that times a power of two.
    """
    # Products rather than quotients by a constant: those round alike on every device.
    scale = (x.abs().amax(dims, keepdim=True).float() * (1 / FP8_MAX)).clamp_min(MIN_SCALE)
    if unit is not None:
        bits = scale.view(torch.int32)
        scale = (bits + (unit.view(torch.int32) - bits) % _BINADE).view(torch.float32)
    data = (x * scale.reciprocal()).clamp_(-FP8_MAX, FP8_MAX).to(FP8)
    return data, scale.squeeze(dims)


def checked_fp8(
    name: str,
    value: object,
    shape: Sequence[int | str],
    *,
    weight: bool,
    device: torch.device | None = None,
) -> FP8Tensor:
    """An FP8Tensor or a plain pair, with a scale per block of rows (`weight`) or per row."""
    if not isinstance(value, (tuple, list)) or len(value) != 2:
        maker = "quantize_weight" if weight else "quantize"
        raise TypeError(
            f"{name} must be a (data, scale) pair as {maker} returns, got {type(value).__name__}"
        )
    data = checks.tensor(f"{name}.data", value[0], (FP8,), shape, device)
    *lead, rows, k = data.shape
    scale_shape = (*lead, blocks(rows) if weight else rows, blocks(k))
    scale = checks.tensor(f"{name}.scale", value[1], (torch.float32,), scale_shape, data.device)
    return FP8Tensor(data, scale)


def _widen(data: Tensor) -> Tensor:
    """`data.float()`. A CPU converts FP8 one value at a time, but FP16 five times as fast."""
    if not data.is_cpu or data.dtype != FP8 or not data.numel() or torch.compiler.is_compiling():
        return data.float()
    if data.view(torch.int8).max() == 0x7F or data.view(torch.uint8).max() == 0xFF:  # NaN
        return data.float()
    # The same sign, exponent and mantissa bits in an FP16, whose exponent's bias is 8 more.
    bits = data.view(torch.int8).short().mul_(1 << 7).bitwise_and_(~0x4000)
    return bits.view(torch.float16).float().mul_(1 << 8)


def dequantize(data: Tensor, scale: Tensor) -> Tensor:
    """Float32 values, from a scale per row or per block of rows."""
    if scale.shape[:-1] != data.shape[:-1]:
        scale = scale.repeat_interleave(SCALE_BLOCK, -2)[..., : data.shape[-2], :]
    k = data.shape[-1]
    values = _widen(data)
    if k % SCALE_BLOCK:
        return values.mul_(scale.repeat_interleave(SCALE_BLOCK, -1)[..., :k])
    return values.unflatten(-1, (blocks(k), SCALE_BLOCK)).mul_(scale[..., None]).flatten(-2)
