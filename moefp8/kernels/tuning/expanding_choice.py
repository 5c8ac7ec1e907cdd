"""Choosing among the kernels that expand their weights in registers."""

from dataclasses import replace

from moefp8.core.constants import SCALE_BLOCK, ceil_div
from moefp8.kernels.config.spec import (
    GATED,
    MMA_ROWS,
    TALL,
    UNGATED,
    WIDE,
    Epilogue,
    GemmSpec,
    Loop,
    PortableSpec,
)
from moefp8.kernels.tuning.costs import Shape
from moefp8.kernels.tuning.form import Form

TOKEN_TILES = (8, 16, 32, 64, WIDE)
PORTABLE_TILES = (16, 32, 64)
TILE_ROWS = 24  # what a tile costs beyond its weights, in rows of them
PORTABLE_TILE_ROWS = 160  # there every warp loads the tokens, however narrow the tile
EXPANDING = 130  # what expanding a tile's weights to FP8 costs, in tokens
LONG = 2048  # channels, below which the tallest tile's ends cost what its steps save
FEWEST_STAGES = 4
HOT = 2.2  # deviations from the mean rows: for more, a second tile costs less than taller ones


def spec(form: Form, tile_m: int, tile_n: int, epilogue: Epilogue, gather: bool) -> GemmSpec:
    """The deepest stage of which there is room for enough."""
    crowded = form.operand == "fp8" and tile_m >= (WIDE if gather else TALL)  # in its registers
    depth = 1 if crowded else max(256 // tile_n, 1 if tile_m == WIDE else 2)
    own = GemmSpec(tile_m, tile_n, "none", epilogue, gather, depth, 12, False, *form[2:])
    while own.stages < FEWEST_STAGES and own.depth > 1:
        own = replace(own, depth=own.depth // 2)
    return own


def _portable(form: Form, epilogue: Epilogue, gather: bool) -> list[GemmSpec]:
    """To keep them few, SwiGLU has none of its own, and only the shortest is narrow."""
    tiles = [(m, 128 if epilogue == UNGATED else 256, 1) for m in PORTABLE_TILES]
    if epilogue != UNGATED:
        tiles.insert(0, (TOKEN_TILES[0], 128 if epilogue.activation else MMA_ROWS, 2))
        epilogue = GATED if epilogue.activation else epilogue
    return [
        PortableSpec(m, n, "none", epilogue, gather, depth, 12, False, *form[2:])
        for m, n, depth in tiles
    ]


def variants(form: Form, epilogue: Epilogue, gather: bool, loop: Loop = "hopper") -> list[GemmSpec]:
    """Every Spec that `pick` can return."""
    if loop != "hopper":
        return _portable(form, epilogue, gather)
    if epilogue.activation:
        widths = [SCALE_BLOCK if epilogue == UNGATED else 2 * SCALE_BLOCK]
        return [spec(form, m, n, epilogue, gather) for m in TOKEN_TILES for n in widths]
    tiles = [(m, n) for m in TOKEN_TILES for n in (MMA_ROWS, 128, 256) if n > MMA_ROWS or m <= 16]
    tiles += [(TALL, 128)] * (form.operand == "fp8")
    return [spec(form, *tile, epilogue, gather) for tile in tiles]


def pick(
    form: Form, shape: Shape, epilogue: Epilogue, gather: bool, sms: int, loop: Loop = "hopper"
) -> GemmSpec:
    """A tile that holds even a hot expert, so that weights are expanded once, in full waves."""
    mean = shape.height(0)
    hot = min(shape.most, mean + HOT * mean**0.5)
    specs = variants(form, epilogue, gather, loop)
    specs = [own for own in specs if own.tile_m < TALL or shape.k >= LONG]
    tallest = next((own.tile_m for own in specs if own.tile_m >= hot), specs[-1].tile_m)
    if form.operand == "fp8" and mean <= MMA_ROWS:  # a second tile, on four warpgroups, costs less
        tallest = min(tallest, MMA_ROWS)
    shortest, overhead = min(tallest, WIDE), TILE_ROWS
    if loop != "hopper":  # the shortest tile is only narrow, and the next stands for its wide form
        tallest, overhead = max(tallest, PORTABLE_TILES[0]), PORTABLE_TILE_ROWS

    def cost(choice: GemmSpec) -> float:
        height = ceil_div(int(mean), choice.tile_m)
        tiles = shape.active * height * ceil_div(shape.n, choice.columns)
        return ceil_div(tiles, sms) * (choice.tile_n + overhead) * (EXPANDING + mean / height)

    return min((own for own in specs if shortest <= own.tile_m <= tallest), key=cost)
