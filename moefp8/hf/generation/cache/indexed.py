"""The fixed form of a sparse layer: keys and values, and the keys by which an indexer picks some.

The model's own indexer runs on it. Those of DeepSeek-V3.2 and GLM-5 have a key for each token.
"""

import functools
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from moefp8.hf.generation.attention.span import Span
from moefp8.hf.generation.cache.form import Frame, History, Varying
from moefp8.hf.generation.cache.keys import FixedLayer
from moefp8.hf.generation.obstacles import Obstacle

_STREAM = "indexer"


class IndexedLayer(FixedLayer):
    """For the earlier transformers, whose indexer keeps its padding as the attention does."""

    def __init__(self, like: Any, frame: Frame, index: int) -> None:
        super().__init__(like, frame, index)
        most, held = getattr(frame.config, "index_topk", None), self._held(like)
        if most is None or len(set(frame.config.layer_types)) > 1:
            raise Obstacle("its cache has an indexer that moefp8 does not know")
        make = functools.partial(Span, frame.batch, most, most, False, frame.device)
        self.span.chosen = frame.cursor((IndexedLayer, most), make)
        self.span.chosen.serve(*self.key_shape())
        self.index_keys = None  # GLM-5 has layers that take an earlier one's choice
        if held is not None:
            self.index_keys = held.new_zeros(frame.batch, self.span.size, held.shape[2])

    @classmethod
    def takes(cls, layer: Any) -> bool:
        return type(layer).__name__ == "DynamicIndexedLayer" and layer.is_initialized

    @classmethod
    def structure(cls, layer: Any) -> Hashable:
        held = cls._held(layer)
        return super().structure(layer), None if held is None else (held.dtype, held.shape[2])

    def tensors(self) -> list[Tensor]:
        return [t for t in (*super().tensors(), self.index_keys) if t is not None]

    def take(self, layer: Any, history: History) -> None:
        super().take(layer, history)
        if self.index_keys is not None:
            self._take_index(self.index_keys.zero_(), layer, history)

    def give_back(self, layer: Any, history: History) -> None:
        super().give_back(layer, history)
        if self.index_keys is not None:
            self._give_index_back(self.index_keys, layer, history)

    def varying(self) -> Varying:
        yield from super().varying()
        if self.index_keys is not None:
            yield self.index_keys, (0, 1)

    def update_indexer(self, keys: Tensor) -> Tensor:
        stored: Any = self.index_keys
        stored[self.rows, self.span.slots] = keys.squeeze(1)
        return stored

    @staticmethod
    def _held(layer: Any) -> Tensor | None:
        return layer.indexer_keys

    def _take_index(self, stored: Tensor, layer: Any, history: History) -> None:
        rows, columns, ranks = history.places(history.length)
        stored[rows, ranks] = layer.indexer_keys[rows, columns]

    def _give_index_back(self, stored: Tensor, layer: Any, history: History) -> None:
        layer.indexer_keys = stored.take_along_dim(history.ranks[..., None], 1)


class PackedIndexedLayer(IndexedLayer):
    """For the later transformers, whose indexer keeps no padding, and has a tally for its mask."""

    def __init__(self, like: Any, frame: Frame, index: int) -> None:
        super().__init__(like, frame, index)
        self.tally = frame.cursor(_Tally, functools.partial(_Tally, frame))
        masks = dict.fromkeys(frame.config.layer_types, self.tally.counts)
        frame.arguments.update(attention_mask=masks, moefp8_span=self.span)

    @classmethod
    def takes(cls, layer: Any) -> bool:
        known = type(layer).__name__ == "DynamicCompressedLayer" and layer.is_initialized
        return known and not layer.compression_tails and layer.compressed_states.keys() <= {_STREAM}

    def varying(self) -> Varying:
        yield from super().varying()
        yield from self.tally.varying()

    @staticmethod
    def _held(layer: Any) -> Tensor | None:
        return layer.compressed_states.get(_STREAM)

    def _take_index(self, stored: Tensor, layer: Any, history: History) -> None:
        stored[:, : history.length] = layer.compressed_states[_STREAM]

    def _give_index_back(self, stored: Tensor, layer: Any, history: History) -> None:
        unused = torch.arange(history.length, device=stored.device) > history.ranks[:, -1:]
        kept = stored[:, : history.length].masked_fill(unused[..., None], 0)
        layer.compressed_states[_STREAM] = kept


class _Tally:
    """How many real tokens lie before each place of the cache, and in all.

    The indexer finds this step's token in the last place, so its choice is clamped to the slot.
    """

    def __init__(self, frame: Frame) -> None:
        self.counts = frame.counts.new_zeros(frame.batch, frame.capacity + 1)

    def move_to(self, counts: Tensor) -> None:
        places = torch.arange(self.counts.shape[1], device=counts.device)
        self.counts.copy_(places.minimum(counts[:, None]) + (places == len(places) - 1))

    def varying(self) -> Varying:
        yield self.counts, (0, 1)
