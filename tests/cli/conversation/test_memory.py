"""A turn that starts from a cache predicts what reading the whole conversation would."""

import pytest
import torch
from chats import answer, with_template
from decoding import errors, forced, prompts
from tiny_families import all_families, family_model
from tiny_tokenizer import TEMPLATE

import moefp8
from moefp8.cli import answering
from moefp8.cli.conversation.memory import Memory

# moefp8 refuses them, or they do not write text token by token.
OTHERS = {"diffusion_gemma", "doge", "nllb_moe", "openai_privacy_filter"}
OTHERS |= {"switch_transformers", "vitpose_backbone"}
FORGETFUL = {"jamba", "minimax", "unlimited_ocr"}
REWRITING = "{% for m in messages %}{{ m.content if m.role == 'user' else 'w4' }} {% endfor %}"
LONGROPE = {
    "rope_type": "longrope",
    "original_max_position_embeddings": 12,
    "short_factor": [1.0] * 64,
    "long_factor": [8.0] * 64,
}


@pytest.mark.slow
@pytest.mark.parametrize("family", sorted(set(all_families()) - OTHERS))
def test_every_family_goes_on_rightly_or_reads_again(family):
    # Sparse attention must choose, and with few heads it would have ties to break.
    model = family_model(family, index_topk=16, index_n_heads=32).float()
    if family == "qwen3_omni_moe":  # its default config lacks what real ones have
        model = model.thinker
        model.config.vision_start_token_id = 399
    for holder in (model.config.get_text_config(decoder=True), *model.modules()):
        windows = ("sliding_window", "attention_chunk_size")
        vars(holder).update({name: 6 for name in windows if vars(holder).get(name)})
    options = {"eos_token_id": None, "pad_token_id": 0}
    for rewritten in (0, 3):
        memory, first = Memory(model.config), forced(model, prompts([131]), 4, **options)
        memory.keep(first)
        tokens = torch.cat([first.sequences[:, : 135 - rewritten], torch.arange(30, 37)[None]], 1)
        inputs = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
        cache = memory.take(tokens[0])
        got, afresh = (forced(model, inputs, 3, **options, **kept) for kept in (cache, {}))
        assert errors(got, afresh).max() < 1e-4
        assert rewritten or bool(cache) == (family not in FORGETFUL)


@pytest.mark.parametrize("template", [TEMPLATE, REWRITING])
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("jamba", {"num_experts": 4, "attn_layer_period": 2, "attn_layer_offset": 1}),
        ("minimax", {"num_local_experts": 4}),
    ],
)
def test_a_model_that_would_forget_reads_again(family, settings, template, run, read, tmp_path):
    model = with_template(tmp_path, template, family, **settings, num_hidden_layers=2)
    first, second = run("chat", stdin=b"w5 w6\nw7\n", model=model)[1].splitlines()
    whole = f"w5 w6 {first if template == TEMPLATE else 'w4'} w7"
    assert read == ["w5 w6", whole] and second == answer(model, whole)


@pytest.mark.parametrize("template", [TEMPLATE, REWRITING])
@pytest.mark.parametrize(
    "settings",
    [
        {"rope_parameters": LONGROPE},
        {"rope_parameters": {"rope_type": "dynamic", "factor": 8.0}, "max_position_embeddings": 12},
    ],
)
def test_rope_that_follows_the_length_sees_each_turn_afresh(
    settings, template, run, tmp_path, monkeypatch
):
    """The turns end below the length at which it changes, cross it, and start again past it."""
    model, logits = with_template(tmp_path, template, **settings), []

    def load(*args, **options):
        loaded = moefp8.from_pretrained(*args, **options)
        generate = loaded.generate

        def noting(**inputs):
            output = generate(**inputs, output_logits=True)
            logits.append((inputs["input_ids"], output.logits[0]))
            return output

        loaded.generate = noting
        return loaded

    monkeypatch.setattr(answering, "from_pretrained", load)
    lines = b"w5 w6\nw7\n" + b"w8 w9 " * 5 + b"\nw7\n/clear\n" + b"w5 w8 " * 7 + b"\n"
    assert run("chat", "--eager", stdin=lines, model=model)[0] == 0 and len(logits) == 5
    for tokens, got in logits:
        afresh = moefp8.from_pretrained(model, dtype=torch.float32)(tokens).logits[:, -1]
        assert (got - afresh).norm() < 1e-4 * afresh.norm()
