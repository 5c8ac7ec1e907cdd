"""Reading a folder of safetensors files."""

import json
from collections.abc import Iterable
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open
from torch import Tensor

CONFIG = "config.json"
SINGLE_FILE = "model.safetensors"
INDEX = "model.safetensors.index.json"
OWN_INDEX = "moefp8.safetensors.index.json"  # of weights that other loaders would misread
ENTRY_POINTS = (SINGLE_FILE, INDEX, OWN_INDEX)  # a folder is read from the first that it holds
PICKLES = ("pytorch_model.bin", "pytorch_model.bin.index.json")
VERSION_KEY, VERSION = "moefp8_format", "1"  # in the metadata of each file that moefp8 writes


class Stored(NamedTuple):
    """What a file's header says of a tensor."""

    file: Path
    dtype: str  # as safetensors spells it
    shape: tuple[int, ...]
    ours: bool  # whether moefp8 wrote the file


def read_json(path: Path) -> dict[str, Any]:
    """A JSON object, with or without a byte-order mark."""
    try:
        value = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise ValueError(f"{path} must hold a JSON object, got {type(value).__name__}")
    return value


def read_index(path: Path) -> dict[str, str]:
    """Each tensor's file. Paths are judged as written, since the hub cache is made of links."""
    files = read_json(path).get("weight_map")
    if not isinstance(files, dict) or not all(isinstance(name, str) for name in files.values()):
        raise ValueError(f'{path} must have a "weight_map" from tensor names to file names')
    for name in set(files.values()):
        for form in (PurePosixPath(name), PureWindowsPath(name)):
            if form.anchor or ".." in form.parts:
                raise ValueError(f"{path} points outside the model's folder, to {name!r}")
        if not name.endswith(".safetensors"):
            raise ValueError(f"{path} lists {name!r}: only safetensors are read, never pickles")
    return files


def entry_point(folder: Path) -> Path:
    for name in ENTRY_POINTS:
        if (folder / name).exists():
            return folder / name
    raise _no_weights(folder, any((folder / name).exists() for name in PICKLES))


def shard_names(folder: Path) -> list[str]:
    entry = entry_point(folder)
    return [SINGLE_FILE] if entry.name == SINGLE_FILE else sorted(set(read_index(entry).values()))


def _no_weights(source: object, pickled: bool) -> Exception:
    if pickled:
        return ValueError(
            f"{source} is a pickle checkpoint ({PICKLES[0]}), which can run code as it loads. "
            "moefp8 reads only safetensors: if you trust it, load it with transformers and call "
            "save_pretrained"
        )
    return FileNotFoundError(f"{source} holds neither {SINGLE_FILE} nor {INDEX}")


class Checkpoint:
    """The tensors of a model's folder. Opening it checks every file's header and length."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        entry = entry_point(folder)
        index = {} if entry.name == SINGLE_FILE else read_index(entry)
        self.files = [folder / name for name in sorted(set(index.values()))] or [entry]
        self.tensors: dict[str, Stored] = {}
        self._last: tuple[Path, Any] | None = None
        for file in self.files:
            for name, stored in self._header(file):
                # Of two tensors with one name, the index says which counts.
                if name not in index or folder / index[name] == file:
                    self.tensors[name] = stored
        for name in index.keys() - self.tensors.keys():
            raise ValueError(f"{entry} puts {name} in {index[name]}, which does not hold it")

    def read(self, name: str) -> Tensor:
        file = self.tensors[name].file
        try:
            return self._open(file).get_tensor(name)
        except SafetensorError as error:
            raise ValueError(f"cannot read {name} from {file}: {error}") from None

    def _open(self, file: Path) -> Any:
        """One file stays open: a checkpoint can have more than a process may hold."""
        if self._last is None or self._last[0] != file:
            # A memory map would count toward resident memory.
            self._last = file, safe_open(file, "pt", backend="pread")
        return self._last[1]

    def _header(self, file: Path) -> Iterable[tuple[str, Stored]]:
        if not file.is_file():
            raise FileNotFoundError(f"the weights file {file} is missing")
        try:
            handle = self._open(file)
        except SafetensorError as error:
            raise ValueError(f"{file} is truncated or is no safetensors file: {error}") from None
        version = (handle.metadata() or {}).get(VERSION_KEY)
        if version not in (None, VERSION):
            raise ValueError(f"{file} is in moefp8's format {version}: upgrade moefp8 to read it")
        for name in handle.offset_keys():
            part = handle.get_slice(name)
            yield name, Stored(file, part.get_dtype(), tuple(part.get_shape()), bool(version))
