"""Sizes at which a 16-bit grid axis or a 32-bit offset overflows."""

import formulas
import pytest
import torch
from helpers import (
    ends_of,
    random_activations,
    random_batch,
    random_experts,
    random_routing,
    random_weights,
    same_bits,
)

from moefp8 import FP8Experts, gemm, grouped_gemm, masked_gemm, quantize, reference, route
from moefp8.kernels.config.spec import MAX_EXPERTS

WIDE = 4096
TALL = 2**31 // WIDE + 131  # rows that take a WIDE tensor past 2**31 elements
TAIL = slice(-200, None)


@pytest.fixture(autouse=True)
def give_memory_back():
    yield
    torch.cuda.empty_cache()


def zeros_then(tail, length):
    """`tail` at the end of a long first axis. An offset that wraps finds zeros."""
    whole = tail.new_empty((length, *tail.shape[1:]))
    whole.view(torch.uint8).zero_()
    whole[-len(tail) :] = tail
    return whole


def assert_ends_right(layer, batch):
    y = layer(*batch)
    for part in (slice(200), TAIL):
        formulas.assert_layer_close(y[part], formulas.experts(layer, *(t[part] for t in batch)))


def test_more_than_65535_tokens(device):
    layer = random_experts(4, 128, 128, device)
    x, _, _ = random_batch(layer, 65_537)
    routing = route(x[:, :4], 2)
    assert all(map(same_bits, (t[TAIL] for t in routing), route(x[TAIL, :4], 2)))
    assert all(map(same_bits, quantize(x), reference.quantize(x)))
    assert_ends_right(layer, (x, *routing))


@pytest.mark.parametrize("tokens", [1, 200])
def test_the_most_experts_that_the_kernels_take(device, tokens):
    layer = random_experts(MAX_EXPERTS, 64, 64, device)
    logits = torch.randperm(MAX_EXPERTS, device=device).expand(tokens, -1) / 100
    logits[:, -1] = 41
    ids, gates = route(logits, 8)
    assert torch.equal(ids.long(), logits.topk(8).indices)
    formulas.assert_right(layer, random_batch(layer, tokens)[0], ids, gates)


@pytest.mark.gpu
def test_65537_tokens_with_top_8_and_wide_experts():
    layer = random_experts(16, 256, 2048, "cuda")
    assert_ends_right(layer, random_batch(layer, 65_537, 8))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "m, n, k",
    [(TALL, 128, WIDE), (TALL, WIDE, 128), (256 * 65_537, 16, 16)],
    ids=["input", "output", "tiles"],
)
def test_the_last_rows_of_a_huge_product(m, n, k):
    tail = random_activations(200, k, device="cuda", integers=True)
    b = random_weights(2, n, k, device="cuda", integers=True)
    last = b.data[1], b.scale[1]
    expected = formulas.product(tail, last).bfloat16()
    m += m % 2
    a = [zeros_then(t, m) for t in tail]
    halves = [t.unflatten(0, (2, -1)) for t in a]
    counts = torch.full((2,), m // 2, dtype=torch.int32, device="cuda")
    out = torch.empty(m, n, dtype=torch.bfloat16, device="cuda")
    for multiply in (
        lambda: gemm(a, last, out=out),
        lambda: grouped_gemm(a, b, ends_of([m - 300, 300], "cuda"), out=out),
        lambda: masked_gemm(halves, b, counts, out=out.view(2, -1, n)),
    ):
        out.fill_(torch.nan)
        multiply()
        assert torch.equal(out[TAIL], expected)
        assert not out[:-200].any()


@pytest.mark.gpu
def test_huge_activations():
    layer = random_experts(2, WIDE, 128, "cuda")
    x = torch.randn(TALL, WIDE, dtype=torch.bfloat16, device="cuda")
    assert all(map(same_bits, (t[TAIL] for t in quantize(x)), reference.quantize(x[TAIL])))
    assert_ends_right(layer, (x, *random_routing(TALL, 2, 2, "cuda")))


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [2, 600])
def test_the_last_expert_of_huge_weights(tokens):
    alone = random_experts(1, WIDE, WIDE, "cuda")
    layer = FP8Experts.from_fp8(*(zeros_then(t, 130) for t in alone.parameters()))
    assert layer.down_proj[:-1].numel() > 2**31
    x, ids, gates = random_batch(alone, tokens, 1)
    formulas.assert_layer_close(layer(x, ids + 129, gates), formulas.experts(alone, x, ids, gates))
