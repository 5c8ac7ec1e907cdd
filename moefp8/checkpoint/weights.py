"""How stored matrices hold weights, and quantising those a matrix at a time."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from moefp8.core.checks import FP8
from moefp8.core.constants import SCALE_BLOCK, ceil_div, round_up
from moefp8.core.formats import BLOCK_FP8, Format, Weight

SLAB = 1 << 22  # elements quantised at once, which bounds the float32 temporaries
_UNSCALED = 8  # a mean size that no trained weight has, and FP8 values before scaling exceed


@dataclasses.dataclass(frozen=True)
class Packing:
    """How a stored matrix holds [N, K] weights: one, or gate and up."""

    parts: int = 1
    transposed: bool = False
    interleaved: bool = False

    def split(self, matrix: Tensor) -> Sequence[Tensor]:
        rows = matrix.mT if self.transposed else matrix
        if self.interleaved:
            return [rows[..., part :: self.parts, :] for part in range(self.parts)]
        return rows.chunk(self.parts, -2)

    def rows(self, tensor: Tensor, part: int) -> Tensor:
        """One weight's share of a tensor whose first axis follows the outputs."""
        return tensor[part :: self.parts] if self.interleaved else tensor.chunk(self.parts)[part]


PLAIN = Packing()


class Stack(NamedTuple):
    """A stored tensor of `count` matrices, each of which packs one [N, K] weight or two."""

    name: str
    packing: Packing = PLAIN
    count: int = 1  # type: ignore[assignment]
    apart: bool = False  # moefp8's own layout: gate and up never share a scale
    slots: Mapping[tuple[int, int], int] = {(0, 0): 0}  # where each (matrix, part) belongs


class Matrix(NamedTuple):
    """An [N, K] weight on its way into a layer."""

    name: str  # for messages
    slot: int
    value: Weight | Tensor


Observer = Callable[[str, Tensor, Weight], None]  # a name, floats, and what they became


def check_scaled(name: str, weight: Tensor) -> None:
    """Refuse floats that are FP8 values whose scales were dropped. The first row tells."""
    row = weight[(0,) * (weight.dim() - 1)].float()
    if row.abs().mean() > _UNSCALED and row.to(FP8).float().equal(row):
        raise ValueError(
            f"{name} holds FP8 values without their scales, as transformers leaves a format that "
            "it does not know. Load the original files with moefp8.from_pretrained"
        )


def quantize_matrix(w: Tensor, target: Format = BLOCK_FP8) -> Weight:
    """One [N, K] matrix, a slab of rows at a time, in a format whose slabs share no scale."""
    rows = round_up(SLAB // w.shape[1] + 1, SCALE_BLOCK)
    whole = target.empty(w.shape, w.device)
    for start in range(0, len(w), rows):
        slab = target.round(w[start : start + rows])
        for part, values in zip(_slab(whole, start, rows), target.tensors(slab), strict=True):
            part.copy_(values)
    return whole


def _slab(weight: Weight, start: int, rows: int) -> list[Tensor]:
    return [
        tensor[start // field.rows : ceil_div(start + rows, field.rows)]
        for field, tensor in zip(weight.format.fields, weight, strict=False)
    ]


def quantized(
    matrices: Iterable[Matrix], parts: int, target: Format, observe: Observer | None = None
) -> Iterator[tuple[int, Weight]]:
    """Each with its slot. Floats are rounded to `target`, where each expert has `parts` slots."""
    # vLLM needs a scale that is not for a group to be the same in an expert's gate and up.
    shared = any(field.channels is None for field in target.fields)
    waiting: dict[int, Matrix] = {}
    for matrix in matrices:
        if not isinstance(matrix.value, Tensor):
            yield matrix.slot, matrix.value
            continue
        if not all(end.isfinite() for end in matrix.value.aminmax()):
            raise ValueError(f"{matrix.name} holds NaN or infinity")
        waiting[matrix.slot], first = matrix, matrix.slot - matrix.slot % parts
        slots = range(first, first + parts) if shared else [matrix.slot]
        if not all(slot in waiting for slot in slots):
            continue
        names, _, floats = zip(*map(waiting.pop, slots), strict=True)
        if shared:
            weights = target.quantize(torch.cat(floats), parts).split(parts, 0)
        else:
            weights = [quantize_matrix(floats[0], target)]
        for name, slot, exact, weight in zip(names, slots, floats, weights, strict=True):
            if observe:
                observe(name, exact, weight)
            yield slot, weight


def stack_experts(
    weights: Iterable[tuple[int, Weight]], experts: int, parts: int, device: torch.device | str
) -> Weight:
    """Matrices with their slots, `parts` for each expert, in a layer's layout."""
    whole: list[Tensor] = []
    for slot, weight in weights:
        own = weight.format
        tensors = own.tensors(weight)
        whole = whole or [t.new_empty((experts * parts, *t.shape), device=device) for t in tensors]
        for target, tensor in zip(whole, tensors, strict=True):
            target[slot] = tensor
    return own.record(*(t.view(experts, -1, *t.shape[2:]) for t in whole))


def relative_error(w: Tensor, weight: Weight) -> float:
    """The norm of the rounding error over the norm of the weight."""
    error = size = 0.0
    own = weight.format
    for start in range(0, len(w), SCALE_BLOCK):
        exact, slab = w[start : start + SCALE_BLOCK], _slab(weight, start, SCALE_BLOCK)
        error += float((own.expand(own.record(*slab)) - exact).norm()) ** 2
        size += float(exact.float().norm()) ** 2
    return (error / size) ** 0.5 if size else 0.0
