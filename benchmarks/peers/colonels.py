"""FlashInfer's Colonels kernel, which does gate/up and down in one block.

It runs after glue, since FlashInfer's own sort downloads headers when it is built.
"""

import functools
import math
import statistics
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from cases import BLOCK, Batch, Layer, Shape, Weights, once_per_model, random_batch, zeros
from timing import capture, replay_time
from triton import cdiv

from peers import glue
from peers.colonels_tactics import TACTICS, Tactic, kernels
from peers.sorting import Sort

FINALISTS = 4


@triton.jit
def _quantize_rows(x, values, scales, cleared, H: tl.constexpr):  # noqa: ANN001, ANN202
    token = tl.program_id(0).to(tl.int64)
    group = tl.program_id(1) * 8 + tl.arange(0, 8)
    columns = group[:, None] * 128 + tl.arange(0, 128)[None, :]
    at = token * H + columns
    q, scale = glue.quantize(tl.load(x + at, columns < H, 0.0).to(tl.float32))
    tl.store(values + at, q, columns < H)
    tl.store(scales + token * (H // 128) + group, scale, group < H // 128)
    tl.store(cleared + at, tl.zeros([8, 128], cleared.dtype.element_ty), columns < H)


def quantize_rows(x: torch.Tensor, cleared: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """FP8 values and [T, H/128] scales. Zeroes `cleared` too, which saves the peer a launch."""
    tokens, hidden = x.shape
    values = torch.empty_like(x, dtype=torch.float8_e4m3fn)
    scales = x.new_empty(tokens, hidden // BLOCK, dtype=torch.float32)
    _quantize_rows[(tokens, cdiv(hidden, 1024))](x, values, scales, cleared, hidden)
    return values, scales


def interleave(gate_up: torch.Tensor, rows: int) -> torch.Tensor:
    """So many gate rows, then as many up rows, and so on."""
    experts, n, _ = gate_up.shape
    words = gate_up.view(torch.int32)
    pairs = words.view(experts, 2, n // (2 * rows), rows, -1).transpose(1, 2)
    return pairs.reshape(words.shape).view(gate_up.dtype)


@once_per_model
def _colonels_weights(w: Weights) -> tuple[torch.Tensor, ...]:
    return interleave(w.gate_up, 8), interleave(w.gate_up_scale, 1), w.down, w.down_scale


def layer_with(w: Weights, sort: Sort, tactic: Tactic) -> Layer:
    experts, top_k, hidden, inter = w.shape
    kernel, weights = kernels()[tactic], _colonels_weights(w)

    def layer(x: torch.Tensor, ids: torch.Tensor, gates: torch.Tensor) -> torch.Tensor:
        out = torch.empty_like(x)
        tensors = (*quantize_rows(x, cleared=out), *weights, out, *sort(ids), gates)
        sizes = (top_k, len(x), 2 * inter, hidden, experts, len(sort.places))
        stream = torch.cuda.current_stream().cuda_stream
        if not kernel(*(t.data_ptr() for t in tensors), stream, *sizes):
            raise NotImplementedError(f"{tactic} does not fit this shape")
        return out

    return layer


@functools.cache
def trial_ground() -> tuple[torch.cuda.Stream, torch.cuda.CUDAGraph]:
    """A stream, and a graph that keeps alive the one memory pool which all trials share."""
    stream, keeper = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(keeper, stream=stream):
        zeros(1)
    return stream, keeper


def quick_time(layer: Layer, batches: list[Batch]) -> float:
    """One replay of a graph, captured without torch.cuda.graph's slow clearing of caches."""
    graph, (stream, keeper) = torch.cuda.CUDAGraph(), trial_ground()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        graph.capture_begin(keeper.pool())
        for batch in batches:
            layer(*batch)
        graph.capture_end()
    return replay_time(graph)


def build(w: Weights, tokens: int) -> Layer | None:
    """The fastest tactic, since FlashInfer autotunes too. None if none fits."""
    experts, top_k, _, inter = w.shape
    mean_rows = tokens * top_k / experts
    lowest, highest = min(mean_rows, 128) / 2, max(16, 3 * mean_rows + 8)
    batches = [random_batch(w.shape, tokens) for _ in range(8 if tokens <= 8 else 1)]
    sort = functools.cache(functools.partial(Sort, experts, tokens, top_k))
    times = {}
    for tactic in TACTICS:
        if lowest <= tactic.m <= highest and 2 * inter % (8 * tactic.n) == 0:
            layer = layer_with(w, sort(tactic.m), tactic)
            try:
                layer(*batches[0])
            except NotImplementedError:
                continue
            times[layer] = quick_time(layer, batches)

    def careful_time(layer: Layer) -> float:
        graph, outputs = capture(
            [functools.partial(layer, *batch) for batch in batches], lambda: None
        )
        time = statistics.median(replay_time(graph) for _ in range(3))
        return time if outputs[0].isfinite().all() else math.inf

    return min(sorted(times, key=times.get)[:FINALISTS], key=careful_time, default=None)


def precompile(shape: Shape, token_counts: Sequence[int]) -> None:
    kernels()
    for tokens in token_counts:
        x, ids, _ = random_batch(shape, tokens)
        Sort(shape.experts, tokens, shape.top_k, 16)(ids)
        quantize_rows(x, torch.empty_like(x))
