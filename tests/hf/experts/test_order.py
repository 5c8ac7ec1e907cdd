"""Tensors from outside, where the layer and the model have one name for tensors in two orders."""

import copy
import io
import pickle

import pytest
import torch
from helpers import same_bits
from tiny_families import family_model, has_family
from tiny_models import assert_same_model, expert_layers, tiny_config, tiny_model

import moefp8
from moefp8.hf.experts import find_experts
from moefp8.hf.random_weights import random_model

SQUARE = {"hidden_size": 256, "intermediate_size": 256}
BIAS = "model.layers.1.mlp.experts.gate_up_proj_bias"


def biases(state):
    return {key: tensor for key, tensor in state.items() if "bias" in key}


def as_from_a_file(state):
    return {key: tensor.clone() for key, tensor in state.items()}


def swapped(model):
    return moefp8.replace_experts(copy.deepcopy(model))


@pytest.fixture
def plain():
    return tiny_model("gpt_oss", **SQUARE)


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("company", ["none", "own", "own from a file"])
def test_tuned_biases_of_the_plain_model_take_the_layers_order(company, assign, plain):
    model = pickle.loads(pickle.dumps(swapped(plain)))
    plain.get_parameter(BIAS).add_(torch.randn(4, 512) / 50)
    state = {} if company == "none" else model.state_dict()
    state = as_from_a_file(state) if "file" in company else state
    model.load_state_dict(state | biases(plain.state_dict()), strict=False, assign=assign)
    assert_same_model(model, swapped(plain))


@pytest.mark.parametrize("with_own", [False, True])
@pytest.mark.parametrize("mxfp4", [False, True])
def test_a_bias_that_could_be_in_either_order_is_refused_and_kept_out(mxfp4, with_own, plain):
    model = random_model(tiny_config("gpt_oss", **SQUARE), "cpu", fp8=True, mxfp4=mxfp4)
    before, state = copy.deepcopy(model), model.state_dict() if with_own else {}
    with pytest.raises(RuntimeError, match=f"{BIAS} is ambiguous"):
        model.load_state_dict(state | {BIAS: plain.get_parameter(BIAS)}, strict=False)
    assert_same_model(model, before)


@pytest.mark.parametrize("way", ["own", "own from a file", "plain", "plain and far"])
def test_an_update_takes_a_bias_in_either_order(way, plain):
    model = swapped(plain)
    plain.get_parameter(BIAS).add_(
        torch.randn(4, 512) * (10 if way in ("own", "plain and far") else 0.02)
    )
    expected = swapped(plain)
    state = (expected if "own" in way else plain).state_dict()
    moefp8.update_weights(model, biases(as_from_a_file(state) if "file" in way else state))
    assert_same_model(model, expected)


def test_a_layer_that_was_put_in_by_hand_learns_the_models_order(plain):
    model, expected = copy.deepcopy(plain), swapped(plain)
    layer = copy.deepcopy(expected.model.layers[1].mlp.experts)
    model.model.layers[1].mlp.experts = type(layer).of(*layer.weights(), **layer.options())
    moefp8.replace_experts(model).load_state_dict(biases(plain.state_dict()), strict=False)
    assert_same_model(model, expected)
    other = tiny_model("gpt_oss", **SQUARE)
    moefp8.update_weights(model, other.state_dict())
    assert_same_model(model, swapped(other))


def test_a_save_takes_a_state_dict_as_loading_does(plain, tmp_path):
    model = swapped(plain)
    plain.get_parameter(BIAS).add_(torch.randn(4, 512) / 50)
    model.save_pretrained(tmp_path, state_dict=model.state_dict() | biases(plain.state_dict()))
    with pytest.raises(ValueError, match=f"{BIAS} is ambiguous"):
        model.save_pretrained(tmp_path, state_dict=model.state_dict() | {BIAS: torch.randn(4, 512)})
    assert_same_model(moefp8.from_pretrained(tmp_path), swapped(plain))


def through_torch_save(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize("way", [dict, copy.deepcopy, as_from_a_file, through_torch_save])
@pytest.mark.parametrize("mxfp4", [False, True])
def test_the_layers_own_state_loads_into_another_model(mxfp4, way):
    config = tiny_config("gpt_oss", **SQUARE)
    first, second = (random_model(config, "cpu", fp8=True, mxfp4=mxfp4) for _ in range(2))
    second.load_state_dict(way(first.state_dict()))
    assert_same_model(second, first)


def test_the_layers_own_biases_load_alone(plain):
    model, other = swapped(plain), swapped(tiny_model("gpt_oss", **SQUARE))
    for state in (other.state_dict(), {BIAS: other.state_dict()[BIAS] * 1.1}):
        model.load_state_dict(biases(state), strict=False)
        assert same_bits(model.get_parameter(BIAS), state[BIAS])
    model.load_state_dict({BIAS: torch.zeros(4, 512)}, strict=False)
    assert not model.get_parameter(BIAS).any()


@pytest.mark.parametrize("family", ["aria", "ergo", "gpt_oss", "llama4", "openai_privacy_filter"])
def test_a_square_fp8_weight_as_the_model_lays_it_is_refused(family):
    if not has_family(family):
        pytest.skip("this transformers lacks the family")
    plain = family_model(family, intermediate_size=128, moe_intermediate_size=128)
    try:
        name = next(iter(find_experts(plain)))
    except ValueError:
        pytest.skip("this transformers has the family's experts in another form")
    layer = expert_layers(swapped(plain))[name]
    before = as_from_a_file(layer.state_dict())
    turned = moefp8.quantize_weight(plain.get_submodule(name).down_proj.detach())
    with pytest.raises(RuntimeError, match="down_proj is ambiguous"):
        state = {"down_proj": turned.data, "down_proj_scale_inv": turned.scale}
        layer.load_state_dict(state, strict=False)
    assert all(same_bits(tensor, before[key]) for key, tensor in layer.state_dict().items())
    layer.load_state_dict({"down_proj": before["down_proj"]}, strict=False)
