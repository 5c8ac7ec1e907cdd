"""One small launch of every kernel, for `make test-gpu-sanitizer` to run under each tool."""

import random

import pytest
import torch
from helpers import FLOATS, Guarded, random_batch, random_experts, row_error, same_bits
from launches import (
    check_layer,
    check_product,
    downs,
    operands,
    random_form,
    random_module,
    random_strips,
)
from torch import nn
from variants import BANDED, GATHERING, H100, LOOP, PLAIN, STRIPS, forced

from moefp8 import FP8MoE, Router, SharedExpert, quantize, reference
from moefp8.kernels.tuning import layer_choice

pytestmark = pytest.mark.gpu


def test_every_gemm():
    for i, spec in enumerate(PLAIN):
        layouts = ["contiguous", "masked"] + ["labelled"] * spec.takes_labels
        layout, sizes = layouts[i % len(layouts)], [2 * spec.tile_m + 1, 0, 3]
        a, b, real = operands(layout, sizes, 328, 1000, exact=True, spare=0)
        guarded = Guarded(*real.shape, 328, dtype=getattr(torch, spec.out), device="cuda")
        check_product(layout, a, b, sizes, real, guarded, forced(spec, 2, i % 2 == 0), exact=True)


def test_every_gathering_gemm():
    """With them go the activations, the biases, the norms and the down GEMMs that expand."""
    rng = random.Random(0)
    for i, spec in enumerate(GATHERING):
        module, seconds = random_module(spec, rng, 3, 1000, 136), downs(spec)
        batch = random_batch(module, 2 * spec.tile_m + 1)
        second = seconds[i % len(seconds)]
        check_layer(module, batch, (forced(spec, 2, True), forced(second, 4, True)))


@pytest.mark.skipif(LOOP != "hopper", reason="only Hopper's loop has strips and bands")
def test_strips_and_bands():
    rng = random.Random(0)
    for spec in STRIPS:
        random_strips(rng, spec)
    for spec in BANDED:
        module, tokens = random_form("swiglu", rng, 3, 704, 136), 2 * spec.tile_m + 1
        first, _ = layer_choice.choose(tokens, 2, 3, 704, 136, H100._replace(sms=2))
        check_layer(module, random_batch(module, tokens), (first, forced(spec, 4, True)))


@pytest.mark.parametrize("dtype", FLOATS)
def test_the_kernels_around_them(dtype):
    options = {"scoring": "sigmoid", "groups": 2} if dtype == torch.float16 else {}
    router = Router(torch.randn(6, 136, device="cuda"), 2, **options)
    moe = FP8MoE(router, random_experts(6, 136, 128, "cuda"))
    for tokens in (3, 2100):
        x = random_batch(moe.experts, tokens, dtype=dtype)[0]
        assert same_bits(moe(x), moe.experts(x, *router(x)))
        assert same_bits(quantize(x).scale, reference.quantize(x)[1])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@torch.no_grad()
def test_the_projections_and_routing_strips_of_a_whole_block(dtype):
    hidden, inter = 704, 136
    router = Router(torch.randn(6, hidden).to(dtype), 2)
    shared = SharedExpert(*map(nn.Linear, (hidden, hidden, inter), (inter, inter, hidden)))
    parts = router, random_experts(6, hidden, inter, "cuda"), shared
    moe = FP8MoE(*parts, norm=nn.RMSNorm(hidden, eps=1e-6), residual=True).to("cuda", dtype)
    for tokens in (1, 3, 7):
        x = torch.randn(tokens, hidden, device="cuda").to(dtype)
        y = moe.norm(x)
        assert row_error(moe(x), x + moe.experts(y, *router(y)) + shared(y)) < 0.05
