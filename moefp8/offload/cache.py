"""One layer's experts: all but the first `kept` in host memory, and some in slots on a device."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from moefp8.core.autograd import ordinary_tensors
from moefp8.core.experts import Experts
from moefp8.core.formats import Weight
from moefp8.offload import twins
from moefp8.offload.rows import HostRows, Layout
from moefp8.offload.spread import Spread
from moefp8.offload.staging import Buffer, Group, turns_on
from moefp8.offload.twins import PLACE_BITS, Choice

MOST_EXPERTS = 2**PLACE_BITS

# A compiled graph hands over nothing but tensors, so a cache is found by its slots' address.
_caches = weakref.WeakValueDictionary[tuple[torch.device, int], "Cache"]()


class Cache:
    """It is filled by `write`."""

    @ordinary_tensors()
    def __init__(
        self,
        layout: Layout,
        experts: int,
        slots: int,
        kept: int,
        group: Group,
        index: int,
        device: torch.device,
    ) -> None:
        """`index` is the layer's position in its group."""
        self.layout, self.kept, self.group, self.index = layout, kept, group, index
        self.host = HostRows(experts - kept, layout.size)
        self.slots = torch.empty((slots, layout.size), dtype=torch.uint8, device=device)
        self.places = torch.arange(experts, dtype=torch.int32, device=device)
        self.scores = torch.zeros_like(self.places)
        self.counts = self.places.new_zeros(2, dtype=torch.int64)
        self._settle()

    @staticmethod
    def of(layer: Experts) -> "Cache":
        data = layer.gate_up.data
        cache = _caches.get((data.device, data.data_ptr()))
        if cache is None or layer.down.data.data_ptr() != cache.weights[1].data.data_ptr():
            raise RuntimeError(
                "the weights of offloaded experts have been replaced. Their parameters are only "
                "the slots on the GPU: give them new weights with load_state_dict"
            )
        return cache

    def _settle(self) -> None:
        device = self.slots.device
        if device.type == "cuda":
            self.host.pin(device)
        self.weights = self.layout.weights(self.slots)
        self.stage, self.turns = self.group.stage_on(device), turns_on(device)
        self.group.caches[self.index] = _caches[device, self.slots.data_ptr()] = self
        pairs = zip(*map(self.layout.tensors, (self.slots, self.host.rows)), strict=True)
        self.whole = [Spread(slots[: self.kept], rest) for slots, rest in pairs]

    @ordinary_tensors()
    def move(self, device: torch.device) -> None:
        key = self.slots.device, self.slots.data_ptr()
        with self.turns.take():
            self._forget_staged()
            own = self.slots, self.places, self.scores, self.counts
            self.slots, self.places, self.scores, self.counts = [t.to(device) for t in own]
        del _caches[key]
        self._settle()

    @torch.no_grad()
    def write(self, which: int, first: int, weight: Weight) -> None:
        """Gate/up (0) or down (1), of the experts from `first` on."""
        own = self.layout.format
        slots, rest = (self.layout.weights(rows)[which] for rows in (self.slots, self.host.rows))
        with self.turns.take():
            self._forget_staged()
            places = self.places.tolist()  # which also waits for all that reads the host's rows
            for given, here, there in zip(*map(own.tensors, (weight, slots, rest)), strict=True):
                for expert, values in enumerate(given, first):
                    if places[expert] < len(here):
                        here[places[expert]].copy_(values)
                    if expert >= self.kept:
                        there[expert - self.kept].copy_(values)

    def write_all(self, weights: Sequence[Weight]) -> None:
        for which, weight in enumerate(weights):
            self.write(which, 0, weight)

    def mend(self) -> None:
        """Copy again all that the tables say is on the device. A call may have ended midway."""
        self._forget_staged()
        held = self.places.argsort().int()[self.kept : len(self.slots)]
        self.copy(held, self.slots[self.kept :])

    def _forget_staged(self) -> None:
        for buffer in self.stage.buffers:
            buffer.wait()
            buffer.tags.zero_()

    def choose(self, ids: Tensor, every: bool) -> Choice:
        tables = self.places, self.scores, self.counts
        return self._path().choose(ids, *tables, self.kept, len(self.slots), every)

    def copy(self, wanted: Tensor, rows: Tensor) -> None:
        if len(wanted):
            self._path().copy(self.host.rows, self.kept, wanted, rows[: len(wanted)])

    def fill(self, buffer: Buffer, wanted: Tensor) -> None:
        """Copy those that the buffer does not hold already."""
        wanted = F.pad(wanted, (0, len(buffer.tags) - len(wanted)), value=-1)
        tags = wanted + (1 + self.index * (MOST_EXPERTS + 1))
        self.copy(torch.where(tags == buffer.tags, -1, wanted), buffer.rows)
        buffer.tags.copy_(tags)

    def _path(self) -> Any:
        if not self.slots.is_cuda:
            return twins
        from moefp8.offload import kernels  # it needs Triton

        return kernels

    def __getstate__(self) -> dict[str, Any]:
        sizes = len(self.places), len(self.slots), self.kept
        settings = self.layout, *sizes, self.group, self.index
        return {
            "settings": settings,
            "kept": self.slots[: self.kept].clone(),
            "host": self.host.rows,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        Cache.__init__(self, *state["settings"], device=state["kept"].device)  # type: ignore[misc]
        self.slots[: self.kept].copy_(state["kept"])
        self.host.rows.copy_(state["host"])
        with self.turns.take():
            self.mend()
