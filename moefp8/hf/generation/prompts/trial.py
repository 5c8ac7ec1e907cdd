"""Whether a model gives the same for a prompt in parts, and with our attention.

A short prompt runs whole, and then in parts. Each module that uses the cache gets, in the parts,
what it got for the whole, so that no rounding builds up.
"""

import logging
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten
from transformers import Cache, DynamicCache
from transformers.modeling_layers import GradientCheckpointingLayer

from moefp8.hf import compat
from moefp8.hf.generation import replica
from moefp8.hf.generation.attention import prompt as attention
from moefp8.hf.generation.prompts.passes import Prompt
from moefp8.hf.generation.rewrites.trial import through, tolerance

ROWS, TOKENS, PART = 2, 12, 3
_LOGITS = 0.25  # of their size, since rounding may send a token to another expert

_log = logging.getLogger("moefp8")


def model_for_parts(model: Any, cache_name: str) -> Any:
    """A copy of the model, with our attention if that passes. None if it needs prompts whole."""
    kinds = [getattr(module, "rope_type", "") for module in model.modules()]
    if any(word in str(kinds) for word in ("dynamic", "longrope")):
        return None  # their angles depend on a pass's last position
    own = compat.attention_implementation(model.config.get_text_config(decoder=True))
    for name in dict.fromkeys((attention.NAMES.get(str(own), own), own)):
        candidate = replica.replicate(model, name)
        try:
            if _agrees(model, candidate, cache_name):
                return candidate
        except torch.OutOfMemoryError:
            raise
        except Exception:  # the model's code, which may raise anything
            _log.debug("A prompt could not be tried in parts", exc_info=True)
        _log.debug(f"A prompt in parts, with {name} attention, failed its trial")
    return None


@torch.no_grad()
def _agrees(model: Any, candidate: Any, cache_name: str) -> bool:
    own, tried = replica.copy_tree(model), replica.copy_tree(candidate)
    sites = {name: _Site() for name in _indexed(model)}
    for name, site in sites.items():
        replica.put(own, name, through(site.record, own.get_submodule(name)))
        replica.put(tried, name, through(site.compare, tried.get_submodule(name)))
    tokens = torch.arange(ROWS * TOKENS, device=model.device).view(ROWS, -1)
    given: dict[str, Any] = {"input_ids": tokens + 3, "position_ids": tokens[:1].expand(ROWS, -1)}
    given |= {"attention_mask": torch.ones_like(tokens), "use_cache": True, "logits_to_keep": 1}
    expected, got = (
        Prompt(given | {cache_name: DynamicCache(config=model.config)}, cache_name, ROWS, 0, TOKENS)
        .run(each, length)
        .logits
        for each, length in ((own, TOKENS), (tried, PART))
    )
    passed = [site.passed() for site in sites.values() if site.errors]
    return bool(passed) and all(passed) and bool(_errors(got, expected).min() < _LOGITS)


def _indexed(module: nn.Module, prefix: str = "") -> Iterator[str]:
    """The outermost modules within decoder layers that know their layer's index."""
    for name, child in module.named_children():
        if "layer_idx" in vars(child) and not isinstance(child, GradientCheckpointingLayer):
            yield prefix + name
        else:
            yield from _indexed(child, f"{prefix}{name}.")


class _Site:
    """If a module is given the cache, its first argument and result are [rows, tokens, ...]."""

    def __init__(self) -> None:
        self.errors: list[Tensor] = []
        self.done = 0  # tokens
        self.most = 0.0  # of error, once there is something to compare with

    def record(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        x, *others = tree_leaves((args, kwargs))
        if not any(isinstance(other, Cache) for other in others):
            return module.forward(*args, **kwargs)
        self.given, result = x.clone(), module.forward(*args, **kwargs)
        self.expected = tree_leaves(result)[0].clone()
        self.most = tolerance(module, self.expected.dtype)
        return result

    def compare(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if not self.most:
            return module.forward(*args, **kwargs)
        (x, *others), shape = tree_flatten((args, kwargs))
        part = slice(self.done, self.done + x.shape[1])
        args, kwargs = tree_unflatten([self.given[:, part].clone(), *others], shape)
        (got, *others), shape = tree_flatten(module.forward(*args, **kwargs))
        self.errors.append(_errors(got, self.expected[:, part]))
        self.done = part.stop
        return tree_unflatten([self.expected[:, part].clone(), *others], shape)

    def passed(self) -> bool:
        """By the median, since a near tie may change a token's choice of keys."""
        return bool(torch.cat(self.errors, 1).median() < self.most)


def _errors(got: Tensor, expected: Tensor) -> Tensor:
    got, expected = got.flatten(2).float(), expected.flatten(2).float()
    return (got - expected).norm(dim=2) / expected.norm(dim=2).clamp(min=1e-30)
