"""The scheduler's own arithmetic, on Python's integers."""

import itertools
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from moefp8.kernels.config import tiles
from moefp8.kernels.config.blackwell_spec import BlackwellSpec
from moefp8.kernels.config.spec import SWIGLU, GemmSpec

shares = st.sampled_from(["none", "weights", "activations"])
specs = st.one_of(
    st.builds(GemmSpec, st.sampled_from([8, 32, 128]), st.sampled_from([128, 256]), shares),
    st.builds(GemmSpec, st.sampled_from([16, 128]), st.just(256), shares, st.just(SWIGLU)),
    st.builds(BlackwellSpec, st.sampled_from([16, 128]), st.just(128)),
)
collective_specs = st.builds(
    BlackwellSpec, st.sampled_from([16, 64, 128]), st.just(128), st.just("activations")
)


@st.composite
def experts(draw, specs=specs):
    """(spec, rows, n), with up to three bands of row tiles."""
    spec = draw(specs)
    rows = draw(st.integers(0, 3 * tiles.BAND * spec.tile_m))
    return spec, rows, draw(st.integers(1, 9 * spec.columns))


def clusters(spec, rows, n):
    return [
        [tiles.place(spec, rows, n, item, rank) for rank in range(spec.cluster)]
        for item in range(tiles.items(spec, rows, n))
    ]


@settings(max_examples=500)
@given(experts())
def test_each_tile_is_taken_exactly_once(expert):
    spec, rows, n = expert
    places = [place for cluster in clusters(*expert) for place in cluster]
    assert Counter((p.row, p.rows, p.column) for p in places if p.rows) == Counter(
        (row, min(spec.tile_m, rows - row), column)
        for row in range(0, rows, spec.tile_m)
        for column in range(0, n, spec.columns)
    )
    assert sum(p.rows == 0 for p in places) < spec.cluster


@settings(max_examples=500)
@given(experts())
def test_partners_agree_and_always_share_an_operand(expert):
    spec = expert[0]
    for cluster in clusters(*expert):
        first, second = cluster[0], cluster[-1]
        assert first.rows > 0 and first.shared == second.shared
        assert (first.shared == tiles.ALONE) == (spec.share == "none")
        if first.shared == tiles.SHARED_WEIGHTS:
            assert first.column == second.column
        if first.shared == tiles.SHARED_ACTIVATIONS:
            assert (first.row, first.rows) == (second.row, second.rows)


@pytest.mark.parametrize(("height", "readings"), [(7, 1), (17, 1), (23, 1), (24, 2), (33, 2)])
def test_no_weights_are_read_again_for_only_a_few_wide_tiles(height, readings):
    columns = [place.column for (place,) in clusters(GemmSpec(128, 128), 128 * height, 256)]
    assert [column for column, _ in itertools.groupby(columns)] == [0, 128] * readings


@given(st.integers(1, 40), st.integers(1, 9))
def test_only_an_odd_row_or_column_shares_the_other_operand(height, width):
    def count(share, shared):
        found = clusters(GemmSpec(128, 128, share), 128 * height, 128 * width)
        return sum(first.shared == shared for first, _ in found)

    assert count("weights", tiles.SHARED_ACTIVATIONS) == height % 2 * (width // 2)
    assert count("activations", tiles.SHARED_WEIGHTS) == width % 2 * -(-height // 2)


@settings(max_examples=500)
@given(experts(collective_specs))
def test_a_collective_pair_has_the_same_tokens_and_each_tile_is_taken_once(expert):
    spec, rows, n = expert
    pairs = clusters(*expert)
    for leader, peer in pairs:
        assert leader.rows > 0 and leader.column < n and leader.shared == tiles.ALONE
        assert peer == leader._replace(column=leader.column + spec.columns)
    assert Counter((p.row, p.rows, p.column) for pair in pairs for p in pair if p.column < n) == {
        (row, min(spec.tile_m, rows - row), column): 1
        for row in range(0, rows, spec.tile_m)
        for column in range(0, n, spec.columns)
    }
