"""A model's memory returns when its last reference goes, with no garbage collection."""

import copy
import gc
import pickle
import weakref

import pytest
from tiny_models import assert_same_model, logits, plain_load, saved_model

import moefp8

WAYS = {
    "from_pretrained": moefp8.from_pretrained,
    "replace_experts": lambda folder: moefp8.replace_experts(plain_load(folder)),
    "config": lambda folder: plain_load(folder, quantization_config=moefp8.FP8ExpertsConfig()),
    "routers": lambda folder: moefp8.replace_routers(moefp8.from_pretrained(folder)),
    "deepcopy": lambda folder: copy.deepcopy(WAYS["routers"](folder)),
    "pickle": lambda folder: pickle.loads(pickle.dumps(WAYS["routers"](folder))),
}


@pytest.fixture(scope="module")
def bf16(tmp_path_factory):
    folder = saved_model(tmp_path_factory.mktemp("bf16"), "mixtral", num_hidden_layers=1)
    logits(WAYS["routers"](folder))  # a first import can leave its callers' frames in a cycle
    return folder


@pytest.mark.parametrize("way", WAYS)
def test_del_frees_every_weight(way, bf16):
    gc.disable()
    try:
        model = WAYS[way](bf16)
        logits(model)
        weights = {name: weakref.ref(weight) for name, weight in model.named_parameters()}
        del model
        assert [name for name, weight in weights.items() if weight() is not None] == []
    finally:
        gc.enable()


@pytest.mark.parametrize("way", ["from_pretrained", "deepcopy", "pickle"])
def test_a_model_that_no_name_holds_can_be_saved(way, bf16, tmp_path):
    WAYS[way](bf16).save_pretrained(tmp_path)
    assert_same_model(moefp8.from_pretrained(tmp_path), moefp8.from_pretrained(bf16))


def test_other_models_of_the_class_save_as_before(bf16, tmp_path):
    plain_load(bf16).save_pretrained(tmp_path)
    assert "quantization_config" not in (tmp_path / "config.json").read_text()
