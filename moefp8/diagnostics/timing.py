"""Timing work on the GPU in CUDA graphs, and on the CPU by the clock."""

import statistics
import time
from collections.abc import Callable

import torch


def captured(work: Callable[[], object], device: torch.device) -> Callable[[], object]:
    """`work` as a CUDA graph, after two runs of it. On other devices, `work` after one."""
    if device.type != "cuda":
        work()
        return work
    with torch.cuda.device(device):
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            work()
            # Work that waits for the GPU cannot be captured, and a failed capture is hard to undo.
            torch.cuda.set_sync_debug_mode("error")
            try:
                work()
            finally:
                torch.cuda.set_sync_debug_mode("default")
        torch.cuda.current_stream().wait_stream(stream)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=stream):
            work()
    return graph.replay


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
