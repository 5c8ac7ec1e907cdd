"""The fixed form of DeepSeek-V4's cache: a window of keys, and streams of compressed entries.

A stream pools each group of `rate` tokens into one entry. Where groups overlap, a token has two
halves: the second goes into its own group's entry, and the first into the next.
"""

from collections.abc import Hashable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from moefp8.hf.generation.cache.form import Frame, History, Varying
from moefp8.hf.generation.cache.keys import FixedLayer
from moefp8.hf.generation.obstacles import Obstacle


class Stream:
    """A token lies in the ring at its count modulo the ring's size, so a step can be repeated."""

    def __init__(self, tail: Tensor, entries: Tensor, capacity: int) -> None:
        batch, _, width = entries.shape
        self.rate = tail.shape[1] // (tail.shape[2] // (2 * width))
        self.ring = tail.new_zeros(tail.shape)  # [B, tokens in an entry, values and then gates]
        self.entries = entries.new_zeros(batch, -(-capacity // self.rate), width)
        self.biased: Tensor | None = None  # see `EarlyCompressedLayer`

    def tensors(self) -> list[Tensor]:
        return [t for t in (self.ring, self.entries, self.biased) if t is not None]

    def take(self, tail: Tensor, entries: Tensor, counts: Tensor) -> None:
        slots = self._tail_tokens(counts) % tail.shape[1]
        self.ring.scatter_(1, slots.expand_as(tail), tail)
        self.entries.zero_()[:, : entries.shape[1]] = entries

    def tail(self, counts: Tensor) -> Tensor:
        """The unfinished group, behind any that it overlaps, with zeros where no token is."""
        tokens = self._tail_tokens(counts)
        tail = self.ring.take_along_dim(tokens % self.ring.shape[1], 1)
        return tail.masked_fill((tokens < 0) | (tokens >= counts[:, None, None]), 0)

    def _tail_tokens(self, counts: Tensor) -> Tensor:
        ends = (counts // self.rate + 1) * self.rate
        return (ends[:, None] + torch.arange(-self.ring.shape[1], 0, device=ends.device))[..., None]


class CompressedLayer(FixedLayer):
    """Only the rewrite of DeepSeek-V4's attention can use it."""

    def __init__(self, like: Any, frame: Frame, index: int) -> None:
        super().__init__(like, frame, index)
        self.counts = frame.counts
        self.streams = {n: Stream(*held, frame.capacity) for n, held in self._held(like).items()}

    @classmethod
    def takes(cls, layer: Any) -> bool:
        known = type(layer).__name__ == "DynamicSlidingWindowCompressedLayer"
        return known and layer.is_initialized and bool(layer.compression_tails)

    @classmethod
    def structure(cls, layer: Any) -> Hashable:
        held = cls._held(layer).items()
        streams = ((n, t.dtype, t.shape[1:], e.dtype, e.shape[2]) for n, (t, e) in held)
        return super().structure(layer), *streams

    def clock(self) -> Tensor:
        """How many tokens of each row the streams have had before this step's."""
        return self.counts

    def horizon(self, positions: Tensor) -> Tensor:
        """The indexer may choose among the entries that end at this count or before it."""
        return self.counts

    def tensors(self) -> list[Tensor]:
        return [*super().tensors(), *(t for s in self.streams.values() for t in s.tensors())]

    def take(self, layer: Any, history: History) -> None:
        super().take(layer, history)
        for name, held in self._held(layer).items():
            self.streams[name].take(*held, self._counts(history))

    def empty(self, layer: Any) -> None:
        super().empty(layer)
        entries = self._entries(layer)
        entries.update({name: t.new_zeros(()).expand(t.shape) for name, t in entries.items()})

    def give_back(self, layer: Any, history: History) -> None:
        super().give_back(layer, history)
        for name, stream in self.streams.items():
            self._hand_over(layer, name, stream.tail(self._counts(history)), history.length)

    def varying(self) -> Varying:
        yield from super().varying()
        yield self.counts, (0,)
        for stream in self.streams.values():
            yield from ((t, (0, 1) if t is stream.entries else (0,)) for t in stream.tensors())

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        """The model's own attention calls this first."""
        raise Obstacle("its cache is compressed by a layer that does not act as DeepSeek-V4's do")

    @staticmethod
    def _counts(history: History) -> Tensor:
        return history.real.sum(1)

    @staticmethod
    def _entries(layer: Any) -> dict[str, Tensor]:
        return layer.compressed_states

    @classmethod
    def _held(cls, layer: Any) -> dict[str, tuple[Tensor, Tensor]]:
        """Each stream's tail and entries."""
        return {n: (tail, cls._entries(layer)[n]) for n, tail in layer.compression_tails.items()}

    def _hand_over(self, layer: Any, name: str, tail: Tensor, length: int) -> None:
        stream = self.streams[name]
        layer.compression_tails[name] = tail
        layer.compressed_states[name] = stream.entries[:, : -(-length // stream.rate)].clone()


class EarlyCompressedLayer(CompressedLayer):
    """The same for transformers 5.17 to 5.25, whose groups count padding as tokens.

    Of the group before the unfinished one, they keep the gates only with their bias added. So a
    stream has a second ring for those.
    """

    def __init__(self, like: Any, frame: Frame, index: int) -> None:
        super().__init__(like, frame, index)
        for name in getattr(like, "overlap_gate", ()):
            stream = self.streams[name]
            shape = *stream.ring.shape[:2], stream.entries.shape[2]
            stream.biased = stream.ring.new_zeros(shape, dtype=torch.float32)

    @classmethod
    def takes(cls, layer: Any) -> bool:
        known = type(layer).__name__ in ("DeepseekV4HCACache", "DeepseekV4CSACache")
        return known and layer.is_initialized

    def clock(self) -> Tensor:
        return self.seen.expand_as(self.counts)

    def horizon(self, positions: Tensor) -> Tensor:
        return positions.minimum(self.seen)

    def take(self, layer: Any, history: History) -> None:
        super().take(layer, history)
        for name, gates in getattr(layer, "overlap_gate", {}).items():
            if gates is not None:
                self._last_biased(name, history.length).copy_(gates)

    @staticmethod
    def _counts(history: History) -> Tensor:
        return history.ranks.new_full(history.real.shape[:1], history.length)

    @staticmethod
    def _entries(layer: Any) -> dict[str, Tensor]:
        return layer.compressed_kv

    @classmethod
    def _held(cls, layer: Any) -> dict[str, tuple[Tensor, Tensor]]:
        held, rate = {}, layer.compress_rate
        for name, entries in layer.compressed_kv.items():
            group = torch.cat([layer.buffer_kv[name], layer.buffer_gate[name]], 2)
            before = rate * hasattr(layer, "overlap_kv")
            tail = F.pad(group, (0, 0, before, rate - group.shape[1]))
            if before and layer.overlap_kv[name] is not None:
                tail[:, :rate, : entries.shape[2]] = layer.overlap_kv[name]
            held[name] = tail, entries
        return held

    def _hand_over(self, layer: Any, name: str, tail: Tensor, length: int) -> None:
        stream = self.streams[name]
        count, rest = divmod(length, stream.rate)
        group = tail[:, -stream.rate :][:, :rest]
        layer.buffer_kv[name], layer.buffer_gate[name] = group.chunk(2, 2)
        layer.compressed_kv[name] = stream.entries[:, :count].clone()
        layer.entry_count[name] = count
        if stream.biased is not None and count:
            layer.overlap_kv[name] = tail[:, : stream.rate, : stream.entries.shape[2]]
            layer.overlap_gate[name] = self._last_biased(name, length).clone()

    def _last_biased(self, name: str, length: int) -> Tensor:
        stream: Any = self.streams[name]
        return stream.biased.chunk(2, 1)[(length // stream.rate - 1) % 2]
