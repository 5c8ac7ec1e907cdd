"""Where a command puts its model, on mock GPUs."""

import argparse
from unittest import mock

import pytest
import torch
from foreign_formats import edit_config
from helpers import pretend_card
from tiny_models import saved_model, tiny_config
from tiny_tokenizer import save_tokenizer

import moefp8
from moefp8.cli import answering, devices, main, placement
from moefp8.hf.random_weights import random_model
from moefp8.hf.source import Source

GPU, CPU = torch.device("cuda", 0), torch.device("cpu")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tokenizer(saved_model(tmp_path_factory.mktemp("model"), "mixtral"))


def held(model):
    return sum(weight.nbytes for weight in model.parameters())


def place(folder, device):
    return placement.place(
        argparse.Namespace(device=device), weight_bytes(Source(folder), None, CPU)
    )


def weight_bytes(*args):
    return placement.blank_model(*args)[1]


def mock_gpus(monkeypatch, count, free, default=GPU):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (free, 80 << 30))
    for module in (answering, devices, placement):
        monkeypatch.setattr(module, "choose_device", lambda name: default)


@pytest.mark.parametrize("dtype", [None, "float32"])
@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("family", ["mixtral", "deepseek_v3", "gpt_oss", "granitemoe"])
def test_the_config_tells_the_size_of_the_loaded_model(tmp_path, family, tied, dtype):
    saved_model(tmp_path, family, tie_word_embeddings=tied)
    loaded = held(moefp8.from_pretrained(tmp_path, dtype=dtype))
    assert 1 <= weight_bytes(Source(tmp_path), dtype, CPU) / loaded <= 1.005


def test_a_config_that_names_no_dtype_counts_as_float32(tmp_path):
    edit_config(saved_model(tmp_path, "mixtral"), dtype=None)
    loaded = held(moefp8.from_pretrained(tmp_path, dtype="float32"))
    assert weight_bytes(Source(tmp_path), None, CPU) == loaded


def test_mxfp4_counts_at_the_size_that_the_gpu_holds(monkeypatch, tmp_path):
    config = tiny_config("gpt_oss", hidden_size=160, intermediate_size=160)
    model = random_model(config, "cpu", mxfp4=True)
    model.save_pretrained(tmp_path)
    for loop in ("hopper", "portable"):
        pretend_card(monkeypatch, loop)
        assert 1 <= weight_bytes(Source(tmp_path), None, GPU) / held(model) <= 1.005

    with pytest.warns(UserWarning, match="twice the memory"):
        for layer in (m for m in model.modules() if isinstance(m, moefp8.FP4Experts)):
            layer.activation = lambda gate_up: gate_up
            layer.settle()
    assert 1 <= weight_bytes(Source(tmp_path), None, GPU, None, "fp8") / held(model) <= 1.04


@pytest.mark.parametrize(
    "gpus, room, option, expected",
    [
        (8, 1.3, None, GPU),
        (8, 1.2, None, "auto"),
        (8, 1.3, "auto", "auto"),
        (8, 0.5, "cuda", GPU),
        (1, 1.3, None, "auto"),
    ],
)
def test_a_model_spreads_if_it_must_or_is_told_to(
    monkeypatch, folder, gpus, room, option, expected
):
    mock_gpus(monkeypatch, gpus, room * held(moefp8.from_pretrained(folder)))
    assert place(folder, option) == expected


@pytest.mark.parametrize("command", [["generate", "Hi"], ["chat"]])
def test_both_commands_keep_a_small_model_on_one_gpu(monkeypatch, capsys, folder, command):
    def refuse(name, device_map, **options):
        raise ValueError(f"asked for {device_map}")

    mock_gpus(monkeypatch, 2, 1 << 30)
    monkeypatch.setattr(answering, "from_pretrained", refuse)
    monkeypatch.setattr(placement, "blank_model", blank := mock.Mock(wraps=placement.blank_model))
    assert main([command[0], str(folder), *command[1:]]) == 1
    assert "asked for cuda:0" in capsys.readouterr().err and blank.call_count == 1


def test_auto_is_the_default_device():
    assert devices.choose_device("auto") == devices.choose_device(None)


def test_gpus_that_torch_counts_and_cannot_use_are_not_asked(monkeypatch, folder):
    mock_gpus(monkeypatch, 2, None, default=CPU)
    assert place(folder, None) == CPU
