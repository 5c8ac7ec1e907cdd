"""What ends an answer: the checkpoint's tokens and strings, its context, and the user's limit."""

import pytest
from chats import edit, with_template
from tiny_tokenizer import channel_tokenizer
from transformers import AutoConfig

from moefp8.cli import answering
from moefp8.cli.conversation.limits import context_length, ends_of
from moefp8.hf.source import Source

COMMANDS = pytest.mark.parametrize("command", ["generate", "chat"])
GENERATION, TOKENIZER = "generation_config.json", "tokenizer_config.json"
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}


@COMMANDS
@pytest.mark.parametrize(
    "files",
    [
        {GENERATION: {"eos_token_id": [2, 12]}},
        {GENERATION: {"eos_token_id": 2}, TOKENIZER: {"eos_token": "w12"}},
        {GENERATION: {"eos_token_id": 12}, TOKENIZER: {"eos_token": "w2"}},
        {TOKENIZER: {"eos_token": "w2", "extra_special_tokens": {"eot_token": "w12"}}},
        {"config.json": {"eos_token_id": [2, 12]}},
        {"config.json": {"eos_token_id": 12}, GENERATION: None},
        {"config.json": {"eos_token_id": 21}, GENERATION: {"eos_token_id": 12}},
        {GENERATION: {"stop_strings": " w12"}},
        {GENERATION: {"stop_strings": ["", "w21 w5", " w12 w1"]}},
    ],
)
def test_an_answer_ends_where_the_checkpoint_says(files, command, run, says, tmp_path):
    says([20, 21, 12, 10, 30, 31, 32, 33])
    model = edit(with_template(tmp_path), files)
    code, out, err = run(command, "--max-new-tokens", 99, stdin=b"w5\n", model=model)
    assert (code, out) == (0, "w20 w21\n") and "cut" not in err


def test_an_end_may_be_named_only_in_the_text_models_config(tmp_path):
    edit(tmp_path, {"config.json": {"text_config": {"eos_token_id": 0}}, GENERATION: {}})
    assert ends_of(Source(tmp_path), channel_tokenizer()).tokens == (0,)


def test_a_stop_string_is_no_part_of_the_next_turn(run, read, says, tmp_path):
    says([20, 21, 12, 10, 30, 31])
    model = edit(with_template(tmp_path), {GENERATION: {"stop_strings": ["w12 w10"]}})
    assert run("chat", "--max-new-tokens", 6, stdin=b"w5 w6\nw7 w8\n", model=model)[0] == 0
    assert read == ["w5 w6", "w7 w8"]


def test_stop_strings_that_are_no_text_are_refused(run, tmp_path):
    model = edit(with_template(tmp_path), {GENERATION: {"stop_strings": [12]}})
    code, _, err = run("generate", "w5", model=model)
    assert code == 1 and "12 in stop_strings" in err


@COMMANDS
@pytest.mark.parametrize(
    ("prompt", "last", "shown", "remark"),
    [
        (1, 23, 4, "cut at --max-new-tokens 4"),
        (1, 12, 3, None),
        (38, 23, 2, "cut at the end of the model's context of 40 tokens"),
    ],
)
def test_an_answer_that_is_cut_says_so(prompt, last, shown, remark, command, run, says, tmp_path):
    says([20, 21, 22, last])
    model = with_template(tmp_path, eos_token_id=12)
    code, out, err = run(command, stdin=b"w5 " * prompt + b"\n", model=model)
    assert (code, len(out.split())) == (0, shown)
    assert remark in err if remark else "cut" not in err


@COMMANDS
def test_an_answer_that_is_empty_after_cut_reasoning_is_explained(command, run, says, monkeypatch):
    tokenizer = channel_tokenizer()
    monkeypatch.setattr(answering, "load_tokenizer", lambda args: tokenizer)
    says(tokenizer.encode("<|channel|> analysis <|message|> w20"))
    _, out, err = run(command, stdin=b"w5\n")
    assert out == "\n" and "w20\n" in err and "--max-new-tokens 4" in err


@pytest.mark.parametrize("options", [[], ["--raw"]])
def test_a_prompt_past_the_context_is_refused_before_any_weight_is_read(options, run, tmp_path):
    model = edit(with_template(tmp_path), {"model.safetensors": None})
    code, _, err = run("generate", "w5 " * 40, *options, model=model)
    assert code == 1 and "40 tokens, and the model takes 40" in err


def test_a_prompt_may_fill_a_stretched_context_whatever_the_tokenizer_says(run, tmp_path):
    files = {"config.json": {"rope_scaling": YARN}, TOKENIZER: {"model_max_length": 8}}
    code, out, err = run("generate", "w5 " * 126, model=edit(with_template(tmp_path), files))
    assert (code, len(out.split())) == (0, 2) and "context of 128 tokens" in err


@pytest.mark.parametrize(
    ("rope", "length"),
    [
        (None, 40),
        (YARN, 128),
        (YARN | {"original_max_position_embeddings": 10}, 40),
        (YARN | {"original_max_position_embeddings": 8}, 40),
        ({"rope_type": "yarn", "factor": 2.0}, 80),
        ({"type": "linear", "factor": 2.5}, 100),
        ({"rope_type": "dynamic", "factor": 2.0}, 80),
        (LLAMA3, 40),
    ],
)
def test_rope_scaling_stretches_the_context_once(rope, length):
    config = AutoConfig.for_model("mixtral", max_position_embeddings=40, rope_scaling=rope)
    assert context_length(config) == length


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("dbrx", {"max_seq_len": 128}),
        ("kimi_linear", {"model_max_length": 128}),
        ("qwen3_vl_moe", {"text_config": {"max_position_embeddings": 128}}),
        ("qwen3_vl_moe", {"text_config": {"max_position_embeddings": 40, "rope_scaling": YARN}}),
        ("qwen3_omni_moe", {"thinker_config": {"text_config": {"max_position_embeddings": 128}}}),
        (
            "laguna",
            {"max_position_embeddings": 40, "rope_parameters": {"full_attention": YARN}},
        ),
    ],
)
def test_the_context_is_found_under_each_of_its_names(family, settings):
    assert context_length(AutoConfig.for_model(family, **settings)) == 128
