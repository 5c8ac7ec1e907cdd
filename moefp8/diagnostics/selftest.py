"""A small expert layer on the path in use, against its PyTorch twin and against float32."""

import copy
from typing import Any

import torch
from torch import Tensor

from moefp8 import reference
from moefp8.core.experts import parts_of
from moefp8.core.formats import BLOCK_FP8, Format
from moefp8.layers import QuantizedExperts

EXPERTS, TOP_K, WIDTH = 8, 2, 512
TOKENS = (1, 33, 700)
# Bounds on the relative error of each row. The twin differs where an FP8 rounding flips between
# the two GEMMs. Float32 differs by four FP8 roundings, which come to about 6.5%.
TWIN_BOUND, FLOAT_BOUND = 0.03, 0.15


def worst_row(got: Tensor, expected: Tensor) -> float:
    expected = expected.to(got.device).float()
    errors = (got.float() - expected).norm(dim=-1) / expected.norm(dim=-1)
    return float(errors.nan_to_num(nan=torch.inf, posinf=torch.inf).max())


def random_routing(tokens: int, experts: int, top_k: int) -> tuple[Tensor, Tensor]:
    scores, ids = torch.randn(tokens, experts).topk(top_k)
    return ids, scores.softmax(-1)


def self_test(
    device: torch.device,
    dtype: torch.dtype = torch.bfloat16,
    hidden: int = WIDTH,
    inter: int = WIDTH,
    activation: Any = None,
    target: Format = BLOCK_FP8,
) -> bool:
    """Print the worst row at each token count, and return whether all are within bounds."""
    # Experts of different sizes, so that a scale from the wrong place shows.
    sizes = torch.logspace(-0.3, 0.3, EXPERTS)[:, None, None]
    parts = parts_of(activation)
    gate_up = torch.randn(EXPERTS, parts * inter, hidden) * sizes / hidden**0.5
    down = torch.randn(EXPERTS, hidden, inter) / sizes / inter**0.5
    weights = target.quantize(gate_up, parts), target.quantize(down)
    if target != BLOCK_FP8:  # such weights are given, so their rounding is no error of ours
        gate_up, down = (weight.dequantize() for weight in weights)
    twin = QuantizedExperts.of(*weights, activation=activation)
    layer = copy.deepcopy(twin).to(device)
    passed = True
    for tokens in TOKENS:
        x = torch.randn(tokens, hidden).to(dtype)
        ids, gates = random_routing(tokens, EXPERTS, TOP_K)
        exact = torch.zeros(tokens, hidden)
        for e in range(EXPERTS):
            token, slot = torch.where(ids == e)
            rows = (x[token].float() @ gate_up[e].T).chunk(parts, 1)
            inner = (activation or reference.swiglu)(rows[0], rows[-1])
            exact[token] += inner @ down[e].T * gates[token, slot, None]

        y = layer(x.to(device), ids.to(device), gates.to(device))
        results = [("float32", worst_row(y, exact), FLOAT_BOUND)]
        if device.type != "cpu":  # there the layer is the twin
            results.insert(0, ("the twin", worst_row(y, twin(x, ids, gates)), TWIN_BOUND))
        ok = all(error <= bound for _, error, bound in results)
        found = ", ".join(f"{e:.2%} from {name} (bound {b:.0%})" for name, e, b in results)
        print(f"{tokens:>6} tokens: {'ok' if ok else 'FAILED'}, the worst row is {found}")
        passed &= ok
    return passed
