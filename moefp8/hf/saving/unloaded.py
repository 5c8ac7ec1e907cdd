"""Tensors of a checkpoint that its model does not load, such as multi-token prediction layers.

A save copies them from wherever they still are, or names them in a warning. Those that the
destination holds and the new checkpoint lacks are set aside there.
"""

import contextlib
import dataclasses
import functools
import itertools
import os
import re
import warnings
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import try_to_load_from_cache
from torch import Tensor, nn

from moefp8.checkpoint import reader, scales, staging, writer
from moefp8.checkpoint.reader import CONFIG, DTYPES, Checkpoint
from moefp8.checkpoint.writer import Entry
from moefp8.hf import compat
from moefp8.hf.layout import ModelLayout
from moefp8.hf.source.architecture import build_config, skeleton, skeleton_of

_KEPT = "_moefp8_unloaded"
_ASIDE = "unloaded-{:05d}.safetensors"
# In the last words of the name of a tensor that is a part of some quantised weight.
_PART = re.compile(r"scale|zero|_blocks|qweight|g_idx|_packed|_shape|absmax|quant_")


@dataclasses.dataclass
class Unloaded:
    """What one model left in the files that it came from. It waits there."""

    folder: Path | None  # None if they could not be found
    names: list[str]  # beyond the model of their own config, so that they can go with any save
    fingerprint: str | None = None
    dropped: Sequence[str] = ()  # those that cannot: a tower, or the scales of activations
    float_linears: Sequence[str] = ()
    strays: Sequence[str] = ()  # weights files beside the checkpoint
    saves: Sequence[Path] = ()  # the folders that have had copies since

    def entries(
        self, layout: ModelLayout, destination: Path, written: Collection[str]
    ) -> dict[str, Entry]:
        """The tensors to write beside this model's. Warns of others that are not `written`."""
        # A layer that was added may have taken the prediction layer's number.
        names = [] if any(map(layout.knows, self.names)) else self.names
        holder = self._holder(destination) if names else None
        if self.names and not holder:
            gone = f"{self.folder} has changed since the model was loaded"
            warn_of(self.names, gone if names else "the model now has their names")
        dropped = set(self.dropped).difference(written)
        warn_of(dropped, "they have no place beside the model as it is now")
        warn_of_files(self.folder, [n for n in self.strays if not (destination / n).exists()])
        if self.folder is None and (patterns := compat.skipped_keys(layout.skeleton)):
            warnings.warn(
                "the files that this model was loaded from were not found. If they hold tensors "
                f"that it skips ({', '.join(sorted(patterns))}), those are not saved",
                stacklevel=1,
            )
        return {name: _copied(holder, name) for name in names} if holder else {}

    @property
    def tensors(self) -> set[str]:
        return {*self.names, *self.dropped}

    def follow(self, folder: Path) -> None:
        """Note a save, which may outlast the source."""
        self.saves = list(dict.fromkeys((folder.resolve(), *self.saves)))

    def _holder(self, destination: Path) -> Checkpoint | None:
        for folder in filter(None, (self.folder, destination, *self.saves)):
            with contextlib.suppress(OSError, ValueError, KeyError):
                checkpoint = Checkpoint(staging.current(folder))
                # The pickles of version 0.2 have no fingerprint.
                if self.fingerprint in (checkpoint.fingerprint(self.names), None):
                    return checkpoint
        return None


def warn_of(names: Collection[str], reason: str) -> None:
    if names:
        warnings.warn(f"{_some(names)} are not saved: {reason}", stacklevel=1)


def warn_of_files(folder: Path | None, names: Sequence[str]) -> None:
    if names:
        warnings.warn(
            f"{', '.join(names)} in {folder} is no part of its checkpoint, and is not copied",
            stacklevel=1,
        )


def _some(names: Collection[str]) -> str:
    """The first of each top-level module."""
    ordered = sorted(names, key=compat.natural_order, reverse=True)
    first = sorted(
        {name.removeprefix("model.").partition(".")[0]: name for name in ordered}.values()
    )
    return f"{len(names)} tensors that the model did not load, such as {', '.join(first[:5])},"


def _copied(checkpoint: Checkpoint, name: str) -> Entry:
    _, dtype, shape, _ = checkpoint.tensors[name]
    size = torch.Size(shape).numel() * DTYPES.get(dtype, torch.float32).itemsize
    return Entry(size, lambda: {name: checkpoint.read(name)})


def recall(model: nn.Module) -> Unloaded | None:
    return vars(model).get(_KEPT)


def remember(
    model: nn.Module,
    layout: ModelLayout,
    folder: Path,
    checkpoint: Checkpoint,
    parts: Collection[str] = (),
) -> None:
    """Note what a model of this layout leaves in `checkpoint`, which is that of `folder`.

    `parts` are the tensors of its quantised weights.
    """
    everything = [*checkpoint.tensors, *checkpoint.absent, *checkpoint.unlisted]
    missed = beyond(layout, everything) - set(parts)
    names = missed & checkpoint.tensors.keys()
    if names and (own := _own_layout(checkpoint.folder)):
        names = beyond(own, names)
    missed |= {n for n in checkpoint.tensors if n.endswith(scales.UNUSED) and not layout.knows(n)}
    linears = [
        name.removesuffix(".weight")
        for name in names
        for _, dtype, shape, _ in [checkpoint.tensors[name]]
        if name.endswith(".weight") and len(shape) == 2 and not dtype.endswith(("8", "E4M3"))
    ]
    vars(model)[_KEPT] = Unloaded(
        folder.resolve(),
        sorted(names, key=compat.natural_order),
        checkpoint.fingerprint(names),
        sorted(missed - names),
        linears,
        checkpoint.strays(),
    )


def remember_files(model: nn.Module, layout: ModelLayout, files: Sequence[str]) -> None:
    """For a model that transformers is loading from these files."""
    for folder in {Path(file).parent for file in files}:
        vars(model)[_KEPT] = Unloaded(None, [])
        with contextlib.suppress(OSError, ValueError):  # pickles, or a variant
            remember(model, layout, folder, Checkpoint(folder))


def remember_by_name(model: Any) -> None:
    """For a model that transformers loaded, which keeps no more than the name that it was given."""
    if recall(model) or not compat.was_loaded(model):
        return
    vars(model)[_KEPT] = Unloaded(None, [])
    with contextlib.suppress(Exception):  # the files, and the model's code, may raise anything
        if folder := _folder_of(model.name_or_path):
            remember(model, ModelLayout(skeleton_of(model)), folder, Checkpoint(folder))


def _folder_of(name: str) -> Path | None:
    if os.path.isdir(name):
        return Path(name)
    if not isinstance(config := try_to_load_from_cache(name, CONFIG), str):
        return None
    revisions = list(Path(config).parents[1].iterdir())
    return revisions[0] if len(revisions) == 1 else None  # of several, any could be the model's


def set_aside(
    folder: Path, new: Path, layout: ModelLayout, unloaded: Unloaded | None, copied: Iterable[str]
) -> None:
    """Write into `new` what `folder` would otherwise lose, in files that no index lists."""
    held = {}
    for file in staging.replaced_shards(folder):
        with contextlib.suppress(FileNotFoundError, ValueError):  # it holds no tensors
            held[file] = reader.open_file(file).offset_keys()
    saved, old = Checkpoint(new), {name for names in held.values() for name in names}
    missed = old & unloaded.tensors if unloaded else set()
    if others := old - missed - (saved.tensors.keys() - set(copied)):
        missed |= others & beyond(_own_layout(folder) or layout, old)
    shared = [(f, n) for f, names in held.items() for n in missed & saved.tensors.keys() & {*names}]
    read = functools.lru_cache(1)(reader.open_file)
    if all(_same(saved.read(name), read(file).get_tensor(name)) for file, name in shared):
        missed -= saved.tensors.keys()
    free = (name for name in map(_ASIDE.format, itertools.count(1)) if not (folder / name).exists())
    targets = []
    for file, names in held.items():
        if lost := {name: read(file).get_tensor(name) for name in names if name in missed}:
            targets.append(next(free))
            writer.write_shard(new / targets[-1], [Entry(0, lost.copy)])
    if targets:
        warnings.warn(
            f"{_some(missed)} are in {folder} and no part of the new checkpoint. They are kept "
            f"beside it, in {', '.join(targets)}",
            stacklevel=1,
        )


def _same(a: Tensor, b: Tensor) -> bool:
    bits = (tensor.flatten().view(torch.uint8) for tensor in (a, b))
    return (a.dtype, a.shape) == (b.dtype, b.shape) and torch.equal(*bits)


def _own_layout(folder: Path) -> ModelLayout | None:
    """Of the model that the folder's config describes, if transformers has it."""
    with contextlib.suppress(OSError, ValueError):
        config = build_config(CONFIG, reader.read_json(folder / CONFIG), {})[0]
        return ModelLayout(skeleton(config), dense=True)
    return None


def beyond(layout: ModelLayout, names: Iterable[str]) -> set[str]:
    """Those that are no tensor of the model, and no part of a quantised one."""
    names = set(names)
    layout.locate_all(names)
    return {name for name in names if not any(map(layout.knows, _readings(name)))}


def companions(names: Iterable[str]) -> list[str]:
    """Those that are named as the parts of quantised weights are."""
    return [name for name in names if _PART.search(name.rpartition(".")[2])]


def _readings(name: str) -> Iterable[str]:
    yield name
    cuts = [cut.start() for cut in re.finditer(r"[._]", name)]
    for cut in reversed(cuts[-4:]):
        if _PART.search(name, cut):
            yield from (name[:cut], f"{name[:cut]}.weight")
