"""MXFP4: two codes to a byte, and an exponent for each 32 of them."""

from collections.abc import Iterator, Mapping
from typing import Any, Self

import torch
from torch import Tensor

from moefp8.checkpoint import scales
from moefp8.checkpoint.dialects import base
from moefp8.checkpoint.dialects.base import BYTES, PACKED, Kept, Listing, Quantized, Read, Spelling
from moefp8.checkpoint.formats import GROUP, refuse
from moefp8.checkpoint.reader import DTYPES, FP8
from moefp8.checkpoint.weights import Stack
from moefp8.core.formats import MXFP4, Format, MXFP4Tensor
from moefp8.core.formats.mxfp4 import GROUP_BYTES, NAN

_EXPONENTS = ("U8", "F8_E8M0")


class Rows(Quantized):
    """Bytes [N, K/2]: DeepSeek-V4's under the weight's own name, and compressed-tensors'."""

    @classmethod
    def find(cls, listing: Listing) -> Iterator[Self]:
        for name, stem, parts in listing.codes(*BYTES):
            *lead, width = parts["data"].shape
            needed = (*lead, width // GROUP_BYTES)
            if parts["scale"].dtype in _EXPONENTS or parts["scale"].shape == needed:  # no integers
                _check(listing, parts, needed, whole=width % GROUP_BYTES == 0)
                parts |= listing.parts(idle=f"{stem}_zero_point")
                yield cls(name, (*lead, 2 * width), MXFP4, parts)

    @classmethod
    def compressed(cls, name: str, shape: tuple[int, int], held: Format) -> Self | None:
        n, k = shape
        data = Spelling(name + PACKED, "U8", (n, k // 2))
        scale = Spelling(f"{name}_scale", "U8", (n, k // MXFP4.group))
        return cls(name, shape, held, {"data": data, "scale": scale}) if held == MXFP4 else None

    def group_config(self) -> dict[str, Any]:
        weights = {"num_bits": 4, "type": "float", "symmetric": True, "strategy": GROUP}
        weights |= {"group_size": MXFP4.group, "scale_dtype": "torch.uint8"}
        return {"format": "mxfp4-pack-quantized", "weights": weights}

    def read(self, read: Read, stack: Stack) -> MXFP4Tensor:
        name = self.parts["scale"].name
        if (exponents := scales.as_e8m0(read(name))) is None:
            refuse(f"INT4 or another format whose scales are no powers of two ({name})")
        if exponents.max() == NAN:
            raise ValueError(f"the scale {name} holds the byte 255, which stands for NaN")
        rows, codes = (stack.count, -1), read(self.parts["data"].name).view(torch.uint8)
        groups = exponents.shape[-1]
        return MXFP4Tensor(codes.view(*rows, groups * GROUP_BYTES), exponents.view(*rows, groups))

    def write(self, weight: MXFP4Tensor, stack: Stack, kept: Kept) -> dict[str, Tensor]:
        name, dtype, _ = self.parts["scale"]
        scale = scales.encode(scales.decode(name, weight.scale), DTYPES[dtype])
        return {"data": self.parts["data"].holding(weight.data), "scale": scale}


class Blocks(Rows):
    """gpt-oss's [E, K, N], turned round: NAME_blocks [E, N, K/32, 16] and NAME_scales."""

    @classmethod
    def find(cls, listing: Listing) -> Iterator[Self]:
        for codes, (_, dtype, shape, _) in listing.tensors.items():
            name = codes.removesuffix("_blocks")
            if name == codes or dtype not in BYTES or len(shape) < 2 or not listing.known(name):
                continue
            if (scale := f"{name}_scales") not in listing.tensors:
                raise ValueError(f"{codes} is MXFP4, and its scales {scale} are missing")
            if listing.tensors[scale].dtype == FP8:
                refuse(f"NVFP4 in the layout of gpt-oss ({codes})")
            parts = listing.parts(data=codes, scale=scale)
            _check(listing, parts, shape[:-1], whole=shape[3:] == (GROUP_BYTES,))
            yield cls(name, (shape[0], MXFP4.group * shape[2], shape[1]), MXFP4, parts, turned=True)

    @classmethod
    def compressed(cls, name: str, shape: tuple[int, int], held: Format) -> None:
        return None


def _check(
    listing: Listing, parts: Mapping[str, Spelling], needed: tuple[int, ...], whole: bool
) -> None:
    codes, _, shape = parts["data"]
    if not whole:
        raise ValueError(
            f"{codes} in {listing.tensors[codes].file} has shape {list(shape)}, which is not that "
            f"of MXFP4 weights in groups of {GROUP_BYTES} bytes"
        )
    base.check_shape(parts, "scale", needed)
