"""`optimize` with its compiler, its graphs and FlashAttention."""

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
)

import moefp8
from moefp8.hf.generation import attention, replica

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:moefp8")]

# Long enough for attention to take several blocks. Within one, and with so few layers, the eager
# model often has the same bits at any batch size, and so shows nothing of its own noise.
LENGTHS = [500, 290, 333, 150, 401, 222]
STEPS = 24  # which takes the cache from 512 tokens to 1,024
WIDER = {"hidden_size": 1024, "num_hidden_layers": 4}
GROUPED = {"num_attention_heads": 8, "num_key_value_heads": 2}
CHANGES = {
    "mixtral": GROUPED,
    "granitemoe": GROUPED | {"attention_multiplier": 0.1},
    "qwen3_next": {"layer_types": ["linear_attention", "full_attention"] * 2},
}


@pytest.mark.parametrize("rows", ["one", "padded"])
@pytest.mark.parametrize("family", FAMILIES)
def test_logits_are_as_close_to_eager_as_eager_is_to_itself_at_another_batch_size(
    family, rows, monkeypatch, record_property
):
    plain = small_model(family, "cuda", torch.bfloat16, **WIDER | CHANGES.get(family, {}))
    fast, launches = moefp8.optimize(copy.deepcopy(plain)), count_launches(monkeypatch)

    def logits(model, batches):
        outputs = [forced(model, prompts(lengths, "cuda"), STEPS) for lengths in batches]
        return torch.cat([torch.stack(output.logits) for output in outputs], 1)

    def error(got, expected):
        return ((got - expected).norm(dim=-1) / expected.norm(dim=-1)).mean().item()

    batches = {"one": [[length] for length in LENGTHS], "padded": [LENGTHS]}
    eager = {name: logits(plain, batches[name]) for name in batches}
    first = logits(fast, batches[rows])
    assert torch.equal(logits(fast, batches[rows]), first)
    assert {key.capacity for key in launches} == {512, 1024}
    ours, own = error(first, eager[rows]), error(*eager.values())
    record_property("errors", f"{family}, {rows}: ours {ours:.5f}, eager's own {own:.5f}")
    assert ours <= 2 * own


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


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("group", "width"), [(8, 128), (1, 64), (2, 256), (3, 72)])
@pytest.mark.parametrize("counts", [[0], [2500], [0, 127, 128, 700, 9000]])
def test_attention_reads_only_the_keys_in_use(counts, group, width, dtype):
    batch, heads, size, device = len(counts), 2, 3072, torch.device("cuda")
    span = attention.Span(batch, size, False, device)
    span.serve(heads)
    span.move_to(torch.tensor(counts, device=device))
    query = torch.randn(batch, heads * group, 1, width, device=device, dtype=dtype)
    key, value = torch.randn(2, batch, heads, size, width, device=device, dtype=dtype)
    visible = span.visible[:, None, None]
    expected = torch.nn.functional.scaled_dot_product_attention(
        query.float(), key.float(), value.float(), visible, enable_gqa=True
    ).transpose(1, 2)
    key, value = (t.masked_fill(~visible.mT, torch.nan) for t in (key, value))
    got, _ = attention._attend(None, query, key, value, span)
    assert ((got - expected).norm(dim=-1) / expected.norm(dim=-1)).max() < 0.01
