"""PyTorch's conventions: hooks, tracers and tensors without values."""

import pytest
import torch
from helpers import random_batch, random_experts, random_fp4_experts, same_bits, unfused_options
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.modules import module as hooks

from moefp8 import FP4Experts, FP8Experts, FP8Linear, FP8MoE, Router


@pytest.fixture(params=["fp8", "mxfp4", "unfused"])
def block(request, device):
    make = random_fp4_experts if request.param == "mxfp4" else random_experts
    options = unfused_options(4, 128, 128, device) if request.param == "unfused" else {}
    weight = torch.randn(128, 128, device=device) / 11
    experts = make(4, 128, 128, device, **options)
    return FP8MoE(Router(weight[:4], 2), experts, FP8Linear.from_float(weight))


@pytest.mark.parametrize("kind", ["forward_hook", "forward_pre_hook"])
def test_global_hooks_see_the_router_and_the_experts(kind):
    moe, seen = FP8MoE(Router(torch.randn(4, 128), 2), random_experts(4, 128, 128)), []
    with getattr(hooks, f"register_module_{kind}")(lambda module, *_: seen.append(type(module))):
        moe(torch.randn(6, 128))
    assert {Router, FP8Experts} <= set(seen)


@pytest.mark.parametrize("pre_dispatch", [False, True])
def test_a_trace_serves_other_tokens_and_experts(block, pre_dispatch):
    first, other = (random_batch(block.experts, 6) for _ in range(2))
    assert same_bits(make_fx(block, pre_dispatch=pre_dispatch)(first[0])(other[0]), block(other[0]))
    traced = make_fx(block.experts, pre_dispatch=pre_dispatch)(*first)
    assert same_bits(traced(*other), block.experts(*other))


def test_tensors_without_values_give_the_shape(block):
    x, ids, gates = random_batch(block.experts, 6)
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        assert block(mode.from_tensor(x)).shape == x.shape
    block, x = block.to("meta"), x.to("meta")
    for y in (block(x), block.experts(x, ids.to("meta"), gates.to("meta"))):
        assert (y.shape, y.dtype, y.device) == (x.shape, x.dtype, x.device)


def test_mxfp4_experts_built_without_values_take_any_activation():
    with torch.device("meta"):
        weights = torch.empty(2, 64, 32), torch.empty(2, 32, 32)
        layer = FP4Experts.from_float(*weights, activation=torch.mul)
        assert layer(torch.empty(3, 32), torch.empty(3, 2).int(), torch.empty(3, 2)).shape == (
            3,
            32,
        )


def test_a_functionalised_call_gives_the_same_bits(device):
    """Its tensors have no memory of their own for a kernel to read."""
    layer = random_experts(4, 128, 128, device)
    batch = random_batch(layer, 3)
    assert same_bits(torch.func.functionalize(layer)(*batch), layer(*batch))
