"""A checkpoint's weights, float or quantised, each read together with its scales."""

import re
from collections.abc import Callable, Iterator, Sequence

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
    "pre_quant_scale": "FP8 with smoothed activations",
    "weight_scale_2": "NVFP4",
    "weight_global_scale": "NVFP4",
    "weight_packed": "packed INT4 or FP4",
    "qweight": "INT4 (GPTQ or AWQ)",
}


class Weights:
    """`tensors` has each weight under its float name and shape, and no scales or the like.

    `requantized` names what was rounded again.
    """

    def __init__(
        self, checkpoint: Checkpoint, declared: Declared, known: Callable[[str], bool]
    ) -> None:
        """`known` says whether the model has a place for a tensor. Only those are checked."""
        self.checkpoint, self.declared = checkpoint, declared
        self.requantized: set[str] = set()
        found = checkpoint.tensors
        self.listing = listing = dialects.Listing(found, declared, known)
        companions = {c for n, named in listing.scales.items() for c in (*named, f"{n}_zero_point")}
        if listing.scales:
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
        self.quantized = dialects.find(listing)
        for name, weight in self.quantized.items():
            file, _, _, ours = found[weight.parts["data"].name]
            for part in weight.names:
                self.tensors.pop(part, None)
            ours &= name in weight.names
            self.tensors[name] = Stored(file, weight.format.title, weight.shape, ours)

    def _is_stale_scale(self, name: str, owners: tuple[str, ...]) -> bool:
        """Whether the index still lists the scale of a weight that has been expanded to floats."""
        weights = [self.tensors[owner] for owner in owners if owner in self.tensors]
        return "scale" in name and bool(weights) and all(w.dtype in FLOATS for w in weights)

    def format_of(self, name: str) -> Format | None:
        return self.quantized[name].format if name in self.quantized else None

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
        matrices = (m for stack in stacks if stack.slots for m in self._matrices(stack, device))
        experts = sum(len(stack.slots) for stack in stacks) // parts
        return stack_experts(quantized(matrices, parts, target, observe), experts, parts, device)

    def _matrices(self, stack: Stack, device: torch.device | str) -> Iterator[Matrix]:
        name, stored = stack.name, self.tensors[stack.name]
        if name in self.quantized:
            for slot, value in self.quantized[name].matrices(self.checkpoint.read, stack, device):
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
        return self.quantized[name].floats(read) if name in self.quantized else read(name)
