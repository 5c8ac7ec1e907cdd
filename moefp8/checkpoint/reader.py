"""Reading a folder of safetensors files."""

import contextlib
import functools
import hashlib
import json
import os
import re
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any, NamedTuple, NoReturn

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

CONFIG, ADAPTER_CONFIG = "config.json", "adapter_config.json"
SINGLE_FILE = "model.safetensors"
INDEX = "model.safetensors.index.json"
OWN_STEM = "moefp8"  # of the files that other loaders would misread
OWN_INDEX = f"{OWN_STEM}.safetensors.index.json"
ENTRY_POINTS = (SINGLE_FILE, INDEX, OWN_INDEX)  # a folder is read from the first that it holds
PICKLES = ("pytorch_model.bin", "pytorch_model.bin.index.json")
VERSION_KEY, VERSION = "moefp8_format", "1"  # in the metadata of each file that moefp8 writes
OPEN_FILES = 64  # each opening parses a header, but a process may hold only so many
_POINTER = b"version https://git-lfs"
_SHARD = re.compile(rf"(model|{OWN_STEM})(\.safetensors)?(-\d+-of-\d+)?\.safetensors")
# Other copies of the weights, such as variants and Mistral's own layout, and adapters.
_NO_STRAY = re.compile(r"model\.|model-\d|consolidated|adapter_|\.")
_SAMPLE = 256  # bytes

# Types, as safetensors spells them.
FP8 = "F8_E4M3"
FLOATS = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32, "F64": torch.float64}
DTYPES = FLOATS | {
    FP8: torch.float8_e4m3fn,
    "F8_E8M0": torch.float8_e8m0fnu,
    "BOOL": torch.bool,
    "U8": torch.uint8,
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
}
SPELLINGS = {dtype: name for name, dtype in DTYPES.items()}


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
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise ValueError(f"{path} must hold a JSON object, got {type(value).__name__}")
    return value


def read_index(path: Path) -> dict[str, str]:
    """Each tensor's file. Paths are judged as written, since the hub cache is made of links."""
    files = read_json(path).get("weight_map")
    if (
        not files
        or not isinstance(files, dict)
        or not all(isinstance(name, str) for name in files.values())
    ):
        raise ValueError(f'{path} must have a "weight_map" from tensor names to file names')
    for name in set(files.values()):
        for form in (PurePosixPath(name), PureWindowsPath(name)):
            if form.anchor or ".." in form.parts:
                raise ValueError(f"{path} points outside the model's folder, to {name!r}")
        if not name.endswith(".safetensors"):
            raise ValueError(f"{path} lists {name!r}: only safetensors are read, never pickles")
    return files


def entry_point(folder: Path) -> Path:
    """The file that says what the folder's tensors are: the one that transformers would take."""
    found = [folder / name for name in ENTRY_POINTS if os.path.lexists(folder / name)]
    if not found and any((folder / name).exists() for name in PICKLES):
        raise ValueError(
            f"{folder} is a pickle checkpoint ({PICKLES[0]}), which can run code as it loads. "
            "moefp8 reads only safetensors: if you trust it, load it with transformers and call "
            "save_pretrained"
        )
    if not found:
        raise FileNotFoundError(f"{folder} holds neither {SINGLE_FILE} nor {INDEX}")
    if found[0].name == SINGLE_FILE and len(found) > 1:
        with contextlib.suppress(OSError, ValueError):  # an index left from an earlier save
            shards = set(read_index(found[1]).values())
            if all((folder / name).exists() for name in shards):
                if SINGLE_FILE in shards and len(shards) > 1:
                    return found[1]
                if SINGLE_FILE not in shards:
                    warnings.warn(
                        f"{folder} holds two checkpoints. {SINGLE_FILE} is read, as transformers "
                        f"would: remove it to read the shards of {found[1].name}",
                        stacklevel=1,
                    )
    return found[0]


def shard_names(folder: Path) -> list[str]:
    entry = entry_point(folder)
    return [SINGLE_FILE] if entry.name == SINGLE_FILE else sorted(set(read_index(entry).values()))


def is_shard(name: str) -> bool:
    """Whether transformers or moefp8 would give a weights file this name."""
    return bool(_SHARD.fullmatch(name))


def open_file(file: Path) -> Any:
    try:
        with file.open("rb") as raw:  # safetensors calls every failure a missing file
            start = raw.read(len(_POINTER))
    except FileNotFoundError:
        raise FileNotFoundError(f"the weights file {file} is missing") from None
    if start == _POINTER:
        raise ValueError(f"{file} is a Git LFS pointer, not the weights: run `git lfs pull`")
    try:
        # A memory map would count toward resident memory.
        return safe_open(file, "pt", backend="pread")
    except SafetensorError as error:
        raise ValueError(f"{file} is truncated or is no safetensors file: {error}") from None


def read_header(file: Path, handle: Any) -> Iterator[tuple[str, Stored]]:
    version = (handle.metadata() or {}).get(VERSION_KEY)
    if version not in (None, VERSION):
        raise ValueError(f"{file} is in moefp8's format {version}: upgrade moefp8 to read it")
    ours = bool(version) or file.name.startswith(f"{OWN_STEM}-")  # tools drop the metadata
    for name in handle.offset_keys():
        part = handle.get_slice(name)
        yield name, Stored(file, part.get_dtype(), tuple(part.get_shape()), ours)


class Checkpoint:
    """The tensors of a model's folder. Opening it checks every file's header and length.

    Where there is an index, a tensor counts only in the file that the index puts it in. One that
    is not there is `absent`, which is an error only if the model needs it.
    """

    def __init__(self, folder: Path, missing: str = "missing") -> None:
        """`missing` is what an error says of a shard that is not there."""
        self.folder, self.entry, self._missing = folder, entry_point(folder), missing
        self._open = functools.lru_cache(OPEN_FILES)(open_file)
        single = self.entry.name == SINGLE_FILE
        index = {} if single else read_index(self.entry)
        listed = [folder / name for name in sorted(set(index.values()))]
        self.files = [self.entry] if single else [file for file in listed if file.exists()]
        self.tensors: dict[str, Stored] = {}
        self.unlisted: set[str] = set()
        for file in self.files:
            for name, stored in read_header(file, self._open(file)):
                if single or (name in index and folder / index[name] == file):
                    self.tensors[name] = stored
                elif name not in index:
                    self.unlisted.add(name)
        self.absent = {name: file for name, file in index.items() if name not in self.tensors}

    def refuse_absent(self, name: str) -> NoReturn:
        if not (file := self.folder / self.absent[name]).exists():
            raise FileNotFoundError(f"the weights file {file} is {self._missing}")
        raise ValueError(f"{self.entry} puts {name} in {self.absent[name]}, which does not hold it")

    def strays(self) -> list[str]:
        """Other weights files in the folder. Some tools put a prediction layer into one."""
        names = [file.name for file in self.folder.glob("*.safetensors") if file not in self.files]
        return sorted(name for name in names if not (is_shard(name) or _NO_STRAY.match(name)))

    def fingerprint(self, names: Iterable[str]) -> str:
        """Tells these tensors from others, in whatever files, by the ends of each."""
        digest, headers = hashlib.sha256(), {}
        for name in sorted(names):
            file, dtype, shape, _ = self.tensors[name]
            digest.update(repr((name, dtype, shape)).encode())
            with file.open("rb") as raw:
                length = int.from_bytes(raw.read(8), "little")
                if file not in headers:
                    headers[file] = json.loads(raw.read(length))
                start, end = (8 + length + at for at in headers[file][name]["data_offsets"])
                for at in (start, max(start, end - _SAMPLE)):
                    raw.seek(at)
                    digest.update(raw.read(min(_SAMPLE, end - at)))
        return digest.hexdigest()

    def read(self, name: str) -> Tensor:
        file = self.tensors[name].file
        try:
            return self._open(file).get_tensor(name)
        except SafetensorError as error:
            raise ValueError(f"cannot read {name} from {file}: {error}") from None
