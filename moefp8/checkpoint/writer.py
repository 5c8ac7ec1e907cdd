"""Writing a checkpoint: shards, their index and a notice for other loaders."""

import contextlib
import dataclasses
import json
import os
import re
from codecs import BOM_UTF8
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from accelerate.utils import convert_file_size_to_int
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from moefp8.checkpoint.reader import INDEX, OWN_INDEX, OWN_STEM, SINGLE_FILE, VERSION, VERSION_KEY

README = "README.md"
NOTICE_TITLE = "## Load this checkpoint with moefp8"
_NOTICE = f"""{NOTICE_TITLE}

{{private}}.
The weight files have names of their own, so that transformers stops instead of misreading them.
Do not rename them.

"""
_COMMENT = b"# Load this checkpoint with moefp8.from_pretrained, as the text below says.\n"
# Version 0.2 put it last.
_EARLIER_NOTICE = re.compile(
    rf"(?s){NOTICE_TITLE}.*?Do not rename them\.\r?\n(\r?\n)?".encode() + b"|" + _COMMENT
)
_FRONT_MATTER = re.compile(rb"(?s)(\s*---\r?\n)(.*?\n---[ \t]*\r?\n)")  # which the hub needs first


class Private(NamedTuple):
    """Why a checkpoint is kept from transformers' own loader."""

    reason: str
    vllm: bool = False  # whether the layout is the standard one, which that takes

    def __str__(self) -> str:
        readers = "moefp8 and, for most families, vLLM are" if self.vllm else "moefp8 is"
        return f"Only {readers} known to read this checkpoint, because {self.reason}"


class Entry(NamedTuple):
    """A tensor to write, or a weight with its scales, produced only when its shard is due."""

    size: int  # bytes, near enough to fill shards by
    produce: Callable[[], dict[str, Tensor]]


@dataclasses.dataclass
class Contents:
    """Everything that decides what a checkpoint's weight files hold."""

    entries: list[Entry] = dataclasses.field(default_factory=list)
    private: Private | None = None

    def shards(self, limit: int) -> dict[str, list[Entry]]:
        """The entries of each file, in order."""
        groups: list[list[Entry]] = [[]]
        filled = 0
        for entry in self.entries:
            if groups[-1] and filled + entry.size > limit:
                groups.append([])
                filled = 0
            groups[-1].append(entry)
            filled += entry.size
        if len(groups) == 1 and not self.private:
            return {SINGLE_FILE: groups[0]}
        stem = OWN_STEM if self.private else "model"
        return {
            f"{stem}-{number:05d}-of-{len(groups):05d}.safetensors": group
            for number, group in enumerate(groups, 1)
        }

    def write_index(self, folder: Path, files: Sequence[str]) -> None:
        if list(files) == [SINGLE_FILE]:
            return
        weight_map = {}
        for file in files:
            with safe_open(folder / file, "pt", backend="pread") as shard:
                weight_map.update(dict.fromkeys(shard.offset_keys(), file))
        size = sum((folder / file).stat().st_size for file in files)
        index = {"metadata": {"total_size": size}, "weight_map": dict(sorted(weight_map.items()))}
        write_json(folder / (OWN_INDEX if self.private else INDEX), index)

    def write_notice(self, folder: Path, earlier: Path) -> None:
        """Say if transformers cannot read `folder`, above what the README in `earlier` holds."""
        path = earlier / README
        text = path.read_bytes() if path.exists() else b""
        card = _EARLIER_NOTICE.sub(b"", text)  # which spoke of the weights that were here before
        if self.private:
            notice, card = (
                _NOTICE.format(private=self.private).encode(),
                card.removeprefix(BOM_UTF8),
            )
            if front := _FRONT_MATTER.match(card):
                card = front[1] + _COMMENT + front[2] + notice + card[front.end() :]
            else:
                card = notice + card
        if card != text:
            replace_file(folder / README, card)


def shard_limit(option: str, size: Any) -> int:
    """Bytes, from a number or from text such as "1GB"."""
    with contextlib.suppress(ValueError, TypeError, OverflowError):
        limit = (
            convert_file_size_to_int(size.strip())
            if isinstance(size, str) and not size.isdecimal()
            else int(size)
        )
        if limit > 0:
            return limit
    raise ValueError(
        f'{option} must be a number of bytes above 0 or a size like "1GB", got {size!r}'
    )


def write_shard(path: Path, entries: Iterable[Entry]) -> None:
    """The file takes its name only once it is whole."""
    tensors, seen = {}, set()
    for entry in entries:
        for name, tensor in entry.produce().items():
            host = tensor.detach().cpu().contiguous()
            # safetensors refuses tensors that share memory, as one layer's experts do.
            whole = host.nbytes == host.untyped_storage().nbytes()
            tensors[name] = host if whole and host.data_ptr() not in seen else host.clone()
            seen.add(tensors[name].data_ptr())
    unfinished = _unfinished(path)
    unfinished.touch()
    mode = unfinished.stat().st_mode  # safetensors would leave the file to its owner alone
    try:
        save_file(tensors, unfinished, {"format": "pt", VERSION_KEY: VERSION})
    except SafetensorError as error:
        raise OSError(f"cannot write {path}: {error}") from None
    unfinished.chmod(mode)
    _publish(unfinished, path)


def write_json(path: Path, value: dict[str, Any]) -> None:
    replace_file(path, (json.dumps(value, indent=2) + "\n").encode())


def replace_file(path: Path, data: bytes) -> None:
    _unfinished(path).write_bytes(data)
    _publish(_unfinished(path), path)


def _unfinished(path: Path) -> Path:
    return path.with_name(f".tmp-{path.name}.part")


def _publish(unfinished: Path, path: Path) -> None:
    with unfinished.open("rb+") as file:
        os.fsync(file.fileno())
    unfinished.replace(path)
