"""The Triton kernels against their twins.

With Triton installed, TRITON_INTERPRET=1 also runs them on a CPU, in FP16 for BF16.
"""

import os

import pytest
import torch
from torch.utils._pytree import tree_map_only

from moefp8.hf.generation.rewrites.deepseek_v4 import twins

kernels = pytest.importorskip("moefp8.hf.generation.rewrites.deepseek_v4.kernels")


@pytest.fixture
def dtype(request, device):
    """The published model's widths are tried in 16 bits, and odd ones in 32."""
    if device == "cpu" and not os.environ.get("TRITON_INTERPRET"):
        pytest.skip("needs a GPU, or Triton's interpreter")
    narrow = torch.float16 if device == "cpu" else torch.bfloat16
    return narrow if request.param == 16 else torch.float32


def on(device, tree):
    return tree_map_only(torch.Tensor, lambda t: t.to(device, copy=True), tree)


def assert_close_rows(got, expected):
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
    bound = max(2e-5, 3 * torch.finfo(got.dtype).eps)
    got, expected = got.cpu().float(), expected.float()
    assert ((got - expected).norm(dim=-1) / (expected.norm(dim=-1) + 1e-9)).max() < bound


@pytest.mark.parametrize(
    ("dtype", "count", "width", "rounds"), [(16, 4, 4096, 20), (32, 3, 200, 2)], indirect=["dtype"]
)
def test_collapse(dtype, count, width, rounds, device):
    mixes = (2 + count) * count
    streams = (torch.randn(3, count, width) * torch.rand(3, count, 1)).to(dtype)
    weights = torch.randn(mixes, count * width) / width**0.5, torch.randn(3), torch.randn(mixes)
    args = streams, *weights, torch.randn(width), rounds, 0.01, 0.02, 0.03
    for pair in zip(kernels.collapse(*on(device, args)), twins.collapse(*args), strict=True):
        assert_close_rows(*pair)


@pytest.mark.parametrize(
    ("dtype", "rate", "halves", "biased", "width"),
    [
        (16, 4, 2, False, 512),
        (16, 4, 2, True, 128),
        (16, 128, 1, False, 512),
        (32, 5, 2, True, 72),
        (32, 3, 1, False, 72),
    ],
    indirect=["dtype"],
)
def test_compress(dtype, rate, halves, biased, width, device):
    clock = torch.tensor([0, rate - 1, 2 * rate - 2, 2999 * rate - 1])
    batch, size, wide = len(clock), halves * rate, halves * width
    state = [
        torch.randn(batch, size, 2 * wide).to(dtype),
        torch.randn(batch, size, width) if biased else None,
        torch.zeros(batch, 3003, width, dtype=dtype),
    ]
    weights = [torch.randn(rate, wide), torch.randn(width), torch.rand(32), 1.2, 0.01]
    ours = on(device, state)
    for step in range(min(size + 1, 11)):
        given = [*torch.randn(2, batch, wide).to(dtype), clock + step]
        kernels.compress(*on(device, given), *ours, *on(device, weights))
        twins.compress(*given, *state, *weights)
    assert state[2][1:].any(2).any(1).all()
    for got, expected in zip(ours, state, strict=True):
        if expected is not None:
            assert_close_rows(got, expected)


@pytest.mark.parametrize(
    ("dtype", "heads", "width"), [(16, 64, 128), (32, 20, 72)], indirect=["dtype"]
)
def test_choose_takes_the_best_of_the_keys_in_use(dtype, heads, width, device):
    ready, most = torch.tensor([0, 7, 41, 300]), 40
    unready = torch.arange(300) >= ready[:, None]
    queries, keys = (torch.randn(4, n, width).to(dtype) for n in (heads, 300))
    angles, weights = torch.randn(4, 32) * 3, torch.randn(4, heads).to(dtype)
    keys = keys.masked_fill(unready[..., None], torch.nan)
    horizon = ready * 4 + torch.tensor([2, -1, 2, 0])
    args = queries, angles.cos(), angles.sin(), weights, keys, horizon, 4, most
    got, expected = (
        torch.zeros_like(unready).scatter(1, chosen.cpu(), True) & ~unready
        for chosen in (kernels.choose(*on(device, args)), twins.choose(*args))
    )
    assert torch.equal(got, expected) and torch.equal(got.sum(1), ready.clamp(max=most))


@pytest.mark.parametrize(
    ("length", "most"), [(0, 0), (5, 0), (1300, 0), (100, 512), (1300, 512)], ids=str
)
@pytest.mark.parametrize(
    ("dtype", "heads", "width", "size"), [(16, 64, 512, 128), (32, 3, 72, 12)], indirect=["dtype"]
)
def test_attend_reads_only_what_is_in_use(dtype, heads, width, size, length, most, device):
    ready = torch.tensor([0, length // 3, length])
    horizon = ready * 4 + torch.tensor([2, -1, 0])
    visible = torch.arange(size) < torch.tensor([1, size // 2, size])[:, None]
    unready = torch.arange(length) >= ready[:, None]
    query, window, entries = (torch.randn(3, n, width).to(dtype) for n in (heads, size, length))
    chosen = torch.rand(3, max(length, most)).argsort()[:, :most] if most else None
    angles = torch.randn(3, 64) * 3

    def args(unused, device):
        cos, sin = (t.to(device, dtype)[:, ::2] for t in (angles.cos(), angles.sin()))
        near = window.masked_fill(~visible[..., None], unused), visible
        far = entries.masked_fill(unready[..., None], unused), horizon
        rest = torch.linspace(-3, 6, heads), *near, *(far if length else (None, None)), chosen
        return query.to(device), cos, sin, *on(device, rest), 4, width**-0.5, 0.1

    assert_close_rows(kernels.attend(*args(torch.nan, device)), twins.attend(*args(0, "cpu")))
