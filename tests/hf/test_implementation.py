"""`experts_implementation="moefp8"`, on FP8 checkpoints that transformers itself loads."""

import pytest
import torch
from helpers import random_routing, same_bits
from tiny_families import family_model
from tiny_models import expert_layers, logits, plain_load, saved_model, typical_error
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

import moefp8
import moefp8.hf


@pytest.fixture
def keeps_fp8(monkeypatch):
    """Where it finds no GPU, transformers expands FP8 weights as it loads them."""
    if not torch.cuda.is_available():
        monkeypatch.setattr(
            FineGrainedFP8HfQuantizer, "validate_environment", lambda *_, **__: None
        )


def fp8_folder(tmp_path, family="qwen3_moe", **changes):
    source = saved_model(tmp_path / "bf16", family, **changes)
    return moefp8.convert(source, tmp_path / "fp8", verbose=False).destination


def first_layers(folder, device="cpu"):
    """transformers' FP8 experts, ours, and arguments for them."""
    theirs = plain_load(folder, device_map=device, experts_implementation="moefp8")
    name, ours = next(
        iter(expert_layers(moefp8.from_pretrained(folder, device_map=device)).items())
    )
    x = (8 * torch.randn(9, ours.hidden_size, device=device)).bfloat16()
    return theirs.get_submodule(name), ours, (x, *random_routing(9, ours.num_experts, 2, device))


@pytest.mark.parametrize(
    ("family", "changes"),
    [("qwen3_moe", {}), ("mixtral", {"hidden_act": "gelu"}), ("mixtral", {"hidden_act": "mish"})],
)
def test_it_gives_the_bits_of_our_own_loader(family, changes, device, keeps_fp8, tmp_path):
    folder = fp8_folder(tmp_path, family, **changes)
    model = plain_load(folder, device_map=device, experts_implementation="moefp8")
    assert not expert_layers(model)
    assert model.model.layers[0].mlp.experts.down_proj.dtype == torch.float8_e4m3fn
    assert same_bits(logits(model), logits(moefp8.from_pretrained(folder, device_map=device)))


def test_a_clamp_is_kept(device, keeps_fp8, tmp_path):
    family_model("deepseek_v4").save_pretrained(tmp_path / "bf16")
    moefp8.convert(tmp_path / "bf16", tmp_path / "fp8", verbose=False)
    theirs, ours, args = first_layers(tmp_path / "fp8", device)
    assert ours.activation.limit == 10
    assert same_bits(theirs(*args), ours(*args))


def test_it_can_be_chosen_after_loading_and_sees_new_weights(keeps_fp8, tmp_path):
    folder = fp8_folder(tmp_path)
    model, ours = plain_load(folder, device_map="cpu"), moefp8.from_pretrained(folder)
    model.set_experts_implementation("moefp8")
    assert same_bits(logits(model), logits(ours))
    for experts in (m.model.layers[0].mlp.experts for m in (model, ours)):
        experts.down_proj_scale_inv = torch.nn.Parameter(2 * experts.down_proj_scale_inv)
    assert same_bits(logits(model), logits(ours))


@pytest.mark.parametrize("form", ["float8_e8m0fnu", "uint8", "per tensor"])
def test_other_forms_of_scales(form, keeps_fp8, tmp_path):
    theirs, ours, args = first_layers(fp8_folder(tmp_path, moe_intermediate_size=256))
    for name, parts in (("gate_up_proj_scale_inv", 2), ("down_proj_scale_inv", 1)):
        scale = ours.get_parameter(name)
        if form == "per tensor":
            stored = torch.rand(len(scale), parts, 1) / 1000
            scale.view(len(scale), parts, -1).copy_(stored)
            theirs.block_size = None
        else:
            stored = scale.to(torch.float8_e8m0fnu)
            scale.copy_(stored.float())
            stored = stored.view(getattr(torch, form))
        setattr(theirs, name, torch.nn.Parameter(stored, requires_grad=False))
    assert same_bits(theirs(*args), ours(*args))


def test_its_first_call_may_be_compiled(keeps_fp8, tmp_path):
    theirs, ours, args = first_layers(fp8_folder(tmp_path, "mixtral", hidden_act="gelu"))
    torch.compiler.reset()
    with torch.no_grad():
        for whole in (torch.__version__ >= "2.13", True):
            compiled = torch.compile(theirs, backend="eager", fullgraph=whole)
            assert same_bits(compiled(*args), ours(*args))


def test_other_blocks_are_refused_by_name(keeps_fp8, tmp_path):
    theirs, _, args = first_layers(fp8_folder(tmp_path))
    theirs.block_size = (1, 32)
    with pytest.raises(ValueError, match=r"blocks of \[1, 32\].*from_pretrained"):
        theirs(*args)


def test_float_experts_run_on_transformers_code_with_a_warning(tmp_path):
    folder = saved_model(tmp_path, "qwen3_moe")
    model = plain_load(folder, experts_implementation="moefp8")
    with pytest.warns(UserWarning, match="needs FP8 weights.*moefp8.from_pretrained"):
        assert typical_error(logits(model), logits(plain_load(folder))) < 0.01
    assert expert_layers(moefp8.replace_experts(model))
