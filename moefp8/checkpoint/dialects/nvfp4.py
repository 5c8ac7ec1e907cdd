"""NVFP4: bytes [N, K/2], E4M3 scales [N, K/16], and a global scale for each matrix.

ModelOpt's `weight_scale_2` multiplies, and compressed-tensors' `weight_global_scale` divides.
ModelOpt stores the experts of Llama 4 and gpt-oss turned round, as the model holds them.
"""

import math
from collections.abc import Iterator
from typing import Any, Self

import torch
from torch import Tensor

from moefp8.checkpoint.dialects import base
from moefp8.checkpoint.dialects.base import BYTES, PACKED, Kept, Listing, Quantized, Read, Spelling
from moefp8.checkpoint.reader import DTYPES, FLOATS, FP8
from moefp8.checkpoint.weights import Stack
from moefp8.core.formats import NVFP4, Format, NVFP4Tensor

_FACTOR, _DIVISOR = "_scale_2", "_global_scale"
_GROUP_BYTES = NVFP4.group // 2


class GlobalScale(Quantized):
    @classmethod
    def find(cls, listing: Listing) -> Iterator[Self]:
        for name, stem, parts in listing.codes(*BYTES):
            data, scale = parts["data"], parts["scale"]
            start = scale.name.rpartition("_scale")[0] or stem
            whole = listing.parts(factor=start + _FACTOR, divisor=start + _DIVISOR)
            if not whole and scale.dtype != FP8:
                continue
            if len(whole) != 1:
                wanted = start + (_DIVISOR if data.name != stem else _FACTOR)
                problem = (
                    "has two global scales" if whole else f"its global scale {wanted} is missing"
                )
                raise ValueError(f"{data.name} is NVFP4, and {problem}")
            for part in (scale, *whole.values()):
                if part.dtype not in ((FP8, "U8") if part is scale else FLOATS):
                    raise ValueError(f"{data.name} is NVFP4, and {part.name} is {part.dtype}")
            *lead, rows, columns = data.shape
            turned = bool(lead) and scale.shape[-1:] == (columns,)
            n, width = (columns, rows) if turned else (rows, columns)
            order = -1 if turned else 1
            base.check_shape(
                parts, "scale", (*lead, *(n, math.ceil(width / _GROUP_BYTES))[::order])
            )
            if width % _GROUP_BYTES:
                raise ValueError(f"{data.name} is NVFP4, and its rows are no whole groups of 16")
            parts |= whole | listing.parts(idle=f"{stem}_zero_point")
            yield cls(name, (*lead, *(n, 2 * width)[::order]), NVFP4, parts, turned)

    @classmethod
    def compressed(cls, name: str, shape: tuple[int, int], held: Format) -> Self | None:
        n, k = shape
        parts = {
            "data": Spelling(name + PACKED, "U8", (n, k // 2)),
            "scale": Spelling(f"{name}_scale", FP8, (n, k // NVFP4.group)),
            "divisor": Spelling(name + _DIVISOR, "F32", (1,)),
        }
        return cls(name, shape, held, parts) if held == NVFP4 else None

    def group_config(self) -> dict[str, Any]:
        weights = {"num_bits": 4, "type": "float", "symmetric": True, "strategy": "tensor_group"}
        weights |= {"group_size": NVFP4.group, "scale_dtype": "torch.float8_e4m3fn"}
        return {"format": "nvfp4-pack-quantized", "weights": weights}

    def to_keep(self, read: Read) -> Kept:
        """Two floats may have one reciprocal."""
        return {part.name: read(part.name) for part in filter(None, [self.parts.get("divisor")])}

    def read(self, read: Read, stack: Stack) -> NVFP4Tensor:
        data, scale = (read(self.parts[role].name).view(torch.uint8) for role in ("data", "scale"))
        data, scale = (t.mT if self.turned else t for t in (data, scale))
        data, scale = (t.reshape(stack.count, -1, t.shape[-1]) for t in (data, scale))
        whole = self._factors(read(self._global.name))
        if not (whole.isfinite() & (whole >= 0)).all():
            raise ValueError(f"{self._global.name} makes a scale negative, NaN or infinite")
        return NVFP4Tensor(data, scale.view(DTYPES[FP8]), whole[self._owners(stack, data.shape[1])])

    def write(self, weight: NVFP4Tensor, stack: Stack, kept: Kept) -> dict[str, Tensor]:
        owners, (name, dtype, shape) = self._owners(stack, weight.data.shape[1]), self._global
        factors = weight.global_scale.new_empty(math.prod(shape))
        factors[owners] = weight.global_scale
        if not factors[owners].equal(weight.global_scale):
            raise base.Misfit(f"the rows of {self.name} have global scales of their own")
        whole = self._factors(factors)
        if name in kept and self._factors(kept[name]).equal(factors):
            whole = kept[name]
        elif whole.to(DTYPES[dtype]).float().equal(whole):
            whole = whole.to(DTYPES[dtype])
        if not whole.isfinite().all():
            raise base.Misfit(f"{self.name} has a global scale of 0")
        tensors = {
            role: self.parts[role].holding(t.mT if self.turned else t)
            for role, t in (("data", weight.data), ("scale", weight.scale))
        }
        return tensors | {"divisor" if "divisor" in self.parts else "factor": whole}

    @property
    def _global(self) -> Spelling:
        return self.parts.get("divisor") or self.parts["factor"]

    def _factors(self, stored: Tensor) -> Tensor:
        values = stored.float().flatten()
        return values.reciprocal() if "divisor" in self.parts else values

    def _owners(self, stack: Stack, rows: int) -> Tensor:
        """For each row of each matrix, the index of its global scale."""
        name, _, shape = self._global
        count, parts = stack.count, stack.packing.parts
        row, matrix = torch.arange(rows, device="cpu"), torch.arange(count, device="cpu")[:, None]
        part = row % parts if stack.packing.interleaved else row // (rows // parts)
        known = {count * rows: matrix * rows + row, count * parts: matrix * parts + part}
        known |= {count: matrix, 1: matrix * 0}
        if math.prod(shape) not in known:
            raise ValueError(
                f"{name} must hold one global scale, or one for each matrix or row of "
                f"{self.name} {list(self.shape)}, got shape {list(shape)}"
            )
        return known[math.prod(shape)].expand(count, rows)
