"""Choosing among the Blackwell kernels. These rules are reasoned, not measured."""

from moefp8.core.constants import ceil_div
from moefp8.kernels.config.blackwell_spec import LANES, BlackwellSpec
from moefp8.kernels.config.spec import Epilogue

TOKEN_TILES = (16, 64, 128)
PAIRED_FROM = 64  # tokens in a tile: fewer are too little beside the weights to be worth sharing
MANY_TILES = 8  # of weights, among which one idle partner costs little


def variants(epilogue: Epilogue) -> list[BlackwellSpec]:
    """Every Spec that `pick` can return."""
    alone = [BlackwellSpec(m, LANES, "none", epilogue) for m in TOKEN_TILES]
    paired = [
        BlackwellSpec(m, LANES, "activations", epilogue) for m in TOKEN_TILES if m >= PAIRED_FROM
    ]
    return alone + paired


def pick(rows: float, n: int, epilogue: Epilogue) -> BlackwellSpec:
    """The smallest tile that holds an expert of this many rows, so that weights are read once."""
    tile_m = next((m for m in TOKEN_TILES if m >= rows), TOKEN_TILES[-1])
    width = ceil_div(n, LANES)
    paired = tile_m >= PAIRED_FROM and (width % 2 == 0 or width > MANY_TILES)
    return BlackwellSpec(tile_m, LANES, "activations" if paired else "none", epilogue)
