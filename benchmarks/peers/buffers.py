"""The FP8 rows between a peer's two GEMMs."""

import torch
from cases import BLOCK, zeros
from triton import cdiv, next_power_of_2

from peers import glue


def fp8_rows(lead: tuple[int, ...], width: int) -> tuple[torch.Tensor, torch.Tensor]:
    scales = zeros(*lead[:-1], width // BLOCK, lead[-1], dtype=torch.float32)
    return zeros(*lead, width, dtype=torch.float8_e4m3fn), scales.mT


def activate(both: torch.Tensor, rows: torch.Tensor, h: tuple[torch.Tensor, torch.Tensor]) -> None:
    region, inter = h[0].shape[-2:]
    groups = min(8, next_power_of_2(inter // BLOCK))
    grid = (len(rows), cdiv(inter, groups * BLOCK))
    glue.swiglu_quantize[grid](both, rows, *h, region, inter, groups, num_warps=max(1, groups // 2))
