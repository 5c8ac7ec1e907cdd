"""A cache at fixed addresses. It takes over from the prompt's `DynamicCache`, and hands back."""

import copy
import dataclasses
import functools
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers import Cache, DynamicCache, DynamicLayer
from transformers.cache_utils import (
    CacheLayerMixin,
    DynamicSlidingWindowLayer,
    LinearAttentionLayer,
)

from moefp8.core.constants import round_up
from moefp8.hf.generation.attention import Span
from moefp8.hf.generation.obstacles import Obstacle

_SMALLEST = 512


def capacity_for(tokens: int) -> int:
    """Room for these tokens. Each size costs a capture, and a long cache wastes a fifth at most."""
    stride = max(_SMALLEST, 2 ** (tokens.bit_length() - 3))
    return round_up(tokens, stride)


def structure_of(cache: Any) -> tuple[Any, ...]:
    """All that a `FixedCache` for this one depends on, but for the batch and the length."""
    if type(cache) is not DynamicCache or cache.offloading:
        kind = "offloaded" if type(cache) is DynamicCache else f"a {type(cache).__name__}"
        raise Obstacle(f"its cache is {kind}")
    for layer in cache.layers:
        known = type(layer) in (DynamicLayer, DynamicSlidingWindowLayer, LinearAttentionLayer)
        if (_tensors(layer) and not known) or getattr(layer, "record_past", False):
            raise Obstacle(f"its cache has a {type(layer).__name__}")
    return tuple(
        (
            type(layer),
            _window(layer),
            *((t.dtype, t.shape[1:2], t.shape[3:]) for t in _tensors(layer)),
        )
        for layer in cache.layers
    )


class FixedLayer(CacheLayerMixin):
    """One layer's keys and values, [B, heads, size, D]."""

    def __init__(self, like: Any, span: Span, rows: Tensor, seen: Tensor) -> None:
        super().__init__()
        self.keys, self.values = (
            t.new_zeros(*t.shape[:2], span.size, t.shape[3]) for t in _keys_and_values(like)
        )
        self.span, self.rows, self.seen = span, rows, seen
        self.is_initialized, self.is_sliding = True, like.is_sliding

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        stored: Any = self.keys, self.values
        for target, new in zip(stored, (key_states, value_states), strict=True):
            target[self.rows, :, self.span.slots] = new.squeeze(2)
        return stored

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        """There is nothing left to make."""

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.span.size, 0

    def get_seq_length(self) -> Any:
        return self.seen

    def get_max_length(self) -> int:
        return self.span.size


class FixedCache:
    """Room for `capacity` tokens of each row of a cache like this one."""

    def __init__(
        self, like: Cache, batch: int, capacity: int, chunk: int | None, device: torch.device
    ) -> None:
        attending = [layer for layer in like.layers if _holds_keys(layer)]
        self.spans: dict[int | None, Span] = {}
        for window in {_window(layer) for layer in attending}:
            heads = {_keys_and_values(a)[0].shape[1] for a in attending if _window(a) == window}
            size, chunked = min(capacity, window or capacity), bool(chunk) and window == chunk
            self.spans[window] = Span(batch, size, heads, chunked, device)
        self.rows = torch.arange(batch, device=device)
        self.counts = torch.zeros_like(self.rows)  # of each row's tokens, without its padding
        self.seen = self.rows.new_zeros(())  # with it
        self.layers: list[Any] = [
            FixedLayer(layer, self.spans[_window(layer)], self.rows, self.seen)
            if _holds_keys(layer)
            else _cloned(layer)
            for layer in like.layers
        ]
        self.for_model = Cache(layers=self.layers)
        self.states = self._states()
        self.nbytes = sum(t.nbytes for layer in self.layers for t in _tensors(layer))

    def begin_step(self) -> None:
        for span in self.spans.values():
            span.move_to(self.counts)

    def end_step(self) -> None:
        self.counts.add_(1)
        self.seen.add_(1)
        if list(map(id, self._states())) != list(map(id, self.states)):
            raise Obstacle("the model moves its recurrent state at each step")

    def undo_step(self) -> None:
        """The next step then writes the same slots again."""
        if self.states:
            raise RuntimeError(
                "the last token changed after its step had begun, and this model's recurrent state "
                "cannot take a step back: pass disable_compile=True to generate"
            )
        self.counts.sub_(1)
        self.seen.sub_(1)

    def take(self, cache: Any, real: Tensor) -> None:
        """Move `cache` into this one. `real` [B, length] is false at its padding."""
        windows = self.spans.keys() - {None}
        if windows and bool((real[:, :-1] & ~real[:, 1:]).any()):
            raise Obstacle("a row has padding after its first token, inside a sliding window")
        ranks = real.cumsum(1) - 1

        @functools.cache
        def places(held: int, size: int) -> tuple[Tensor, Tensor, Tensor]:
            rows, columns = real[:, -held:].nonzero(as_tuple=True)
            return rows, columns, ranks[:, -held:][rows, columns] % size

        for own, layer in zip(self.layers, cache.layers, strict=True):
            for target, source in zip(_tensors(own), _tensors(layer), strict=True):
                if isinstance(own, FixedLayer):
                    rows, columns, slots = places(source.shape[2], own.span.size)
                    target.zero_()  # an earlier call's NaN would survive a weight of zero
                    target[rows, :, slots] = source[rows, :, columns]
                else:
                    target.copy_(source)
        self.counts.copy_(real.sum(1))
        self.seen.fill_(real.shape[1])
        for layer in filter(_holds_keys, cache.layers):  # their memory goes, and their length stays
            layer.keys, layer.values = (
                t.new_zeros(()).expand(t.shape) for t in _keys_and_values(layer)
            )

    def give_back(self, cache: Any, real: Tensor) -> None:
        """Leave `cache` as if it had itself taken all the tokens of `real`."""
        ranks, length = (real.cumsum(1) - 1).clamp(min=0), real.shape[1]
        for own, layer in zip(self.layers, cache.layers, strict=True):
            if not isinstance(own, FixedLayer):
                vars(layer).update(vars(_cloned(own)))
                continue
            held = length
            if window := _window(layer):
                held, layer.cumulative_length = min(length, window - 1), length
            slots = ranks[:, None, length - held :, None] % own.span.size
            layer.keys, layer.values = (
                t.gather(2, slots.expand(-1, t.shape[1], -1, t.shape[3])) for t in _tensors(own)
            )

    def _states(self) -> list[Tensor]:
        others = (layer for layer in self.layers if not isinstance(layer, FixedLayer))
        return [tensor for layer in others for tensor in _tensors(layer)]


@dataclasses.dataclass(frozen=True, eq=False)
class LayerIndex:
    """Stands for `layer_idx` in a compiled layer, so that all layers of a kind look alike.

    It is no number: a model that computes with its index fails, where a zero would mislead it.
    """

    value: int

    def __eq__(self, other: object) -> bool:
        raise Obstacle("the model's layers compute with their index")

    def __bool__(self) -> bool:
        return self == 0


class LayerCache:
    """The part of a cache that one decoder layer uses, addressed by `LayerIndex`."""

    def __init__(self, layers: list[Any]) -> None:
        self.inner = Cache(layers=layers)
        self.layers = _ByIndex(layers)

    def __getattr__(self, name: str) -> Any:
        method = getattr(self.inner, name)

        def call(*args: Any, **kwargs: Any) -> Any:
            return method(*map(_index, args), **{key: _index(kwargs[key]) for key in kwargs})

        return call if callable(method) else method


class _ByIndex:
    def __init__(self, layers: list[Any]) -> None:
        self.layers = layers

    def __getitem__(self, index: LayerIndex) -> Any:
        return self.layers[index.value]


def _index(argument: Any) -> Any:
    return argument.value if isinstance(argument, LayerIndex) else argument


def _holds_keys(layer: Any) -> bool:
    return isinstance(layer, DynamicLayer) and layer.is_initialized


def _keys_and_values(layer: Any) -> list[Tensor]:
    return [layer.keys, layer.values]


def _window(layer: Any) -> int | None:
    return getattr(layer, "sliding_window", None)


def _tensors(layer: Any) -> list[Tensor]:
    if isinstance(layer, FixedLayer) or _holds_keys(layer):
        return _keys_and_values(layer)
    return [leaf for leaf in tree_leaves(vars(layer)) if isinstance(leaf, Tensor)]


def _cloned(layer: Any) -> Any:
    clone = copy.copy(layer)
    vars(clone).update(tree_map_only(Tensor, torch.clone, vars(layer)))
    return clone
