"""Tensor layouts that the kernels can address."""

import functools
import operator

import torch
from torch import Tensor

from moefp8.core.constants import blocks, round_up
from moefp8.core.formats import Weight

ALIGNMENT = 16  # bytes: TMA and vector accesses need it of every row's start


def is_addressable(t: Tensor) -> bool:
    """Whether t's rows are contiguous and aligned."""
    return not t.data_ptr() % ALIGNMENT and _are_aligned(t.stride(), t.element_size())


@functools.lru_cache(maxsize=1024)
def _are_aligned(strides: tuple[int, ...], size: int) -> bool:
    return strides[-1] == 1 and all(s and s * size % ALIGNMENT == 0 for s in strides[:-1])


def empty_addressable(like: Tensor, dtype: torch.dtype) -> Tensor:
    """Uninitialised, with rows padded as needed."""
    *lead, width = like.shape
    padded = round_up(width, ALIGNMENT // dtype.itemsize)
    return like.new_empty((*lead, padded), dtype=dtype)[..., :width]


def addressable(t: Tensor) -> Tensor:
    """t itself if the kernels can address it, or else a copy in padded storage."""
    return t if is_addressable(t) else empty_addressable(t, t.dtype).copy_(t)


def addressable_weight(weight: Weight) -> Weight:
    """The same for weights. TMA brings the rows' own scales, which for that are column-major."""
    own = weight.format
    given = own.tensors(weight)
    tensors = [addressable(weight.data)]
    for field, t in zip(own.fields[1:], given[1:], strict=True):
        moves = field.rows == 1 and field.channels and not is_addressable(t.mT)
        tensors.append(addressable(t.mT).mT if moves else t)
    return weight if all(map(operator.is_, tensors, given)) else own.record(*tensors)


def empty_quantized(x: Tensor) -> tuple[Tensor, Tensor]:
    """Room for x in FP8. Scales are column-major, so that a tile's scales lie side by side."""
    *lead, k = x.shape
    if lead:
        scale = x.new_empty((*lead[:-1], blocks(k), lead[-1]), dtype=torch.float32).mT
    else:
        scale = x.new_empty((blocks(k),), dtype=torch.float32)
    return empty_addressable(x, torch.float8_e4m3fn), scale


def scratch(size: int, device: torch.device) -> Tensor:
    """Bytes for one call. Nothing outlives a call, so streams, threads and graphs share nothing."""
    return torch.empty(size, dtype=torch.uint8, device=device)
