"""How much of each row's fixed cache a step sees, on the device."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from moefp8.hf.generation.attention.shares import Shares


class Span:
    """Where this step's token goes in the caches of one length, and how much of them it sees.

    A row's tokens lie at the start of its cache with no padding, so those in use are a prefix.
    A window wraps round. A chunk wraps too, and then sees only what it has written since.
    """

    def __init__(
        self, batch: int, capacity: int, window: int | None, chunked: bool, device: torch.device
    ) -> None:
        self.size, self.window, self.chunked = min(capacity, window or capacity), window, chunked
        self.slots = torch.zeros(batch, dtype=torch.long, device=device)
        self.visible = torch.zeros(batch, self.size, dtype=torch.bool, device=device)
        self.shares: dict[tuple[int, int], Shares] = {}
        self.chosen: Span | None = None  # of the keys that an indexer picks, in its order

    def serve(self, heads: int, width: int) -> None:
        """Prepare for keys of this shape."""
        if (heads, width) not in self.shares:
            rows, device = len(self.slots), self.slots.device
            self.shares[heads, width] = Shares(rows, heads, width, self.window, device)

    def move_to(self, counts: Tensor) -> None:
        size = self.visible.shape[1]  # which the compiler takes for a variable
        self.slots.copy_(counts % size)
        last = counts % size if self.chunked else counts.clamp(max=size - 1)
        self.visible.copy_(torch.arange(size, device=last.device) <= last[:, None])
        for shares in self.shares.values():
            shares.cover(last + 1)

    def varying(self) -> Iterator[tuple[Tensor, tuple[int, ...]]]:
        yield from ((self.visible, (0, 1)), (self.slots, (0,)))
        for shares in self.shares.values():
            yield from ((t, (0,)) for t in (shares.lengths, shares.firsts, shares.counts))
        if self.chosen is not None:
            yield from self.chosen.varying()

    def __getitem__(self, index: Any) -> Tensor:
        """Indexers take their mask from the attention's."""
        return self.visible[:, None, None][index]
