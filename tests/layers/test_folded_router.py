"""FP8MoE runs its router and experts as one operation, with the result of the two in turn."""

import pytest
import torch
from helpers import FLOATS, random_experts, random_tokens, same_bits

from moefp8 import FP8MoE, Router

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
