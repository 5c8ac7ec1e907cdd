"""Timing work on the GPU in CUDA graphs, and on the CPU by the clock."""

import statistics
import time
from collections.abc import Callable

import torch

from moefp8.core import graphs


def captured(work: Callable[[], object], device: torch.device) -> Callable[[], object]:
    """`work` as a CUDA graph, or on other devices `work` itself, after one run of it."""
    if device.type != "cuda":
        work()
        return work
    return graphs.capture(work, device)[0].replay


def seconds(work: Callable[[], object], device: torch.device, calls: int, rounds: int = 3) -> float:
    """The time of one call: the median of `rounds` runs of `calls` calls each."""
    times = []
    for _ in range(rounds):
        wait(device)
        start = time.perf_counter()
        for _ in range(calls):
            work()
        wait(device)
        times.append((time.perf_counter() - start) / calls)
    return statistics.median(times)


def wait(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
