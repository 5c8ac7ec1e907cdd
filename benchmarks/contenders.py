"""Each contender maps (weights, token count) to a layer `f(x, ids, gates) -> y`, or to None."""

import functools
import importlib
from collections.abc import Callable

import glue
import torch
import triton.language as tl
from cases import BLOCK, Weights, dequantize
from triton import cdiv, next_power_of_2

Layer = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]
MASKED_MAX_TOKENS = 1024


def zeros(*size: int, dtype: torch.dtype = torch.int32) -> torch.Tensor:
    return torch.zeros(size, dtype=dtype, device="cuda")


def fp8_rows(lead: tuple[int, ...], width: int) -> tuple[torch.Tensor, torch.Tensor]:
    scales = zeros(*lead[:-1], width // BLOCK, lead[-1], dtype=torch.float32)
    return zeros(*lead, width, dtype=torch.float8_e4m3fn), scales.mT


def activate(both: torch.Tensor, rows: torch.Tensor, h: tuple[torch.Tensor, torch.Tensor]) -> None:
    region, inter = h[0].shape[-2:]
    groups = min(8, next_power_of_2(inter // BLOCK))
    grid = (len(rows), cdiv(inter, groups * BLOCK))
    glue.swiglu_quantize[grid](both, rows, *h, region, inter, groups, num_warps=max(1, groups // 2))


def once_per_model(build: Callable[[Weights], object]) -> Callable[[Weights], object]:
    @functools.wraps(build)
    def cached(w: Weights) -> object:
        if build.__name__ not in vars(w):
            vars(w)[build.__name__] = build(w)
        return vars(w)[build.__name__]

    return cached


@once_per_model
def _moefp8_experts(w: Weights) -> Layer:
    from moefp8 import FP8Experts

    return FP8Experts.from_fp8(w.gate_up, w.gate_up_scale, w.down, w.down_scale)


def moefp8(w: Weights, tokens: int) -> Layer:
    return _moefp8_experts(w)


def deepgemm(w: Weights, tokens: int, layout: str, module: str = "deep_gemm") -> Layer | None:
    """DeepGEMM's two GEMMs between fused glue kernels, with every buffer allocated ahead."""
    deep_gemm = importlib.import_module(module)
    if module == "deep_gemm":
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


def vllm(w: Weights, tokens: int) -> Layer:
    """vLLM's Triton kernel with the tiles that vLLM picks by default, between the same glue."""
    from triton.tools.tensor_descriptor import TensorDescriptor
    from vllm.model_executor.layers.fused_moe.fused_moe import fused_moe_kernel

    experts, top_k, hidden, inter = w.shape
    slots = tokens * top_k
    m, n = 16 if tokens <= 64 else 64, 64 if tokens <= 8 else 128
    unsorted = 4 * slots <= experts  # vLLM then gives each slot a block of its own
    blocks = slots if unsorted else cdiv(slots + min(slots, experts) * (m - 1), m)
    a, h = fp8_rows((tokens,), hidden), fp8_rows((slots,), inter)
    both, y = (zeros(slots, width, dtype=torch.bfloat16) for width in (2 * inter, hidden))
    counts, starts, ranks = zeros(experts), zeros(experts), zeros(slots)
    block_expert, row_slot, total = zeros(blocks), zeros(blocks * m), zeros(1) + blocks * m
    rows = torch.arange(slots, device="cuda", dtype=torch.int32)

    def gemm(lhs: tuple, rhs: tuple, out: torch.Tensor, owners: torch.Tensor, fan: int) -> None:
        (x, x_scale), (b, b_scale) = lhs, rhs
        fused_moe_kernel[(blocks * b.shape[1] // n,)](
            x, b, TensorDescriptor.from_tensor(b, [1, n, BLOCK]), out, None, x_scale, b_scale,
            None, row_slot, owners, total, None, *b.shape[1:], blocks * m, slots, *x.stride(),
            *b.mT.stride(), *out.stride(), *x_scale.stride(), *b_scale.mT.stride(), 0, 0,
            BLOCK, BLOCK, unsorted, m, n, BLOCK, 1 if tokens <= 16 else 32, 1, False, fan,
            tl.bfloat16, True, False, False, False, False, False, SWAP_AB=m < 64, USE_TMA_B=True,
            num_warps=4, num_stages=4 if tokens <= 4 else 3,
        )  # fmt: skip

    def layer(x: torch.Tensor, ids: torch.Tensor, gates: torch.Tensor) -> torch.Tensor:
        if not unsorted:
            glue.rank_slots[(cdiv(slots, 256),)](ids, counts, ranks, slots, 256)
            glue.lay_out_blocks[(blocks,)](
                counts, starts, block_expert, row_slot, total,
                slots, experts, next_power_of_2(experts), m,
            )  # fmt: skip
        by_token = (tokens, cdiv(hidden, 1024))
        fan = 0 if unsorted else top_k
        glue.quantize_sort[by_token](x, ids, ranks, starts, row_slot, *a, tokens, hidden, fan)
        owners = ids if unsorted else block_expert
        gemm(a, (w.gate_up, w.gate_up_scale), both, owners, top_k)
        activate(both, rows, h)
        gemm(h, (w.down, w.down_scale), y, owners, 1)
        out = torch.empty_like(x)
        glue.combine[by_token](y, rows, gates, out, counts, experts, hidden, top_k)
        return out

    return layer


@once_per_model
def _transformers_experts(w: Weights) -> torch.nn.Module:
    from transformers import MixtralConfig
    from transformers.models.mixtral.modeling_mixtral import MixtralExperts

    experts, top_k, hidden, inter = w.shape
    config = MixtralConfig(
        num_local_experts=experts,
        num_experts_per_tok=top_k,
        hidden_size=hidden,
        intermediate_size=inter,
    )
    config._experts_implementation = "grouped_mm"
    with torch.device("meta"):
        module = MixtralExperts(config).to(torch.bfloat16).requires_grad_(False)
    module.to_empty(device="cuda")
    for e in range(experts):
        module.gate_up_proj[e] = dequantize(w.gate_up[e], w.gate_up_scale[e])
        module.down_proj[e] = dequantize(w.down[e], w.down_scale[e])
    return module


def transformers_bf16(w: Weights, tokens: int) -> Layer:
    """The layer that moefp8 replaces: transformers' BF16 experts on torch's grouped GEMM."""
    module = _transformers_experts(w)
    return lambda x, ids, gates: module(x, ids.long(), gates.to(x.dtype))


CONTENDERS: dict[str, Callable[[Weights, int], Layer | None]] = {
    "moefp8": moefp8,
    "dg_contig": functools.partial(deepgemm, layout="contiguous"),
    "dg_psum": functools.partial(deepgemm, layout="psum"),
    "dg_masked": functools.partial(deepgemm, layout="masked"),
    "vllm": vllm,
    "hf_bf16": transformers_bf16,
    "shim_contig": functools.partial(deepgemm, layout="contiguous", module="moefp8.deep_gemm"),
    "shim_masked": functools.partial(deepgemm, layout="masked", module="moefp8.deep_gemm"),
}
