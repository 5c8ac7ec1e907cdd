"""Codes of four bits, two to a byte with the even channel in the low half, and E2M1's values."""

from collections.abc import Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from moefp8.core.constants import E2M1
from moefp8.core.formats.base import Format

SIGNED = (*E2M1, *(-value for value in E2M1))
# The largest size that each code takes. A tie above an odd code goes up.
_EDGES = torch.tensor([sum(pair) / 2 for pair in pairwise(E2M1)], dtype=torch.float32, device="cpu")
_EDGES[1::2] = _EDGES[1::2].nextafter(_EDGES.new_zeros(()))


def packed(codes: Tensor) -> Tensor:
    return codes[..., ::2] | codes[..., 1::2] << 4


def unpacked(pairs: Tensor) -> Tensor:
    return torch.stack((pairs & 15, pairs >> 4), -1).flatten(-2)


def grouped_values(data: Tensor, group: int, table: Sequence[float] = SIGNED) -> Tensor:
    """Float32 [..., groups, group]: what each code stands for, before its scale."""
    values = torch.tensor(table, dtype=torch.float32, device=data.device)
    pairs = torch.cartesian_prod(values, values).flip(1)  # for each byte, its low and high value
    return F.embedding(data.int(), pairs).view(*data.shape[:-1], 2 * data.shape[-1] // group, group)


def finite_groups(matrix: Tensor, target: Format) -> tuple[Tensor, Tensor]:
    """A view [..., N, groups, group] to be rounded, and each group's largest size in float32."""
    groups = matrix.unflatten(-1, (-1, target.group))
    largest = groups.abs().amax(-1).float()
    if not largest.isfinite().all():
        raise ValueError(f"w holds NaN or infinity, which {target.title} cannot")
    return groups, largest


def nearest(values: Tensor) -> Tensor:
    """A uint8 code for each float32. Ties go to the even one."""
    codes, size = values.signbit().view(torch.uint8) << 3, values.abs()
    if not size.is_cpu:  # one pass over memory. A CPU searches more slowly than it compares
        return codes.add_(
            torch.bucketize(size.contiguous(), _EDGES.to(size.device), out_int32=True)
        )
    for edge in _EDGES:
        codes += size > edge
    return codes
