"""A long prompt runs in parts, and gives what it would have whole."""

import copy

import pytest
import torch
from decoding import (
    FAMILIES,
    as_on_a_gpu,
    assert_same_logits,
    cache_of,
    errors,
    forced,
    in_parts,
    pair,
    prompts,
    small_model,
)
from transformers import AttentionInterface, AutoConfig
from transformers.cache_utils import LinearAttentionLayer

import moefp8
from moefp8.hf import compat
from moefp8.hf.generation.attention import prompt
from moefp8.hf.generation.prompts.passes import Prompt

pytestmark = pytest.mark.filterwarnings("error:moefp8")


@pytest.fixture
def runs(monkeypatch):
    as_on_a_gpu(monkeypatch)
    return in_parts(monkeypatch, 12)


@pytest.mark.parametrize("lengths", [[31], [31, 9]], ids=["one", "padded"])
@pytest.mark.parametrize("family", FAMILIES)
def test_logits_are_the_plain_models(family, lengths, runs):
    assert_same_logits(*(forced(model, prompts(lengths), 4) for model in pair(family)))
    ((attention, passes),) = runs
    assert passes == {1: 4, 2: 8}[len(lengths)]
    assert attention.startswith("moefp8") or "index_topk" in FAMILIES[family]


@pytest.mark.gpu
@pytest.mark.parametrize("lengths", [[700], [700, 333]], ids=["one", "padded"])
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "deepseek_v3", "qwen3_next"])
def test_logits_are_the_plain_models_on_a_gpu(family, lengths, monkeypatch):
    plain, runs = small_model(family, "cuda", torch.bfloat16), in_parts(monkeypatch, 300)
    models = moefp8.optimize(copy.deepcopy(plain)), plain
    assert errors(*(forced(model, prompts(lengths, "cuda"), 1) for model in models)).max() < 0.04
    assert [attention[:6] for attention, _ in runs] == ["moefp8"]


@pytest.mark.parametrize("widths", [(128, 128), (192, 128)])
def test_a_later_part_sees_all_before_it_and_none_after(widths, device):
    like, heads = {"device": device, "dtype": torch.bfloat16}, 2 if widths[0] == 128 else 8
    query = torch.randn(2, 100, 8, widths[0], **like).transpose(1, 2)
    key, value = (torch.randn(2, heads, 164, width, **like) for width in widths)
    mask = torch.ones(100, 164, dtype=torch.bool, device=device).tril(64)
    got, expected = (prompt._sdpa(None, query, key, value, m, 0.2)[0] for m in (None, mask))
    assert ((got - expected).norm(dim=-1) / expected.norm(dim=-1)).max() < 0.02


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "qwen3_next"])
def test_a_long_prompt_continues_a_cache(family, runs):
    outputs = []
    for model in pair(family):
        first = forced(model, prompts([6]), 3)
        tokens = torch.cat((first.sequences, prompts([20])["input_ids"]), 1)
        inputs = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
        outputs.append(forced(model, inputs, 3, **cache_of(first)))
    assert_same_logits(*outputs)
    assert [passes for _, passes in runs] == [3]


def test_padding_at_the_end_stays_out_of_a_recurrent_state(runs):
    inputs = prompts([13, 13])
    inputs["attention_mask"][1, -1] = 0  # which would be a part by itself
    assert errors(*(forced(model, inputs, 1) for model in pair("qwen3_next"))).max() < 0.01
    assert runs


def test_embeddings_run_in_parts_too(runs):
    (fast, plain), inputs = pair(), prompts([31])
    inputs["inputs_embeds"] = plain.get_input_embeddings()(inputs.pop("input_ids"))
    options = {"max_new_tokens": 2, "output_logits": True, "return_dict_in_generate": True}
    assert_same_logits(*(model.generate(**inputs, **options) for model in (fast, plain)))
    assert runs


@pytest.mark.parametrize(("family", "dropped"), [("gpt_oss", "s_aux"), ("qwen3_moe", "scaling")])
def test_a_planted_fault_leaves_the_model_its_own_attention(family, dropped, runs, monkeypatch):
    models = pair(family)
    own = compat.attention_implementation(models[0].config)
    function = AttentionInterface()[prompt.NAMES[own]]

    def faulty(*args, **kwargs):
        return function(*args, **kwargs | {dropped: None})

    monkeypatch.setitem(AttentionInterface._global_mapping, prompt.NAMES[own], faulty)
    for model in models:
        model.model.layers[0].self_attn.scaling = 0.3
    assert_same_logits(*(forced(model, prompts([31]), 2) for model in models))
    assert runs == [(own, 4)]


def test_a_model_that_forgets_its_state_between_parts_gets_the_prompt_whole(runs, monkeypatch):
    def forgetful(self, states, *args, own=LinearAttentionLayer.update_conv_state, **kwargs):
        if states.shape[-1] > 1 and self.is_conv_states_initialized[0]:
            self.conv_states[0].zero_()
        return own(self, states, *args, **kwargs)

    monkeypatch.setattr(LinearAttentionLayer, "update_conv_state", forgetful)
    assert_same_logits(*(forced(model, prompts([31]), 2) for model in pair("qwen3_next")))
    assert not runs


def test_rope_that_depends_on_the_length_gets_the_prompt_whole(runs):
    factors = {"short_factor": [1.0] * 32, "long_factor": [8.0] * 32, "factor": 4.0}
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 20}
    models = pair(rope_parameters=rope | factors, max_position_embeddings=80)
    assert errors(*(forced(model, prompts([31]), 1) for model in models)).max() == 0
    assert not runs


@pytest.mark.parametrize(
    ("family", "attention", "rows", "tokens", "passes"),
    [
        ("qwen3_moe", "sdpa", 1, 8192, 1),
        ("qwen3_moe", "sdpa", 64, 128, 1),
        ("qwen3_moe", "sdpa", 8, 8192, 4),
        ("qwen3_moe", "moefp8_sdpa", 1, 131072, 32),
        ("gpt_oss", "eager", 1, 2048, 1),
        ("gpt_oss", "eager", 1, 8192, 16),
        ("gpt_oss", "moefp8_eager", 1, 8192, 4),
        ("deepseek_v32", "sdpa", 1, 8192, 8),
        ("deepseek_v4", "moefp8_eager", 1, 8192, 8),
    ],
)
def test_real_models_take_so_many_passes(family, attention, rows, tokens, passes):
    model = torch.nn.Module()
    model.config = AutoConfig.for_model(family)
    compat.set_attention_implementation(model.config, attention)
    assert Prompt({}, "cache", rows, 0, tokens).part_for(model) * passes == tokens
