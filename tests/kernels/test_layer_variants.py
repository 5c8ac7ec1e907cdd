"""The fused layer with each kernel variant forced, on scratch that is full of NaN."""

import random

import pytest
import torch
from formulas import assert_layer_close
from helpers import random_batch, random_experts, same_bits
from launches import (
    GUARD,
    KINDS,
    check_layer,
    downs,
    guard_scratch,
    random_form,
    random_module,
    random_strips,
)
from variants import BANDED, DOWN, GATHERING, H100, STRIPS, forced, name

from moefp8 import reference
from moefp8.kernels import layer
from moefp8.kernels.config.spec import BF16, TALL
from moefp8.kernels.tuning import heuristics, layer_choice
from moefp8.kernels.tuning.form import form_of

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def guarded_scratch(monkeypatch):
    with guard_scratch(monkeypatch) as made:
        yield made


@pytest.mark.parametrize("first", GATHERING, ids=name)
def test_every_variant_gives_the_twins_result_and_the_same_bits(first):
    shapes = [(7, 640, 384, 333), (3, 256, 128, 1), (12, 1168, 256, 700), (5, 200, 192, 150)]
    shapes += [(2, 1856, 704, 190)] * first.expands
    shapes += [(3, 128, 128, 400)] * (not first.swapped)  # fewer steps than a tile has passes
    rng, seconds = random.Random(name(first)), downs(first)
    for i, (*sizes, tokens) in enumerate(shapes):
        module = random_module(first, rng, *sizes)
        batch = random_batch(module, tokens, skew=2.0)
        second = seconds[(len(shapes) * GATHERING.index(first) + i) % len(seconds)]
        choices = forced(first, 6, counted=i % 2 == 0), forced(second, 132, counted=i < 2)
        check_layer(module, batch, choices)


@pytest.mark.parametrize("second", [spec for spec in DOWN if spec.tile_m == TALL], ids=name)
def test_the_tallest_tile_gives_the_same_bits_at_each_width(second):
    rows = torch.tensor([*second.widths, 1, 129, 255, 257], device="cuda")
    rng = random.Random(name(second))
    first = rng.choice([spec for spec in GATHERING if second in downs(spec)])
    module = random_module(first, rng, len(rows), 704, 1856)
    x, _, gates = random_batch(module, int(rows.sum()), top_k=1)
    ids = torch.repeat_interleave(rows)[:, None]
    check_layer(module, (x, ids, gates), (forced(first, 132, True), forced(second, 6, True)))


@pytest.mark.parametrize("first", [spec for spec in GATHERING if spec.math_groups > 2], ids=name)
def test_so_do_the_tiles_of_four_warpgroups(first):
    rows = torch.tensor([*first.widths, *(width + 1 for width in first.widths), 1], device="cuda")
    second = next(s for s in downs(first) if (s.tile_m, s.tile_n) == (first.tile_m, first.tile_n))
    module = random_module(first, random.Random(name(first)), len(rows), 704, 448)
    x, _, gates = random_batch(module, int(rows.sum()), top_k=1)
    ids = torch.repeat_interleave(rows)[:, None]
    check_layer(module, (x, ids, gates), (forced(first, 6, True), forced(second, 6, True)))


@pytest.mark.parametrize("spec", STRIPS, ids=name)
def test_strips_give_the_twins_result_and_the_grouped_gemms_bits(spec):
    rng = random.Random(name(spec))
    for _ in range(12):
        random_strips(rng, spec)


@pytest.mark.parametrize("second", BANDED, ids=name)
@pytest.mark.parametrize(("blocks", "band_tiles"), [(3, 1), (100, 1), (100, 2), (132, 4)])
def test_a_sum_beside_the_down_gemm_gives_the_same_bits(second, blocks, band_tiles):
    rng = random.Random(f"{name(second)} {blocks} {band_tiles}")
    # Among them: more bands than lanes, two windows of experts, and rows that are not whole lines.
    shapes = [(300, 1344, 128, 900, 11), (4, 9088, 256, 70, 2), (6, 1000, 384, 300, 3)]
    for *sizes, tokens, top_k in shapes:
        module = random_form(rng.choice(KINDS), rng, *sizes)
        x, ids, gates = random_batch(module, tokens, top_k, skew=1.0)
        ids[::5, 0] = -1
        first, _ = layer_choice.choose(
            tokens, top_k, *sizes, H100, form=form_of(module.as_record())
        )
        check_layer(module, (x, ids, gates), (first, forced(second, blocks, True, band_tiles)))


@pytest.mark.skipif(not BANDED, reason="only the Hopper loop has bands")
def test_the_most_slots_that_take_bands_give_the_same_bits():
    module = random_experts(384, 2048, 128, "cuda")
    first, second = layer_choice.choose(4600, 8, 384, 2048, 128, H100)
    assert second.band
    unbanded = forced(heuristics.wide(256, "none", BF16))
    check_layer(module, random_batch(module, 4600, top_k=8, skew=0.5), (first, unbanded))


@pytest.mark.parametrize(("experts", "tokens"), [(8, 1024), (8, 1025), (300, 2500), (3, 70_000)])
def test_sorting_in_one_slice_and_in_many(experts, tokens):
    module = random_experts(experts, 128, 128, "cuda")
    x, ids, gates = random_batch(module, tokens, top_k=min(4, experts), skew=1.0)
    ids = ids.long()
    ids[::7, 0], ids[::5, 1], ids[::11, 2] = -1, experts, 2**32
    expected = reference.experts(x, ids, gates, module.as_record())
    assert_layer_close(module(x, ids, gates), expected)


def test_a_long_batch_runs_in_chunks_within_the_scratch_limit(monkeypatch, guarded_scratch):
    module = random_experts(8, 256, 128, "cuda")
    batch = random_batch(module, 5003)
    whole = module(*batch)
    guarded_scratch.clear()
    monkeypatch.setattr(layer, "SCRATCH_LIMIT", 2**20)
    assert same_bits(module(*batch), whole)
    assert len(guarded_scratch) > 5
    assert max(len(t) for t in guarded_scratch) < 2**20 + 4 * GUARD
