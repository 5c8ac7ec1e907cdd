"""A checkpoint as the state dict of the quantised model, read one weight at a time."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from moefp8.checkpoint.stored import Stack, Weights
from moefp8.checkpoint.weights import SCALE_SUFFIX
from moefp8.hf import compat
from moefp8.hf.layout import Leaf, Reading


class Lazy:
    """A tensor that is made when transformers asks for it, as a safetensors slice is."""

    def __init__(self, make: Callable[[], Tensor]) -> None:
        self._make = make

    def __getitem__(self, index: Any) -> Tensor:
        return self._make()[index]


class Supplier:
    def __init__(self, weights: Weights, reading: Reading, shares: Mapping[str, range]) -> None:
        """`shares` has this rank's experts, for the modules of which it takes only some."""
        self.weights, self.reading, self.shares = weights, reading, shares
        layout = reading.layout
        self.device_map: dict[str, Any] = {"": "cpu"}  # the quantiser sets it once it is known
        self.forms = {
            name: dataclasses.replace(form, experts=len(shares[name])) if name in shares else form
            for name, form in layout.forms.items()
        }
        self.linears = {  # the modules that become FP8Linear, with their weights' stored names
            layout.locate(name).module: name
            for name in reading.others
            if weights.is_fp8(name) and layout.takes_fp8_linear(layout.locate(name))
        }
        held = [(module, s.name) for (module, _), stacks in reading.stacks.items() for s in stacks]
        self.is_quantized = any(weights.is_quantized(name) for _, name in held)
        self.mxfp4 = {module for module, name in held if weights.is_mxfp4(name)}
        for module, name in held:
            if module in self.mxfp4 and not weights.is_mxfp4(name):
                raise ValueError(f"{name} is not MXFP4, as other weights of {module} are")

    def state(self) -> dict[str, Lazy]:
        """Quantised weights have their final names. The others keep theirs, for transformers."""
        state, linears = {}, set(self.linears.values())
        for name in self.reading.others:
            if name not in linears:
                state[name] = Lazy(functools.partial(self.weights.floats, name))
        for module, name in self.linears.items():
            make = functools.partial(self.weights.stacked, [Stack(name)], 1, "cpu")
            state |= _pair(f"{module}.weight", make, lambda tensor: tensor[0])
        for leaf in self.reading.stacks:
            state |= _pair(".".join(leaf), functools.partial(self._experts, leaf))
        for leaf in self.reading.small:
            state[".".join(leaf)] = Lazy(functools.partial(self._small, leaf))
        return state

    def _experts(self, leaf: Leaf) -> Sequence[Tensor]:
        stacks, parts = self.reading.stacks[leaf], self.forms[leaf[0]].parts(leaf[1])
        if (share := self.shares.get(leaf[0])) is not None:
            own = range(share.start * parts, share.stop * parts)
            stacks = [
                stack._replace(
                    slots={at: s - own.start for at, s in stack.slots.items() if s in own}
                )
                for stack in stacks
            ]
        device = compat.get_device(self.device_map, ".".join(leaf), valid_torch_device=True)
        return self.weights.stacked(stacks, parts, torch.device(device))

    def _small(self, leaf: Leaf) -> Tensor:
        tensor = self.reading.in_layer_order(leaf, self.weights.floats(self.reading.small[leaf]))
        per_expert = leaf[0] in self.shares and tensor.dim() > 1
        return tensor[list(self.shares[leaf[0]])] if per_expert else tensor


def _pair(
    key: str,
    make: Callable[[], Sequence[Tensor]],
    finish: Callable[[Tensor], Tensor] = lambda tensor: tensor,
) -> dict[str, Lazy]:
    """A weight and its scale are made together, and asked for one after the other."""
    names = (key, key + SCALE_SUFFIX)
    waiting: dict[str, Tensor] = {}

    def take(name: str) -> Tensor:
        if name not in waiting:
            waiting.update(zip(names, make(), strict=True))
        return finish(waiting.pop(name))

    return {name: Lazy(functools.partial(take, name)) for name in names}
