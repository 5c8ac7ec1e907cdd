"""transformers' private names, but for its server's, so that a new version changes one file."""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import HfApi
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    ConversionOps,
    WeightConverter,
    WeightRenaming,
    rename_source_key,
    revert_weight_conversion,
)
from transformers.core_model_loading import dot_natural_key as natural_order
from transformers.integrations.accelerate import get_device
from transformers.integrations.finegrained_fp8 import ALL_FP8_EXPERTS_FUNCTIONS
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS
from transformers.modeling_utils import remove_tied_weights_from_state_dict

__all__ = [
    "ALL_EXPERTS_FUNCTIONS",
    "ALL_FP8_EXPERTS_FUNCTIONS",
    "ConversionOps",
    "get_device",
    "natural_order",
    "remove_tied_weights_from_state_dict",
]


# Configs


def decode_special_floats(settings: dict[str, Any]) -> dict[str, Any]:
    """config.json spells infinity and NaN as objects."""
    return PreTrainedConfig._decode_special_floats(settings)


def set_experts_implementation(config: Any, name: str) -> None:
    config._experts_implementation_internal = name


# Modules


def from_config(kind: Any, config: PreTrainedConfig, dtype: torch.dtype) -> PreTrainedModel:
    return kind._from_config(config, dtype=dtype)


def allow_casts(model: nn.Module) -> None:
    """transformers refuses `.half()` and `.float()` on a model that it has marked as quantised."""
    vars(model).pop("is_quantized", None)


def unmark_quantized(module: nn.Module) -> None:
    for key in ("hf_quantizer", "is_quantized", "quantization_method"):
        vars(module).pop(key, None)
    if isinstance(config := vars(module).get("config"), PreTrainedConfig):
        vars(config).pop("quantization_config", None)


def holds_adapters(model: nn.Module) -> bool:
    return getattr(model, "_hf_peft_config_loaded", False)


def init_weights(model: PreTrainedModel, module: nn.Module) -> None:
    """Initialise one module's own tensors, as `model` would."""
    model._init_weights(module)


def mark_initialized(module: nn.Module) -> None:
    vars(module)["_is_hf_initialized"] = True


# Checkpoints


def ties(model: PreTrainedModel) -> dict[str, str]:
    """Each tied tensor, with the one that it takes its values from. Loading obeys changes."""
    return model.all_tied_weights_keys


def optional_keys(model: PreTrainedModel) -> list[str]:
    """Patterns of the tensors that a checkpoint may lack."""
    return list(model._keys_to_ignore_on_load_missing or ())


def skipped_keys(model: PreTrainedModel) -> list[str]:
    """Patterns of the tensors that a checkpoint may hold besides the model's."""
    return list(model._keys_to_ignore_on_load_unexpected or ())


def float32_modules(model: PreTrainedModel) -> set[str]:
    """Patterns of the modules that the model wants in float32."""
    return {*(model._keep_in_fp32_modules or ()), *(model._keep_in_fp32_modules_strict or ())}


def mend_float32_norms(model: PreTrainedModel) -> None:
    """In 5.17, DeepSeek-V4 asks for float32 norms, whose results its BF16 layers then refuse.

    transformers' own FP8 loader ignores that wish, and so must we.
    """
    if model.config.model_type == "deepseek_v4":
        norm: Any = model.base_model.norm
        weight = {"weight": torch.empty_like(norm.weight, dtype=torch.float32)}
        x = torch.empty_like(norm.weight, dtype=torch.bfloat16)
        if torch.func.functional_call(norm, weight, x).dtype != x.dtype:
            wide = model._keep_in_fp32_modules_strict or ()
            model._keep_in_fp32_modules_strict = {name for name in wide if "norm" not in name}


class Conversions:
    """What transformers does to a checkpoint's tensors on their way into `model`."""

    def __init__(self, model: PreTrainedModel, key_mapping: dict[str, str] | None) -> None:
        self._model, self._all = model, get_model_conversion_mapping(model, key_mapping)
        self._renamings = [t for t in self._all if isinstance(t, WeightRenaming)]
        self._converters = [t for t in self._all if isinstance(t, WeightConverter)]
        self._by_pattern = {p: c for c in self._converters for p in c.source_patterns}

    def rename(self, name: str, state: Mapping[str, Tensor]) -> tuple[str, str | None]:
        """The key of a stored tensor, and the pattern of the converter that reshapes it, if any."""
        prefix, keys = self._model.base_model_prefix, state
        key, pattern = rename_source_key(name, self._renamings, self._converters, prefix, keys)  # type: ignore[arg-type]
        return (name, None) if key not in state and name in state else (key, pattern)

    def targets(self, key: str, pattern: str) -> list[str]:
        """All the keys that the converter makes along with its first."""
        targets = self._by_pattern[pattern].target_patterns
        return [key.replace(targets[0], target) for target in targets]

    def run(
        self, key: str, sources: Iterable[tuple[str, str, Tensor]], model: Any
    ) -> dict[str, Tensor]:
        """Convert tensors, each given with its name and its pattern. `model` tells shapes."""
        sources = list(sources)
        converter = copy.deepcopy(self._by_pattern[sources[0][1]])
        for name, pattern, tensor in sources:
            converter.add_tensor(key, name, pattern, tensor)  # type: ignore[arg-type]
        made = converter.convert(key, model=model, config=self._model.config)
        return {name: t[0] if isinstance(t, list) else t for name, t in made.items()}

    def used(self) -> list[Any]:
        """Those that some name has taken, which saving undoes."""
        return [transform for transform in self._all if transform.was_used()]


def without_converters_of(transforms: Sequence[Any], keys: Iterable[str]) -> list[Any]:
    """Leave out the converters that would take any of these keys for a stored tensor's name."""
    return [
        transform
        for transform in transforms
        if not isinstance(transform, WeightConverter)
        or not any(transform.rename_source_key(key)[1] for key in keys)
    ]


def revert_conversions(
    skeleton: PreTrainedModel, model: nn.Module, state: dict[str, Tensor]
) -> dict[str, Tensor]:
    """The tensors as the files that `model` was loaded from had them."""
    made = getattr(model, "_weight_conversions", None)
    steps = [step for transform in made or () for step in getattr(transform, "operations", ())]
    dequantized = any(hasattr(step, "hf_quantizer") for step in steps)
    set_conversions_made(skeleton, None if dequantized else made)
    return revert_weight_conversion(skeleton, state)


def was_loaded(model: nn.Module) -> bool:
    """Whether `from_pretrained` made this model. One built from a config has a name too."""
    return "_weight_conversions" in vars(model)


def set_conversions_made(model: nn.Module, transforms: Sequence[Any] | None) -> None:
    vars(model)["_weight_conversions"] = transforms


def start_upload(
    model: PreTrainedModel,
    folder: Path,
    repo_id: str | None = None,
    token: Any = None,
    private: bool | None = None,
    **commit: Any,
) -> Callable[[], None]:
    """Create the repository. The result uploads the files that have changed by then."""
    folder.mkdir(parents=True, exist_ok=True)
    name = repo_id or folder.resolve().name
    repo = HfApi().create_repo(name, token=token, private=private, exist_ok=True).repo_id
    before = model._get_files_timestamps(folder)

    def upload() -> None:
        model._upload_modified_files(str(folder), repo, before, token=token, **commit)

    return upload


# Generation


def attention_implementation(config: PreTrainedConfig) -> str | None:
    return config._attn_implementation


def set_attention_implementation(config: PreTrainedConfig, name: str) -> None:
    """Of this config alone, and not of those that it holds."""
    config._attn_implementation_internal = name


def is_recording_hook(hook: Any) -> bool:
    """transformers leaves these behind once it has been asked for hidden states. They idle."""
    return getattr(hook, "__module__", None) == "transformers.utils.output_capturing"
