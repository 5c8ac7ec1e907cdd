"""What the fixed form of a kind of cache layer must do, and what all forms share."""

import abc
import functools
from collections.abc import Callable, Hashable, Iterator
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from moefp8.hf.generation.attention.span import Span

Varying = Iterator[tuple[Tensor, tuple[int, ...]]]


class Cursor(Protocol):
    """Tensors that follow from the count of tokens, and that many layers read."""

    def move_to(self, counts: Tensor) -> None:
        """Write them in place. Each row has `counts` tokens before this step's."""

    def varying(self) -> Varying:
        """As a form's, since `move_to` is compiled."""


C = TypeVar("C", bound=Cursor)


class Frame:
    """What the layers of one fixed cache share."""

    def __init__(self, config: Any, batch: int, capacity: int, device: torch.device) -> None:
        self.config, self.batch, self.capacity, self.device = config, batch, capacity, device
        # Of each row's tokens: without its padding, and with it.
        self.counts = torch.zeros(batch, dtype=torch.long, device=device)
        self.seen = self.counts.new_zeros(())
        self.cursors: dict[Hashable, Any] = {}
        self.spans: dict[int | None, Span] = {}  # what the model gets for the mask of each window
        self.arguments: dict[str, Any] = {}  # and what else a step passes it

    def cursor(self, key: Hashable, make: Callable[[], C]) -> C:
        """One for all who ask with this key. It is moved before each step."""
        if key not in self.cursors:
            self.cursors[key] = make()
        return self.cursors[key]

    def span(self, window: int | None) -> Span:
        chunked = window is not None and window == getattr(self.config, "attention_chunk_size", 0)
        make = functools.partial(Span, self.batch, self.capacity, window, chunked, self.device)
        return self.spans.setdefault(window, self.cursor((Span, window), make))


class History:
    """Which of a dynamic cache's tokens are real, and which are padding."""

    def __init__(self, real: Tensor) -> None:
        self.real, self.length = real, real.shape[1]  # [B, length]
        self.ranks = (real.cumsum(1) - 1).clamp(min=0)  # among the row's real tokens
        self._places: dict[int, tuple[Tensor, Tensor, Tensor]] = {}

    @functools.cached_property
    def has_gaps(self) -> bool:
        return bool((self.real[:, :-1] & ~self.real[:, 1:]).any())

    def places(self, held: int) -> tuple[Tensor, Tensor, Tensor]:
        """The row, column and rank of each real token among the last `held` columns."""
        if held not in self._places:
            rows, columns = self.real[:, -held:].nonzero(as_tuple=True)
            self._places[held] = rows, columns, self.ranks[:, -held:][rows, columns]
        return self._places[held]


class Form(abc.ABC):
    """One layer of a dynamic cache, in tensors that never move. A step writes them in place.

    It is built as `Form(like, frame, index)`, with room for `frame.capacity` tokens of each row,
    and serves any later layer of the same `structure`. Building and `take` may raise an `Obstacle`.
    """

    # A step may start early, with a token that turns out to be wrong or unwanted. That is harmless
    # if it writes only what the right step will write again, and what `give_back` does not read.
    repeatable = True

    @abc.abstractmethod
    def __init__(self, like: Any, frame: Frame, index: int) -> None: ...

    @classmethod
    @abc.abstractmethod
    def takes(cls, layer: Any) -> bool: ...

    @classmethod
    @abc.abstractmethod
    def structure(cls, layer: Any) -> Hashable:
        """All that the form depends on, but for the layer's type, the batch and the length."""

    @abc.abstractmethod
    def tensors(self) -> list[Tensor]:
        """Those that are its own."""

    @abc.abstractmethod
    def take(self, layer: Any, history: History) -> None:
        """Copy the layer's contents, and leave nothing of earlier ones."""

    @abc.abstractmethod
    def give_back(self, layer: Any, history: History) -> None:
        """Leave the layer as if it had itself taken all these tokens."""

    def empty(self, layer: Any) -> None:  # noqa: B027
        """Free the layer's memory until `give_back`. It must still tell its length."""

    @property
    def for_model(self) -> Any:
        """What the model finds among its cache's layers."""
        return self

    def varying(self) -> Varying:
        """What a compiled layer reads, with the dimensions that follow batch (0) or capacity."""
        return iter(())


def tensors_in(layer: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(vars(layer)) if isinstance(leaf, Tensor)]
