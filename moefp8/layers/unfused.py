"""The expert layer from its separate operations, with any activation and biases between them.

A slot is one of a token's `top_k` choices. Nothing here reads a tensor on the host.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from moefp8 import kernels, ops, reference
from moefp8.core import checks
from moefp8.reference import FP8, Pair

if TYPE_CHECKING:
    from moefp8.layers.experts import FP8Experts

# Multiplies a row per slot by the slot's expert, once for each of the given weights.
Multiply = Callable[[Pair, Sequence[Pair], torch.dtype], list[Tensor]]


def contiguous(layer: FP8Experts, x: Pair, ids: Tensor, gates: Tensor) -> Tensor:
    """The float32 result for quantised tokens [T, H], with the slots sorted by expert."""
    experts = layer.num_experts
    known = (ids >= 0) & (ids < experts)
    owner, order = torch.where(known, ids.long(), experts).flatten().sort()
    every_expert = torch.arange(experts, device=ids.device)
    ends = torch.searchsorted(owner, every_expert, right=True, out_int32=True)

    def multiply(a: Pair, weights: Sequence[Pair], dtype: torch.dtype) -> list[Tensor]:
        results = []
        for b in weights:
            out = a[0].new_empty((a[0].shape[0], b[0].shape[1]), dtype=dtype)
            ops.grouped_gemm(*a, *b, ends, out, layer.batch_invariant)
            results.append(out)
        return results

    slots = _take(x, order // max(1, ids.shape[1]))
    y = _feed_forward(layer, slots, owner.clamp_max(experts - 1), multiply)
    rows = torch.empty_like(y).index_copy_(0, order, y).view(*ids.shape, layer.hidden_size)
    return reference.weighted_sum(rows, gates, known)


def masked(layer: FP8Experts, x: Pair, ids: Tensor, gates: Tensor, expected_rows: int) -> Tensor:
    """The same, with room for all T tokens under each expert."""
    experts, (tokens, top_k) = layer.num_experts, ids.shape
    known = (ids >= 0) & (ids < experts)
    owner = torch.where(known, ids.long(), experts)
    # A token that names an expert twice gets one row there, so T rows are always enough.
    chosen = ids.new_zeros((tokens, experts + 1), dtype=torch.int32).scatter_(1, owner, 1)
    so_far = chosen.cumsum(0, dtype=torch.int32)
    counts = so_far[-1, :experts].contiguous()
    spare = experts * tokens  # the row that takes the slots of unknown experts
    place = (owner * tokens + so_far.gather(1, owner) - 1).flatten().clamp_max(spare)

    def multiply(a: Pair, weights: Sequence[Pair], dtype: torch.dtype) -> list[Tensor]:
        data, scale = kernels.empty_quantized(a[0][:1].expand(spare + 1, -1))
        data.view(torch.uint8)[place] = a[0].view(torch.uint8)
        scale[place] = a[1]
        data, scale = (t[:spare].unflatten(0, (experts, tokens)) for t in (data, scale))
        results = []
        for b in weights:
            rows = data.new_empty((spare + 1, b[0].shape[1]), dtype=dtype)
            out = rows[:spare].unflatten(0, (experts, tokens))
            ops.masked_gemm(data, scale, *b, counts, out, expected_rows, layer.batch_invariant)
            results.append(rows[place])
        return results

    slots = _take(x, torch.arange(tokens * top_k, device=ids.device) // top_k)
    y = _feed_forward(layer, slots, owner.flatten().clamp_max(experts - 1), multiply)
    return reference.weighted_sum(y.view(tokens, top_k, layer.hidden_size), gates, known)


def _take(x: Pair, rows: Tensor) -> Pair:
    return x[0].view(torch.uint8)[rows].view(FP8), x[1][rows]


def _feed_forward(layer: FP8Experts, slots: Pair, owner: Tensor, multiply: Multiply) -> Tensor:
    """Each slot through its expert `owner`. The rows that `multiply` skips hold anything."""
    inter = layer.intermediate_size
    halves = layer.gate_up_proj.chunk(2, 1), layer.gate_up_proj_scale_inv.chunk(2, 1)
    gate, up = multiply(slots, list(zip(*halves, strict=True)), torch.float32)
    if layer.gate_up_proj_bias is not None:
        bias = layer.gate_up_proj_bias[owner]
        gate, up = gate + bias[:, :inter], up + bias[:, inter:]
    activation = reference.swiglu if layer.activation is None else layer.activation
    if layer.batch_invariant and gate.is_cpu:
        activation = reference.row_by_row(activation)
    h = checks.tensor("activation's result", activation(gate, up), checks.FLOATS, gate.shape)
    down = layer.down_proj, layer.down_proj_scale_inv
    (y,) = multiply(ops.quantize(h), [down], torch.bfloat16)
    return y if layer.down_proj_bias is None else y + layer.down_proj_bias[owner]
