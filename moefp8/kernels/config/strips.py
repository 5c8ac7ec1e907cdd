"""The sizes and the shared memory of the strip kernels, which run the layer for a token or two.

A *strip* is 16 rows of weights: of one expert in the gate/up kernel, and of each of the token's
experts in the down kernel. A *unit* is 128 channels of 16 rows. The functions here take Python's
integers on the host, and traced ones in a kernel.
"""

from typing import NamedTuple

from moefp8.core.constants import round_up
from moefp8.kernels.config.spec import WARP
from moefp8.kernels.config.staging import ROW_BYTES

ROWS = 16
UNITS = 8  # in a stage, one for each math warp
UNIT_BYTES = ROWS * ROW_BYTES
STAGE_BYTES = UNITS * UNIT_BYTES
MATH_THREADS = UNITS * WARP
MAX_TOP_K = MATH_THREADS // ROWS  # a thread adds up one row of one expert
SCALE_LANES = 2 * UNITS  # of the loader: a unit's halves are gate and up, with a scale each
FULL_ARRIVALS, EMPTY_ARRIVALS = 1 + SCALE_LANES, UNITS
NOTE_BYTES = SCALE_LANES * 4 + 16  # a stage's scales and its two barriers
POSTED_BYTES = MAX_TOP_K * 4  # the ids that the loader has chosen, or their gates
ENTRY_BYTES = (ROWS + 2) * 4  # a unit's products, and their two scales


class Offsets(NamedTuple):
    """In shared memory. The stages come first."""

    vector: int  # [units, 128] in FP8, swizzled
    vector_scales: int
    board: int  # an entry for each unit of the strip in hand
    rows: int  # the down kernel's result and bias for each math thread, or the posted ids
    notes: int
    end: int


def offsets(stages: int, units: int) -> Offsets:
    """For strips of at most this many units."""
    units = round_up(units, UNITS)
    vector = stages * STAGE_BYTES
    vector_scales = vector + units * ROW_BYTES
    board = vector_scales + units * 4
    rows = board + units * ENTRY_BYTES
    notes = rows + MATH_THREADS * 8
    return Offsets(vector, vector_scales, board, rows, notes, notes + stages * NOTE_BYTES)
