"""Every private name of transformers that moefp8 uses, so that a new version changes one file."""

from collections.abc import Sequence
from typing import Any

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    ConversionOps,
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)
from transformers.integrations.accelerate import get_device
from transformers.integrations.finegrained_fp8 import ALL_FP8_EXPERTS_FUNCTIONS
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS
from transformers.modeling_utils import remove_tied_weights_from_state_dict
from transformers.utils.hub import convert_file_size_to_int

__all__ = [
    "ALL_EXPERTS_FUNCTIONS",
    "ALL_FP8_EXPERTS_FUNCTIONS",
    "Concatenate",
    "ConversionOps",
    "MergeModulelist",
    "WeightConverter",
    "WeightRenaming",
    "convert_file_size_to_int",
    "dot_natural_key",
    "get_device",
    "get_model_conversion_mapping",
    "remove_tied_weights_from_state_dict",
    "rename_source_key",
    "revert_weight_conversion",
]


# Configs


def decode_special_floats(settings: dict[str, Any]) -> dict[str, Any]:
    """config.json spells infinity and NaN as objects."""
    return PreTrainedConfig._decode_special_floats(settings)


def set_experts_implementation(config: Any, name: str) -> None:
    config._experts_implementation_internal = name


# Modules


def init_weights(model: PreTrainedModel, module: nn.Module) -> None:
    """Initialise one module's own tensors, as `model` would."""
    model._init_weights(module)


def mark_initialized(module: nn.Module) -> None:
    vars(module)["_is_hf_initialized"] = True


# Checkpoints


def optional_keys(model: PreTrainedModel) -> list[str]:
    """Patterns of the tensors that a checkpoint may lack."""
    return list(model._keys_to_ignore_on_load_missing or ())


def float32_modules(model: PreTrainedModel) -> set[str]:
    """Patterns of the modules that the model wants in float32."""
    return {*(model._keep_in_fp32_modules or ()), *(model._keep_in_fp32_modules_strict or ())}


def conversions_made(model: nn.Module) -> list[Any] | None:
    """The renamings and conversions that loading applied, which saving undoes."""
    return getattr(model, "_weight_conversions", None)


def set_conversions_made(model: nn.Module, transforms: Sequence[Any] | None) -> None:
    vars(model)["_weight_conversions"] = transforms


# Generation


def attention_implementation(config: PreTrainedConfig) -> str | None:
    return config._attn_implementation


def set_attention_implementation(config: PreTrainedConfig, name: str) -> None:
    """Of this config alone, and not of those that it holds."""
    config._attn_implementation_internal = name


def is_recording_hook(hook: Any) -> bool:
    """transformers leaves these behind once it has been asked for hidden states. They idle."""
    return getattr(hook, "__module__", None) == "transformers.utils.output_capturing"
