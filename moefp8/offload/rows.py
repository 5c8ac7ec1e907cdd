"""An expert as one row of bytes, which holds each of its tensors as the kernels read them."""

import contextlib
import math
import mmap
import weakref
from typing import NamedTuple, Self

import torch
from torch import Tensor

from moefp8 import kernels
from moefp8.core.constants import round_up
from moefp8.core.formats import Format, Weight

LINE = 128  # bytes: the link's reads are whole lines
_PORTABLE_AND_MAPPED = 3  # flags of cudaHostRegister


class Part(NamedTuple):
    start: int  # in bytes
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class Layout(NamedTuple):
    format: Format
    parts: tuple[Part, ...]  # gate/up's tensors, and then down's
    size: int

    @classmethod
    def of(cls, own: Format, hidden: int, inter: int, matrices: int) -> Self:
        """Gate/up has that many matrices."""
        gate_up = own.empty((1, matrices * inter, hidden), "meta", matrices)
        parts, size = [], 0
        for weight in (gate_up, own.empty((1, hidden, inter), "meta")):
            for t in own.tensors(kernels.addressable_weight(weight)):
                parts.append(Part(size, t.dtype, tuple(t.shape[1:]), t.stride()[1:]))
                size += round_up(t.stride(0) * t.itemsize, LINE)
        return cls(own, tuple(parts), size)

    @property
    def unpadded(self) -> int:
        return sum(math.prod(part.shape) * part.dtype.itemsize for part in self.parts)

    def tensors(self, rows: Tensor) -> list[Tensor]:
        """Views of uint8 rows [count, at least `size`]."""
        typed = (rows[:, part.start :].view(part.dtype) for part in self.parts)
        return [
            t.as_strided((len(t), *part.shape), (t.stride(0), *part.strides))
            for t, part in zip(typed, self.parts, strict=True)
        ]

    def weights(self, rows: Tensor) -> tuple[Weight, Weight]:
        tensors, half = self.tensors(rows), len(self.parts) // 2
        return self.format.record(*tensors[:half]), self.format.record(*tensors[half:])


class HostRows:
    """Pinned in place, since torch's own pinned allocations round up to a power of two."""

    def __init__(self, count: int, size: int) -> None:
        self.memory = memory = mmap.mmap(-1, count * size, access=mmap.ACCESS_COPY)
        with contextlib.suppress(AttributeError, OSError):  # not every system has huge pages
            memory.madvise(mmap.MADV_HUGEPAGE)  # pinning goes page by page
        self.rows = torch.frombuffer(memory, dtype=torch.uint8).view(count, size)
        self.pinned = False

    def pin(self, device: torch.device) -> None:
        if self.pinned:
            return
        with torch.cuda.device(device):
            runtime = torch.cuda.cudart()
            error = runtime.cudaHostRegister(
                self.rows.data_ptr(), self.rows.nbytes, _PORTABLE_AND_MAPPED
            )
        if int(error):
            raise RuntimeError(
                f"{self.rows.nbytes:,} more bytes of host memory could not be pinned for the "
                f"experts: {runtime.cudaGetErrorString(error)}"
            )
        self.pinned = True
        with contextlib.suppress(AttributeError, OSError):
            self.memory.madvise(mmap.MADV_DONTFORK)  # a fork copies pinned pages at once
        weakref.finalize(self, _unpin, self.rows, device).atexit = False


def _unpin(rows: Tensor, device: torch.device) -> None:
    torch.cuda.synchronize(device)  # a copy may still be reading them
    torch.cuda.cudart().cudaHostUnregister(rows.data_ptr())
