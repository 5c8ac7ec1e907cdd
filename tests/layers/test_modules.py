"""The modules as parts of a PyTorch program: casts, copies, state and gradients."""

import copy
import io
import pickle

import formulas
import pytest
import torch
from helpers import (
    FLOATS,
    FP8,
    LAYOUTS,
    laid_out,
    random_activations,
    random_batch,
    random_experts,
    random_tokens,
    random_weights,
    row_error,
    same_bits,
    unfused_options,
)
from torch import nn

from moefp8 import FP8Experts, FP8Linear, FP8MoE, Router, gemm, kernels, quantize, route


def make_moe(device, hidden=200, **options):
    """With H = 200 the kernels need padded weights."""
    weight, bias = torch.randn(4, hidden, device=device).bfloat16(), torch.rand(4, device=device)
    shared = FP8Linear.from_float(torch.randn(hidden, hidden, device=device) / 20)
    experts = random_experts(4, hidden, 136, device, **options)
    return FP8MoE(Router(weight / 20, 2, scoring="sigmoid", bias=bias), experts, shared)


def exact_state(moe):
    return {name: t for name, t in moe.state_dict().items() if name != "router.weight"}


def assert_same_state(moe, expected):
    state = exact_state(moe)
    assert list(state) == list(expected)
    assert all(same_bits(state[name], t) for name, t in expected.items())
    padded_once = [t for t in moe.parameters() if t.dtype == FP8 and t.is_cuda]
    assert all(kernels.addressable(t) is t for t in padded_once)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("lead", [(), (0,), (5,), (2, 70)])
def test_linear(device, dtype, lead):
    weight, bias = random_weights(576, 200, device=device), torch.randn(576, device=device)
    x = torch.randn(*lead, 200, device=device).to(dtype)
    y = FP8Linear(*weight, bias)(x)
    assert y.dtype == dtype
    assert row_error(y, formulas.rounded(x) @ formulas.weight_values(*weight).T + bias) < 8e-3


@pytest.mark.parametrize("layout", LAYOUTS)
def test_linear_from_float_is_near_the_float_layer(device, layout):
    dense = nn.Linear(300, 131, device=device).requires_grad_(False)
    x = torch.randn(9, 300, device=device)
    layer = FP8Linear.from_float(laid_out(dense.weight, layout), dense.bias)
    assert row_error(layer(laid_out(x, layout)), dense(x)) < 0.06


@pytest.mark.parametrize("lead", [(), (0,), (2, 9)])
def test_moe_routes_and_adds_the_shared_module(device, lead):
    moe = make_moe(device)
    x = torch.randn(*lead, 200, device=device)
    logits = x @ moe.router.weight.float().T
    routed = formulas.experts(
        moe.experts, x, *route(logits, 2, scoring="sigmoid", bias=moe.router.bias)
    )
    formulas.assert_layer_close(FP8MoE(moe.router, moe.experts)(x), routed)
    formulas.assert_layer_close(moe(x), routed + moe.shared(x))


def test_from_fp8_keeps_the_tensors_and_sees_updates(device):
    tensors = [t.detach() for t in random_experts(3, 256, 128, device).parameters()]
    layer = FP8Experts.from_fp8(*tensors)
    names = ["gate_up_proj", "gate_up_proj_scale_inv", "down_proj", "down_proj_scale_inv"]
    assert list(layer.state_dict()) == names
    assert [t.data_ptr() for t in layer.parameters()] == [t.data_ptr() for t in tensors]
    batch = random_batch(layer, 5)
    before = layer(*batch)
    tensors[3].mul_(2)
    assert torch.equal(layer(*batch), 2 * before)


@pytest.mark.parametrize(
    "cast",
    [
        lambda m: m.half(),
        lambda m: m.bfloat16(),
        lambda m: m.float(),
        lambda m: m.to(torch.float16),
        lambda m: m.type(torch.float16),
        lambda m: m.to("cpu", torch.bfloat16).to(m.home),
    ],
    ids=["half", "bfloat16", "float", "to", "type", "round_trip"],
)
def test_casts_leave_weights_and_scales_alone(device, cast):
    moe = make_moe(device)
    moe.home = device
    state, batch = copy.deepcopy(exact_state(moe)), random_batch(moe.experts, 5)
    expected = moe.experts(*batch)
    assert_same_state(cast(moe), state)
    assert same_bits(moe.experts(*batch), expected)


@pytest.mark.parametrize("name", FP8Experts.exact)
def test_a_weight_cast_behind_the_modules_back_is_refused(device, name):
    layer = random_experts(2, 128, 128, device)
    batch, parameter = random_batch(layer, 3), getattr(layer, name)
    parameter.data = parameter.data.bfloat16()
    with pytest.raises(TypeError, match=r"must have dtype .* got torch\.bfloat16"):
        layer(*batch)


def saved_and_loaded(module):
    file = io.BytesIO()
    torch.save(module, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), saved_and_loaded]
)
@pytest.mark.parametrize("unfused", [False, True])
def test_copies_are_equal_and_apart(device, duplicate, unfused):
    options = unfused_options(4, 200, 136, device) if unfused else {}
    moe, x = make_moe(device, batch_invariant=True, **options), random_tokens(5, 200, device)
    expected, twin = moe(x), duplicate(moe)
    assert_same_state(twin, exact_state(moe))
    assert twin.experts.batch_invariant
    moe.experts.down_proj.view(torch.uint8).zero_()
    assert same_bits(twin(x), expected)
    assert not same_bits(moe(x), expected)


@pytest.mark.parametrize("assign", [False, True])
def test_load_state_dict(device, assign):
    source, target = make_moe(device), make_moe(device).to("meta")
    if not assign:
        target.to_empty(device=device)
    packed = {name: t.contiguous() for name, t in source.state_dict().items()}
    target.load_state_dict(packed, assign=assign)
    assert_same_state(target, exact_state(source))
    x = random_tokens(5, 200, device)
    assert same_bits(target(x), source(x))


@pytest.mark.parametrize("assign", [False, True])
def test_load_state_dict_refuses_float_weights_and_widens_scales(assign):
    layer = random_experts(2, 128, 128)
    state = layer.state_dict()
    narrow = state["down_proj_scale_inv"].bfloat16()
    layer.load_state_dict({**state, "down_proj_scale_inv": narrow}, assign=assign)
    assert same_bits(layer.down_proj_scale_inv, narrow.float())
    with pytest.raises(TypeError, match=r"down_proj must have dtype torch\.float8_e4m3fn"):
        layer.load_state_dict({**state, "down_proj": torch.randn(2, 128, 128)}, assign=assign)


def assert_refuses_backward(result):
    """The other term has a gradient, so a result cut off from the graph would raise nothing."""
    other = torch.ones((), device=result.device, requires_grad=True)
    with pytest.raises(RuntimeError, match="inference only"):
        (result.float().sum() + other).backward()


@pytest.mark.parametrize("unfused", [False, True])
@pytest.mark.parametrize("tracked", ["x", "gates", "weights"])
def test_backward_through_the_experts_raises(device, unfused, tracked):
    options = unfused_options(2, 128, 128, device) if unfused else {}
    layer = random_experts(2, 128, 128, device, **options)
    x, ids, gates = random_batch(layer, 3)
    expected = layer(x, ids, gates)
    {"x": x, "gates": gates, "weights": layer}[tracked].requires_grad_()
    y = layer(x, ids, gates)
    assert same_bits(y, expected)
    assert_refuses_backward(y)


def test_backward_through_the_other_operations_raises(device):
    moe = make_moe(device)
    x = random_tokens(3, 200, device).requires_grad_()
    for result in (moe(x), moe.shared(x), moe.router(x)[1], quantize(x).dequantize()):
        assert_refuses_backward(result)
    a, b = random_activations(3, 200, device=device), random_weights(8, 200, device=device)
    a.scale.requires_grad_()
    out = torch.empty(3, 8, device=device)
    assert gemm(a, b, out=out) is out
    assert_refuses_backward(out)


def test_inference_mode(device):
    moe, x = make_moe(device), random_tokens(3, 200, device)
    with torch.inference_mode():
        built_inside = copy.deepcopy(moe)
        y = moe(x)
    assert same_bits(y, moe(x))
    assert same_bits(y, built_inside(x))
