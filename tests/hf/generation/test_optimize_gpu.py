"""`optimize` with its compiler, its graphs and FlexAttention."""

import copy

import pytest
import torch
from decoding import (
    FAMILIES,
    cache_of,
    count_launches,
    errors,
    forced,
    prompts,
    small_model,
    with_fp8_projections,
)

import moefp8
from moefp8.hf.generation import replica

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:moefp8")]

LENGTHS = [500, 290, 33]
STEPS = 24  # which takes the cache from 512 tokens to 1,024
WIDER = {"hidden_size": 1024, "num_hidden_layers": 4}
GROUPED = {"num_attention_heads": 8, "num_key_value_heads": 2}
CHANGES = {
    "mixtral": GROUPED,
    "granitemoe": GROUPED | {"attention_multiplier": 0.1},
    "qwen3_next": {"layer_types": ["linear_attention", "full_attention"] * 2},
    "deepseek_v32": {"index_topk": 512},  # which the first row crosses
    "glm_moe_dsa": {"index_topk": 256, "indexer_types": ["full", "shared"] * 2},
}


@pytest.mark.parametrize("rows", ["one", "padded"])
@pytest.mark.parametrize("family", FAMILIES)
def test_logits_are_as_close_to_float32_as_the_plain_models(
    family, rows, monkeypatch, record_property
):
    plain = small_model(family, "cuda", torch.bfloat16, **WIDER | CHANGES.get(family, {}))
    fast, launches = moefp8.optimize(copy.deepcopy(plain)), count_launches(monkeypatch)

    def logits(model, batches):
        outputs = [forced(model, prompts(lengths, model.device), STEPS) for lengths in batches]
        return torch.cat([torch.stack(output.logits) for output in outputs], 1).cpu()

    def error(got, expected):
        return ((got - expected).norm(dim=-1) / expected.norm(dim=-1)).mean().item()

    batches = {"one": [[length] for length in LENGTHS], "padded": [LENGTHS]}
    eager = logits(plain, batches[rows])
    exact = logits(plain.cpu().float(), batches[rows])
    first = logits(fast, batches[rows])
    assert torch.equal(logits(fast, batches[rows]), first)
    assert {key.capacity for key in launches} == {512, 1024}
    ours, own = error(first, exact), error(eager, exact)
    record_property("errors", f"{family}, {rows}: ours {ours:.5f}, eager's own {own:.5f}")
    assert ours <= 1.5 * own


def test_fp8_projections_are_absorbed(monkeypatch):
    plain = with_fp8_projections(small_model("deepseek_v3", "cuda", torch.bfloat16))
    models, launches = (moefp8.optimize(copy.deepcopy(plain)), plain), count_launches(monkeypatch)
    assert errors(*(forced(model, prompts([70], "cuda"), 9) for model in models)).median() < 0.04
    assert launches


def test_a_conversation_continues_and_another_length_compiles_nothing(monkeypatch):
    plain = small_model("qwen3_moe", "cuda", torch.bfloat16, num_experts_per_tok=4)
    fast, launches = moefp8.optimize(copy.deepcopy(plain)), count_launches(monkeypatch)
    forced(fast, prompts([5, 6], "cuda"), 3)
    outputs = []
    with torch.compiler.set_stance("fail_on_recompile"):
        for model in (fast, plain):
            inputs = prompts([700, 300, 20], "cuda")
            first = forced(model, inputs, 9)
            mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 9), value=1)
            inputs = {"input_ids": first.sequences, "attention_mask": mask}
            outputs.append(forced(model, inputs, 9, **cache_of(first)))
    assert {key.capacity for key in launches} == {512, 1024}
    assert errors(*outputs).max() < 0.04


def test_a_step_that_waits_for_the_gpu_runs_as_before_and_sampling_still_works(monkeypatch):
    monkeypatch.setattr(replica, "compiled_forward", lambda one_token: replica.forward)
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}
    fast = moefp8.optimize(small_model("qwen3_moe", "cuda", torch.bfloat16, rope_parameters=rope))
    inputs = prompts([9], "cuda")
    with pytest.warns(RuntimeWarning, match="disable_compile is set"):
        expected = forced(fast, inputs, 4, disable_compile=True)
    with pytest.warns(RuntimeWarning, match="it waits for the GPU"):
        assert errors(forced(fast, inputs, 4, do_sample=True), expected).max() == 0
