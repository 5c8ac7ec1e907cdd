"""The expert layer."""

import torch
import torch.nn.functional as F
from torch import Tensor

from moefp8.core.experts import Experts, GateFunction
from moefp8.reference.matmul import gemm, invariant_gemm
from moefp8.reference.quant import quantize


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate) * up


def row_by_row(activation: GateFunction) -> GateFunction:
    """A CPU's vector and scalar loops round differently, and the batch decides which a row gets."""
    return lambda gate, up: torch.cat(list(map(activation, gate.split(1), up.split(1))))


def experts(x: Tensor, ids: Tensor, gates: Tensor, layer: Experts) -> Tensor:
    """For x [T, H], and ids and gates [T, top_k]."""
    product = invariant_gemm if layer.batch_invariant else gemm
    activation = row_by_row(swiglu) if layer.batch_invariant else swiglu
    tokens = quantize(x)
    known = (ids >= 0) & (ids < len(layer.down.data))
    rows = x.new_zeros((*ids.shape, x.shape[1]), dtype=torch.bfloat16)
    for e in ids[known].unique().tolist():
        token, slot = torch.where(ids == e)
        gate, up = (product(tokens.at(token), half) for half in layer.gate_up.at(e).split(2, 0))
        rows[token, slot] = product(quantize(activation(gate, up)), layer.down.at(e)).bfloat16()
    return weighted_sum(rows, gates, known).to(x.dtype)


def weighted_sum(rows: Tensor, gates: Tensor, known: Tensor) -> Tensor:
    """Sum rows [T, top_k, H] times gates in float32, slot by slot, where `known` is true."""
    total = rows.new_zeros((rows.shape[0], rows.shape[2]), dtype=torch.float32)
    for k in range(rows.shape[1]):
        total += torch.where(known[:, k, None], rows[:, k] * gates[:, k, None].float(), 0)
    return total
