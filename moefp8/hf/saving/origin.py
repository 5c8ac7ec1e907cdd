"""Writing a model back as the checkpoint of four bits that it came from.

Each tool and family has its own names, types and shapes. So the model remembers those of its
files, and the small tensors that it has no use for.
"""

import collections
import functools
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from moefp8.checkpoint import dialects, scales
from moefp8.checkpoint.dialects import Quantized, Spelling
from moefp8.checkpoint.dialects.base import Kept
from moefp8.checkpoint.formats import Declared
from moefp8.checkpoint.reader import DTYPES, OWN_INDEX, Stored
from moefp8.checkpoint.stored import Weights
from moefp8.checkpoint.weights import Stack
from moefp8.checkpoint.writer import Entry
from moefp8.core.formats import Format, Weight
from moefp8.hf import compat
from moefp8.hf.layout import ModelLayout, Reading
from moefp8.hf.saving import unloaded
from moefp8.hf.saving.checks import Formats, State, formats_of
from moefp8.hf.saving.unloaded import Unloaded
from moefp8.hf.source import Source
from moefp8.offload.spread import Spread

_KEPT = "_moefp8_origin"


class Plain(NamedTuple):
    """The model's tensor `key`, which its file holds unquantised."""

    key: str
    stored: Spelling
    order: Tensor | None = None  # of the columns of a bias that was interleaved

    def fits(self, state: State, formats: Formats) -> bool:
        return self.key not in formats

    def tensors(self, state: State) -> dict[str, Tensor]:
        value = state[self.key].detach().cpu()
        value = value.clone() if self.order is None else value[..., self.order]
        stored = value.to(DTYPES[self.stored.dtype])
        return {self.stored.name: stored if stored.to(value.dtype).equal(value) else value}


class Expanded(NamedTuple):
    """The model's floats `key`, which its file holds quantised."""

    key: str
    stored: Quantized
    kept: Kept  # all but the codes, as bytes, since `pickle.loads` cannot rebuild FP8

    def fits(self, state: State, formats: Formats) -> bool:
        return self.key not in formats and state[self.key].shape == self.stored.shape

    def tensors(self, state: State) -> dict[str, Tensor]:
        parts = (part for part in self.stored.parts.values() if part.name in self.kept)
        kept = {part.name: part.holding(self.kept[part.name]) for part in parts}
        return self.stored.recoded(state[self.key].detach(), kept)


class Coded(NamedTuple):
    """Some matrices of the model's quantised weight `key`."""

    key: str
    stored: Quantized
    stack: Stack
    rows: int  # of each
    kept: Mapping[str, Tensor] = {}

    def fits(self, state: State, formats: Formats) -> bool:
        own = self.stored.format
        k = self.stored.shape[-2 if self.stored.turned or self.stack.packing.transposed else -1]
        return formats.get(self.key) == own and state[self.key].shape[-1] * own.codes_per_byte == k

    def tensors(self, state: State) -> dict[str, Tensor]:
        matrix = functools.partial(matrix_at, state, self.key, self.stored.format, self.rows)
        return self.stored.written(self.stack, matrix, self.kept)


def matrix_at(state: State, key: str, own: Format, rows: int, slot: int) -> Weight:
    """A linear layer's weight, or the one in this slot of an experts layer's."""
    weight = own.record(*(state[name].detach() for name in own.names(key)))
    if weight.data.dim() == 2:
        return weight
    expert, part = divmod(slot, parts := weight.data.shape[1] // rows)
    return weight.at(expert).split(parts, 0)[part]


class Record:
    """What the pickles of version 0.2 hold in place of those three."""

    def __new__(cls, key: str, data: Spelling, scale: Spelling | None, *rest: Any) -> Any:
        stack, rows, order, expanded_by = rest
        if scale is None:
            return Plain(key, data, order)
        headers = {
            name: Stored(Path(), dtype, shape, False) for name, dtype, shape in (data, scale)
        }
        listing = dialects.Listing(headers, Declared(), lambda name: name != scale.name)
        (stored,) = dialects.find(listing).values()
        if expanded_by is not None:
            kept = scales.encode(expanded_by, DTYPES[scale.dtype]).view(torch.uint8)
            return Expanded(key, stored, {scale.name: kept})
        if stack is None:
            return Coded(key, stored, stored.whole, stored.shape[0])
        return Coded(key, stored, stack, rows)


class Origin(NamedTuple):
    settings: dict[str, Any]  # config.json
    records: list[Plain | Expanded | Coded]
    unloaded: Unloaded | None = None  # only in the pickles of version 0.2
    converted: Collection[str] = ()  # keys that transformers makes of the records' tensors
    unused: Mapping[str, Tensor] = {}  # scales of activations, which other loaders need
    files: Mapping[str, Any] = {}  # the settings that stood beside config.json

    def entries(
        self, model: nn.Module, layout: ModelLayout, state: State, formats: Formats
    ) -> list[Entry] | None:
        """None unless the model still has the tensors that it was loaded with."""
        made = {key: state[key] for key in self.converted if key in state}
        state = {key: tensor for key, tensor in state.items() if key not in made}
        state |= compat.revert_conversions(layout.skeleton, model, made) if made else {}
        keys = {record.key for record in self.records}
        for pair in compat.ties(layout.skeleton).items():  # the files need hold only one of two
            if keys.intersection(pair) and is_shared(state, *pair):
                keys.update(pair)
        keys |= {name for key in keys & formats.keys() for name in formats[key].names(key)}
        if state.keys() - keys or not all(
            record.key in state and record.fits(state, formats) for record in self.records
        ):
            return None
        rows: dict[str, int] = collections.Counter()
        for record in self.records:
            if isinstance(record, Coded):
                rows[record.key] += record.rows * len(record.stack.slots)
        if any(count != state[key].shape[:-1].numel() for key, count in rows.items()):
            return None
        return [Entry(0, dict(self.unused).copy)] + [
            Entry(record.stored.size, functools.partial(record.tensors, state))
            for record in sorted(self.records, key=lambda r: compat.natural_order(r.stored.name))
        ]


def is_shared(state: State, key: str, other: str) -> bool:
    """Whether two tensors that the config ties are still one. Floats may be copies of one."""
    a, b = state.get(key), state.get(other)
    if a is None or b is None or isinstance(a, Spread) or isinstance(b, Spread):
        return a is b
    return a.data_ptr() == b.data_ptr() or (a.itemsize > 1 and a.equal(b.to(a.device)))


def recall(model: nn.Module) -> Origin | None:
    return vars(model).get(_KEPT)


def forget(model: nn.Module) -> None:
    vars(model).pop(_KEPT, None)


def remember(model: nn.Module, weights: Weights, reading: Reading, source: Source) -> None:
    """Does nothing if loading changed a tensor beyond recall. Saving then starts afresh."""
    layout, formats, read = reading.layout, formats_of(model), weights.checkpoint.read
    ours = reading.own or weights.checkpoint.entry.name == OWN_INDEX  # which a fresh start repeats
    if weights.requantized or ours or not source.quantization():
        return
    records: list[Plain | Expanded | Coded] = []
    for (module, leaf), stacks in reading.stacks.items():
        rows = layout.forms[module].matrix_shape(leaf)[0]
        for stack in stacks:
            if (stored := weights.quantized.get(stack.name)) is None:
                return
            records.append(Coded(f"{module}.{leaf}", stored, stack, rows, stored.to_keep(read)))
    floats = [s.name for kept in reading.excluded.values() for each in kept.values() for s in each]
    for small, name in reading.small.items():
        if small[0] in reading.excluded:
            floats.append(name)
            continue
        columns = torch.arange(weights.tensors[name].shape[-1], device="cpu")
        order = reading.in_layer_order(small, columns[None])[0].argsort()
        records.append(Plain(".".join(small), weights.listing.spelt(name), order))
    converted = set()
    for name in filter(layout.knows, (*reading.others, *floats)):
        place, stored = layout.locate(name), weights.quantized.get(name)
        if place.slot is not None:  # no conversion of transformers' would give it back
            return
        key = name if place.pattern else place.key
        if place.pattern:
            converted |= {*layout.conversions.targets(place.key, place.pattern)}
        if stored is None:
            records.append(Plain(key, weights.listing.spelt(name)))
        elif key in formats:
            records.append(Coded(key, stored, stored.whole, stored.shape[0]))
        else:
            rest = stored.names - {stored.parts["data"].name}
            kept = {part: read(part).flatten().view(torch.uint8) for part in rest}
            records.append(Expanded(key, stored, kept))
    left = unloaded.recall(model)
    dropped = weights.checkpoint.tensors.keys() & (left.dropped if left else ())
    unused = {name: read(name) for name in dropped if name.endswith(scales.UNUSED)}
    files = source.quantization_files()
    vars(model)[_KEPT] = Origin(source.settings, records, None, converted, unused, files)
