"""FP8MoE runs its router and experts as one operation, with the result of the two in turn."""

import pytest
import torch
from helpers import (
    ACTIVATIONS,
    FLOATS,
    random_experts,
    random_layer,
    random_tokens,
    row_error,
    same_bits,
)
from torch import nn
from variants import LOOP

from moefp8 import FP8MoE, Router, SharedExpert, format_named

DEEPSEEK = {"scoring": "sigmoid", "groups": 4, "top_groups": 2, "scale": 2.5}


def block(experts, options, device):
    bias = torch.randn(experts, device=device) / 10 if options else None
    router = Router(torch.randn(experts, 128, device=device) / 10, 3, bias=bias, **options)
    return FP8MoE(router, random_experts(experts, 128, 128, device))


@pytest.mark.parametrize("options", [{}, DEEPSEEK])
@pytest.mark.parametrize("experts", [12, 1024, 1028])
def test_folding_changes_no_bit(device, experts, options):
    moe = block(experts, options, device)
    for i, tokens in enumerate((0, 1, 3, 8, 9)):
        x = random_tokens(tokens, 128, device, FLOATS[i % 3])
        assert same_bits(moe(x), moe.experts(x, *moe.router(x)))


@pytest.mark.parametrize("part", ["router", "experts"])
def test_hooks_on_the_parts_still_run(part):
    moe, seen = block(12, {}, "cpu"), []
    getattr(moe, part).register_forward_hook(lambda *args: seen.append(args))
    moe(random_tokens(2, 128))
    assert len(seen) == 1


def whole_block(name, precision, device, shared):
    """Any wrong part would change the result by far more than rounding does."""
    hidden, layer = 256, random_layer(format_named(name), 12, 256, 128, precision=precision)
    router = Router(
        (torch.randn(12, hidden) / 4).bfloat16(), 3, bias=torch.randn(12) / 10, **DEEPSEEK
    )
    gate, up, down, share = map(nn.Linear, (hidden, hidden, 96, hidden), (96, 96, hidden, 1))
    for linear in (gate, up, down, share):
        nn.init.normal_(linear.weight, std=0.12)
    parts = {
        "none": None,
        "plain": SharedExpert(gate, up, down),
        "gated": SharedExpert(gate, up, down, activation=ACTIVATIONS["clamped"], share=share),
        "any module": nn.Sequential(gate, down),
    }
    norm = nn.RMSNorm(hidden, eps=1e-6)
    nn.init.normal_(norm.weight, 1, 0.3)
    return FP8MoE(router, layer, parts[shared], norm=norm, residual=True).to(device, torch.bfloat16)


@pytest.mark.parametrize("shared", ["none", "plain", "gated", "any module"])
@pytest.mark.parametrize(
    ("name", "precision"), [("fp8", "fp8"), ("mxfp4", "fp8"), ("int4", "bf16")]
)
@torch.no_grad()
def test_the_whole_block_is_its_parts_in_turn(device, name, precision, shared):
    moe = whole_block(name, precision, device, shared)
    for tokens in (1, 2, 7, 20):
        x = (torch.randn(tokens, 1, 256, device=device) * 2).bfloat16()
        normed = moe.norm(x)
        expected = x.float() + moe.experts(normed, *moe.router(normed))
        expected += 0 if moe.shared is None else moe.shared(normed)
        assert row_error(moe(x), expected) < 0.03


@pytest.mark.parametrize("part", ["norm", "shared", "shared.up"])
@torch.no_grad()
def test_a_part_with_a_hook_runs_as_itself(part):
    moe, seen = whole_block("fp8", "fp8", "cpu", "gated"), []
    x = torch.randn(3, 256).bfloat16()
    expected = moe(x)
    moe.get_submodule(part).register_forward_hook(lambda *args: seen.append(args))
    assert row_error(moe(x), expected) < 0.03 and len(seen) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["fp8", "mxfp4"])
@torch.no_grad()
def test_one_token_takes_four_launches(name):
    if LOOP != "hopper":
        pytest.skip("only Hopper has these kernels")
    moe, x = (
        whole_block(name, "fp8", "cuda", "gated"),
        torch.randn(1, 256, device="cuda").bfloat16(),
    )
    moe(x)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        moe(x)
    assert sum(event.device_type.name == "CUDA" for event in profile.events()) == 4
