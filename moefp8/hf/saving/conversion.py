"""`convert`: a float checkpoint to a quantised one, a shard at a time."""

import collections
import dataclasses
import functools
import json
import os
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm

from moefp8.checkpoint import partial, reader, writer
from moefp8.checkpoint.dialects import Quantized
from moefp8.checkpoint.reader import DTYPES
from moefp8.checkpoint.stored import Weights
from moefp8.checkpoint.weights import Stack, relative_error
from moefp8.checkpoint.writer import Contents, Entry, Private
from moefp8.core.formats import Format, Weight, format_named
from moefp8.hf import compat
from moefp8.hf.experts import WEIGHTS, exclusion
from moefp8.hf.layout import Leaf, Reading
from moefp8.hf.saving import unloaded
from moefp8.hf.saving.output import Output
from moefp8.hf.source import Source, open_floats
from moefp8.hf.source.architecture import without_quantization

SHARD_BYTES = 300_000_000  # a shard is built in memory, and with heap gaps takes twice this
_MIB = 1 << 20
Outputs = list[tuple[Quantized, Stack]]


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
    vllm: bool = False  # whether it has the layout that vLLM takes, though it is private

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
            lines.append(str(Private(self.private, self.vllm)))
        return "\n".join(lines)


def convert(
    name_or_folder: str | os.PathLike[str],
    destination: str | os.PathLike[str],
    format: str = "fp8",
    exclude: Iterable[str] = (),
    *,
    linears: bool = False,
    verbose: bool = True,
    shard_bytes: int | str = SHARD_BYTES,
    **download_options: Any,
) -> Conversion:
    """Write a BF16, FP16 or FP32 checkpoint again, with its experts in `format`.

    The experts modules that match a glob pattern in `exclude` stay as they are.
    `linears` also puts the other linear layers whose sizes are multiples of 128 in FP8, but no
    router and not the output head. `verbose` shows progress and prints the result.
    `download_options` are those of transformers, such as `revision` and `token`.
    """
    source, destination = Source(name_or_folder, download_options), Path(destination).expanduser()
    for option in download_options:
        raise TypeError(f"convert has no option {option}")
    target = format_named(format)
    shard_bytes = writer.shard_limit("shard_bytes", shard_bytes)
    partial.check_destination(destination, source.files.folder)
    if source.adapter and source.adapter.files is not source.files:
        raise ValueError(
            f"{source.name} is an adapter. Convert its base model, {source.files.name}, and load "
            "the adapter on that, or merge the two first"
        )
    if source.adapter:
        warnings.warn(f"the adapter in {source.files.folder} is not applied", stacklevel=2)
    if (opened := open_floats(source, target, exclusion.patterns(exclude))) is None:
        kind = " and ".join(sorted(own.title for own in source.expected().experts)) or "quantised"
        raise ValueError(f"{source.name} is {kind} already: load it with moefp8.from_pretrained")
    weights, reading = opened.weights, opened.reading
    plan = _Plan(weights, reading, target, linears)
    shards, files = plan.contents.shards(shard_bytes), weights.checkpoint.files
    job = {
        "format": reader.VERSION,
        "source": [[str(f.resolve()), f.stat().st_size, f.stat().st_mtime_ns] for f in files],
        "config": repr(source.settings),
        "options": [linears, shard_bytes, target.name, list(reading.excluded)],
        "shards": [[name, len(entries)] for name, entries in shards.items()],
    }
    checkpoint = weights.checkpoint
    unread = unloaded.beyond(reading.layout, {*checkpoint.absent, *checkpoint.unlisted})
    unloaded.warn_of(unread, f"they are not where {checkpoint.entry} would have them")
    unloaded.warn_of_files(source.folder, checkpoint.strays())

    with partial.working_folder(destination, job) as journal:
        resumed = len(journal.done)
        if not journal.finished:
            _write_shards(plan, shards, journal, verbose)
            _write_the_rest(plan, list(shards), source, journal.folder)

    error, tensor = max(tuple(notes["worst"]) for notes in journal.done.values())
    before = sum(file.stat().st_size for file in files)
    after = sum(notes["bytes"] for notes in journal.done.values())
    private, vllm = plan.contents.private or (None, False)
    result = Conversion(destination, before, after, error, tensor, resumed, private, vllm)
    if verbose:
        print(result)
    return result


def _write_shards(
    plan: "_Plan", shards: dict[str, list[Entry]], journal: partial.Journal, verbose: bool
) -> None:
    sizes = {name: sum(entry.size for entry in entries) for name, entries in shards.items()}
    with tqdm(
        desc="Converting",
        total=sum(sizes.values()),
        initial=sum(sizes[name] for name in journal.done),
        unit="B",
        unit_scale=True,
        disable=not verbose,
    ) as bar:
        for name in [name for name in shards if name not in journal.done]:
            plan.worst = (0.0, "")
            writer.write_shard(journal.folder / name, _counted(shards[name], bar))
            journal.record(name, worst=plan.worst)


def _write_the_rest(plan: "_Plan", shards: list[str], source: Source, folder: Path) -> None:
    for file in source.side_files():
        _carry(file, folder / file.relative_to(source.files.folder))
    plan.contents.write_notice(folder, folder)
    plan.contents.write_index(folder, shards)
    config = without_quantization(source.settings)
    plan.output.describe(config, plan.float_linears, plan.kept)
    writer.write_json(folder / reader.CONFIG, config)  # last: no loader starts without it


def _counted(entries: list[Entry], bar: tqdm) -> Iterator[Entry]:
    for entry in entries:
        yield entry
        bar.update(entry.size)


def _carry(file: Path, copy: Path) -> None:
    data = file.read_bytes()
    if file.suffix == ".json":  # transformers reads only UTF-8 with no byte-order mark
        data = data.decode(json.detect_encoding(data), "surrogateescape").encode(
            errors="surrogateescape"
        )
    copy.parent.mkdir(parents=True, exist_ok=True)
    writer.replace_file(copy, data)


def _batches(
    sources: list[Stack], outputs: Outputs, parts: int
) -> list[tuple[list[Stack], Outputs]]:
    """What is quantised together: each expert's gate and up, or all that a fused tensor holds."""
    apart = all(stack.count == 1 for stack in sources)
    batches: dict[int, tuple[list[Stack], Outputs]] = collections.defaultdict(lambda: ([], []))
    for stack in sources if outputs else ():
        batches[min(stack.slots.values()) // parts * apart][0].append(stack)
    for weight, stack in outputs:
        batches[min(stack.slots.values()) // parts * apart][1].append((weight, stack))
    return list(batches.values())


class _Plan:
    """What becomes of each tensor of the source. `worst` is the largest error since its reset."""

    def __init__(self, weights: Weights, reading: Reading, target: Format, linears: bool) -> None:
        self.weights, self.reading, self.target = weights, reading, target
        self.worst = (0.0, "")
        layout, stored = reading.layout, weights.checkpoint.tensors
        dense = [n for n in reading.others if linears and layout.worth_quantizing(layout.locate(n))]
        self.output = Output(reading, reading.formats(weights, target), dense)
        entries: dict[str, Entry] = {}

        def add(name: str, size: float, produce: Any, *arguments: Any) -> None:
            entries[name] = Entry(int(size), functools.partial(produce, *arguments))

        def count(*names: str) -> int:
            return sum(torch.Size(stored[name].shape).numel() for name in names)

        for leaf, stacks in reading.stacks.items():
            parts = layout.forms[leaf[0]].parts(leaf[1])
            if leaf not in self.output.experts:
                size = count(*(stack.name for stack in stacks)) / target.codes_per_byte
                add(stacks[0].name, size, self._fused, leaf)
            for sources, outputs in _batches(stacks, self.output.experts.get(leaf, []), parts):
                size = sum(weight.size for weight, _ in outputs)
                add(sources[0].name, size, self._spelt, sources, outputs, parts)
        for name, weight in self.output.linears.items():
            add(name, weight.size, self._spelt, [Stack(name)], [(weight, weight.whole)], 1)
        for leaf, name in reading.small.items():
            if leaf[0] not in reading.excluded and (leaf[0], WEIGHTS[0]) not in self.output.experts:
                add(name, count(name), self._small, leaf)
        done = {*entries, *(stack.name for stacks in reading.stacks.values() for stack in stacks)}
        self.kept = {}  # the floats that stay, with their ranks
        for name in stored.keys() - done:
            itemsize = DTYPES.get(stored[name].dtype, torch.float32).itemsize
            add(name, itemsize * count(name), self._kept, name)
            if itemsize > 1:
                self.kept[name] = len(stored[name].shape)
        modules = (layout.locate(name).module for name in dense)
        self.float_linears = layout.float_linears(self.kept, modules)
        ordered = [entries[name] for name in sorted(entries, key=compat.natural_order)]
        self.contents = Contents(ordered, self.output.private)

    def _kept(self, name: str) -> dict[str, Tensor]:
        return {name: self.weights.checkpoint.read(name)}

    def _small(self, leaf: Leaf) -> dict[str, Tensor]:
        tensor = self.weights.floats(self.reading.small[leaf])
        return {".".join(leaf): self.reading.in_layer_order(leaf, tensor)}

    def _spelt(self, sources: list[Stack], outputs: Outputs, parts: int) -> dict[str, Tensor]:
        target = outputs[0][0].format
        made = dict(self.weights.matrices(sources, parts, target, observe=self._observe))
        written = (weight.written(stack, made.pop, {}) for weight, stack in outputs)
        return {name: tensor for tensors in written for name, tensor in tensors.items()}

    def _fused(self, leaf: Leaf) -> dict[str, Tensor]:
        key, parts = ".".join(leaf), self.reading.layout.forms[leaf[0]].parts(leaf[1])
        stacks = self.reading.stacks[leaf]
        weight = self.weights.stacked(stacks, parts, self.target, observe=self._observe)
        return dict(zip(self.target.names(key), weight, strict=False))

    def _observe(self, name: str, exact: Tensor, rounded: Weight) -> None:
        self.worst = max(self.worst, (relative_error(exact, rounded), name))
