"""The choice between the layer's paths stays within what their kernels can do."""

from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from variants import H100, H200, LAYER_PATHS

from moefp8.core.constants import ceil_div
from moefp8.kernels.config import strips
from moefp8.kernels.config.arguments import BY_L2, BY_LOADER, UNPAIRED
from moefp8.kernels.config.spec import ACTIVATIONS, SMALL_BLOCK
from moefp8.kernels.config.staging import STAGINGS
from moefp8.kernels.runtime import card as cards
from moefp8.kernels.runtime import launch
from moefp8.kernels.tuning import layer_choice, strip_choice
from moefp8.kernels.tuning.form import PLAIN, Form

MULTIPROCESSOR = 228 * 1024  # bytes of shared memory, of which each block's own kilobyte is part


def path_of(sizes, loop="hopper", form=PLAIN, card=H100):
    if strip_choice.choose(*sizes, 132, loop, form):
        return "strips"
    first, second = layer_choice.choose(*sizes, card, loop, form)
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


# On an H100, the first five gain 5 to 10% from bands, and the others would lose 2% or more.
@pytest.mark.parametrize(
    ("sizes", "path"),
    [
        ((2560, 8, 256, 7168, 256), "banded"),
        ((2048, 8, 256, 7168, 128), "banded"),
        ((1536, 8, 128, 2048, 768), "banded"),
        ((4096, 8, 256, 7168, 256), "banded"),
        ((4608, 8, 384, 7168, 256), "banded"),
        ((2600, 8, 160, 5120, 384), "fused"),
        ((1100, 8, 64, 2048, 1024), "fused"),
        ((2048, 8, 128, 2048, 768), "fused"),
        ((1536, 8, 128, 4096, 1536), "fused"),
    ],
)
def test_bands_last_while_l2_holds_one_beside_the_activations(sizes, path):
    assert path_of(sizes) == path


# On an H100, halving the first two bands or doubling the others costs 1 to 17%.
@pytest.mark.parametrize(
    ("sizes", "band"),
    [
        ((1024, 8, 256, 7168, 128), 512),
        ((2048, 8, 256, 7168, 128), 256),
        ((2048, 8, 160, 5120, 384), 128),
        ((3072, 8, 256, 7168, 256), 128),
    ],
)
def test_a_sum_that_lags_gets_bands_that_leave_room_for_the_activations(sizes, band):
    assert layer_choice.choose(*sizes, H100)[1].band == band


def test_a_larger_result_leaves_more_multiprocessors_to_the_sum():
    downs = [layer_choice.choose(t, 8, 256, 7168, 256, H100)[1] for t in (512, 1024, 2048)]
    assert all(down.band for down in downs)
    assert downs[0].blocks > downs[1].blocks > downs[2].blocks


def test_faster_memory_ends_bands_sooner_and_more_l2_widens_them():
    sizes = 2048, 8, 256, 7168, 256
    assert path_of(sizes) == "banded"
    assert path_of(sizes, card=H100._replace(bandwidth=H200.bandwidth)) == "fused"
    both = H100, H100._replace(l2=H200.l2)
    assert [layer_choice.choose(1024, *sizes[1:], card)[1].band for card in both] == [512, 1024]


@pytest.mark.parametrize(
    ("card", "tokens", "paired"),
    [(H100, 1024, BY_L2), (H100, 16384, BY_L2), (H200, 1024, BY_LOADER), (H200, 16384, UNPAIRED)],
)
def test_who_pairs_the_lines_of_weights_follows_the_bandwidth(card, tokens, paired):
    assert {c.paired for c in layer_choice.choose(tokens, 8, 256, 7168, 2048, card)} == {paired}


@pytest.mark.parametrize(
    ("tokens", "inter", "paired"),
    [(1024, 256, UNPAIRED), (1024, 512, BY_L2), (3072, 256, UNPAIRED)],
)
def test_l2_pairs_no_lines_of_a_banded_tile_that_is_wide_or_holds_whole_rows(tokens, inter, paired):
    down = layer_choice.choose(tokens, 8, 256, 7168, inter, H100)[1]
    assert down.band and down.paired == paired


@pytest.mark.parametrize(
    ("card", "tokens", "streamed"), [(H100, 2048, True), (H100, 3072, False), (H200, 4096, True)]
)
def test_weights_that_l2_pairs_are_not_streamed_through_a_crowded_one(card, tokens, streamed):
    assert layer_choice.choose(tokens, 8, 256, 7168, 256, card)[0].streamed == streamed


@pytest.mark.parametrize("card", [H100, H200])
def test_a_long_layer_multicasts_its_weights(card):
    assert {c.spec.share for c in layer_choice.choose(4096, 2, 8, 4096, 14336, card)} == {"weights"}


@pytest.mark.parametrize(
    ("clock", "bus", "bandwidth"),
    [(2_619_000, 5120, H100.bandwidth), (3_201_000, 6016, H200.bandwidth), (0, 256, 1e6)],
)
def test_a_card_is_known_by_its_numbers(monkeypatch, clock, bus, bandwidth):
    gpu = SimpleNamespace(memory_clock_rate=clock, memory_bus_width=bus, L2_cache_size=7)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: gpu)
    monkeypatch.setattr(launch, "multiprocessors", lambda device: 100)
    monkeypatch.setattr(cards, "_memory", cards._memory.__wrapped__)
    assert cards.of(torch.device("cuda", 0)) == (100, pytest.approx(bandwidth, rel=1e-3), 7)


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
        assert max(sizes) <= MULTIPROCESSOR and min(whole) >= 2
        assert sum(whole) > 12 or whole[0] == whole[1] or sum(sizes) <= MULTIPROCESSOR
        assert all(1 <= count <= sms // tokens for count in choice.blocks)
        assert top_k * strips.ROWS <= strips.MATH_THREADS
        assert choice.prefetch % 16 == 0 and choice.prefetch * choice.blocks[0] <= hidden * inter


@given(
    tokens=st.integers(100, 6000) | st.integers(100, 10**6),
    top_k=st.integers(1, 10),
    experts=st.sampled_from([32, 128, 512]),
    hidden=st.integers(16, 2000).map(lambda lines: 64 * lines),
    inter=st.integers(100, 2048),
    card=st.sampled_from([H100, H200, H100._replace(sms=1), H200._replace(sms=78)]),
)
def test_bands_are_whole_tiles_and_each_has_a_count(tokens, top_k, experts, hidden, inter, card):
    _, down = layer_choice.choose(tokens, top_k, experts, hidden, inter, card)
    assert down.spec.banded == (down.band > 0)
    if down.band:
        assert down.band.bit_count() == 1 and down.band % down.spec.tile_n == 0
        assert 2 + ceil_div(hidden, down.band) <= SMALL_BLOCK and 1 <= down.blocks <= card.sms
        assert down.width % 8 == 0 and down.band // 8 % down.width == 0
