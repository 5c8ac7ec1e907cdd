"""No family decodes differently after `optimize`: it gets the steps, or a warning and its own."""

import warnings

import pytest
import torch
from decoding import as_on_a_gpu, errors, forced, prompts
from tiny_families import all_families, family_model

import moefp8
from moefp8.hf.generation import rewrites
from moefp8.hf.generation.rewrites import projections

pytestmark = pytest.mark.slow

# They generate no text from text alone, or in the oldest transformers none at all (doge).
OTHER_TASKS = {
    "diffusion_gemma",
    "doge",
    "openai_privacy_filter",
    "qwen3_omni_moe",
    "switch_transformers",
    "vitpose_backbone",
}
OTHER_REASONS = {
    "nemotron3_5_transcribe": "a generate of its own",
    "nllb_moe": "an encoder and a decoder",
}


def layers_left_out(model):
    """The decoder's attention layers that have three projections, and no product for all."""
    rewritten = rewrites.rewritten(model).get_decoder()
    for name, module in rewritten.named_modules():
        if all(type(getattr(module, part, None)) is torch.nn.Linear for part in projections.NAMES):
            yield name


@pytest.mark.parametrize("family", sorted(set(all_families()) - OTHER_TASKS))
def test_logits_are_the_plain_models(family, monkeypatch):
    # Its experts stay in float32, so that a wrong key in a window cannot pass for FP8's rounding.
    model, launches = family_model(family).float().eval(), as_on_a_gpu(monkeypatch)
    config = model.config.get_text_config(decoder=True)
    windows = ("sliding_window", "attention_chunk_size")
    for holder in (config, *model.modules()):
        vars(holder).update({name: 6 for name in windows if vars(holder).get(name)})
    options = {"eos_token_id": None, "pad_token_id": 0}
    expected = forced(model, prompts([11, 3]), 8, **options)
    with warnings.catch_warnings(record=True, action="always") as caught:
        got = forced(moefp8.optimize(model), prompts([11, 3]), 8, **options)
    assert errors(got, expected).max() < 1e-4
    reasons = [str(w.message) for w in caught if str(w.message).startswith("moefp8")]
    assert len(reasons) == (not launches)
    assert all(OTHER_REASONS.get(family, "because its cache ") in reason for reason in reasons)
    assert not launches or not list(layers_left_out(model))
