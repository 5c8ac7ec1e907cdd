"""The files of a model, in a folder or on the hub."""

import contextlib
import copy
import glob
import os
import posixpath
import re
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from huggingface_hub.errors import LocalEntryNotFoundError
from tqdm.auto import tqdm
from transformers import AutoTokenizer, GenerationConfig, PreTrainedConfig

from moefp8.checkpoint import formats, reader, stored
from moefp8.checkpoint.formats import Declared
from moefp8.checkpoint.reader import Checkpoint, read_json
from moefp8.hf.source.architecture import QUANTIZATION_KEYS, build_config, sections

HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "token")
WEIGHT_FILES = (
    *("*.safetensors", "*.safetensors.index*.json", "*.bin", "*.bin.index.json"),
    *("*.pt", "*.pth", "*.ckpt", "*.gguf", "*.h5", "*.msgpack", "*.onnx"),
)
GENERATION_CONFIG = "generation_config.json"
_VOCABULARIES = ("tokenizer.json", "tekken.json", "vocab.*", "*.model", "*.model.v*", "*.tiktoken")
# The folders that a tokenizer or a processor saves. Others hold other copies of the weights.
_SIDE_FOLDERS = ("additional_chat_templates", "*tokenizer", "*processor")
_ADAPTER = "adapter_config.json"
_UNCACHED = "not cached, and could not be had from the hub"
_UNPACKED = (*stored.FLOATS, "I64", "BOOL")


class Source:
    """Reads config.json at once, and fetches the other files when they are asked for."""

    def __init__(self, name: str | os.PathLike[str], options: dict[str, Any] | None = None) -> None:
        """Takes transformers' download options out of `options`."""
        if not isinstance(name, str | os.PathLike):
            raise TypeError(f"the model must be a name or a folder, got {type(name).__name__}")
        options = {} if options is None else options
        self.name = os.path.expanduser(name)
        self._hub = {key: options.pop(key) for key in HUB_OPTIONS if key in options}
        self._subfolder = options.pop("subfolder", None) or ""
        self._local = os.path.isdir(self.name)
        if self._local:
            self.folder = Path(self.name, self._subfolder)
        elif os.path.isfile(self.name):
            raise NotADirectoryError(f"{self.name} is a file: name the model's folder")
        elif (
            not isinstance(name, str) or self.name.startswith((".", os.sep)) or name.count("/") > 1
        ):
            raise FileNotFoundError(f"there is no folder {self.name}")
        else:
            try:
                snapshot = self._download(quiet=True)
            except OSError as error:
                raise OSError(
                    f"{self.name} is no folder here, and its {reader.CONFIG} could not be had "
                    f"from the hub or its cache: {error}"
                ) from error
            self.folder = snapshot / self._subfolder
            # Every other file comes from the same commit, even if the branch moves meanwhile.
            self._hub["revision"] = snapshot.name
            self._fetch(GENERATION_CONFIG, formats.MODELOPT_CONFIG, quiet=True)
        if not (self.folder / reader.CONFIG).is_file():
            raise FileNotFoundError(f"{self.folder} holds no {reader.CONFIG}")
        self.settings = read_json(self.folder / reader.CONFIG)

    def quantization(self) -> dict[str, Any] | None:
        """What the config says, which may be out of date."""
        return self._quantization()[0]

    def _quantization(self) -> tuple[Any, Path]:
        for section in sections(self.settings):
            for found in filter(None, map(section.get, QUANTIZATION_KEYS)):
                if isinstance(found, dict) and "expert_dtype" in section:  # DeepSeek-V4's
                    found = {"expert_dtype": section["expert_dtype"]} | found
                return found, self.folder / reader.CONFIG
        path = self.folder / formats.MODELOPT_CONFIG
        return read_json(path) if path.is_file() else None, path

    def declared(self) -> Declared:
        """The format that the config declares. One that moefp8 does not read raises."""
        quantization, path = self._quantization()
        try:
            return formats.declared(quantization)
        except formats.Unreadable:
            found = self.stored_dtypes()
            if found and found <= set(_UNPACKED):  # expanded to floats, with the config left as is
                return Declared()
            raise
        except (AttributeError, KeyError, TypeError) as error:
            raise ValueError(
                f"the quantization_config in {path} is malformed: {str(quantization)[:200]!r}"
            ) from error

    def expected(self) -> Declared:
        """The format by the tensors if they are here, and by the config if they are not."""
        declared, found = self.declared(), self.stored_dtypes()
        if found is None:
            return declared
        # Bytes beside FP8 weights may be just their scales.
        codes = "I8" in found or ("U8" in found and (declared.mxfp4 or stored.FP8 not in found))
        return declared._replace(fp8=stored.FP8 in found, mxfp4=codes)

    def lists_scales(self) -> bool:
        """Whether the config and the index agree that the weights are quantised. Fetches none."""
        if not self.quantization() or self.stored_dtypes() is not None:
            return False
        self._fetch(reader.INDEX, reader.OWN_INDEX, quiet=True)
        indexes = [self.folder / name for name in (reader.INDEX, reader.OWN_INDEX)]
        names = [name for path in indexes if path.exists() for name in reader.read_index(path)]
        return any("expert" in name and re.search(r"[._]scales?(_inv)?$", name) for name in names)

    def stored_dtypes(self) -> set[str] | None:
        """The types in the weights files, if all of them are here already."""
        with contextlib.suppress(OSError, ValueError):
            checkpoint = Checkpoint(self.folder)
            if len(checkpoint.files) == len(reader.shard_names(self.folder)):
                return {tensor.dtype for tensor in checkpoint.tensors.values()}
        return None

    def config(self, **overrides: Any) -> tuple[PreTrainedConfig, dict[str, Any]]:
        """The config of the float model, and those of `overrides` that are not settings of it."""
        return build_config(self.folder / reader.CONFIG, self.settings, overrides)

    def generation_config(self, kind: Any = GenerationConfig) -> GenerationConfig:
        path = self.folder / GENERATION_CONFIG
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
            path = path.with_name(reader.CONFIG) if settings is None else path
            raise ValueError(f"{path} is not valid: {error}") from error

    def tokenizer(self, trust_remote_code: bool = False) -> Any:
        # Without a vocabulary, transformers would make a tokenizer that knows no words.
        if not self._has_vocabulary():
            self._fetch(*_VOCABULARIES, quiet=True)
        if not self._has_vocabulary() and not (trust_remote_code and self._has("tokenizer*")):
            raise FileNotFoundError(self._no_tokenizer())
        config = self.config()[0]
        try:
            return AutoTokenizer.from_pretrained(
                self.name,
                config=config,
                subfolder=self._subfolder,
                trust_remote_code=trust_remote_code,
                **self._hub,
            )
        except Exception as error:  # the tokenizers library raises plain Exceptions
            for file in sorted(self.folder.glob("*token*.json")):
                read_json(file)  # which names the file, if that is the cause
            raise ValueError(f"the tokenizer in {self.folder} cannot be read: {error!r}") from error

    def checkpoint(self) -> Checkpoint:
        if not self._has(*reader.ENTRY_POINTS) or self._hub.get("force_download"):
            self._fetch(*reader.ENTRY_POINTS)
        if not self._local and not self._has(*reader.ENTRY_POINTS):
            raise FileNotFoundError(
                f"{self.name} has neither {reader.SINGLE_FILE} nor {reader.INDEX} on the hub or, "
                "if you are offline, in its cache. moefp8 reads only safetensors, never pickles"
            )
        shards = reader.shard_names(self.folder)
        if self._hub.get("force_download") or not all((self.folder / n).exists() for n in shards):
            self._fetch(*map(glob.escape, shards))
        if (self.folder / _ADAPTER).exists():
            warnings.warn(f"the adapter in {self.folder} is not applied", stacklevel=1)
        return Checkpoint(self.folder, "missing" if self._local else _UNCACHED)

    def side_settings(self, name: str) -> dict[str, Any]:
        """What a JSON file beside the config holds, if there is one."""
        self._fetch(name, quiet=True)
        return read_json(self.folder / name) if self._has(name) else {}

    def side_files(self) -> list[Path]:
        """The tokenizer, the processor, the licence: whatever is not the weights or about them."""
        self._fetch("*", skip=(*WEIGHT_FILES, "*/*"), quiet=True)
        self._fetch(*(f"{name}/*" for name in _SIDE_FOLDERS), quiet=True)
        if not self._local and not self._has_vocabulary():
            warnings.warn(f"{self._no_tokenizer()}, so the result has none", stacklevel=3)
        return sorted(self._side_files())

    def _side_files(self) -> Iterator[Path]:
        skipped = (reader.CONFIG, formats.MODELOPT_CONFIG, _ADAPTER, ".*", *WEIGHT_FILES)
        for path in self.folder.iterdir():
            if path.is_dir() and any(map(path.match, _SIDE_FOLDERS)):
                yield from (file for file in path.rglob("*") if file.is_file())
            elif path.is_file() and not any(map(path.match, skipped)):
                yield path

    def _has(self, *patterns: str) -> bool:
        return any(any(self.folder.glob(pattern)) for pattern in patterns)

    def _has_vocabulary(self) -> bool:
        return self._has(*_VOCABULARIES)

    def _no_tokenizer(self) -> str:
        if self._local:
            return f"{self.folder} holds no tokenizer"
        return f"the tokenizer of {self.name} is {_UNCACHED}"

    def _fetch(self, *patterns: str, skip: Sequence[str] = (), quiet: bool = False) -> None:
        """Offline, the cache is all there is. What it lacks is an error once it is needed."""
        try:
            if not self._local:
                self._download(*patterns, skip=skip, quiet=quiet)
        except LocalEntryNotFoundError as error:
            warnings.warn(str(error), stacklevel=1)

    def _download(self, *patterns: str, skip: Sequence[str] = (), quiet: bool = False) -> Path:
        """The folder in the hub's cache that holds config.json and these files."""
        options = {key: value for key, value in self._hub.items() if key != "proxies"}
        patterns = (reader.CONFIG, *patterns)  # the client complains if no file matches
        for option, names in (("allow_patterns", patterns), ("ignore_patterns", skip)):
            options[option] = [posixpath.join(self._subfolder, name) for name in names]
        return Path(snapshot_download(self.name, tqdm_class=_Quiet if quiet else None, **options))


class _Quiet(tqdm):
    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, disable=True, total=options.get("total"))
