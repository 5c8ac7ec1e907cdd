"""Which modules the rewrites take: those that run the same code as a small model that passed.

The trial on the model itself is too short to wrap a window, end a group or reach the sparse limit,
and in BF16 a near tie in the indexer could fail it. A small float32 model crosses all of them in
a few steps, behind padding, with every setting large enough to show.
"""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM

from moefp8.hf.generation import replica
from moefp8.hf.generation.rewrites import trial
from moefp8.hf.generation.rewrites.deepseek_v4.modules import Attention, Layer

_KINDS = ["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"]
_SMALL = {
    "vocab_size": 32,
    "hidden_size": 16,
    "moe_intermediate_size": 16,
    "n_routed_experts": 2,
    "num_experts_per_tok": 2,
    "num_hidden_layers": len(_KINDS),
    "layer_types": _KINDS,
    "num_attention_heads": 4,
    "head_dim": 16,
    "partial_rotary_factor": 0.25,
    "q_lora_rank": 16,
    "o_groups": 2,
    "o_lora_rank": 8,
    "index_n_heads": 32,  # with few, many scores are zero, and tie
    "index_head_dim": 8,
    "index_topk": 2,
    "sliding_window": 4,
    "compress_rates": dict(zip(_KINDS[1:], (2, 3), strict=True)),
    "hc_sinkhorn_iters": 3,
    "hc_eps": 0.02,
    "rms_norm_eps": 0.05,
}
_STEPS, _PADDING = 8, 3


def rewrite_attention(module: nn.Module) -> nn.Module | None:
    return _rewrite(module, "DeepseekV4Attention", Attention)


def rewrite_layer(module: nn.Module) -> nn.Module | None:
    return _rewrite(module, "DeepseekV4DecoderLayer", Layer)


def _rewrite(module: nn.Module, name: str, ours: type) -> nn.Module | None:
    if type(module).__name__ != name or not set(_code(module)) <= proven()[ours]:
        return None
    return _as(ours, module)


def _as(ours: type, module: nn.Module) -> nn.Module:
    clone = replica.shallow_copy(module)
    clone.__class__ = ours
    return clone


def _code(module: nn.Module, path: str = "") -> Iterator[tuple[str, Any]]:
    """The forward of the module and of its parts, but for those that a rewrite still calls."""
    yield path, type(module).forward
    for name, child in module.named_children():
        if not name.endswith("_proj") and name not in Layer.untried:
            yield from _code(child, f"{path}.{name}")


@functools.cache
def proven() -> dict[type, set[tuple[str, Any]]]:
    """For each of our modules, the code that it has matched."""
    model = _small_model()
    so_far, code = replica.replicate(model), dict[type, set[tuple[str, Any]]]()
    for ours, suffix in ((Attention, ".self_attn"), (Layer, "")):
        names = [f"model.layers.{index}{suffix}" for index in range(len(_KINDS))]
        proposals = {name: _as(ours, so_far.get_submodule(name)) for name in names}
        passed = trial.passing(model, so_far, proposals, _STEPS, _PADDING) == names
        code[ours] = {part for n in names if passed for part in _code(model.get_submodule(n))}
    return code


@torch.no_grad()
def _small_model() -> Any:
    config = AutoConfig.for_model("deepseek_v4", **_SMALL)
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        torch.default_generator.manual_seed(0)
        options = {"dtype": torch.float32, "experts_implementation": "eager"}
        model = AutoModelForCausalLM.from_config(config, **options).eval()
        for weight in model.parameters():
            weight.normal_(std=0.3 if weight.dim() > 1 else 1.0)
    for module in model.modules():
        if "compress_attention_scaling" in vars(module):
            module.compress_attention_scaling = 1.2
    return model
