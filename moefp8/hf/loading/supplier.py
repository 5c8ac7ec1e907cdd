"""A checkpoint as the state dict of the quantised model, read one weight at a time."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from moefp8.checkpoint.stored import Weights
from moefp8.checkpoint.weights import Stack, stack_experts
from moefp8.core.formats import BLOCK_FP8, Format, Weight
from moefp8.hf import compat
from moefp8.hf.experts import WEIGHTS
from moefp8.hf.layout import Leaf, Reading


class Lazy:
    """A tensor that is made when transformers asks for it, as a safetensors slice is."""

    def __init__(self, make: Callable[[], Tensor]) -> None:
        self._make = make

    def __getitem__(self, index: Any) -> Tensor:
        return self._make()[index]


class Supplier:
    def __init__(
        self, weights: Weights, reading: Reading, shares: Mapping[str, range], floats: Format
    ) -> None:
        """`shares` has this rank's experts, for the modules of which it takes only some.

        Float experts become `floats`.
        """
        self.weights, self.reading, self.shares = weights, reading, shares
        layout = reading.layout
        self.device_map: dict[str, Any] = {"": "cpu"}  # the quantiser sets it once it is known
        self.forms = {
            name: dataclasses.replace(form, experts=len(shares[name])) if name in shares else form
            for name, form in layout.forms.items()
            if name not in reading.excluded
        }
        self.linears = {  # the modules that become FP8Linear, with their weights' stored names
            layout.locate(name).module: name
            for name in reading.others
            if weights.format_of(name) == BLOCK_FP8 and layout.takes_fp8_linear(layout.locate(name))
        }
        held = (stack.name for stacks in reading.stacks.values() for stack in stacks)
        self.is_quantized = any(name in weights.quantized for name in held)
        self.formats = reading.formats(weights, floats)

    def state(self, with_experts: bool = True) -> dict[str, Lazy]:
        """Experts and FP8 weights have their final names. The others are transformers' to name."""
        state, linears = {}, set(self.linears.values())
        for name in self.reading.others:
            if name not in linears:
                state[name] = Lazy(functools.partial(self.weights.floats, name))
        for module, name in self.linears.items():
            state |= _together(f"{module}.weight", BLOCK_FP8, functools.partial(self._linear, name))
        for leaf in self.reading.stacks if with_experts else ():
            make = functools.partial(self._experts, leaf)
            state |= _together(".".join(leaf), self.formats[leaf[0]], make)
        for leaf in self.reading.small:
            if leaf[0] in self.forms:
                state[".".join(leaf)] = Lazy(functools.partial(self._small, leaf))
        for module in (module for module, kept in self.reading.excluded.items() if kept):
            for name in self.reading.layout.forms[module].tensors:
                state[f"{module}.{name}"] = Lazy(functools.partial(self._excluded, module, name))
        return state

    def on_host(self, module: str) -> list[Weight]:
        """Its gate/up and down. Just one matrix at a time is on the device, to be converted."""
        form, own, weights = self.forms[module], self.formats[module], []
        for leaf in WEIGHTS:
            stacks, parts = self.reading.stacks[module, leaf], form.parts(leaf)
            matrices = self.weights.matrices(stacks, parts, own, self._device((module, leaf)))
            weights.append(stack_experts(matrices, form.experts, parts, "cpu"))
        return weights

    def _device(self, leaf: Leaf) -> torch.device:
        found = compat.get_device(self.device_map, ".".join(leaf), valid_torch_device=True)
        return torch.device(found)

    def final_names(self) -> list[str]:
        """Those of the experts' tensors, which no conversion may take for stored ones."""
        layout = self.reading.layout
        kept = (f"{m}.{name}" for m in self.reading.excluded for name in layout.forms[m].tensors)
        return [*layout.own_names, *kept]

    def _excluded(self, module: str, name: str) -> Tensor:
        form = self.reading.layout.forms[module]
        leaf = form.tensors[name].leaf
        if leaf in form.biases:
            return self.weights.floats(self.reading.small[module, leaf])
        matrices = self.weights.float_matrices(self.reading.excluded[module][leaf])
        return form.restore(name, torch.stack(matrices).view(form.leaf_shape(leaf))).contiguous()

    def _linear(self, name: str) -> Weight:
        return self.weights.stacked([Stack(name)], 1, BLOCK_FP8).at(0)

    def _experts(self, leaf: Leaf) -> Weight:
        stacks, parts = self.reading.stacks[leaf], self.forms[leaf[0]].parts(leaf[1])
        if (share := self.shares.get(leaf[0])) is not None:
            own = range(share.start * parts, share.stop * parts)
            stacks = [
                stack._replace(
                    slots={at: s - own.start for at, s in stack.slots.items() if s in own}
                )
                for stack in stacks
            ]
        return self.weights.stacked(stacks, parts, self.formats[leaf[0]], self._device(leaf))

    def _small(self, leaf: Leaf) -> Tensor:
        tensor = self.reading.in_layer_order(leaf, self.weights.floats(self.reading.small[leaf]))
        per_expert = leaf[0] in self.shares and tensor.dim() > 1
        return tensor[list(self.shares[leaf[0]])] if per_expert else tensor


def _together(key: str, own: Format, make: Callable[[], Weight]) -> dict[str, Lazy]:
    """A weight's tensors are made together, and asked for one after the other."""
    names = own.names(key)
    waiting: dict[str, Tensor] = {}

    def take(name: str) -> Tensor:
        if name not in waiting:
            waiting.update(zip(names, own.tensors(make()), strict=True))
        return waiting.pop(name)

    return {name: Lazy(functools.partial(take, name)) for name in names}
