"""CUDA-graph timing and the two ceilings of the card."""

import functools
import random
import statistics
from collections.abc import Callable, Hashable, Mapping, Sequence

import torch
import triton
import triton.language as tl

from moefp8.core.graphs import Graph
from moefp8.core.graphs import capture as capture_graph

Call = Callable[[], torch.Tensor]


def capture(calls: Sequence[Call], gap: Call) -> tuple[Graph, list[torch.Tensor]]:
    """One graph holding every call in order, after an eager warm-up, and the calls' outputs."""

    def run(some: Sequence[Call]) -> list[torch.Tensor]:
        return [(gap(), call())[1] for call in some]

    torch.cuda.empty_cache()  # a graph's pool cannot use cached memory
    return capture_graph(lambda: run(calls), warm_up=lambda: run(calls[:2]))


def replay_time(graph: Graph) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    graph.replay()  # keeps the queue full, so no launch gap is timed
    start.record()
    graph.replay()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1e3


@functools.cache
def _gap() -> tuple[Call, float]:
    """A tiny kernel that stands for the rest of a model, and its time."""
    tick = torch.zeros(1, device="cuda")
    gap = functools.partial(tick.add_, 1)
    gaps, _ = capture([lambda: tick] * 256, gap)
    return gap, min(replay_time(gaps) for _ in range(3)) / 256


def quick_graphs(contenders: Mapping[Hashable, Sequence[Call]]) -> dict:
    """For sweeps: each contender's graph and its count of calls. Capturing frees no memory."""
    gap, pool = _gap()[0], torch.cuda.graph_pool_handle()

    def graph_of(calls: Sequence[Call]) -> Graph:
        def run() -> None:
            for call in calls:
                gap()
                call()

        return capture_graph(run, pool=pool, warm_up=calls[0])[0]

    return {name: (graph_of(calls), len(calls)) for name, calls in contenders.items()}


def time_graphs(graphs: dict, rounds: int) -> dict:
    """Median microseconds per call, of some of `quick_graphs`."""
    samples: dict[Hashable, list[float]] = {name: [] for name in graphs}
    for _ in range(rounds):
        # The card slows as it heats, so no contender may always go first.
        for name, (graph, calls) in random.sample(list(graphs.items()), len(graphs)):
            samples[name].append(replay_time(graph) / calls - _gap()[1])
    return {name: statistics.median(times) for name, times in samples.items()}


def quick_race(contenders: Mapping[Hashable, Sequence[Call]], rounds: int = 5) -> dict:
    """The times of `race` alone."""
    return time_graphs(quick_graphs(contenders), rounds)


def race(
    contenders: dict[str, Sequence[Call]], rounds: int = 9
) -> tuple[dict[str, float], dict[str, list[torch.Tensor]]]:
    """Median microseconds per call, and the last 3 outputs of a replay into NaN-filled memory.

    Contenders take turns, so clock drift hits all alike. A tiny kernel between calls stands for
    the rest of a model, so that one call cannot overlap the next; its time is taken off.
    """
    gap, gap_time = _gap()
    graphs = {name: capture(calls, gap) for name, calls in contenders.items()}
    samples: dict[str, list[float]] = {name: [] for name in graphs}
    for _ in range(rounds):
        for name, (graph, outputs) in graphs.items():
            samples[name].append(replay_time(graph) / len(outputs) - gap_time)
    for graph, outputs in graphs.values():
        for output in outputs:
            output.fill_(torch.nan)
        graph.replay()
    times = {name: statistics.median(times) for name, times in samples.items()}
    return times, {name: [out.clone() for out in outs[-3:]] for name, (_, outs) in graphs.items()}


@triton.jit
def _read(src, dst, BLOCK: tl.constexpr):
    block = tl.program_id(0).to(tl.int64)
    tl.store(dst + block, tl.sum(tl.load(src + block * BLOCK + tl.arange(0, BLOCK))))


def ceilings() -> tuple[float, float]:
    """(bytes read per microsecond, FP8 FLOP per microsecond), both on random data."""
    data = torch.randn(1 << 29, device="cuda")
    sums = torch.empty(data.numel() // 8192, device="cuda")
    size = 8192
    a, b = (torch.randn(size, size, device="cuda").to(torch.float8_e4m3fn) for _ in range(2))
    one = torch.ones((), device="cuda")

    def product() -> torch.Tensor:
        return torch._scaled_mm(a, b.t(), one, one, out_dtype=torch.bfloat16, use_fast_accum=True)

    def read() -> torch.Tensor:
        _read[(sums.numel(),)](data, sums, 8192, num_warps=8)
        return sums

    times, _ = race({"read": [read] * 2, "product": [product] * 4})
    return data.nbytes / times["read"], 2 * size**3 / times["product"]
