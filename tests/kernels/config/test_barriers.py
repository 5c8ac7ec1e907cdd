"""The barrier protocol neither hangs nor overwrites a stage, and the model would notice."""

import random
from collections import Counter

import pytest
from barrier_model import Cluster, Violation
from blackwell_model import ALLOCATED, FINISHED, STARTED, BlackwellCluster
from hypothesis import given, settings
from hypothesis import strategies as st

from moefp8.kernels import all_specs
from moefp8.kernels.config import tiles
from moefp8.kernels.config.blackwell_spec import BlackwellSpec
from moefp8.kernels.config.spec import GemmSpec, PortableSpec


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


@settings(max_examples=250, deadline=None)
@given(
    spec=st.builds(
        GemmSpec,
        tile_m=st.sampled_from([64, 128]),
        tile_n=st.sampled_from([128, 256]),
        share=st.sampled_from(["none", "weights", "activations"]),
        gather=st.booleans(),
        max_stages=st.integers(2, 4),
    )
    | st.builds(PortableSpec, st.just(64), st.sampled_from([128, 256]), gather=st.booleans())
    | st.sampled_from([spec for spec in all_specs("portable") if getattr(spec, "expands", False)])
    | st.builds(
        GemmSpec,
        st.sampled_from([8, 128]),
        st.just(256),
        gather=st.booleans(),
        weights=st.just("mxfp4"),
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


class KeepsMoreThanTheRing(Cluster):
    def keeps(self, tile, step):
        return step + 1 < self.steps


@pytest.mark.parametrize(
    ("model", "symptom"),
    [
        (DropsAnArrival, "deadlock"),
        (KeepsMoreThanTheRing, "deadlock"),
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


@settings(max_examples=150, deadline=None)
@given(
    spec=st.builds(
        BlackwellSpec,
        tile_m=st.sampled_from([64, 128]),
        tile_n=st.just(128),
        share=st.sampled_from(["none", "activations"]),
        max_stages=st.sampled_from([2, 5, 6, 8]),
    ),
    sizes=st.lists(st.integers(0, 300), max_size=3),
    n=st.integers(1, 600),
    steps=st.integers(1, 10),
    seed=st.integers(0, 2**32),
)
def test_the_blackwell_protocol_is_sound(spec, sizes, n, steps, seed):
    simulate(BlackwellCluster, spec, sizes, n, steps, seed)


class IgnoresThePeersLoads(BlackwellCluster):
    def peer_is_loaded(self, barrier, parity):
        return None


class DoesNotWaitForTheBuffer(BlackwellCluster):
    def may_overwrite(self, buffer, parity):
        return None


class StartsOnTheWrongPhase(BlackwellCluster):
    def may_overwrite(self, buffer, parity):
        return buffer.empty.passed(parity)


class DoesNotWaitForTheProduct(BlackwellCluster):
    def product_is_there(self, buffer, parity):
        return None


class CommitsToTheLeaderAlone(BlackwellCluster):
    def commit(self, buffers):
        super().commit(buffers[:1])


class ReleasesItsOwnBuffer(BlackwellCluster):
    def release_buffer(self, block, index):
        block.buffers[index].empty.signal(1)


class IgnoresThePeersReads(ReleasesItsOwnBuffer):
    def tensor_arrivals(self):
        return super().tensor_arrivals()._replace(buffer_empty=self.math_warps)


class NeverFrees(BlackwellCluster):
    def free(self, block):
        pass


def skipping(skipped):
    class SkipsAMeeting(BlackwellCluster):
        def meet(self, point):
            return None if point == skipped else super().meet(point)

    return SkipsAMeeting


@pytest.mark.parametrize(
    ("model", "symptom"),
    [
        (IgnoresThePeersLoads, "wrong data"),
        (DoesNotWaitForTheBuffer, "buffer was overwritten"),
        (StartsOnTheWrongPhase, "deadlock"),
        (DoesNotWaitForTheProduct, "wrong product"),
        (CommitsToTheLeaderAlone, "deadlock"),
        (ReleasesItsOwnBuffer, "deadlock"),
        (IgnoresThePeersReads, "buffer was overwritten"),
        (NeverFrees, "tensor memory allocated"),
        (skipping(STARTED), "before the other block was launched"),
        (skipping(ALLOCATED), "read the address"),
        (skipping(FINISHED), "used tensor memory|has exited"),
    ],
)
def test_the_model_finds_a_broken_blackwell_protocol(model, symptom):
    with pytest.raises(Violation, match=symptom):
        for seed in range(200):
            simulate(model, BlackwellSpec(128, 128, "activations"), [300, 129], 600, 5, seed)
