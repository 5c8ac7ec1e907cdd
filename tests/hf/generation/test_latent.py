"""Absorbed attention reads only the latent cache, and gives the model's own results."""

import pytest
import torch
from decoding import (
    as_on_a_gpu,
    assert_same_logits,
    forced,
    pair,
    prompts,
    small_model,
    with_fp8_projections,
)
from torch import nn

import moefp8
from moefp8.hf.generation import rewrites
from moefp8.hf.generation.rewrites.latent import Absorbed
from moefp8.hf.generation.rotation import RealRotation

pytestmark = pytest.mark.filterwarnings("error:moefp8")
FAMILIES = ["deepseek_v2", "deepseek_v3", "glm4_moe_lite"]


def absorbed(model):
    layers = rewrites.rewritten(model).model.layers
    return [isinstance(layer.self_attn, Absorbed) for layer in layers]


@pytest.mark.parametrize("fp8", [False, True], ids=["bf16", "fp8"])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_trial_passes(family, fp8, device):
    model = small_model(family, device, torch.bfloat16)
    assert absorbed(with_fp8_projections(model) if fp8 else model) == [True, True]


def test_no_step_expands_the_cache_and_a_write_to_the_expansion_is_followed(monkeypatch):
    launches, models = as_on_a_gpu(monkeypatch), pair("deepseek_v3")
    for model in models:
        forced(model, prompts([5, 3]), 2)
        model.model.layers[1].self_attn.kv_b_proj.weight.mul_(-3)
    expected = forced(models[1], prompts([5, 3]), 6)
    kind, lengths = type(models[1].model.layers[0].self_attn), []

    def expand_kv(self, latent, rotated, own=kind.expand_kv):
        lengths.append(latent.shape[2])
        return own(self, latent, rotated)

    monkeypatch.setattr(kind, "expand_kv", expand_kv)
    assert_same_logits(forced(models[0], prompts([5, 3]), 6), expected)
    assert launches and lengths == [5, 5]


def test_fp8_weights_are_used_exactly(monkeypatch):
    def unrounded(linear, x):
        """The steps do not round the latents to FP8, as the model's own code would."""
        return x @ moefp8.FP8Tensor(linear.weight, linear.weight_scale_inv).dequantize().T

    monkeypatch.setattr(moefp8.FP8Linear, "forward", unrounded)
    launches, models = as_on_a_gpu(monkeypatch), pair("glm4_moe_lite")
    for model in models:
        for layer in model.model.layers:  # scales that change in the midst of a head
            layer.self_attn.kv_b_proj.weight[128:256] *= 4
        with_fp8_projections(model)
    assert_same_logits(*(forced(model, prompts([9, 4]), 9) for model in models))
    assert launches and absorbed(models[0]) == [True, True]


def keys_for_values(self, like, own=Absorbed._expansion):
    return own(self, like)[::-1]


def heads_reversed(self, like, own=Absorbed._expansion):
    keys, values = own(self, like)
    return keys.flip(0), values


@pytest.mark.parametrize("fp8", [False, True], ids=["bf16", "fp8"])
@pytest.mark.parametrize("fault", [keys_for_values, heads_reversed])
def test_a_planted_fault_fails_the_trial(fault, fp8, monkeypatch):
    monkeypatch.setattr(Absorbed, "_expansion", fault)
    model = small_model("deepseek_v3", dtype=torch.bfloat16)
    assert absorbed(with_fp8_projections(model) if fp8 else model) == [False, False]


def test_a_layer_whose_expansion_is_not_linear_keeps_its_own_code(monkeypatch):
    def expand_kv(self, latent, rotated):
        keys, values = super(type(self), self).expand_kv(latent, rotated)
        return nn.functional.rms_norm(keys, keys.shape[-1:]), values

    launches, models = as_on_a_gpu(monkeypatch), pair("deepseek_v3")
    for model in models:
        attention = model.model.layers[0].self_attn
        attention.__class__ = type("Unusual", (type(attention),), {"expand_kv": expand_kv})
    assert_same_logits(*(forced(model, prompts([5, 3]), 4) for model in models))
    assert launches and absorbed(models[0]) == [False, True]


def test_the_compiler_rotates_in_real_numbers():
    def rotate(x, turns):
        return torch.view_as_real(torch.view_as_complex(x) * turns)

    def backend(module, inputs):
        RealRotation()(module.graph)
        module.graph.eliminate_dead_code()
        module.recompile()
        assert "view_as_complex" not in module.code
        return module

    given = torch.randn(3, 5, 4, 2), torch.randn(3, 1, 4, dtype=torch.complex64)
    torch.testing.assert_close(torch.compile(rotate, backend=backend)(*given), rotate(*given))
