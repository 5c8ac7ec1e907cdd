"""`convert`: a float checkpoint to an FP8 one, a shard at a time."""

import dataclasses
import functools
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm

from moefp8.checkpoint import formats, partial, reader, writer
from moefp8.checkpoint.weights import SCALE_SUFFIX, Weights, relative_error, stack_experts
from moefp8.checkpoint.writer import Contents, Entry
from moefp8.hf.compat import dot_natural_key
from moefp8.hf.layout import Layout
from moefp8.hf.source import Source, skeleton
from moefp8.reference import Pair

SHARD_BYTES = 300_000_000  # a shard is built in memory, and with heap gaps takes twice this
_MIB = 1 << 20
_ITEM_SIZES = {"F64": 8, "I64": 8, "F32": 4, "I32": 4}


@dataclasses.dataclass(frozen=True)
class Conversion:
    """What `convert` did."""

    destination: Path
    source_bytes: int
    converted_bytes: int
    worst_error: float  # the norm of a matrix's rounding error over its own norm
    worst_tensor: str
    resumed_shards: int
    private: str | None  # why only moefp8 is known to read the result

    def __str__(self) -> str:
        lines = [
            f"Wrote {self.destination}",
            f"Weights: {self.source_bytes / _MIB:,.1f} MiB -> {self.converted_bytes / _MIB:,.1f} "
            f"MiB ({self.converted_bytes / self.source_bytes:.1%})",
            f"Worst weight error: {self.worst_error:.2%}, in {self.worst_tensor}",
        ]
        if self.resumed_shards:
            lines.append(f"Resumed an earlier run, which had written {self.resumed_shards} shards")
        if self.private:
            lines.append(f"Only moefp8 is known to read this checkpoint, because {self.private}")
        return "\n".join(lines)


def convert(
    name_or_folder: str | os.PathLike[str],
    destination: str | os.PathLike[str],
    *,
    linears: bool = False,
    verbose: bool = True,
    shard_bytes: int = SHARD_BYTES,
    **download_options: Any,
) -> Conversion:
    """Write a BF16, FP16 or FP32 checkpoint again, with its experts in block-scaled FP8.

    `linears` also quantises the other linear layers whose sizes are multiples of 128, but no
    router and not the output head. `verbose` shows progress and prints the result.
    `download_options` are those of transformers, such as `revision` and `token`.
    """
    source, destination = Source(name_or_folder, download_options), Path(destination).expanduser()
    for option in download_options:
        raise TypeError(f"convert has no option {option}")
    partial.check_destination(destination, source.folder)
    if quantization := source.quantization():
        formats.granularities(quantization)
    layout = Layout(skeleton(source.config()[0]))
    weights = None if quantization else Weights(source.checkpoint(), formats.ANY)
    if weights is None or any(map(weights.is_fp8, weights.names)):
        raise ValueError(f"{source.name} is FP8 already: load it with moefp8.from_pretrained")
    plan = _Plan(weights, layout, linears)
    shards, files = plan.contents.shards(shard_bytes), weights.checkpoint.files
    job = {
        "format": reader.VERSION,
        "source": [[str(f.resolve()), f.stat().st_size, f.stat().st_mtime_ns] for f in files],
        "config": repr(source.settings),
        "options": [linears, shard_bytes],
        "shards": [[name, len(entries)] for name, entries in shards.items()],
    }
    sizes = {name: sum(entry.size for entry in entries) for name, entries in shards.items()}

    with partial.working_folder(destination, job) as journal:
        resumed, folder = len(journal.done), journal.folder
        total, written = sum(sizes.values()), sum(sizes[name] for name in journal.done)
        with tqdm(
            desc="Converting",
            total=total,
            initial=written,
            unit="B",
            unit_scale=True,
            disable=not verbose,
        ) as bar:
            for name in [name for name in shards if name not in journal.done]:
                plan.worst = (0.0, "")
                writer.write_shard(folder / name, _counted(shards[name], bar))
                journal.record(name, worst=plan.worst)
        for file in source.side_files():
            _carry(file, folder / file.name)
        plan.contents.write_notice(folder)
        plan.contents.write_index(folder, list(shards))
        config = source.settings | {"quantization_config": plan.contents.quantization_config()}
        writer.write_json(folder / reader.CONFIG, config)  # last: no loader starts without it

    error, tensor = max(tuple(notes["worst"]) for notes in journal.done.values())
    before = sum(file.stat().st_size for file in files)
    after = sum(notes["bytes"] for notes in journal.done.values())
    result = Conversion(destination, before, after, error, tensor, resumed, plan.contents.private)
    if verbose:
        print(result)
    return result


def _counted(entries: list[Entry], bar: tqdm) -> Iterator[Entry]:
    for entry in entries:
        yield entry
        bar.update(entry.size)


def _carry(file: Path, copy: Path) -> None:
    data = file.read_bytes()
    if file.suffix == ".json":  # transformers reads only UTF-8 with no byte-order mark
        data = data.decode(json.detect_encoding(data)).encode()
    copy.write_bytes(data)


class _Plan:
    """What becomes of each tensor of the source. `worst` is the largest error since its reset."""

    def __init__(self, weights: Weights, layout: Layout, linears: bool) -> None:
        self.weights, self.layout = weights, layout
        self.worst = (0.0, "")
        self.contents = Contents()
        stored = weights.checkpoint.tensors
        layout.group_experts(stored)
        layout.check_complete(stored)
        kept, quantized = {}, []
        for name in sorted(stored, key=dot_natural_key):
            place, count = layout.locate(name), torch.Size(stored[name].shape).numel()
            if layout.is_expert_weight(place) or (linears and layout.worth_quantizing(place)):
                entry = Entry(count, functools.partial(self._quantized, name))
                quantized.append(name)
            else:
                size = count * _ITEM_SIZES.get(stored[name].dtype, 2)
                entry = Entry(size, functools.partial(self._kept, name))
                kept[name] = len(stored[name].shape)
            self.contents.entries.append(entry)
        self.contents.float_linears = layout.float_linears(kept)
        self.contents.private = layout.private_reason(quantized)

    def _kept(self, name: str) -> dict[str, Tensor]:
        place, tensor = self.layout.locate(name), self.weights.checkpoint.read(name)
        if form := self.layout.forms.get(place.module):
            return {place.key: form.bias(place.leaf, tensor)}
        return {name: tensor}

    def _quantized(self, name: str) -> dict[str, Tensor]:
        def observe(exact: Tensor, rounded: Pair) -> None:
            self.worst = max(self.worst, (relative_error(exact, rounded), name))

        place, stored = self.layout.locate(name), self.weights.checkpoint.tensors[name]
        if len(stored.shape) == 2:  # blocks are square, so a transposed matrix can stay so
            ((data, scale),) = self.weights.matrices(name, observe=observe)
            return {name: data, name + SCALE_SUFFIX: scale}
        packing = self.layout.packing(place, stored)
        pieces = self.weights.matrices(name, packing, observe=observe)
        data, scale = stack_experts(pieces, stored.shape[0], packing.parts, "cpu")
        return {place.key: data, place.key + SCALE_SUFFIX: scale}
