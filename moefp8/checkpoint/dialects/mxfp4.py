"""MXFP4: two codes to a byte, and an exponent for each 32 of them."""

from collections.abc import Iterator
from typing import Self

import torch
from torch import Tensor

from moefp8.checkpoint import scales
from moefp8.checkpoint.dialects.base import Listing, Quantized, Read
from moefp8.checkpoint.formats import refuse
from moefp8.checkpoint.reader import DTYPES
from moefp8.checkpoint.weights import Stack
from moefp8.core.formats import MXFP4, MXFP4Tensor, Weight
from moefp8.core.formats.mxfp4 import GROUP_BYTES, NAN

_BYTES, _EXPONENTS = ("U8", "I8"), ("U8", "F8_E8M0")


class Rows(Quantized):
    """DeepSeek-V4's and our own: a weight [N, K] under its own name, as bytes [N, K/2]."""

    @classmethod
    def find(cls, listing: Listing) -> Iterator[Self]:
        for name, (scale, *_) in listing.scales.items():
            _, dtype, shape = listing.spelt(name)
            if dtype not in _BYTES or len(shape) < 2 or not listing.known(name):
                continue
            needed, found = (*shape[:-1], shape[-1] // GROUP_BYTES), listing.spelt(scale)
            if found.dtype == "F8_E4M3":
                refuse(f"NVFP4 ({name})")
            if found.dtype in _EXPONENTS or found.shape == needed:  # or else they are integers
                _check(listing, name, scale, needed, whole=shape[-1] % GROUP_BYTES == 0)
                parts = {"data": listing.spelt(name), "scale": found}
                yield cls(name, (*shape[:-1], 2 * shape[-1]), MXFP4, parts)

    def read(self, read: Read, stack: Stack) -> Weight:
        name = self.parts["scale"].name
        if (exponents := scales.as_e8m0(read(name))) is None:
            refuse(f"INT4 or another format whose scales are no powers of two ({name})")
        if exponents.max() == NAN:
            raise ValueError(f"the scale {name} holds the byte 255, which stands for NaN")
        rows, codes = (stack.count, -1), read(self.parts["data"].name).view(torch.uint8)
        groups = exponents.shape[-1]
        return MXFP4Tensor(codes.view(*rows, groups * GROUP_BYTES), exponents.view(*rows, groups))

    def write(self, weight: Weight) -> dict[str, Tensor]:
        data, scale = self.parts["data"], self.parts["scale"]
        values = scales.encode(scales.decode(scale.name, weight.scale), DTYPES[scale.dtype])
        return {data.name: data.holding(weight.data), scale.name: values.view(scale.shape)}


class Blocks(Rows):
    """gpt-oss's [E, K, N], turned round: NAME_blocks [E, N, K/32, 16] and NAME_scales."""

    @classmethod
    def find(cls, listing: Listing) -> Iterator[Self]:
        for codes, (_, dtype, shape, _) in listing.tensors.items():
            name = codes.removesuffix("_blocks")
            if name == codes or dtype not in _BYTES or len(shape) < 2 or not listing.known(name):
                continue
            if (scale := f"{name}_scales") not in listing.tensors:
                raise ValueError(f"{codes} is MXFP4, and its scales {scale} are missing")
            if listing.tensors[scale].dtype == "F8_E4M3":
                refuse(f"NVFP4 ({codes})")
            _check(listing, codes, scale, shape[:-1], whole=shape[3:] == (GROUP_BYTES,))
            parts = {"data": listing.spelt(codes), "scale": listing.spelt(scale)}
            yield cls(name, (shape[0], MXFP4.group * shape[2], shape[1]), MXFP4, parts, turned=True)


def _check(listing: Listing, codes: str, scale: str, needed: tuple[int, ...], whole: bool) -> None:
    if not whole:
        file, _, shape, _ = listing.tensors[codes]
        raise ValueError(
            f"{codes} in {file} has shape {list(shape)}, which is not that of MXFP4 weights in "
            f"groups of {GROUP_BYTES} bytes"
        )
    listing.check_shape(scale, needed, codes)
