"""The model's view of a fixed cache, and a decoder layer's, which is the same for all of a kind."""

import dataclasses
from typing import Any

from torch import Tensor
from transformers import Cache

from moefp8.hf.generation.obstacles import Obstacle


class ModelCache(Cache):
    def update_compressed_states(self, states: Tensor, layer_idx: int, *args: Any) -> Tensor:  # type: ignore[override]
        """transformers' own takes no layer but its own."""
        layer: Any = self.layers[layer_idx]
        return layer.update_indexer(states)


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
        self.inner = ModelCache(layers=layers)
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
