"""GPTQ and AWQ: `qweight`, `scales` [K/G, N] and `qzeros`, int32 [K/G, N/8].

GPTQ's `qweight` is int32 [K/8, N]. AWQ's is [K, N/8], and it deals the outputs of a word.
"""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import NamedTuple, Self

import torch
from torch import Tensor

from moefp8.checkpoint.dialects import base, integers
from moefp8.checkpoint.dialects.base import Listing
from moefp8.checkpoint.dialects.integers import WORD, Integers
from moefp8.checkpoint.formats import refuse
from moefp8.core.constants import ceil_div
from moefp8.core.formats import INT4Tensor, nibbles


class Layout(NamedTuple):
    dealt: bool = False  # a word holds outputs 0, 2, 4, 6, 1, 3, 5, 7
    less: int = 0  # than each zero point is stored, modulo 16
    word_less: int = 0  # likewise for each word, so that a zero point of 0 borrows from the next


LAYOUTS = {
    "gptq": Layout(less=1),
    "gptqmodel": Layout(word_less=0x11111111),
    "gptq_v2": Layout(),
    "awq": Layout(dealt=True),
}


@dataclasses.dataclass(frozen=True)
class QWeight(Integers):
    layout: Layout = LAYOUTS["gptq"]
    symmetric: bool = False  # then `qzeros` means nothing

    @classmethod
    def find(cls, listing: Listing) -> Iterator[Self]:
        symmetric = listing.declared.zero_points == {False}
        for codes, (_, dtype, shape, _) in listing.tensors.items():
            module, _, word = codes.rpartition(".")
            if word != "qweight" or not (name := listing.float_name(f"{module}.weight")):
                continue
            if listing.declared.qweight is None:
                raise ValueError(
                    f"{codes} is GPTQ's or AWQ's, and no quantization_config says which"
                )
            if dtype != "I32" or len(shape) < 2:
                refuse(f"a qweight of {dtype} {list(shape)} ({codes})")
            layout = LAYOUTS[listing.declared.qweight]
            names = {"scale": f"{module}.scales", "zero": f"{module}.qzeros"}
            for role in ("scale",) if symmetric else names:
                listing.require(codes, role, names[role])
            if not listing.known(f"{module}.bias"):  # AutoGPTQ gives every layer one
                names["idle"] = f"{module}.bias"
            parts = listing.parts(data=codes, **names, index=f"{module}.g_idx")
            *lead, rows, columns = shape
            n, k = (WORD * columns, rows) if layout.dealt else (columns, WORD * rows)
            found = cls.of(
                listing, name, (*lead, n, k), parts, True, layout=layout, symmetric=symmetric
            )
            if "zero" in parts:
                base.check_shape(parts, "zero", (*parts["scale"].shape[:-1], ceil_div(n, WORD)))
                if parts["zero"].dtype != "I32":
                    raise ValueError(f"{names['zero']} must be I32, got {parts['zero'].dtype}")
            yield found

    @property
    def has_zero(self) -> bool:
        return not self.symmetric

    def implied(self) -> dict[str, Tensor]:
        unused = self.symmetric and "zero" in self.parts
        return super().implied() | ({"zero": self.parts["zero"].zeros()} if unused else {})

    def unpack(self, tensors: Mapping[str, Tensor]) -> INT4Tensor:
        words, zero = tensors["data"], tensors.get("zero")
        if self.layout.dealt:
            data = nibbles.packed(self._outputs(words).mT)
        else:
            data = base.viewed(words.mT, torch.uint8)
        if zero is not None and self.has_zero:
            zero = self._outputs(zero + self.layout.word_less) + self.layout.less & 15
            return INT4Tensor(data, tensors["scale"].mT, zero.mT[..., : self.shape[-2], :])
        if zero is not None and (zero != zero.flatten()[0]).any():
            raise ValueError(
                f"{self.parts['zero'].name} is ambiguous: it holds zero points, and the config "
                'says "sym": true'
            )
        return INT4Tensor(data, tensors["scale"].mT)

    def pack(self, weight: INT4Tensor) -> dict[str, Tensor]:
        if self.layout.dealt:
            words = self._words(integers.unpacked(weight.data).mT)
        else:
            words = base.viewed(weight.data, torch.int32).mT
        tensors = {"data": words, "scale": weight.scale.mT}
        if weight.zero is not None:
            zero = weight.zero.mT - self.layout.less & 15
            tensors["zero"] = self._words(zero) - self.layout.word_less
        return tensors

    def _outputs(self, words: Tensor) -> Tensor:
        codes = integers.unpacked(words)
        return codes.unflatten(-1, (-1, 2, 4)).mT.flatten(-3) if self.layout.dealt else codes

    def _words(self, codes: Tensor) -> Tensor:
        dealt = codes.unflatten(-1, (-1, 4, 2)).mT.flatten(-3) if self.layout.dealt else codes
        return integers.in_words(dealt)
