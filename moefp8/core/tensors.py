"""Quantised tensors. Each knows its format, and what values it stands for."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from moefp8.core import checks
from moefp8.core.checks import FP8
from moefp8.core.constants import SCALE_BLOCK, blocks

Pair = tuple[Tensor, Tensor]  # data and scales as a user may give them, in place of an FP8Tensor


class FP8Tensor(NamedTuple):
    """FP8 data and float32 scales: value = data * scale. An axis's last block may be short."""

    data: Tensor
    scale: Tensor

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        data = checks.tensor("data", self.data, (FP8,), ("...", "K"))
        scale = checks.tensor("scale", self.scale, (torch.float32,))
        per_block = data.dim() > 1 and scale.shape[:-1] != data.shape[:-1]
        *lead, k = data.shape
        rows = (*lead[:-1], blocks(lead[-1])) if per_block else lead
        checks.tensor("scale", scale, (torch.float32,), (*rows, blocks(k)), data.device)
        return dequantize(data, scale).to(dtype)

    def at(self, index: object) -> "FP8Tensor":
        """One expert of weights, or some rows of activations."""
        return FP8Tensor(self.data[index], self.scale[index])  # type: ignore[index]

    def split(self, parts: int, dim: int) -> list["FP8Tensor"]:
        """Equal parts that share no scale, such as gate and up."""
        return list(map(FP8Tensor, self.data.chunk(parts, dim), self.scale.chunk(parts, dim)))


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
