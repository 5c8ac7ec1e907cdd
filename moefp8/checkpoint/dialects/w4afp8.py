"""SGLang's `w4afp8`: int8 [N, K/2] in two's complement, and `weight_scale_inv` [N, K/128]."""

from collections.abc import Iterator, Mapping
from typing import Self

import torch
from torch import Tensor

from moefp8.checkpoint.dialects.base import Listing
from moefp8.checkpoint.dialects.integers import Integers
from moefp8.checkpoint.reader import FLOATS
from moefp8.core.formats import SCALE_SUFFIX, INT4Tensor

_GROUP = 128  # unless the config names another
_SIGNS = 0x88  # flipping these adds 8 to both codes


class W4AFP8(Integers):
    @classmethod
    def find(cls, listing: Listing) -> Iterator[Self]:
        groups = listing.declared.groups or {_GROUP}
        for name, stem, parts in listing.codes("I8"):
            *lead, width = parts["data"].shape
            scale, dtype, shape = parts["scale"]
            fits = any(shape == (*lead, 2 * width / group) for group in groups)
            if (
                scale == stem + SCALE_SUFFIX
                and dtype in FLOATS
                and (fits or listing.declared.groups)
            ):
                yield cls.of(listing, name, (*lead, 2 * width), parts)

    def unpack(self, tensors: Mapping[str, Tensor]) -> INT4Tensor:
        return INT4Tensor(tensors["data"].view(torch.uint8) ^ _SIGNS, tensors["scale"])

    def pack(self, weight: INT4Tensor) -> dict[str, Tensor]:
        return {"data": self.parts["data"].holding(weight.data ^ _SIGNS), "scale": weight.scale}
