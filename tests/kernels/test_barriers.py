"""The barrier protocol neither hangs nor overwrites a stage, and the model would notice."""

import random
from collections import Counter

import pytest
from barrier_model import Cluster, Violation
from hypothesis import given, settings
from hypothesis import strategies as st

from moefp8.kernels import tiles
from moefp8.kernels.spec import GemmSpec


def simulate(model, spec, sizes, n, steps, seed):
    """One cluster's share of the items: any rising choice of them, as the counter would give."""
    rng = random.Random(seed)
    items = [
        [(expert, tiles.place(spec, rows, n, item, rank)) for rank in range(spec.cluster)]
        for expert, rows in enumerate(sizes)
        for item in range(tiles.items(spec, rows, n))
        if rng.random() < 0.6
    ]
    cluster = model(spec, items, steps, rng)
    expected = Counter({tile: cluster.math_warps for item in items for tile in item})
    assert Counter(cluster.run()) == expected


@settings(max_examples=150, deadline=None)
@given(
    spec=st.builds(
        GemmSpec,
        tile_m=st.sampled_from([64, 128]),
        tile_n=st.sampled_from([128, 256]),
        share=st.sampled_from(["none", "weights", "activations"]),
        gather=st.booleans(),
        max_stages=st.integers(2, 4),
    ),
    sizes=st.lists(st.integers(0, 300), max_size=3),
    n=st.integers(1, 600),
    steps=st.integers(1, 6),
    seed=st.integers(0, 2**32),
)
def test_the_protocol_is_sound(spec, sizes, n, steps, seed):
    simulate(Cluster, spec, sizes, n, steps, seed)


class DropsAnArrival(Cluster):
    def release(self, block, stage):
        stage.empty.signal(1)


class IgnoresThePartner(DropsAnArrival):
    def arrivals(self):
        return super().arrivals()._replace(stage_empty=8)


class DoesNotWaitForEmpty(Cluster):
    def may_fill(self, stage, parity):
        return None


class ExitsEarly(Cluster):
    def may_exit(self):
        return True


class ForgetsTheScales(Cluster):
    def arrivals(self):
        counts = super().arrivals()
        return counts._replace(stage_full=counts.stage_full - 32)


@pytest.mark.parametrize(
    ("model", "symptom"),
    [
        (DropsAnArrival, "deadlock"),
        (IgnoresThePartner, "overwritten|wrong data"),
        (DoesNotWaitForEmpty, "overwritten|wrong data|too many"),
        (ExitsEarly, "has exited"),
        (ForgetsTheScales, "wrong data|too many"),
    ],
)
def test_the_model_finds_a_broken_protocol(model, symptom):
    with pytest.raises(Violation, match=symptom):
        for seed in range(200):
            simulate(model, GemmSpec(128, 256, "weights", max_stages=2), [300, 129], 600, 3, seed)
