"""What any registered format must do for a whole model. Nothing here names one."""

import json
import shutil

import pytest
import torch
from checked_loads import load, values_of
from foreign_formats import read_tensors
from helpers import row_error, same_bits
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
from tiny_tokenizer import save_tokenizer

import moefp8
from moefp8 import kernels
from moefp8.cli import main
from moefp8.core.formats import FORMATS, PRECISIONS
from moefp8.hf.random_weights import random_model

# The first of each family of kernels. Those that differ only in their settings are slow tests.
CHIEF = sorted({own.family: name for name, own in reversed(FORMATS.items())}.values())
ALL = [pytest.param(name, marks=() if name in CHIEF else pytest.mark.slow) for name in FORMATS]
SIZES = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1}
FAMILIES = ("mixtral", "granitemoe", "gpt_oss")  # one tensor an expert; fused; turned, with biases


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    torch.manual_seed(0)
    return {
        family: save_tokenizer(saved_model(tmp_path_factory.mktemp(family), family, **SIZES))
        for family in FAMILIES
    }


def formats_and_precisions(model):
    layers = expert_layers(model).values()
    return {(layer.format.name, layer.as_record().precision) for layer in layers}


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("name", ALL)
def test_every_way_in_and_out_gives_one_model(name, family, sources, tmp_path):
    source, options = sources[family], {"format": name, "precision": "bf16"}
    model = load(source, **options)
    assert formats_and_precisions(model) == {(name, "bf16")}
    assert 0 < typical_error(logits(model), logits(plain_load(source))) < 0.15
    assert_same_model(moefp8.replace_experts(plain_load(source), **options), model)
    config = moefp8.FP8ExpertsConfig(**options)
    assert_same_model(plain_load(source, quantization_config=config), model)

    result = moefp8.convert(source, tmp_path / "converted", name, verbose=False)
    assert 0.01 < result.worst_error < 0.14
    assert_same_model(converted := load(tmp_path / "converted", precision="bf16"), model)
    model.save_pretrained(tmp_path / "saved")
    converted.save_pretrained(tmp_path / "again")
    expected = read_tensors(tmp_path / "converted")
    for way in ("saved", "again"):
        got = read_tensors(tmp_path / way)
        assert got.keys() == expected.keys() and all(same_bits(got[k], expected[k]) for k in got)
    assert_same_model(load(tmp_path / "saved", precision="bf16"), model)


@pytest.mark.parametrize("linears", [False, True])
@pytest.mark.parametrize("family", ["mixtral", "granitemoe"])
@pytest.mark.parametrize("name", [name for name in CHIEF if FORMATS[name].bits < 8])
def test_compressed_tensors_reads_what_convert_writes(name, family, linears, sources, tmp_path):
    """Its config finds a scheme for just the quantised layers, and that expands to our values."""
    pytest.importorskip("compressed_tensors")
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationConfig
    from compressed_tensors.utils import is_match

    moefp8.convert(sources[family], tmp_path, name, linears=linears, verbose=False)
    settings = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    config, tensors = QuantizationConfig.model_validate(settings), read_tensors(tmp_path)
    values, linear, expanded = values_of(load(tmp_path)), torch.nn.Linear(1, 1), {}
    for module in {key.rpartition(".")[0] for key in tensors}:
        own = {k.rpartition(".")[2]: t for k, t in tensors.items() if k.startswith(f"{module}.")}
        groups = config.config_groups.values()
        schemes = [s for s in groups if is_match(module, linear, s.targets, config.ignore)]
        assert len(schemes) == ("weight_scale" in own)
        for scheme in schemes:
            compressor = BaseCompressor.get_value_from_registry(scheme.format)
            assert own.keys() == set(compressor.compression_param_names(scheme))
            expanded[module] = compressor.decompress(own, scheme)["weight"]
    words = ("w1", "w3", "w2") if family == "mixtral" else ("gate_proj", "up_proj", "down_proj")
    stored, ours = (
        "model.layers.0.block_sparse_moe.experts",
        next(iter(expert_layers(load(tmp_path)))),
    )
    for expert in range(4):
        gate, up, down = (expanded[f"{stored}.{expert}.{word}"] for word in words)
        assert row_error(torch.cat((gate, up)), values[f"{ours}.gate_up_proj"][expert]) < 2**-7
        assert row_error(down, values[f"{ours}.down_proj"][expert]) < 2**-7
        wholes = (tensors.get(f"{stored}.{expert}.{w}.weight_global_scale") for w in words[:2])
        assert next(wholes) == next(wholes)  # as vLLM needs
    assert len(expanded) == 12 + 4 * linears


@pytest.mark.parametrize("precision", [None, *PRECISIONS])
@pytest.mark.parametrize("name", CHIEF)
def test_a_random_model_runs_and_saves(name, precision, device, tmp_path):
    model = random_model(tiny_config("mixtral", **SIZES), device, format=name, precision=precision)
    (layer,) = expert_layers(model).values()
    assert (layer.format.name, layer.precision) == (name, precision)
    assert 0.8 < values_of(model)["model.layers.0.mlp.experts.down_proj"].std() * 128**0.5 < 1.2
    model.save_pretrained(tmp_path)
    assert_same_model(moefp8.from_pretrained(tmp_path, precision, device_map=device), model)


@pytest.mark.parametrize("name", CHIEF)
def test_a_cast_and_disk_offload_leave_the_experts_as_they_are(name, sources, tmp_path):
    moefp8.convert(sources["mixtral"], tmp_path / "model", name, verbose=False)
    model = moefp8.from_pretrained(tmp_path / "model", "bf16", dtype="float32")
    places = dict.fromkeys(("lm_head", "model.embed_tokens", "model.norm"), "cpu")
    places |= {"model.rotary_emb": "cpu", "model.layers.0": "disk"}
    offloaded = moefp8.from_pretrained(
        tmp_path / "model", "bf16", dtype="float32", device_map=places, offload_folder=tmp_path
    )
    assert torch.equal(logits(offloaded), logits(model))
    (before,), (after,) = (
        expert_layers(m).values() for m in (load(tmp_path / "model"), model.half())
    )
    assert all(same_bits(t, after.state_dict()[key]) for key, t in before.state_dict().items())


@pytest.mark.parametrize("name", [name for name in CHIEF if FORMATS[name].multiple > 1])
def test_widths_that_a_format_cannot_hold_are_refused_at_once(name, tmp_path):
    folder = saved_model(tmp_path / "model", "mixtral", **SIZES | {"intermediate_size": 200})
    model, message = plain_load(folder), r"multiples of \d+, and model.layers.0.mlp.experts has 128"
    with pytest.raises(ValueError, match=message):
        moefp8.replace_experts(model, format=name)
    assert not expert_layers(model)
    (folder / "model.safetensors").unlink()
    with pytest.raises(ValueError, match=message):
        moefp8.from_pretrained(folder, format=name)
    with pytest.raises(ValueError, match=message):
        moefp8.convert(folder, tmp_path / "out", name)


@pytest.mark.parametrize("option", ["format", "precision"])
def test_an_unknown_name_is_refused(option, sources):
    with pytest.raises(ValueError, match=f"{option} must be.*'int3'"):
        moefp8.from_pretrained(sources["mixtral"], **{option: "int3"})


def test_layers_that_are_quantised_already_take_a_precision_and_no_format(sources):
    first, other = CHIEF[:2]
    model = moefp8.replace_experts(load(sources["mixtral"], format=first), "bf16")
    assert_same_model(model, load(sources["mixtral"], format=first, precision="bf16"))
    with pytest.raises(ValueError, match="is what float experts become"):
        moefp8.replace_experts(model, format=other)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("name", CHIEF)
def test_the_commands(name, precision, sources, tmp_path, monkeypatch, capsys):
    source, out, asked = str(sources["mixtral"]), tmp_path / "out", set()
    monkeypatch.setattr(kernels, "precompile", lambda specs, *_: asked.update(specs))
    assert main(["convert", source, str(out), "--format", name]) == 0
    (tmp_path / "config").mkdir()
    shutil.copy(out / "config.json", tmp_path / "config")
    (layer,) = expert_layers(load(out, precision=precision)).values()
    for model in ([source, "--format", name], [str(out)], [str(tmp_path / "config")]):
        asked.clear()
        assert main(["precompile", *model, "--precision", precision]) == 0
        assert asked >= {*kernels.layer_specs(layer.as_record(), torch.bfloat16)}
    options, title = ["--device", "cpu", "--precision", precision], FORMATS[name].title
    assert main(["check", str(tmp_path / "config"), "--tokens", "2", *options]) == 0
    out = capsys.readouterr().out
    assert f"in {title}\n" in out and f"at precision {precision}" in out


def test_generate_and_check_load_the_model_as_they_are_told(sources, monkeypatch, capsys):
    monkeypatch.setattr(torch, "set_num_threads", lambda count: None)
    source, name, forward, seen = (
        str(sources["mixtral"]),
        CHIEF[-1],
        moefp8.QuantizedExperts.forward,
        set(),
    )

    def noted(layer, *arguments):
        seen.add((layer.format.name, layer.precision))
        return forward(layer, *arguments)

    monkeypatch.setattr(moefp8.QuantizedExperts, "forward", noted)
    options = ["--device", "cpu", "--format", name, "--precision", "fp8"]
    for command in (
        ["generate", source, "Hi", "--max-new-tokens", "2"],
        ["check"],
        ["check", source, "--accuracy"],
    ):
        seen.clear()
        assert main([*command, *options]) == 0 and seen == {(name, "fp8")}
    assert f"{FORMATS[name].title} at precision fp8 against bfloat16" in capsys.readouterr().out


def load_shares(source, folders):
    return [
        logits(moefp8.from_pretrained(model, precision, wish, expert_parallel=True))
        for name, folder in folders.items()
        for precision in PRECISIONS
        for model, wish in ((source, name), (folder, None))
    ]


@pytest.mark.slow
def test_each_rank_loads_its_share(sources, tmp_path):
    source, folders = sources["granitemoe"], {name: tmp_path / name for name in CHIEF}
    expected = []
    for name, folder in folders.items():
        moefp8.convert(source, folder, name, verbose=False)
        expected += [logits(load(folder, precision=p)) for p in PRECISIONS for _ in range(2)]
    for results in run_ranks(2, tmp_path, load_shares, source, folders):
        assert max(map(typical_error, results, expected)) < 0.02 and len(results) == len(expected)
