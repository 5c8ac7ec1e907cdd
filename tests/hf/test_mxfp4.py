"""gpt-oss and DeepSeek-V4 from their own files, against transformers' expansion of the same."""

import json
import shutil
import warnings

import pytest
import torch
from foreign_formats import edit_config, read_tensors, rewrite, write_tensors
from helpers import pretend_card, same_bits
from ranks import run_ranks
from tiny_models import (
    assert_same_model,
    expert_layers,
    logits,
    plain_load,
    saved_model,
    tiny_config,
    typical_error,
)
from transformers import FineGrainedFP8Config, Mxfp4Config

import moefp8
from moefp8 import kernels
from moefp8.cli import main
from moefp8.hf.random_weights import random_model

E8M0 = torch.float8_e8m0fnu
GPT_OSS = {"hidden_size": 160, "intermediate_size": 160}  # as 2,880: square, and ragged
DEEPSEEK_V4 = {
    "n_routed_experts": 4,
    "moe_intermediate_size": 128,
    "head_dim": 128,
    "num_key_value_heads": 1,
    "q_lora_rank": 128,
    "o_lora_rank": 128,
    "o_groups": 2,
    "layer_types": ["sliding_attention"] * 2,
    "mlp_layer_types": ["moe"] * 2,
}
BLOCKS = "model.layers.1.mlp.experts.down_proj_blocks"
SCALES = "model.layers.1.mlp.experts.down_proj_scales"
W1, W1_SCALE = "layers.1.ffn.experts.2.w1.weight", "layers.1.ffn.experts.2.w1.scale"


def random_bytes(low, high, *shape):
    return torch.randint(low, high, shape, dtype=torch.uint8)


def write_gpt_oss(folder, **changes):
    tensors = read_tensors(saved_model(folder, "gpt_oss", **GPT_OSS | changes))
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, k, n = tensors.pop(name).shape
        tensors[f"{name}_blocks"] = random_bytes(0, 256, experts, n, k // 32, 16)
        tensors[f"{name}_scales"] = random_bytes(120, 123, experts, n, k // 32)
    write_tensors(folder, tensors, shards=2)
    kept = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "lm_head"]
    edit_config(
        folder, quantization_config={"quant_method": "mxfp4", "modules_to_not_convert": kept}
    )


def write_deepseek_v4(folder):
    tensors = read_tensors(saved_model(folder, "deepseek_v4", **DEEPSEEK_V4))
    others = {n: t for n, t in tensors.items() if ".experts." not in n}
    dense = {n: t for n, t in others.items() if t.dim() == 2 and (".attn.w" in n or "shared" in n)}
    write_tensors(folder, dense)
    rewrite(folder, rounding=lambda s: s.log2().ceil().exp2(), stored=lambda s: s.to(E8M0))
    others |= {n.replace("weight_scale_inv", "scale"): t for n, t in read_tensors(folder).items()}
    for name in [name for name in tensors if ".experts." in name]:
        n, k = tensors[name].shape
        others[name] = random_bytes(0, 256, n, k // 2).view(torch.int8)
        others[name.replace("weight", "scale")] = random_bytes(120, 123, n, k // 32).view(E8M0)
    others |= {
        n.replace("layers.1", "mtp.0"): t.clone() for n, t in others.items() if "layers.1" in n
    }
    write_tensors(folder, {n.removeprefix("model."): t for n, t in others.items()}, shards=2)
    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    edit_config(folder, expert_dtype="fp4", quantization_config=config | {"scale_fmt": "ue8m0"})


FAMILIES = {
    "gpt_oss": (write_gpt_oss, Mxfp4Config),
    "deepseek_v4": (write_deepseek_v4, FineGrainedFP8Config),
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    torch.manual_seed(0)
    made = {family: tmp_path_factory.mktemp(family) for family in FAMILIES}
    for family, folder in made.items():
        FAMILIES[family][0](folder)
    return made


@pytest.mark.filterwarnings("ignore:FP4Experts holds its weights in FP8")
@pytest.mark.parametrize("family", FAMILIES)
def test_matches_transformers_and_is_written_back_bit_for_bit(family, folders, device, tmp_path):
    folder = folders[family]
    model, report = moefp8.from_pretrained(folder, device_map=device, output_loading_info=True)
    assert not any(report.values())
    expansion = FAMILIES[family][1](dequantize=True)
    expanded = plain_load(folder, quantization_config=expansion, device_map="cpu")
    layers = expert_layers(model)
    assert [type(layer) for layer in layers.values()] == [moefp8.FP4Experts] * 2
    for name, layer in layers.items():
        state, original = layer.state_dict(), expanded.get_submodule(name)
        for leaf in ("gate_up_proj", "down_proj"):
            got = moefp8.MXFP4Tensor(state[leaf], state[f"{leaf}_scale_inv"]).dequantize().cpu()
            expected = getattr(original, leaf).float()
            expected = expected.mT if family == "gpt_oss" else expected
            if (family, leaf) == ("gpt_oss", "gate_up_proj"):
                expected = torch.cat((expected[:, ::2], expected[:, 1::2]), 1)
            assert layer.fused and torch.equal(got, expected)
    assert typical_error(logits(model).cpu(), logits(expanded)) < 0.06

    model.save_pretrained(tmp_path, max_shard_size="300KB")
    before, after = read_tensors(folder), read_tensors(tmp_path)
    assert after.keys() == before.keys()
    assert [
        n for n, t in before.items() if t.dtype != after[n].dtype or t.shape != after[n].shape
    ] == []
    assert [name for name in before if not same_bits(before[name], after[name])] == []
    configs = [json.loads((f / "config.json").read_text()) for f in (folder, tmp_path)]
    assert configs[0] == configs[1]
    assert_same_model(moefp8.from_pretrained(tmp_path, device_map=device), model)


@pytest.mark.parametrize("family", FAMILIES)
def test_what_is_saved_is_the_model_as_it_is_now(family, folders, tmp_path):
    model = moefp8.from_pretrained(folders[family])
    for name, weight in model.named_parameters():
        if weight.dtype == torch.uint8 and name.endswith("scale_inv"):
            weight.data[1] += 1
        elif name.endswith(("proj_bias", "o_a_proj.weight")):
            weight.data[1] *= 1.37
    model.save_pretrained(tmp_path)
    assert_same_model(moefp8.from_pretrained(tmp_path), model)


@pytest.mark.slow
@pytest.mark.parametrize("change", [None, "layer pruned", "config names no format"])
def test_prediction_layers_outlast_saves_in_place_in_any_layout(change, folders, tmp_path):
    folder = shutil.copytree(folders["deepseek_v4"], tmp_path / "own")
    expected = {name: t for name, t in read_tensors(folder).items() if name.startswith("mtp.")}
    if change == "config names no format":
        edit_config(folder, quantization_config=None)
    model = moefp8.from_pretrained(folder)
    if change == "layer pruned":
        del model.model.layers[1], model.config.layer_types[1], model.config.mlp_layer_types[1]
        model.config.num_hidden_layers = 1
    # A pruned model is written as compressed-tensors, and its prediction layer stays as it came.
    due = ["which the new quantization_config does not describe"] * (change == "layer pruned")
    for _ in range(2):
        with warnings.catch_warnings(action="always", record=True) as caught:
            model.save_pretrained(folder)
        assert [str(warning.message).rpartition(", ")[2] for warning in caught] == due
        saved = read_tensors(folder)
        assert expected and all(same_bits(saved[name], t) for name, t in expected.items())
    assert_same_model(moefp8.from_pretrained(folder), model)


@pytest.mark.parametrize("source", ["expanded model", "own files"])
def test_biases_from_a_partial_state_dict_keep_their_order(source, folders):
    folder, expansion = folders["gpt_oss"], Mxfp4Config(dequantize=True)
    state = read_tensors(folder)
    if source == "expanded model":
        state = plain_load(folder, quantization_config=expansion, device_map="cpu").state_dict()
    model = moefp8.from_pretrained(folder)
    model.load_state_dict({key: t for key, t in state.items() if "bias" in key}, strict=False)
    assert_same_model(model, moefp8.from_pretrained(folder))


@pytest.mark.slow
def test_a_larger_vocabulary_keeps_the_published_layout(folders, tmp_path):
    model = moefp8.from_pretrained(folders["gpt_oss"])
    model.resize_token_embeddings(128, mean_resizing=False)
    model.save_pretrained(tmp_path)
    assert read_tensors(tmp_path).keys() == read_tensors(folders["gpt_oss"]).keys()
    assert_same_model(moefp8.from_pretrained(tmp_path), model)


@pytest.mark.slow
def test_fp8_experts_are_not_written_under_a_config_that_says_fp4(tmp_path):
    expanded = saved_model(tmp_path / "bf16", "deepseek_v4", **DEEPSEEK_V4)
    edit_config(expanded, expert_dtype="fp4")
    moefp8.convert(expanded, tmp_path / "converted", verbose=False)
    moefp8.from_pretrained(expanded).save_pretrained(tmp_path / "saved")
    for way in ("converted", "saved"):
        assert json.loads((tmp_path / way / "config.json").read_text())["expert_dtype"] == "fp8"


@pytest.mark.parametrize("family", FAMILIES)
def test_the_tensors_decide_where_the_config_says_nothing(family, folders, tmp_path):
    folder = shutil.copytree(folders[family], tmp_path / "bare")
    edit_config(folder, quantization_config=None, expert_dtype=None)
    model = moefp8.from_pretrained(folder)
    assert_same_model(model, moefp8.from_pretrained(folders[family]))
    model.save_pretrained(tmp_path / "saved")
    assert_same_model(moefp8.from_pretrained(tmp_path / "saved"), model)
    with pytest.raises(ValueError, match=r"already: load it with moefp8\.from_pretrained"):
        moefp8.convert(folder, tmp_path / "converted")


@pytest.mark.parametrize(
    ("family", "name", "damage", "message"),
    [
        ("gpt_oss", SCALES, None, f"{SCALES} are missing"),
        ("gpt_oss", SCALES, lambda s: s[..., :4], f"{SCALES} must have shape"),
        ("gpt_oss", SCALES, lambda s: s.index_fill(0, torch.tensor(3), 255), f"{SCALES}.*NaN"),
        ("gpt_oss", BLOCKS, lambda b: b[..., :8], f"{BLOCKS}.*shape"),
        ("deepseek_v4", W1_SCALE, None, W1),
        ("deepseek_v4", W1_SCALE, lambda s: s[:64], f"{W1_SCALE} must have shape"),
        (
            "deepseek_v4",
            W1_SCALE,
            lambda s: s.view(torch.float8_e4m3fn),
            f"{W1} is NVFP4.*global scale",
        ),
        ("deepseek_v4", W1_SCALE, lambda s: s.float() * 1.5, f"INT4.*{W1_SCALE}"),
    ],
)
def test_a_bad_tensor_is_named(family, name, damage, message, folders, tmp_path):
    folder = shutil.copytree(folders[family], tmp_path / "bad")
    tensors = read_tensors(folder)
    tensor = tensors.pop(name)
    write_tensors(folder, tensors | ({name: damage(tensor)} if damage else {}))
    with pytest.raises(ValueError, match=message):
        moefp8.from_pretrained(folder)


def test_scales_beyond_the_kernels_range_are_named(folders, tmp_path):
    folder = shutil.copytree(folders["gpt_oss"], tmp_path / "wide")
    tensors = read_tensors(folder)
    tensors[SCALES][0, 0, 0] = 90
    write_tensors(folder, tensors)
    with pytest.warns(UserWarning, match=r"layers\.1\.mlp\.experts\.down_proj"):
        moefp8.from_pretrained(folder)


@pytest.mark.parametrize("family", FAMILIES)
def test_precompile_and_check_know_them_from_the_config(
    family, folders, tmp_path, monkeypatch, capsys
):
    shutil.copy(folders[family] / "config.json", tmp_path)
    asked = set()
    monkeypatch.setattr(kernels, "precompile", lambda specs, *_: asked.update(specs))
    assert main(["precompile", str(tmp_path), "--arch", "sm_90a"]) == 0
    for layer in expert_layers(moefp8.from_pretrained(folders[family])).values():
        assert asked >= {*kernels.layer_specs(layer.as_record(), torch.bfloat16)}
    assert main(["check", str(tmp_path), "--device", "cpu", "--tokens", "2"]) == 0
    assert "in MXFP4" in capsys.readouterr().out


@pytest.mark.filterwarnings("ignore:FP4Experts holds its weights in FP8")
def test_a_random_model_has_mxfp4_experts_and_saves(device, tmp_path):
    model = random_model(tiny_config("gpt_oss", **GPT_OSS), device, mxfp4=True)
    assert [type(layer) for layer in expert_layers(model).values()] == [moefp8.FP4Experts] * 2
    assert logits(model).isfinite().all()
    model.save_pretrained(tmp_path)
    loaded = moefp8.from_pretrained(tmp_path, device_map=device).state_dict()
    assert all(same_bits(tensor, loaded[key]) for key, tensor in model.state_dict().items())


def test_layers_offloaded_to_disk_give_the_same_result(folders, tmp_path):
    places = dict.fromkeys(("lm_head", "model.embed_tokens", "model.norm"), "cpu")
    places |= {"model.rotary_emb": "cpu", "model.layers.0": "cpu", "model.layers.1": "disk"}
    model = moefp8.from_pretrained(folders["gpt_oss"], device_map=places, offload_folder=tmp_path)
    assert torch.equal(logits(model), logits(moefp8.from_pretrained(folders["gpt_oss"])))


@pytest.mark.parametrize("device_map", ["auto", "sequential"])
@pytest.mark.parametrize(
    ("loop", "precision", "fits"),
    [("hopper", "fp8", True), ("portable", "fp8", False), ("portable", None, True)],
)
def test_a_device_map_leaves_room_for_widening(
    monkeypatch, tmp_path, device_map, loop, precision, fits
):
    """The CPU stands in for a card that holds the model in 4 bits, and not in 8."""
    write_gpt_oss(tmp_path / "model", num_local_experts=32, num_hidden_layers=4, layer_types=None)
    packed = moefp8.from_pretrained(tmp_path / "model").get_memory_footprint()
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    pretend_card(monkeypatch, loop)
    model = moefp8.from_pretrained(
        tmp_path / "model",
        precision=precision,
        device_map=device_map,
        max_memory={"cpu": int(1.5 * packed)},
        offload_folder=tmp_path / "offload",
    )
    placed = [not layer.down_proj.is_meta for layer in expert_layers(model).values()]
    assert placed[0] and all(placed) == fits


def load_share(folder):
    model = moefp8.from_pretrained(folder, expert_parallel=True)
    return [layer.num_experts for layer in expert_layers(model).values()], logits(model)


@pytest.mark.slow
def test_each_rank_loads_its_share(folders, tmp_path):
    expected = logits(moefp8.from_pretrained(folders["gpt_oss"]))
    for counts, got in run_ranks(2, tmp_path, load_share, folders["gpt_oss"]):
        assert counts == [2, 2] and typical_error(got, expected) < 0.03


@pytest.mark.gpu
def test_loading_takes_at_most_one_layer_more_than_the_model(tmp_path):
    size, experts, layers = 736, 16, 4
    write_gpt_oss(
        tmp_path,
        hidden_size=size,
        intermediate_size=size,
        num_local_experts=experts,
        num_hidden_layers=layers,
        layer_types=["full_attention"] * layers,
    )
    torch.cuda.reset_peak_memory_stats()
    model = moefp8.from_pretrained(tmp_path, device_map="cuda")
    extra = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    layer = next(iter(expert_layers(model).values()))
    held = sum(p.untyped_storage().nbytes() for p in layer.parameters())
    print(f"{8 * held / (3 * experts * size**2):.3f} bits, and {extra / held:.2f} layers more")
    assert 8 * held <= 4.4 * 3 * experts * size**2 and extra <= held
