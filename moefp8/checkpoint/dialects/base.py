"""What every dialect says of a quantised weight."""

import abc
import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor

from moefp8.checkpoint import scales
from moefp8.checkpoint.formats import Declared, refuse
from moefp8.checkpoint.reader import DTYPES, Stored
from moefp8.checkpoint.weights import Packing, Stack
from moefp8.core.formats import Format, Weight

Read = Callable[[str], Tensor]


class Spelling(NamedTuple):
    """A tensor as its file has it."""

    name: str
    dtype: str
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape) * DTYPES.get(self.dtype, torch.float32).itemsize

    def holding(self, bits: Tensor) -> Tensor:
        return bits.contiguous().view(DTYPES[self.dtype]).view(self.shape)


class Listing:
    """All that is known of a checkpoint before a tensor is read."""

    def __init__(
        self, tensors: Mapping[str, Stored], declared: Declared, known: Callable[[str], bool]
    ) -> None:
        """`known` says whether the model has a place for a tensor."""
        self.tensors, self.declared, self.known = tensors, declared, known
        self.scales: dict[str, list[str]] = {}  # of each tensor that has any
        for name in tensors:
            named = scales.names_of(name, tensors)  # but a model may have a "scale" of its own
            if named := [n for n in named if "weight_scale" in n or not known(n)]:
                self.scales[name] = named

    def spelt(self, name: str) -> Spelling:
        return Spelling(name, self.tensors[name].dtype, self.tensors[name].shape)

    def check_shape(self, scale: str, needed: Sequence[int], codes: str) -> None:
        if (shape := self.tensors[scale].shape) != tuple(needed):
            raise ValueError(
                f"the scale {scale} must have shape {list(needed)} for {codes} of "
                f"{list(self.tensors[codes].shape)}, got {list(shape)}"
            )


@dataclasses.dataclass(frozen=True)
class Quantized(abc.ABC):
    """The tensors that stand for one float tensor. Each dialect is a subclass."""

    name: str  # that the float tensor would have
    shape: tuple[int, ...]  # likewise
    format: Format  # that holds its values
    parts: Mapping[str, Spelling]  # by their roles, of which "data" is the codes'
    turned: bool = False  # whether the float tensor is [..., K, N]

    @classmethod
    @abc.abstractmethod
    def find(cls, listing: Listing) -> Iterator[Self]:
        """Those that the model has a place for. Raises if one is misshapen."""

    @abc.abstractmethod
    def read(self, read: Read, stack: Stack) -> Weight:
        """Matrices [stack.count, N, K], in `format`."""

    @abc.abstractmethod
    def write(self, weight: Weight) -> dict[str, Tensor]:
        """The tensors for which `read` would give these matrices."""

    @property
    def names(self) -> set[str]:
        return {part.name for part in self.parts.values()}

    def by_rows(self, packing: Packing) -> Packing:
        """How the matrices of `read` hold the weights that the float tensor would hold so."""
        if packing.transposed != self.turned:
            refuse(f"{self.format.title} with groups across the output channels ({self.name})")
        return dataclasses.replace(packing, transposed=False)

    def matrices(
        self, read: Read, stack: Stack, device: torch.device | str
    ) -> Iterator[tuple[int, Weight | Tensor]]:
        """Each of the stack's weights with its slot. One that `format` cannot hold is floats."""
        packing, whole = self.by_rows(stack.packing), self.read(read, stack)
        for (index, part), slot in stack.slots.items():
            rows = (packing.rows(t[index], part) for t in self.format.tensors(whole))
            yield slot, self.format.record(*rows)

    def floats(self, read: Read) -> Tensor:
        """In float32."""
        refuse(f"{self.format.title} outside the routed experts ({self.name})")
