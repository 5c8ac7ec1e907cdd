"""The expert layer."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from moefp8.core.experts import Experts, GateFunction
from moefp8.core.formats import FP8Tensor
from moefp8.reference.matmul import bf16_gemm, checked_counts, gemm, invariant_gemm
from moefp8.reference.quant import quantize


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate) * up


def row_by_row(activation: GateFunction) -> GateFunction:
    """A CPU's vector and scalar loops round differently, and the batch decides which a row gets."""
    return lambda gate, up: torch.cat(list(map(activation, gate.split(1), up.split(1))))


def experts(x: Tensor, ids: Tensor, gates: Tensor, layer: Experts) -> Tensor:
    """For x [T, H], and ids and gates [T, top_k]."""
    known = (ids >= 0) & (ids < len(layer.down.data))
    rows = x.new_zeros((*ids.shape, x.shape[1]), dtype=torch.bfloat16)
    for e in ids[known].unique().tolist():
        token, slot = torch.where(ids == e)
        rows[token, slot] = _expert(operand(x[token], layer), layer, e).bfloat16()
    owner = torch.where(known, ids, 0)
    return weighted_sum(finished(layer, rows, owner), gates, known).to(x.dtype)


def masked_experts(x: FP8Tensor | Tensor, counts: Tensor, layer: Experts, out: Tensor) -> None:
    """Up to the down GEMM, for x [E, capacity, H]."""
    for e, size in enumerate(checked_counts(counts, "x", out.shape[1])):
        if size:
            rows = x[e, :size].bfloat16() if isinstance(x, Tensor) else x.at(e).at(slice(size))
            out[e, :size] = _expert(rows, layer, e)


def operand(x: Tensor, layer: Experts) -> Any:
    """Rows as a GEMM of the layer takes them."""
    return x.bfloat16() if layer.precision == "bf16" else quantize(x)


def _expert(rows: Any, layer: Experts, e: int) -> Tensor:
    product: Any = invariant_gemm if layer.batch_invariant else gemm
    if layer.precision == "bf16":
        product = functools.partial(bf16_gemm, batch_invariant=layer.batch_invariant)
    parts = [product(rows, w) for w in layer.gate_up.at(e).split(layer.parts, 0)]
    return product(operand(activated(layer, parts, e), layer), layer.down.at(e))


def activated(layer: Experts, parts: list[Tensor], owner: Tensor | int) -> Tensor:
    """From float32 gate and up rows, or up rows alone, of the experts `owner`."""
    if layer.gate_up_bias is not None:
        biases = layer.gate_up_bias[owner].chunk(len(parts), -1)
        parts = [part + bias for part, bias in zip(parts, biases, strict=True)]
    activation = swiglu if layer.activation is None else layer.activation
    if layer.batch_invariant and parts[0].is_cpu:
        activation = row_by_row(activation)
    return activation(parts[0], parts[-1])


def finished(layer: Experts, rows: Tensor, owner: Tensor) -> Tensor:
    """The down GEMM's BF16 rows [..., H], with the bias and the norm of the experts `owner`."""
    if layer.down_bias is not None:
        rows = rows.float() + layer.down_bias[owner]
    if (norm := layer.norm) is None:
        return rows
    weight = (norm.weight if norm.weight.dim() == 1 else norm.weight[owner]).float()
    rows = rows * (1 + weight) if norm.first else rows.float()
    # In float64, so that the order of the sum, which may follow the batch, rounds alike.
    rows = rows * (rows.double().square().mean(-1, keepdim=True) + norm.eps).rsqrt().float()
    return rows if norm.first else rows * weight


def weighted_sum(rows: Tensor, gates: Tensor, known: Tensor) -> Tensor:
    """Sum rows [T, top_k, H] times gates in float32, slot by slot, where `known` is true."""
    total = rows.new_zeros((rows.shape[0], rows.shape[2]), dtype=torch.float32)
    for k in range(rows.shape[1]):
        total += torch.where(known[:, k, None], rows[:, k] * gates[:, k, None].float(), 0)
    return total
