"""The sizes and the shared memory of the strip kernels that expand their weights.

A row's sums must be added in the GEMM's order, and with BF16 operands that order is the tensor
cores' own. So a warp takes a *piece*, which is 16 rows of one matrix, from its first channel to its
last. A strip's pieces are its gate and up, or in the down kernel those of each expert. A stage has
*slots*, each with 128 bytes of one piece's rows.

The functions here take Python's integers on the host, and traced ones in a kernel.
"""

from typing import NamedTuple

from moefp8.core.constants import blocks, ceil_div, round_up
from moefp8.kernels.config.spec import StripSpec
from moefp8.kernels.config.staging import OPERAND_BYTES, ROW_BYTES, STEP, TABLE_BYTES
from moefp8.kernels.config.strips import POSTED_BYTES, ROWS, STAGE_BYTES, UNIT_BYTES, UNITS

COLUMNS = 8  # of a product: the experts whose vectors one warpgroup can reach
NOTE_BYTES = UNITS * 4 + 16  # a stage's block scales and its two barriers
ENTRY_BYTES = ROWS * 8  # a piece's biases and sums


def depth(spec: StripSpec) -> int:
    """The steps in a stage."""
    return ROW_BYTES // spec.staging.row_bytes


def steps(spec: StripSpec, k: int) -> int:
    """Of a piece, in whole stages."""
    return round_up(blocks(k), depth(spec))


def full_arrivals(spec: StripSpec) -> int:
    return 1 if spec.staging.planes else 1 + UNITS


def plane_bytes(spec: StripSpec, count: int | None = None) -> int:
    """In a slot: of the first `count` planes, or of all."""
    return ROWS * depth(spec) * spec.staging.plane_bytes(count)


def per_strip(spec: StripSpec, experts: int) -> int:
    """Pieces. With more experts than columns, no warpgroup may span two strips."""
    if not spec.down:
        return 1 + spec.gated
    return experts + (experts > COLUMNS) * (round_up(experts, 4) - experts)


def strips(spec: StripSpec, n: int, experts: int) -> int:
    """Of a token with this many experts."""
    return ceil_div(n, ROWS) * (1 if spec.down else experts)


class Offsets(NamedTuple):
    """The slots' codes come first."""

    planes: int
    vector: int  # the operand's chunks of 16 bytes, with those of the experts taking turns
    vector_scales: int
    tables: int
    posted: int
    notes: int
    board: int  # an entry for each of the block's pieces


def offsets(spec: StripSpec, stages: int, slots: int, k: int, top_k: int) -> Offsets:
    units = steps(spec, k) * (top_k if spec.down else 1)
    planes = round_up(stages * slots * UNIT_BYTES, STAGE_BYTES)  # routing borrows that much
    vector = planes + stages * slots * plane_bytes(spec)
    vector_scales = vector + units * STEP * OPERAND_BYTES[spec.operand]
    tables = vector_scales + round_up(units * 4, 16)
    posted = tables + spec.staging.tables * TABLE_BYTES
    notes = posted + POSTED_BYTES
    return Offsets(
        planes, vector, vector_scales, tables, posted, notes, notes + stages * NOTE_BYTES
    )


def shared_bytes(
    spec: StripSpec, stages: int, slots: int, n: int, k: int, top_k: int, grid: int
) -> int:
    most = ceil_div(strips(spec, n, top_k), grid) * per_strip(spec, top_k)
    return offsets(spec, stages, slots, k, top_k).board + most * ENTRY_BYTES
