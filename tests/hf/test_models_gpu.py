"""Real architectures at their true widths, through the kernels."""

import gc

import granite_layer
import pytest
import torch
from helpers import LAYER_BOUND, row_error
from tiny_models import expert_layers
from transformers import AutoConfig

import moefp8
from moefp8 import reference
from moefp8.hf.random_weights import random_model

# Mixtral-8x7B and DeepSeek-V3 are the defaults of their configs.
TRUE_WIDTHS = {
    "mixtral": ({}, (8, 4096, 14336)),
    "deepseek_v3": ({"first_k_dense_replace": 1}, (256, 7168, 2048)),
    "qwen3_moe": (
        {"hidden_size": 2048, "moe_intermediate_size": 768, "head_dim": 128, "num_experts": 128},
        (128, 2048, 768),
    ),
}
BATCH, PROMPT, NEW_TOKENS = 2, 96, 3


def twin(layer, x, ids, gates):
    return reference.experts(x, ids, gates, layer.as_record())


def forbid_the_twin(patch):
    def fail(*args, **kwargs):
        raise AssertionError("the PyTorch path ran instead of the kernels")

    for name in ("experts", "dequantize"):
        patch.setattr(reference, name, fail)


def generate_and_compare(model, monkeypatch):
    """Generate, then hold each call of each expert layer against the twin."""
    calls, layers = [], expert_layers(model).values()
    for layer in layers:
        layer.register_forward_hook(
            lambda layer, inputs, y: calls.append((layer, [t.clone() for t in inputs], y.clone()))
        )
    prompt = torch.randint(3, model.config.vocab_size, (BATCH, PROMPT), device=model.device)
    with monkeypatch.context() as patch:
        forbid_the_twin(patch)
        tokens = model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            min_new_tokens=NEW_TOKENS,
            max_new_tokens=NEW_TOKENS,
            do_sample=False,
        )
    assert tokens.shape == (BATCH, PROMPT + NEW_TOKENS)
    assert len(calls) == len(layers) * NEW_TOKENS > 0
    for layer, (x, ids, gates), y in calls:
        assert row_error(y, twin(layer, x, ids, gates)) < LAYER_BOUND
        if len(x) > BATCH:
            assert len(ids.unique()) > layer.num_experts / 2


@pytest.mark.gpu
@pytest.mark.parametrize("family", TRUE_WIDTHS)
def test_generates_through_the_kernels(family, monkeypatch):
    changes, sizes = TRUE_WIDTHS[family]
    config = AutoConfig.for_model(family, num_hidden_layers=2, vocab_size=1024, **changes)
    torch.cuda.empty_cache()
    model = moefp8.replace_experts(random_model(config, "cuda"))
    assert {tuple(layer.down_proj.shape) for layer in expert_layers(model).values()} == {sizes}
    generate_and_compare(model, monkeypatch)
    model.to("meta")  # frees the GPU's memory without waiting for the garbage collector


@pytest.mark.gpu
@pytest.mark.slow
def test_gpt_oss_20b_generates_on_a_card_of_16_gb():
    gc.collect()
    torch.cuda.empty_cache()
    config = AutoConfig.for_model("gpt_oss", num_hidden_layers=24, num_local_experts=32)
    cap, tokens = 15e9 + torch.cuda.memory_reserved(), 2048
    torch.cuda.set_per_process_memory_fraction(min(1.0, cap / torch.cuda.mem_get_info()[1]))
    try:
        model = moefp8.optimize(random_model(config, "cuda", mxfp4=True))
        prompt = torch.randint(3, config.vocab_size, (1, PROMPT), device="cuda")
        lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens}
        answer = model.generate(prompt, do_sample=False, pad_token_id=0, **lengths)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    print(f"{torch.cuda.max_memory_reserved() / 1e9:.2f} GB")
    assert answer.shape == (1, PROMPT + tokens)
    model.to("meta")


@pytest.mark.gpu
def test_real_granite_layer_agrees_with_the_twin(monkeypatch):
    tensors = {name: tensor.cuda() for name, tensor in granite_layer.load().items()}
    layer = moefp8.FP8Experts.from_fp8(*(tensors[name] for name in moefp8.FP8Experts.exact))
    for count in (512, 32, 1):
        inputs = [tensors[name][-count:] for name in ("x", "ids", "gates")]
        with monkeypatch.context() as patch:
            forbid_the_twin(patch)
            y = layer(*inputs)
        assert row_error(y, twin(layer, *inputs)) < LAYER_BOUND
