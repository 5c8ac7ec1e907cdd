"""`moefp8 serve`, as its clients see it. Every server here listens on loopback."""

import argparse
import importlib.util
import json
import pickle
import socket
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import granite_layer
import pytest
import torch
from chats import answer, edit, with_template
from server import started
from tiny_tokenizer import TEMPLATE, channel_tokenizer

from moefp8 import QuantizedExperts, cli
from moefp8.cli import answering, serve

openai = pytest.importorskip("openai")
hooks = pytest.importorskip("moefp8.hf.server")

PROMPT = "w5 w6 w7"


def parsed(*words):
    return cli._parser().parse_args(map(str, words))


def client_of(address):
    return openai.OpenAI(base_url=f"{address}/v1", api_key="none", max_retries=0, timeout=200)


def post(url, body):
    request = urllib.request.Request(url, body.encode(), {"Content-Type": "application/json"})
    try:
        with urllib.request.urlopen(request, timeout=200) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()


def test_it_has_generates_options_for_loading_and_listens_on_loopback():
    answers = argparse.ArgumentParser()
    cli._add_answer_options(answers, 1)
    own = {*vars(answers.parse_args([])), "prompt", "raw", "system", "command"}
    loading = {k: v for k, v in vars(parsed("generate", "M")).items() if k not in own}
    address = {"command": "serve", "host": "127.0.0.1", "port": 8000}
    assert vars(parsed("serve", "M")) == loading | address


def test_the_model_is_loaded_with_them_and_ends_where_generates_does(tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "set_num_threads", lambda count: None)
    ends = {"generation_config.json": {"eos_token_id": 9}}
    folder = edit(with_template(tmp_path), ends | {"tokenizer_config.json": {"eos_token": "w4"}})
    served = serve._Served(parsed("serve", folder, "--format", "nvfp4", "--device", "cpu"))
    model = served.model()
    assert {m.format.name for m in model.modules() if isinstance(m, QuantizedExperts)} == {"nvfp4"}
    for settings in (model.generation_config, served.configs()[1]):
        assert settings.eos_token_id == [9, 4]


def test_the_server_is_told_the_context_that_yarn_gives(tmp_path):
    rope = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e6}
    served = serve._Served(parsed("serve", with_template(tmp_path, rope_parameters=rope)))
    assert served.configs()[0].max_position_embeddings == 4 * 40


def test_the_tokenizer_is_loaded_once_in_each_process(folder, monkeypatch):
    monkeypatch.setattr(torch, "set_num_threads", lambda count: None)
    load = mock.Mock(wraps=answering.load_tokenizer)
    monkeypatch.setattr(answering, "load_tokenizer", load)
    served = serve._Served(parsed("serve", folder, "--device", "cpu"))
    served.configs(), served.model(), served.configs()
    assert load.call_count == 1 and b"okenizer" not in pickle.dumps(served)


def worded(folder, *messages, **options):
    chat = [{"role": role, "content": text} for role, text in messages]
    tokenizer = serve._Served(parsed("serve", folder)).tokenizer
    return tokenizer.apply_chat_template(chat, tokenize=False, **options).split()


def test_a_template_gets_each_message_in_its_form_and_tools_get_their_own(tmp_path):
    parts = "{% for m in messages %}{% for p in m.content %}{{ p.text }} {% endfor %}{% endfor %}"
    edit(
        with_template(tmp_path, parts), {"additional_chat_templates/tool_use.jinja": "w7 " + parts}
    )
    messages = ("developer", "w4"), ("user", "w5"), ("tool", "w6")
    assert worded(tmp_path, *messages) == ["w4", "w5", "w6"]
    assert worded(tmp_path, *messages, tools=[{"name": "f"}]) == ["w7", "w4", "w5", "w6"]


@pytest.mark.parametrize("role", ["system", "developer"])
@pytest.mark.parametrize(
    ("otherwise", "message"), [("", "leaves it out"), ("{{ raise_exception('No') }}", "ges: No")]
)
def test_a_message_that_the_template_cannot_take_is_refused(role, otherwise, message, tmp_path):
    each = f"{{% if m.role == 'user' %}}{{{{ m.content }}}}{{% else %}}{otherwise}{{% endif %}}"
    with_template(tmp_path, f"{{% for m in messages %}}{each}{{% endfor %}}")
    assert worded(tmp_path, ("user", "w5")) == ["w5"]
    with pytest.raises(ValueError, match=message):  # which the server answers with a 400
        worded(tmp_path, (role, "w4"), ("user", "w5"))


@pytest.mark.parametrize(
    ("said", "expected"),
    [
        ("<|channel|>final<|message|>Yes<|return|>", {"content": "Yes"}),
        ("<|channel|>fin", {}),
        ("<|channel|>commentary to=functions.f <|constrain|>json<|message|>{}<|call|>", None),
        (" to=functions.f<|channel|>commentary json<|message|>{}<|call|>", None),
    ],
)
def test_gpt_oss_reasoning_is_kept_apart_from_its_answer(said, expected, folder, monkeypatch):
    monkeypatch.setattr(answering, "load_tokenizer", lambda args: channel_tokenizer())
    tokenizer, start = serve._Served(parsed("serve", folder)).tokenizer, "<|start|>assistant"
    said = f"<|channel|>analysis<|message|>Hm<|end|>{start}{said}"
    if expected is None:
        expected = {"tool_calls": [{"function": {"name": "f", "arguments": {}}}]}
    assert tokenizer.parse_response(said, prefix=start) == {"reasoning_content": "Hm"} | expected


def test_a_prompt_is_read_as_if_it_were_the_first_or_else_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "set_num_threads", lambda count: None)
    rope = {"rope_type": "dynamic", "factor": 8.0}
    with_template(tmp_path, rope_parameters=rope, max_position_embeddings=12)
    served = serve._Served(parsed("serve", tmp_path, "--device", "cpu"))
    model, logits = served.model(), []
    model.lm_head.register_forward_hook(lambda module, args, output: logits.append(output))
    seen = []
    for length in (14, 60, 14):
        model.generate(served.tokenizer, input_ids=torch.arange(length)[None], max_new_tokens=1)
        seen.append(logits[-1])
    assert torch.equal(seen[0], seen[2])
    for length, message in ((0, "is empty"), (96, "the model takes 96")):
        with pytest.raises(ValueError, match=message):
            model.generate(served.tokenizer, input_ids=torch.arange(length)[None])


def test_an_older_server_sends_a_batch_of_tokens_as_one_event():
    if not hasattr(hooks.utils, "DirectStreamer"):
        pytest.skip("this transformers' server joins them itself")
    loop = mock.Mock()
    streamer = hooks.utils.DirectStreamer(channel_tokenizer().backend_tokenizer, loop, mock.Mock())
    with hooks._joining_text():
        for tokens in ([[1]], [5, 6, 7], [], [8]):
            streamer.put(torch.tensor(tokens))
    assert [call.args[1] for call in loop.call_soon_threadsafe.mock_calls] == ["w5 w6 w7", " w8"]


def test_what_it_must_refuse_it_does_before_loading(folder, tmp_path, capsys, monkeypatch):
    def error(*words):
        assert cli.main(["serve", *map(str, words)]) == 1
        return capsys.readouterr().err

    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "already in use" in error(folder, "--port", taken.getsockname()[1])
    assert "config.json" in error(tmp_path, "--port", 0)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: name != "uvicorn")
    assert "needs uvicorn: install the extra, moefp8[serve]" in error(folder, "--port", 0)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    torch.manual_seed(0)
    folder = with_template(tmp_path_factory.mktemp("served"), max_position_embeddings=10**6)
    with started(folder, "--device", "cpu", "--dtype", "float32") as address:
        yield folder, address()


def ask(tiny, prompt=PROMPT, **options):
    request = {"model": str(tiny[0]), "messages": [{"role": "user", "content": prompt}]}
    request |= {"max_tokens": 4, "temperature": 0} | options
    result = client_of(tiny[1]).chat.completions.create(**request)
    return result if options.get("stream") else result.choices[0].message.content


@pytest.mark.slow
def test_eight_clients_at_once_each_get_generates_answer(tiny):
    assert tiny[1].startswith("http://127.0.0.1:")
    prompts = [f"w5 w{10 + i}" for i in range(8)]
    with ThreadPoolExecutor(8) as clients:
        got = list(clients.map(lambda prompt: ask(tiny, prompt), prompts))
    assert got == [answer(tiny[0], prompt) for prompt in prompts] and len(set(got)) > 1


@pytest.mark.slow
def test_a_temperature_samples_and_a_seed_repeats_it(tiny):
    first, again, other = (ask(tiny, temperature=1.5, seed=seed) for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.slow
def test_a_client_that_hangs_up_frees_the_model(tiny):
    with ask(tiny, stream=True, max_tokens=10**6 - 10) as stream:  # which would take hours
        assert any(chunk.choices[0].delta.content for chunk in stream)
    start = time.monotonic()
    assert ask(tiny) == answer(tiny[0], PROMPT) and time.monotonic() - start < 60


@pytest.mark.slow
def test_bad_requests_are_refused_and_leave_it_serving(tiny):
    picture = {"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}
    for options, message in [
        ({"model": "another"}, "pinned to"),
        ({"prompt": [picture]}, "takes text, got image_url"),
        ({"messages": [{"content": PROMPT}]}, "needs a role"),
    ]:
        with pytest.raises(openai.BadRequestError) as refusal:
            ask(tiny, **options)
        assert message in refusal.value.body["detail"]
    with pytest.raises(openai.APIStatusError):
        ask(tiny, max_tokens=-1)
    assert post(f"{tiny[1]}/v1/chat/completions", "{")[0] == 422
    assert '"error"' in post(f"{tiny[1]}/load_model", json.dumps({"model": "another"}))[1]
    assert ask(tiny) == answer(tiny[0], PROMPT)


@pytest.mark.slow
def test_no_setting_makes_probabilities_that_are_not_finite(tiny):
    for options, message in [
        ({"temperature": -1}, "temperature must be"),
        ({"temperature": 1e300}, "temperature must be"),
        ({"frequency_penalty": 1e300}, "frequency_penalty"),
        ({"logit_bias": {"52": 1e300}}, "logit_bias must be"),
        ({"logit_bias": {"52": "high"}}, "logit_bias must be"),
    ]:
        with pytest.raises(openai.BadRequestError) as refusal:
            ask(tiny, **{"temperature": 1} | options)
        assert message in refusal.value.body["detail"]
    assert ask(tiny, temperature=1e-50) == ask(tiny, logit_bias={}) == answer(tiny[0], PROMPT)
    assert ask(tiny, logit_bias={"52": 100}).split() == ["w52"] * 4


@pytest.fixture(scope="module")
def particular(tmp_path_factory):
    """Its checkpoint says much about conversations, in the less usual places."""
    torch.manual_seed(0)
    folder = with_template(tmp_path_factory.mktemp("particular"), None)
    ends = {"eos_token_id": 50, "stop_strings": [" w51 w51"], "temperature": 0.0}
    edit(
        folder, {"chat_template.json": {"chat_template": TEMPLATE}, "generation_config.json": ends}
    )
    with started(folder, "--device", "cpu", "--dtype", "float32") as address:
        yield folder, address()


def finished(served, stream, **options):
    """The text, and why it ended."""
    request = {"model": str(served[0]), "messages": [{"role": "user", "content": PROMPT}]}
    result = client_of(served[1]).chat.completions.create(**request, **options, stream=stream)
    if not stream:
        return result.choices[0].message.content, result.choices[0].finish_reason
    choices = [choice for chunk in result for choice in chunk.choices]
    return "".join(choice.delta.content or "" for choice in choices), choices[-1].finish_reason


@pytest.mark.slow
@pytest.mark.parametrize("stream", [False, True])
def test_an_answer_ends_where_the_checkpoint_or_the_request_says(particular, stream):
    def ended(**options):
        return finished(particular, stream, max_tokens=4, **options)

    assert ended(stop=[]) == (whole := answer(particular[0], PROMPT, stop_strings=None), "length")
    assert ended(stop=(stop := " " + whole.split()[-1])) == (whole[: whole.index(stop)], "stop")
    assert ended(logit_bias={"50": 100.0}) == ("", "stop")
    assert ended(logit_bias={"51": 100.0}, stop="w9") == ("w51", "stop")


@pytest.mark.slow
@pytest.mark.parametrize("stream", [False, True])
def test_an_answer_is_cut_at_the_end_of_the_context_and_says_so(particular, stream):
    if not hasattr(hooks.model_manager, "EngineClient"):
        pytest.skip("this transformers' server knows no context")
    text, reason = finished(particular, stream, logit_bias={"52": 100.0})
    assert (text.split(), reason) == (["w52"] * (40 - 3), "length")


@pytest.mark.slow
def test_granite_answers_rightly_streamed_and_not(device):
    name = granite_layer.whole_model()
    question = "What is the capital of France? Answer in one sentence."
    request = {"model": name, "messages": [{"role": "user", "content": question}], "temperature": 0}
    with started(name, "--device", device) as address:
        chats = client_of(address()).chat.completions
        (whole,) = chats.create(**request, max_tokens=32).choices
        chunks = chats.create(**request, max_tokens=32, stream=True)
        pieces = [choice.delta.content or "" for chunk in chunks for choice in chunk.choices]
    assert "Paris" in whole.message.content and whole.finish_reason == "stop"
    assert "".join(pieces) == whole.message.content
