"""The arithmetic by which threads share out weights that they expand."""

import itertools

import pytest
from variants import everything, name

from moefp8.core.formats import FORMATS
from moefp8.kernels.config import pairs, tiles
from moefp8.kernels.config.spec import BF16, MMA_ROWS, SWIGLU, TALL, WIDE, GemmSpec
from moefp8.kernels.config.staging import STAGINGS, STEP, dealt
from moefp8.kernels.tuning import expanding_choice
from moefp8.kernels.tuning.costs import Shape
from moefp8.kernels.tuning.form import Form

BF16_GEMMS = [
    spec
    for spec in everything("hopper") + everything("portable")
    if isinstance(spec, GemmSpec) and (spec.weights, spec.operand) == ("fp8", "bf16")
]


@pytest.mark.parametrize("own", FORMATS.values(), ids=FORMATS)
def test_a_stage_has_room_for_what_each_format_holds(own):
    staging = STAGINGS[own.family]
    planes = [field for field in own.fields[1:] if field.rows == 1 and field.channels]
    assert staging.bits * own.codes_per_byte == 8
    assert staging.row_factors == any(field.channels is None for field in own.fields)
    for plane, field in zip(staging.planes, planes, strict=True):
        assert plane.size == field.dtype.itemsize
        assert (
            plane.entries * field.channels in (STEP, 2 * STEP, 4 * STEP)[: 1 + 2 * staging.varies]
        )


def test_dealing_gives_each_thread_its_own_channels_where_the_mma_reads_them():
    for q, word, i in itertools.product(range(4), range(4), range(8)):
        channel = 32 * q + 8 * word + i
        # A register has four FP8 values or two BF16, and the four threads' registers take turns.
        assert dealt(channel) == 16 * (2 * word + i // 4) + 4 * q + i % 4
        assert dealt(channel, mixed=True) == dealt(channel - i + (0, 4, 1, 5, 2, 6, 3, 7).index(i))
        assert dealt(channel, "bf16") == 8 * (4 * word + i % 4) + 2 * q + i // 4


def test_a_threads_token_scales_lie_side_by_side():
    spec = GemmSpec(64, 256, weights="mxfp4")
    for group, q in itertools.product(range(0, 128, 16), range(4)):
        own = [group + 8 * j + 2 * q + i for j in range(2) for i in range(2)]
        assert list(map(spec.scale_slot, own)) == [group + 4 * q + i for i in range(4)]


@pytest.mark.parametrize(
    ("experts", "rows", "k", "tile_m"),
    [(64, 300, 4096, TALL), (64, 100, 4096, WIDE), (64, 300, 512, WIDE), (1, 256, 4096, WIDE)],
)
def test_the_tallest_tile_is_for_many_long_rows_that_fill_the_card(experts, rows, k, tile_m):
    shape, form = Shape(experts, experts * rows, 4096, 2048, k), Form(SWIGLU, weights="int4")
    assert expanding_choice.pick(form, shape, BF16, False, 132).tile_m == tile_m


@pytest.mark.parametrize("spec", BF16_GEMMS, ids=name)
def test_the_pairs_cover_a_tile_once_and_find_their_columns_rows(spec):
    places = list(itertools.product(range(4 * spec.math_groups), range(8), range(spec.passes)))
    assert sorted(pairs.row(spec, *place) for place in places) == list(range(0, spec.tile_n, 2))
    for warp, i, p in places:
        row, column = pairs.row(spec, warp, i, p), pairs.column(spec, warp, i, p)
        if spec.gated:  # a box has 64 gate rows and then their up rows
            box, half = divmod(row // MMA_ROWS, 2)
            assert (box * MMA_ROWS + row % MMA_ROWS, half) == (column, pairs.half(spec, i, p))
        else:
            assert row == column


def test_a_tall_tiles_warp_fills_whole_sectors_with_its_activations():
    for spec in (s for s in BF16_GEMMS if s.activates and s.tile_m >= MMA_ROWS):
        for warp in range(8):
            columns = [pairs.column(spec, warp, i, 0) + h for i in range(8) for h in range(2)]
            assert len({dealt(column, "bf16") // 16 for column in columns}) == 1


def test_half_tiles_find_their_up_rows_16_lanes_on_and_write_whole_steps():
    halved = [spec for spec in BF16_GEMMS if spec.shares_gates]
    assert halved
    for spec, warp, i in itertools.product(halved, range(8), range(4)):
        assert pairs.row(spec, warp, i + 4, 0) == pairs.row(spec, warp, i, 0) + MMA_ROWS
    for spec, n in itertools.product(halved, (16, 64, 80, 128, 704)):
        places = [tiles.place(spec, 1, n, item, 0) for item in range(tiles.items(spec, 1, n))]
        assert [place.column for place in places] == list(range(0, -(-n // STEP) * STEP, MMA_ROWS))
