"""The tensors decide what a checkpoint is, however its config and its names spell that."""

import json
import re
import shutil

import pytest
import torch
import transformers
from foreign_formats import BLOCK_CONFIG, edit_config, read_tensors, rewrite, write_tensors
from safetensors.torch import load_file, save_file
from tiny_models import (
    assert_same_model,
    expert_layers,
    plain_load,
    saved_model,
    tiny_config,
    tiny_model,
)

import moefp8
from moefp8.checkpoint import configs, formats, reader

INDEX = "model.safetensors.index.json"
EXPERT = "model.layers.0.block_sparse_moe.experts.2.w3.weight"
SPELT_OUT = {"type": "float", "strategy": "block", "block_structure": "128x128"}
AUTO_ROUND = dict(
    quant_method="auto-round", bits=8, packing_format="auto_round:fp8", group_size=[128, 128]
)
ONE_LAYER = {"num_hidden_layers": 1}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    root = tmp_path_factory.mktemp("made")
    rewrite(shutil.copytree(saved_model(root / "bf16", "mixtral", **ONE_LAYER), root / "fp8"))
    return {name: (root / name, moefp8.from_pretrained(root / name)) for name in ("bf16", "fp8")}


@pytest.fixture
def bf16(made, tmp_path):
    return shutil.copytree(made["bf16"][0], tmp_path / "bf16")


@pytest.fixture
def fp8(made, tmp_path):
    return shutil.copytree(made["fp8"][0], tmp_path / "fp8")


def edit_index(folder, change):
    index = json.loads((folder / INDEX).read_text())
    change(index["weight_map"])
    (folder / INDEX).write_text(json.dumps(index))


def groups(**config_groups):
    return {"quant_method": "compressed-tensors", "config_groups": config_groups}


def quark(**weight):
    return {"quant_method": "quark", "global_quant_config": {"weight": weight}}


@pytest.mark.parametrize(
    ("config", "kinds"),
    [
        (groups(FP8_BLOCK=["Linear"]), {"block"}),
        (groups(fp8_dynamic=["Linear"], UNQUANTIZED=["lm_head"]), {"channel"}),
        (groups(a={"weights": {"type": "FLOAT"}}), {"tensor"}),
        (groups(a={"weights": {"type": "float", "group_size": -1}}), {"channel"}),
        (groups(a={"weights": SPELT_OUT}), {"block"}),
        (groups(FP8=["Linear"]) | {"quant_method": "compressed_tensors"}, {"tensor"}),
        (quark(dtype="fp8_e4m3", qscheme="per_tensor"), {"tensor"}),
        (quark(dtype="fp8_e4m3", qscheme="per_block", block_size=[128, 128]), {"block"}),
        ({"quant_method": "modelopt_fp8"}, formats.ANY),
        ({"producer": {}, "quantization": {"quant_algo": "fp8_pb_wo"}}, {"block"}),
        ({"quant_method": "modelopt", "quant_algo": "FP8_BLOCK_SCALES"}, {"block"}),
        (AUTO_ROUND, {"block"}),
        ({"quant_method": "fp8_per_channel"}, formats.ANY),
        ({"quant_method": "w8a8_fp8"}, formats.ANY),
        ({"quant_method": "ptpc_fp8"}, formats.ANY),
        (BLOCK_CONFIG | {"quant_method": "FP8", "fmt": None}, {"block"}),
    ],
)  # fmt: skip
def test_other_names_presets_and_defaults_are_understood(config, kinds):
    assert configs.declared(config).granularities == kinds


@pytest.mark.parametrize(
    ("config", "scale"),
    [
        (None, "weight_scale"),
        (groups(FP8_BLOCK=["Linear"]), "weight_scale"),
        (quark(dtype="fp8_e4m3", qscheme="per_block"), "weight_scale"),
        (groups(FP8=["Linear"]), "qscale_weight"),
        ({"quant_method": "fp8"}, "scale"),
    ],
)
def test_block_scales_load_under_any_name_and_config(config, scale, fp8, made):
    tensors = read_tensors(fp8)
    write_tensors(fp8, {name.replace("weight_scale_inv", scale): t for name, t in tensors.items()})
    edit_config(fp8, quantization_config=config, dtype="float8_e4m3fn")
    assert_same_model(moefp8.from_pretrained(fp8), made["fp8"][1])


def test_scales_per_tensor_load_under_a_config_that_says_blocks(bf16):
    rewrite(bf16, None, block=(None, None), stored=torch.squeeze)
    expected = moefp8.from_pretrained(bf16)
    edit_config(bf16, quantization_config=BLOCK_CONFIG)
    assert_same_model(moefp8.from_pretrained(bf16), expected)


@pytest.mark.parametrize("left", [BLOCK_CONFIG, {"quant_method": "awq", "bits": 4}])
def test_float_weights_under_a_leftover_config_load_and_convert(left, bf16, made, tmp_path):
    edit_config(bf16, quantization_config=left)
    (bf16 / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "FP8"}}')
    moefp8.convert(bf16, tmp_path / "out", verbose=False)
    assert not (tmp_path / "out/hf_quant_config.json").exists()
    for folder in (bf16, tmp_path / "out"):
        assert_same_model(moefp8.from_pretrained(folder), made["bf16"][1])


@pytest.mark.parametrize("named", ["MixtralModel", "MixtralForSequenceClassification"])
def test_a_language_model_keeps_its_head_whatever_class_the_config_names(named, bf16, made):
    edit_config(bf16, architectures=[named])
    assert_same_model(moefp8.from_pretrained(bf16), made["bf16"][1])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("named", "tied", "loaded"),
    [
        ("MixtralModel", False, "MixtralModel"),
        ("MixtralModel", True, "MixtralForCausalLM"),
        ("MixtralForSequenceClassification", True, "MixtralForSequenceClassification"),
    ],
)
def test_another_class_loads_where_the_tensors_are_its_own(named, tied, loaded, tmp_path):
    config = tiny_config("mixtral", tie_word_embeddings=tied, **ONE_LAYER)
    getattr(transformers, named)(config).save_pretrained(tmp_path)
    assert type(moefp8.from_pretrained(tmp_path)).__name__ == loaded


def test_fp8_values_never_pass_for_floats(bf16, tmp_path):
    rewrite(bf16, None, block=(None, None), suffix="_scale", stored=torch.squeeze)
    with pytest.raises(ValueError, match=r"F8_E4M3.*moefp8\.from_pretrained"):
        plain_load(bf16, quantization_config=moefp8.FP8ExpertsConfig())
    with pytest.raises(ValueError, match="FP8 already"):
        moefp8.convert(bf16, tmp_path / "out")
    write_tensors(bf16, {name: tensor.bfloat16() for name, tensor in read_tensors(bf16).items()})
    with pytest.raises(ValueError, match="has the scale"):
        moefp8.convert(bf16, tmp_path / "out")
    write_tensors(bf16, {name: t for name, t in read_tensors(bf16).items() if "scale" not in name})
    with pytest.raises(ValueError, match="FP8 values without their scales"):
        moefp8.replace_experts(plain_load(bf16))
    with pytest.raises(ValueError, match="FP8 values without their scales"):
        moefp8.from_pretrained(bf16)
    with pytest.raises(ValueError, match="FP8 values without their scales"):
        plain_load(bf16, quantization_config=moefp8.FP8ExpertsConfig())


def test_experts_whose_numbers_have_a_gap_are_not_moved_up(bf16):
    tensors = read_tensors(bf16)
    write_tensors(bf16, {n.replace("experts.1.", "experts.99."): t for n, t in tensors.items()})
    with pytest.raises(ValueError, match=r"experts\.1\.w\d\.weight is missing"):
        plain_load(bf16, quantization_config=moefp8.FP8ExpertsConfig())
    with pytest.raises(ValueError, match="experts"):
        moefp8.from_pretrained(bf16)


@pytest.mark.parametrize("word", ["scale", "qscale_weight"])
def test_a_float_weight_with_a_scale_is_ambiguous_under_any_name(word, bf16):
    name = f"model.layers.0.self_attn.v_proj.{word}"
    write_tensors(bf16, read_tensors(bf16) | {name: torch.ones(2, 2)})
    with pytest.raises(ValueError, match=f"has the scale {name}"):
        moefp8.from_pretrained(bf16)
    with pytest.raises(ValueError, match=f"has the scale {name}"):
        plain_load(bf16, quantization_config=moefp8.FP8ExpertsConfig())


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ({f"{EXPERT}_scale": torch.ones(1, 2)}, "ambiguous.*differ"),
        ({f"{EXPERT}_zero_point": torch.ones(1, 2)}, "zero points"),
        ({f"{EXPERT}_scale_2": torch.ones(())}, "NVFP4"),
        ({"model.layers.0.mlp.experts.down_proj": torch.ones(4, 256, 128)}, "ambiguous.*both"),
    ],
)
def test_a_tensor_that_would_change_the_weights_is_not_ignored(extra, message, fp8):
    write_tensors(fp8, read_tensors(fp8) | extra)
    with pytest.raises(ValueError, match=message):
        moefp8.from_pretrained(fp8)


def test_fused_experts_resaved_without_metadata_are_read_right_or_refused(tmp_path):
    """At I = 200, four rows of scales fit our layout and also blocks that span gate and up."""
    model = moefp8.replace_experts(tiny_model("granitemoe", intermediate_size=200, **ONE_LAYER))
    for layer in expert_layers(model).values():
        layer.gate_up_proj_scale_inv[:, 1::2] *= 3
    model.save_pretrained(tmp_path)
    (file,) = tmp_path.glob("*.safetensors")
    state = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    save_file(state, file)  # fused, as version 0.2 wrote them
    index = {"weight_map": dict.fromkeys(state, file.name)}
    (tmp_path / "moefp8.safetensors.index.json").write_text(json.dumps(index))
    assert_same_model(moefp8.from_pretrained(tmp_path), model)
    write_tensors(tmp_path, read_tensors(tmp_path))
    with pytest.raises(ValueError, match=r"ambiguous.*metadata"):
        moefp8.from_pretrained(tmp_path)


def test_renamed_files_are_read_right_where_only_our_layout_fits(tmp_path):
    model = moefp8.replace_experts(tiny_model("gpt_oss", **ONE_LAYER))
    model.save_pretrained(tmp_path)
    write_tensors(tmp_path, read_tensors(tmp_path))
    assert_same_model(moefp8.from_pretrained(tmp_path), model)


def test_the_index_decides_which_tensors_count(bf16, made):
    tensors = read_tensors(bf16)
    write_tensors(bf16, tensors, shards=2)
    first, last = sorted(bf16.glob("*.safetensors"))
    stale = {name: tensor * 2 for name, tensor in load_file(first).items()}
    stale[f"{EXPERT}_scale_inv"] = torch.ones(1, 2)
    save_file({name: t.clone() for name, t in load_file(last).items()} | stale, last)
    assert_same_model(moefp8.from_pretrained(bf16), made["bf16"][1])
    with pytest.raises(ValueError, match=f"not where {INDEX} puts it"):
        plain_load(bf16, quantization_config=moefp8.FP8ExpertsConfig())
    edit_index(bf16, lambda files: files.pop(EXPERT))
    with pytest.raises(ValueError, match=f"{INDEX} does not list {EXPERT}"):
        moefp8.from_pretrained(bf16)


@pytest.mark.parametrize("file", ["model-00002-of-00002.safetensors", "mtp.safetensors"])
def test_the_index_may_list_absent_tensors_that_the_model_does_not_use(file, bf16, made, tmp_path):
    write_tensors(bf16, read_tensors(bf16), shards=2)
    edit_index(bf16, lambda files: files.update({"mtp.fc.weight": file}))
    moefp8.convert(bf16, tmp_path / "out", verbose=False)
    for folder in (bf16, tmp_path / "out"):
        assert_same_model(moefp8.from_pretrained(folder), made["bf16"][1])


def test_each_file_is_opened_once_though_scales_lie_apart_from_weights(fp8, monkeypatch):
    write_tensors(fp8, read_tensors(fp8), shards=2)
    real, opened = reader.safe_open, []
    monkeypatch.setattr(reader, "safe_open", lambda *a, **k: opened.append(a) or real(*a, **k))
    moefp8.from_pretrained(fp8)
    assert len(opened) == 2


def test_fused_experts_that_a_quantisation_tool_split_load(tmp_path):
    folder = saved_model(tmp_path, "granitemoe", **ONE_LAYER)
    expected, tensors = moefp8.from_pretrained(folder), read_tensors(folder)
    for leaf, parts in (("input_linear", ("gate", "up")), ("output_linear", ("down",))):
        (name,) = [name for name in tensors if leaf in name]
        for number, expert in enumerate(tensors.pop(name)):
            for part, weight in zip(parts, expert.chunk(len(parts)), strict=True):
                tensors[name.replace(leaf, f"experts.{number}.{part}_proj")] = weight.clone()
    write_tensors(folder, tensors)
    assert_same_model(moefp8.from_pretrained(folder), expected)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"quantization_config": "fp8"}, r"quantization_config in .*config\.json is malformed"),
        ({"quantization_config": groups(a="FP8")}, r"config\.json is malformed"),
        ({"num_key_value_heads": 0}, r"config\.json.*num_key_value_heads = 0"),
        ({"num_hidden_layers": 10**9}, r"config\.json has num_hidden_layers.*limit is 1,024"),
        ({"num_local_experts": 10**9}, r"config\.json has num_local_experts.*limit"),
        ({"num_experts_per_tok": 5}, r"config\.json has num_experts_per_tok = 5"),
    ],
)
def test_a_bad_setting_is_named_before_any_weight_is_needed(changes, message, bf16):
    (bf16 / "model.safetensors").unlink()
    edit_config(bf16, **changes)
    with pytest.raises(ValueError, match=message):
        moefp8.from_pretrained(bf16)


def test_a_git_lfs_pointer_is_named(bf16):
    (bf16 / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(ValueError, match=r"model\.safetensors is a Git LFS pointer"):
        moefp8.from_pretrained(bf16)


@pytest.mark.parametrize("way", ["replace_experts", "FP8ExpertsConfig"])
def test_an_infinite_expert_weight_is_named(way, bf16):
    tensors = read_tensors(bf16)
    tensors[EXPERT][5, 7] = torch.inf
    write_tensors(bf16, tensors)
    options = {} if way == "replace_experts" else {"quantization_config": moefp8.FP8ExpertsConfig()}
    with pytest.raises(ValueError, match=re.escape("layers.0.mlp.experts.gate_up_proj holds NaN")):
        moefp8.replace_experts(plain_load(bf16, **options))


def test_a_row_of_scales_on_a_square_weight_is_not_guessed_at(fp8):
    """They may be for its input channels, or for its output channels and turned round."""
    name = "model.layers.0.self_attn.q_proj.weight_scale_inv"
    write_tensors(fp8, read_tensors(fp8) | {name: torch.rand(1, 256)})
    edit_config(fp8, quantization_config=None)
    with pytest.raises(ValueError, match=rf"{name} must have shape \[256, 1\] \(per channel\)"):
        moefp8.from_pretrained(fp8)
