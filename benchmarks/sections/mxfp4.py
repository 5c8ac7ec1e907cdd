"""The layer on MXFP4 weights, beside Humming's W4A8 and moefp8's own FP8 layer.

The weights are drawn as MXFP4 and also written, exactly, as block FP8. So all contenders compute
the same layer, and one float32 reference checks them.
"""

import math
from dataclasses import dataclass

import torch
from cases import BLOCK, E2M1, Layer, Shape, Weights, once_per_model
from peers import Peer

from sections import layer
from sections.race import Race

MODELS = {"deepseek-v4-flash": Shape(256, 6, 4096, 2048), "qwen3-30b-a3b": Shape(128, 8, 2048, 768)}
TOKENS = (1, 8, 64, 256, 1024, 4096)

Pair = tuple[torch.Tensor, torch.Tensor]


@dataclass
class FP4Weights(Weights):
    mxfp4: tuple[Pair, Pair]  # gate/up, then down
    bits = 4.25


def random_matrices(experts: int, n: int, k: int) -> tuple[Pair, Pair]:
    """The same weights as (FP8 values, block scales) and as MXFP4's (codes, scale bytes)."""
    values = torch.tensor(E2M1, device="cuda")
    codes = torch.empty(experts, n, k // 2, dtype=torch.uint8, device="cuda")
    shifts = torch.randint(0, 4, (experts, n, k // 32), dtype=torch.uint8, device="cuda")
    fp8 = torch.empty(experts, n, k, dtype=torch.float8_e4m3fn, device="cuda")
    for e in range(experts):
        codes[e].random_(0, 256)
        nibbles = torch.stack([codes[e] & 15, codes[e] >> 4], -1)
        unpacked = values[nibbles.int()].view(n, k // 32, 32)
        fp8[e].copy_((unpacked * (8 << shifts[e].int())[..., None]).view(n, k))  # at most 6 * 64
    lowest = -round(math.log2(13.5 * k**0.5))  # 13.5 is the root mean square of a shifted code
    scales = torch.full((experts, n // BLOCK, k // BLOCK), 2.0**lowest / 8, device="cuda")
    return (fp8, scales), (codes, shifts + (127 + lowest))


def random_weights(shape: Shape) -> FP4Weights:
    torch.manual_seed(0)
    experts, _, hidden, inter = shape
    gate_up, gate_up4 = random_matrices(experts, 2 * inter, hidden)
    down, down4 = random_matrices(experts, hidden, inter)
    return FP4Weights(shape, *gate_up, *down, (gate_up4, down4))


@once_per_model
def _moefp8_fp4_experts(w: FP4Weights) -> Layer:
    import moefp8

    return moefp8.FP4Experts.from_mxfp4(*w.mxfp4[0], *w.mxfp4[1])


CONTENDERS = {
    "moefp8": lambda w, tokens: _moefp8_fp4_experts(w),
    "moefp8_fp8": layer.ours,
    "hum_idx": Peer("humming", indexed=True, form="mxfp4"),
    "hum_grp": Peer("humming", indexed=False, form="mxfp4"),
}
SECTION = Race(MODELS, TOKENS, CONTENDERS, random_weights)
