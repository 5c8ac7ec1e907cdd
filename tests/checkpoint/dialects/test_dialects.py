"""Each dialect loads with the values that its files stand for, stays small, and is written back."""

import json
import pickle
import shutil
from functools import partial
from pathlib import Path

import four_bits
import pytest
import torch
from checked_loads import (
    BF16_ROUNDING,
    assert_matches,
    assert_written_back,
    bits_a_weight,
    float_model,
    load,
    values_of,
)
from foreign_formats import edit_config, read_tensors, write_tensors
from four_bits import (
    AWQ_CONFIG,
    MODELOPT_CONFIG,
    asymmetric,
    awq,
    compressed_config,
    gptq,
    gptq_config,
    modelopt,
    pack_quantized,
    rewrite,
)
from helpers import row_error, same_bits
from safetensors.torch import load_file
from tiny_models import (
    assert_same_model,
    expert_layers,
    logits,
    plain_load,
    saved_model,
    tiny_model,
    typical_error,
)

import moefp8

MADE = Path(__file__).parents[2] / "fixtures" / "dialects"
# A writer, its config, and the format that the experts are then held in.
WRITERS = {
    "gptq": (gptq, gptq_config(), "int4-g128-fp16"),
    "gptq with zero points": (
        partial(gptq, sym=False),
        gptq_config(sym=False),
        "int4-g128-fp16-zero",
    ),
    "gptq_v2": (
        partial(gptq, group=32, sym=False, less=0, dtype=torch.bfloat16),
        gptq_config(group_size=32, sym=False, checkpoint_format="gptq_v2"),
        "int4-zero",
    ),
    "gptq by rows": (
        partial(gptq, group=-1),
        gptq_config(group_size=-1, desc_act=True),
        "int4-g128-fp16",
    ),
    "awq": (awq, AWQ_CONFIG, "int4-g128-fp16-zero"),
    "no weight_shape": (pack_quantized, compressed_config(), "int4"),
    "unpacked zero points": (
        partial(asymmetric, packs_zero=False),
        compressed_config(symmetric=False),
        "int4-zero",
    ),
    "modelopt": (modelopt, MODELOPT_CONFIG, "nvfp4"),
}
PRESETS = {
    "W4A16": "int4-g128",
    "W4A16_ASYM": "int4-g128-zero",
    "NVFP4": "nvfp4",
    "MXFP4A16": "mxfp4",
}


def check(folder, values, held, experts_bound=0.0):
    model = load(folder)
    layers = expert_layers(model).values()
    assert [layer.format.name for layer in layers] == held
    assert all(bits_a_weight(layer) <= 4.8 for layer in layers if layer.format.name != "fp8")
    assert_matches(model, float_model(folder, values), experts_bound)
    assert_written_back(model, folder, folder.with_name("saved"))
    return model


@pytest.mark.parametrize("name", WRITERS)
def test_experts_attention_and_shared_experts(name, folder):
    write, config, held = WRITERS[name]
    model = check(folder, rewrite(folder, write, config, others=write), [held])
    assert type(model.model.layers[1].mlp.shared_experts.up_proj) is torch.nn.Linear


@pytest.mark.filterwarnings("ignore:.*tensors that the model did not load")
@pytest.mark.parametrize("name", ["gptq with zero points", "gptq by rows", "modelopt"])
def test_an_update_is_saved_though_the_files_could_not_hold_it(name, folder):
    """It has a zero point of 0, a scale for each group, and attention that is not quantised."""
    new = {key: 2 * tensor.abs() for key, tensor in plain_load(folder).state_dict().items()}
    write, config, _ = WRITERS[name]
    rewrite(folder, write, config, others=write)
    model = load(folder)
    for part in (".experts.", ""):
        moefp8.update_weights(model, {key: t for key, t in new.items() if part in key})
        model.save_pretrained(folder)
        assert_same_model(load(folder), model)


@pytest.mark.gpu
@pytest.mark.parametrize("name", WRITERS)
def test_on_a_gpu(name, folder, tmp_path):
    write, config, _ = WRITERS[name]
    expanded = float_model(folder, rewrite(folder, write, config, others=write))
    model = moefp8.from_pretrained(folder, device_map="cuda")
    assert typical_error(logits(model).cpu(), logits(expanded)) < 0.02
    model.save_pretrained(tmp_path / "saved")
    before, after = read_tensors(folder), read_tensors(tmp_path / "saved")
    assert after.keys() == before.keys() and all(same_bits(t, after[n]) for n, t in before.items())


@pytest.mark.parametrize("preset", PRESETS)
def test_what_compressed_tensors_writes(preset, folder):
    """Its decompression rounds to BF16, NVFP4's twice."""
    pytest.importorskip("compressed_tensors")
    write, config = four_bits.by_the_package(preset)
    check(
        folder, rewrite(folder, write, config, others=write), [PRESETS[preset]], 2 * BF16_ROUNDING
    )


@pytest.mark.parametrize(("name", "word"), [("gptq", "g_idx"), ("no weight_shape", "weight_g_idx")])
def test_an_index_of_groups_that_was_left_unset_is_written_back(name, word, folder):
    write, config, held = WRITERS[name]

    def unset(w):
        tensors, values = write(w)
        return tensors | {word: torch.full(w.shape[1:], -1, dtype=torch.int32)}, values

    check(folder, rewrite(folder, unset, config), [held])


def test_w4afp8(folder):
    values = rewrite(folder, four_bits.w4afp8, {"quant_method": "w4afp8"}, four_bits.block_fp8)
    model = check(folder, values, ["int4-g128"])
    assert isinstance(model.model.layers[1].self_attn.o_proj, moefp8.FP8Linear)


def test_float32_scales_that_bf16_cannot_hold_are_named(folder):
    rewrite(folder, four_bits.w4afp8, {"quant_method": "w4afp8"})
    tensors = read_tensors(folder)
    tensors["model.layers.1.mlp.experts.2.up_proj.weight_scale_inv"] *= 1.001
    write_tensors(folder, tensors)
    with pytest.warns(UserWarning, match=r"experts\.2\.up_proj.*rounded to BF16"):
        moefp8.from_pretrained(folder)


@pytest.mark.parametrize("name", sorted(path.stem for path in MADE.glob("*.safetensors")))
def test_what_the_makers_packages_wrote(name, tmp_path):
    model = load(MADE / name)
    got, expected = values_of(model), load_file(MADE / f"{name}.safetensors")
    assert len(expected) >= 10
    for key, products in expected.items():
        module, split, rest = key.partition(".experts.")
        if split:
            expert, word, _ = rest.split(".")
            leaf = "down_proj" if word == "down_proj" else "gate_up_proj"
            weight = got[f"{module}.experts.{leaf}"][int(expert)]
            weight = weight if word == "down_proj" else weight.chunk(2)[word == "up_proj"]
        else:
            weight = got[key]
        probe = torch.arange(2 * weight.shape[1]).square().sin().view(-1, 2)
        assert ((weight @ probe - products).norm(dim=1) <= 0.02 * weight.norm(dim=1)).all(), key
    assert min(map(bits_a_weight, expert_layers(model).values())) <= 4.8
    assert_written_back(model, MADE / name, tmp_path)


@pytest.mark.parametrize(
    ("name", "inter", "held"),
    [
        ("gptq with zero points", 704, "int4-g64-fp16-zero"),
        ("awq", 1856, "int4-g64-fp16-zero"),
        ("gptq", 192, "int4-g64-fp16"),
        ("modelopt", 720, "nvfp4"),
    ],
)
def test_widths_that_groups_of_128_do_not_divide(name, inter, held, tmp_path):
    sizes = {"hidden_size": 128, "moe_intermediate_size": inter, "num_hidden_layers": 1}
    folder = saved_model(tmp_path / "model", "qwen3_moe", num_experts=2, **sizes)
    check(folder, rewrite(folder, *WRITERS[name][:2]), [held])


def test_each_layer_has_its_own_format_and_one_layer_the_finest_of_its_groups(tmp_path):
    folder = saved_model(tmp_path / "model", "mixtral", hidden_size=128, num_hidden_layers=3)
    writers = {
        "layers.0.": modelopt,
        "layers.1.": four_bits.block_fp8,
        "w2": partial(asymmetric, group=64),
        "": partial(pack_quantized, group=128),
    }
    config = compressed_config(group_size=128)
    config["config_groups"]["down"] = compressed_config(group_size=64, symmetric=False)[
        "config_groups"
    ]["group_0"]
    check(folder, rewrite(folder, writers, config), ["nvfp4", "fp8", "int4-g64-zero"])


@pytest.mark.parametrize("wish", [None, "int4"])
def test_experts_that_were_left_in_floats_take_the_format_asked_for(wish, tmp_path):
    folder = saved_model(tmp_path / "model", "mixtral", hidden_size=128)
    rewrite(folder, {"layers.1.": awq}, AWQ_CONFIG, others=awq)
    model = load(folder, format=wish)
    held = [layer.format.name for layer in expert_layers(model).values()]
    assert held == [wish or "fp8", "int4-g128-fp16-zero"]
    model.save_pretrained(tmp_path / "saved")
    assert_same_model(load(tmp_path / "saved"), model)


@pytest.mark.parametrize(
    ("name", "file", "settings"),
    [
        ("modelopt", "hf_quant_config.json", {"quantization": {"quant_algo": "W4A16_NVFP4"}}),
        (
            "gptq",
            "quantize_config.json",
            {"bits": 4, "group_size": 128, "sym": True, "desc_act": False},
        ),
        ("awq", "quant_config.json", {"w_bit": 4, "q_group_size": 128, "zero_point": True}),
    ],
)
def test_settings_in_a_file_of_their_own(name, file, settings, folder):
    (folder / file).write_text(json.dumps(settings))
    check(folder, rewrite(folder, WRITERS[name][0], None), [WRITERS[name][2]])


@pytest.mark.parametrize("name", ["modelopt", "no weight_shape"])
def test_the_tensors_decide_where_no_config_speaks(name, folder, tmp_path):
    values = rewrite(folder, WRITERS[name][0], None)
    assert_matches(load(folder), float_model(folder, values))
    with pytest.raises(ValueError, match=r"(NVFP4|INT4) already"):
        moefp8.convert(folder, tmp_path / "out")


@pytest.mark.parametrize(
    ("config", "word"),
    [
        ({"quant_method": "mxfp8", "weight_block_size": [1, 32]}, "weight_scale_inv"),
        ({"quant_method": "modelopt", "quant_algo": "MXFP8"}, "weight_scale"),
        (compressed_config("mxfp8-quantized", num_bits=8, type="float"), "weight_scale"),
    ],
)
def test_mxfp8_is_requantised(config, word, folder):
    write = partial(four_bits.mxfp8, word=word)
    expanded = float_model(folder, rewrite(folder, write, config, others=write))
    with pytest.warns(UserWarning, match="requantised"):
        assert_matches(moefp8.from_pretrained(folder), expanded, experts_bound=0.045)


@pytest.mark.parametrize(
    ("name", "word", "fault"),
    [
        ("modelopt", "weight", lambda t: t << 4 | t >> 4),
        ("modelopt", "weight_scale_2", torch.reciprocal),
        (
            "awq",
            "qweight",
            lambda t: (t.view(torch.uint8) << 4 | t.view(torch.uint8) >> 4).view(t.dtype),
        ),
        ("gptq with zero points", "qzeros", lambda t: t ^ 0x11111111),
    ],
)
def test_the_comparison_sees_swapped_nibbles_and_wrong_zeros_and_scales(name, word, fault, folder):
    expanded = float_model(folder, rewrite(folder, *WRITERS[name][:2]))
    tensors, key = read_tensors(folder), f"model.layers.1.mlp.experts.3.up_proj.{word}"
    write_tensors(folder, tensors | {key: fault(tensors[key])})
    with pytest.raises(AssertionError, match="gate_up_proj"):
        assert_matches(load(folder), expanded)


@pytest.mark.parametrize("change", ["attention", "global scale", "codes", "vocabulary", "pickled"])
def test_what_is_saved_is_the_model_as_it_is_now(change, folder, tmp_path):
    (folder / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "NVFP4"}}')
    rewrite(folder, modelopt, None, others=modelopt)
    model = load(folder)
    layer = model.model.layers[1]
    if change == "attention":
        layer.self_attn.o_proj.weight.data[3, 5] += 0.01
    elif change == "global scale":
        layer.mlp.experts.down_proj_global_scale[1, 7] *= 2
    elif change == "codes":
        layer.mlp.experts.down_proj[1] ^= 0x88
    elif change == "vocabulary":
        model.resize_token_embeddings(128, mean_resizing=False)
    else:
        model = pickle.loads(pickle.dumps(model))
    model.save_pretrained(folder)
    as_it_was = change not in ("attention", "global scale")
    assert (folder / "hf_quant_config.json").exists() == as_it_was
    own_layout = "model.layers.1.mlp.experts.down_proj" in read_tensors(folder)
    assert own_layout == (change == "global scale")
    got, expected = values_of(moefp8.from_pretrained(folder)), values_of(model)
    for key in expected:  # compressed-tensors holds a global scale's reciprocal
        assert row_error(got[key], expected[key]) <= 2e-7 * (change == "attention"), key


def test_a_head_is_saved_once_it_is_no_longer_tied(tmp_path):
    folder = saved_model(tmp_path / "model", "mixtral", tie_word_embeddings=True, hidden_size=128)
    rewrite(folder, awq, AWQ_CONFIG)
    model = load(folder)
    model.save_pretrained(folder, state_dict={k: t.clone() for k, t in model.state_dict().items()})
    assert any(name.endswith("qweight") for name in read_tensors(folder))
    model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.lm_head.weight))
    model.save_pretrained(folder)
    assert_same_model(load(folder), model)


@pytest.mark.slow
@pytest.mark.parametrize("experts", [2, 8])
def test_a_model_is_saved_with_another_number_of_experts(experts, tmp_path):
    folder = saved_model(tmp_path / "model", "mixtral", hidden_size=128)
    rewrite(folder, pack_quantized, compressed_config())
    model, other = load(folder), tiny_model("mixtral", hidden_size=128, num_local_experts=experts)
    model.model.layers = moefp8.replace_experts(other, format="int4").model.layers
    model.config.num_local_experts = experts
    model.save_pretrained(folder)
    assert_same_model(load(folder), model)


def test_a_prediction_layer_outlasts_a_save(folder, tmp_path):
    rewrite(folder, gptq, gptq_config(), others=gptq)
    tensors = read_tensors(folder)
    more = {n.replace("layers.1.", "layers.2."): t.clone() for n, t in tensors.items()}
    write_tensors(folder, more | tensors)
    original = shutil.copytree(folder, tmp_path / "original")
    assert_written_back(moefp8.from_pretrained(folder), original, folder)


def test_a_format_is_not_asked_of_quantised_experts(folder):
    rewrite(folder, pack_quantized, compressed_config())
    assert_same_model(load(folder, format="int4"), load(folder))
    with pytest.raises(ValueError, match=r"format='nvfp4' is what float.*INT4 already"):
        moefp8.from_pretrained(folder, format="nvfp4")
    edit_config(folder, quantization_config=None)
    with pytest.raises(ValueError, match=r"INT4 already.*moefp8\.from_pretrained"):
        plain_load(folder, quantization_config=moefp8.FP8ExpertsConfig())
