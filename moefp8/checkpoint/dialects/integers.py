"""What the dialects of INT4 share.

A file's groups may be any multiple of 32, and its last may be short. The record then has the
largest groups that divide them all, and repeats the scales.
"""

import abc
import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from moefp8.checkpoint.dialects import base
from moefp8.checkpoint.dialects.base import Kept, Listing, Misfit, Quantized, Read, Spelling
from moefp8.checkpoint.formats import refuse
from moefp8.checkpoint.reader import DTYPES, FLOATS
from moefp8.checkpoint.weights import Stack
from moefp8.core.constants import INT4_ZERO, ceil_div
from moefp8.core.formats import Format, INT4Tensor, int4, nibbles

WORD = 8  # codes in an int32


def has_zero(own: Format) -> bool:
    return own.fields[-1].name == "zero"


def common(formats: Iterable[Format], *widths: int) -> Format | None:
    """The format that holds the values of all these in rows of these widths, if there is one."""
    own, *others = formats = list(set(formats))
    if own.record is not INT4Tensor or any(each.record is not INT4Tensor for each in others):
        return None if others else own
    sizes = (*widths, *(each.group for each in formats))
    groups = [group for group in int4.GROUPS if not any(size % group for size in sizes)]
    if not groups or any(each.fields[1].dtype != own.fields[1].dtype for each in others):
        return None
    return int4.variant(max(groups), own.fields[1].dtype, any(map(has_zero, formats)))


def unpacked(words: Tensor) -> Tensor:
    """A uint8 for each code along the last axis, the lowest first."""
    return nibbles.unpacked(base.viewed(words, torch.uint8))


def in_words(codes: Tensor) -> Tensor:
    return base.viewed(nibbles.packed(F.pad(codes, (0, -codes.shape[-1] % WORD))), torch.int32)


@dataclasses.dataclass(frozen=True)
class Integers(Quantized):
    group: int = 0  # as the file has it

    @abc.abstractmethod
    def unpack(self, tensors: Mapping[str, Tensor]) -> INT4Tensor:
        """As a record lies, but with the file's groups and its type of scales."""

    @abc.abstractmethod
    def pack(self, weight: INT4Tensor) -> dict[str, Tensor]:
        """By their roles, all but the `implied` ones."""

    def implied(self) -> dict[str, Tensor]:
        """By their roles, the tensors that say nothing new. An index has each input's group."""
        if (part := self.parts.get("index")) is None:
            return {}
        inputs = torch.arange(self.shape[-1], dtype=DTYPES[part.dtype], device="cpu")
        return {"index": (inputs // self.group).expand(part.shape)}

    def to_keep(self, read: Read) -> Kept:
        """Those that the file has otherwise. A constant takes no more room than one element."""
        kept = {}
        for role, made in self.implied().items():
            if not (stored := read(name := self.parts[role].name)).equal(made):
                first = stored.flatten()[:1].clone()
                kept[name] = first.expand(stored.shape) if (stored == first).all() else stored
        return kept

    @property
    def has_zero(self) -> bool:
        return "zero" in self.parts

    @classmethod
    def of(
        cls,
        listing: Listing,
        name: str,
        shape: Sequence[int],
        parts: Mapping[str, Spelling],
        turned_scale: bool = False,
        **settings: Any,
    ) -> Self:
        """For floats of this shape. The scale tells the groups."""
        *lead, n, k = shape
        scale = parts["scale"]
        if scale.dtype not in FLOATS:
            raise ValueError(f"the scale {scale.name} must be floating-point, got {scale.dtype}")
        count = scale.shape[-1 - turned_scale] if len(scale.shape) == len(shape) else 1
        base.check_shape(parts, "scale", (*lead, count, n) if turned_scale else (*lead, n, count))
        if "index" in parts and parts["index"].shape != (k,):
            base.check_shape(parts, "index", (*lead, k))
        group = _group(listing, scale, k, count)
        dtype = torch.float16 if scale.dtype == "F16" else torch.bfloat16
        found = cls(name, tuple(shape), int4.INT4, parts, group=group, **settings)
        own = common([int4.variant(int4.GROUPS[-1], dtype, found.has_zero)], k, group)
        if own is None:
            refuse(f"INT4 in rows of {k} channels and groups of {group} ({parts['data'].name})")
        return dataclasses.replace(found, format=own)

    def read(self, read: Read, stack: Stack) -> INT4Tensor:
        stored = {role: read(part.name) for role, part in self.parts.items() if role != "idle"}
        index = stored.get("index")  # which tools leave at -1 where they have no use for it
        if not (index is None or index.equal(self.implied()["index"]) or (index == -1).all()):
            refuse(f"INT4 with scattered groups ({self.parts['index'].name})")
        data, scale, zero = self.unpack(stored)
        if zero is None and has_zero(self.format):  # as another weight of the layer has
            zero = torch.full_like(scale, INT4_ZERO, dtype=torch.uint8)
        scale = scale.to(self.format.fields[1].dtype)
        tensors = data, *(self._repeated(t) for t in (scale, zero) if t is not None)
        return INT4Tensor(*(t.reshape(stack.count, -1, t.shape[-1]) for t in tensors))

    def rounds(self, read: Read) -> bool:
        name, dtype, _ = self.parts["scale"]
        own = self.format.fields[1].dtype
        return DTYPES[dtype] != own and not (scale := read(name)).to(own).to(scale).equal(scale)

    def write(self, weight: INT4Tensor, stack: Stack, kept: Kept) -> dict[str, Tensor]:
        data, *rest = (t.view(*self.shape[:-1], -1) for t in self.format.tensors(weight))
        own = [t[..., :: self.group // self.format.group] for t in rest]
        if not all(self._repeated(first).equal(t) for first, t in zip(own, rest, strict=True)):
            raise Misfit(f"{self.name} has smaller groups than its file")
        if len(own) > 1 and not self.has_zero and (own.pop() != INT4_ZERO).any():
            raise Misfit(f"{self.name} has zero points")
        scale = own[0].to(DTYPES[self.parts["scale"].dtype])
        implied = {role: kept.get(self.parts[role].name, t) for role, t in self.implied().items()}
        return self.pack(INT4Tensor(data, scale, *own[1:])) | implied

    def _repeated(self, tensor: Tensor) -> Tensor:
        times = self.group // self.format.group
        count = self.shape[-1] // self.format.group
        return tensor if times == 1 else tensor.repeat_interleave(times, -1)[..., :count]


def _group(listing: Listing, scale: Spelling, k: int, count: int) -> int:
    """The config's, if one of those gives `count` groups. Otherwise the only likely one."""
    if count == 1:
        return k
    likely = {k // count, *(2**power for power in range(k.bit_length()))} if count else set()
    for sizes in (listing.declared.groups, likely):
        fitting = [size for size in sizes if size > 0 and ceil_div(k, size) == count]
        found = [size for size in fitting if size % int4.GROUPS[0] == 0] or fitting[:1]
        if len(found) > 1:
            raise ValueError(f"{scale.name} is ambiguous: its groups could be of {sorted(found)}")
        if found:
            return found[0]
    raise ValueError(
        f"the scale {scale.name} of {list(scale.shape)} fits no groups of {k} channels"
    )
