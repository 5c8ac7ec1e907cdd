"""Choosing among the MXFP4 kernels."""

from moefp8.core.constants import SCALE_BLOCK, ceil_div
from moefp8.kernels.config.mxfp4_spec import MXFP4Spec
from moefp8.kernels.config.spec import MMA_ROWS, UNGATED, WIDE, Epilogue
from moefp8.kernels.tuning.costs import Shape

TOKEN_TILES = (8, 16, 32, 64, WIDE)
TILE_ROWS = 24  # what a tile costs beyond its weights, in rows of them


def spec(tile_m: int, tile_n: int, epilogue: Epilogue, gather: bool = False) -> MXFP4Spec:
    depth = max(256 // tile_n, 1 if tile_m == WIDE else 2)
    return MXFP4Spec(tile_m, tile_n, "none", epilogue, gather, depth, max_stages=12)


def variants(epilogue: Epilogue, gather: bool) -> list[MXFP4Spec]:
    """Every Spec that `pick` can return."""
    if epilogue.activation:
        widths = [SCALE_BLOCK if epilogue == UNGATED else 2 * SCALE_BLOCK]
        return [spec(m, n, epilogue, gather) for m in TOKEN_TILES for n in widths]
    tiles = [(m, n) for m in TOKEN_TILES for n in (MMA_ROWS, 128, 256) if n > MMA_ROWS or m <= 16]
    return [spec(*tile, epilogue, gather) for tile in tiles]


def pick(shape: Shape, epilogue: Epilogue, gather: bool, sms: int) -> MXFP4Spec:
    """A tile that holds even a hot expert, so that weights are expanded once, in full waves."""
    mean = shape.height(0)
    hot = min(shape.most, mean + 3 * mean**0.5)
    tile_m = next((m for m in TOKEN_TILES if m >= hot), WIDE)

    def cost(choice: MXFP4Spec) -> int:
        tiles = shape.active * ceil_div(int(mean), tile_m) * ceil_div(shape.n, choice.columns)
        return ceil_div(tiles, sms) * (choice.tile_n + TILE_ROWS)

    return min((v for v in variants(epilogue, gather) if v.tile_m == tile_m), key=cost)
