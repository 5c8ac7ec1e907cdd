"""The fixed form of keys and values, whole or in a window."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicLayer
from transformers.cache_utils import CacheLayerMixin, DynamicSlidingWindowLayer

from moefp8.hf.generation.cache.form import Form, Frame, History, Varying
from moefp8.hf.generation.obstacles import Obstacle


class FixedLayer(Form, CacheLayerMixin):
    """One layer's keys and values, [B, heads, size, D]."""

    keys: Tensor
    values: Tensor

    def __init__(self, like: Any, frame: Frame, index: int) -> None:
        CacheLayerMixin.__init__(self)
        self.span, self.seen = frame.span(_window(like)), frame.seen
        batch, heads, _, width = like.keys.shape
        shape, self.widths = (batch, heads, self.span.size), [t.shape[3] for t in _stored(like)]
        # A latent cache's "values" are its keys' rotated part. Side by side, they make one key.
        self.latents = None
        if heads == 1 and width > self.widths[1]:
            self.latents = like.keys.new_zeros(*shape, sum(self.widths))
            self.keys, self.values = self.latents.split(self.widths, 3)
        else:
            self.keys, self.values = (t.new_zeros(*shape, t.shape[3]) for t in _stored(like))
        self.span.serve(*self.key_shape())
        self.is_initialized, self.is_sliding = True, like.is_sliding

    @classmethod
    def takes(cls, layer: Any) -> bool:
        return type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) and layer.is_initialized

    @classmethod
    def structure(cls, layer: Any) -> Hashable:
        return _window(layer), *((t.dtype, t.shape[1], t.shape[3]) for t in _stored(layer))

    def tensors(self) -> list[Tensor]:
        return _stored(self) if self.latents is None else [self.latents]

    @property
    def rows(self) -> Tensor:
        """Made anew, so that a compiled write need not load it."""
        return torch.arange(self.span.slots.shape[0], device=self.span.slots.device)

    def key_shape(self) -> tuple[int, int]:
        """The heads and their width."""
        return self.keys.shape[1], self.widths[0] if self.latents is None else sum(self.widths)

    def take(self, layer: Any, history: History) -> None:
        if _window(layer) and history.has_gaps:
            raise Obstacle("a row has padding after its first token, inside a sliding window")
        rows, columns, ranks = history.places(layer.keys.shape[2])
        slots = ranks % self.span.size
        for target, source in zip(_stored(self), _stored(layer), strict=True):
            target.zero_()  # an earlier call's NaN would survive a weight of zero
            target[rows, :, slots] = source[rows, :, columns]

    def empty(self, layer: Any) -> None:
        layer.keys, layer.values = (t.new_zeros(()).expand(t.shape) for t in _stored(layer))

    def give_back(self, layer: Any, history: History) -> None:
        held = length = history.length
        if window := _window(layer):
            held, layer.cumulative_length = min(length, window - 1), length
        slots = history.ranks[:, None, length - held :, None] % self.span.size
        layer.keys, layer.values = (
            t.gather(2, slots.expand(-1, t.shape[1], -1, t.shape[3])) for t in _stored(self)
        )

    def varying(self) -> Varying:
        yield from ((t, (0, 2)) for t in FixedLayer.tensors(self))
        yield from self.span.varying()

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        if self.latents is not None:
            new = torch.cat((key_states, value_states), 3)
            self.latents[self.rows, :, self.span.slots] = new.squeeze(2)
            return self.latents.split(self.widths, 3)
        for target, new in zip(_stored(self), (key_states, value_states), strict=True):
            target[self.rows, :, self.span.slots] = new.squeeze(2)
        return self.keys, self.values

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        """There is nothing left to make."""

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.span.size, 0

    def get_seq_length(self) -> Any:
        return self.seen

    def get_max_length(self) -> int:
        return self.span.size


def _stored(layer: Any) -> list[Tensor]:
    return [layer.keys, layer.values]


def _window(layer: Any) -> int | None:
    return getattr(layer, "sliding_window", None)
