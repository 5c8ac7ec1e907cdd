"""`convert`: what it writes, who can read it, and the memory that it takes."""

import codecs
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import huggingface_hub
import pytest
import torch
from foreign_formats import assert_same_checkpoint, edit_config, files, read_tensors, write_tensors
from helpers import same_bits
from peak_memory import added_memory, needs_proc
from safetensors.torch import load_file, save_file
from tiny_families import family_model
from tiny_models import (
    assert_same_model,
    logits,
    plain_load,
    saved_model,
    typical_error,
)

import moefp8

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture
def source(tmp_path):
    return saved_model(tmp_path / "bf16", "mixtral", shard_size="1MB")


def test_writes_the_standard_format_and_carries_the_rest(source, tmp_path, capsys):
    extra = {"model.layers.2.eh_proj.weight": torch.randn(128, 256).bfloat16()}
    before = read_tensors(source) | extra
    write_tensors(source, before, shards=2)
    (source / "tokenizer.json").write_text("{}")
    (source / "consolidated.00.pt").write_text("another copy of the weights")
    result = moefp8.convert(source, tmp_path / "fp8")

    after = read_tensors(tmp_path / "fp8")
    experts = [name for name in before if ".experts." in name]
    assert after.keys() == before.keys() | {f"{name}_scale_inv" for name in experts}
    assert all(same_bits(after[name], before[name]) for name in before.keys() - set(experts))
    errors = {}
    for name in experts:
        weight = moefp8.FP8Tensor(after[name], after[f"{name}_scale_inv"])
        assert (weight.data.dtype, weight.scale.dtype) == (torch.float8_e4m3fn, torch.float32)
        errors[name] = (weight.dequantize() - before[name]).norm() / before[name].float().norm()
    assert result.worst_tensor == max(errors, key=errors.get)
    assert result.worst_error == pytest.approx(float(max(errors.values())), rel=1e-4)

    kept = ["lm_head", "model.layers.2.eh_proj"]
    for layer in ("model.layers.0", "model.layers.1"):
        kept += [f"{layer}.block_sparse_moe.gate", *(f"{layer}.self_attn.{p}_proj" for p in "qkvo")]
    assert json.loads((tmp_path / "fp8/config.json").read_text())["quantization_config"] == {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
        "modules_to_not_convert": sorted(kept),
        "ignored_layers": sorted(kept),
    }
    names = {"config.json", "generation_config.json", "model.safetensors", "tokenizer.json"}
    assert files(tmp_path / "fp8").keys() == names
    assert len({file.stat().st_mode for file in (tmp_path / "fp8").iterdir()}) == 1
    printed = capsys.readouterr()
    assert "Worst weight error: 2." in printed.out and "MiB" in printed.out
    assert "100%" in printed.err


PLAIN_TRANSFORMERS = """
import sys, torch, transformers
tokens = torch.randint(3, 96, (2, 16), generator=torch.Generator().manual_seed(0))
for folder in sys.argv[1:]:
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    except ValueError as error:
        assert "moefp8" in str(error)
        continue
    torch.save(model(tokens).logits.flatten(0, 1).float().detach(), f"{folder}/logits.pt")
assert "moefp8" not in sys.modules
"""


@pytest.mark.slow
def test_plain_transformers_reads_it_right_or_not_at_all(tmp_path, capsys):
    pytest.importorskip("compressed_tensors")
    cases = {
        "mixtral": ("mixtral", {"num_local_experts": 12}, {}),
        "deepseek_v3": ("deepseek_v3", {}, {}),
        "qwen3_moe": ("qwen3_moe", {}, {}),
        "fused": ("qwen3_moe", {}, {}),
        "linears": ("deepseek_v3", {}, {"linears": True}),
        "excluded": ("mixtral", {}, {"exclude": ["*.0.*"]}),
        "int4": ("mixtral", {}, {"format": "int4"}),
        "mxfp4": ("mixtral", {}, {"format": "mxfp4"}),
    }
    private = {
        "granite": ("granitemoe", {}, {}),
        "gpt_oss": ("gpt_oss", {}, {}),
        "ragged": ("qwen3_moe", {"moe_intermediate_size": 192}, {}),
        "nvfp4": ("mixtral", {}, {"format": "nvfp4"}),
        "zero-points": ("mixtral", {}, {"format": "int4-zero"}),
        "int4-excluded": ("mixtral", {}, {"format": "int4", "exclude": ["*.0.*"]}),
    }
    cases |= private
    for name, (family, changes, options) in cases.items():
        source = saved_model(tmp_path / f"{name}-bf16", family, **changes)
        if name == "fused":  # as Qwen3.5 is published
            plain_load(source).save_pretrained(source, save_original_format=False)
        (source / "README.md").write_text("The model's own card")
        moefp8.convert(source, tmp_path / name, **options, shard_bytes=1_000_000)
        readme = (tmp_path / name / "README.md").read_text()
        assert readme.endswith("The model's own card")
        assert (
            ("moefp8" in readme) == ("Only moefp8" in capsys.readouterr().out) == (name in private)
        )

    command = [sys.executable, "-c", PLAIN_TRANSFORMERS, *cases]
    subprocess.run(command, cwd=tmp_path, check=True, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
    assert {file.parent.name for file in tmp_path.glob("*/logits.pt")} == cases.keys() - private
    for name in cases.keys() - private:
        theirs, ours = (
            torch.load(tmp_path / name / "logits.pt"),
            moefp8.from_pretrained(tmp_path / name),
        )
        # They leave activations in BF16, and we round them to FP8.
        assert typical_error(logits(ours), theirs) < 0.04


@pytest.mark.parametrize("end", ["\n", "\r\n"])
def test_the_notice_heads_the_model_card_until_it_no_longer_holds(end, source, tmp_path):
    front, text = f"---{end}license: mit{end}---{end}", f"# A model{end}---{end}" + "Prose. " * 99
    granite, folder = saved_model(tmp_path / "granite", "granitemoe"), tmp_path / "out"
    (granite / "README.md").write_bytes((front + text).encode())
    moefp8.convert(granite, folder)
    moefp8.from_pretrained(folder).save_pretrained(folder)
    card = huggingface_hub.ModelCard.load(folder / "README.md")
    assert card.data.license == "mit" and card.text.count("vLLM are known to read") == 1
    assert card.text.startswith("## Load this checkpoint with moefp8")
    assert "moefp8.from_pretrained" in (folder / "README.md").read_text().splitlines()[1]
    moefp8.from_pretrained(source).save_pretrained(folder)
    assert (folder / "README.md").read_bytes() == (front + text).encode()


@pytest.mark.slow
def test_mamba_layers_are_listed_as_floats_under_vllms_name_too(tmp_path):
    family_model("granitemoehybrid").save_pretrained(tmp_path / "bf16")
    moefp8.convert(tmp_path / "bf16", tmp_path / "fp8")
    settings = json.loads((tmp_path / "fp8" / "config.json").read_text())["quantization_config"]
    names = {f"model.layers.0.{word}.in_proj" for word in ("mamba", "mixer")}
    assert names <= set(settings["ignored_layers"])


def test_linears_leaves_routers_the_head_and_ragged_layers(tmp_path):
    source = saved_model(tmp_path / "bf16", "deepseek_v3")
    moefp8.convert(source, tmp_path / "fp8", linears=True)
    model = moefp8.from_pretrained(tmp_path / "fp8")
    kept = {name for name, module in model.named_modules() if type(module) is torch.nn.Linear}
    assert kept == {"lm_head", *(f"model.layers.{i}.self_attn.kv_a_proj_with_mqa" for i in (0, 1))}
    assert isinstance(model.model.layers[1].mlp.shared_experts.up_proj, moefp8.FP8Linear)
    assert typical_error(logits(model), logits(plain_load(source))) < 0.08


@pytest.mark.parametrize("kind", ["byte-order mark", "crlf", "utf-16", "links"])
def test_files_as_people_have_them_convert_like_clean_ones(kind, source, tmp_path):
    odd = shutil.copytree(source, tmp_path / "odd")
    for file in odd.glob("*" if kind == "links" else "*.json"):
        if kind == "links":
            file.unlink()
            file.symlink_to(Path("..", source.name, file.name))
        elif kind == "utf-16":
            file.write_bytes(file.read_text().encode("utf-16"))
        elif kind == "crlf":
            file.write_bytes(file.read_bytes().replace(b"\n", b"\r\n"))
        else:
            file.write_bytes(codecs.BOM_UTF8 + file.read_bytes())
    moefp8.convert(source, tmp_path / "expected")
    moefp8.convert(odd, tmp_path / "got")
    assert_same_checkpoint(tmp_path / "got", tmp_path / "expected")
    assert not any(file.is_symlink() for file in (tmp_path / "got").iterdir())
    assert json.loads((tmp_path / "got/generation_config.json").read_text())["eos_token_id"] == 2
    assert_same_model(moefp8.from_pretrained(odd), moefp8.from_pretrained(tmp_path / "got"))


@needs_proc
@pytest.mark.parametrize("layers", [3, 30])
@pytest.mark.slow
def test_memory_does_not_grow_with_the_model(layers, tmp_path):
    """At 30 layers the source is 3.3 GB, and the result well over the bound."""
    sizes = {"hidden_size": 1024, "intermediate_size": 2048, "num_local_experts": 8}
    folder = saved_model(tmp_path / "bf16", "mixtral", num_hidden_layers=1, **sizes)
    tensors = read_tensors(folder)
    layer = {name: t for name, t in tensors.items() if "layers.0." in name}
    write_tensors(folder, {})
    (folder / "model.safetensors").unlink()
    index = {}
    for i in range(layers):
        shard = {name.replace("layers.0.", f"layers.{i}."): t for name, t in layer.items()}
        save_file(shard if i else tensors, folder / f"{i}.safetensors")
        index |= dict.fromkeys(shard if i else tensors, f"{i}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    edit_config(folder, num_hidden_layers=layers)

    added = added_memory("VmHWM", f"moefp8.convert({str(folder)!r}, {str(tmp_path / 'fp8')!r})")
    shutil.rmtree(tmp_path)
    print(f"{layers} layers added {added / 2**20:.0f} MiB")
    assert added <= 2**30 + 2 * max(tensor.nbytes for tensor in tensors.values())


def test_a_checkpoint_from_the_first_release_still_loads():
    """The fixture must never be regenerated: it stands for the folders that users already have."""
    for name in ("mixtral", "gpt-oss"):
        folder = FIXTURES / f"{name}-fp8"
        expected = load_file(FIXTURES / "logits.safetensors")[name]
        assert (
            typical_error(logits(moefp8.from_pretrained(folder, dtype="float32")), expected) < 0.01
        )
