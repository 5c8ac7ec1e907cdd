"""The `moefp8` command and the scripts, on a tiny model with a tiny tokenizer."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from foreign_formats import BLOCK_CONFIG, edit_config
from tiny_models import expert_layers, saved_model, tiny_config
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

import moefp8
from moefp8 import kernels
from moefp8.cli import main
from moefp8.diagnostics import accuracy
from moefp8.hf.random_weights import random_model
from moefp8.kernels.runtime import support

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    torch.manual_seed(0)
    folder = saved_model(tmp_path_factory.mktemp("model"), "mixtral", num_hidden_layers=1)
    letters = Tokenizer(models.WordLevel({chr(32 + i): i for i in range(96)}, unk_token=" "))
    letters.pre_tokenizer = pre_tokenizers.Split("", "isolated")
    template = "{% for message in messages %}[{{ message.content }}]{% endfor %}"
    PreTrainedTokenizerFast(tokenizer_object=letters, chat_template=template).save_pretrained(
        folder
    )
    return folder


@pytest.fixture(autouse=True)
def keep_threads(monkeypatch):
    """Generating on a CPU gives up a thread, which the later tests want."""
    monkeypatch.setattr(torch, "set_num_threads", lambda count: None)


def run(capsys, *arguments):
    code = main([str(argument) for argument in arguments])
    return code, *capsys.readouterr()


@pytest.mark.parametrize(("options", "prompt"), [([], "[Hello]"), (["--raw"], "Hello")])
def test_generate_prints_the_models_answer_and_nothing_else(options, prompt, model, capsys):
    arguments = ("generate", model, "Hello", "--max-new-tokens", 5, "--device", "cpu", *options)
    code, out, err = run(capsys, *arguments)
    tokenizer = AutoTokenizer.from_pretrained(model)
    inputs = tokenizer(prompt, return_tensors="pt", return_token_type_ids=False)
    answer = moefp8.from_pretrained(model).generate(**inputs, max_new_tokens=5)[0, len(prompt) :]
    assert (code, out) == (0, tokenizer.decode(answer) + "\n")
    assert "tokens/s" in err and "Path:    PyTorch, because" in err


def test_convert_then_generate(model, tmp_path, capsys):
    code, out, _ = run(capsys, "convert", model, tmp_path / "fp8")
    assert code == 0 and "Worst weight error" in out
    answers = [
        run(capsys, "generate", folder, "Hi", "--max-new-tokens", 5, "--device", "cpu")[:2]
        for folder in (model, tmp_path / "fp8")
    ]
    assert answers[0] == answers[1] and answers[0][0] == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["generate", "./no-such-folder", "Hi"], "no folder ./no-such-folder"),
        (["generate", "{model}/config.json", "Hi"], "name the model's folder"),
        (["generate", "{model}", "", "--raw"], "prompt is empty"),
        (["generate", "{model}", "Hi", "--device", "gpu"], "--device gpu"),
        (["generate", "{model}", "Hi", "--device", "meta"], "--device meta"),
        (["convert", "{model}", "{model}"], "overwrite the source"),
        (["check", "--accuracy"], "--accuracy needs MODEL"),
        (["check", "--revision", "main"], "--revision needs MODEL"),
        (["check", "{model}", "--accuracy", "--exclude", "mlp"], "matches no experts module"),
        (["check", "{model}", "--text", "notes.txt"], "--text needs --accuracy"),
        (["check", "{model}", "--accuracy", "--text", "absent.txt"], "absent.txt"),
    ],
)
def test_bad_input_gets_one_line_that_names_it(arguments, message, model, capsys):
    code, _, err = run(capsys, *(argument.format(model=model) for argument in arguments))
    assert code == 1
    assert re.fullmatch(f"moefp8: error: .*{re.escape(message)}.*\n", err)


@pytest.mark.parametrize("words", [["check"], ["convert", "M"], ["check", "M", "--against"]])
def test_an_empty_name_is_bad_usage(words, capsys):
    with pytest.raises(SystemExit, match="2"):
        run(capsys, *words, "")
    assert "must not be empty" in capsys.readouterr().err


def test_check_names_the_path_and_times_the_layer(model, device, capsys):
    code, out, _ = run(capsys, "check", model, "--device", device, "--tokens", 1, 40)
    assert code == 0
    assert (" kernels on " if device == "cuda" else "need an NVIDIA GPU") in out
    assert out.count("tokens: ok") == 3
    assert re.findall(r"^ +(\d+) +[\d.]+ +[\d.]+ +[\d.]+x", out, re.MULTILINE) == ["1", "40"]


@pytest.mark.parametrize("factor", [1.2, torch.nan])
def test_check_fails_on_one_wrong_row(factor, monkeypatch, capsys):
    assert run(capsys, "check", "--device", "cpu")[0] == 0
    forward = moefp8.FP8Experts.forward

    def spoiled(layer, x, ids, gates):
        y = forward(layer, x, ids, gates)
        y[600:601] *= factor
        return y

    monkeypatch.setattr(moefp8.FP8Experts, "forward", spoiled)
    code, out, err = run(capsys, "check", "--device", "cpu")
    assert code == 1 and "700 tokens: FAILED" in out and "FAILED" in err


def test_accuracy_on_a_users_text_and_on_an_fp8_checkpoint(model, tmp_path, capsys):
    def figures(*arguments):
        code, out, _ = run(capsys, "check", *arguments, "--accuracy", "--device", "cpu")
        assert code == 0
        return re.findall(r"(?:Tokens|divergence): +([\d.,]+)", out)

    text = "A line of text.\n" * 40
    (tmp_path / "clean.txt").write_text(text)
    (tmp_path / "windows.txt").write_bytes(text.replace("\n", "\r\n").encode("utf-16"))
    tokens, kl = figures(model, "--text", tmp_path / "clean.txt")
    assert tokens == "640" and 0 < float(kl) < 0.01
    assert figures(model)[0] == "2,048"
    moefp8.convert(model, tmp_path / "fp8", verbose=False)
    own_text = ("--text", tmp_path / "windows.txt")
    assert figures(tmp_path / "fp8", "--against", model, *own_text) == [tokens, kl]
    assert "--against" in run(capsys, "check", tmp_path / "fp8", "--accuracy")[2]


def test_accuracy_shows_its_progress_through_each_model(model, capsys):
    code, out, err = run(capsys, "check", model, "--accuracy", "--device", "cpu")
    assert code == 0 and "Reading" not in out
    assert re.search(r"bfloat16.* 0/4 .*bfloat16.* 4/4 .*FP8.* 0/4 .*FP8.* 4/4 ", err, re.DOTALL)


def test_accuracy_says_that_it_does_not_use_token_counts(model, capsys):
    code, out, err = run(capsys, "check", model, "--accuracy", "--tokens", 8, "--device", "cpu")
    assert code == 0 and "KL" in out and "--tokens has no effect" in err


def test_accuracy_figures_follow_their_definitions():
    p = torch.tensor([[0.8, 0.2], [0.4, 0.6], [0.9, 0.1]])
    q = torch.tensor([[0.6, 0.4], [0.7, 0.3], [0.9, 0.1]])
    result = accuracy.compare([torch.tensor([1, 0, 1])], [p.log()], [q.log() + 5])
    assert result.kl == pytest.approx(float((p * (p / q).log()).sum()) / 3, rel=1e-4)
    assert result.same_top_token == 2 / 3
    assert result.float_perplexity == pytest.approx((0.8 * 0.6) ** -0.5)
    assert result.fp8_perplexity == pytest.approx((0.6 * 0.3) ** -0.5)


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
@pytest.mark.parametrize("fp8", [False, True])
def test_precompile_needs_only_the_config(family, fp8, tmp_path, monkeypatch, capsys):
    config = tiny_config(family, dtype=torch.float16)
    config.save_pretrained(tmp_path)
    expected = {*kernels.router_specs()}
    for layer in expert_layers(random_model(config, "cpu", fp8=True)).values():
        for specs in (kernels.layer_specs, kernels.parallel_specs, kernels.served_specs):
            expected |= {*specs(layer.as_record(), torch.float16, "hopper")}
    if fp8:
        edit_config(tmp_path, quantization_config=BLOCK_CONFIG)
        expected |= {*kernels.linear_specs(torch.float16)}
    asked = []
    monkeypatch.setattr(
        kernels, "precompile", lambda specs, arch, _: asked.append(({*specs}, arch))
    )
    code, out, _ = run(capsys, "precompile", tmp_path, "--arch", "sm_90a")
    assert (code, asked) == (0, [(expected, "sm_90a")])
    assert f"{len(expected)} kernels" in out and str(kernels.cache_dir()) in out


@pytest.mark.parametrize(
    ("arch", "switch", "loops"),
    [
        *((arch, "", {loops[0]}) for arch, loops in support.LOOPS.items()),
        ("sm_90a", "portable", {"portable"}),
        ("sm_100f", "blackwell", {"blackwell", "portable"}),
        ("sm_120a", "blackwell", None),
    ],
)
def test_precompile_builds_the_loop_that_will_run(arch, switch, loops, model, monkeypatch, capsys):
    asked = {}
    monkeypatch.setenv(support.SWITCH, switch)
    monkeypatch.setattr(kernels, "precompile", lambda specs, arch, _: asked.update({arch: specs}))
    code, _, err = run(capsys, "precompile", model, "--arch", arch)
    if loops is None:
        assert code == 1 and "MOEFP8_MAIN_LOOP must be portable on sm_120a" in err
    else:
        assert code == 0 and {spec.loop for spec in asked[arch] if hasattr(spec, "loop")} == loops


@pytest.mark.parametrize(
    ("arch", "options", "operands"),
    [
        ("sm_80", [], {"bf16"}),
        ("sm_100a", [], {"bf16"}),
        ("sm_89", [], {"fp8"}),
        ("sm_89", ["--format", "mxfp4"], {"bf16"}),
        ("sm_89", ["--format", "mxfp4", "--precision", "fp8"], {"fp8"}),
    ],
)
def test_precompile_builds_the_cards_own_precision(
    arch, options, operands, model, monkeypatch, capsys
):
    asked = []
    monkeypatch.setattr(kernels, "precompile", lambda specs, *rest: asked.extend(specs))
    assert run(capsys, "precompile", model, "--arch", arch, *options)[0] == 0
    assert {spec.operand for spec in asked if hasattr(spec, "loop")} == operands


@pytest.mark.slow
def test_python_dash_m_runs_the_command_and_returns_its_status():
    command = [sys.executable, "-m", "moefp8", "check", "--tokens", "1"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (1, "moefp8: error: --tokens needs MODEL\n")


@pytest.mark.skipif(torch.cuda.is_available(), reason="the scripts would spend minutes compiling")
@pytest.mark.parametrize(
    ("script", "arguments", "expected"),
    [
        ("examples/generate.py", "--model {model} --max-new-tokens 3", "MiB before"),
        ("examples/fast_generate.py", "--model {model} --max-new-tokens 3", "Compiled: "),
        ("examples/convert.py", "{new} --model {model}", "with 1 FP8 expert layers"),
    ],
)
@pytest.mark.slow
def test_scripts_run(script, arguments, expected, model, tmp_path, monkeypatch, capsys):
    arguments = [word.format(model=model, new=tmp_path / "new") for word in arguments.split()]
    monkeypatch.setattr(sys, "argv", [script, *arguments])
    assert not runpy.run_path(str(ROOT / script))["main"]()
    assert expected in capsys.readouterr().out
