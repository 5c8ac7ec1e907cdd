"""Four bits under the names, configs and fused layouts of particular families."""

import json

import four_bits
import pytest
import torch
from checked_loads import assert_written_back, load, values_of
from foreign_formats import edit_config, read_tensors, write_tensors
from four_bits import MODELOPT_CONFIG, compressed_config, modelopt, pack_quantized, rewrite
from tiny_families import family_model, has_family
from tiny_models import expert_layers, saved_model

from moefp8.hf.experts import find_experts


def saved(folder, family, **changes):
    family_model(family, **changes).save_pretrained(folder)
    return folder


def check(folder, values, held):
    """Against transformers' own model of the same values."""
    model = load(folder)
    assert {layer.format.name for layer in expert_layers(model).values()} == {held}
    plain = folder.with_name("floats")
    plain.mkdir()
    write_tensors(plain, values)
    settings = json.loads((folder / "config.json").read_text())
    for section in (settings, settings.get("text_config", {})):
        section.pop("quantization_config", None)
    (plain / "config.json").write_text(json.dumps(settings))
    expanded = type(model).from_pretrained(plain, dtype=torch.float32)
    got = values_of(model)
    for name, form in find_experts(expanded).items():
        for leaf in ("gate_up_proj", "down_proj"):
            own = form.matrices(leaf, *form.weights_of(expanded.get_submodule(name), leaf))
            torch.testing.assert_close(
                got[f"{name}.{leaf}"].flatten(0, 1), torch.cat(own), rtol=0, atol=0
            )
    assert_written_back(model, folder, folder.with_name("saved"))


@pytest.mark.slow
def test_kimi_k25(tmp_path):
    """Its config names remote classes, and has the format in its text part."""
    folder = saved(tmp_path / "model", "kimi_k25")
    tensors = read_tensors(folder)  # transformers calls the text's layers as the tower's are called
    write_tensors(
        folder, {n.replace("model.blocks", "model.layers"): t for n, t in tensors.items()}
    )
    values = rewrite(folder, pack_quantized, None)
    assert "language_model.model.layers.1.mlp.experts.0.up_proj.weight_packed" in read_tensors(
        folder
    )
    assert any("wqkv" in name for name in values)
    text = json.loads((folder / "config.json").read_text())["text_config"]
    ignored = {"ignore": ["lm_head", "re:.*self_attn.*", "re:.*shared_experts.*"]}
    text |= {"model_type": "kimi_k2", "quantization_config": compressed_config() | ignored}
    code = {"AutoConfig": "configuration_kimi_k25.KimiK25Config"}
    edit_config(
        folder, text_config=text, auto_map=code, architectures=["KimiK25ForConditionalGeneration"]
    )
    check(folder, values, "int4")


@pytest.mark.slow
def test_the_names_and_format_of_kimi_k3_on_kimi_linear(tmp_path):
    pytest.importorskip("compressed_tensors")
    folder = saved(tmp_path / "model", "kimi_linear")
    values = rewrite(folder, *four_bits.by_the_package("MXFP4A16"))
    assert "model.layers.1.block_sparse_moe.experts.0.w3.weight_packed" in read_tensors(folder)
    check(folder, values, "mxfp4")


@pytest.mark.slow
def test_nemotrons_experts_without_a_gate(tmp_path):
    folder = saved(tmp_path / "model", "nemotron_h", moe_intermediate_size=1856, n_routed_experts=2)
    check(folder, rewrite(folder, modelopt, MODELOPT_CONFIG, {"shared_experts": modelopt}), "nvfp4")


def fuse(folder, write, config, spelling, turned=False):
    """Quantise each 3-D tensor of the experts. `spelling` names its tensors."""
    tensors = read_tensors(folder)
    values = {name: tensor.float() for name, tensor in tensors.items()}
    for name in [n for n, t in tensors.items() if t.dim() == 3 and ("expert" in n or "moe" in n)]:
        made = [write(w.T if turned else w) for w in tensors.pop(name)]
        values[name] = torch.stack([v.T if turned else v for _, v in made])
        for word in made[0][0]:
            parts = [
                own[word].T if turned and own[word].dim() == 2 else own[word] for own, _ in made
            ]
            tensors[spelling(name, word)] = torch.stack(parts)
    write_tensors(folder, tensors, shards=2)
    edit_config(folder, quantization_config=config)
    return values


def as_parameters(name, word):
    return name if word == "weight" else f"{name}_{word}"


def as_modules(name, word):
    return f"{name.removesuffix('.weight')}.{word}"


def test_modelopt_turns_gpt_osss_round_with_gate_and_up_alternating(tmp_path):
    folder = saved_model(tmp_path / "model", "gpt_oss", hidden_size=160, intermediate_size=160)
    check(folder, fuse(folder, modelopt, MODELOPT_CONFIG, as_parameters, turned=True), "nvfp4")


@pytest.mark.parametrize(
    ("write", "config", "held"),
    [(modelopt, MODELOPT_CONFIG, "nvfp4"), (four_bits.asymmetric, None, "int4-zero")],
)
def test_granites_fused_linear_layers(write, config, held, tmp_path):
    folder = saved_model(tmp_path / "model", "granitemoe")
    config = config or compressed_config(symmetric=False)
    check(folder, fuse(folder, write, config, as_modules), held)


@pytest.mark.slow
def test_experts_that_an_encoder_and_a_decoder_share(tmp_path):
    if not has_family("diffusion_gemma"):
        pytest.skip("this transformers lacks the family")
    folder = saved(tmp_path / "model", "diffusion_gemma")
    fuse(folder, pack_quantized, compressed_config(), as_modules)
    model = load(folder)
    model.save_pretrained(tmp_path / "saved")
    assert read_tensors(tmp_path / "saved").keys() == read_tensors(folder).keys()
    again = load(tmp_path / "saved").state_dict()
    torch.testing.assert_close(again, model.state_dict(), rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["fused", "split"])
def test_gemma_4_at_its_width(layout, tmp_path):
    folder = saved(tmp_path / "model", "gemma4", moe_intermediate_size=704, num_experts=2)
    if layout == "fused":
        return check(folder, fuse(folder, pack_quantized, compressed_config(), as_modules), "int4")
    tensors = read_tensors(folder)
    values = {name: tensor.float() for name, tensor in tensors.items()}
    for name in [
        name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))
    ]:
        module, _, leaf = name.rpartition(".")
        words, rows = leaf.split("_")[:-1], []
        for number, expert in enumerate(tensors.pop(name)):
            for word, matrix in zip(words, expert.chunk(len(words)), strict=True):
                made, exact = modelopt(matrix)
                tensors |= {f"{module}.{number}.{word}_proj.{key}": t for key, t in made.items()}
                rows.append(exact)
        values[name] = torch.cat(rows).view_as(values[name])
    write_tensors(folder, tensors)
    edit_config(folder, quantization_config=MODELOPT_CONFIG)
    return check(folder, values, "nvfp4")
