"""A checkpoint's weights, float or quantised, each read together with its scales."""

import dataclasses
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import cast

import torch
from torch import Tensor

from moefp8.checkpoint import dialects, scales
from moefp8.checkpoint.formats import Declared, refuse
from moefp8.checkpoint.reader import FLOATS, FP8, Checkpoint, Stored
from moefp8.checkpoint.weights import (
    Matrix,
    Observer,
    Stack,
    check_scaled,
    quantized,
    stack_experts,
)
from moefp8.core.formats import SCALE_SUFFIX, Format, Weight

# What follows a weight's name in the name of a tensor that only describes it.
_COMPANION = re.compile(r"(_scale_inv|_weight_scale|_scales?|_blocks|_zero_point)$")
_OTHER_FORMATS = {
    "weight_scale_2": "NVFP4 beside weights of another format",
    "weight_global_scale": "NVFP4 beside weights of another format",
    "weight_packed": "packed weights of an unknown kind",
}
_SMOOTHING = ("pre_quant_scale", ".act.scales")
# The last word of a tensor's name, with what it tells of the module's weight. The first counts.
_TELLING = {
    **dict.fromkeys(("weight_scale_2", "weight_global_scale"), "NVFP4"),
    **dict.fromkeys(("qweight", "weight_packed"), "packed weights"),
    "weight": "unpacked weights",
}


def check_smoothing(names: Iterable[str]) -> None:
    for name in names:
        if name.endswith(_SMOOTHING):
            refuse(f"a format with smoothed activations ({name})")


def kinds_by_name(names: Iterable[str]) -> dict[str, str]:
    """Each module's kind of weight, as far as its tensors' names tell. No layer holds two."""
    split = [name.rpartition(".") for name in names]
    told = reversed(_TELLING.items())
    return {module: kind for word, kind in told for module, _, last in split if last == word}


class Weights:
    """`tensors` has each weight under its float name and shape, and no scales or the like.

    `requantized` names what was rounded again, and `rescaled` what had its scales rounded.
    """

    def __init__(
        self, checkpoint: Checkpoint, declared: Declared, known: Callable[[str], bool]
    ) -> None:
        """`known` says whether the model has a place for a tensor. Only those are checked."""
        self.checkpoint, self.declared = checkpoint, declared
        self.requantized: set[str] = set()
        self.rescaled: set[str] = set()
        found = checkpoint.tensors
        self.listing = listing = dialects.Listing(found, declared, known)
        companions = {c for n, named in listing.scales.items() for c in (*named, f"{n}_zero_point")}
        if listing.scales or declared.experts:
            companions |= {n for n in found if n.endswith(scales.UNUSED) and not known(n)}
        self.tensors = {name: stored for name, stored in found.items() if name not in companions}

        for name in checkpoint.absent:
            owners = (name, _COMPANION.sub("", name), name.rpartition(".")[0] + ".weight")
            if any(map(known, owners)) and not self._is_stale_scale(name, owners):
                checkpoint.refuse_absent(name)
        self.quantized = dialects.find(listing)
        for name, weight in self.quantized.items():
            stored = found[weight.parts["data"].name]
            for part in weight.names:
                self.tensors.pop(part, None)
            own = weight.in_own_layout(stored)
            self.tensors[name] = Stored(stored.file, weight.format.title, weight.shape, own)
        check_smoothing(self.tensors)
        for name in self.tensors:
            module, _, word = name.rpartition(".")
            if word in _OTHER_FORMATS and known(f"{module}.weight"):
                refuse(f"{_OTHER_FORMATS[word]} ({name})")

    def _is_stale_scale(self, name: str, owners: tuple[str, ...]) -> bool:
        """Whether the index still lists the scale of a weight that has been expanded to floats."""
        weights = [self.tensors[owner] for owner in owners if owner in self.tensors]
        return "scale" in name and bool(weights) and all(w.dtype in FLOATS for w in weights)

    def format_of(self, name: str) -> Format | None:
        return self.quantized[name].format if name in self.quantized else None

    def hold_in(self, name: str, common: Format) -> None:
        """Read a weight into the format that `integers.common` gave for it and some others."""
        self.quantized[name] = dataclasses.replace(self.quantized[name], format=common)

    def check(self, name: str) -> None:
        """Raise unless this tensor, which the model holds as floats, can be read right."""
        dtype = self.tensors[name].dtype
        if dtype in FLOATS:
            for scale in self.listing.scales.get(name, ()):
                raise ValueError(
                    f"{name} has the scale {scale} but is {dtype}, so the scale may or may "
                    "not have been applied. If it was, remove the scales from the checkpoint"
                )
        elif dtype == FP8:
            unlisted = scales.names_of(name, self.checkpoint.unlisted)
            where = f" from {self.checkpoint.entry}" if unlisted else ""
            wanted = unlisted[0] if unlisted else name + SCALE_SUFFIX
            raise ValueError(f"{name} is FP8, and its scale {wanted} is missing{where}")
        elif name not in self.quantized:
            refuse(f"{dtype} ({name})")

    def stacked(
        self,
        stacks: Sequence[Stack],
        parts: int,
        target: Format,
        device: torch.device | str = "cpu",
        observe: Observer | None = None,
    ) -> Weight:
        """In the experts layer's layout, with `parts` slots for each expert."""
        experts = sum(len(stack.slots) for stack in stacks) // parts
        weights = self.matrices(stacks, parts, target, device, observe)
        return stack_experts(weights, experts, parts, device)

    def matrices(
        self,
        stacks: Sequence[Stack],
        parts: int,
        target: Format,
        device: torch.device | str = "cpu",
        observe: Observer | None = None,
    ) -> Iterator[tuple[int, Weight]]:
        """Each with its slot. Floats become `target`, which the others must be in."""
        matrices = (m for stack in stacks if stack.slots for m in self._matrices(stack, device))
        return quantized(matrices, parts, target, observe)

    def float_matrices(self, stacks: Sequence[Stack]) -> list[Tensor]:
        """Of weights that are not quantised, in the order of their slots."""
        found = {slot: value for s in stacks for _, slot, value in self._matrices(s, "cpu")}
        return [cast(Tensor, found[slot]) for slot in sorted(found)]

    def _matrices(self, stack: Stack, device: torch.device | str) -> Iterator[Matrix]:
        name, stored = stack.name, self.tensors[stack.name]
        if name in self.quantized:
            for slot, value in self._noted(name).matrices(self.checkpoint.read, stack, device):
                if isinstance(value, Tensor):
                    self.requantized.add(name)
                yield Matrix(name, slot, value)
            return
        whole = self.checkpoint.read(name).view(stack.count, -1, stored.shape[-1])
        check_scaled(f"{name} in {stored.file}", whole)
        for index in sorted({index for index, _ in stack.slots}):
            for part, values in enumerate(stack.packing.split(whole[index].to(device))):
                if (index, part) in stack.slots:
                    yield Matrix(name, stack.slots[index, part], values)

    def floats(self, name: str) -> Tensor:
        """A tensor's values: as stored, or in float32 if it is quantised."""
        read = self.checkpoint.read
        return self._noted(name).floats(read) if name in self.quantized else read(name)

    def _noted(self, name: str) -> dialects.Quantized:
        if self.quantized[name].rounds(self.checkpoint.read):
            self.rescaled.add(name)
        return self.quantized[name]
