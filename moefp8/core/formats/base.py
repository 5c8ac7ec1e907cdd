"""What every weight format says of itself."""

import abc
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol, Self

import torch
from torch import Tensor

from moefp8.core import checks
from moefp8.core.constants import ceil_div

SCALE_SUFFIX = "_scale_inv"  # despite its name, it multiplies
PRECISIONS = ("fp8", "bf16")  # of the operands that the tensor cores multiply
FORMATS: dict[str, "Format"] = {}


class Weight(Protocol):
    """Quantised matrices [..., N, K]: a named tuple of its format's tensors, the codes first."""

    @property
    def format(self) -> "Format": ...

    @property
    def data(self) -> Tensor: ...

    @property
    def scale(self) -> Tensor: ...

    def __iter__(self) -> Iterator[Any]: ...

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor: ...

    def at(self, index: Any) -> Self: ...

    def split(self, parts: int, dim: int) -> list[Self]: ...


class Field(NamedTuple):
    """One of a weight's tensors. An element covers `rows` by `channels` weights."""

    name: str  # in the record
    suffix: str  # after the weight's name, in a module and its state dict
    dtype: torch.dtype
    rows: int
    channels: int | None  # None is the whole row, and then the tensor has no such axis

    def shape(self, n: int, k: int, parts: int = 1) -> tuple[int, ...]:
        """For `parts` matrices [n, k], one below the other, that share no element."""
        rows = parts * ceil_div(n, self.rows)
        return (rows,) if self.channels is None else (rows, ceil_div(k, self.channels))


@dataclasses.dataclass(frozen=True, repr=False)
class Format(abc.ABC):
    """A way to store weights. Each weight record has its own as `format`."""

    record: ClassVar[Any]
    precision: ClassVar[str] = "fp8"  # that a layer takes unasked, on a GPU that has both

    name: str
    fields: tuple[Field, ...] = dataclasses.field(compare=False)
    multiple: int = dataclasses.field(compare=False)  # of channels, that a row must have

    @abc.abstractmethod
    def expand(self, weight: Any) -> Tensor:
        """The float32 values of checked tensors."""

    @abc.abstractmethod
    def round(self, matrix: Tensor) -> Weight:
        """Float matrices [..., N, K] in this format, all at once."""

    def round_parts(self, matrices: Tensor, parts: int) -> Weight:
        """The same for [..., parts * N, K], in which each matrix may be gate and then up."""
        if all(field.rows == 1 for field in self.fields):
            return self.round(matrices)
        apart, rows = self.round(matrices.unflatten(-2, (parts, -1))), matrices.dim() - 2
        return self.record(*(t.flatten(rows, rows + 1) for t in self.tensors(apart)))

    def fp8_values(self, weight: Any) -> Tensor:
        """`expand`, as an FP8 operand holds the values."""
        return self.expand(weight)

    def review(self, weight: Any, label: str) -> None:  # noqa: B027 (most have nothing to say)
        """Raise or warn, if matrices [E, N, K] have values that the kernels do not take exactly."""

    def to_fp8(self, matrices: Any, label: str) -> Weight:
        """Matrices [count, N, K] in block FP8."""
        return FORMATS["fp8"].stack(matrices.data, map(self.matrix_in_fp8, each(matrices)))

    def matrix_in_fp8(self, matrix: Any) -> Weight:
        """Its `fp8_values`, under powers of two. Other scales would round them with a bias."""
        wide: Any = FORMATS["fp8"]
        values = self.fp8_values(matrix)
        return wide.round(values, unit=values.new_ones(()))

    @property
    def title(self) -> str:
        return self.name.upper()

    @property
    def family(self) -> str:
        """Formats with one family share their kernels."""
        return self.name

    @property
    def bits(self) -> float:
        """For one weight, with its share of the scales."""
        return sum(8 * f.dtype.itemsize / (f.rows * f.channels) for f in self.fields if f.channels)

    @property
    def codes_per_byte(self) -> int:
        return self.fields[0].channels or 1

    @property
    def group(self) -> int:
        """The channels under one scale."""
        return self.fields[1].channels or 1

    def tensors(self, weight: Weight) -> tuple[Tensor, ...]:
        """One for each of `fields`. A record may have room for more."""
        return tuple(weight)[: len(self.fields)]

    def names(self, weight: str) -> list[str]:
        """Of a weight's tensors, in a state dict."""
        return [weight + field.suffix for field in self.fields]

    def shape(self, weight: Weight) -> tuple[int, ...]:
        """Of the floats that it stands for."""
        *lead, width = weight.data.shape
        return *lead, width * self.codes_per_byte

    def empty(self, shape: Sequence[int], device: Any, parts: int = 1) -> Weight:
        """For floats [..., parts * N, K]."""
        *lead, n, k = shape
        return self.record(
            *(
                torch.empty((*lead, *f.shape(n // parts, k, parts)), dtype=f.dtype, device=device)
                for f in self.fields
            )
        )

    def stack(self, like: Tensor, matrices: Iterator[Weight]) -> Weight:
        """A matrix for each of `like`'s, taken one at a time, since temporaries are large."""
        whole: list[Tensor] = []
        places = itertools.product(*map(range, like.shape[:-2]))
        for index, matrix in zip(places, matrices, strict=True):
            parts = self.tensors(matrix)
            whole = whole or [t.new_empty((*like.shape[:-2], *t.shape)) for t in parts]
            for target, part in zip(whole, parts, strict=True):
                target[index] = part
        return self.record(*whole)

    @torch.no_grad()
    def quantize(self, w: Tensor, parts: int = 1, name: str = "w") -> Weight:
        """Floats [..., parts * N, K], in which each matrix may be gate and then up."""
        *lead, _, k = checks.tensor(name, w, checks.FLOATS, ("...", "N", "K")).shape
        if k % self.multiple:
            raise ValueError(
                f"{name} must have a multiple of {self.multiple} channels, got {list(w.shape)}"
            )
        if w.is_meta or not w.numel():
            return self.empty(w.shape, w.device, parts)
        places = itertools.product(*map(range, lead))
        return self.stack(w, (self.round_parts(w[index], parts) for index in places))

    def checked(
        self,
        name: str,
        weight: Weight,
        shape: Sequence[int | str],
        device: torch.device | None = None,
        parts: int = 1,
    ) -> tuple[int, ...]:
        """Raise unless it stands for floats of this shape. Returns theirs."""
        per_byte, last = self.codes_per_byte, shape[-1]
        if per_byte > 1:
            last = last // per_byte if isinstance(last, int) else f"{last}/{per_byte}"
        data = checks.tensor(
            name, weight.data, (self.fields[0].dtype,), (*shape[:-1], last), device
        )
        *lead, k = found = self.shape(weight)
        if k % self.multiple:
            raise ValueError(
                f"{name} must have rows of whole groups of {self.multiple} values, which is "
                f"{self.multiple // per_byte} bytes, got shape {list(data.shape)}"
            )
        for field, tensor in zip(self.fields[1:], self.tensors(weight)[1:], strict=True):
            own = field.shape(lead[-1] // parts if lead else 1, k, parts)
            needed = (*lead[:-1], *own) if lead else own[1:]
            label = field.name if name == "data" else f"{name}_{field.name}"
            checks.tensor(label, tensor, (field.dtype,), needed, data.device)
        return found

    def __reduce__(self) -> tuple:
        return format_named, (self.name,)

    def __repr__(self) -> str:
        return f"Format({self.name!r})"


def register(new: Format) -> Format:
    return FORMATS.setdefault(new.name, new)


def format_named(name: str) -> Format:
    checks.choice("format", name, tuple(FORMATS))
    return FORMATS[name]


def each(matrices: Any) -> Iterator[Any]:
    return map(matrices.at, range(len(matrices.data)))


# The methods that every record has.


def at(weight: Any, index: Any) -> Any:
    """One expert of weights, or some rows of activations."""
    return type(weight)(*(t[index] for t in weight if t is not None))


def split(weight: Any, parts: int, dim: int) -> list[Any]:
    """Equal parts of the rows that share no scale, such as gate and up."""
    dim %= weight.data.dim()
    return list(map(type(weight), *(t.chunk(parts, dim) for t in weight if t is not None)))


def dequantized(weight: Any, dtype: torch.dtype = torch.float32) -> Tensor:
    weight.format.checked("data", weight, ("...", "K"))
    return weight.format.expand(weight).to(dtype)
