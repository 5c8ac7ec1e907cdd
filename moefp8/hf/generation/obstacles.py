"""What a graph cannot hold. Each check raises an `Obstacle` that says why."""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn.modules import module as torch_modules
from transformers import GenerationConfig, GenerationMixin

from moefp8.hf import compat
from moefp8.layers import ExpertParallel

_PLAIN_ATTENTION = ("eager", "sdpa", "flex_attention")
_RECORDINGS = ("output_attentions", "output_hidden_states", "output_router_logits")


class Obstacle(Exception):
    """Its message ends the sentence "This runs without graphs, because ..."."""


def settings_of(model: Any, options: dict[str, Any]) -> GenerationConfig:
    """The settings that a call of `generate` with these options will have."""
    settings = copy.copy(model.generation_config)
    given = vars(options.get("generation_config") or settings)
    vars(settings).update({key: value for key, value in given.items() if value is not None})
    vars(settings).update({key: options[key] for key in options.keys() & vars(settings).keys()})
    return settings


def check_call(model: Any, settings: GenerationConfig, options: dict[str, Any]) -> None:
    mode = settings.get_generation_mode(options.get("assistant_model")).value
    if mode not in ("greedy_search", "sample"):
        raise Obstacle(f"it is {mode.replace('_', ' ')}")
    if settings.use_cache is False:
        raise Obstacle("use_cache is off")
    if settings.cache_implementation not in (None, "dynamic", "hybrid"):  # three names for one
        raise Obstacle(f"cache_implementation is {settings.cache_implementation!r}")
    for name in ("custom_generate", "synced_gpus", "disable_compile", *_RECORDINGS):
        if options.get(name, getattr(settings, name, None) or getattr(model.config, name, None)):
            raise Obstacle(f"{name} is set")
    if torch.is_autocast_enabled(model.device.type):
        raise Obstacle("autocast is on")


def check_class(plain: Any) -> None:
    if plain.generate is not GenerationMixin.generate:
        raise Obstacle(f"{plain.__name__} has a generate of its own")


def check_model(model: Any) -> None:
    if model.config.is_encoder_decoder:
        raise Obstacle("the model has an encoder and a decoder")
    attention = compat.attention_implementation(model.config.get_text_config(decoder=True))
    if attention not in _PLAIN_ATTENTION and "flash" not in str(attention):
        raise Obstacle(f"its attention is {attention!r}, which moefp8 does not know")
    devices = {tensor.device for module in model.modules() for tensor in tensors_of(module)}
    if len(devices) > 1:
        places = sorted("offloaded" if d.type == "meta" else str(d) for d in devices)
        raise Obstacle(f"the weights are in several places ({', '.join(places)})")
    if torch_modules._global_forward_hooks or torch_modules._global_forward_pre_hooks:
        raise Obstacle("there are forward hooks on all modules")
    for name, module in model.named_modules():
        if flaw := _flaw(module):
            raise Obstacle(f"{name or 'the model'} {flaw}")


def tensors_of(module: nn.Module) -> Iterator[Tensor]:
    """A module's own parameters and buffers, in a fifth of the time that its methods take."""
    return (t for t in (*module._parameters.values(), *module._buffers.values()) if t is not None)


def _is_ours(function: object) -> bool:
    return str(getattr(function, "__module__", "")).startswith("moefp8.")


def _flaw(module: nn.Module) -> str | None:
    hooks = (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
    if not all(compat.is_recording_hook(hook) or _is_ours(hook) for hook in hooks):
        return "has forward hooks"
    forward = vars(module).get("forward")
    if forward and not _is_ours(forward):
        return "has had its forward replaced"
    if isinstance(module, ExpertParallel) or any(type(t) is DTensor for t in tensors_of(module)):
        return "is spread over several processes"
    if module.training:
        return "is in training mode: call model.eval()"
    return None
