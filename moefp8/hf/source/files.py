"""The files of a model, in a folder or on the hub."""

import contextlib
import copy
import glob
import os
import re
import warnings
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any, NoReturn

from transformers import AutoTokenizer, GenerationConfig, PreTrainedConfig

from moefp8.checkpoint import configs, dialects, formats, partial, reader, staging
from moefp8.checkpoint.formats import Declared
from moefp8.checkpoint.reader import ADAPTER_CONFIG, CONFIG, Checkpoint, read_json
from moefp8.core.formats import BLOCK_FP8
from moefp8.hf.source.adapter import Adapter
from moefp8.hf.source.architecture import EXCLUDED, QUANTIZATION_KEYS, build_config, sections
from moefp8.hf.source.repository import OPTIONS, UNCACHED, Repository

WEIGHT_FILES = (
    *("*.safetensors", "*.safetensors.index*.json", "*.bin", "*.bin.index.json"),
    *("*.pt", "*.pth", "*.ckpt", "*.gguf", "*.h5", "*.msgpack", "*.onnx"),
)
GENERATION_CONFIG = "generation_config.json"
_VOCABULARIES = ("tokenizer.json", "tekken.json", "vocab.*", "*.model", "*.model.v*", "*.tiktoken")
# The folders that a tokenizer or a processor saves. Others hold other copies of the weights.
_SIDE_FOLDERS = ("additional_chat_templates", "*tokenizer", "*processor")
_UNPACKED = (*reader.FLOATS, "I64", "BOOL")


class Source:
    """Reads config.json at once, and fetches the other files when they are asked for.

    An adapter stands for its base model, with its own tokenizer and settings where it has them.
    """

    def __init__(self, name: str | os.PathLike[str], options: dict[str, Any] | None = None) -> None:
        """Takes transformers' download options out of `options`."""
        options = {} if options is None else options
        where = {key: options.pop(key) for key in OPTIONS if key in options}
        of_adapter = options.pop("adapter_kwargs", None) or {}
        self.files = named = Repository(name, where | of_adapter)
        self.name, self.adapter = named.name, None
        if named.holder(ADAPTER_CONFIG):
            self.adapter = Adapter(named)
            self.files = _base(self.adapter, where, of_adapter)
        elif of_adapter:
            raise FileNotFoundError(f"{named.folder} holds no {ADAPTER_CONFIG}")
        self._sides = (named, self.files)
        self.folder = self.files.holder(CONFIG) or _refuse_folder(self.files.folder)
        if self.folder != self.files.folder:
            warnings.warn(
                f"a save into {self.files.folder} was cut short. Its weights are whole in "
                f"{self.folder} and are read from there, but other loaders need another save",
                stacklevel=1,
            )
        self.files.fetch(*configs.FILES, quiet=True)
        self.settings = read_json(self.folder / CONFIG)

    def quantization(self) -> dict[str, Any] | None:
        """What the config says, which may be out of date."""
        return self._quantization()[0]

    def excluded(self) -> list[str]:
        """The experts modules that were left as floats when the checkpoint was written."""
        names = self.settings.get(EXCLUDED) or []
        if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
            raise ValueError(f"{EXCLUDED} in {self.folder / CONFIG} must list names, got {names!r}")
        return names if self.quantization() else []

    def quantization_files(self) -> dict[str, dict[str, Any]]:
        """What tools say of the format in files of their own."""
        paths = (self.folder / name for name in configs.FILES)
        return {path.name: read_json(path) for path in paths if path.is_file()}

    def _quantization(self) -> tuple[Any, Path]:
        for section in sections(self.settings):
            for found in filter(None, map(section.get, QUANTIZATION_KEYS)):
                if isinstance(found, dict) and "expert_dtype" in section:  # DeepSeek-V4's
                    found = {"expert_dtype": section["expert_dtype"]} | found
                return found, self.folder / CONFIG
        for name, found in self.quantization_files().items():
            return found, self.folder / name
        return None, self.folder / CONFIG

    def declared(self) -> Declared:
        """The format that the config declares. One that moefp8 does not read raises."""
        quantization, path = self._quantization()
        try:
            return configs.declared(quantization)
        except formats.Unreadable:
            found = {tensor.dtype for tensor in (self.headers() or {}).values()}
            if found and found <= set(_UNPACKED):  # expanded to floats, with the config left as is
                return Declared()
            raise
        except (AttributeError, KeyError, TypeError) as error:
            raise ValueError(
                f"the quantization_config in {path} is malformed: {str(quantization)[:200]!r}"
            ) from error

    def expected(self) -> Declared:
        """The format by the tensors if they are here, and by the config if they are not."""
        declared, tensors = self.declared(), self.headers()
        if tensors is None:
            return declared
        listing = dialects.Listing(tensors, declared, lambda name: "scale" not in name)
        try:
            found = dialects.find(listing).values()
        except ValueError:  # perhaps in a tensor that the model does not load. Loading will tell
            return declared
        routed = (w for w in found if len(w.shape) > 2 or configs.ROUTED.search(w.name))
        fp8 = any(weight.format == BLOCK_FP8 for weight in found)
        return declared._replace(fp8=fp8, experts=frozenset(weight.format for weight in routed))

    def lists_scales(self) -> bool:
        """Whether the config and the index agree that the weights are quantised. Fetches none."""
        if not self.quantization() or self.headers() is not None:
            return False
        self.files.fetch(reader.INDEX, reader.OWN_INDEX, quiet=True)
        indexes = [self.folder / name for name in (reader.INDEX, reader.OWN_INDEX)]
        names = [name for path in indexes if path.exists() for name in reader.read_index(path)]
        return any("expert" in name and re.search(r"[._]scales?(_inv)?$", name) for name in names)

    def headers(self) -> dict[str, reader.Stored] | None:
        """Of the weights files, if all of them are here already."""
        with contextlib.suppress(OSError, ValueError):
            checkpoint = Checkpoint(self.folder)
            if len(checkpoint.files) == len(reader.shard_names(self.folder)):
                return checkpoint.tensors
        return None

    def config(self, **overrides: Any) -> tuple[PreTrainedConfig, dict[str, Any]]:
        """The config of the float model, and those of `overrides` that are not settings of it."""
        return build_config(self.folder / CONFIG, self.settings, overrides)

    def generation_config(self, kind: Any = GenerationConfig) -> GenerationConfig:
        files, path = self._side(GENERATION_CONFIG), self.folder / GENERATION_CONFIG
        if self.adapter and files is self.adapter.files is not self.files:
            path = files.folder / GENERATION_CONFIG
        settings = read_json(path) if path.is_file() else None
        for key, value in (settings or {}).items():
            ids = value if isinstance(value, list) else [value]
            if key.endswith("_token_id") and any(isinstance(one, str) for one in ids):
                raise ValueError(f"{path} must have numbers for {key}, got {value!r}")
        try:
            if settings is None:
                return kind.from_model_config(copy.deepcopy(self.settings))
            return kind.from_dict(settings)
        except Exception as error:  # transformers' validators, on values of any type
            path = self.folder / CONFIG if settings is None else path
            raise ValueError(f"{path} is not valid: {error}") from error

    def tokenizer(self, trust_remote_code: bool = False) -> Any:
        # Without a vocabulary, transformers would make a tokenizer that knows no words.
        files = self._side(*_VOCABULARIES)
        if files is None and trust_remote_code and self.files.has("tokenizer*"):
            files = self.files
        if files is None:
            raise FileNotFoundError(self._no_tokenizer())
        config = self.config()[0]
        try:
            return AutoTokenizer.from_pretrained(
                files.name,
                config=config,
                subfolder=files.subfolder,
                trust_remote_code=trust_remote_code,
                **files.hub,
            )
        except Exception as error:  # the tokenizers library raises plain Exceptions
            for file in sorted(files.folder.glob("*token*.json")):
                read_json(file)  # which names the file, if that is the cause
            raise ValueError(
                f"the tokenizer in {files.folder} cannot be read: {error!r}"
            ) from error

    def checkpoint(self, vet: Callable[[Collection[str]], None] | None = None) -> Checkpoint:
        """`vet` is given the names in the index before any shard is fetched, and may raise."""
        files, again = self.files, self.files.hub.get("force_download")
        if not files.has(*reader.ENTRY_POINTS) or again:
            files.fetch(*reader.ENTRY_POINTS)
        if not files.local and not files.has(*reader.ENTRY_POINTS):
            raise FileNotFoundError(
                f"{files.name} has neither {reader.SINGLE_FILE} nor {reader.INDEX} on the hub or, "
                "if you are offline, in its cache. moefp8 reads only safetensors, never pickles"
            )
        shards = reader.shard_names(self.folder)
        if again or not all((self.folder / name).exists() for name in shards):
            if vet and shards != [reader.SINGLE_FILE]:
                vet(reader.read_index(reader.entry_point(self.folder)))
            files.fetch(*map(glob.escape, shards))
        return Checkpoint(self.folder, "missing" if files.local else UNCACHED)

    def side_settings(self, name: str) -> dict[str, Any]:
        """What a JSON file beside the config holds, if there is one."""
        files = self._side(name)
        return read_json(files.folder / name) if files else {}

    def side_files(self) -> list[Path]:
        """The tokenizer, the processor, the licence: whatever is not the weights or about them."""
        self.files.fetch("*", skip=(*WEIGHT_FILES, "*/*"), quiet=True)
        self.files.fetch(*(f"{name}/*" for name in _SIDE_FOLDERS), quiet=True)
        if not self.files.local and not self.files.has(*_VOCABULARIES):
            warnings.warn(f"{self._no_tokenizer()}, so the result has none", stacklevel=3)
        return sorted(self._side_files())

    def _side_files(self) -> Iterator[Path]:
        skipped = (CONFIG, *configs.FILES, ADAPTER_CONFIG, ".*", *WEIGHT_FILES)
        for path in self.files.folder.iterdir():
            if path.is_dir() and any(map(path.match, _SIDE_FOLDERS)):
                yield from (file for file in path.rglob("*") if file.is_file())
            elif path.is_file() and not any(map(path.match, skipped)):
                yield path

    def _side(self, *patterns: str) -> Repository | None:
        """Whichever has such a file: the adapter, or else the model."""
        for files in dict.fromkeys(self._sides):
            if not files.has(*patterns) or files.hub.get("force_download"):
                files.fetch(*patterns, quiet=True)
            if files.has(*patterns):
                return files
        return None

    def _no_tokenizer(self) -> str:
        if self.files.local:
            return f"{self.files.folder} holds no tokenizer"
        return f"the tokenizer of {self.files.name} is {UNCACHED}"


def _base(adapter: Adapter, where: dict[str, Any], of_adapter: dict[str, Any]) -> Repository:
    """The folder itself if it holds a model too, as in transformers, and else the one named."""
    if adapter.files.local:
        own = Repository(adapter.files.name, where) if of_adapter else adapter.files
        if (folder := own.holder(CONFIG)) and any(
            os.path.lexists(folder / name) for name in (*reader.ENTRY_POINTS, *reader.PICKLES)
        ):
            return own
    # These two tell where the adapter is, unless it was given its own.
    spent = {"revision", "subfolder"} - of_adapter.keys()
    base = adapter.base({k: v for k, v in where.items() if k not in spent and v is not None})
    if base.holder(ADAPTER_CONFIG):
        raise ValueError(
            f"the base model of the adapter in {adapter.folder} is {base.name}, which holds an "
            f"adapter too: merge that one into its model, or remove its {ADAPTER_CONFIG}"
        )
    return base


def _refuse_folder(folder: Path) -> NoReturn:
    problem = f"{folder} holds no {CONFIG}"
    if left := staging.stranded(folder):
        problem += f": a save was cut short, and the rest of its files are in {left[0]}"
    elif partial.is_unfinished(folder):
        problem += ": its conversion is unfinished, so run that again"
    elif inner := sorted(folder.glob(f"[!.]*/{ADAPTER_CONFIG}")):
        problem += f", but {inner[0].parent} holds an adapter"
    raise FileNotFoundError(problem)
