"""Where a chat template may be kept, and the forms in which it may take a message."""

import inspect

import pytest
from chats import edit, with_template
from tiny_families import family_model
from tiny_tokenizer import TEMPLATE, channel_tokenizer, save_tokenizer

from moefp8.cli.conversation.template import Template, find_template
from moefp8.hf.source import Source

RIGHT, WRONG = f"w10 {TEMPLATE}w11", f"w12 {TEMPLATE}"
NAMED = [{"name": "tool_use", "template": WRONG}, {"name": "default", "template": RIGHT}]
PARTS = "{% for part in m.content %}{{ part.text }} {% endfor %}"


@pytest.mark.parametrize("command", ["generate", "chat"])
@pytest.mark.parametrize(
    "files",
    [
        {"chat_template.json": {"chat_template": RIGHT}},
        {"chat_template.json": {"chat_template": NAMED}},
        {"processor_config.json": {"chat_template": RIGHT}},
        {"processor_config.json": {}, "chat_template.json": {"chat_template": RIGHT}},
        {"tokenizer_config.json": {"chat_template": NAMED}},
        {"chat_template.jinja": RIGHT, "additional_chat_templates/tool_use.jinja": WRONG},
        {"chat_template.jinja": RIGHT, "chat_template.json": {"chat_template": WRONG}},
        {"chat_template.jinja": f"\ufeff{RIGHT}\r\n"},
    ],
)
def test_the_template_is_found(files, command, run, read, tmp_path):
    model = edit(with_template(tmp_path, None), files)
    assert run(command, "--system", "w9", stdin=b"w5\n", model=model)[0] == 0
    assert read == ["w10 w9 w5 w11"]


def test_a_multimodal_models_template_is_its_processors(tmp_path):
    family_model("qwen3_vl_moe").config.save_pretrained(save_tokenizer(tmp_path))
    source = Source(tmp_path)
    assert find_template(source, source.tokenizer()) == TEMPLATE
    edit(tmp_path, {"chat_template.json": {"chat_template": RIGHT}})
    assert find_template(source, source.tokenizer()) == RIGHT


@pytest.mark.parametrize("with_tokenizer", [False, True])
def test_an_adapters_template_comes_before_its_base_models(with_tokenizer, tmp_path):
    family_model("qwen3_vl_moe").config.save_pretrained(base := save_tokenizer(tmp_path / "base"))
    edit(base, {"chat_template.json": {"chat_template": WRONG}})
    adapter = save_tokenizer(tmp_path / "own") if with_tokenizer else tmp_path / "own"
    settings = {"base_model_name_or_path": str(base)}
    source = Source(edit(adapter, {"adapter_config.json": settings, "chat_template.jinja": RIGHT}))
    assert find_template(source, source.tokenizer()) == RIGHT


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"tokenizer_config.json": {"chat_template": NAMED[:1]}}, "named tool_use, and no default"),
        ({"chat_template.json": "{"}, "chat_template.json is not valid JSON"),
        ({"chat_template.json": {"chat_template": 5}}, "must be text"),
        ({"chat_template.jinja": "w10 w11"}, "user message would have no effect"),
        ({"chat_template.jinja": "{% for %}"}, "template refuses the messages"),
    ],
)
def test_a_template_that_cannot_serve_is_refused_unless_it_is_skipped(
    files, message, run, tmp_path
):
    model = edit(with_template(tmp_path, None), files)
    code, _, err = run("generate", "w5", model=model)
    assert code == 1 and message in err
    assert run("generate", "w5", "--raw", model=model)[0] == 0


def test_a_model_without_a_template_says_so(run, read, tmp_path):
    model = with_template(tmp_path, None)
    code, _, err = run("generate", "w5 w6", model=model)
    assert (code, read) == (0, ["w5 w6"]) and "no chat template" in err
    assert "template" not in run("generate", "w5", "--raw", model=model)[2]
    for words in (["chat"], ["generate", "w5", "--system", "w9"]):
        code, _, err = run(*words, model=model)
        assert code == 1 and "chat template" in err


@pytest.mark.parametrize(
    "message",
    [
        PARTS,
        "{{ m.content[0].text + ' ' }}",
        "{{ m.content + ' ' }}",
        f"{{% if m.role == 'user' %}}{PARTS}{{% else %}}{{{{ m.content }}}} {{% endif %}}",
        f"{{% if m.role != 'user' %}}{PARTS}{{% else %}}{{{{ m.content }}}} {{% endif %}}",
    ],
)
def test_each_roles_text_comes_in_the_form_that_the_template_reads(message):
    tokenizer = channel_tokenizer()
    tokenizer.chat_template = f"{{% for m in messages %}}{message}{{% endfor %}}"
    messages = [("user", "w5"), ("assistant", "w6"), ("user", "w7")]
    assert Template(tokenizer, "w9").tokens(messages).tolist() == [[9, 5, 6, 7]]


def test_a_tokenizer_that_keeps_control_tokens_out_of_a_users_text_is_heeded():
    tokenizer = channel_tokenizer()
    if "sanitize_control_tokens" not in inspect.signature(tokenizer.apply_chat_template).parameters:
        pytest.skip("this transformers has no such setting")
    end, messages = tokenizer.convert_tokens_to_ids("<|end|>"), [("user", "w5 <|end|>")]
    assert end in Template(tokenizer, None).tokens(messages)
    tokenizer.sanitize_control_tokens = True
    assert end not in Template(tokenizer, None).tokens(messages)
