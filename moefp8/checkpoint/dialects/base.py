"""What every dialect says of a quantised weight."""

import abc
import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from moefp8.checkpoint import scales
from moefp8.checkpoint.formats import Declared, refuse
from moefp8.checkpoint.reader import DTYPES, Stored
from moefp8.checkpoint.weights import Packing, Stack
from moefp8.core.formats import Format, Weight, nibbles

Read = Callable[[str], Tensor]
Kept = Mapping[str, Tensor]  # stored tensors that a model remembers, by their names
BYTES = ("U8", "I8")
PACKED = "_packed"  # compressed-tensors puts this after the name of codes
CODES = 16


class Misfit(Exception):
    """A dialect cannot hold this weight, as it is now."""


def viewed(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """The bits of each row in another type, whatever the strides."""
    return tensor.contiguous().view(-1).view(dtype).view(*tensor.shape[:-1], -1)


class Spelling(NamedTuple):
    """A tensor as its file has it."""

    name: str
    dtype: str
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape) * DTYPES.get(self.dtype, torch.float32).itemsize

    def holding(self, bits: Tensor) -> Tensor:
        return viewed(bits, DTYPES[self.dtype]).view(self.shape)

    def zeros(self) -> Tensor:
        return torch.zeros(self.shape, dtype=DTYPES[self.dtype], device="cpu")


class Listing:
    """All that is known of a checkpoint before a tensor is read."""

    def __init__(
        self, tensors: Mapping[str, Stored], declared: Declared, known: Callable[[str], bool]
    ) -> None:
        """`known` says whether the model has a place for a tensor."""
        self.tensors, self.declared, self.known = tensors, declared, known
        self.taken: set[str] = set()  # by the weights that have been found
        self.scales: dict[str, list[str]] = {}  # of each tensor that has any
        for name in tensors:
            named = scales.names_of(name, tensors)  # but a model may have a "scale" of its own
            if named := [n for n in named if "weight_scale" in n or not known(n)]:
                self.scales[name] = named

    def spelt(self, name: str) -> Spelling:
        return Spelling(name, self.tensors[name].dtype, self.tensors[name].shape)

    def parts(self, **names: str) -> dict[str, Spelling]:
        """Those of these tensors that there are."""
        return {role: self.spelt(name) for role, name in names.items() if name in self.tensors}

    def float_name(self, weight: str) -> str | None:
        """The model's name for it. Tools add ".weight" to that of fused experts."""
        return next(filter(self.known, (weight, weight.removesuffix(".weight"))), None)

    def codes(self, *dtypes: str) -> Iterator[tuple[str, str, dict[str, Spelling]]]:
        """The matrices of these types that stand under a weight's name, or its packed one.

        Each with its float name, the start of its companions' names, and its data and scale.
        """
        for codes, stored in self.tensors.items():
            if stored.dtype not in dtypes or len(stored.shape) < 2 or codes in self.taken:
                continue
            stem = codes.removesuffix(PACKED)
            scale = [f"{stem}_scale"] if stem != codes else self.scales.get(codes)
            if scale and (name := self.float_name(stem)):
                self.require(codes, "scale", scale[0])
                yield name, stem, self.parts(data=codes, scale=scale[0])

    def require(self, codes: str, role: str, name: str) -> None:
        if name not in self.tensors:
            raise ValueError(f"{codes} is quantised, and its {role} {name} is missing")


def check_shape(parts: Mapping[str, Spelling], role: str, needed: Sequence[int]) -> None:
    data, part = parts["data"], parts[role]
    if part.shape != tuple(needed):
        raise ValueError(
            f"the {role} {part.name} must have shape {list(needed)} for {data.name} of "
            f"{list(data.shape)}, got {list(part.shape)}"
        )


@dataclasses.dataclass(frozen=True)
class Quantized(abc.ABC):
    """The tensors that stand for one float tensor. Each dialect is a subclass."""

    name: str  # that the float tensor would have
    shape: tuple[int, ...]  # likewise
    format: Format  # that holds its values
    parts: Mapping[str, Spelling]  # by role: "data", "scale" and so on. An "idle" one must be zero
    turned: bool = False  # whether the float tensor is [..., K, N]

    @classmethod
    @abc.abstractmethod
    def find(cls, listing: Listing) -> Iterator[Self]:
        """Those that the model has a place for. Raises if one is misshapen."""

    @abc.abstractmethod
    def read(self, read: Read, stack: Stack) -> Weight:
        """Matrices [stack.count, N, K], in `format`."""

    @abc.abstractmethod
    def write(self, weight: Any, stack: Stack, kept: Kept) -> dict[str, Tensor]:
        """By their roles, the tensors for which `read` would give these matrices."""

    @classmethod
    def compressed(cls, name: str, shape: tuple[int, int], held: Format) -> Self | None:
        """A new weight, if this is how compressed-tensors spells the format."""
        return None

    def group_config(self) -> dict[str, Any]:
        """What compressed-tensors' config says of such a weight."""
        raise NotImplementedError

    def to_keep(self, read: Read) -> Kept:
        """What `write` needs besides the weight, to give every bit back."""
        return {}

    def in_own_layout(self, stored: Stored) -> bool:
        """Whether fused experts under a layer's own name lie as the layer holds them."""
        return False

    def rounds(self, read: Read) -> bool:
        """Whether `format` holds other values than the file, though it is not rounded afresh."""
        return False

    @property
    def names(self) -> set[str]:
        return {part.name for part in self.parts.values()}

    @property
    def size(self) -> int:
        return sum(part.size for part in self.parts.values())

    @property
    def whole(self) -> Stack:
        return Stack(self.name, Packing(1, self.turned), math.prod(self.shape[:-2]))

    def matrices(
        self, read: Read, stack: Stack, device: torch.device | str
    ) -> Iterator[tuple[int, Weight | Tensor]]:
        """Each of the stack's weights with its slot. One that `format` cannot hold is floats."""
        if stack.packing.transposed != self.turned:
            refuse(f"{self.format.title} with groups across the output channels ({self.name})")
        self.check_idle(read)
        tensors = self.format.tensors(self.read(read, stack))
        for (index, part), slot in stack.slots.items():
            yield slot, self.format.record(*(stack.packing.rows(t[index], part) for t in tensors))

    def written(
        self, stack: Stack, matrix: Callable[[int], Weight], kept: Kept
    ) -> dict[str, Tensor]:
        """The file's tensors, from the weight in each of the stack's slots."""
        k = self.shape[-2 if self.turned else -1]
        rows = math.prod(self.shape) // (stack.count * k)
        whole = self.format.empty((stack.count, rows, k), "cpu", stack.packing.parts)
        for (index, part), slot in stack.slots.items():
            for target, tensor in zip(self.format.tensors(whole), matrix(slot), strict=False):
                stack.packing.rows(target[index], part).copy_(tensor)
        return self.named(self.write(whole, stack, kept))

    def floats(self, read: Read) -> Tensor:
        """In float32."""
        self.check_idle(read)
        values = self.format.expand(self.read(read, self.whole))
        if not all(end.isfinite() for end in values.aminmax()):
            raise ValueError(f"{self.name} has a scale that is NaN or infinite")
        return (values.mT if self.turned else values).reshape(self.shape)

    def recoded(self, values: Tensor, kept: Kept) -> dict[str, Tensor]:
        """The file's tensors, from `floats` in any type and all of the parts but the codes."""
        own, data = self.format, self.parts["data"]
        _, *rest = own.tensors(self.read({**kept, data.name: data.zeros()}.__getitem__, self.whole))
        values = (values.mT if self.turned else values).reshape(*rest[0].shape, own.group)
        # What each code stands for in each group, to the bit, so that zero keeps its sign.
        ramp = nibbles.packed(torch.arange(own.group, dtype=torch.uint8, device="cpu") % CODES)
        levels = own.expand(own.record(ramp.repeat(rest[0].shape), *rest)).view(values.shape)
        bits = getattr(torch, f"int{8 * values.itemsize}")
        levels, values = levels[..., :CODES].to(values).view(bits), values.contiguous().view(bits)
        codes = torch.full_like(values, CODES, dtype=torch.uint8)
        for code in reversed(range(CODES)):
            codes.masked_fill_(values == levels[..., code, None], code)
        if codes.max() == CODES:
            raise Misfit(f"{self.name} has changed")
        weight = own.record(nibbles.packed(codes.flatten(-2)).cpu(), *rest)
        return {name: kept[name] for name in self.names - {data.name}} | {
            data.name: self.write(weight, self.whole, kept)["data"].reshape(data.shape)
        }

    def named(self, roles: Mapping[str, Tensor]) -> dict[str, Tensor]:
        named = {
            self.parts[role].name: t.reshape(self.parts[role].shape) for role, t in roles.items()
        }
        return named | ({idle.name: idle.zeros()} if (idle := self.parts.get("idle")) else {})

    def check_idle(self, read: Read) -> None:
        if (idle := self.parts.get("idle")) and read(idle.name).float().any():
            kind = "a bias that the model lacks" if idle.name.endswith("bias") else "zero points"
            refuse(f"{self.format.title} with {kind} ({idle.name})")
