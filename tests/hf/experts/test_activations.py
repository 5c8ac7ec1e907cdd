"""An activation is recognised by its values alone, and only if they are the same everywhere."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers.activations import ACT2FN

from moefp8 import Activation
from moefp8.hf.experts.activations import Gate, recognize


def gated(formula):
    module = nn.Module()
    module._apply_gate = lambda both: formula(*both.chunk(2, -1))
    return Gate(module)


def named(name, has_gate=True):
    module = nn.Module()
    module.act_fn, module.has_gate = ACT2FN[name], has_gate
    return Gate(module)


def clamped(gate, up, limit, alpha=1.0, offset=0.0):
    gate = gate.clamp(max=limit)
    return gate * torch.sigmoid(alpha * gate) * (up.clamp(-limit, limit) + offset)


def soft(x, cap):
    return cap * torch.tanh(x.float() / cap)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("silu", None),
        ("swish", None),
        ("gelu", Activation("gelu")),
        ("gelu_python", Activation("gelu")),
        ("gelu_pytorch_tanh", Activation("gelu_tanh")),
        ("gelu_new", Activation("gelu_tanh")),
        ("gelu_fast", Activation("gelu_tanh")),
        ("quick_gelu", Activation(alpha=1.702)),
        ("relu", Activation("relu")),
        ("relu2", Activation("relu2")),
    ],
)
def test_transformers_functions(name, expected):
    assert recognize(named(name)) == expected


@pytest.mark.parametrize(
    ("name", "function"), [("relu2", "relu2"), ("silu", "silu"), ("gelu_new", "gelu_tanh")]
)
def test_functions_without_a_gate(name, function):
    assert recognize(named(name, has_gate=False)) == Activation(function, gated=False)


@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        (lambda g, u: clamped(g, u, 10), Activation(limit=10.0)),
        (lambda g, u: clamped(g, u, 0.25), Activation(limit=0.25)),
        (lambda g, u: clamped(g, u, 30_000), Activation(limit=30_000.0)),
        (lambda g, u: clamped(g, u, torch.inf), None),
        (
            lambda g, u: clamped(g, u, 7, 1.702, 1),
            Activation(limit=7.0, alpha=1.702, up_offset=1.0),
        ),
        (lambda g, u: F.silu(g) * (u - 0.5), Activation(up_offset=-0.5)),
        (lambda g, u: clamped(g, u, 7, 2, -1), Activation(limit=7.0, alpha=2.0, up_offset=-1.0)),
        (lambda g, u: F.gelu(g.clamp(max=3)) * u.clamp(-3, 3), Activation("gelu", limit=3.0)),
        (
            lambda g, u: F.silu(g).clamp(max=7) * u.clamp(-7, 7),
            Activation(limit=7.0, limit_after=True),
        ),
        (
            lambda g, u: soft(g, 4) * g.float().sigmoid() * soft(u, 25),
            Activation(gate_cap=4.0, up_cap=25.0),
        ),
        (lambda g, u: F.silu(g) * soft(u, 25), Activation(up_cap=25.0)),
    ],
)
def test_constants_are_read_from_the_values(formula, expected):
    assert recognize(gated(formula)) == expected


@pytest.mark.parametrize(
    "own",
    [
        named("mish"),
        named("relu6"),
        named("gelu_10"),
        named("tanh", has_gate=False),
        named("relu6", has_gate=False),
        gated(lambda g, u: F.silu(g) * u * 1.001),
        gated(lambda g, u: F.silu(u) * g),
        gated(lambda g, u: F.silu(g.clamp(max=1e9)) * u),
        gated(lambda g, u: F.silu(g) * u.clamp(min=-30_000)),
        gated(lambda g, u: F.silu(g.clamp(max=7)) * u.clamp(-8, 8)),
        gated(lambda g, u: F.silu(g.clamp(-7, 7)) * u.clamp(-7, 7)),
        gated(lambda g, u: F.silu(g) * u.flip(-1)),
    ],
)
def test_what_no_activation_gives_stays_the_models_own_code(own):
    assert recognize(own) is own


def test_the_default_dtype_changes_nothing():
    """transformers makes the model's type the default while it loads."""
    torch.set_default_dtype(torch.float16)
    try:
        assert recognize(named("silu")) is None
    finally:
        torch.set_default_dtype(torch.float32)
