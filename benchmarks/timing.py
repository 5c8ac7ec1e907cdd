"""Timing under CUDA graphs."""

import functools
import statistics
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TypeVar

import torch

Call = Callable[[], torch.Tensor | None]
Name = TypeVar("Name", bound=Hashable)


@functools.cache
def _context() -> tuple[torch.cuda.Stream, torch.Tensor]:
    return torch.cuda.Stream(), torch.zeros(1, device="cuda")


def capture(calls: Sequence[Call], pool: object = None) -> tuple[torch.cuda.CUDAGraph, list]:
    """A graph of the calls and their results.

    A tiny kernel before each call stands for the rest of a model, so that calls cannot overlap.
    """
    stream, tick = _context()
    calls[0]()
    torch.cuda.synchronize()
    graph, results = torch.cuda.CUDAGraph(), []
    with torch.cuda.stream(stream):
        graph.capture_begin(pool)
        for call in calls:
            tick.add_(1)
            results.append(call())
        graph.capture_end()
    return graph, results


def replay_time(graph: torch.cuda.CUDAGraph) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    graph.replay()  # keeps the queue full, so that no launch gap is timed
    start.record()
    graph.replay()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1e3


@functools.cache
def _gap_time() -> float:
    graph, _ = capture([lambda: None] * 256)
    return min(replay_time(graph) for _ in range(5)) / 256


def race(contenders: Mapping[Name, Sequence[Call]], rounds: int = 5) -> dict[Name, float]:
    """Median microseconds a call. Contenders take turns, so that clock drift hits all alike."""
    pool = torch.cuda.graph_pool_handle()
    graphs = {name: capture(calls, pool)[0] for name, calls in contenders.items()}
    samples: dict[Name, list[float]] = {name: [] for name in graphs}
    for _ in range(rounds):
        for name, graph in graphs.items():
            samples[name].append(replay_time(graph) / len(contenders[name]) - _gap_time())
    return {name: statistics.median(times) for name, times in samples.items()}
