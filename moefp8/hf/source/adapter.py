"""A PEFT adapter's files, and the base model that they call for."""

import importlib.util
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from moefp8.checkpoint import reader
from moefp8.checkpoint.reader import ADAPTER_CONFIG
from moefp8.hf.source.repository import UNCACHED, Repository

WEIGHTS, _PICKLE = "adapter_model.safetensors", "adapter_model.bin"
_BASE = "base_model_name_or_path"


class Adapter:
    def __init__(self, files: Repository) -> None:
        self.files, self.folder = files, files.holder(ADAPTER_CONFIG) or files.folder
        self.settings = reader.read_json(self.folder / ADAPTER_CONFIG)

    def base(self, options: Mapping[str, Any]) -> Repository:
        path, name = self.folder / ADAPTER_CONFIG, self.settings.get(_BASE)
        if not name or not isinstance(name, str):
            raise ValueError(f'{path} must name its base model under "{_BASE}", got {name!r}')
        try:
            return Repository(name, {"revision": self.settings.get("revision"), **options})
        except (OSError, ValueError) as error:
            raise OSError(f"{path} names a base model that cannot be had: {error}") from error

    def config(self) -> Any:
        if importlib.util.find_spec("peft") is None:
            raise ImportError(f"{self.files.name} holds an adapter, which needs `pip install peft`")
        import peft

        try:
            peft.PeftType(self.settings.get("peft_type"))  # whose error names the setting
            return peft.PeftConfig.from_peft_type(**self.settings)
        except Exception as error:  # PEFT's validators, on values of any type
            raise ValueError(f"{self.folder / ADAPTER_CONFIG} is not valid: {error!r}") from error

    def tensors(self) -> dict[str, Tensor]:
        self.files.fetch(WEIGHTS)
        if not (self.folder / WEIGHTS).exists():
            if (self.folder / _PICKLE).exists():
                raise ValueError(
                    f"{self.folder / _PICKLE} is a pickle, which can run code as it loads. If you "
                    "trust it, load the base model and call its load_adapter"
                )
            if not self.files.local:
                raise FileNotFoundError(f"{WEIGHTS} of {self.files.name} is absent, or {UNCACHED}")
        handle = reader.open_file(self.folder / WEIGHTS)
        return {name: handle.get_tensor(name) for name in handle.offset_keys()}
