"""The choice between the layer's paths stays within what their kernels can do."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from variants import LAYER_PATHS

from moefp8.core.constants import ceil_div
from moefp8.kernels.config import strips
from moefp8.kernels.config.spec import ACTIVATIONS, SMALL_BLOCK
from moefp8.kernels.config.staging import STAGINGS
from moefp8.kernels.tuning import heuristics, strip_choice
from moefp8.kernels.tuning.form import PLAIN, Form

MULTIPROCESSOR = 228 * 1024  # bytes of shared memory, of which each block's own kilobyte is part


def path_of(sizes, loop="hopper", form=PLAIN):
    if strip_choice.choose(*sizes, 132, loop, form):
        return "strips"
    first, second = heuristics.choose_layer(*sizes, 132, loop, form)
    if second.drops:
        return "banded" if second.spec.banded else "dropped"
    return "fused" if first.spec.activates else "unfused"


@pytest.mark.parametrize("path", LAYER_PATHS)
def test_the_replayed_shapes_take_the_path_that_they_stand_for(path):
    assert path_of(LAYER_PATHS[path]) == path


@pytest.mark.parametrize("sizes", LAYER_PATHS.values())
def test_norms_and_other_main_loops_keep_to_the_plain_path(sizes):
    paths = {path_of(sizes, loop) for loop in ("portable", "blackwell")}
    assert {*paths, path_of(sizes, form=Form(finish="norm"))} <= {"fused", "unfused"}
    assert path_of(sizes, form=Form(weights="mxfp4")) != "banded"


# On an H100, the first three gain 5 to 10% from bands, and the others would lose 3% or more.
@pytest.mark.parametrize(
    ("sizes", "path"),
    [
        ((2560, 8, 256, 7168, 256), "banded"),
        ((2048, 8, 256, 7168, 128), "banded"),
        ((1536, 8, 128, 2048, 768), "banded"),
        ((4096, 8, 256, 7168, 256), "fused"),
        ((4608, 8, 384, 7168, 256), "fused"),
        ((1536, 8, 128, 4096, 1536), "fused"),
    ],
)
def test_bands_last_while_l2_holds_one_beside_the_activations(sizes, path):
    assert path_of(sizes) == path


def test_a_larger_band_leaves_more_multiprocessors_to_the_sum():
    downs = [heuristics.choose_layer(t, 8, 256, 7168, 256, 132)[1] for t in (1024, 2048, 3072)]
    assert all(down.band for down in downs)
    assert downs[0].blocks > downs[1].blocks > downs[2].blocks


@given(
    tokens=st.integers(1, 5),
    top_k=st.integers(1, 20),
    experts=st.integers(1, 4096),
    hidden=st.integers(1, 40_000),
    inter=st.integers(1, 2048) | st.integers(1, 40_000),
    sms=st.sampled_from([1, 2, 78, 132]),
    form=st.builds(
        Form,
        st.sampled_from(ACTIVATIONS),
        weights=st.sampled_from([*STAGINGS]),
        operand=st.sampled_from(["fp8", "bf16"]),
    ),
)
def test_the_strip_kernels_fit_a_multiprocessor(tokens, top_k, experts, hidden, inter, sms, form):
    if choice := strip_choice.choose(tokens, top_k, experts, hidden, inter, sms, "hopper", form):
        both = strip_choice.specs(form, "bfloat16")
        sizes = [n + 1024 for n in strip_choice.shared_bytes(choice, both, top_k, hidden, inter)]
        whole = [
            count * slots // 8 for count, slots in zip(choice.stages, choice.slots, strict=True)
        ]
        assert (max if whole[0] == whole[1] else sum)(sizes) <= MULTIPROCESSOR and min(whole) >= 2
        assert all(1 <= count <= sms // tokens for count in choice.blocks)
        assert top_k * strips.ROWS <= strips.MATH_THREADS
        assert choice.prefetch % 16 == 0 and choice.prefetch * choice.blocks[0] <= hidden * inter


@given(
    tokens=st.integers(100, 6000) | st.integers(100, 10**6),
    top_k=st.integers(1, 10),
    experts=st.sampled_from([32, 128, 512]),
    hidden=st.integers(16, 2000).map(lambda lines: 64 * lines),
    inter=st.integers(100, 2048),
    sms=st.sampled_from([1, 78, 132]),
)
def test_bands_are_whole_tiles_and_each_has_a_count(tokens, top_k, experts, hidden, inter, sms):
    _, down = heuristics.choose_layer(tokens, top_k, experts, hidden, inter, sms)
    assert down.spec.banded == (down.band > 0)
    if down.band:
        assert down.band.bit_count() == 1 and down.band % down.spec.tile_n == 0
        assert 1 + ceil_div(hidden, down.band) <= SMALL_BLOCK and 1 <= down.blocks <= sms
