"""What the choice of kernels knows of a GPU. It goes by these numbers, and never by a name."""

import functools
from typing import NamedTuple

import torch

from moefp8.kernels.runtime import launch

FAST_BANDWIDTH = 4e6  # between an H100's and an H200's, the only two that were measured
TYPICAL_BANDWIDTH = 1e6  # for a GPU that shares the host's memory, and may report no clock for it


class Card(NamedTuple):
    sms: int  # the multiprocessors that a GEMM may occupy
    bandwidth: float  # of memory at its peak, in bytes a microsecond
    l2: int  # bytes

    @property
    def has_fast_memory(self) -> bool:
        """Whether memory nearly keeps up with L2, which then only loses by pairing lines."""
        return self.bandwidth >= FAST_BANDWIDTH


def of(device: torch.device) -> Card:
    return Card(launch.multiprocessors(device), *_memory(device))


@functools.cache
def _memory(device: torch.device) -> tuple[float, int]:
    gpu = torch.cuda.get_device_properties(device)
    transfers = 2 * gpu.memory_clock_rate / 1000  # a microsecond: the clock is in kHz
    return transfers * gpu.memory_bus_width / 8 or TYPICAL_BANDWIDTH, gpu.L2_cache_size
