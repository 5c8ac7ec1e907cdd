"""All the layers of a cache, each in the fixed form of its kind."""

from typing import Any

from torch import Tensor
from transformers import Cache, DynamicCache

from moefp8.core.constants import round_up
from moefp8.hf.generation.cache.compressed import CompressedLayer, EarlyCompressedLayer
from moefp8.hf.generation.cache.form import Form, Frame, History
from moefp8.hf.generation.cache.index import ModelCache
from moefp8.hf.generation.cache.indexed import IndexedLayer, PackedIndexedLayer
from moefp8.hf.generation.cache.keys import FixedLayer
from moefp8.hf.generation.cache.states import FixedStates
from moefp8.hf.generation.obstacles import Obstacle

FORMS: list[type[Form]] = [  # a layer gets the first that takes it
    CompressedLayer,
    EarlyCompressedLayer,
    IndexedLayer,
    PackedIndexedLayer,
    FixedLayer,
    FixedStates,
]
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
    return tuple((type(layer), _form_of(layer).structure(layer)) for layer in cache.layers)


def _form_of(layer: Any) -> type[Form]:
    form = next((form for form in FORMS if form.takes(layer)), None)
    if form is None or getattr(layer, "record_past", False):
        raise Obstacle(f"its cache has a {type(layer).__name__}")
    return form


class FixedCache:
    """Room for `frame.capacity` tokens of each row of a cache like this one."""

    def __init__(self, like: Cache, frame: Frame) -> None:
        self.frame = frame
        self.layers = [_form_of(layer)(layer, frame, i) for i, layer in enumerate(like.layers)]
        self.for_model = ModelCache(layers=[layer.for_model for layer in self.layers])
        self.repeatable = all(layer.repeatable for layer in self.layers)
        self._tensors = self._own_tensors()
        self.nbytes = sum(t.nbytes for t in self._tensors)

    def check_addresses(self) -> None:
        if list(map(id, self._own_tensors())) != list(map(id, self._tensors)):
            raise Obstacle("the model moves its recurrent state at each step")

    def check_repeatable(self) -> None:
        if not self.repeatable:
            raise RuntimeError(
                "the last token changed after its step had begun, and this model's recurrent state "
                "cannot take a step back: pass disable_compile=True to generate"
            )

    def take(self, cache: Any, real: Tensor) -> None:
        """Move `cache` into this one. `real` [B, length] is false at its padding."""
        history, pairs = History(real), list(zip(self.layers, cache.layers, strict=True))
        for own, layer in pairs:
            own.take(layer, history)
        self.frame.counts.copy_(real.sum(1))
        self.frame.seen.fill_(history.length)
        for own, layer in pairs:  # only now, when nothing can still refuse
            own.empty(layer)

    def give_back(self, cache: Any, real: Tensor) -> None:
        """Leave `cache` as if it had itself taken all the tokens of `real`."""
        history = History(real)
        for own, layer in zip(self.layers, cache.layers, strict=True):
            own.give_back(layer, history)

    def _own_tensors(self) -> list[Tensor]:
        return [tensor for layer in self.layers for tensor in layer.tensors()]
