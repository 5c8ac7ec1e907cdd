"""FP8 under the weight's own name, with a scale for each tensor, row, block or 32 channels."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any, Self

import torch
from torch import Tensor

from moefp8.checkpoint import scales
from moefp8.checkpoint.dialects.base import Kept, Listing, Misfit, Quantized, Read, Spelling
from moefp8.checkpoint.formats import ANY, BLOCK, GROUP, TENSOR
from moefp8.checkpoint.reader import DTYPES, FP8, Stored
from moefp8.checkpoint.scales import Grid
from moefp8.checkpoint.weights import Stack
from moefp8.core.constants import MX_GROUP, SCALE_BLOCK, blocks
from moefp8.core.formats import BLOCK_FP8, Format, FP8Tensor, Weight
from moefp8.core.formats.fp8 import dequantize


@dataclasses.dataclass(frozen=True)
class ScaledFP8(Quantized):
    """Its scales are read by their shape, and by what the other weights' shapes say."""

    granularities: frozenset[str] = ANY  # that the config allows
    takes_scalars: bool = True  # one is damage if the config and other weights both say finer ones
    scales_columns: bool = False  # as some weight has them, which tells how a square one's lie

    @classmethod
    def find(cls, listing: Listing) -> Iterator[Self]:
        tensors, kinds = listing.tensors, listing.declared.granularities
        names = [name for name in listing.scales if tensors[name].dtype == FP8]
        names = [name for name in names if name not in listing.taken]
        shapes = [(tensors[name].shape, tensors[listing.scales[name][0]].shape) for name in names]
        scalars = TENSOR in kinds or all(math.prod(s) <= math.prod(w[:-2]) for w, s in shapes)
        columns = any(len(w) > 1 and w[-1] > 1 and s == (*w[:-2], 1, w[-1]) for w, s in shapes)
        for name in filter(listing.known, names):
            if len(shape := tensors[name].shape) < 2:
                raise ValueError(f"{name} is FP8 but is no matrix: its shape is {list(shape)}")
            scale, *rivals = listing.scales[name]
            roles = {"data": name, "scale": scale, "idle": f"{name}_zero_point"}
            roles |= {f"rival {rival}": rival for rival in rivals}
            yield cls(
                name, shape, BLOCK_FP8, listing.parts(**roles), False, kinds, scalars, columns
            )

    @classmethod
    def in_blocks(cls, name: str, shape: tuple[int, ...], suffix: str) -> Self:
        scale = Spelling(name + suffix, "F32", tuple(map(blocks, shape)))
        return cls(name, shape, BLOCK_FP8, {"data": Spelling(name, FP8, shape), "scale": scale})

    @classmethod
    def compressed(cls, name: str, shape: tuple[int, int], held: Format) -> Self | None:
        return cls.in_blocks(name, shape, "_scale") if held == BLOCK_FP8 else None

    def group_config(self) -> dict[str, Any]:
        fp8 = {"num_bits": 8, "type": "float", "symmetric": True}
        return {
            "format": "float-quantized",
            "weights": fp8 | {"strategy": BLOCK, "block_structure": [SCALE_BLOCK] * 2},
            "input_activations": fp8
            | {"strategy": GROUP, "group_size": SCALE_BLOCK, "dynamic": True},
        }

    def in_own_layout(self, stored: Stored) -> bool:
        return stored.ours

    def read(self, read: Read, stack: Stack) -> FP8Tensor:
        """With the scales as they lie, which are a record's only if they are for blocks."""
        data = read(self.name).view(stack.count, -1, self.shape[-1])
        return FP8Tensor(data, self._scale(read, stack)[0])

    def write(self, weight: FP8Tensor, stack: Stack, kept: Kept) -> dict[str, Tensor]:
        """One matrix, whose file has a scale for each block or one for all."""
        scale, (_, dtype, shape) = weight.scale.flatten(), self.parts["scale"]
        if math.prod(shape) == 1 and (scale == scale[0]).all():
            scale = scale[:1]
        if len(scale) != math.prod(shape):
            raise Misfit(f"{self.name} has other scales than its file")
        return {"data": weight.data, "scale": scales.encode(scale, DTYPES[dtype])}

    def written(
        self, stack: Stack, matrix: Callable[[int], Weight], kept: Kept
    ) -> dict[str, Tensor]:
        if len(stack.slots) > 1:
            raise Misfit(f"{self.name} holds several FP8 matrices")
        tensors = (t.T if stack.packing.transposed else t for t in matrix(stack.slots[0, 0]))
        return self.named(self.write(FP8Tensor(*tensors), stack, kept))

    def recoded(self, values: Tensor, kept: Kept) -> dict[str, Tensor]:
        values = values.cpu()
        ones = torch.ones(self.shape, dtype=DTYPES[FP8], device="cpu")
        steps = self.floats({**kept, self.name: ones}.__getitem__)
        data = (values / steps.masked_fill_(steps == 0, 1)).to(ones.dtype)
        if not self.floats({**kept, self.name: data}.__getitem__).to(values.dtype).equal(values):
            raise Misfit(f"{self.name} has changed")
        return {name: data if name == self.name else kept[name] for name in self.names}

    def matrices(
        self, read: Read, stack: Stack, device: torch.device | str
    ) -> Iterator[tuple[int, Weight | Tensor]]:
        whole = read(self.name).view(stack.count, -1, self.shape[-1])
        all_scales, kind = self._scale(read, stack)
        for index in sorted({index for index, _ in stack.slots}):
            data, scale = whole[index].to(device), all_scales[index].to(device)
            if (data.view(torch.uint8) | 0x80).max() == 0xFF:
                raise ValueError(f"{self.name} holds NaN")
            exact = _regrouped(data, scale, kind, stack)
            parts = exact or stack.packing.split(_values(data, scale, kind))
            for part in range(len(parts)):
                if (index, part) in stack.slots:
                    yield stack.slots[index, part], parts[part]

    def floats(self, read: Read) -> Tensor:
        scale, kind = self._scale(read, self.whole)
        return _values(read(self.name).view(-1, *self.shape[-2:]), scale, kind).view(self.shape)

    def _scale(self, read: Read, stack: Stack) -> tuple[Tensor, str]:
        """Float32 scales [matrices, rows, columns], and what each covers."""
        name, shape, scale_name = self.name, self.shape, self.parts["scale"].name
        scale = scales.decode(scale_name, read(scale_name))
        for rival in (part.name for role, part in self.parts.items() if role.startswith("rival")):
            if not scales.decode(rival, read(rival)).flatten().equal(scale.flatten()):
                raise ValueError(f"{name} is ambiguous: its scales {scale_name} and {rival} differ")
        self.check_idle(read)

        by_output = stack.packing.transposed and scale.shape == (*shape[:-2], shape[-1], 1)
        if by_output and self.scales_columns:  # FBGEMM turns down_proj round, but not its scales
            scale = scale.mT
        known = scales.grids(shape, stack.count, stack.packing, stack.apart)
        grid = known.get(tuple(scale.shape))
        if grid is None and scale.numel() == 1:
            grid, scale = Grid(TENSOR, (1, 1)), scale.reshape(1).expand(stack.count)
        one_block = any(g == Grid(BLOCK, (1, 1)) for g in known.values())
        if grid and (grid.kind != TENSOR or one_block or self.takes_scalars):
            return scale.reshape(stack.count, *grid.shape), grid.kind
        kinds = {g.kind: g for g in known.values() if g.kind in self.granularities}
        lead = shape[:-2]
        needed = " or ".join(f"{[*lead, *g.shape]} (per {kind})" for kind, g in kinds.items())
        raise ValueError(
            f"the scale {scale_name} must have shape {needed} for a weight of {list(shape)}, got "
            f"{list(self.parts['scale'].shape)}"
        )


def _values(data: Tensor, scale: Tensor, kind: str) -> Tensor:
    if kind == GROUP:
        axis = -1 if scale.shape[-2] == data.shape[-2] else -2
        scale = scale.repeat_interleave(MX_GROUP, axis).narrow(axis, 0, data.shape[axis])
    return dequantize(data, scale) if kind == BLOCK else data.float().mul_(scale)


def _regrouped(data: Tensor, scale: Tensor, kind: str, stack: Stack) -> list[FP8Tensor] | None:
    """The same FP8 bytes under block scales, or None if no block scales give the same values."""
    packing = stack.packing
    parts = packing.split(data)
    n, k = parts[0].shape
    if scale.numel() == 1:
        return [FP8Tensor(part, scale.expand(blocks(n), blocks(k))) for part in parts]
    whole_blocks = packing.parts == 1 or stack.apart or not (n % SCALE_BLOCK or packing.interleaved)
    if kind == BLOCK and whole_blocks:
        return list(map(FP8Tensor, parts, packing.split(scale)))
    return None
