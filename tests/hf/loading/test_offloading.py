"""Whole models with their experts in host memory."""

import copy

import offloaded
import pytest
import torch
from decoding import as_on_a_gpu, count_launches, forced, fused_jobs, prompts, small_model
from tiny_models import expert_layers, tiny_config

import moefp8
from moefp8.layers.offloading import hit_counts

MANY = {"num_experts": 16, "num_local_experts": 16, "n_routed_experts": 16}


def many(family):
    return {key: 16 for key in MANY if key in vars(tiny_config(family))}


def expert_bytes(model):
    return sum(p.nbytes for layer in expert_layers(model).values() for p in layer.parameters())


@pytest.mark.filterwarnings("error:moefp8")
@pytest.mark.parametrize("family", ["deepseek_v3", "gpt_oss"])
def test_graphs_and_fused_blocks_give_the_same_logits(family, device, monkeypatch):
    launches = (as_on_a_gpu if device == "cpu" else count_launches)(monkeypatch)
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    model = small_model(family, device, dtype, **many(family))
    moefp8.optimize(moefp8.replace_experts(model, batch_invariant=True))
    batches = [[20]] if device == "cpu" else [[200], [9, 30, 4, 7]]

    def logits():
        outputs = [forced(model, prompts(lengths, device), 12) for lengths in batches]
        return torch.cat([torch.stack(output.logits) for output in outputs], 1)

    expected, jobs, total = logits(), fused_jobs(model), expert_bytes(model)
    steps = len(launches)
    moefp8.offload_experts(model, total // 2)
    assert torch.equal(logits(), expected) and len(launches) == 2 * steps > 0
    assert fused_jobs(model) == jobs and "block" in jobs[-1]
    assert expert_bytes(model) < total / 2 and hit_counts(model)[1]


@pytest.mark.gpu
def test_a_model_is_offloaded_on_the_cpu_and_then_moved():
    model = small_model("qwen3_moe", dtype=torch.bfloat16, **many("qwen3_moe"))
    ours = moefp8.offload_experts(copy.deepcopy(model), expert_bytes(model) // 2).cuda()
    got, expected = (forced(m, prompts([9], "cuda"), 5).logits for m in (ours, model.cuda()))
    assert all(map(torch.equal, got, expected))


def test_the_benchmark_builds_a_model_that_fits_neither_memory(monkeypatch):
    monkeypatch.setattr(offloaded, "NEW", 20)
    config = tiny_config("qwen3_moe", **many("qwen3_moe"), num_hidden_layers=1, eos_token_id=None)
    total = 16 * 3 * 256 * 128 * 17 // 32
    model = offloaded.build(config, torch.device("cpu"), total * 3 // 4, total * 3 // 4)
    assert model.model.layers[0].mlp.experts.cache.kept == 4
    speed, hits = offloaded.decode(model)
    assert speed > 0 and 0 < hits < 1
