"""Writing a model back as the MXFP4 checkpoint that it came from.

Such files have no common standard: each family has its own names, types and shapes. So the model
remembers those of its own.
"""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from moefp8.checkpoint import scales
from moefp8.checkpoint.stored import DTYPES, Stack, Weights
from moefp8.checkpoint.weights import SCALE_SUFFIX
from moefp8.checkpoint.writer import Entry
from moefp8.core.checks import FP8
from moefp8.core.constants import blocks
from moefp8.core.formats.fp8 import dequantize
from moefp8.hf import compat
from moefp8.hf.layout import ModelLayout, Reading
from moefp8.hf.saving.unloaded import Unloaded
from moefp8.hf.source import Source

_KEPT = "_moefp8_origin"


class Spelling(NamedTuple):
    """A tensor as its file had it."""

    name: str
    dtype: str
    shape: tuple[int, ...]


class Record(NamedTuple):
    """How to write some of the model's tensor `key`."""

    key: str
    data: Spelling
    scale: Spelling | None = None
    stack: Stack | None = None  # of experts' weights
    rows: int = 0  # of each of the stack's weights
    order: Tensor | None = None  # of the columns of a bias that was interleaved
    expanded_by: Tensor | None = None  # the scales of an FP8 weight that the model holds as floats


def _size(tensor: Spelling) -> int:
    return torch.Size(tensor.shape).numel() * DTYPES.get(tensor.dtype, torch.float32).itemsize


class Origin(NamedTuple):
    settings: dict[str, Any]  # config.json
    records: list[Record]
    unloaded: Unloaded | None = None  # only in the pickles of version 0.2

    def covers(self, layout: ModelLayout, state: Mapping[str, Tensor]) -> bool:
        """Whether the model still has the tensors that it was loaded with."""
        keys = {record.key for record in self.records}
        keys |= {key + SCALE_SUFFIX for key in keys} | compat.ties(layout.skeleton).keys()
        return state.keys() <= keys and all(
            record.key in state
            and (state[record.key].dtype == torch.uint8) == (record.stack is not None)
            and (
                record.stack or record.scale is None or state[record.key].shape == record.data.shape
            )
            and (record.scale is not None or state[record.key].dtype != FP8)
            for record in self.records
        )

    def entries(self, state: Mapping[str, Tensor]) -> list[Entry]:
        return [
            Entry(_size(record.data), functools.partial(_tensors, record, state))
            for record in sorted(self.records, key=lambda r: compat.natural_order(r.data.name))
        ]


def recall(model: nn.Module) -> Origin | None:
    return vars(model).get(_KEPT)


def remember(model: nn.Module, weights: Weights, reading: Reading, source: Source) -> None:
    """Does nothing if loading changed a tensor beyond recall. Saving then uses our own format."""
    layout, modules = reading.layout, dict(model.named_modules())

    def spelt(name: str) -> Spelling:
        stored = weights.checkpoint.tensors[name]
        return Spelling(name, stored.dtype, stored.shape)

    records = []
    for (module, leaf), stacks in reading.stacks.items():
        rows = layout.forms[module].matrix_shape(leaf)[0]
        for stack in stacks:
            if not weights.is_mxfp4(stack.name) or stack.apart:
                return
            names = weights.code_names[stack.name], weights.scale_names[stack.name]
            data, scale = map(spelt, names)
            records.append(Record(f"{module}.{leaf}", data, scale, weights.by_rows(stack), rows))
    for small, name in reading.small.items():
        columns = torch.arange(weights.tensors[name].shape[-1], device="cpu")
        order = reading.in_layer_order(small, columns[None])[0].argsort()
        records.append(Record(".".join(small), spelt(name), order=order))
    for name in filter(layout.knows, reading.others):
        place = layout.locate(name)
        if place.pattern or weights.is_mxfp4(name):
            return
        record = Record(place.key, spelt(name))
        if weights.is_fp8(name):
            scale = spelt(weights.scale_names[name])
            if scale.shape != tuple(map(blocks, record.data.shape)):
                return
            record = record._replace(scale=scale)
            if not hasattr(modules[place.module], f"weight{SCALE_SUFFIX}"):
                values = scales.decode(scale.name, weights.checkpoint.read(scale.name))
                record = record._replace(expanded_by=values)
        records.append(record)
    if quantization := source.settings.get("quantization_config") or source.quantization():
        settings = source.settings | {"quantization_config": quantization}
        vars(model)[_KEPT] = Origin(settings, records)


def _tensors(record: Record, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    name, value = record.data.name, state[record.key].detach()
    if record.scale is None:
        value = value.cpu().clone() if record.order is None else value.cpu()[..., record.order]
        stored = value.to(DTYPES[record.data.dtype])
        return {name: stored if stored.to(value.dtype).equal(value) else value}
    if record.stack is not None:
        codes, exponents = (
            _restacked(record, t) for t in (value, state[record.key + SCALE_SUFFIX])
        )
        data = codes.view(DTYPES[record.data.dtype]).view(record.data.shape)
        scale = scales.decode(record.scale.name, exponents)
    elif record.expanded_by is None:
        data, scale = value, state[record.key + SCALE_SUFFIX].detach().cpu()
    else:
        value, scale = value.cpu(), record.expanded_by
        steps = dequantize(torch.ones(value.shape, device="cpu").to(FP8), scale)
        data = (value.float() / steps).to(FP8)
        if not dequantize(data, scale).to(value.dtype).equal(value):  # it has been changed since
            return {name: value}
    scale = scales.encode(scale, DTYPES[record.scale.dtype])
    return {name: data, record.scale.name: scale.view(record.scale.shape)}


def _restacked(record: Record, whole: Tensor) -> Tensor:
    """The rows of a layer's codes or scales that one stored tensor held, in its order."""
    stack: Any = record.stack
    matrices = whole.detach().view(-1, record.rows, whole.shape[-1])
    shape = (stack.count, stack.packing.parts * record.rows, whole.shape[-1])
    stored = torch.empty(shape, dtype=torch.uint8, device="cpu")
    for (index, part), slot in stack.slots.items():
        stack.packing.split(stored[index])[part].copy_(matrices[slot])
    return stored
