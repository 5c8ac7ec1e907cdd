"""compressed-tensors' `pack-quantized` INT4, as in Kimi K2.5.

`weight_packed` is int32 [N, K/8], `weight_scale` [N, K/G] and `weight_zero_point` int32 [N/8, K/G].
"""

from collections.abc import Iterator, Mapping
from typing import Any, Self

import torch
from torch import Tensor

from moefp8.checkpoint.dialects import base, integers
from moefp8.checkpoint.dialects.base import PACKED, Listing, Spelling
from moefp8.checkpoint.dialects.integers import WORD, Integers
from moefp8.checkpoint.formats import GROUP, refuse
from moefp8.checkpoint.reader import DTYPES, SPELLINGS
from moefp8.core.constants import INT4_ZERO, ceil_div
from moefp8.core.formats import Format, INT4Tensor


class PackQuantized(Integers):
    @classmethod
    def find(cls, listing: Listing) -> Iterator[Self]:
        for name, stem, parts in listing.codes("I32"):
            codes, _, (*lead, n, words) = parts["data"]
            if codes == stem:  # some other tool's
                continue
            zero = f"{stem}_zero_point"
            if listing.declared.zero_points == {True}:
                listing.require(codes, "zero point", zero)
            parts |= listing.parts(zero=zero, shape=f"{stem}_shape", index=f"{stem}_g_idx")
            found = cls.of(listing, name, (*lead, n, WORD * words), parts)
            if "zero" in parts:
                if parts["zero"].dtype not in ("I32", "I8"):  # older versions did not pack them
                    raise ValueError(f"{zero} must be integers, got {parts['zero'].dtype}")
                rows = ceil_div(n, WORD) if parts["zero"].dtype == "I32" else n
                base.check_shape(parts, "zero", (*lead, rows, parts["scale"].shape[-1]))
            yield found

    @classmethod
    def compressed(cls, name: str, shape: tuple[int, int], held: Format) -> Self | None:
        if held.record is not INT4Tensor:
            return None
        n, k = shape
        parts = {
            "data": Spelling(name + PACKED, "I32", (n, k // WORD)),
            "scale": Spelling(
                f"{name}_scale", SPELLINGS[held.fields[1].dtype], (n, k // held.group)
            ),
            "shape": Spelling(f"{name}_shape", "I64", (2,)),
        }
        if integers.has_zero(held):
            zero = ceil_div(n, WORD), k // held.group
            parts["zero"] = Spelling(f"{name}_zero_point", "I32", zero)
        return cls(name, shape, held, parts, group=held.group)

    def group_config(self) -> dict[str, Any]:
        weights = {"num_bits": 4, "type": "int", "symmetric": not self.has_zero}
        weights |= {"strategy": GROUP, "group_size": self.group}
        return {"format": "pack-quantized", "weights": weights}

    def implied(self) -> dict[str, Tensor]:
        made = super().implied()
        if part := self.parts.get("shape"):
            made["shape"] = torch.tensor(self.shape, dtype=DTYPES[part.dtype], device="cpu")
        return made

    def unpack(self, tensors: Mapping[str, Tensor]) -> INT4Tensor:
        sizes = tensors["shape"].flatten().tolist() if "shape" in tensors else []
        if sizes and sizes[-2:] != list(self.shape[-2:]):
            refuse(f"integers of another width than 4 bits ({self.parts['shape'].name} is {sizes})")
        if (zero := tensors.get("zero")) is not None and zero.dtype == torch.int8:
            zero = (zero + INT4_ZERO).view(torch.uint8)
        elif zero is not None:
            zero = integers.unpacked(zero.mT)[..., : self.shape[-2]].mT
        return INT4Tensor(tensors["data"].view(torch.uint8), tensors["scale"], zero)

    def pack(self, weight: INT4Tensor) -> dict[str, Tensor]:
        tensors = {"data": self.parts["data"].holding(weight.data), "scale": weight.scale}
        if weight.zero is not None and self.parts["zero"].dtype == "I8":
            tensors["zero"] = weight.zero.to(torch.int8) - INT4_ZERO
        elif weight.zero is not None:
            tensors["zero"] = integers.in_words(weight.zero.mT).mT
        return tensors
