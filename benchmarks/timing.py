"""Timing calls in CUDA graphs."""

import functools
import statistics
from collections.abc import Callable, Iterator, Sequence

import torch

Call = Callable[[], torch.Tensor]


def capture(calls: Sequence[Call], gap: Call) -> tuple[torch.cuda.CUDAGraph, list[torch.Tensor]]:
    """One graph holding every call in order, after an eager warm-up, and the calls' outputs."""
    for call in (gap, *calls[:2]):
        call()
    torch.cuda.synchronize()
    graph, outputs = torch.cuda.CUDAGraph(), []
    with torch.cuda.graph(graph):
        for call in calls:
            gap()
            outputs.append(call())
    return graph, outputs


def replay_time(graph: torch.cuda.CUDAGraph) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    graph.replay()  # keeps the queue full, so no launch gap is timed
    start.record()
    graph.replay()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1e3


def gap_and_time() -> tuple[Call, float]:
    """A tiny kernel that stands for the rest of a model, and its time."""
    tick = torch.zeros(1, device="cuda")
    gap = functools.partial(tick.add_, 1)
    gaps, _ = capture([lambda: tick] * 256, gap)
    return gap, min(replay_time(gaps) for _ in range(3)) / 256


def race(
    contenders: dict[str, Sequence[Call]],
    rounds: int = 9,
    announce: Callable[[str | None], None] = lambda name: None,
) -> tuple[dict[str, float], dict[str, list[torch.Tensor]]]:
    """Median microseconds per call, and the last 3 outputs of a replay into NaN-filled memory.

    Contenders take turns, so clock drift hits all alike. A gap between calls keeps one from
    overlapping the next, and its time is taken off. `announce` hears whose turn it is.
    """

    def turns(named: dict) -> Iterator[tuple]:
        for name, each in named.items():
            announce(name)
            yield name, each
        announce(None)

    gap, gap_time = gap_and_time()
    graphs = {name: capture(calls, gap) for name, calls in turns(contenders)}
    samples: dict[str, list[float]] = {name: [] for name in graphs}
    for _ in range(rounds):
        for name, (graph, outputs) in turns(graphs):
            samples[name].append(replay_time(graph) / len(outputs) - gap_time)
    for graph, outputs in graphs.values():
        for output in outputs:
            output.fill_(torch.nan)
        graph.replay()
    times = {name: statistics.median(times) for name, times in samples.items()}
    return times, {name: [out.clone() for out in outs[-3:]] for name, (_, outs) in graphs.items()}
