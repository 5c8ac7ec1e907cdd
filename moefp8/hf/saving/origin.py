"""Writing a model back as the checkpoint that its 4-bit experts came from.

Such files have no common standard: each family has its own names, types and shapes. So the model
remembers those of its own.
"""

import functools
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from moefp8.checkpoint import dialects, scales
from moefp8.checkpoint.dialects import Quantized, Spelling
from moefp8.checkpoint.formats import Declared
from moefp8.checkpoint.reader import DTYPES, Stored
from moefp8.checkpoint.stored import Weights
from moefp8.checkpoint.weights import Stack
from moefp8.checkpoint.writer import Entry
from moefp8.core.checks import FP8
from moefp8.core.constants import blocks
from moefp8.core.formats import BLOCK_FP8, FP8Tensor, Weight
from moefp8.core.formats.fp8 import dequantize
from moefp8.hf import compat
from moefp8.hf.layout import ModelLayout, Reading
from moefp8.hf.saving.checks import Formats, State, formats_of, weight_at
from moefp8.hf.saving.unloaded import Unloaded

_KEPT = "_moefp8_origin"


class Plain(NamedTuple):
    """The model's tensor `key`, which its file holds unquantised."""

    key: str
    stored: Spelling
    order: Tensor | None = None  # of the columns of a bias that was interleaved

    @property
    def size(self) -> int:
        return self.stored.size

    def fits(self, state: State, formats: Formats) -> bool:
        return self.key not in formats

    def tensors(self, state: State) -> dict[str, Tensor]:
        value = state[self.key].detach().cpu()
        value = value.clone() if self.order is None else value[..., self.order]
        stored = value.to(DTYPES[self.stored.dtype])
        return {self.stored.name: stored if stored.to(value.dtype).equal(value) else value}


class Coded(NamedTuple):
    """Some of the model's weight `key`, which its file holds quantised."""

    key: str
    stored: Quantized
    stack: Stack | None = None  # of experts' weights
    rows: int = 0  # of each of the stack's weights
    expanded_by: Tensor | None = None  # the scales of an FP8 weight that the model holds as floats

    @property
    def size(self) -> int:
        return self.stored.parts["data"].size

    def fits(self, state: State, formats: Formats) -> bool:
        own = self.stored.format if self.expanded_by is None else None
        same_shape = self.stack is not None or state[self.key].shape == self.stored.shape
        return formats.get(self.key) == own and same_shape

    def tensors(self, state: State) -> dict[str, Tensor]:
        if self.expanded_by is None:
            return self.stored.write(
                self._restacked(weight_at(state, self.key, self.stored.format))
            )
        value, scale = state[self.key].detach().cpu(), self.expanded_by
        steps = dequantize(torch.ones(value.shape, device="cpu").to(FP8), scale)
        data = (value.float() / steps).to(FP8)
        if not dequantize(data, scale).to(value.dtype).equal(value):  # it has been changed since
            return {self.stored.name: value}
        return self.stored.write(FP8Tensor(data, scale))

    def _restacked(self, whole: Weight) -> Weight:
        """The rows of a layer's weight that the stored tensors held, in their order."""
        own, stack = whole.format, self.stack
        if stack is None:
            return own.record(*(tensor.cpu() for tensor in own.tensors(whole)))
        stored = own.empty(
            (stack.count, stack.packing.parts * self.rows, own.shape(whole)[-1]), "cpu"
        )
        for target, tensor in zip(own.tensors(stored), own.tensors(whole), strict=True):
            matrices = tensor.view(-1, self.rows, *tensor.shape[2:])
            for (index, part), slot in stack.slots.items():
                stack.packing.rows(target[index], part).copy_(matrices[slot])
        return stored


class Record:
    """What the pickles of version 0.2 hold in place of those two."""

    def __new__(cls, key: str, data: Spelling, scale: Spelling | None, *rest: Any) -> Any:
        stack, rows, order, expanded_by = rest
        if scale is None:
            return Plain(key, data, order)
        headers = {
            name: Stored(Path(), dtype, shape, False) for name, dtype, shape in (data, scale)
        }
        (stored,) = dialects.find(dialects.Listing(headers, Declared(), scale.name.__ne__)).values()
        return Coded(key, stored, stack, rows, expanded_by)


class Origin(NamedTuple):
    settings: dict[str, Any]  # config.json
    records: list[Plain | Coded]
    unloaded: Unloaded | None = None  # only in the pickles of version 0.2

    def covers(self, layout: ModelLayout, state: State, formats: Formats) -> bool:
        """Whether the model still has the tensors that it was loaded with."""
        keys = {record.key for record in self.records}
        keys |= {name for key in keys & formats.keys() for name in formats[key].names(key)}
        return state.keys() <= keys | compat.ties(layout.skeleton).keys() and all(
            record.key in state and record.fits(state, formats) for record in self.records
        )

    def entries(self, state: State) -> list[Entry]:
        return [
            Entry(record.size, functools.partial(record.tensors, state))
            for record in sorted(self.records, key=lambda r: compat.natural_order(r.stored.name))
        ]


def recall(model: nn.Module) -> Origin | None:
    return vars(model).get(_KEPT)


def remember(
    model: nn.Module, weights: Weights, reading: Reading, settings: dict[str, Any] | None
) -> None:
    """Does nothing if loading changed a tensor beyond recall. Saving then uses our own format."""
    layout, formats, spelt = reading.layout, formats_of(model), weights.listing.spelt
    records: list[Plain | Coded] = []
    for (module, leaf), stacks in reading.stacks.items():
        rows = layout.forms[module].matrix_shape(leaf)[0]
        for stack in stacks:
            if weights.format_of(stack.name) in (None, BLOCK_FP8) or stack.apart:
                return
            records.append(Coded(f"{module}.{leaf}", weights.quantized[stack.name], stack, rows))
    for small, name in reading.small.items():
        columns = torch.arange(weights.tensors[name].shape[-1], device="cpu")
        order = reading.in_layer_order(small, columns[None])[0].argsort()
        records.append(Plain(".".join(small), spelt(name), order))
    for name in filter(layout.knows, reading.others):
        place, stored = layout.locate(name), weights.quantized.get(name)
        if place.pattern:
            return
        if stored is None:
            records.append(Plain(place.key, spelt(name)))
            continue
        scale = stored.parts["scale"]
        if stored.format != BLOCK_FP8 or scale.shape != tuple(map(blocks, stored.shape)):
            return
        record = Coded(place.key, stored)
        if place.key not in formats:
            values = scales.decode(scale.name, weights.checkpoint.read(scale.name))
            record = record._replace(expanded_by=values)
        records.append(record)
    if settings:
        vars(model)[_KEPT] = Origin(settings, records)
