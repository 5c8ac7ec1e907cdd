"""Tensors that a model does not load are saved, or named, and are never deleted."""

import copy
import json
import pickle
import shutil
import warnings

import four_bits
import pytest
import torch
from foreign_formats import edit_config, files, read_tensors, rewrite, write_tensors
from helpers import same_bits
from safetensors.torch import load_file, save_file
from tiny_models import assert_same_model, plain_load, saved_model, tiny_config, tiny_model
from transformers import AutoModelForCausalLM

import moefp8
from moefp8.checkpoint.reader import INDEX, Checkpoint
from moefp8.hf.source import Source

WAYS = {
    "from_pretrained": moefp8.from_pretrained,
    "replace_experts": lambda folder: moefp8.replace_experts(plain_load(folder)),
    "config": lambda folder: plain_load(folder, quantization_config=moefp8.FP8ExpertsConfig()),
    "pickle": lambda folder: pickle.loads(pickle.dumps(moefp8.from_pretrained(folder))),
}
ASIDE = "unloaded-00001.safetensors"


def silently():
    return warnings.catch_warnings(action="error")


def with_prediction_layer(folder, family="qwen3_moe"):
    """As DeepSeek-V3 has it: one more layer than the config says. Returns its tensors."""
    AutoModelForCausalLM.from_config(tiny_config(family), dtype=torch.bfloat16).save_pretrained(
        folder
    )
    tensors = read_tensors(folder)
    edit_config(folder, num_hidden_layers=1, layer_types=None)
    write_tensors(folder, tensors, shards=2)
    return {name: tensor for name, tensor in tensors.items() if ".layers.1." in name}


@pytest.fixture
def source(tmp_path):
    return tmp_path / "source"


@pytest.fixture
def layer(source):
    return with_prediction_layer(source)


def assert_listed(folder, tensors):
    checkpoint = Checkpoint(folder)
    assert tensors and all(same_bits(checkpoint.read(name), t) for name, t in tensors.items())


def assert_set_aside(folder, tensors):
    found = folder.glob("unloaded-*.safetensors")
    aside = {name: tensor for file in found for name, tensor in load_file(file).items()}
    assert tensors and aside.keys() == tensors.keys()
    assert all(same_bits(aside[name], tensor) for name, tensor in tensors.items())


@pytest.mark.parametrize("way", WAYS)
def test_every_way_in_saves_them_as_convert_does(way, source, layer, tmp_path):
    model = WAYS[way](source)
    converted = moefp8.convert(source, tmp_path / "converted", verbose=False).destination
    for folder in (tmp_path / "saved", source, source):
        with silently():
            model.save_pretrained(folder)
        assert_listed(folder, layer)
        assert read_tensors(folder).keys() == read_tensors(converted).keys()
        configs = [json.loads((f / "config.json").read_text()) for f in (folder, converted)]
        assert configs[0]["quantization_config"] == configs[1]["quantization_config"]
    assert_same_model(moefp8.from_pretrained(source), model)


def test_fp8_ones_keep_their_scales(source, layer, tmp_path):
    rewrite(source, shards=2)
    layer = {name: t for name, t in read_tensors(source).items() if ".layers.1." in name}
    with silently():
        moefp8.from_pretrained(source).save_pretrained(tmp_path / "saved")
    assert_listed(tmp_path / "saved", layer)


@pytest.mark.parametrize("event", ["touched", "resharded", "moved", "deleted after a save"])
def test_they_are_found_wherever_they_still_are(event, source, layer, tmp_path):
    model, folder = moefp8.from_pretrained(source), tmp_path / "saved"
    if event == "touched":
        for file in (folder := source).iterdir():
            file.touch()
    elif event == "resharded":
        write_tensors(source, read_tensors(source), shards=3)
    elif event == "moved":
        source.rename(folder)
    else:
        model.save_pretrained(tmp_path / "earlier")
        shutil.rmtree(source)
    with silently():
        model.save_pretrained(folder)
    assert_listed(folder, layer)


@pytest.mark.parametrize("event", ["deleted", "replaced"])
@pytest.mark.parametrize("way", ["from_pretrained", "replace_experts"])
def test_their_loss_is_named(way, event, source, layer, tmp_path):
    model = WAYS[way](source)
    shutil.rmtree(source)
    if event == "replaced":
        with_prediction_layer(source)
    with pytest.warns(UserWarning, match=r"such as model\.layers\.1\..*not saved.*has changed"):
        model.save_pretrained(tmp_path / "saved")
    assert not read_tensors(tmp_path / "saved").keys() & layer.keys()


def test_a_source_that_is_gone_before_the_swap_is_named_if_the_family_skips_tensors(source):
    model = plain_load(saved_model(source, "deepseek_v3"))
    model.name_or_path = str(source / "absent")
    with pytest.warns(UserWarning, match=r"were not found.*layers.*61"):
        moefp8.replace_experts(model).save_pretrained(source)


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral", "llama"])
def test_those_of_another_checkpoint_are_set_aside(family, source, layer, tmp_path):
    folder, model = tmp_path / "other", moefp8.from_pretrained(source)
    theirs = with_prediction_layer(folder, family)
    with pytest.warns(UserWarning, match=f"layers.1.*kept beside it, in {ASIDE}"):
        model.save_pretrained(folder)
    assert_listed(folder, layer)
    assert_set_aside(folder, theirs)
    before = files(folder).keys()
    with silently():
        model.save_pretrained(folder)
    assert_set_aside(folder, theirs)
    assert files(folder).keys() == before


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_another_checkpoints_weights_and_scales_are_just_replaced(family, source):
    rewrite(saved_model(source, family), input_scales=family == "mixtral", shards=2)
    with silently():
        moefp8.replace_experts(tiny_model("qwen3_moe")).save_pretrained(source)
    assert [file.name for file in source.glob("*.safetensors*")] == ["model.safetensors"]


def test_layers_that_the_config_was_told_to_leave_out_are_named_and_set_aside(source, tmp_path):
    tensors = read_tensors(saved_model(source, "mixtral"))
    model = moefp8.from_pretrained(source, num_hidden_layers=1)
    for folder in (tmp_path / "small", source):
        with pytest.warns(UserWarning, match=r"such as model\.layers\.1\."):
            model.save_pretrained(folder)
        assert not any(".layers.1." in name for name in Checkpoint(folder).tensors)
    assert_set_aside(source, {name: t for name, t in tensors.items() if ".layers.1." in name})


def test_a_layer_that_was_loaded_and_pruned_is_gone(source):
    model = moefp8.from_pretrained(saved_model(source, "mixtral"))
    del model.model.layers[1]
    model.config.num_hidden_layers = 1
    with silently():
        model.save_pretrained(source)
    assert not any(".layers.1." in name for name in read_tensors(source))


def test_a_new_layer_under_their_names_does_not_overwrite_them(source):
    layer = with_prediction_layer(source, "mixtral")
    write_tensors(source, read_tensors(source))
    model = moefp8.from_pretrained(source)
    model.model.layers.append(copy.deepcopy(model.model.layers[0]))
    model.config.num_hidden_layers, model.model.layers[1].self_attn.layer_idx = 2, 1
    with pytest.warns(UserWarning, match="now has their names|kept beside"):
        model.save_pretrained(source)
    assert_set_aside(source, layer)
    assert_same_model(moefp8.from_pretrained(source), model)


def test_static_scales_of_activations_are_named_and_set_aside(source):
    rewrite(saved_model(source, "mixtral"), input_scales=True)
    scales = {name: t for name, t in read_tensors(source).items() if name.endswith("input_scale")}
    with pytest.warns(UserWarning, match="input_scale"):
        moefp8.from_pretrained(source).save_pretrained(source)
    assert_set_aside(source, scales)


@pytest.mark.parametrize("where", ["unlisted", "missing shard", "file of their own"])
def test_those_that_the_index_does_not_lead_to_are_named(where, source, tmp_path):
    tensors, extra = read_tensors(saved_model(source, "mixtral")), {"mtp.fc.weight": torch.ones(2)}
    write_tensors(source, tensors | (extra if where == "unlisted" else {}), shards=2)
    index = json.loads((source / INDEX).read_text())
    index["weight_map"].pop("mtp.fc.weight", None)
    if where == "missing shard":
        index["weight_map"]["mtp.fc.weight"] = "absent.safetensors"
    elif where == "file of their own":
        save_file(extra, source / "mtp.safetensors")
    (source / INDEX).write_text(json.dumps(index))
    model = moefp8.from_pretrained(source)
    with pytest.warns(UserWarning, match=r"mtp\."):
        moefp8.convert(source, tmp_path / "converted", verbose=False)
    with pytest.warns(UserWarning, match=r"mtp\."):
        model.save_pretrained(tmp_path / "saved")
    with warnings.catch_warnings(action="ignore"):
        model.save_pretrained(source)
    assert ("mtp.fc.weight" in read_tensors(source)) == (where != "missing shard")


def test_a_dequantized_model_names_them_and_sets_them_aside(source, layer, tmp_path):
    model = pickle.loads(pickle.dumps(moefp8.from_pretrained(source).dequantize()))
    with pytest.warns(UserWarning, match=r"layers\.1\..*are not saved"):
        model.save_pretrained(tmp_path / "plain")
    with silently():
        moefp8.replace_experts(copy.deepcopy(model)).save_pretrained(tmp_path / "again")
    assert_listed(tmp_path / "again", layer)
    with pytest.warns(UserWarning, match="are not saved|They are kept beside it"):
        model.save_pretrained(source)
    assert_set_aside(source, layer)
    assert_same_model(plain_load(source), model)


def test_those_in_a_format_that_the_model_has_outgrown_are_named(source, layer):
    four_bits.rewrite(source, four_bits.awq, four_bits.AWQ_CONFIG, others=four_bits.awq)
    layer = {name: t for name, t in read_tensors(source).items() if ".layers.1." in name}
    model = moefp8.from_pretrained(source)
    model.model.layers[0].self_attn.o_proj.weight.data.normal_()
    with pytest.warns(UserWarning, match=r"layers\.1\..*quantization_config does not describe"):
        model.save_pretrained(source)
    assert_listed(source, layer)
    assert [own.title for own in Source(source).expected().experts] == ["INT4-G128-ZERO"]
