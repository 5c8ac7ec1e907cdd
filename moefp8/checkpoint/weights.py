"""A stored weight, float or FP8 with any scales, as matrices in 128x128-block FP8."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from torch import Tensor

from moefp8 import reference
from moefp8.checkpoint.formats import BLOCK, CHANNEL, TENSOR, refuse
from moefp8.checkpoint.reader import Checkpoint
from moefp8.core.constants import SCALE_BLOCK, blocks, round_up
from moefp8.reference import Pair

STORED_FP8 = "F8_E4M3"
STORED_FLOATS = ("BF16", "F16", "F32")
SCALE_SUFFIX = "_scale_inv"  # despite its name, it multiplies
SLAB = 1 << 22  # elements quantised at once, which bounds the float32 temporaries
E8M0_BIAS = 127

# Scales of activations and caches. moefp8 measures activations on each call, and keeps the cache.
_UNUSED_SCALES = ("input_scale", "input_scale_ub", "activation_scale", "k_scale", "v_scale")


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


def quantize_matrix(w: Tensor) -> Pair:
    """`quantize_weight` of one [N, K] matrix, a slab of rows at a time."""
    n, k = w.shape
    rows = round_up(SLAB // k + 1, SCALE_BLOCK)
    data = w.new_empty((n, k), dtype=reference.FP8)
    scale = w.new_empty((blocks(n), blocks(k)), dtype=torch.float32)
    for start in range(0, n, rows):
        slab, slab_blocks = slice(start, start + rows), slice(blocks(start), blocks(start + rows))
        data[slab], scale[slab_blocks] = reference.quantize_weight(w[slab])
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


class Weights:
    """Reads weights with their scales. `requantized` names those that were rounded again."""

    def __init__(self, checkpoint: Checkpoint, granularities: frozenset[str]) -> None:
        self.checkpoint, self.granularities = checkpoint, granularities
        self.requantized: set[str] = set()
        tensors = checkpoint.tensors
        self._scales = {
            name: scale
            for name in tensors
            for scale in (f"{name}_scale", f"{name}_weight_scale", name + SCALE_SUFFIX)
            if scale in tensors
        }
        self._scales |= {  # DeepSeek's own inference code names them so
            name: scale
            for name in tensors
            if self.is_fp8(name) and (scale := name.removesuffix("weight") + "scale") in tensors
        }
        companions = {*self._scales.values(), *(f"{name}_zero_point" for name in self._scales)}
        if self._scales:
            companions |= {name for name in tensors if name.endswith(_UNUSED_SCALES)}
        self.names = [name for name in tensors if name not in companions]

    def is_fp8(self, name: str) -> bool:
        return self.checkpoint.tensors[name].dtype == STORED_FP8

    def check(self, name: str) -> None:
        """Raise unless this tensor can be read right."""
        stored = self.checkpoint.tensors[name]
        if name.endswith("pre_quant_scale"):
            refuse(f"FP8 with smoothed activations ({name})")
        if self.is_fp8(name):
            if name not in self._scales:
                raise ValueError(f"{name} is FP8, and its scale {name}{SCALE_SUFFIX} is missing")
        elif name in self._scales and stored.dtype in STORED_FLOATS:
            raise ValueError(f"{name} has the scale {self._scales[name]} but is {stored.dtype}")

    def matrices(
        self,
        name: str,
        packing: Packing = PLAIN,
        device: torch.device | str = "cpu",
        only: Sequence[int] | None = None,
        observe: Callable[[Tensor, Pair], None] | None = None,
    ) -> Iterator[Pair]:
        """Each [N, K] matrix of a 2-D or 3-D tensor, or those at the indices `only` of a 3-D one.

        `observe` sees each float matrix beside what it became.
        """
        stored = self.checkpoint.tensors[name]
        stack = self.checkpoint.read(name).view(-1, *stored.shape[-2:])
        scales, kind = self._scale(name, packing) if self.is_fp8(name) else (None, None)
        for index in range(len(stack)) if only is None else only:
            matrix = stack[index].to(device)
            if scales is not None:
                scale = scales[index].to(device)
                pairs = _regrouped(matrix, scale, kind, packing, stored.ours)
                if pairs is not None:
                    yield from pairs
                    continue
                self.requantized.add(name)
                matrix = _values(matrix, scale, kind)
            for part in packing.split(matrix):
                pair = quantize_matrix(part)
                if not pair[1].isfinite().all():
                    raise ValueError(f"{name} in {stored.file} holds NaN or infinity")
                if observe:
                    observe(part, pair)
                yield pair

    def floats(self, name: str) -> Tensor:
        """A tensor's values: as stored, or in float32 if it is FP8."""
        data = self.checkpoint.read(name)
        if not self.is_fp8(name):
            return data
        scales, kind = self._scale(name, PLAIN)
        return _values(data.view(-1, *data.shape[-2:]), scales, kind).view(data.shape)

    def _scale(self, name: str, packing: Packing) -> tuple[Tensor, str]:
        """Float32 scales [matrices, rows, columns] of an FP8 tensor, and what each covers."""
        stored, scale_name = self.checkpoint.tensors[name], self._scales[name]
        scale = self.checkpoint.read(scale_name)
        if scale.dtype in (torch.uint8, torch.float8_e8m0fnu):
            scale = scale.view(torch.uint8).double().sub_(E8M0_BIAS).exp2_()
        elif not scale.is_floating_point():
            raise ValueError(f"the scale {scale_name} must be floating-point, got {scale.dtype}")
        scale = scale.float()
        if not (scale.isfinite() & (scale >= 0)).all():
            raise ValueError(f"the scale {scale_name} holds a negative, NaN or infinite value")
        if len(stored.shape) < 2:
            raise ValueError(f"{name} is FP8 but is no matrix: its shape is {list(stored.shape)}")
        *lead, n, k = stored.shape
        count, parts = torch.Size(lead).numel(), packing.parts if stored.ours else 1
        r, c = parts * blocks(n // parts), blocks(k)
        channels = (1, k) if packing.transposed else (n, 1)
        forms = {  # the grid of scales over one matrix, and the shapes that it is stored in
            BLOCK: ((r, c), [(r, c), (r, 1, c, 1)]),
            TENSOR: ((1, 1), [(), (1,), (1, 1)]),
            CHANNEL: (channels, [channels, (max(channels),)]),
        }
        allowed = {kind: form for kind, form in forms.items() if kind in self.granularities}
        for kind, (grid, shapes) in allowed.items():
            if kind == TENSOR and scale.numel() == 1:
                return scale.reshape(1, 1, 1).expand(count, 1, 1), kind
            if any(scale.shape == (*lead, *shape) for shape in shapes):
                return scale.reshape(count, *grid), kind
        needed = " or ".join(
            f"{[*lead, *grid]} (per {kind})" for kind, (grid, _) in allowed.items()
        )
        raise ValueError(
            f"the scale {scale_name} must have shape {needed} for a weight of "
            f"{list(stored.shape)}, got {list(scale.shape)}"
        )


def _values(data: Tensor, scale: Tensor, kind: str | None) -> Tensor:
    return reference.dequantize(data, scale) if kind == BLOCK else data.float().mul_(scale)


def _regrouped(
    data: Tensor, scale: Tensor, kind: str | None, packing: Packing, apart: bool
) -> list[Pair] | None:
    """The same FP8 bytes under block scales, or None if no block scales give the same values."""
    parts = packing.split(data)
    n, k = parts[0].shape
    if kind == TENSOR:
        return [(part, scale.expand(blocks(n), blocks(k))) for part in parts]
    whole_blocks = packing.parts == 1 or apart or not (n % SCALE_BLOCK or packing.interleaved)
    if kind == BLOCK and whole_blocks:
        return list(zip(parts, packing.split(scale), strict=True))
    return None
