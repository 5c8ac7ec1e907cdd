"""What a config says of its checkpoint's format. The tensors have the last word."""

from collections.abc import Mapping
from typing import NamedTuple, NoReturn

from moefp8.core.formats import Format

# What one FP8 scale may cover.
TENSOR, CHANNEL, BLOCK, GROUP = "tensor", "channel", "block", "group"
ANY = frozenset((TENSOR, CHANNEL, BLOCK))


class Declared(NamedTuple):
    """What a `quantization_config` leads one to expect."""

    granularities: frozenset[str] = ANY
    fp8: bool = False  # whether any weight is
    experts: frozenset[Format] = frozenset()  # those that the routed experts may be held in
    foreign: bool = False  # moefp8 writes no such config
    groups: frozenset[int] = frozenset()  # the channels under one of INT4's scales
    zero_points: frozenset[bool] = frozenset()  # whether INT4 weights have them
    qweight: str | None = None  # how such a tensor lies: a key of `dialects.gptq.LAYOUTS`
    modules: Mapping[str, Format] = {}  # those that the config names one by one


class Unreadable(ValueError):
    """The format is not one that moefp8 reads."""


def refuse(name: str) -> NoReturn:
    raise Unreadable(
        f"this checkpoint is quantised as {name}, which moefp8 cannot read. It reads BF16, FP16 "
        "and FP32; FP8 e4m3 with a scale per tensor, row, 32 channels or 128x128 block; FP4 in "
        "groups of 16 or 32; and INT4 in groups of consecutive channels, a multiple of 32 to each"
    )
