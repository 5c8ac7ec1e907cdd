"""Which rows of a tile a thread multiplies, with BF16 operands.

Weights reach the MMA from registers, so any rows will do. In each pass a thread takes a *pair* of
adjacent ones: their scales then come in one load, and their results lie side by side with no
transposing. Lanes 4 i to 4 i + 3 share a pair. Those of an odd i take its rows in the other order,
so that eight lanes read different banks.

The functions take Python's integers in the tests, and traced ones in a kernel.
"""

from typing import Any

from moefp8.kernels.config.spec import MMA_ROWS, GemmSpec


def column(spec: GemmSpec, warp: Any, i: Any, p: int) -> Any:
    """The even column of the tile's result, to which the pair of pass p belongs."""
    if not spec.activates:
        return (8 * warp + i) * 2 * spec.passes + 2 * p
    if spec.shares_gates:
        return (4 * warp + i % 4) * 2
    if spec.tile_m < MMA_ROWS:
        return (8 * warp + i) * 2
    # Once they are dealt, a warp's columns fill a sector. That costs the scales' loads conflicts
    # between banks, for which only a tall tile has time.
    return i // 2 * 32 + warp // 2 * 8 + i % 2 * 4 + warp % 2 * 2


def half(spec: GemmSpec, i: Any, p: int) -> Any:
    """0 for a pair of gate rows, and 1 for their up rows: in the next pass, or 16 lanes on."""
    return i // 4 if spec.shares_gates else p * spec.gated


def row(spec: GemmSpec, warp: Any, i: Any, p: int) -> Any:
    """That pair's even row in a stage."""
    own = column(spec, warp, i, p)
    return own + own // MMA_ROWS * MMA_ROWS + half(spec, i, p) * MMA_ROWS if spec.gated else own
