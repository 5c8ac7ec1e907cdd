"""How stored matrices hold weights, and quantising those a matrix at a time."""

import dataclasses
import itertools
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from moefp8 import reference
from moefp8.core.constants import SCALE_BLOCK, blocks, round_up
from moefp8.core.formats import BLOCK_FP8
from moefp8.reference import Pair

SCALE_SUFFIX = "_scale_inv"  # despite its name, it multiplies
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


PLAIN = Packing()


def check_scaled(name: str, weight: Tensor) -> None:
    """Refuse floats that are FP8 values whose scales were dropped. The first row tells."""
    row = weight[(0,) * (weight.dim() - 1)].float()
    if row.abs().mean() > _UNSCALED and row.to(reference.FP8).float().equal(row):
        raise ValueError(
            f"{name} holds FP8 values without their scales, as transformers leaves a format that "
            "it does not know. Load the original files with moefp8.from_pretrained"
        )


def quantize_matrix(w: Tensor) -> Pair:
    """`quantize_weight` of one [N, K] matrix, a slab of rows at a time."""
    n, k = w.shape
    rows = round_up(SLAB // k + 1, SCALE_BLOCK)
    data = w.new_empty((n, k), dtype=reference.FP8)
    scale = w.new_empty((blocks(n), blocks(k)), dtype=torch.float32)
    for start in range(0, n, rows):
        slab, slab_blocks = slice(start, start + rows), slice(blocks(start), blocks(start + rows))
        data[slab], scale[slab_blocks] = BLOCK_FP8.round(w[slab])
    return data, scale


def stack_experts(
    pieces: Iterable[Pair], experts: int, parts: int, device: torch.device | str
) -> Pair:
    """Join `parts` matrices for each expert, in order, into FP8Experts' layout."""
    rest = iter(pieces)
    first = next(rest)
    data, scale = (t.new_empty((experts * parts, *t.shape), device=device) for t in first)
    for index, piece in zip(range(len(data)), itertools.chain([first], rest), strict=True):
        data[index], scale[index] = piece
    return data.view(experts, -1, data.shape[2]), scale.view(experts, -1, scale.shape[2])


def relative_error(w: Tensor, quantized: Pair) -> float:
    """The norm of the rounding error over the norm of the weight."""
    error = size = 0.0
    slabs = w.split(SCALE_BLOCK), quantized[0].split(SCALE_BLOCK), quantized[1].split(1)
    for exact, data, scale in zip(*slabs, strict=True):
        error += float((reference.dequantize(data, scale) - exact).norm()) ** 2
        size += float(exact.float().norm()) ** 2
    return (error / size) ** 0.5 if size else 0.0
