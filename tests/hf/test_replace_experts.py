"""`replace_experts`: what it refuses, and how the result is saved."""

import copy
import gc
import pickle
import warnings
import weakref

import pytest
import torch
from accelerate import dispatch_model
from foreign_formats import read_tensors
from helpers import random_routing, row_error, same_bits
from tiny_models import (
    assert_same_model,
    expert_layers,
    logits,
    plain_load,
    saved_model,
    tiny_config,
    tiny_model,
)
from torch import nn
from transformers import AutoModelForCausalLM, PreTrainedModel
from transformers.models.mixtral.modeling_mixtral import MixtralExperts

import moefp8
from moefp8.checkpoint import weights


class OwnExperts(nn.Module):
    """The experts interface, with nothing from transformers."""

    def __init__(self):
        super().__init__()
        self.gate_up_proj = nn.Parameter(torch.randn(4, 256, 256).bfloat16() / 16)
        self.down_proj = nn.Parameter(torch.randn(4, 256, 128).bfloat16() / 11)
        self.act_fn = nn.ReLU()

    def forward(self, x, ids, gates):
        gate, up = torch.einsum("th,tkih->tki", x, self.gate_up_proj[ids]).chunk(2, -1)
        inner = self.act_fn(gate) * up * gates[..., None].to(x.dtype)
        return torch.einsum("tki,tkhi->th", inner, self.down_proj[ids])


class Doubled(MixtralExperts):
    def forward(self, x, ids, gates):
        return 2 * super().forward(x, ids, gates)


class HighClamp(MixtralExperts):
    def _apply_gate(self, gate_up):
        gate, up = gate_up.chunk(2, -1)
        return self.act_fn(gate) * up.clamp(max=30_000)


def test_any_module_with_the_interface_is_swapped():
    model = tiny_model("mixtral")
    own = model.model.layers[1].mlp.experts = OwnExperts()
    moefp8.replace_experts(model)
    x, (ids, gates) = torch.randn(9, 256).bfloat16(), random_routing(9, 4, 2)
    layer = model.model.layers[1].mlp.experts
    assert isinstance(layer, moefp8.FP8Experts)
    assert row_error(layer(x, ids, gates), own(x, ids, gates)) < 0.1


def test_a_clamp_that_ordinary_values_never_reach_is_kept():
    model = tiny_model("mixtral")
    model.model.layers[1].mlp.experts.__class__ = HighClamp
    plain, clamped = expert_layers(moefp8.replace_experts(model)).values()
    assert plain.activation is None
    assert clamped.activation(torch.tensor([[100.0]]), torch.tensor([[1e6]])) == 3e6


def spoil(reason):
    """A model whose last layer is beyond us, so that a swap in progress would show."""
    if reason == "has no experts":
        return AutoModelForCausalLM.from_config(tiny_config("llama"))
    model = tiny_model("mixtral")
    block = model.model.layers[1].mlp
    match reason:
        case "no gate":
            block.experts.has_gate = False
        case "norm after each expert":
            block.experts.has_post_expert_norm = True
        case "other weights":
            block.experts.output_scale = nn.Parameter(torch.ones(4))
        case "forward hooks":
            block.experts.register_forward_hook(lambda *args: None)
        case "forward was replaced":
            block.experts.forward = lambda x, ids, gates: x
        case "not a weighted sum":
            block.experts.__class__ = Doubled
        case "not stacked":
            block.experts = nn.ModuleList([nn.Linear(4, 4)])
    return model


@pytest.mark.parametrize(
    "reason",
    [
        "has no experts",
        "no gate",
        "norm after each expert",
        "other weights",
        "forward hooks",
        "forward was replaced",
        "not a weighted sum",
        "not stacked",
    ],
)
def test_a_refused_model_is_left_as_it_was(reason):
    model = spoil(reason)
    modules, attributes = list(model.modules()), set(vars(model))
    state, config = copy.deepcopy(model.state_dict()), model.config.to_dict()
    with pytest.raises(ValueError, match=reason):
        moefp8.replace_experts(model)
    assert (list(model.modules()), set(vars(model))) == (modules, attributes)
    assert model.config.to_dict() == config
    assert all(same_bits(tensor, state[key]) for key, tensor in model.state_dict().items())


def test_a_model_without_experts_is_refused_from_its_config(tmp_path):
    tiny_config("llama").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="has no experts"):
        moefp8.from_pretrained(tmp_path)


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_the_float_experts_are_freed_at_once_under_accelerates_hooks_too(family):
    model = dispatch_model(tiny_model(family), {"": "cpu"}, force_hooks=True)
    weight = weakref.ref(model.model.layers[0].mlp.experts.gate_up_proj)
    gc.disable()
    try:
        assert moefp8.replace_experts(model) is model
        assert weight() is None
    finally:
        gc.enable()
    assert logits(model).isfinite().all()


def test_a_weight_quantised_in_slabs_gets_the_same_bytes():
    weight = torch.randn(2100, 2200).bfloat16()
    assert weight.numel() > weights.SLAB
    got, expected = weights.quantize_matrix(weight), moefp8.quantize_weight(weight)
    assert all(map(same_bits, got, expected))


def test_a_second_call_only_sets_the_options():
    model = moefp8.replace_experts(tiny_model("mixtral"))
    layers = expert_layers(model)
    assert not any(layer.batch_invariant for layer in layers.values())
    assert expert_layers(moefp8.replace_experts(model, batch_invariant=True)) == layers
    assert all(layer.batch_invariant for layer in layers.values())


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_saves_its_own_weights(clone, tmp_path):
    other = clone(moefp8.replace_experts(tiny_model("gpt_oss")))
    other.model.layers[0].mlp.experts.down_proj_scale_inv.mul_(2)
    other.save_pretrained(tmp_path)
    assert_same_model(moefp8.from_pretrained(tmp_path), other)


def test_expert_10_stays_after_expert_9(tmp_path):
    model = moefp8.replace_experts(tiny_model("qwen3_moe", num_experts=12))
    model.save_pretrained(tmp_path, max_shard_size="300KB")
    stored, layer = read_tensors(tmp_path), model.model.layers[0].mlp.experts
    for e in range(12):
        name = f"model.layers.0.mlp.experts.{e}.up_proj.weight"
        assert same_bits(stored[name], layer.gate_up_proj[e, 128:])
    assert_same_model(moefp8.from_pretrained(tmp_path), model)


def test_saving_over_the_source_leaves_no_bf16_weights_to_be_found(tmp_path):
    saved_model(tmp_path, "granitemoe")
    (tmp_path / "README.md").write_text("My notes")
    model = moefp8.replace_experts(plain_load(tmp_path))
    model.save_pretrained(tmp_path)
    assert (tmp_path / "README.md").read_text().endswith("My notes")
    assert_same_model(moefp8.from_pretrained(tmp_path), model)
    with pytest.raises(ValueError, match=r"moefp8\.from_pretrained"):
        plain_load(tmp_path)


@pytest.mark.parametrize("name", ["pytorch_model.bin", "pytorch_model.bin.index.json"])
def test_saving_keeps_a_pickle_that_other_loaders_would_take_and_says_so(name, tmp_path):
    (tmp_path / name).write_bytes(b"older")
    with warnings.catch_warnings(action="error"):  # standard files come before a pickle
        moefp8.replace_experts(tiny_model("mixtral")).save_pretrained(tmp_path)
    with pytest.warns(RuntimeWarning, match=f"still holds {name}"):
        moefp8.replace_experts(tiny_model("granitemoe")).save_pretrained(tmp_path)
    assert (tmp_path / name).read_bytes() == b"older"


def test_what_could_not_be_loaded_again_is_not_saved(tmp_path):
    model = moefp8.replace_experts(tiny_model("mixtral"))
    with pytest.raises(ValueError, match="not serializable"):
        PreTrainedModel.save_pretrained(model, tmp_path)
    with pytest.raises(ValueError, match="differs from its config"):
        model.save_pretrained(tmp_path, state_dict=model.model.state_dict())
    model.model.adapter = nn.Linear(2, 2)
    with pytest.raises(ValueError, match=r"model\.adapter"):
        model.save_pretrained(tmp_path)
    assert not any(tmp_path.iterdir())


def test_another_model_with_the_same_config_is_not_touched(tmp_path):
    first = tiny_model("mixtral")
    second = type(first)(first.config)
    moefp8.replace_experts(first)
    second.save_pretrained(tmp_path)
    assert not expert_layers(plain_load(tmp_path))
