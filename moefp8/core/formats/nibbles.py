"""Codes of four bits, two to a byte with the even channel in the low half, and E2M1's values."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from moefp8.core.constants import E2M1
from moefp8.core.formats.base import Format

SIGNED = (*E2M1, *(-value for value in E2M1))


def packed(codes: Tensor) -> Tensor:
    return codes[..., ::2] | codes[..., 1::2] << 4


def grouped_values(data: Tensor, group: int, table: Sequence[float] = SIGNED) -> Tensor:
    """Float32 [..., groups, group]: what each code stands for, before its scale."""
    values = torch.tensor(table, dtype=torch.float32, device=data.device)
    pairs = torch.cartesian_prod(values, values).flip(1)  # for each byte, its low and high value
    return F.embedding(data.int(), pairs).view(*data.shape[:-1], 2 * data.shape[-1] // group, group)


def finite_groups(matrix: Tensor, target: Format) -> Tensor:
    """Float32 [N, groups, group], to be rounded."""
    if not matrix.isfinite().all():
        raise ValueError(f"w holds NaN or infinity, which {target.title} cannot")
    return matrix.float().unflatten(-1, (-1, target.group))


def nearest(values: Tensor) -> Tensor:
    """A uint8 code for each. Ties go to the even one."""
    codes, size = values.signbit().to(torch.uint8) << 3, values.abs()
    for code in range(1, len(E2M1)):
        middle = (E2M1[code - 1] + E2M1[code]) / 2
        codes += size > middle if code % 2 else size >= middle
    return codes
