"""A model that was put together in another way saves what loads again, or writes nothing."""

import pytest
import torch
from foreign_formats import files, read_tensors, write_tensors
from four_bits import AWQ_CONFIG, awq, rewrite
from tiny_families import family_model, has_family, saved_family
from tiny_models import (
    assert_same_model,
    expert_layers,
    logits,
    plain_load,
    saved_model,
    tiny_model,
)

import moefp8

KINDS = {"fp8": moefp8.FP8Experts, "fp4": moefp8.FP4Experts}


def put_in_by_hand(block, kind="fp8", **options):
    weights = block.experts.gate_up_proj.detach(), block.experts.down_proj.detach()
    block.experts = KINDS[kind].from_float(*weights, **options)


def change(model, how):
    first, last = model.model.layers
    match how:
        case "model" | "model.layers.1" | "model.layers.1.mlp":
            moefp8.replace_experts(model.get_submodule(how))
        case "one by hand":
            put_in_by_hand(last.mlp)
        case "two formats by hand":
            put_in_by_hand(first.mlp, "fp4")
            put_in_by_hand(last.mlp)
        case "one layer twice":
            put_in_by_hand(first.block_sparse_moe)
            last.block_sparse_moe.experts = first.block_sparse_moe.experts
        case "a linear by hand":
            last.self_attn.o_proj = moefp8.FP8Linear.from_float(last.self_attn.o_proj.weight)


@pytest.mark.parametrize(
    ("how", "family"),
    [
        *((part, "qwen3_moe") for part in ("model", "model.layers.1", "model.layers.1.mlp")),
        *((how, "mixtral") for how in ("one by hand", "two formats by hand", "a linear by hand")),
        ("one layer twice", "granitemoe"),
        ("model", "gpt_oss"),
    ],
)
def test_transformers_own_save_is_stopped_with_advice_that_works(how, family, tmp_path):
    model = tiny_model(family)
    change(model, how)
    before = files(saved_model(tmp_path, "olmoe"))
    for options in ({}, {"state_dict": model.state_dict()}):
        with pytest.raises(ValueError, match="replace_experts on the whole model"):
            model.save_pretrained(tmp_path, **options)
    assert files(tmp_path) == before
    layers = expert_layers(model)
    moefp8.replace_experts(model).save_pretrained(tmp_path)
    assert layers.items() <= expert_layers(model).items()
    assert_same_model(moefp8.from_pretrained(tmp_path), model)


def test_a_float_layer_that_was_put_back_is_named(tmp_path):
    model = tiny_model("mixtral")
    block, experts = model.model.layers[1].mlp, model.model.layers[1].mlp.experts
    moefp8.replace_experts(model)
    block.experts = experts
    with pytest.raises(ValueError, match=r"layers\.1\.mlp\.experts.*not quantised yet"):
        model.save_pretrained(tmp_path / "saved")
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    "activation", [None, moefp8.Activation("gelu_tanh"), moefp8.Activation("gelu", limit=100.0)]
)
def test_a_layer_that_would_come_back_with_another_activation_is_refused(activation, tmp_path):
    model = tiny_model("mixtral", hidden_act="gelu")
    put_in_by_hand(model.model.layers[1].mlp, activation=activation)
    with pytest.raises(ValueError, match=r"layers\.1\.mlp\.experts: its activation"):
        moefp8.replace_experts(model).save_pretrained(tmp_path)
    assert not any(tmp_path.iterdir())


def test_the_configs_activation_may_be_written_in_another_way(tmp_path):
    model = tiny_model("mixtral", hidden_act="gelu")
    put_in_by_hand(
        model.model.layers[1].mlp, activation=lambda gate, up: torch.nn.functional.gelu(gate) * up
    )
    moefp8.replace_experts(model).save_pretrained(tmp_path)
    torch.testing.assert_close(
        logits(moefp8.from_pretrained(tmp_path)), logits(model), atol=0.05, rtol=0
    )


@pytest.mark.parametrize("fault", ["turned weight", "config"])
def test_files_that_would_not_load_never_replace_those_that_do(fault, tmp_path):
    model = moefp8.from_pretrained(saved_model(tmp_path, "mixtral"))
    before = files(tmp_path)
    if fault == "config":
        model.config.num_experts_per_tok = 5
    else:
        model.lm_head.weight.data = model.lm_head.weight.T
    with pytest.raises(ValueError, match="cannot save"):
        model.save_pretrained(tmp_path)
    assert files(tmp_path) == before


def test_a_swapped_part_saves_itself(tmp_path):
    part = moefp8.replace_experts(plain_load(saved_model(tmp_path / "bf16", "mixtral")).model)
    part.save_pretrained(tmp_path / "part")
    loaded = moefp8.from_pretrained(tmp_path / "part")
    torch.testing.assert_close(loaded.state_dict(), part.state_dict(), atol=0, rtol=0)


@pytest.mark.slow
@pytest.mark.skipif(not has_family("inkling"), reason="this transformers lacks it")
def test_experts_that_transformers_rearranges_are_saved_again_from_our_layout(tmp_path):
    model = moefp8.replace_experts(saved_family("inkling", tmp_path))
    model.save_pretrained(tmp_path)
    moefp8.from_pretrained(tmp_path).save_pretrained(tmp_path)
    loaded = moefp8.from_pretrained(tmp_path)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), atol=0, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("way", ["floats", "four bits", "swapped"])
def test_names_that_needed_a_key_mapping_are_saved_as_the_usual_ones(way, tmp_path):
    folder, options = saved_model(tmp_path / "in", "mixtral"), {"key_mapping": {"^net": "model"}}
    if way == "four bits":
        rewrite(folder, awq, AWQ_CONFIG)
    write_tensors(folder, {n.replace("model.", "net."): t for n, t in read_tensors(folder).items()})
    if way == "swapped":
        model = moefp8.replace_experts(plain_load(folder, **options))
    else:
        model = moefp8.from_pretrained(folder, **options)
    model.save_pretrained(tmp_path / "out")
    assert_same_model(moefp8.from_pretrained(tmp_path / "out"), model)


@pytest.mark.parametrize("fault", ["NaN", "-NaN", "negative scale", "scales of another format"])
def test_values_that_would_not_load_are_not_saved(fault, tmp_path):
    model = moefp8.replace_experts(tiny_model("mixtral", hidden_size=128))
    layer, state = model.model.layers[1].mlp.experts, None
    if "NaN" in fault:
        layer.down_proj[2, 3, 4] = float(fault)
    elif fault == "negative scale":
        layer.down_proj_scale_inv[2] *= -1
    else:
        state = moefp8.replace_experts(model.dequantize(), format="mxfp4").state_dict()
        moefp8.replace_experts(model.dequantize(), format="int4")
    with pytest.raises((ValueError, TypeError), match=r"mlp\.experts\.(gate_up|down)_proj"):
        model.save_pretrained(tmp_path, state_dict=state)
    assert not files(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("format", ["fp8", "mxfp4"])
def test_tied_experts_that_were_swapped_apart_keep_their_formats(format, tmp_path):
    if not has_family("diffusion_gemma"):
        pytest.skip("this transformers lacks the family")
    model = family_model("diffusion_gemma")
    moefp8.replace_experts(model.model.encoder, format="int4")
    moefp8.replace_experts(model, format=format).save_pretrained(tmp_path)
    got, expected = moefp8.from_pretrained(tmp_path).state_dict(), model.state_dict()
    torch.testing.assert_close(got, expected, rtol=0, atol=0)
