"""What a stage holds of each format's weights. `device/formats` turns that into an operand."""

from typing import Any, NamedTuple

from moefp8.core.constants import MX_GROUP

STEP = 128  # channels along K that a main loop takes at a time
ROW_BYTES = 128  # of a swizzled row in shared memory
OWN = STEP // 4  # channels of a step that one thread expands, for each of its rows
TABLE_BYTES = 8  # the FP8 magnitudes of a code's low three bits, under one scale


class Plane(NamedTuple):
    """A tensor with entries of each row's own. It is column-major, and TMA brings it."""

    size: int  # of an entry, in bytes
    entries: int  # that a row has in one step


class Staging(NamedTuple):
    bits: int  # of a code
    planes: tuple[Plane, ...] = ()  # without any, the scales are float32, for 128 rows each
    tables: int = 0  # for an FP8 operand


STAGINGS = {
    "fp8": Staging(8),
    "mxfp4": Staging(4, (Plane(1, STEP // MX_GROUP),), tables=32),
}


def dealt(channel: Any) -> Any:
    """Where a channel lies among a token's 128, beside expanded weights.

    Thread q of each four expands channels 32 q to 32 q + 31, as they lie in memory. The MMA sees
    them in another order, and so the tokens are *dealt* to match. Fours stay together.
    """
    return (channel & 24) << 2 | (channel & 4) << 2 | (channel & 96) >> 3 | channel & 3
