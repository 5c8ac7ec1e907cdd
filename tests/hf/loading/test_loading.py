"""`from_pretrained`: transformers' options, the hub's cache, and damaged files."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import torch
from foreign_formats import edit_config, read_tensors, rewrite, write_tensors
from tiny_models import assert_same_model, expert_layers, logits, plain_load, saved_model

import moefp8

EXPERT = "model.layers.1.block_sparse_moe.experts.2.w3.weight"
ATTENTION = "model.layers.0.self_attn.q_proj.weight"


@pytest.fixture
def bf16(tmp_path):
    return saved_model(tmp_path / "bf16", "mixtral", shard_size="1MB")


@pytest.fixture
def fp8(bf16, tmp_path):
    folder = shutil.copytree(bf16, tmp_path / "fp8")
    rewrite(folder)
    return folder


def both_refuse(folder, error, message):
    with pytest.raises(error, match=message):
        moefp8.from_pretrained(folder)
    with pytest.raises(error, match=message):
        moefp8.convert(folder, folder.with_name("converted"))
    assert not folder.with_name("converted").exists()


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, "bfloat16"])
def test_dtype_reaches_all_but_fp8_weights_and_scales(dtype, fp8):
    model = moefp8.from_pretrained(fp8, dtype=dtype)
    dtype = getattr(torch, dtype) if isinstance(dtype, str) else dtype
    state = model.state_dict()
    for key, tensor in state.items():
        fp8_weight, scale = f"{key}_scale_inv" in state, key.endswith("_scale_inv")
        assert tensor.dtype == (
            torch.float8_e4m3fn if fp8_weight else torch.float32 if scale else dtype
        )
    assert logits(model).isfinite().all()


def test_options_reach_the_config_and_the_experts(bf16):
    (bf16 / "generation_config.json").write_text('{"eos_token_id": [2, 7]}')
    model = moefp8.from_pretrained(
        bf16, attn_implementation="eager", rms_norm_eps=0.5, batch_invariant=True
    )
    assert (model.config._attn_implementation, model.config.rms_norm_eps) == ("eager", 0.5)
    assert model.generation_config.eos_token_id == [2, 7]
    assert model.name_or_path == str(bf16) and not model.training
    for layer in expert_layers(model).values():
        assert layer.batch_invariant
        assert not any(weight.requires_grad for weight in layer.parameters())


@pytest.mark.parametrize(
    "option", ["tp_plan", "distributed_config", "variant", "quantization_config"]
)
def test_unsupported_options_are_refused_by_name(option, bf16):
    with pytest.raises(ValueError, match=option):
        moefp8.from_pretrained(bf16, **{option: "auto"})


def test_disk_offload_works_from_fp8_and_points_bf16_to_convert(bf16, fp8, tmp_path):
    places = {name: "cpu" for name in ("lm_head", "model.embed_tokens", "model.norm")}
    places |= {"model.rotary_emb": "cpu", "model.layers.0": "cpu", "model.layers.1": "disk"}
    options = {"device_map": places, "offload_folder": tmp_path / "offload"}
    model = moefp8.from_pretrained(fp8, **options)
    assert model.model.layers[1].mlp.experts.down_proj.is_meta
    assert torch.equal(logits(model), logits(moefp8.from_pretrained(fp8)))
    with pytest.raises(ValueError, match="offloaded"):
        model.save_pretrained(tmp_path / "saved")
    with pytest.raises(ValueError, match="moefp8 convert"):
        moefp8.from_pretrained(bf16, **options)
    with pytest.raises(ValueError, match="moefp8 convert"):
        plain_load(bf16, quantization_config=moefp8.FP8ExpertsConfig(), **options)
    with pytest.raises(ValueError, match="offloaded"):
        moefp8.replace_experts(plain_load(bf16, **options))


@pytest.mark.parametrize("route", ["from_pretrained", "quantization_config"])
def test_an_automatic_device_map_counts_experts_at_one_byte(route, tmp_path):
    bf16 = saved_model(tmp_path, "mixtral", num_hidden_layers=8, num_local_experts=8)
    small = moefp8.from_pretrained(bf16).get_memory_footprint()
    large = plain_load(bf16).get_memory_footprint()
    options = {"device_map": "auto", "max_memory": {"cpu": (small + large) // 2}}
    if route == "from_pretrained":
        model = moefp8.from_pretrained(bf16, **options)
    else:
        model = plain_load(bf16, quantization_config=moefp8.FP8ExpertsConfig(), **options)
    assert model.get_memory_footprint() == small
    assert not any(weight.is_meta for weight in model.parameters())


def test_revisions_load_and_convert_from_the_hubs_cache_offline(tmp_path):
    repo, commits = tmp_path / "cache/models--example--tiny", {"main": "a" * 40, "v2": "b" * 40}
    (repo / "refs").mkdir(parents=True)
    for branch, commit in commits.items():
        (repo / "refs" / branch).write_text(commit)
        (repo / "snapshots" / commit).mkdir(parents=True)
        for file in saved_model(repo / "blobs" / branch, "mixtral", shard_size="1MB").iterdir():
            (repo / "snapshots" / commit / file.name).symlink_to(file)
    hub = {"cache_dir": tmp_path / "cache", "local_files_only": True}
    for revision, branch in ((None, "main"), ("v2", "v2")):
        expected = moefp8.from_pretrained(repo / "blobs" / branch)
        assert_same_model(
            moefp8.from_pretrained("example/tiny", revision=revision, **hub), expected
        )
        moefp8.convert("example/tiny", tmp_path / branch, revision=revision, **hub)
        assert_same_model(moefp8.from_pretrained(tmp_path / branch), expected)
        assert (tmp_path / branch / "generation_config.json").exists()


@pytest.mark.parametrize("weight", [EXPERT, ATTENTION])
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (None, "is missing"),
        (lambda scale: scale[:, :1], "must have shape"),
        (lambda scale: scale[0, 0], "must have shape"),
        (lambda scale: scale.index_fill(1, torch.tensor(1), -1), "negative"),
        (lambda scale: scale.index_fill(1, torch.tensor(1), torch.nan), "NaN"),
        (lambda scale: scale.int(), "floating-point"),
    ],
    ids=["missing", "misshapen", "scalar", "negative", "nan", "integer"],
)
def test_a_bad_scale_is_named(weight, damage, message, fp8):
    tensors, name = read_tensors(fp8), f"{weight}_scale_inv"
    scale = tensors.pop(name)
    write_tensors(fp8, tensors | ({name: damage(scale)} if damage else {}))
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        moefp8.from_pretrained(fp8)


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        (EXPERT, None, r"lacks expert 2 of model\.layers\.1"),
        (ATTENTION, None, f"lacks {ATTENTION}"),
        (EXPERT, lambda w: w[:64], f"{EXPERT}.*shape"),
        (ATTENTION, lambda w: w[:64], f"{ATTENTION}.*shape"),
        (EXPERT, lambda w: w.index_fill(0, torch.tensor(5), torch.inf), f"{EXPERT}.*infinity"),
        (EXPERT, lambda w: w.to(torch.int8), "I8"),
        (ATTENTION, lambda w: w.to(torch.int8), "I8"),
        (ATTENTION, lambda w: w.to(torch.float8_e5m2), "E5M2"),
    ],
)
def test_a_bad_weight_is_named(name, damage, message, bf16):
    tensors = read_tensors(bf16)
    weight = tensors.pop(name)
    write_tensors(bf16, tensors | ({name: damage(weight)} if damage else {}))
    both_refuse(bf16, ValueError, message)


def test_a_truncated_or_missing_shard_is_named(bf16):
    shard = max(bf16.glob("*.safetensors"))
    os.truncate(shard, shard.stat().st_size - 1)
    both_refuse(bf16, ValueError, f"{shard.name} is truncated")
    shard.unlink()
    both_refuse(bf16, FileNotFoundError, f"{shard.name} is missing")


@pytest.mark.parametrize("absolute", [False, True])
def test_an_index_that_points_outside_is_refused(absolute, bf16, tmp_path):
    path = bf16 / "model.safetensors.index.json"
    index = json.loads(path.read_text())
    outside = shutil.copy(bf16 / index["weight_map"][EXPERT], tmp_path / "outside.safetensors")
    index["weight_map"][EXPERT] = str(outside) if absolute else "../outside.safetensors"
    path.write_text(json.dumps(index))
    both_refuse(bf16, ValueError, "outside the model's folder")


def test_a_pickle_checkpoint_is_refused(bf16):
    torch.save(read_tensors(bf16), bf16 / "pytorch_model.bin")
    for file in bf16.glob("*.safetensors*"):
        file.unlink()
    both_refuse(bf16, ValueError, "pickle")


def test_a_config_that_cannot_be_used_is_named(bf16):
    edit_config(bf16, hidden_act="SILU")
    both_refuse(bf16, ValueError, r"config\.json names 'SILU'")
    edit_config(bf16, model_type="not_a_model")
    both_refuse(bf16, ValueError, "not_a_model")
    (bf16 / "config.json").write_text('{"model_type": "mixtral",')
    both_refuse(bf16, ValueError, r"config\.json is not valid JSON")
    both_refuse(bf16 / "absent", FileNotFoundError, "no folder")


IMPORTS = """
import sys
import moefp8
assert "transformers" not in sys.modules
import torch, transformers

def load():
    model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
    return [type(m) for m in model.modules()], model(torch.arange(8)[None]).logits

before = load()
moefp8.from_pretrained(sys.argv[1])
after = load()
assert before[0] == after[0] and torch.equal(before[1], after[1])
"""


@pytest.mark.slow
def test_moefp8_imports_transformers_late_and_changes_no_other_load(bf16, tmp_path):
    moefp8.convert(bf16, tmp_path / "converted")
    command = [sys.executable, "-c", IMPORTS, tmp_path / "converted"]
    subprocess.run(command, check=True, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
