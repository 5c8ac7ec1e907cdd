"""Small models of the families that `optimize` is tested on, and ways to watch them generate."""

import copy

import torch
from tiny_models import DEEPSEEK, LATENT_ATTENTION, tiny_model
from transformers.modeling_layers import GradientCheckpointingLayer
from variants import LOOP

import moefp8
from moefp8.hf import compat
from moefp8.hf.generation import decoder, replica, rewrites
from moefp8.hf.generation.cache import whole
from moefp8.hf.generation.prompts import passes, trial
from moefp8.hf.generation.rewrites import fusing
from moefp8.hf.generation.step import CACHE_NAMES, Step

LATENT = DEEPSEEK | LATENT_ATTENTION
# With few heads, many keys would tie at a score of zero.
SPARSE = LATENT | {"index_topk": 8, "index_n_heads": 16, "index_head_dim": 128}
FAMILIES = {
    "mixtral": {"num_key_value_heads": 1},
    "deepseek_v2": {"q_lora_rank": None, "v_head_dim": 32},
    "glm4_moe_lite": LATENT | {"qk_nope_head_dim": 96, "v_head_dim": 128},
    "deepseek_v32": SPARSE,
    "glm_moe_dsa": SPARSE | {"indexer_types": ["full", "shared"]},
    "deepseek_v3": {},
    "qwen3_moe": {"num_attention_heads": 8},
    "qwen3_next": {},
    "gpt_oss": {"sliding_window": 12, "num_attention_heads": 4},
    "granitemoe": {"embedding_multiplier": 2.0, "logits_scaling": 3.0},
}


def small_model(family, device="cpu", dtype=torch.float32, **changes):
    model = tiny_model(family, device, **FAMILIES.get(family, {}) | changes)
    return moefp8.replace_experts(model if dtype == torch.bfloat16 else model.to(dtype))


def prompts(lengths, device="cpu"):
    """Arguments for `generate`, padded on the left. A row's tokens depend only on its length."""
    places = torch.arange(max(lengths)) - (max(lengths) - torch.tensor(lengths))[:, None]
    tokens = 3 + (places * places + torch.tensor(lengths)[:, None]) % 89
    mask = (places >= 0).long()
    return {"input_ids": (tokens * mask).to(device), "attention_mask": mask.to(device)}


def forced(model, inputs, steps, **options):
    """Generate with every token given, so that a near tie cannot fork two texts."""

    def force(tokens, scores):
        chosen = 3 + (tokens[:, -1:] * 7 + tokens[:, -2:][:, :1] + 1) % 89
        return torch.full_like(scores, -torch.inf).scatter(1, chosen, 0.0)

    return model.generate(
        **inputs,
        max_new_tokens=steps,
        logits_processor=[force],
        output_logits=True,
        return_dict_in_generate=True,
        **options,
    )


def cache_of(output):
    """As an argument for the next call."""
    return next({name: output[name]} for name in CACHE_NAMES if name in output)


def errors(got, expected):
    """The relative error of each step's logits for each row, [steps, rows]."""
    got, expected = torch.stack(got.logits), torch.stack(expected.logits)
    return (got - expected).norm(dim=-1) / expected.norm(dim=-1)


def count_launches(monkeypatch):
    """A list that gains the key of each decoding step that is launched from now on."""
    launches, launch = [], Step.launch

    def counted(step, tokens):
        launches.append(step.key)
        launch(step, tokens)

    monkeypatch.setattr(Step, "launch", counted)
    return launches


def as_on_a_gpu(monkeypatch):
    """Take the way of a GPU, with caches that grow every 16 tokens and layers left uncompiled."""
    monkeypatch.setattr(decoder, "on_gpu", lambda model: True)
    monkeypatch.setattr(whole, "_SMALLEST", 16)
    monkeypatch.setattr(replica, "compiled_forward", lambda one_token: replica.forward)
    return count_launches(monkeypatch)


def with_fp8_projections(model):
    """As in DeepSeek's own checkpoints."""
    for layer in model.model.layers:
        for name, linear in layer.self_attn.named_children():
            if isinstance(linear, torch.nn.Linear):
                setattr(layer.self_attn, name, moefp8.FP8Linear.from_float(linear.weight).eval())
    return model


def in_parts(monkeypatch, tokens):
    """Make prompts run `tokens` at a time, over all rows. The list gains (attention, passes)."""
    monkeypatch.setattr(passes, "TOKENS", tokens)
    monkeypatch.setattr(passes, "_LEAST", 2)
    runs, run = [], passes.Prompt.run

    def counted(prompt, model, length):
        if (prompt.rows, prompt.new) != (trial.ROWS, trial.TOKENS):
            count = len(range(0, prompt.new - 1, length))
            runs.append((compat.attention_implementation(model.config), count))
        return run(prompt, model, length)

    monkeypatch.setattr(passes.Prompt, "run", counted)
    return runs


def pair(family="qwen3_moe", **changes):
    plain = small_model(family, **changes)
    return moefp8.optimize(copy.deepcopy(plain)), plain


def assert_same_logits(got, expected):
    """Now and then, a last bit changes how the experts' input rounds to FP8."""
    assert torch.equal(got.sequences, expected.sequences)
    found = errors(got, expected)
    assert found.quantile(0.7) < 1e-4 and found.max() < 0.01


def fuses(device):
    """Only Hopper's loop has the jobs' kernel. On a CPU the twins stand for it."""
    return device == "cpu" or LOOP == "hopper"


def fused_jobs(model):
    """For each decoder layer, its jobs as words: "norm-3", "1+", "norm-block(Shared)+" or "mlp".

    A number counts products, and + is the residual.
    """

    def word(taker):
        kind, parts = type(taker.job).__name__, taker.job[0]
        name = {"FeedForward": "mlp", "Mixture": "block"}.get(kind, str(len(parts)))
        if kind == "Mixture" and parts.shared is not None:
            name += f"({type(parts.shared).__name__})"
        return "norm-" * (taker.job.norm is not None) + name + "+" * (taker.residual is not None)

    moefp8.replace_routers(model, strict=False)
    tree = fusing.fused(model, rewrites.rewritten(model))
    layers = [tree.get_submodule(name) for name, m in model.named_modules() if _is_layer(m)]
    return [" ".join(sorted(map(word, _takers(layer)))) for layer in layers]


def _takers(layer):
    roles = [getattr(module, "fused_role", None) for module in layer.modules()]
    return [own for role in roles if getattr(own := getattr(role, "inner", role), "job", None)]


def _is_layer(module):
    return isinstance(module, GradientCheckpointingLayer)
