"""What a stage holds of each format's weights. `device/formats` turns that into an operand."""

from typing import Any, NamedTuple

from moefp8.core.constants import MX_GROUP, NV_GROUP

STEP = 128  # channels along K that a main loop takes at a time
ROW_BYTES = 128  # of a swizzled row in shared memory
OWN = STEP // 4  # channels of a step that one thread expands, for each of its rows
TABLE_BYTES = 8  # the FP8 magnitudes of a code's low three bits, under one scale
OPERAND_BYTES = {"fp8": 1, "bf16": 2}


class Plane(NamedTuple):
    """A tensor with entries of each row's own. It is column-major, so that it comes in boxes."""

    size: int  # of an entry, in bytes
    entries: int  # that a row has in one step


class Staging(NamedTuple):
    bits: int  # of a code
    planes: tuple[Plane, ...] = ()  # without any, the scales are float32, for 128 rows each
    tables: int = 0  # for an FP8 operand
    varies: bool = False  # `Weights.shift` spaces the entries out
    row_factors: bool = False  # a float32 for each row, which multiplies its sums
    mixed: bool = False  # as FP8, eight channels come out in the order 0 4 1 5 2 6 3 7

    @property
    def row_bytes(self) -> int:
        """Of codes, for one step."""
        return STEP * self.bits // 8

    def plane_bytes(self, count: int | None = None) -> int:
        """For one row and one step: of the first `count` planes, or of all."""
        return sum(plane.size * plane.entries for plane in self.planes[:count])


STAGINGS = {
    "fp8": Staging(8),
    "mxfp4": Staging(4, (Plane(1, STEP // MX_GROUP),), tables=32),
    "int4": Staging(4, (Plane(2, STEP // OWN),), varies=True, mixed=True),
    "int4_zero": Staging(
        4, (Plane(2, STEP // OWN), Plane(1, STEP // OWN)), varies=True, mixed=True
    ),
    "nvfp4": Staging(4, (Plane(1, STEP // NV_GROUP),), tables=128, row_factors=True),
}


def dealt(channel: Any, operand: str = "fp8", mixed: bool = False) -> Any:
    """Where a channel lies among a token's 128, beside expanded weights.

    Thread q of each four expands channels 32 q to 32 q + 31, as they lie in memory. The MMA sees
    them in another order, and so the tokens are *dealt* to match. In FP8, fours stay together,
    unless they are `mixed`. In BF16, a register holds channels c and c + 4, whose codes are in the
    two halves of a word.
    """
    if operand == "bf16":
        return (channel & 24) << 2 | (channel & 3) << 3 | (channel & 96) >> 4 | (channel & 4) >> 2
    if mixed:
        channel = channel & 120 | (channel & 3) << 1 | (channel & 4) >> 2
    return (channel & 24) << 2 | (channel & 4) << 2 | (channel & 96) >> 3 | channel & 3
