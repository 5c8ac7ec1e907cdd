"""Choosing among the kernels that expand their weights in registers."""

from dataclasses import replace

from moefp8.core.constants import SCALE_BLOCK, ceil_div
from moefp8.kernels.config.spec import MMA_ROWS, UNGATED, WIDE, Epilogue, GemmSpec
from moefp8.kernels.tuning.costs import Shape
from moefp8.kernels.tuning.form import Form

TOKEN_TILES = (8, 16, 32, 64, WIDE)
TILE_ROWS = 24  # what a tile costs beyond its weights, in rows of them
FEWEST_STAGES = 4
HOT = 2.2  # deviations from the mean rows: for more, a second tile costs less than taller ones


def spec(form: Form, tile_m: int, tile_n: int, epilogue: Epilogue, gather: bool) -> GemmSpec:
    """The deepest stage of which there is room for enough."""
    depth = max(256 // tile_n, 1 if tile_m == WIDE else 2)
    own = GemmSpec(tile_m, tile_n, "none", epilogue, gather, depth, 12, False, *form[2:])
    while own.stages < FEWEST_STAGES and own.depth > 1:
        own = replace(own, depth=own.depth // 2)
    return own


def variants(form: Form, epilogue: Epilogue, gather: bool) -> list[GemmSpec]:
    """Every Spec that `pick` can return."""
    if epilogue.activation:
        widths = [SCALE_BLOCK if epilogue == UNGATED else 2 * SCALE_BLOCK]
        return [spec(form, m, n, epilogue, gather) for m in TOKEN_TILES for n in widths]
    tiles = [(m, n) for m in TOKEN_TILES for n in (MMA_ROWS, 128, 256) if n > MMA_ROWS or m <= 16]
    return [spec(form, *tile, epilogue, gather) for tile in tiles]


def pick(form: Form, shape: Shape, epilogue: Epilogue, gather: bool, sms: int) -> GemmSpec:
    """A tile that holds even a hot expert, so that weights are expanded once, in full waves."""
    mean = shape.height(0)
    hot = min(shape.most, mean + HOT * mean**0.5)
    tile_m = next((m for m in TOKEN_TILES if m >= hot), WIDE)

    def cost(choice: GemmSpec) -> int:
        tiles = shape.active * ceil_div(int(mean), tile_m) * ceil_div(shape.n, choice.columns)
        return ceil_div(tiles, sms) * (choice.tile_n + TILE_ROWS)

    return min((v for v in variants(form, epilogue, gather) if v.tile_m == tile_m), key=cost)
