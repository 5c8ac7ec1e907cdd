"""The expert layer from its separate operations, with any function between them.

A slot is one of a token's `top_k` choices. Nothing here reads a tensor on the host.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from moefp8 import kernels, ops, reference
from moefp8.core import checks
from moefp8.core.checks import FP8
from moefp8.core.experts import Experts, Weight
from moefp8.core.tensors import FP8Tensor

# Multiplies a row per slot by the slot's expert, once for each of the given weights.
Multiply = Callable[[FP8Tensor, Sequence[Weight], torch.dtype], list[Tensor]]


def contiguous(layer: Experts, x: FP8Tensor, ids: Tensor, gates: Tensor) -> Tensor:
    """The float32 result for quantised tokens [T, H], with the slots sorted by expert."""
    experts = len(layer.down.data)
    known = (ids >= 0) & (ids < experts)
    owner, order = torch.where(known, ids.long(), experts).flatten().sort()
    every_expert = torch.arange(experts, device=ids.device)
    ends = torch.searchsorted(owner, every_expert, right=True, out_int32=True)

    def multiply(a: FP8Tensor, weights: Sequence[Weight], dtype: torch.dtype) -> list[Tensor]:
        results = []
        for b in weights:
            out = a.data.new_empty((a.data.shape[0], b.data.shape[1]), dtype=dtype)
            ops.grouped_gemm(*a, *b, ends, out, layer.batch_invariant)
            results.append(out)
        return results

    slots = _take(x, order // max(1, ids.shape[1]))
    y = _feed_forward(layer, slots, owner.clamp_max(experts - 1), multiply)
    rows = torch.empty_like(y).index_copy_(0, order, y).view(*ids.shape, y.shape[1])
    return reference.weighted_sum(rows, gates, known)


def masked(layer: Experts, x: FP8Tensor, ids: Tensor, gates: Tensor, expected_rows: int) -> Tensor:
    """The same, with room for all T tokens under each expert."""
    experts, (tokens, top_k) = len(layer.down.data), ids.shape
    known = (ids >= 0) & (ids < experts)
    owner = torch.where(known, ids.long(), experts)
    # A token that names an expert twice gets one row there, so T rows are always enough.
    chosen = ids.new_zeros((tokens, experts + 1), dtype=torch.int32).scatter_(1, owner, 1)
    so_far = chosen.cumsum(0, dtype=torch.int32)
    counts = so_far[-1, :experts].contiguous()
    spare = experts * tokens  # the row that takes the slots of unknown experts
    place = (owner * tokens + so_far.gather(1, owner) - 1).flatten().clamp_max(spare)

    def multiply(a: FP8Tensor, weights: Sequence[Weight], dtype: torch.dtype) -> list[Tensor]:
        data, scale = kernels.empty_quantized(a.data[:1].expand(spare + 1, -1))
        data.view(torch.uint8)[place] = a.data.view(torch.uint8)
        scale[place] = a.scale
        data, scale = (t[:spare].unflatten(0, (experts, tokens)) for t in (data, scale))
        results = []
        for b in weights:
            rows = data.new_empty((spare + 1, b.data.shape[1]), dtype=dtype)
            out = rows[:spare].unflatten(0, (experts, tokens))
            ops.masked_gemm(data, scale, *b, counts, out, expected_rows, layer.batch_invariant)
            results.append(rows[place])
        return results

    slots = _take(x, torch.arange(tokens * top_k, device=ids.device) // top_k)
    y = _feed_forward(layer, slots, owner.flatten().clamp_max(experts - 1), multiply)
    return reference.weighted_sum(y.view(tokens, top_k, y.shape[1]), gates, known)


def _take(x: FP8Tensor, rows: Tensor) -> FP8Tensor:
    return FP8Tensor(x.data.view(torch.uint8)[rows].view(FP8), x.scale[rows])


def _feed_forward(layer: Experts, slots: FP8Tensor, owner: Tensor, multiply: Multiply) -> Tensor:
    """Each slot through its expert `owner`. The rows that `multiply` skips hold anything."""
    parts = multiply(slots, layer.gate_up.split(layer.parts, 1), torch.float32)
    h = reference.activated(layer, parts, owner)
    checks.tensor("activation's result", h, checks.FLOATS, parts[0].shape)
    (y,) = multiply(FP8Tensor(*ops.quantize(h)), [layer.down], torch.bfloat16)
    return reference.finished(layer, y, owner)
