"""Each Activation, bias and norm, fused, against its formula."""

import copy
import dataclasses

import formulas
import pytest
import torch
from formulas import assert_layer_close, assert_right
from helpers import (
    ACTIVATIONS,
    EXTRAS,
    FLOATS,
    FP8,
    LAYOUTS,
    form_options,
    laid_out,
    random_batch,
    random_experts,
    random_fp4_experts,
    same_bits,
)

from moefp8 import Activation, FP8Experts, FP8MoE, Router
from moefp8.layers import unfused

SIZES = 3, 160, 128


@pytest.fixture(params=[random_experts, random_fp4_experts], ids=["fp8", "mxfp4"])
def make(request, device, monkeypatch):
    monkeypatch.setattr(unfused, "contiguous", None)

    def make(activation=None, extras=(), dtype=torch.bfloat16):
        options = form_options(activation, extras, *SIZES, device, dtype)
        return request.param(*SIZES, device, batch_invariant=True, **options)

    return make


@pytest.mark.parametrize("extras", [(), EXTRAS[:2]], ids=["bare", "biased"])
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_every_activation_is_right_with_the_same_bits_in_every_batch(make, device, name, extras):
    layer = make(ACTIVATIONS[name], extras)
    batch = random_batch(layer, 20 if device == "cpu" else 3000, dtype=torch.float32)
    whole = assert_right(layer, *batch)
    for part in (slice(1), slice(3, 14), slice(5, 50), slice(9, 400)):
        assert layer.fused and same_bits(layer(*(t[part] for t in batch)), whole[part])


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("extras", [*([e] for e in EXTRAS), EXTRAS[:3]], ids="+".join)
def test_biases_and_norms_of_any_type(make, device, extras, dtype):
    layer = make(None, extras, dtype)
    x, ids, gates = random_batch(layer, 20 if device == "cpu" else 700, 3)
    whole = assert_right(layer, x, ids.long(), gates)
    assert same_bits(layer(x[:1], ids[:1], gates[:1]), whole[:1])


DROPPED = [
    ("clamped", {"limit": None}),
    ("clamped after", {"limit_after": False}),
    ("gpt-oss", {"alpha": 1.0}),
    ("gpt-oss", {"up_offset": 0.0}),
    ("capped", {"gate_cap": None}),
    ("capped", {"up_cap": None}),
    ("ungated gelu", {"limit": None}),
]


@pytest.mark.parametrize("tokens", [1, 40])
@pytest.mark.parametrize(
    "fault", [*DROPPED, "gate_up_proj_bias", "down_proj_bias", "norm_weight"], ids=str
)
def test_a_dropped_clamp_or_bias_is_noticed(device, fault, tokens):
    name, extras = ("gpt-oss", EXTRAS[:3]) if isinstance(fault, str) else (fault[0], ())
    options = form_options(ACTIVATIONS[name], extras, *SIZES, device)
    layer = random_experts(*SIZES, device, **options)
    faulty, (x, ids, gates) = copy.deepcopy(layer), random_batch(layer, tokens)
    if isinstance(fault, str):
        setattr(faulty, fault, None)
    else:
        faulty.activation = dataclasses.replace(layer.activation, **fault[1])
    x = torch.randn_like(x)
    expected = formulas.experts(layer, x, ids, gates)
    assert_layer_close(layer(x, ids, gates), expected)
    with pytest.raises(AssertionError):
        assert_layer_close(faulty(x, ids, gates), expected)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_the_function_itself_over_a_wide_range(device, name):
    """With one channel, FP8 keeps every value, and only the BF16 result is rounded."""
    form, one = ACTIVATIONS[name], torch.ones(1, 1, 1, device=device)
    rows = one.expand(1, 1 + form.gated, 1)
    layer = FP8Experts(
        rows.to(FP8), rows.clone(), one.to(FP8), one, activation=form, precision="fp8"
    )
    x = torch.cat((torch.linspace(-9, 9, 181), torch.tensor([-1e4, -60, 60, 1e4])))[:, None]
    y = layer(x.to(device), torch.zeros_like(x).int().to(device), torch.ones_like(x).to(device))
    # Far below zero, a sigmoid from the hardware's tanh is right to 2^-12, not relatively.
    expected, slack = formulas.activation(form, x.double(), x.double()), 3e-4 * x.square()
    assert ((y.cpu() - expected).abs() <= 5e-3 * expected.abs() + slack + 1e-6).all()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_biases_and_norms_with_any_strides(device, layout):
    options = form_options(ACTIVATIONS["gpt-oss"], EXTRAS[:3], *SIZES, device)
    layer = random_experts(*SIZES, device, **options)
    batch = random_batch(layer, 5)
    expected = layer(*batch)
    for small in (layer.gate_up_proj_bias, layer.down_proj_bias, layer.norm_weight):
        small.data = laid_out(small.data, layout)
    assert same_bits(layer(*batch), expected)


@pytest.mark.parametrize("name", ["gpt-oss", "clamped after", "capped", "ungated relu2"])
def test_every_setting_survives_compiling_and_folding_the_router(make, device, name):
    layer = make(ACTIVATIONS[name], (*EXTRAS[:2], EXTRAS[2 + len(name) % 2]))
    moe = FP8MoE(Router(torch.randn(SIZES[:2], device=device), 2), layer)
    x = random_batch(layer, 3)[0]
    routing = moe.router(x)
    expected, out = layer(x, *routing), torch.empty_like(x)
    torch.compiler.reset()
    options = {"backend": "eager", "fullgraph": True}
    torch.compile(layer, **options)(x, *routing, out=out)
    assert all(same_bits(y, expected) for y in (out, moe(x), torch.compile(moe, **options)(x)))


def test_any_other_callable_runs_unfused(device):
    class Negated(Activation):
        def __call__(self, gate, up):
            return -super().__call__(gate, up)

    options = form_options(ACTIVATIONS["ungated silu"], EXTRAS[:1], *SIZES, device)
    layer = random_experts(*SIZES, device, **options)
    batch = random_batch(layer, 9)
    expected = formulas.experts(layer, *batch)
    layer.activation = Negated(gated=False)
    assert not layer.fused
    assert_layer_close(-layer(*batch), expected)


def test_weights_must_have_the_activations_rows():
    layer = random_experts(*SIZES)
    batch, layer.activation = random_batch(layer, 2), ACTIVATIONS["ungated silu"]
    with pytest.raises(ValueError, match=r"gate_up must have shape \[3, 128, 160\]"):
        layer(*batch)


@pytest.mark.parametrize("name", ["gate_up_proj_bias", "down_proj_bias", "norm_weight"])
def test_a_vector_that_is_assigned_later_is_checked(device, name):
    layer = random_experts(3, 128, 64, device)
    for shape, place, message in ((3, 1), device, "have shape"), ((3, 128), "meta", "be on"):
        setattr(layer, name, torch.nn.Parameter(torch.ones(shape, device=place), False))
        with pytest.raises(ValueError, match=f"{name.replace('_proj', '')} must {message}"):
            layer(*random_batch(layer, 2))


def test_an_activations_own_parameter_gets_an_error_and_no_gradient(device):
    class Learnt(torch.nn.PReLU):
        def forward(self, gate, up):
            return super().forward(gate) * up

    layer = random_experts(3, 128, 64, device, activation=Learnt(device=device))
    with pytest.raises(RuntimeError, match="inference only"):
        layer(*random_batch(layer, 2)).sum().backward()
