"""DeepGEMM's two GEMMs between fused glue kernels, with every buffer allocated ahead."""

import deep_gemm
import torch
from cases import BLOCK, Layer, Weights, zeros
from triton import cdiv, next_power_of_2

from peers import glue
from peers.buffers import activate, fp8_rows

MASKED_MAX_TOKENS = 1024


def build(w: Weights, tokens: int, layout: str) -> Layer | None:
    deep_gemm.set_pdl(True)
    masked = layout == "masked"
    if masked and tokens > MASKED_MAX_TOKENS:
        return None
    experts, top_k, hidden, inter = w.shape
    slots = tokens * top_k
    if masked:
        lead = (experts, cdiv(tokens, BLOCK) * BLOCK)
    else:
        lead = (cdiv(slots + min(slots, experts) * (BLOCK - 1), BLOCK) * BLOCK,)
    region = lead[-1]
    a, h = fp8_rows(lead, hidden), fp8_rows(lead, inter)
    both, y = (zeros(*lead, width, dtype=torch.bfloat16) for width in (2 * inter, hidden))
    counts, ranks, rows, row_expert = zeros(experts), zeros(slots), zeros(slots), zeros(region)
    starts = torch.arange(experts, device="cuda", dtype=torch.int32) * region
    stops, mean_rows = zeros(experts), cdiv(slots, experts)

    def gemm(lhs: tuple, rhs: tuple, out: torch.Tensor) -> None:
        if masked:
            deep_gemm.fp8_m_grouped_gemm_nt_masked(lhs, rhs, out, counts, mean_rows)
        elif layout == "psum":
            deep_gemm.m_grouped_fp8_gemm_nt_contiguous(
                lhs, rhs, out, stops, use_psum_layout=True, expected_m_for_psum_layout=mean_rows
            )
        else:
            deep_gemm.m_grouped_fp8_gemm_nt_contiguous(lhs, rhs, out, row_expert)

    def layer(x: torch.Tensor, ids: torch.Tensor, gates: torch.Tensor) -> torch.Tensor:
        glue.rank_slots[(cdiv(slots, 256),)](ids, counts, ranks, slots, 256)
        if not masked:
            grid = (1 if layout == "psum" else region // BLOCK,)
            glue.lay_out[grid](counts, starts, stops, row_expert, experts, next_power_of_2(experts))
        by_token = (tokens, cdiv(hidden, 1024))
        glue.quantize_scatter[by_token](x, ids, ranks, starts, rows, *a, region, hidden, top_k)
        gemm(a, (w.gate_up, w.gate_up_scale), both)
        activate(both, rows, h)
        gemm(h, (w.down, w.down_scale), y)
        out = torch.empty_like(x)
        glue.combine[by_token](y, rows, gates, out, counts, experts, hidden, top_k)
        return out

    return layer
