"""The commands offload experts when they are asked to, and when a mock GPU is too small."""

import argparse
import re

import pytest
import torch

import moefp8
from moefp8.cli import answering, fitting, main
from moefp8.layers.offloading import expert_bytes
from moefp8.offload import budget

GPU, CPU = torch.device("cuda", 0), torch.device("cpu")


@pytest.fixture(scope="module")
def sizes(folder):
    """Of the experts, and of all else."""
    model = moefp8.from_pretrained(folder)
    experts = expert_bytes(model, CPU)
    return experts, sum(weight.nbytes for weight in model.parameters()) - experts


@pytest.fixture
def gpus(monkeypatch, sizes):
    def with_room_for(share, count=1):
        free = (share * sizes[0] + sizes[1]) / fitting.placement.WEIGHTS_SHARE
        monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (free, 80 << 30))
        monkeypatch.setattr(moefp8.kernels, "why_not", lambda *args: "it is a mock")

    return with_room_for


def test_an_answer_is_the_same_and_comes_with_its_hit_rate(run, sizes):
    _, expected, plain = run("generate", "w5 w6")
    code, out, err = run("generate", "w5 w6", "--expert-memory", sizes[0] * 7 // 8)
    assert (code, out) == (0, expected) and "offloaded" not in plain and "hit rate" not in plain
    assert "The experts are offloaded" in err and re.search(r"hit rate of [1-9]\d%", err)
    code, _, err = run("chat", "--expert-memory", "1kB")
    assert code == 1 and "--expert-memory must hold the experts that one token uses" in err


@pytest.mark.parametrize(
    ("share", "count", "device", "words"),
    [
        (1.1, 1, None, "fit the GPU"),
        (0.8, 1, None, "are offloaded"),
        (0.8, 2, None, "spread over the GPUs"),
        (0.8, 2, "cuda:0", "are offloaded"),
        (-0.1, 1, None, "too little even without the experts"),
    ],
)
def test_the_config_tells_how_a_model_fits(folder, gpus, sizes, share, count, device, words):
    gpus(share, count)
    unset = dict.fromkeys(("revision", "format", "precision", "expert_memory"))
    found = fitting.fit(argparse.Namespace(model=folder, device=device, exclude=[], **unset), GPU)
    assert words in found.words
    expected = pytest.approx(share * sizes[0], rel=0.01) if "offloaded" in words else None
    assert found.expert_memory == expected


def test_a_small_gpu_offloads_unasked_unless_the_host_is_small_too(
    folder, gpus, monkeypatch, capsys
):
    def refuse(name, device_map, expert_memory, **options):
        raise ValueError(f"asked for {expert_memory} on {device_map}")

    gpus(0.8)
    monkeypatch.setattr(answering, "choose_device", lambda name: GPU)
    monkeypatch.setattr(answering, "from_pretrained", refuse)
    assert main(["generate", str(folder), "Hi"]) == 1
    assert re.search(r"are offloaded.*asked for \d+ on cuda:0", capsys.readouterr().err, re.S)
    monkeypatch.setattr(budget, "free_host_memory", lambda: 1000)
    assert main(["generate", str(folder), "Hi"]) == 1
    assert "of host memory, and there is 1 kB" in capsys.readouterr().err


def test_check_says_it_too(folder, capsys):
    words = "--device", "cpu", "--tokens", "1", "--expert-memory", "1kB"
    assert main(["check", str(folder), *words]) == 0
    assert "Memory: the model does not fit: --expert-memory must hold" in capsys.readouterr().out


def test_a_size_of_any_length_is_exact():
    assert budget.size_of("it", "9" * 400 + " kB") == (10**400 - 1) * 1000
