"""`exclude` keeps some experts in floats, and `dequantize` makes all of them floats again."""

import copy
import gc
import json
import pickle
import weakref

import pytest
import torch
from checked_loads import assert_written_back, load, values_of
from foreign_formats import edit_config, read_tensors
from four_bits import AWQ_CONFIG, awq, rewrite
from helpers import same_bits
from tiny_families import family_model, has_family, saved_family, text_logits
from tiny_models import (
    assert_same_model,
    expert_layers,
    logits,
    plain_load,
    saved_model,
    typical_error,
)

import moefp8
from moefp8.cli import main
from moefp8.hf.experts import find_experts

FIRST = "*.layers.0.*"
SIZES = {"hidden_size": 128, "intermediate_size": 128}  # square, so no shape tells the layout
FAMILIES = ("mixtral", "granitemoe", "gpt_oss")  # one tensor an expert; fused; turned, with biases


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    torch.manual_seed(0)
    return {f: saved_model(tmp_path_factory.mktemp(f), f, **SIZES) for f in FAMILIES}


def assert_kept(model, plain):
    """It has float experts and others, and the floats are those of `plain`."""
    kept, expected = find_experts(model), plain.state_dict()
    assert expert_layers(model)
    for name in kept:
        for key, tensor in model.get_submodule(name).state_dict().items():
            assert same_bits(tensor, expected[f"{name}.{key}"])
    return list(kept)


@pytest.mark.parametrize("format", ["fp8", pytest.param("int4", marks=pytest.mark.slow)])
@pytest.mark.parametrize("family", FAMILIES)
def test_every_way_in_and_out_keeps_the_same_layers(family, format, sources, tmp_path):
    source, options = sources[family], {"format": format, "exclude": [FIRST]}
    model = load(source, **options)
    assert assert_kept(model, plain_load(source)) == [next(iter(find_experts(plain_load(source))))]
    swapped = moefp8.replace_experts(plain_load(source), **options)
    configured = plain_load(source, quantization_config=moefp8.FP8ExpertsConfig(**options))
    moefp8.convert(source, tmp_path / "converted", **options, verbose=False)
    expected = read_tensors(tmp_path / "converted")
    for way, other in enumerate((model, swapped, configured, load(tmp_path / "converted"))):
        assert_same_model(other, model)
        other.save_pretrained(tmp_path / str(way))
        assert_same_model(load(tmp_path / str(way)), model)
        assert read_tensors(tmp_path / str(way)).keys() == expected.keys()


def test_the_others_can_be_offloaded_and_all_updated(sources):
    source = sources["mixtral"]
    model = load(source, exclude=FIRST, expert_memory="180KB", device_map="cpu")
    assert [layer.cache is not None for layer in expert_layers(model).values()] == [True]
    assert torch.equal(logits(model), logits(load(source, exclude=FIRST)))
    tuned = plain_load(source)
    for weight in tuned.parameters():
        weight.data *= 1.25
    moefp8.update_weights(model, tuned.state_dict())
    moefp8.replace_experts(tuned, exclude=FIRST)
    assert torch.equal(logits(model), logits(tuned))
    assert_same_model(model.dequantize(), tuned.dequantize())


def test_the_choice_outlasts_a_pickle_and_another_swap(sources, tmp_path):
    model = load(sources["mixtral"], exclude=FIRST)
    other = moefp8.replace_experts(pickle.loads(pickle.dumps(model)))
    other.save_pretrained(tmp_path)
    assert_same_model(load(tmp_path), model)


@pytest.mark.parametrize(
    ("exclude", "error", "message"),
    [
        ([FIRST, "*.layers.7.*"], ValueError, r"'\*.layers.7.\*', which matches no.*mlp.experts'"),
        (["layers.0"], ValueError, "matches no experts module"),
        (["*"], ValueError, "leaves no experts"),
        ([0], TypeError, "exclude must be glob patterns"),
    ],
)
def test_bad_patterns_are_refused_before_any_weight_is_read(exclude, error, message, tmp_path):
    folder = saved_model(tmp_path / "model", "mixtral", **SIZES)
    model = plain_load(folder)
    with pytest.raises(error, match=message):
        moefp8.replace_experts(model, exclude=exclude)
    assert not expert_layers(model) and not hasattr(model, "hf_quantizer")
    with pytest.raises(error, match=message):
        plain_load(folder, quantization_config=moefp8.FP8ExpertsConfig(exclude=exclude))
    (folder / "model.safetensors").unlink()
    with pytest.raises(error, match=message):
        moefp8.from_pretrained(folder, exclude=exclude)
    with pytest.raises(error, match=message):
        moefp8.convert(folder, tmp_path / "out", exclude=exclude)


def test_quantised_experts_cannot_be_excluded(sources, tmp_path):
    assert main(["convert", str(sources["mixtral"]), str(tmp_path), "--exclude", FIRST]) == 0
    model = load(tmp_path, exclude=FIRST)
    assert list(expert_layers(model)) == ["model.layers.1.mlp.experts"]
    with pytest.raises(ValueError, match=r"layers.1.mlp.experts is FP8 already"):
        moefp8.replace_experts(load(sources["mixtral"]), exclude="*.1.*")
    edit_config(tmp_path, moefp8_exclude=None)
    with pytest.raises(ValueError, match=r"layers.1.mlp.experts is FP8 already"):
        moefp8.from_pretrained(tmp_path, exclude="*.1.*")


def test_another_tools_files_keep_their_format_beside_an_excluded_layer(tmp_path):
    folder = saved_model(tmp_path / "model", "mixtral", **SIZES)
    rewrite(folder, {"layers.1.": awq}, AWQ_CONFIG, others=awq)
    model = load(folder, exclude=FIRST)
    edit_config(folder, moefp8_exclude=["model.layers.0.mlp.experts"])
    assert_written_back(model, folder, tmp_path / "saved")


@pytest.mark.parametrize("format", ["fp8", pytest.param("nvfp4", marks=pytest.mark.slow)])
@pytest.mark.parametrize("family", FAMILIES)
def test_dequantize_gives_a_plain_model(family, format, sources, tmp_path):
    moefp8.convert(sources[family], tmp_path / "in", format, linears=True, verbose=False)
    model, plain = load(tmp_path / "in", precision="bf16"), plain_load(sources[family])
    moefp8.optimize(moefp8.replace_routers(model))
    before, values, layer = logits(model), values_of(model), [*expert_layers(model).values()]
    layer = weakref.ref(layer[0])
    assert model.dequantize() is model
    gc.collect()
    assert layer() is None
    assert [type(m) for m in model.model.modules()][1:] == [*map(type, plain.model.modules())][1:]
    assert not any("forward" in vars(module) for module in model.modules())
    for name, form in find_experts(model).items():
        assert model.get_submodule(name).config is model.config
        for leaf in ("gate_up_proj", "down_proj"):
            own = form.matrices(leaf, *form.weights_of(model.get_submodule(name), leaf))
            assert same_bits(torch.cat(own), values[f"{name}.{leaf}"].flatten(0, 1).bfloat16())
    assert typical_error(logits(model), before) < 0.06

    model.save_pretrained(tmp_path / "out")
    settings = json.loads((tmp_path / "out" / "config.json").read_text())
    assert not {"quantization_config", "transformers_weights"} & settings.keys()
    assert_same_model(plain_load(tmp_path / "out"), model)
    model.requires_grad_()(torch.tensor([[3, 4, 5]])).logits.sum().backward()
    assert all(model.get_submodule(name).down_proj.grad.any() for name in find_experts(model))
    with pytest.raises(ValueError, match="first quantize"):
        model.dequantize()


def test_every_way_in_dequantizes_alike_and_can_be_swapped_again(sources, tmp_path):
    source, options = sources["mixtral"], {"exclude": [FIRST]}
    expected = load(source, **options).dequantize()
    for model in (
        moefp8.replace_experts(plain_load(source), **options),
        plain_load(source, quantization_config=moefp8.FP8ExpertsConfig(**options)),
    ):
        model.dequantize().save_pretrained(tmp_path)
        assert_same_model(plain_load(tmp_path), expected)
        assert len(expert_layers(moefp8.replace_experts(model))) == 2
    wide = load(source).dequantize(torch.float32)
    assert wide.model.layers[0].mlp.experts.down_proj.dtype == torch.float32


@pytest.mark.parametrize("format", ["fp8", "nvfp4"])
def test_a_dequantized_model_replaces_its_quantised_files(format, sources, tmp_path):
    """transformers would leave a model.safetensors beside its shards, and then read that."""
    moefp8.convert(sources["mixtral"], tmp_path, format, verbose=False)
    model = load(tmp_path).dequantize()
    model.save_pretrained(tmp_path, max_shard_size="300KB")
    assert read_tensors(tmp_path).keys() == read_tensors(sources["mixtral"]).keys()
    assert not any(b"moefp8" in card.read_bytes() for card in tmp_path.glob("README.md"))
    assert_same_model(plain_load(tmp_path), model)


@pytest.mark.slow
def test_a_dequantized_models_tower_replaces_its_own_files(tmp_path):
    tower = moefp8.replace_experts(family_model("qwen3_vl_moe")).dequantize().model.visual
    for _ in range(2):
        tower.save_pretrained(tmp_path)
    assert read_tensors(tmp_path).keys() == tower.state_dict().keys()


def test_a_layer_that_the_config_does_not_describe_is_not_dequantized(sources):
    model = load(sources["mixtral"])
    model.model.layers[1].mlp.experts.activation = moefp8.Activation("gelu")
    with pytest.raises(ValueError, match=r"layers.1.mlp.experts: its activation"):
        model.dequantize()
    assert len(expert_layers(model)) == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    "family", ["llama4", "dbrx", "nemotron_h", "qwen3_vl_moe", "qwen3_5_moe", "diffusion_gemma"]
)
def test_families_with_other_layouts_blocks_and_ties(family, tmp_path):
    if not has_family(family):
        pytest.skip(f"this transformers has no {family}")
    plain = saved_family(family, tmp_path / "model")
    names = list(find_experts(plain))
    exclude = names[:1] if len(names) > 1 else []
    model = load(tmp_path / "model", precision="bf16", exclude=exclude)
    assert not exclude or names[0] in assert_kept(model, plain)
    swapped = moefp8.replace_experts(copy.deepcopy(plain), "bf16", exclude=exclude)
    model.save_pretrained(tmp_path / "saved")
    before = text_logits(model)
    for other in (swapped, load(tmp_path / "saved", precision="bf16"), model):
        assert torch.equal(text_logits(other), before)
        moefp8.replace_routers(other, strict=False).dequantize()
        assert other.state_dict().keys() == plain.state_dict().keys()
        assert len([*other.parameters()]) == len([*plain.parameters()])
        assert typical_error(text_logits(other), before) < 0.03


@pytest.mark.gpu
def test_an_optimized_model_generates_with_excluded_layers_and_once_dequantized(sources):
    model = load(sources["mixtral"], exclude=FIRST, device_map="cuda")
    prompt = torch.randint(3, 96, (1, 8), device="cuda")
    options = {"max_new_tokens": 6, "min_new_tokens": 6, "do_sample": False}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    moefp8.optimize(model)
    for _ in range(2):
        output = model.generate(prompt, attention_mask=torch.ones_like(prompt), **options)
        expected = model(output.sequences[:, :-1]).logits[0, 7:].float()
        assert typical_error(torch.cat(output.logits), expected) < 0.05
        if expert_layers(model):
            model.dequantize()
    assert {weight.device.type for weight in model.parameters()} == {"cuda"}
