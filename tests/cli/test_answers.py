"""The options of `moefp8 generate`, and `moefp8 chat`."""

import json
import os
import re
import shutil
import signal
import sys

import pytest
import torch
from chats import answer, with_template
from decoding import count_launches
from tiny_families import family_model
from tiny_tokenizer import channel_tokenizer, save_tokenizer
from transformers import PreTrainedTokenizerFast

from moefp8.cli import answering
from moefp8.cli.streaming import TimedStreamer
from moefp8.cli.text import decoded
from moefp8.hf.generation import decoder, replica

pytestmark = pytest.mark.filterwarnings("error:moefp8")


@pytest.mark.parametrize("option", [{"temperature": 5.0}, {"top_p": 0.7}, {"top_k": 9}])
def test_each_sampling_option_turns_sampling_on_and_the_seed_fixes_it(option, run, folder):
    ((name, value),) = option.items()
    out = run("generate", "w5 w6", f"--{name.replace('_', '-')}", value, "--seed", 7)[1].strip()
    assert out == answer(folder, "w5 w6", do_sample=True, **option) != answer(folder, "w5 w6")


@pytest.mark.parametrize("zero", [0, 1e-50])
def test_a_temperature_of_zero_is_greedy_and_the_first_token_is_timed_apart(zero, run, folder):
    _, out, err = run("generate", "w5 w6", "--temperature", zero, "--top-k", 9)
    assert out.strip() == answer(folder, "w5 w6")
    assert re.search(r"first token after [\d.]+ s, then [\d.]+ tokens/s \(4 tokens\)", err)
    assert "tokens/s" not in run("generate", "w5", "--max-new-tokens", 1)[2]


@pytest.mark.parametrize("arguments", [[], ["-"]])
def test_the_prompt_can_come_from_standard_input(arguments, run, read):
    assert run("generate", *arguments, "--system", "w9", stdin=b"w5\r\nw6\r\n")[0] == 0
    assert read == ["w9 w5 w6"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("text", ["é", "Hi", "日本語で", "a|b|{}[]<>^^~~\x1b[0m ±±§§ ÀÉÎõü"])
def test_text_stays_as_it_was_written(text, encoding):
    assert decoded(f"{text}\r\n".encode(encoding), "it") == f"{text}\n"


@pytest.mark.parametrize(
    ("stdin", "message"), [(b"\n", "prompt is empty"), ("cafés\n".encode("cp1252"), "UTF-8")]
)
def test_standard_input_without_a_prompt_is_refused(stdin, message, run):
    code, _, err = run("generate", stdin=stdin)
    assert code == 1 and message in err


@pytest.mark.parametrize(
    "words",
    [
        "--temperature -1",
        "--temperature nan",
        "--top-p 0",
        "--top-k 1.5",
        "--raw --system w5",
        "--system caf\udce9",
    ],
)
def test_bad_options_are_refused_by_name(words, run, capsys):
    with pytest.raises(SystemExit, match="2"):
        run("generate", "w5", *words.split())
    assert f"argument {words.split()[-2]}" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ messages[-1].content }}", "leaves it out"),
        ("{{ raise_exception('No system role') }}", "refuses the messages: No system role"),
    ],
)
def test_a_system_message_that_the_template_cannot_take_is_refused(
    template, message, run, tmp_path
):
    code, _, err = run("generate", "w5", "--system", "w9", model=with_template(tmp_path, template))
    assert code == 1 and message in err


@pytest.mark.parametrize(("command", "prompt"), [("generate", ["w5 w6"]), ("chat", [])])
def test_the_fast_way_is_the_default(command, prompt, run, monkeypatch):
    monkeypatch.setattr(decoder, "on_gpu", lambda model: True)
    monkeypatch.setattr(replica, "compiled_forward", lambda one_token: replica.forward)
    launches = count_launches(monkeypatch)
    eager = run(command, *prompt, "--eager", stdin=b"w5 w6\nw7\n")[:2]
    assert not launches
    assert run(command, *prompt, stdin=b"w5 w6\nw7\n")[:2] == eager
    assert launches


@pytest.mark.parametrize(
    ("file", "settings"),
    [
        ("generation_config.json", {"use_cache": False}),
        ("generation_config.json", {"cache_implementation": "static"}),
        ("generation_config.json", {"num_beams": 2, "num_return_sequences": 2}),
        ("generation_config.json", {"max_time": 1e-9, "forced_eos_token_id": 9}),
        ("generation_config.json", {"penalty_alpha": 0.5, "token_healing": True}),
        ("generation_config.json", {"prompt_lookup_num_tokens": 2, "prefill_chunk_size": 1}),
        ("generation_config.json", {"output_hidden_states": True, "return_dict_in_generate": True}),
        ("config.json", {"output_router_logits": True}),
    ],
)
def test_settings_left_in_a_checkpoint_do_not_slow_or_stop_a_chat(
    file, settings, run, folder, tmp_path, monkeypatch
):
    path = shutil.copytree(folder, tmp_path / "model") / file
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))
    monkeypatch.setattr(decoder, "on_gpu", lambda model: True)
    monkeypatch.setattr(replica, "compiled_forward", lambda one_token: replica.forward)
    launches = count_launches(monkeypatch)
    got = run("chat", stdin=b"w5 w6\nw7\n", model=path.parent)[:2]
    assert launches and got == run("chat", stdin=b"w5 w6\nw7\n")[:2]


def test_a_pipe_that_closes_early_ends_the_command_quietly(run, monkeypatch):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as pipe, monkeypatch.context() as patch:  # closing it flushes it
        patch.setattr(sys, "stdout", pipe)
        code, _, err = run("generate", "w5")
    assert code == 141 and "error" not in err


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_chat_refuses_lines_in_utf_16(encoding, run):
    code, out, err = run("chat", stdin="\ufeffw5\nw6\n".encode(encoding))
    assert (code, out) == (1, "") and "UTF-8" in err


@pytest.mark.gpu
@pytest.mark.parametrize(("command", "prompt"), [("generate", ["w5 w6"]), ("chat", [])])
def test_answers_come_from_graphs_on_a_gpu(command, prompt, run, monkeypatch):
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    arguments = command, *prompt, "--device", "cuda"
    eager = run(*arguments, "--eager", stdin=b"w5 w6\nw7\n")[:2]
    assert eager[0] == 0 and not replays
    assert run(*arguments, stdin=b"w5 w6\nw7\n")[:2] == eager and replays


def test_chat_reads_each_token_once_until_it_is_cleared(run, read, folder):
    code, out, _ = run("chat", "--system", "w9", stdin=b"w5 w6\n\nw7\n/clear\nw8\n/exit\nw5\n")
    first, second, third = out.splitlines()
    assert code == 0 and read == ["w9 w5 w6", f"{first.split()[-1]} w7", "w9 w8"]
    assert second == answer(folder, f"w9 w5 w6 {first} w7") and third == answer(folder, "w9 w8")


@pytest.mark.parametrize(("family", "again"), [("mixtral", ""), ("gpt_oss", "w5 w6 ")])
def test_chat_follows_a_template_that_rewrites_earlier_turns(family, again, run, read, tmp_path):
    template = "{% for m in messages %}{{ m.content if m.role == 'user' else 'w4' }} {% endfor %}"
    model = with_template(tmp_path, template, family)
    out = run("chat", stdin=b"w5 w6\nw7\n", model=model)[1]
    assert read == ["w5 w6", f"{again}w4 w7"]
    assert out.splitlines()[1] == answer(model, "w5 w6 w4 w7")


def test_chat_keeps_only_the_final_channel_as_the_answer(run, read, says, monkeypatch):
    tokenizer = channel_tokenizer()
    thought = "<|channel|> analysis <|message|> w8 <|end|> <|start|> assistant"
    script = tokenizer.encode(f"{thought} <|channel|> final <|message|> w9")
    monkeypatch.setattr(answering, "load_tokenizer", lambda args: tokenizer)
    says(script)
    code, out, err = run("chat", "--max-new-tokens", len(script), stdin=b"w5 w6\nw7\n")
    assert (code, out) == (0, "w9\nw9\n") and err.splitlines().count("w8") == 2
    assert read == ["w5 w6", "w9 w7"]


def test_help_is_answered_and_never_reaches_the_model(run, read):
    code, out, err = run("chat", stdin=b" /help\n")
    assert (code, out, read) == (0, "", []) and err.count("/clear forgets") == 2


@pytest.mark.parametrize("presses", [1, 2])
def test_ctrl_c_stops_the_answer_and_not_the_chat(presses, run, folder, monkeypatch):
    put, pending, handler = TimedStreamer.put, [presses], signal.getsignal(signal.SIGINT)

    def press_at_first_token(streamer, tokens):
        put(streamer, tokens)
        for _ in range(pending.pop() if streamer.times and pending else 0):
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(TimedStreamer, "put", press_at_first_token)
    code, out, err = run("chat", stdin=b"w5 w6\nw7 w8\n")
    assert code == 0 and err.count("[stopped") == 1 and signal.getsignal(signal.SIGINT) is handler
    kept = f"w5 w6 {out.splitlines()[0]} " if presses == 1 else ""
    assert len(kept.split()) < 2 + 4
    assert out.splitlines()[-1] == answer(folder, f"{kept}w7 w8")


def test_a_message_past_the_models_limit_is_refused_and_the_chat_goes_on(run, folder):
    code, out, err = run("chat", stdin=b"w5 " * 40 + b"\nw7 w8\n")
    assert code == 0 and "40 tokens, and the model takes 40" in err
    assert out.strip() == answer(folder, "w7 w8")


@pytest.mark.slow
@pytest.mark.parametrize(
    "family", ["qwen3_vl_moe", "qwen3_5_moe", "gemma4", "llama4", "qwen3_omni_moe"]
)
def test_a_multimodal_checkpoint_answers_text_in_both_commands(family, run, tmp_path, monkeypatch):
    model = family_model(family)
    if family == "qwen3_omni_moe":  # its default config lacks what real ones have
        model.config.thinker_config.vision_start_token_id = 399
    model.save_pretrained(save_tokenizer(tmp_path))
    # Some families would turn the tiny tokenizer into their own kind, and it knows only 96 tokens.
    tokenizer = PreTrainedTokenizerFast.from_pretrained(tmp_path)
    monkeypatch.setattr(answering, "load_tokenizer", lambda args: tokenizer)
    monkeypatch.setattr(answering, "sampling", lambda args: {"suppress_tokens": [*range(96, 512)]})
    monkeypatch.setattr(decoder, "on_gpu", lambda model: True)
    monkeypatch.setattr(replica, "compiled_forward", lambda one_token: replica.forward)
    launches = count_launches(monkeypatch)
    out = run("chat", "--traceback", stdin=b"w25 w26\nw27\n", model=tmp_path)[1]
    first, second = out.splitlines()
    assert launches
    code, out, _ = run("generate", f"w25 w26 {first} w27", "--eager", model=tmp_path)
    assert (code, out.strip()) == (0, second)


def test_a_carriage_return_alone_ends_a_line_of_chat(run):
    assert run("chat", stdin=b"w5\rw6\r/exit\rw7\r")[:2] == run("chat", stdin=b"w5\nw6\n")[:2]
