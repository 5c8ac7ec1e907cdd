"""Choosing a Blackwell kernel and checking it at its first use, with the launches faked."""

import ctypes
from types import SimpleNamespace

import pytest
import torch
from helpers import ends_of, random_activations, random_experts, random_weights
from hypothesis import given
from hypothesis import strategies as st

from moefp8 import FP8Tensor, kernels, reference
from moefp8.core.constants import blocks, ceil_div
from moefp8.kernels import first_use, layer
from moefp8.kernels.config.blackwell_spec import BUFFERS, BlackwellSpec
from moefp8.kernels.config.spec import Epilogue
from moefp8.kernels.runtime import cache, launch, support
from moefp8.kernels.runtime.card import Card
from moefp8.kernels.tuning import heuristics, layer_choice
from moefp8.kernels.tuning.blackwell_choice import variants

CPU = torch.device("cpu")
SPEC = BlackwellSpec(64, 128, "activations")


def at(address, dtype, *shape):
    memory = (ctypes.c_char * (torch.Size(shape).numel() * dtype.itemsize)).from_address(address)
    return torch.frombuffer(memory, dtype=dtype).view(shape)


@pytest.fixture
def card(monkeypatch):
    """A Blackwell card whose kernels are the twin, until `spoil` changes a Blackwell result."""
    card = SimpleNamespace(launched=[], capturing=False, spoil=lambda out: None)

    def one(device, spec, problem, a, b, out):
        card.launched.append(spec)
        if problem.k != first_use.K:
            return
        experts, m, n, k = problem[1:5]
        a = FP8Tensor(at(a.address, reference.FP8, m, k), at(a.scales, torch.float32, m, blocks(k)))
        scales = at(b.scales, torch.float32, experts, blocks(n), blocks(k))
        b = FP8Tensor(at(b.address, reference.FP8, experts, n, k), scales)
        out = at(out.address, getattr(torch, spec.out), m, n)
        reference.grouped_gemm(a, b, at(problem.sizes, torch.int32, experts), out)
        assert out.isfinite().all()
        if spec.loop == "blackwell":
            card.spoil(out)

    monkeypatch.setattr(launch, "one", one)
    monkeypatch.setattr(launch, "multiprocessors", lambda device: 148)
    monkeypatch.setattr("moefp8.kernels.runtime.card._memory", lambda device: (8e6, 2**27))
    monkeypatch.setattr(cache, "load", lambda spec, arch: spec)
    monkeypatch.setattr(support, "path", lambda device: support.Path("sm_100a", "blackwell"))
    monkeypatch.setattr(first_use, "_is_capturing", lambda device: card.capturing)
    yield card
    first_use.flaw_of.cache_clear()
    layer._plan.cache_clear()


@pytest.mark.parametrize("out", launch.FLOAT_NAMES.values())
def test_a_right_kernel_is_checked_once_and_takes_no_random_numbers(card, out):
    spec, state = BlackwellSpec(16, 128, epilogue=Epilogue(out)), torch.get_rng_state()
    for _ in range(2):
        first_use.check(spec, CPU)
        first_use.check(first_use.WITNESS, CPU)
    assert card.launched == [first_use.WITNESS, spec] and first_use.WITNESS.loop == "portable"
    assert torch.equal(torch.get_rng_state(), state)


def trap(out):
    raise torch.AcceleratorError("CUDA error: unspecified launch failure\nMore advice.")


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda out: out[200, -1].add_(1000), "1 of .* differ"),
        (lambda out: out[0, 0].fill_(torch.nan), "1 of .* differ"),
        (lambda out: out[-1].zero_(), f"{first_use.N} of .* differ"),  # a row of no expert
        (trap, "stopped with 'CUDA error: unspecified launch failure'"),
    ],
)
def test_a_wrong_kernel_raises_and_keeps_raising(card, spoil, message):
    card.spoil = spoil
    for _ in range(2):
        with pytest.raises(RuntimeError, match=f"{message}.*Unset MOEFP8_MAIN_LOOP"):
            first_use.check(SPEC, CPU)
        card.spoil = lambda out: None
    assert card.launched.count(SPEC) == 1


def test_a_capture_needs_an_earlier_use(card):
    card.capturing = True
    with pytest.raises(RuntimeError, match="once before the capture"):
        first_use.check(SPEC, CPU)
    assert not card.launched
    for card.capturing in (False, True):
        first_use.check(SPEC, CPU)


@pytest.mark.parametrize("layout", ["dense", "contiguous", "masked", "labelled"])
def test_no_gemm_reaches_a_kernel_that_failed(card, layout):
    card.spoil = torch.Tensor.zero_
    a, b, out = random_activations(128, 256), random_weights(1, 256, 256), torch.empty(128, 256)
    calls = {
        "dense": lambda: kernels.gemm(a, b.at(0), out),
        "contiguous": lambda: kernels.grouped_gemm(a, b, ends_of([128]), out),
        "masked": lambda: kernels.masked_gemm(a.at(None), b, ends_of([128]), out[None], 8),
        "labelled": lambda: kernels.labelled_gemm(a, b, torch.zeros(128).int(), out),
    }
    with pytest.raises(RuntimeError, match="failed its first-use check"):
        calls[layout]()
    assert len(card.launched) == 2
    card.spoil = lambda out: None
    first_use.flaw_of.cache_clear()
    calls[layout]()
    assert [spec.loop for spec in card.launched[2:]] == ["portable", "blackwell", "blackwell"]


def test_the_layer_checks_its_down_gemm(card):
    card.spoil = torch.Tensor.zero_
    batch = torch.zeros(4, 256), torch.zeros(4, 2).long(), torch.ones(4, 2)
    with pytest.raises(RuntimeError, match="failed its first-use check"):
        kernels.experts(*batch, random_experts(3, 256, 128).as_record())


@pytest.mark.parametrize(
    "spec", variants(Epilogue("float32")), ids=lambda s: f"{s.tile_m}-{s.cluster}"
)
def test_the_problem_is_odd_and_ragged_for_every_tile(spec):
    heights = [ceil_div(size, spec.tile_m) for size in first_use.SIZES if size % spec.tile_m]
    assert any(height > 1 and height % 2 for height in heights) and 0 in first_use.SIZES
    assert ceil_div(first_use.N, spec.tile_n) % 2 and first_use.N % spec.tile_n
    assert blocks(first_use.K) > max(spec.stages, 2 * BUFFERS)


widths = st.integers(1, 8192)


@given(st.integers(1, 20_000), st.integers(1, 8), st.integers(1, 256), widths, widths)
def test_precompile_covers_every_choice(tokens, top_k, experts, hidden, inter):
    card = Card(147, 8e6, 126 * 2**20)
    first, second = layer_choice.choose(tokens, top_k, experts, hidden, inter, card, "blackwell")
    assert (first.spec.loop, second.spec.loop) == ("portable", "blackwell")
    built = kernels.expert_specs(inter, torch.bfloat16, loop="blackwell")
    assert {first.spec, second.spec, first_use.WITNESS} <= {*built}

    shape = heuristics.Shape(experts, tokens, tokens, hidden, inter)
    plain = heuristics.choose(shape, "float16", card, loop="blackwell")
    labelled = heuristics.choose_labelled(shape, "float16", card, "blackwell")
    built = kernels.linear_specs(torch.float16, "blackwell")
    assert {plain.spec, labelled.spec, first_use.WITNESS} <= {*built}
    assert labelled.spec.takes_labels
    assert not any(choice.blocks % choice.spec.cluster for choice in (second, plain, labelled))
