"""The cache of earlier turns. It is used only where that is the same as reading them again."""

from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, DynamicLayer
from transformers.cache_utils import LinearAttentionCacheLayerMixin

from moefp8.cli.conversation.limits import steady_length
from moefp8.hf.generation import CACHE_NAMES

# A model with a recurrent state, or with a cache of its own, may take several new tokens for a new
# text, and forget the old without an error, as Jamba does. The tests show that these go on.
_RESUMING = (
    *("bailing_hybrid", "deepseek_v4", "glm5_next", "granitemoehybrid", "inkling", "inkling2"),
    *("inkling2_loop", "kimi_linear", "lara_mini", "lfm2_moe", "nemotron_h", "qwen3_5_moe"),
    *("qwen3_next", "qwen4_exp", "qwen4_moe", "zaya"),
)


class Memory:
    def __init__(self, config: Any) -> None:
        kind = config.get_text_config(decoder=True).model_type
        self._resumes = kind.removesuffix("_text") in _RESUMING
        self._steady = steady_length(config)
        self.clear()

    def clear(self) -> None:
        self._kept: dict[str, Any] = {}
        self._tokens = torch.zeros(0, dtype=torch.long)

    def keep(self, output: Any) -> None:
        """From what `generate` returns."""
        self._tokens = output.sequences[0, :-1].cpu()  # the model has not read its last token
        name = next((name for name in CACHE_NAMES if name in output), None)
        self._kept = {name: output[name]} if name and self._goes_on(output[name]) else {}

    def take(self, tokens: Tensor) -> dict[str, Any]:
        """As much of the cache as `tokens` begin with, as an argument of `generate`."""
        taken, self._kept = self._kept, {}
        most = min(len(self._tokens), len(tokens) - 1)
        shared = int((self._tokens[:most] == tokens[:most]).cumprod(0).sum())
        if not shared or max(len(self._tokens), len(tokens)) > self._steady:
            return {}
        if surplus := len(self._tokens) - shared:  # a template may rewrite earlier turns
            for cache in taken.values():
                # A window, a compressed or a recurrent state cannot go back.
                if any(type(layer) is not DynamicLayer for layer in cache.layers):
                    return {}
                cache.crop(-surplus)
        return taken

    def _goes_on(self, cache: Any) -> bool:
        return type(cache) is DynamicCache and (self._resumes or all(map(_attends, cache.layers)))


def reset_rope(model: Any, tokens: Tensor) -> None:
    """Before a prompt. Dynamic RoPE keeps its longest length until it sees a short one."""
    if tokens.shape[1] >= steady_length(model.config):
        with torch.no_grad():
            model(input_ids=tokens[:, :1])


def _attends(layer: Any) -> bool:
    """Whether it is one of transformers' common layers, with no recurrent state."""
    common = type(layer).__module__ == DynamicLayer.__module__
    return common and not isinstance(layer, LinearAttentionCacheLayerMixin)
