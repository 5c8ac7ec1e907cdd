"""Small random models of each family, and comparisons between models."""

import torch
from helpers import same_bits
from transformers import AutoConfig, AutoModelForCausalLM

from moefp8 import QuantizedExperts
from moefp8.hf.random_weights import random_model

COMMON = {
    "vocab_size": 96,
    "hidden_size": 256,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
DEEPSEEK = {
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "moe_intermediate_size": 128,
    "first_k_dense_replace": 1,
    "n_group": 2,
    "topk_group": 1,
}
LATENT_ATTENTION = {
    "q_lora_rank": 128,
    "kv_lora_rank": 128,
    "qk_nope_head_dim": 64,
    "qk_rope_head_dim": 64,
    "v_head_dim": 64,
}
QWEN = {"num_experts": 4, "moe_intermediate_size": 128}
FAMILIES = {
    "mixtral": {"num_local_experts": 4},
    "deepseek_v2": DEEPSEEK | LATENT_ATTENTION | {"moe_intermediate_size": 192},
    "deepseek_v3": DEEPSEEK | LATENT_ATTENTION,
    "qwen2_moe": QWEN | {"shared_expert_intermediate_size": 128},
    "qwen3_moe": QWEN | {"head_dim": 64},
    "qwen3_next": QWEN
    | {
        "shared_expert_intermediate_size": 128,
        "head_dim": 64,
        "layer_types": ["linear_attention", "full_attention"],
        "linear_key_head_dim": 32,
        "linear_value_head_dim": 32,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
    },
    "glm4_moe": DEEPSEEK | {"head_dim": 64},
    "olmoe": {"num_experts": 4},
    "granitemoe": {"num_local_experts": 4, "tie_word_embeddings": True},
    "gpt_oss": {
        "num_local_experts": 4,
        "hidden_size": 200,
        "intermediate_size": 200,
        "head_dim": 32,
    },
}


def tiny_config(family, **changes):
    return AutoConfig.for_model(family, **COMMON | FAMILIES.get(family, {}) | changes)


def tiny_model(family, device="cpu", **changes):
    return random_model(tiny_config(family, **changes), device)


def saved_model(folder, family, shard_size="1GB", **changes):
    """Write a BF16 checkpoint with transformers' own writer."""
    tiny_model(family, **changes).save_pretrained(folder, max_shard_size=shard_size)
    return folder


def plain_load(folder, **options):
    return AutoModelForCausalLM.from_pretrained(folder, **options)


@torch.no_grad()
def logits(model):
    tokens = torch.randint(3, 96, (2, 16), generator=torch.Generator().manual_seed(0))
    tokens %= getattr(model.config, "vocab_size", 96)
    return model(tokens.to(model.device)).logits.flatten(0, 1).float()


def typical_error(got, expected):
    """The median row's relative error. Rounding sends a few tokens to other experts."""
    return ((got - expected).norm(dim=-1) / expected.norm(dim=-1)).median().item()


def expert_layers(model):
    return {name: m for name, m in model.named_modules() if isinstance(m, QuantizedExperts)}


def assert_same_model(got, expected):
    a, b = got.state_dict(), expected.state_dict()
    assert a.keys() == b.keys()
    assert [key for key in a if not same_bits(a[key], b[key])] == []
    assert torch.equal(logits(got), logits(expected))
