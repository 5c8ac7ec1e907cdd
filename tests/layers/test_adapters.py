"""LoRA adapters from PEFT, on models with FP8 layers."""

import copy

import pytest
import torch
from tiny_models import logits, saved_model, tiny_model, typical_error

import moefp8

peft = pytest.importorskip("peft")

ATTENTION = {"target_modules": ["q_proj", "v_proj", "o_proj"]}
EXPERTS = {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
RECIPE = r"replace_experts\(.*merge_and_unload\(\)\)"


def adapted(model, folder, **targets):
    """A copy of the model with a random adapter, which is saved in `folder`."""
    config = peft.LoraConfig(r=4, lora_alpha=16, init_lora_weights=False, **targets)
    model = peft.get_peft_model(copy.deepcopy(model), config).eval()
    model.save_pretrained(folder)
    return model


def fp8_linears(tmp_path, device="cpu"):
    """A BF16 model, and the same with FP8 experts and attention."""
    source = saved_model(tmp_path / "bf16", "qwen3_moe")
    moefp8.convert(source, tmp_path / "fp8", linears=True, verbose=False)
    model = moefp8.from_pretrained(tmp_path / "fp8", device_map=device)
    assert isinstance(model.model.layers[0].self_attn.q_proj, moefp8.FP8Linear)
    return type(model).from_pretrained(source, device_map=device), model


@pytest.mark.parametrize("linears", [False, True])
@pytest.mark.parametrize("way", ["PeftModel", "load_adapter"])
def test_an_adapter_on_attention_does_what_it_does_in_bf16(linears, way, device, tmp_path):
    exact, model = fp8_linears(tmp_path, device)
    if not linears:
        model = moefp8.replace_experts(copy.deepcopy(exact))
    expected, before = logits(adapted(exact, tmp_path / "adapter", **ATTENTION)), logits(model)
    if way == "PeftModel":
        model = peft.PeftModel.from_pretrained(model, tmp_path / "adapter", torch_device=device)
    else:
        model.load_adapter(str(tmp_path / "adapter"))
    assert typical_error(logits(model), expected) < 0.1 < 0.3 < typical_error(before, expected)


def test_experts_are_swapped_beneath_an_adapter_on_attention(tmp_path):
    model = adapted(tiny_model("qwen3_moe"), tmp_path, **ATTENTION)
    expected = logits(model)
    moefp8.replace_routers(moefp8.replace_experts(model))
    assert 0 < typical_error(logits(model), expected) < 0.06


def test_an_adapter_on_the_experts_is_refused_with_a_recipe_that_works(tmp_path):
    exact = tiny_model("qwen3_moe")
    tuned = adapted(exact, tmp_path, **EXPERTS)
    expected, swapped = logits(tuned), moefp8.replace_experts(copy.deepcopy(exact))
    with pytest.raises(ValueError, match=f"cannot target FP8 experts.*{RECIPE}"):
        peft.PeftModel.from_pretrained(swapped, tmp_path)
    with pytest.raises(ValueError, match=f"has a PEFT adapter.*{RECIPE}"):
        moefp8.replace_experts(tuned)
    merged = peft.PeftModel.from_pretrained(exact, tmp_path).merge_and_unload()
    error = typical_error(logits(moefp8.replace_experts(merged)), expected)
    assert error < 0.08 < 0.16 < typical_error(logits(swapped), expected)


def linear_model():
    return torch.nn.Sequential(moefp8.FP8Linear.from_float(torch.randn(128, 128) / 11))


@pytest.mark.parametrize("safe_merge", [False, True])
def test_merging_into_an_fp8_weight_is_refused_and_changes_nothing(safe_merge):
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    base, x = linear_model(), torch.randn(3, 128)
    plain = base(x)
    model = peft.get_peft_model(base, config)
    before = model(x)
    assert not torch.equal(before, plain)
    with pytest.raises(ValueError, match=f"cannot be merged.*{RECIPE}"):
        model.merge_and_unload(safe_merge=safe_merge)
    assert torch.equal(model(x), before)
    assert torch.equal(model.unload()(x), plain)


@pytest.mark.parametrize(
    ("method", "options"),
    [("LoraConfig", {"use_dora": True}), ("HRAConfig", {}), ("LoHaConfig", {})],
)
def test_methods_that_may_read_the_base_weight_are_refused(method, options):
    config = getattr(peft, method)(target_modules=["0"], **options)
    with pytest.raises(ValueError, match="takes plain LoRA adapters"):
        peft.get_peft_model(linear_model(), config)


def test_loftq_is_refused():
    model = peft.get_peft_model(linear_model(), peft.LoraConfig(target_modules=["0"]))
    with pytest.raises(ValueError, match="not LoftQ"):
        model.base_model.model[0].loftq_init("default", None)


@pytest.mark.parametrize("whole", ["o_proj", "mlp"])
def test_an_adapter_with_a_float_copy_of_an_fp8_module_is_refused(whole, tmp_path):
    """`load_adapter` would pair the copy's values with the module's scales."""
    exact, model = tiny_model("qwen3_moe"), moefp8.replace_experts(tiny_model("qwen3_moe"))
    for layer in model.model.layers:
        layer.self_attn.o_proj = moefp8.FP8Linear.from_float(layer.self_attn.o_proj.weight)
    adapted(exact, tmp_path, target_modules=["q_proj"], modules_to_save=[whole])
    with pytest.raises(ValueError, match=f"modules_to_save cannot name.*{RECIPE}"):
        model.load_adapter(str(tmp_path))


def test_merging_is_refused_where_an_fp8_layer_was_put_beneath_an_adapter():
    base = torch.nn.Sequential(torch.nn.Linear(128, 128))
    model = peft.get_peft_model(base, peft.LoraConfig(target_modules=["0"]))
    base[0].base_layer = moefp8.FP8Linear.from_float(base[0].base_layer.weight)
    with pytest.raises(ValueError, match="cannot be merged"):
        model.merge_and_unload()


def test_an_adapter_on_an_fp8_layer_copies_compiles_and_takes_a_second_one():
    config = peft.LoraConfig(target_modules=["0"], init_lora_weights=False)
    model, x = copy.deepcopy(peft.get_peft_model(linear_model(), config)), torch.randn(3, 128)
    layer = model.base_model.model[0]
    model.add_adapter("second", config)
    with torch.no_grad():
        through = torch.compile(lambda: layer.get_base_layer()(x), backend="eager", fullgraph=True)
        assert torch.equal(through(), layer.base_layer(x))
    with pytest.raises(ValueError, match="takes plain LoRA adapters"):
        model.add_adapter("third", peft.LoraConfig(target_modules=["0"], use_dora=True))
