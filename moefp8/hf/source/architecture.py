"""From the settings in config.json to a model on the meta device."""

import copy
import re
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import transformers
from transformers import CONFIG_MAPPING, PreTrainedConfig, PreTrainedModel

from moefp8.checkpoint.reader import CONFIG
from moefp8.hf import compat

QUANTIZATION_KEYS = ("quantization_config", "compression_config")
EXCLUDED = "moefp8_exclude"  # the experts modules that stay floats
_WEIGHTS_FILE = "transformers_weights"
_STOP = "none that transformers can read. Load this checkpoint with moefp8.from_pretrained"
# Far above any real model. Building one beyond them would take minutes, or all the memory.
LIMITS = {
    r"(num|n)_(\w+_)?layers|(en|de)coder_layers|depth": 1024,
    r"(num|n|moe_num)_(\w+_)?experts": 65_536,
    r"(\w+_)?(hidden|intermediate)_size|d_model": 1 << 20,
}
_SAME_ARCHITECTURE = {"kimi_k2": "deepseek_v3"}
_HEADS = (  # for a config that names no class. The fullest model comes first
    *("FOR_MULTIMODAL_LM", "FOR_IMAGE_TEXT_TO_TEXT", "FOR_CAUSAL_LM"),
    *("FOR_SEQ_TO_SEQ_CAUSAL_LM", "FOR_TOKEN_CLASSIFICATION"),
)


def sections(settings: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The settings, and those of each part of the model."""
    yield settings
    for key, value in list(settings.items()):
        if isinstance(value, dict) and key.endswith("_config") and key not in QUANTIZATION_KEYS:
            yield from sections(value)


def without_quantization(settings: dict[str, Any]) -> dict[str, Any]:
    settings = copy.deepcopy(settings)
    for section in sections(settings):
        for key in QUANTIZATION_KEYS:
            section.pop(key, None)
    mark_excluded(settings, ())
    stop_transformers(settings, False)
    return settings


def float_config(config: PreTrainedConfig) -> PreTrainedConfig:
    """A copy that says nothing of quantisation."""
    config = copy.deepcopy(config)
    for part in (config, config.get_text_config()):
        vars(part).pop("quantization_config", None)
    mark_excluded(vars(config), ())
    stop_transformers(vars(config), False)
    return config


def mark_excluded(settings: dict[str, Any], modules: Iterable[str]) -> None:
    settings.pop(EXCLUDED, None)
    if names := list(modules):
        settings[EXCLUDED] = names


def stop_transformers(settings: dict[str, Any], stop: bool) -> None:
    """transformers refuses a name that is no weights file's, and its error quotes that name."""
    if stop:
        settings[_WEIGHTS_FILE] = _STOP
    elif settings.get(_WEIGHTS_FILE) == _STOP:
        del settings[_WEIGHTS_FILE]


def mark_fp8_experts(settings: dict[str, Any]) -> None:
    """DeepSeek-V4's config names the experts' type apart from its quantization_config."""
    for section in sections(settings):
        if "expert_dtype" in section:
            section["expert_dtype"] = "fp8"


def build_config(
    path: object, settings: dict[str, Any], overrides: dict[str, Any]
) -> tuple[PreTrainedConfig, dict[str, Any]]:
    """The config of the float model, and those of `overrides` that are not settings of it."""
    settings = compat.decode_special_floats(without_quantization(settings))
    for section in sections(settings):
        section.pop("auto_map", None)
        for key in ("dtype", "torch_dtype"):  # some tools put the quantised weights' type there
            if re.search(r"float8|fp8|int|auto", str(section.get(key))):
                del section[key]
    for section in sections(settings | overrides):
        _check_limits(path, section)
    kind = str(settings.get("model_type"))
    kind = settings["model_type"] = _SAME_ARCHITECTURE.get(kind, kind)
    if kind not in CONFIG_MAPPING:
        raise ValueError(
            f"{path} has the model_type {kind!r}, which this transformers does not have. "
            "moefp8 runs no remote code: load it yourself and call moefp8.replace_experts"
        )
    try:
        config_class: Any = CONFIG_MAPPING[kind]
        return config_class.from_dict(settings, return_unused_kwargs=True, **overrides)
    except Exception as error:  # transformers' validators have error types of their own
        raise ValueError(f"{path} is not valid: {error}{_suspects(settings)}") from error


def _check_limits(path: object, section: dict[str, Any]) -> None:
    for key, value in section.items():
        for pattern, limit in LIMITS.items():
            if isinstance(value, int | float) and value > limit and re.fullmatch(pattern, key):
                raise ValueError(f"{path} has {key} = {value:,}, and the limit is {limit:,}")
    top_k = section.get("num_experts_per_tok")
    for key in ("num_experts", "num_local_experts", "n_routed_experts"):
        experts = section.get(key)
        if isinstance(top_k, int) and isinstance(experts, int) and 1 < experts < top_k:
            raise ValueError(f"{path} has num_experts_per_tok = {top_k}, but {key} = {experts}")


def _suspects(settings: dict[str, Any]) -> str:
    """Errors such as a division by zero name no setting."""
    found = [
        f"{key} = {value}"
        for section in sections(settings)
        for key, value in section.items()
        if type(value) is int and value < 1 and re.search(r"(heads|size|dim|experts)$", key)
    ]
    return f" (it has {', '.join(found)})" if found else ""


def skeleton(config: PreTrainedConfig) -> PreTrainedModel:
    """The whole model of this config on the meta device, with its towers if it has any."""
    kind = model_class(config)
    try:
        with torch.device("meta"):
            return compat.from_config(kind, copy.deepcopy(config), torch.bfloat16)
    except KeyError as error:  # the name of an activation, for instance
        raise ValueError(f"{CONFIG} names {error}, which transformers lacks") from error
    except Exception as error:  # the model's code, which may raise anything
        raise ValueError(
            f"{kind.__name__} cannot be built from this {CONFIG}: {error}"
            + _suspects(config.to_dict())
        ) from error


def skeleton_of(model: PreTrainedModel) -> PreTrainedModel:
    """The float model of the same class and config, on the meta device."""
    with torch.device("meta"):
        return type(model)(float_config(model.config))


def model_class(config: PreTrainedConfig) -> Any:
    """The one that `architectures` names, or else the fullest."""
    tables = [getattr(transformers, f"MODEL_{head}_MAPPING") for head in _HEADS]
    usual = [table[type(config)] for table in tables if type(config) in table]
    bare = transformers.MODEL_MAPPING.get(type(config), None)
    for name in config.architectures if isinstance(config.architectures, list) else ():
        named = getattr(transformers, str(name), None)
        if getattr(named, "config_class", None) is type(config):
            return named
    for kind in filter(None, (*usual, bare)):
        return kind
    raise ValueError(
        f'{CONFIG} must name a class for {config.model_type} under "architectures", got '
        f"{config.architectures}"
    )
