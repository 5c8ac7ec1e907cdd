"""A model on the hub or on disk: its files, its config, and its float model without weights."""

import contextlib
import copy
import os
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from huggingface_hub.errors import LocalEntryNotFoundError
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoModelForCausalLM,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.utils.hub import cached_file, cached_files

from moefp8.checkpoint import formats, reader
from moefp8.checkpoint.reader import Checkpoint, read_json

HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "token")
WEIGHT_FILES = (
    *("*.safetensors", "*.safetensors.index*.json", "*.bin", "*.bin.index.json"),
    *("*.pt", "*.pth", "*.ckpt", "*.gguf", "*.h5", "*.msgpack", "*.onnx"),
)
_TOKENIZER_FILES = ("tokenizer*", "vocab.*", "*.model")
_SAME_ARCHITECTURE = {"kimi_k2": "deepseek_v3"}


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
            if not (self.folder / reader.CONFIG).is_file():
                raise FileNotFoundError(f"{self.folder} holds no {reader.CONFIG}")
        elif os.path.isfile(self.name):
            raise NotADirectoryError(f"{self.name} is a file: name the model's folder")
        elif not isinstance(name, str) or self.name.startswith((".", os.sep)):
            raise FileNotFoundError(f"there is no folder {self.name}")
        else:
            path = cached_file(self.name, reader.CONFIG, subfolder=self._subfolder, **self._hub)
            self.folder = Path(str(path)).parent
            # Every other file comes from the same commit, even if the branch moves meanwhile.
            snapshot = Path(str(path)).parents[len(Path(self._subfolder).parts)]
            self._hub["revision"] = snapshot.name
        self.settings = read_json(self.folder / reader.CONFIG)

    def quantization(self) -> dict[str, Any] | None:
        for settings in (self.settings, self.settings.get("text_config") or {}):
            if found := settings.get("quantization_config") or settings.get("compression_config"):
                return found
        if self._fetch(formats.MODELOPT_CONFIG):
            return read_json(self.folder / formats.MODELOPT_CONFIG).get("quantization")
        return None

    def granularities(self) -> frozenset[str]:
        """What a scale may cover in these files. A format that is not ours to read raises."""
        return formats.granularities(self.quantization())

    def config(self, **overrides: Any) -> tuple[PreTrainedConfig, dict[str, Any]]:
        """The config of the float model, and those of `overrides` that are not settings of it."""
        settings = PreTrainedConfig._decode_special_floats(copy.deepcopy(self.settings))
        for part in (settings, settings.get("text_config") or {}):
            for key in ("quantization_config", "compression_config", "auto_map"):
                part.pop(key, None)
        kind = str(settings.get("model_type"))
        kind = settings["model_type"] = _SAME_ARCHITECTURE.get(kind, kind)
        if kind not in CONFIG_MAPPING:
            raise ValueError(
                f"{self.name} has the model_type {kind!r}, which this transformers does not have. "
                "moefp8 runs no remote code: load it yourself and call moefp8.replace_experts"
            )
        try:
            config_class: Any = CONFIG_MAPPING[kind]
            return config_class.from_dict(settings, return_unused_kwargs=True, **overrides)
        except Exception as error:  # transformers' validators have error types of their own
            raise ValueError(f"{self.folder / reader.CONFIG} is not valid: {error}") from error

    def generation_config(self) -> GenerationConfig:
        if self._fetch("generation_config.json"):
            return GenerationConfig.from_dict(read_json(self.folder / "generation_config.json"))
        return GenerationConfig.from_model_config(copy.deepcopy(self.settings))

    def tokenizer(self, trust_remote_code: bool = False) -> Any:
        if self._local and not any(any(self.folder.glob(name)) for name in _TOKENIZER_FILES):
            raise FileNotFoundError(f"{self.folder} holds no tokenizer")
        return AutoTokenizer.from_pretrained(
            self.name,
            config=self.config()[0],
            subfolder=self._subfolder,
            trust_remote_code=trust_remote_code,
            **self._hub,
        )

    def checkpoint(self) -> Checkpoint:
        if not self._local:
            entry = next((name for name in reader.ENTRY_POINTS if self._fetch(name)), None)
            if entry is None:
                raise reader.no_weights(self.name, pickled=False)
            if entry != reader.SINGLE_FILE:
                shards = sorted(set(reader.read_index(self.folder / entry).values()))
                cached_files(self.name, shards, subfolder=self._subfolder, **self._hub)
        return Checkpoint(self.folder)

    def side_files(self) -> list[Path]:
        """The tokenizer, the generation config, the licence: whatever is not weights or config."""
        if not self._local:
            options = {key: value for key, value in self._hub.items() if key != "proxies"}
            prefix = f"{self._subfolder}/" if self._subfolder else ""
            skipped = [*WEIGHT_FILES, f"{prefix}*/*"]
            with contextlib.suppress(LocalEntryNotFoundError):  # offline, the cache is all there is
                snapshot_download(
                    self.name, allow_patterns=f"{prefix}*", ignore_patterns=skipped, **options
                )
        return sorted(
            file
            for file in self.folder.iterdir()
            if file.is_file() and not any(map(file.match, (reader.CONFIG, ".*", *WEIGHT_FILES)))
        )

    def _fetch(self, file: str) -> bool:
        if not self._local:
            cached_file(
                self.name,
                file,
                subfolder=self._subfolder,
                _raise_exceptions_for_missing_entries=False,
                _raise_exceptions_for_connection_errors=False,
                **self._hub,
            )
        return (self.folder / file).is_file()


def skeleton(config: PreTrainedConfig) -> PreTrainedModel:
    """The causal language model of this config on the meta device."""
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise ValueError(
            f"{config.model_type} is no causal language model: load it with transformers and call "
            "moefp8.replace_experts"
        )
    try:
        with torch.device("meta"):
            return AutoModelForCausalLM.from_config(copy.deepcopy(config), dtype=torch.bfloat16)
    except KeyError as error:  # the name of an activation, for instance
        raise ValueError(f"{reader.CONFIG} names {error}, which transformers lacks") from error
