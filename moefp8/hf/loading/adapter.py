"""Applying an adapter to a model with quantised experts."""

import re
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel

from moefp8.checkpoint.reader import ADAPTER_CONFIG
from moefp8.core.checks import MERGE_FIRST
from moefp8.hf import methods
from moefp8.hf.experts.form import GATE_UP_BIAS
from moefp8.hf.layout import ModelLayout
from moefp8.hf.source.adapter import Adapter

_PREFIX = "base_model.model."  # of every name that PEFT writes
_TEXT = re.compile(r"model\.(?=layers\.|embed_tokens\.)")


class Applier:
    """Reads the adapter at once, so that one that cannot be applied is refused early."""

    def __init__(
        self, adapter: Adapter, layout: ModelLayout, floats: Iterable[str], name: str = "default"
    ) -> None:
        """`floats` are the experts modules that are not quantised."""
        self.folder, self.name, self.config = adapter.folder, name, adapter.config()
        self.tensors = {key.removeprefix(_PREFIX): t for key, t in adapter.tensors().items()}
        self._enter_text_model(layout.skeleton)
        allowed = tuple(f"{module}." for module in floats)
        for key in self.tensors:
            if ".experts." in key and ".lora_" in key and not key.startswith(allowed):
                raise ValueError(f"a PEFT adapter cannot target FP8 experts ({key}). {MERGE_FIRST}")

    def _enter_text_model(self, model: Any) -> None:
        """An adapter for the text model of a multimodal checkpoint has the names of that alone."""
        names = {module: name for name, module in model.named_modules()}
        decoder = names.get(model.get_decoder())
        if not decoder or "model.layers" in names.values():
            return
        if any(map(_TEXT.match, self.tensors)):
            self.tensors = {_renamed(key, decoder): t for key, t in self.tensors.items()}
            # A tower may have layers of the same names.
            adapted = {key.rpartition(".lora_")[0] for key in self.tensors} - {""}
            self.config.target_modules = adapted or self.config.target_modules

    def apply(self, model: Any) -> None:
        """By PEFT's code: transformers' loses DoRA's magnitudes, and only logs what it lacks."""
        from peft import set_peft_model_state_dict

        where, name = f"the adapter in {self.folder}", self.name
        before = set(model.parameters())
        try:
            model.add_adapter(self.config, name)
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"{self.folder / ADAPTER_CONFIG} cannot be applied: {error}"
            ) from error
        own = {key: t for key, t in model.named_parameters() if t not in before}
        for key in (key for key, tensor in own.items() if tensor.is_meta):
            raise ValueError(
                f"{where} cannot be applied to {key}, whose layer is offloaded. {MERGE_FIRST}"
            )
        try:
            report: Any = set_peft_model_state_dict(model, self.tensors, name)
        except KeyError as error:
            raise ValueError(f"{where} lacks {error}") from None
        except RuntimeError as error:
            raise ValueError(f"{where} does not fit its base model: {error}") from None
        for key in sorted(report.unexpected_keys):
            raise ValueError(
                f"{where} holds {key}, for which {type(model).__name__} has no place. If it is for "
                "another class, load that, and call moefp8.replace_experts"
            )
        for key in sorted(own.keys() & report.missing_keys):
            raise ValueError(f"{where} lacks {key}")
        for tensor in own.values():
            tensor.requires_grad_(False)
        model.eval()


def _renamed(key: str, decoder: str) -> str:
    return f"{decoder}.{key.removeprefix('model.')}" if _TEXT.match(key) else key


def guard_biases(model: nn.Module) -> None:
    """With bias="all", older versions of PEFT put the experts' biases into an adapter."""
    for part in model.modules():
        if isinstance(part, PreTrainedModel) and _biases(part):
            methods.override(part, "load_adapter", load_adapter)


def load_adapter(model: Any, *args: Any, **options: Any) -> Any:
    """transformers assigns such a bias, and so skips `load_state_dict`'s check of its order."""
    before, given = _biases(model), {}
    try:
        report = methods.beneath(model, "load_adapter", load_adapter)(model, *args, **options)
    finally:
        for name, bias in _biases(model).items():
            if bias is not before.get(name, bias):
                given[f"{name}.{GATE_UP_BIAS}"] = bias.detach()
                setattr(model.get_submodule(name), GATE_UP_BIAS, before[name])
    if given:
        model.load_state_dict(given, strict=False)
    return report


def _biases(model: nn.Module) -> dict[str, Tensor]:
    held = {name: module._parameters.get(GATE_UP_BIAS) for name, module in model.named_modules()}
    return {name: bias for name, bias in held.items() if bias is not None}
