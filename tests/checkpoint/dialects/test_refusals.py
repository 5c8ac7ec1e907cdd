"""What cannot be read exactly is named: by the config if that tells, and else by its tensor."""

from functools import partial

import pytest
import torch
from foreign_formats import BLOCK_CONFIG, edit_config, read_tensors, write_tensors
from four_bits import (
    AWQ_CONFIG,
    MODELOPT_CONFIG,
    asymmetric,
    awq,
    block_fp8,
    compressed_config,
    gptq,
    gptq_config,
    modelopt,
    pack_quantized,
    rewrite,
)
from tiny_models import assert_same_model, tiny_config

import moefp8

FP4 = {"type": "float", "strategy": "tensor_group"}
AUTO_ROUND = {"quant_method": "auto-round", "bits": 4, "group_size": 128}
EXPERT = "model.layers.1.mlp.experts.3.down_proj"
SOURCES = {
    "gptq": (gptq, gptq_config()),
    "awq": (awq, AWQ_CONFIG),
    "packed": (asymmetric, compressed_config(symmetric=False)),
    "modelopt": (modelopt, MODELOPT_CONFIG),
}


def mixed(algorithm, fp8="model.layers.1.block_sparse_moe.experts.0.w2"):
    layers = {"model.layers.0.block_sparse_moe.experts.0.w3": {"quant_algo": algorithm}}
    layers[fp8] = {"quant_algo": "FP8"}
    return MODELOPT_CONFIG | {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (gptq_config(desc_act=True), r"GPTQ with scattered groups \(desc_act\)"),
        (gptq_config(bits=8), "GPTQ INT8"),
        (gptq_config(bits=3), "GPTQ INT3"),
        (gptq_config(dynamic={"+:.*down_proj": {"bits": 8}}), "GPTQ INT8"),
        (gptq_config(group_size=16), "GPTQ INT4 in groups of 16"),
        (gptq_config(checkpoint_format="marlin"), "marlin layout"),
        (gptq_config(pack_dtype="int16"), "packed in int16"),
        (AWQ_CONFIG | {"version": "gemv"}, "AWQ in the gemv layout"),
        (AUTO_ROUND | {"extra_config": {"lm_head": {"bits": 8}}}, "AUTO-ROUND INT8"),
        (compressed_config(actorder="group"), r"scattered groups \(actorder: group\)"),
        (compressed_config(num_bits=8), "compressed-tensors INT8"),
        (compressed_config("marlin-24"), "stored as marlin_24"),
        (compressed_config(**FP4), "FP4 with a scale per tensor_group of 32"),
        (compressed_config(type="float", num_bits=6), "FP6"),
        (
            compressed_config(type="float", num_bits=8, strategy="block", block_structure=[32, 32]),
            "32x32",
        ),
        ({"quant_method": "compressed-tensors", "config_groups": {"W8A16": ["Linear"]}}, "W8A16"),
        (MODELOPT_CONFIG | {"quant_algo": "NVFP4_AWQ"}, "ModelOpt NVFP4_AWQ"),
        (MODELOPT_CONFIG | {"group_size": 32}, "NVFP4 in groups of 32"),
        (MODELOPT_CONFIG | {"pre_quant_scale": True}, "smoothed activations"),
        (mixed("W4A8_AWQ"), "ModelOpt W4A8_AWQ"),
        (mixed("NVFP4", "model.layers.0.block_sparse_moe.experts.1.w2"), "within one layer's"),
        ({"quant_method": "quark", "global_quant_config": {"weight": {"dtype": "int4"}}}, "INT4"),
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
        (BLOCK_CONFIG | {"weight_block_size": [32, 32]}, "32x32 blocks"),
        (BLOCK_CONFIG | {"fmt": "e5m2"}, "e5m2"),
        (compressed_config() | {"transform_config": {"config_groups": {"u": {}}}}, "rotations"),
    ],
)
def test_other_formats_are_refused_by_name_from_the_config_alone(config, message, tmp_path):
    tiny_config("mixtral").save_pretrained(tmp_path / "model")
    edit_config(tmp_path / "model", quantization_config=config)
    with pytest.raises(ValueError, match=message):
        moefp8.from_pretrained(tmp_path / "model")
    with pytest.raises(ValueError, match=message):
        moefp8.convert(tmp_path / "model", tmp_path / "out")
    assert [file.name for file in tmp_path.iterdir()] == ["model"]


@pytest.mark.parametrize(
    "config",
    [
        gptq_config(desc_act=True, static_groups=True),
        gptq_config(dynamic={"-:.*attn.*": {}}),
        compressed_config(actorder="weight"),
        mixed("W4A16_NVFP4"),
        BLOCK_CONFIG | {"expert_dtype": "fp4", "moe_quant_algo": "NVFP4"},
        {"quant_method": "modelopt_fp4", "group_size": "16"},
    ],
)
def test_these_go_on_to_their_weights(config, tmp_path):
    tiny_config("mixtral").save_pretrained(tmp_path)
    edit_config(tmp_path, quantization_config=config)
    with pytest.raises(FileNotFoundError, match="holds neither"):
        moefp8.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("source", "word", "damage", "message"),
    [
        ("gptq", "g_idx", lambda t: t.flip(0), "scattered groups"),
        ("gptq", "g_idx", lambda t: t[:128], "must have shape"),
        ("gptq", "scales", None, "is missing"),
        ("gptq", "scales", lambda t: t[:, :64], "must have shape"),
        ("gptq", "qzeros", lambda t: t.cumsum(1).int(), "ambiguous"),
        ("gptq", "bias", lambda t: t + 1, "a bias that the model lacks"),
        ("awq", "qzeros", None, "is missing"),
        ("awq", "qzeros", lambda t: t[:1], "must have shape"),
        ("packed", "weight_zero_point", None, "is missing"),
        ("packed", "weight_g_idx", lambda _: torch.arange(256).int() % 8, "scattered groups"),
        ("packed", "weight_shape", lambda _: torch.tensor([128, 512]), "another width"),
        ("modelopt", "weight_scale_2", None, "is missing"),
        ("modelopt", "weight_scale_2", lambda t: t.repeat(3), "one global scale"),
        ("modelopt", "weight_scale_2", lambda t: t * torch.nan, "NaN"),
        ("modelopt", "weight_scale", lambda t: t[:, :8], "must have shape"),
        ("modelopt", "pre_quant_scale", lambda _: torch.ones(256), "smoothed"),
        ("modelopt", "input_quantizer._pre_quant_scale", lambda _: torch.ones(256), "smoothed"),
    ],
)
def test_a_bad_tensor_is_named(source, word, damage, message, folder):
    rewrite(folder, *SOURCES[source])
    tensors, name = read_tensors(folder), f"{EXPERT}.{word}"
    tensor = tensors.pop(name, None)
    write_tensors(folder, tensors | ({name: damage(tensor)} if damage else {}))
    with pytest.raises(ValueError, match=message) as caught:
        moefp8.from_pretrained(folder)
    assert name in str(caught.value)


@pytest.mark.parametrize("others", [None, modelopt, gptq])
def test_one_layers_experts_have_one_kind_of_weights(others, folder):
    rewrite(folder, {"3.down_proj": others, "": pack_quantized}, gptq_config())
    with pytest.raises(ValueError, match=rf"\({EXPERT}\.weight\).*within one layer's experts"):
        moefp8.from_pretrained(folder)


def smoothed(w):
    tensors, values = modelopt(w)
    return tensors | {"pre_quant_scale": torch.ones(w.shape[1])}, values


@pytest.mark.parametrize(
    ("one", "rest", "message"),
    [
        (smoothed, modelopt, rf"smoothed activations \({EXPERT}"),
        (block_fp8, modelopt, rf"unpacked weights \({EXPERT}.*within one layer's"),
        (None, gptq, rf"unpacked weights \({EXPERT}.*within one layer's"),
        (modelopt, pack_quantized, rf"NVFP4 \({EXPERT}.*within one layer's"),
        (None, block_fp8, "weights file .* is missing"),
        (pack_quantized, pack_quantized, "weights file .* is missing"),
    ],
)
def test_the_index_tells_before_any_shard_is_there(one, rest, message, folder):
    rewrite(folder, {"3.down_proj": one, "": rest}, gptq_config(), others=block_fp8)
    for shard in folder.glob("*.safetensors"):
        shard.unlink()
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        moefp8.from_pretrained(folder)


def test_gptq_is_not_read_without_its_config(folder):
    rewrite(folder, gptq, None)
    with pytest.raises(ValueError, match="GPTQ's or AWQ's, and no quantization_config"):
        moefp8.from_pretrained(folder)


def test_a_shard_with_only_zero_points_is_missed(folder):
    rewrite(folder, asymmetric, None, shards=3)  # each holds one of a weight's three tensors
    max(folder.glob("*.safetensors")).unlink()
    with pytest.raises(FileNotFoundError, match="00003-of-00003"):
        moefp8.from_pretrained(folder)


def test_symmetric_gptq_ignores_what_stands_for_its_zero_points(folder):
    rewrite(folder, partial(gptq, less=0), gptq_config())
    expected, tensors = moefp8.from_pretrained(folder), read_tensors(folder)
    write_tensors(folder, {name: t for name, t in tensors.items() if "qzeros" not in name})
    assert_same_model(moefp8.from_pretrained(folder), expected)
