"""No family decodes differently after `optimize`: it gets the steps, or a warning and its own."""

import inspect
import warnings

import pytest
import torch
from decoding import as_on_a_gpu, errors, forced, fused_jobs, in_parts, prompts
from family_census import OLDEST, installed_version
from tiny_families import all_families, family_model

import moefp8
from moefp8.hf.generation import rewrites
from moefp8.hf.generation.rewrites import latent, projections
from moefp8.hf.generation.rewrites.fusing import jobs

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
SPARSE = {"axk2", "deepseek_v32", "glm_moe_dsa", "hy_v4", "hy_v4_vl", "mistral_large4"}
# Jamba fails the trial of a prompt in parts, MiniMax has a cache of its own, and Nemotron-H Omni
# returns every token's logits.
WHOLE_PROMPTS = {"jamba", "minimax", "nemotron_h_omni"}

# Their blocks are more than a router, experts and a shared expert, or keep their own routers.
OTHER_BLOCKS = {"axk1", "dbrx", "ernie4_5_vl_moe", "gemma4", "kolibri1", "llama4", "longcat_flash"}
OTHER_BLOCKS |= {"muse_spark", "phimoe"}


def layers_left_out(model):
    """The decoder's attention layers with three projections and no product for all, or with latents
    that they expand."""
    rewritten = rewrites.rewritten(model).get_decoder()
    for name, module in rewritten.named_modules():
        if all(type(getattr(module, part, None)) is torch.nn.Linear for part in projections.NAMES):
            yield name
        if not isinstance(module, latent.Absorbed) and caches_latents(module):
            yield name


def caches_latents(attention):
    """In the oldest transformers, sparse layers expand them first."""
    if not hasattr(attention, "expand_kv"):
        return False
    code = inspect.getsource(type(attention).forward)
    return code.index(".update(") < code.index("self.expand_kv(")


@pytest.mark.parametrize("family", sorted(set(all_families()) - OTHER_TASKS))
def test_logits_are_the_plain_models(family, monkeypatch):
    # Its experts stay in float32, so that a wrong key in a window cannot pass for FP8's rounding.
    sparse = {"index_topk": 6, "index_n_heads": 16} if family in SPARSE else {}
    model, launches = family_model(family, **sparse).float().eval(), as_on_a_gpu(monkeypatch)
    config = model.config.get_text_config(decoder=True)
    windows = ("sliding_window", "attention_chunk_size")
    for holder in (config, *model.modules()):
        vars(holder).update({name: 6 for name in windows if vars(holder).get(name)})
    options = {"eos_token_id": None, "pad_token_id": 0}
    batches = prompts([11, 3]), prompts([11] + [3] * jobs.TOKENS)  # fused, and not
    expected = [forced(model, inputs, 8, **options) for inputs in batches]
    runs = in_parts(monkeypatch, 8)
    with warnings.catch_warnings(record=True, action="always") as caught:
        got = [forced(moefp8.optimize(model), inputs, 8, **options) for inputs in batches]
    assert all(errors(*both).max() < 1e-4 for both in zip(got, expected, strict=True))
    reasons = [str(w.message) for w in caught if str(w.message).startswith("moefp8")]
    assert len(reasons) == (not launches)
    assert all(OTHER_REASONS.get(family, "because its cache ") in reason for reason in reasons)
    assert not launches or not list(layers_left_out(model))
    assert launches or family not in SPARSE
    assert runs or family in WHOLE_PROMPTS or family in OTHER_REASONS


@pytest.mark.filterwarnings("ignore:moefp8. generate runs without")
@pytest.mark.parametrize(
    "family", sorted(set(all_families()) - OTHER_TASKS - {"jetmoe", "nllb_moe"})
)
def test_blocks_of_fp8_experts_are_fused_and_give_the_plain_logits(family, monkeypatch):
    if installed_version() == "5.17" and family in OLDEST:
        pytest.skip("in transformers 5.17, it keeps its own experts or router")
    model, launches = moefp8.replace_experts(family_model(family).float()), as_on_a_gpu(monkeypatch)
    options = {"eos_token_id": None, "pad_token_id": 0}
    expected = forced(model, prompts([4]), 3, **options)
    # A last bit may change how the experts' input rounds to FP8.
    assert errors(forced(moefp8.optimize(model), prompts([4]), 3, **options), expected).max() < 0.01
    if launches and family not in OTHER_BLOCKS:
        assert "block" in " ".join(fused_jobs(model))
