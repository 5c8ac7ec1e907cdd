"""The specification of the two kernels.

A layer's experts stand in an order, and the first of them are those in its slots. An expert's
*place* is its position in that order.
"""

from typing import NamedTuple

import torch
from torch import Tensor

# A call multiplies each score by MEMORY / 256, and adds USE to those of the experts that it needs.
MEMORY, USE = 200, 2**16
PLACE_BITS = 12  # which a score leaves free in 31


class Choice(NamedTuple):
    places: Tensor  # for each id, or -1 for one that is no expert's
    order: Tensor  # [E]: the expert in each place
    wanted: Tensor  # [E]: the same where it is needed and has yet to be copied, and otherwise -1


def choose(
    ids: Tensor, places: Tensor, scores: Tensor, counts: Tensor, kept: int, slots: int, every: bool
) -> Choice:
    """Move the needed experts into slots, in place of the idle ones with the lowest scores.

    Those for which no slot is left take the places that follow. The first `kept` slots never
    change. With `every`, all experts are taken to be needed, and nothing is learnt or counted.
    `counts` sums the experts that were needed, and those of them that were in no slot.
    """
    experts = torch.arange(len(places), dtype=torch.int32, device=places.device)
    needed = torch.isin(experts, ids) | every
    missing = needed & (places >= slots)
    if not every:
        scores.copy_(scores * MEMORY // 256 + needed * USE)
        counts += torch.stack([needed.sum(), missing.sum()])
    idle = experts[~needed & (places >= kept) & (places < slots)]
    leaving = idle[(scores[idle] * 2**PLACE_BITS + places[idle]).argsort()][: int(missing.sum())]
    places[experts[missing][: len(leaving)]] = places[leaving]
    places[leaving] = slots
    outside = places >= slots
    rest = torch.cat([experts[outside & needed], experts[outside & ~needed]])
    places[rest] = experts[slots:]
    order = places.argsort().int()
    known = (ids >= 0) & (ids < len(places))
    found = torch.where(known, places[torch.where(known, ids, 0)], -1)
    return Choice(found, order, torch.where(missing[order], order, -1))


def copy(host: Tensor, kept: int, wanted: Tensor, rows: Tensor) -> None:
    """Bring expert `wanted[i]` into `rows[i]`, unless it is -1. `host` starts at expert `kept`."""
    rows[wanted >= 0, : host.shape[1]] = host[wanted[wanted >= 0] - kept]
