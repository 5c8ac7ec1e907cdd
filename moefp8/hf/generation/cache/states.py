"""The fixed form of recurrent states, and of layers that hold nothing."""

import copy
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers.cache_utils import LinearAttentionLayer

from moefp8.hf.generation.cache.form import Form, Frame, History, tensors_in


class FixedStates(Form):
    """A copy of the layer, since transformers itself writes these in place."""

    def __init__(self, like: Any, frame: Frame, index: int) -> None:
        self.layer = _cloned(like)
        self.repeatable = not self.tensors()

    @classmethod
    def takes(cls, layer: Any) -> bool:
        return type(layer) is LinearAttentionLayer or not tensors_in(layer)

    @classmethod
    def structure(cls, layer: Any) -> Hashable:
        return tuple((t.dtype, t.shape[1:]) for t in tensors_in(layer))

    def tensors(self) -> list[Tensor]:
        return tensors_in(self.layer)

    def take(self, layer: Any, history: History) -> None:
        for target, source in zip(self.tensors(), tensors_in(layer), strict=True):
            target.copy_(source)

    def give_back(self, layer: Any, history: History) -> None:
        vars(layer).update(vars(_cloned(self.layer)))

    @property
    def for_model(self) -> Any:
        return self.layer


def _cloned(layer: Any) -> Any:
    clone = copy.copy(layer)
    vars(clone).update(tree_map_only(Tensor, torch.clone, vars(layer)))
    return clone
