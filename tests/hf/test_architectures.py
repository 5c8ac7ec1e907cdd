"""Models that are more than a causal language model, and files that transformers rearranges."""

import json
import warnings

import pytest
import torch
from foreign_formats import read_tensors, scaled, write_tensors
from helpers import row_error, same_bits
from tiny_families import family_model, has_family, saved_family, text_logits
from tiny_models import expert_layers

import moefp8
from moefp8.cli import main
from moefp8.core.formats.fp8 import dequantize
from moefp8.hf.experts import find_experts


def family(name, *marks):
    missing = pytest.mark.skipif(not has_family(name), reason="this transformers lacks it")
    return pytest.param(name, marks=[missing, *marks])


def slow(*names):
    return [family(name, pytest.mark.slow) for name in names]


def assert_same_weights(got, expected):
    a, b = got.state_dict(), expected.state_dict()
    assert isinstance(got, type(expected)) and a.keys() == b.keys()
    assert [key for key in a if not same_bits(a[key], b[key])] == []


def seeded_logits(model):
    torch.manual_seed(0)  # a diffusion model draws its canvas
    return text_logits(model)


def bytes_held(model):
    return sum({t.data_ptr(): t.nbytes for t in model.state_dict().values()}.values())


@pytest.mark.parametrize(
    "name",
    [
        family("qwen3_vl_moe"),
        *slow("qwen3_5_moe", "mistral4", "diffusion_gemma", "dbrx", "nemotron_h", "ergo"),
        *slow("llama4", "ernie4_5_vl_moe", "nemotron3_5_transcribe"),
    ],
)
def test_every_way_in_gives_the_whole_model_and_holds_nothing_twice(name, tmp_path):
    original = saved_family(name, tmp_path / "bf16")
    modules = map(original.get_submodule, find_experts(original))
    experts = {t.data_ptr(): t.numel() for module in modules for t in module.parameters()}
    bound = bytes_held(original) - 0.9 * sum(experts.values())
    config = moefp8.FP8ExpertsConfig()
    models = [type(original).from_pretrained(tmp_path / "bf16", quantization_config=config)]
    swapped = moefp8.replace_experts(original)
    swapped.save_pretrained(tmp_path / "saved")
    moefp8.convert(tmp_path / "bf16", tmp_path / "converted", verbose=False)
    models += [moefp8.from_pretrained(tmp_path / way) for way in ("bf16", "saved", "converted")]
    assert bytes_held(swapped) < bound
    for model in models:
        assert_same_weights(model, swapped)
        assert bytes_held(model) == bytes_held(swapped)
        assert torch.equal(seeded_logits(model), seeded_logits(swapped))
    assert sum(t.nbytes for t in read_tensors(tmp_path / "saved").values()) == bytes_held(swapped)


@pytest.mark.parametrize("name", [family("qwen3_vl_moe"), *slow("step3p7", "llama4", "dbrx")])
def test_fp8_experts_keep_their_values_through_transformers_conversions(name, tmp_path):
    kind = type(saved_family(name, tmp_path))
    tensors = read_tensors(tmp_path)
    stacked = [
        n for n, t in tensors.items() if ".experts.mlp." in n or (t.dim() == 3 and "proj" in n)
    ]
    if name == "qwen3_vl_moe":  # as published: transposed
        tensors |= {key: tensors[key].mT.contiguous() for key in stacked}
    values = dict(tensors)
    for key in stacked:
        weight = tensors[key]
        tensors[key], tensors[f"{key}_scale_inv"], values[key] = scaled(weight, (128, 128), abs)
    write_tensors(tmp_path, values)
    expanded = kind.from_pretrained(tmp_path, dtype=torch.float32)
    forms = find_experts(expanded)
    write_tensors(tmp_path, tensors)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*requantised")
        model = moefp8.from_pretrained(tmp_path)
    assert stacked and forms.keys() == expert_layers(model).keys()
    for module, form in forms.items():
        layer, original = model.get_submodule(module), expanded.get_submodule(module)
        for leaf in ("gate_up_proj", "down_proj"):
            held = (form.stacked(original.get_parameter(own)) for own in form.names(leaf))
            expected = torch.cat([part for t in held for part in form.packing(leaf).split(t)], 1)
            got = dequantize(getattr(layer, leaf), getattr(layer, f"{leaf}_scale_inv"))
            assert torch.equal(got, expected)


@pytest.mark.slow
@pytest.mark.parametrize("inter", [128, 256], ids=["square", "oblong"])
def test_llama4_from_fbgemm_has_a_scale_for_each_output_channel(inter, tmp_path):
    """transformers writes down_proj as [E, I, H], and its scales as [E, H, 1]."""
    original = family_model("llama4", intermediate_size=inter, num_hidden_layers=1)
    original.save_pretrained(tmp_path)
    tensors = read_tensors(tmp_path)
    for key in [key for key in tensors if ".experts." in key]:
        tensors[key], scale, _ = scaled(tensors[key], (None, 1), abs)
        tensors[f"{key}_scale"] = scale.mT if key.endswith("down_proj") else scale
    write_tensors(tmp_path, tensors)
    with pytest.warns(UserWarning, match="requantised"):
        ((name, layer),) = expert_layers(moefp8.from_pretrained(tmp_path)).items()
    got = dequantize(layer.down_proj, layer.down_proj_scale_inv)
    assert row_error(got, original.get_submodule(name).down_proj.detach().mT.float()) < 0.06


@pytest.mark.parametrize("name", [family("qwen3_5_moe")])
def test_a_multimodal_checkpoint_generates_text_with_or_without_its_tower(name, tmp_path, capsys):
    saved_family(name, tmp_path)
    prompt, options = torch.tensor([[5, 6, 7]]), {"max_new_tokens": 2, "do_sample": False}
    whole = moefp8.from_pretrained(tmp_path)
    expected = whole.generate(prompt, **options)
    assert main(["check", str(tmp_path), "--device", "cpu", "--tokens", "1"]) == 0

    tensors = read_tensors(tmp_path)
    tower = sorted(key for key in tensors if "visual" in key)
    assert all(same_bits(whole.state_dict()[key], tensors[key]) for key in tower)
    write_tensors(tmp_path, {key: t for key, t in tensors.items() if key != tower[0]})
    with pytest.raises(ValueError, match=f"lacks {tower[0]}"):
        moefp8.from_pretrained(tmp_path)
    write_tensors(tmp_path, {key: t for key, t in tensors.items() if key not in tower})
    with pytest.warns(UserWarning, match="lacks model.visual.*text-only"):
        text_only = moefp8.from_pretrained(tmp_path)
    assert torch.equal(text_only.generate(prompt, **options), expected)


@pytest.mark.parametrize("name", slow("qwen3_5_moe"))
def test_fused_experts_that_the_first_release_named_after_the_text_model_load(name, tmp_path):
    model = saved_family(name, tmp_path / "split")
    model.save_pretrained(tmp_path / "bf16", save_original_format=False)
    folder = moefp8.convert(tmp_path / "bf16", tmp_path / "fp8", verbose=False).destination
    tensors = {key: t for key, t in read_tensors(folder).items() if ".experts." not in key}
    fused = moefp8.replace_experts(model).state_dict()
    tensors |= {k.replace("language_model.", ""): t for k, t in fused.items() if ".experts." in k}
    write_tensors(folder, tensors)
    file = (folder / "model.safetensors").rename(folder / "moefp8-00001-of-00001.safetensors")
    index = {"weight_map": dict.fromkeys(tensors, file.name)}
    (folder / "moefp8.safetensors.index.json").write_text(json.dumps(index))
    assert_same_weights(moefp8.from_pretrained(folder), model)
