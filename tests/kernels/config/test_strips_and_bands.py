"""Strips, bands and the relay neither hang nor read early, and their models would notice."""

import random
from dataclasses import replace

import pytest
from band_model import GATE_UP, Grid, planned
from barrier_model import Violation
from hypothesis import given, settings
from hypothesis import strategies as st
from relay_model import END, Relay
from strip_model import PieceBlock, StripBlock

from moefp8.kernels.config.spec import StripSpec
from moefp8.kernels.config.staging import STAGINGS
from moefp8.kernels.tuning import band_choice

SEEDS = st.integers(0, 2**32)


@settings(max_examples=100, deadline=None)
@given(stages=st.integers(1, 6), count=st.integers(0, 4), units=st.integers(0, 30), seed=SEEDS)
def test_a_strip_kernels_protocol_is_sound(stages, count, units, seed):
    assert StripBlock(stages, count, units, random.Random(seed)).run() == list(range(count))


@settings(max_examples=50, deadline=None)
@given(
    spec=st.sampled_from(band_choice.TILES),
    rows=st.lists(st.integers(0, 70), min_size=1, max_size=3).filter(any),
    hidden=st.integers(1, 20).map(lambda lines: 64 * lines),
    band=st.sampled_from([256, 512]),
    blocks=st.integers(1, 3),
    seed=SEEDS,
)
def test_the_sum_finds_every_band_whole(spec, rows, hidden, band, blocks, seed):
    summed = Grid(spec, rows, hidden, band, blocks, random.Random(seed)).run()
    assert sorted(summed) == list(range(-(-hidden // band)))


@settings(max_examples=60, deadline=None)
@given(
    weights=st.sampled_from([*STAGINGS]),
    stages=st.integers(1, 5),
    slots=st.sampled_from([2, 4, 8]),
    count=st.integers(0, 19),
    steps=st.integers(1, 4),
    seed=SEEDS,
)
def test_so_is_that_of_one_that_expands_weights(weights, stages, slots, count, steps, seed):
    spec = StripSpec("bfloat16", None, weights, "bf16")
    block = PieceBlock(spec, stages, slots, count, steps, random.Random(seed))
    assert sorted(block.run()) == list(range(count))


class DoesNotWaitForEmpty(StripBlock):
    def may_fill(self, stage, parity):
        return None


class ForgetsTheScales(StripBlock):
    def arrivals(self):
        return super().arrivals()._replace(stage_full=1)


class ReadsTheBoardEarly(StripBlock):
    def sync(self, which):
        return None if which == "written" else super().sync(which)


class ReusesTheBoardEarly(StripBlock):
    def sync(self, which):
        return None if which == "read" else super().sync(which)


@pytest.mark.parametrize(
    "model", [DoesNotWaitForEmpty, ForgetsTheScales, ReadsTheBoardEarly, ReusesTheBoardEarly]
)
def test_the_model_finds_a_broken_strip_kernel(model):
    with pytest.raises(Violation, match=r"overwritten|wrong data|too many"):
        for seed in range(100):
            model(2, 3, 20, random.Random(seed)).run()


class HasNoFence(Grid):
    def fence(self, own):
        return None


class ReportsOnlyItsOwnBands(Grid):
    def left_behind(self, passed, band):
        return [passed]


@pytest.mark.parametrize(
    ("model", "symptom"),
    [(HasNoFence, "before it was written"), (ReportsOnlyItsOwnBands, "deadlock")],
)
def test_the_model_finds_a_broken_report(model, symptom):
    with pytest.raises(Violation, match=symptom):
        for seed in range(100):
            model(band_choice.TILES[1], [5, 40], 1024, 256, 3, random.Random(seed)).run()


@settings(max_examples=60, deadline=None)
@given(
    first=st.sampled_from([GATE_UP, replace(GATE_UP, weights="mxfp4")]),
    experts=st.lists(st.integers(0, 9), min_size=1, max_size=12),
    blocks=st.integers(1, 3),
    seed=SEEDS,
)
def test_the_down_gemm_finds_every_expert_whole(first, experts, blocks, seed):
    read = Relay(first, experts, blocks, random.Random(seed)).run()
    assert sorted(expert for expert, _ in read) == sorted(experts)


def test_it_starts_on_the_first_experts_before_gate_up_has_ended():
    runs = [Relay(GATE_UP, [*range(10)] * 2, 2, random.Random(seed)).run() for seed in range(30)]
    assert {expert for run in runs for expert, early in run if early} == {*range(7)}


def test_no_two_counts_share_a_line():
    _, first, second, total = planned(GATE_UP, band_choice.TILES[1], [5, 40], 1024, 256, 3)
    bands = [total.progress + 128 * band for band in range(total.early_bands)]
    assert len({first.counter, second.counter, first.relay, *bands}) == 6


class RelaysWithNoFence(Relay):
    def fence(self, own):
        return None


class ForgetsTheEnd(Relay):
    def leaves_first(self, problem, before, expert):
        return expert is not END and super().leaves_first(problem, before, expert)


@pytest.mark.parametrize(
    ("model", "symptom"),
    [(RelaysWithNoFence, "before it was written"), (ForgetsTheEnd, "deadlock|the sum started")],
)
def test_the_model_finds_a_broken_relay(model, symptom):
    with pytest.raises(Violation, match=symptom):
        for seed in range(300):
            model(GATE_UP, [0, 0, 0, 2], 2, random.Random(seed)).run()
