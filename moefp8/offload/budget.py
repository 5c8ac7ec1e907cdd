"""Dividing the two memories among a model's layers."""

import contextlib
import re
from collections.abc import Sequence
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import psutil

from moefp8.core.constants import ceil_div
from moefp8.offload.staging import BUFFERS

HOST_SHARE = 0.9  # of the free host memory that may be pinned. It cannot be swapped
STAGED = 8  # a wave holds at most this part of a layer's experts
_UNITS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}


class Need(NamedTuple):
    """One layer's."""

    experts: int
    size: int  # of an expert's row
    whole: int  # of its weights as they are without offloading
    vectors: int  # of its biases and norms, which stay on the GPU


class Plan(NamedTuple):
    slots: int  # for each layer. One with no more experts than that stays as it is
    kept: int  # of those, the slots whose experts are nowhere else
    staged: int  # rows, for all layers
    gpu: int  # bytes
    host: int


def size_of(name: str, value: int | str) -> int:
    """Bytes, from a number of them or from text such as "40GB" or "37.5 GiB"."""
    if isinstance(value, bool) or not isinstance(value, int | str):
        raise TypeError(
            f'{name} must be a whole number of bytes or text like "40GB", got {value!r}'
        )
    # Not accelerate's parser, for which "40Gb" is 5 GB.
    found = re.fullmatch(
        r"\s*(\d+|\d*\.\d+(?=\s*[kmgt]))\s*(?:([kmgt])(i?)b|b?)\s*", str(value), re.I
    )
    if not found:
        raise ValueError(f'{name} must be a size like "40GB", "512MiB" or 1000000, got {value!r}')
    number, unit, binary = found.groups()
    return round(Fraction(number) * (1024 if binary else 1000) ** _UNITS[(unit or "").lower()])


def spelt(size: int) -> str:
    """Rounded up, so that a size that is said to be needed is enough."""
    unit, name = (
        (10**9, "GB") if size >= 10**9 else (10**6, "MB") if size >= 10**6 else (1000, "kB")
    )
    return f"{ceil_div(100 * size, unit) / 100:g} {name}"


def free_host_memory(freed: int = 0) -> int:
    """What may be pinned, once `freed` is. A container's limit counts, but not its cached files."""
    free, group = psutil.virtual_memory().available, Path("/sys/fs/cgroup")
    with contextlib.suppress(OSError, ValueError):  # there is no limit
        used = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
        free = min(
            free, int((group / "memory.max").read_text()) - int(used["anon"]) - int(used["shmem"])
        )
    return int(HOST_SHARE * (free + freed))


def plan(needs: Sequence[Need], top_k: int, gpu: int, host: int, name: str) -> Plan:
    """Layers get equally many slots, so that they compile alike. `name` is the GPU's argument.

    A fixed choice of experts is hit less often, so only what the host has no room for is kept.
    """
    most, row = max(need.experts for need in needs), max(need.size for need in needs)

    def taken(slots: int) -> int:
        return sum(n.vectors + (n.whole if n.experts <= slots else slots * n.size) for n in needs)

    def left(slots: int, kept: int) -> int:
        return sum((n.experts - kept) * n.size for n in needs if n.experts > slots)

    if taken(most) <= gpu:
        return Plan(most, most, 0, taken(most), 0)
    token = sum(n.vectors + n.whole * min(top_k, n.experts) // n.experts for n in needs)
    if gpu < (least := min(taken(most), max(token, taken(1) + row))):
        raise ValueError(
            f"{name} must hold the experts that one token uses, which is {spelt(least)} "
            f"({least} bytes), got {gpu} bytes"
        )
    # Streaming gets up to half of what one token's experts leave, and then whatever fills no slot.
    staged = max(1, min(BUFFERS * ceil_div(most, STAGED), (gpu - taken(top_k)) // row // 2))
    slots = max(count for count in range(1, most) if taken(count) + staged * row <= gpu)
    staged = min((gpu - taken(slots)) // row, BUFFERS * (most - slots))
    staged -= staged % min(BUFFERS, staged)
    for kept in range(max(0, slots - top_k) + 1):
        if left(slots, kept) <= host:
            return Plan(slots, kept, staged, taken(slots) + staged * row, left(slots, kept))
    raise ValueError(
        f"the experts take {spelt(taken(most))}. With {spelt(gpu)} on the GPU they need "
        f"{spelt(left(slots, kept))} of host memory, and there is {spelt(max(0, host))} for them"
    )
