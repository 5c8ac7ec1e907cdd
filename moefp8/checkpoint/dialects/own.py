"""moefp8's own layout for fused experts of four bits: a layer's tensors, as it names them."""

from collections.abc import Iterator
from typing import Self

from torch import Tensor

from moefp8.checkpoint.dialects.base import Kept, Listing, Quantized, Read
from moefp8.checkpoint.reader import SPELLINGS, Stored
from moefp8.checkpoint.weights import Stack
from moefp8.core.formats import BLOCK_FP8, FORMATS, Weight


class Own(Quantized):
    @classmethod
    def find(cls, listing: Listing) -> Iterator[Self]:
        # One with a field more would pass for the one without.
        formats = sorted(set(FORMATS.values()) - {BLOCK_FP8}, key=lambda own: -len(own.fields))
        for name in listing.scales:
            _, _, shape, ours = listing.tensors[name]
            if len(shape) != 3 or not name.endswith(("gate_up_proj", "down_proj")):
                continue
            for own in formats:
                experts, n, k = *shape[:2], shape[2] * own.codes_per_byte
                parts = listing.parts(**{f.name: name + f.suffix for f in own.fields})
                needed = [(SPELLINGS[f.dtype], (experts, *f.shape(n, k))) for f in own.fields]
                fits = [part[1:] for part in parts.values()] == needed
                if fits and (ours or own in listing.declared.experts) and listing.known(name):
                    yield cls(name, (experts, n, k), own, parts)
                    break

    def in_own_layout(self, stored: Stored) -> bool:
        return True

    def read(self, read: Read, stack: Stack) -> Weight:
        return self.format.record(*(read(part.name) for part in self.parts.values()))

    def write(self, weight: Weight, stack: Stack, kept: Kept) -> dict[str, Tensor]:
        return dict(zip(self.parts, weight, strict=False))
