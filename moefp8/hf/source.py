"""A model on the hub or on disk: its files, its config, and its float model without weights."""

import contextlib
import copy
import glob
import os
import posixpath
from collections.abc import Sequence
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

from moefp8.checkpoint import formats, reader
from moefp8.checkpoint.reader import Checkpoint, read_json
from moefp8.hf import compat

HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "token")
WEIGHT_FILES = (
    *("*.safetensors", "*.safetensors.index*.json", "*.bin", "*.bin.index.json"),
    *("*.pt", "*.pth", "*.ckpt", "*.gguf", "*.h5", "*.msgpack", "*.onnx"),
)
GENERATION_CONFIG = "generation_config.json"
_SETTINGS = (reader.CONFIG, GENERATION_CONFIG, formats.MODELOPT_CONFIG)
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
        elif os.path.isfile(self.name):
            raise NotADirectoryError(f"{self.name} is a file: name the model's folder")
        elif not isinstance(name, str) or self.name.startswith((".", os.sep)):
            raise FileNotFoundError(f"there is no folder {self.name}")
        else:
            snapshot = self._download(*_SETTINGS)
            self.folder = snapshot / self._subfolder
            # Every other file comes from the same commit, even if the branch moves meanwhile.
            self._hub["revision"] = snapshot.name
        if not (self.folder / reader.CONFIG).is_file():
            raise FileNotFoundError(f"{self.folder} holds no {reader.CONFIG}")
        self.settings = read_json(self.folder / reader.CONFIG)

    def quantization(self) -> dict[str, Any] | None:
        for settings in (self.settings, self.settings.get("text_config") or {}):
            if found := settings.get("quantization_config") or settings.get("compression_config"):
                return found
        if (self.folder / formats.MODELOPT_CONFIG).is_file():
            return read_json(self.folder / formats.MODELOPT_CONFIG).get("quantization")
        return None

    def granularities(self) -> frozenset[str]:
        """What a scale may cover in these files. A format that is not ours to read raises."""
        return formats.granularities(self.quantization())

    def config(self, **overrides: Any) -> tuple[PreTrainedConfig, dict[str, Any]]:
        """The config of the float model, and those of `overrides` that are not settings of it."""
        settings = compat.decode_special_floats(copy.deepcopy(self.settings))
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
        if (self.folder / GENERATION_CONFIG).is_file():
            return GenerationConfig.from_dict(read_json(self.folder / GENERATION_CONFIG))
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
            self._download(*reader.ENTRY_POINTS)
            self._download(*map(glob.escape, reader.shard_names(self.folder)))
        return Checkpoint(self.folder)

    def side_files(self) -> list[Path]:
        """The tokenizer, the generation config, the licence: whatever is not weights or config."""
        if not self._local:
            with contextlib.suppress(LocalEntryNotFoundError):  # offline, the cache is all there is
                self._download("*", skip=(*WEIGHT_FILES, "*/*"))
        return sorted(
            file
            for file in self.folder.iterdir()
            if file.is_file() and not any(map(file.match, (reader.CONFIG, ".*", *WEIGHT_FILES)))
        )

    def _download(self, *patterns: str, skip: Sequence[str] = ()) -> Path:
        """The folder in the hub's cache that holds these files."""
        options = {key: value for key, value in self._hub.items() if key != "proxies"}
        wanted, skipped = (
            [posixpath.join(self._subfolder, p) for p in ps] for ps in (patterns, skip)
        )
        return Path(
            snapshot_download(self.name, allow_patterns=wanted, ignore_patterns=skipped, **options)
        )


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
