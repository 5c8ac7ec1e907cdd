"""A rewrite takes a module's place only where it gives that module's own results."""

import weakref

import pytest
import torch
from decoding import as_on_a_gpu, assert_same_logits, forced, pair, prompts, small_model
from torch import nn

from moefp8.hf.generation import decoder, replica, rewrites
from moefp8.hf.generation.rewrites.fusing import jobs

pytestmark = pytest.mark.filterwarnings("error:moefp8")


@pytest.fixture
def launches(monkeypatch):
    monkeypatch.setattr(jobs, "TOKENS", 0)  # fused layers need no joined weights
    return as_on_a_gpu(monkeypatch)


def attentions(model):
    return [layer.self_attn for layer in model.model.layers if hasattr(layer, "self_attn")]


def joined(model):
    return [hasattr(each.q_proj, "product") for each in attentions(rewrites.rewritten(model))]


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe", "qwen3_next", "gpt_oss", "granitemoe"])
def test_projections_pass_their_trial_in_bf16(family, device):
    assert set(joined(small_model(family, device, torch.bfloat16))) == {True}


def test_projections_move_once_and_share_a_product(launches):
    fast = pair()[0]
    attention, places = attentions(fast)[0], []
    for attention.scaling in (1.0, 2.0):
        forced(fast, prompts([4]), 2)
        (step,) = decoder.of(fast).idle.values()
        whole = step.replica.model.layers[0].forward.args[0].self_attn.v_proj.product.weight
        assert attention.v_proj.weight[-1].data_ptr() == whole[-1].data_ptr()
        places.append(whole.data_ptr())
    assert places[0] == places[1]


def test_the_joined_weights_go_with_their_parts():
    model = small_model("qwen3_moe")
    whole = weakref.ref(attentions(rewrites.rewritten(model))[0].q_proj.product.weight)
    assert whole() is not None
    model.half()
    assert whole() is None


def test_a_weight_that_two_layers_share_is_followed_in_both(launches):
    models = pair()
    for model in models:
        first, second = attentions(model)
        second.k_proj.weight = first.k_proj.weight
        forced(model, prompts([5]), 2)
        first.k_proj.weight.data.mul_(-2)
    assert_same_logits(*(forced(model, prompts([5]), 4) for model in models))
    assert joined(models[0]) == [True, False]


def writes_to_its_input(self, hidden_states, *args, **kwargs):
    """Between its first projection and the others."""
    hidden_states = hidden_states.clone()
    self.q_proj(hidden_states)
    return super(type(self), self).forward(hidden_states.mul_(2), *args, **kwargs)


def reads_a_projection(self, *args, **kwargs):
    assert self.k_proj.in_features
    return super(type(self), self).forward(*args, **kwargs)


@pytest.mark.parametrize("forward", [writes_to_its_input, reads_a_projection])
def test_a_layer_that_fails_the_trial_keeps_its_own_code_in_the_steps(forward, launches):
    models = pair()
    for model in models:
        attention = attentions(model)[0]
        attention.__class__ = type("Unusual", (type(attention),), {"forward": forward})
    assert_same_logits(*(forced(model, prompts([5, 3]), 4) for model in models))
    assert launches and joined(models[0]) == [False, True]


class StandIn(nn.Module):
    def __init__(self, inner, how):
        super().__init__()
        self.inner, self.how = inner, how

    def forward(self, *args, **kwargs):
        return self.how(self.inner, *args, **kwargs)


def faithful(inner, *args, **kwargs):
    return inner(*args, **kwargs)


def scaled(inner, *args, **kwargs):
    return inner(*args, **kwargs) * 1.1


def widened(inner, *args, **kwargs):
    return inner(*args, **kwargs).float()


def not_finite(inner, *args, **kwargs):
    return inner(*args, **kwargs) * torch.nan


def adds_too_little(layer, x, *args, **kwargs):
    return x + (layer(x, *args, **kwargs) - x) * 0.8


def spoils_the_cache(attention, *args, **kwargs):
    """Its own result is right, and the next step's is not."""
    result = attention(*args, **kwargs)
    cache = next(value for value in kwargs.values() if hasattr(value, "layers"))
    layer = cache.layers[attention.layer_idx]
    layer.values[layer.rows, :, layer.span.slots] = 0
    return result


def rewrite_of(kind, how):
    return lambda module: StandIn(module, how) if type(module).__name__.endswith(kind) else None


def stand_ins(model):
    return sum(isinstance(module, StandIn) for module in rewrites.rewritten(model).modules())


@pytest.mark.parametrize(
    ("kind", "fault"),
    [
        ("MoeBlock", scaled),
        ("MoeBlock", widened),
        ("MoeBlock", not_finite),
        ("DecoderLayer", adds_too_little),
        ("Attention", spoils_the_cache),
    ],
)
def test_a_planted_fault_fails_the_trial(kind, fault, monkeypatch):
    model = small_model("qwen3_moe", dtype=torch.bfloat16)
    model.model.embed_tokens.weight.data.mul_(30)  # so that a layer adds little to its input
    for how, expected in ((faithful, 2), (fault, 0)):
        monkeypatch.setattr(rewrites, "REWRITES", [rewrite_of(kind, how)])
        assert stand_ins(model) == expected


@pytest.mark.parametrize(
    ("part", "expected"), [(None, 2), ("mlp", 2), ("post_attention_layernorm", 0)]
)
def test_an_untried_child_does_not_run_but_its_input_is_checked(part, expected, monkeypatch):
    def rewrite(module):
        if type(module).__name__.endswith("DecoderLayer"):
            wrong = {part: StandIn(getattr(module, part), scaled)} if part else {}
            layer = replica.shallow_copy(module, **wrong)
            layer.untried = ("mlp",)
            return layer

    monkeypatch.setattr(rewrites, "REWRITES", [rewrite])
    layers = rewrites.rewritten(small_model("qwen3_moe")).model.layers
    assert sum(hasattr(layer, "untried") for layer in layers) == expected


def test_a_module_that_no_step_calls_is_not_rewritten(monkeypatch):
    model = small_model("qwen3_moe")
    model.model.spare = nn.Identity()
    monkeypatch.setattr(rewrites, "REWRITES", [rewrite_of("Identity", faithful)])
    assert stand_ins(model) == 0


def test_rewrites_of_a_part_and_of_a_whole_layer_run_together_in_the_steps(launches, monkeypatch):
    layers = []

    def forward(layer, args, kwargs):
        layers.extend([layer] if isinstance(layer, StandIn) else [])
        return replica.forward(layer, args, kwargs)

    more = [rewrite_of(kind, faithful) for kind in ("Attention", "MoeBlock", "DecoderLayer")]
    monkeypatch.setattr(rewrites, "REWRITES", [*rewrites.REWRITES, *more])
    monkeypatch.setattr(replica, "compiled_forward", lambda one_token: forward)
    fast, plain = pair()
    assert_same_logits(*(forced(model, prompts([5, 3]), 4) for model in (fast, plain)))
    assert len(set(layers)) == 2
    for layer in layers:
        assert layer.inner.self_attn.inner.q_proj.product and isinstance(layer.inner.mlp, StandIn)
    assert list(map(type, fast.modules())) == list(map(type, plain.modules()))
