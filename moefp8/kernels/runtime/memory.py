"""Tensor layouts that the kernels can address."""

import functools

import torch
from torch import Tensor

from moefp8.core.constants import blocks, round_up
from moefp8.core.experts import Weight
from moefp8.core.mxfp4 import MXFP4Tensor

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
    """The same for weights. TMA brings MXFP4's scales, which for that are column-major."""
    data, scale = addressable(weight.data), weight.scale
    if isinstance(weight, MXFP4Tensor):
        columns = scale.mT
        if not is_addressable(columns):
            return MXFP4Tensor(data, addressable(columns).mT)
    return weight if data is weight.data else type(weight)(data, scale)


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
