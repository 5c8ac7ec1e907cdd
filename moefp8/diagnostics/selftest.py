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
# the two GEMMs. Float32 differs by four FP8 roundings, which come to about 6.5%, or by BF16's.
TWIN_BOUND, FLOAT_BOUNDS = 0.03, {"fp8": 0.15, "bf16": 0.03}


def worst_row(got: Tensor, expected: Tensor) -> float:
    expected = expected.to(got.device).float()
    errors = (got.float() - expected).norm(dim=-1) / expected.norm(dim=-1)
    return float(errors.nan_to_num(nan=torch.inf, posinf=torch.inf).max())


def random_routing(tokens: int, experts: int, top_k: int) -> tuple[Tensor, Tensor]:
    scores, ids = torch.randn(tokens, experts).topk(top_k)
    return ids, scores.softmax(-1)


def is_given(target: Format, precision: str) -> bool:
    """Whether to compare with the rounded weights, since their rounding would hide all else."""
    return (target, precision) != (BLOCK_FP8, "fp8")


def self_test(
    device: torch.device,
    dtype: torch.dtype = torch.bfloat16,
    hidden: int = WIDTH,
    inter: int = WIDTH,
    activation: Any = None,
    target: Format = BLOCK_FP8,
    precision: str | None = None,
) -> bool:
    """Print the worst row at each token count, and return whether all are within bounds."""
    # Experts of different sizes, so that a scale from the wrong place shows.
    sizes = torch.logspace(-0.3, 0.3, EXPERTS)[:, None, None]
    parts = parts_of(activation)
    gate_up = torch.randn(EXPERTS, parts * inter, hidden) * sizes / hidden**0.5
    down = torch.randn(EXPERTS, hidden, inter) / sizes / inter**0.5
    weights = target.quantize(gate_up, parts), target.quantize(down)
    layer = QuantizedExperts.of(*weights, activation=activation, precision=precision)
    layer.precision = precision = layer.precision_on(device)
    if is_given(target, precision):
        halves = weights[0].split(parts, 1)
        gate_up, down = (
            torch.cat([half.dequantize() for half in halves], 1),
            weights[1].dequantize(),
        )
    twin = copy.deepcopy(layer.to(device)).cpu()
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
        results = [("float32", worst_row(y, exact), FLOAT_BOUNDS[precision])]
        if device.type != "cpu":  # there the layer is the twin
            results.insert(0, ("the twin", worst_row(y, twin(x, ids, gates)), TWIN_BOUND))
        ok = all(error <= bound for _, error, bound in results)
        found = ", ".join(f"{e:.2%} from {name} (bound {b:.0%})" for name, e, b in results)
        print(f"{tokens:>6} tokens: {'ok' if ok else 'FAILED'}, the worst row is {found}")
        passed &= ok
    return passed
