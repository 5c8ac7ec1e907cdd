"""A checkpoint's weights, float or quantised, each read together with its scales."""

import dataclasses
import functools
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from moefp8.checkpoint import mxfp4, scales
from moefp8.checkpoint.formats import BLOCK, TENSOR, Declared, refuse
from moefp8.checkpoint.reader import Checkpoint, Stored
from moefp8.checkpoint.scales import Grid
from moefp8.checkpoint.weights import PLAIN, SCALE_SUFFIX, Packing, check_scaled, quantize_matrix
from moefp8.core.constants import SCALE_BLOCK, blocks
from moefp8.core.formats.fp8 import FP8Tensor, dequantize

FP8 = "F8_E4M3"
FLOATS = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32, "F64": torch.float64}
MXFP4 = "MXFP4"  # no type of safetensors: codes in bytes, seen with the shape that they stand for
DTYPES = FLOATS | {
    FP8: torch.float8_e4m3fn,
    "F8_E8M0": torch.float8_e8m0fnu,
    "BOOL": torch.bool,
    "U8": torch.uint8,
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
}

# What follows a weight's name in the name of a tensor that only describes it.
_COMPANION = re.compile(r"(_scale_inv|_weight_scale|_scales?|_blocks|_zero_point)$")
_OTHER_FORMATS = {
    "pre_quant_scale": "FP8 with smoothed activations",
    "weight_scale_2": "NVFP4",
    "weight_global_scale": "NVFP4",
    "weight_packed": "packed INT4 or FP4",
    "qweight": "INT4 (GPTQ or AWQ)",
}


Observer = Callable[[str, Tensor, FP8Tensor], None]  # a name, floats, and what they became


class Stack(NamedTuple):
    """A stored tensor of `count` matrices, each of which packs one [N, K] weight or two."""

    name: str
    packing: Packing = PLAIN
    count: int = 1  # type: ignore[assignment]
    apart: bool = False  # moefp8's own layout: gate and up never share a scale
    slots: Mapping[tuple[int, int], int] = {(0, 0): 0}  # where each (matrix, part) belongs


class Weights:
    """`tensors` leaves out scales and the like. `requantized` names what was rounded again."""

    def __init__(
        self, checkpoint: Checkpoint, declared: Declared, known: Callable[[str], bool]
    ) -> None:
        """`known` says whether the model has a place for a tensor. Only those are checked."""
        self.checkpoint, self.declared = checkpoint, declared
        self.requantized: set[str] = set()
        self.scale_names: dict[str, str] = {}
        self._rivals: dict[str, list[str]] = {}
        found = checkpoint.tensors
        companions = set()
        for name in found:
            named = scales.names_of(name, found)  # but a model may have a "scale" of its own
            if named := [n for n in named if "weight_scale" in n or not known(n)]:
                self.scale_names[name], *self._rivals[name] = named
                companions |= {*named, f"{name}_zero_point"}
        if self.scale_names:
            companions |= {n for n in found if n.endswith(scales.UNUSED) and not known(n)}
        self.tensors = {name: stored for name, stored in found.items() if name not in companions}

        for name in checkpoint.absent:
            owners = (name, _COMPANION.sub("", name), name.rpartition(".")[0] + ".weight")
            if any(map(known, owners)) and not self._is_stale_scale(name, owners):
                checkpoint.refuse_absent(name)
        for name in self.tensors:
            module, _, word = name.rpartition(".")
            if word in _OTHER_FORMATS and (known(f"{module}.weight") or word == "pre_quant_scale"):
                refuse(f"{_OTHER_FORMATS[word]} ({name})")
        self.code_names: dict[str, str] = {}  # of each MXFP4 weight
        for weight in mxfp4.find(found, self.scale_names, known):
            file, _, _, ours = self.tensors.pop(weight.codes)
            self.tensors.pop(weight.scales, None)
            ours &= weight.name == weight.codes
            self.tensors[weight.name] = Stored(file, MXFP4, weight.shape, ours)
            self.code_names[weight.name], self.scale_names[weight.name] = (
                weight.codes,
                weight.scales,
            )

    def _is_stale_scale(self, name: str, owners: tuple[str, ...]) -> bool:
        """Whether the index still lists the scale of a weight that has been expanded to floats."""
        weights = [self.tensors[owner] for owner in owners if owner in self.tensors]
        return "scale" in name and bool(weights) and all(w.dtype in FLOATS for w in weights)

    def is_fp8(self, name: str) -> bool:
        return self.tensors[name].dtype == FP8

    def is_quantized(self, name: str) -> bool:
        return self.tensors[name].dtype in (FP8, MXFP4)

    def is_mxfp4(self, name: str) -> bool:
        return self.tensors[name].dtype == MXFP4

    def scale_shape(self, name: str) -> tuple[int, ...] | None:
        scale = self.scale_names.get(name)
        return self.checkpoint.tensors[scale].shape if scale else None

    def check(self, name: str) -> None:
        """Raise unless this tensor, which the model holds as floats, can be read right."""
        stored, scale = self.tensors[name], self.scale_names.get(name)
        if stored.dtype in FLOATS:
            if scale:
                raise ValueError(
                    f"{name} has the scale {scale} but is {stored.dtype}, so the scale may or may "
                    "not have been applied. If it was, remove the scales from the checkpoint"
                )
        elif not self.is_quantized(name):
            refuse(f"{stored.dtype} ({name})")
        elif not scale:
            unlisted = scales.names_of(name, self.checkpoint.unlisted)
            where = f" from {self.checkpoint.entry}" if unlisted else ""
            wanted = unlisted[0] if unlisted else name + SCALE_SUFFIX
            raise ValueError(f"{name} is FP8, and its scale {wanted} is missing{where}")
        elif len(stored.shape) < 2:
            raise ValueError(f"{name} is FP8 but is no matrix: its shape is {list(stored.shape)}")

    def stacked(
        self,
        stacks: Sequence[Stack],
        parts: int,
        device: torch.device | str,
        observe: Observer | None = None,
    ) -> list[Tensor]:
        """Data and scales in the experts layer's layout, with `parts` slots for each expert."""
        slots = sum(len(stack.slots) for stack in stacks)
        whole: list[Tensor] = []
        for stack in (stack for stack in stacks if stack.slots):
            for slot, pair in self.matrices(stack, device, observe):
                whole = whole or [t.new_empty((slots, *t.shape), device=device) for t in pair]
                whole[0][slot], whole[1][slot] = pair
        return [tensor.view(slots // parts, -1, tensor.shape[-1]) for tensor in whole]

    def matrices(
        self,
        stack: Stack,
        device: torch.device | str = "cpu",
        observe: Observer | None = None,
    ) -> Iterator[tuple[int, Sequence[Tensor]]]:
        """Each weight with its slot: in block FP8, unless it is stored in MXFP4."""
        if self.is_mxfp4(stack.name):
            yield from self._mxfp4_matrices(self.by_rows(stack))
            return
        name, packing, stored = stack.name, stack.packing, self.tensors[stack.name]
        matrices = self.checkpoint.read(name).view(stack.count, -1, stored.shape[-1])
        scale, kind = self._scale(stack) if self.is_fp8(name) else (None, None)
        if scale is None:
            check_scaled(f"{name} in {stored.file}", matrices)
        for index in sorted({index for index, _ in stack.slots}):
            matrix, parts = matrices[index].to(device), None
            if scale is not None:
                if (matrix.view(torch.uint8) | 0x80).max() == 0xFF:
                    raise ValueError(f"{name} in {stored.file} holds NaN")
                parts = _regrouped(matrix, scale[index].to(device), kind, stack)
                if parts is None:
                    self.requantized.add(name)
                    matrix = _values(matrix, scale[index].to(device), kind)
            for part, values in enumerate(packing.split(matrix)):
                if (index, part) not in stack.slots:
                    continue
                weight = parts[part] if parts else FP8Tensor(*quantize_matrix(values))
                if not parts and not weight.scale.isfinite().all():
                    raise ValueError(f"{name} in {stored.file} holds NaN or infinity")
                if observe:
                    observe(name, values, weight)
                yield stack.slots[index, part], weight

    def floats(self, name: str) -> Tensor:
        """A tensor's values: as stored, or in float32 if it is quantised."""
        if self.is_mxfp4(name):
            refuse(f"MXFP4 outside the routed experts ({name})")
        data = self.checkpoint.read(name)
        if not self.is_fp8(name):
            return data
        scale, kind = self._scale(Stack(name, count=math.prod(data.shape[:-2])))
        return _values(data.view(-1, *data.shape[-2:]), scale, kind).view(data.shape)

    def by_rows(self, stack: Stack) -> Stack:
        """A stack of MXFP4 weights as its codes lie, with each scale along a row."""
        packing, turned = stack.packing, self.code_names[stack.name] != stack.name
        if packing.transposed != turned:
            refuse(f"MXFP4 with groups across the output channels ({stack.name})")
        return stack._replace(packing=dataclasses.replace(packing, transposed=False))

    def _mxfp4_matrices(self, stack: Stack) -> Iterator[tuple[int, Sequence[Tensor]]]:
        name, scale_name = self.code_names[stack.name], self.scale_names[stack.name]
        pair = mxfp4.read(self.checkpoint, name, scale_name, stack.count)
        for (index, part), slot in stack.slots.items():
            yield slot, [stack.packing.split(tensor[index])[part] for tensor in pair]

    def _scale(self, stack: Stack) -> tuple[Tensor, str]:
        """Float32 scales [matrices, rows, columns] of an FP8 tensor, and what each covers."""
        name, read = stack.name, self.checkpoint.read
        shape, scale_name = self.tensors[name].shape, self.scale_names[name]
        scale = scales.decode(scale_name, read(scale_name))
        for rival in self._rivals[name]:
            if not scales.decode(rival, read(rival)).flatten().equal(scale.flatten()):
                raise ValueError(f"{name} is ambiguous: its scales {scale_name} and {rival} differ")
        if (zero := f"{name}_zero_point") in self.checkpoint.tensors and read(zero).float().any():
            refuse(f"FP8 with zero points ({zero})")

        by_output = stack.packing.transposed and scale.shape == (*shape[:-2], shape[-1], 1)
        if by_output and self._scales_columns:  # FBGEMM turns down_proj round, but not its scales
            scale = scale.mT
        known = scales.grids(shape, stack.count, stack.packing, stack.apart)
        grid = known.get(tuple(scale.shape))
        if grid is None and scale.numel() == 1:
            grid, scale = Grid(TENSOR, (1, 1)), scale.reshape(1).expand(stack.count)
        one_block = any(g == Grid(BLOCK, (1, 1)) for g in known.values())
        if grid and (grid.kind != TENSOR or one_block or self._takes_scalars):
            return scale.reshape(stack.count, *grid.shape), grid.kind
        kinds = {g.kind: g for g in known.values() if g.kind in self.declared.granularities}
        lead = shape[:-2]
        needed = " or ".join(f"{[*lead, *g.shape]} (per {kind})" for kind, g in kinds.items())
        raise ValueError(
            f"the scale {scale_name} must have shape {needed} for a weight of {list(shape)}, got "
            f"{list(self.checkpoint.tensors[scale_name].shape)}"
        )

    @functools.cached_property
    def _scales_columns(self) -> bool:
        """Whether some weight has a scale for each column, which tells how a square one's lie."""
        return any(
            self.scale_shape(name) == (*stored.shape[:-2], 1, stored.shape[-1])
            for name, stored in self.tensors.items()
            if stored.dtype == FP8 and len(stored.shape) > 1 and stored.shape[-1] > 1
        )

    @functools.cached_property
    def _takes_scalars(self) -> bool:
        """One scale for a matrix is damage if both the config and other weights say finer ones."""
        return TENSOR in self.declared.granularities or all(
            math.prod(self.scale_shape(name) or ()) <= math.prod(stored.shape[:-2])
            for name, stored in self.tensors.items()
            if stored.dtype == FP8
        )


def _values(data: Tensor, scale: Tensor, kind: str | None) -> Tensor:
    return dequantize(data, scale) if kind == BLOCK else data.float().mul_(scale)


def _regrouped(
    data: Tensor, scale: Tensor, kind: str | None, stack: Stack
) -> list[FP8Tensor] | None:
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
