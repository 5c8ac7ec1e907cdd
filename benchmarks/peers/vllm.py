"""vLLM's Triton kernel with the tiles that vLLM picks by default, between fused glue kernels."""

import ast
import functools

import torch
import triton
import triton.language as tl
from cases import BLOCK, Layer, Weights, zeros
from triton import cdiv, next_power_of_2
from triton.tools.tensor_descriptor import TensorDescriptor

from peers import glue, package_folder
from peers.buffers import activate, fp8_rows

SOURCE = "model_executor/layers/fused_moe/fused_moe.py"
FUNCTIONS = ("write_zeros_to_output", "fused_moe_kernel")


@functools.cache
def kernel() -> triton.JITFunction:
    """From its source file alone, because vLLM pins other versions of the other peers."""
    path = package_folder("vllm") / SOURCE
    tree = ast.parse(path.read_bytes())
    tree.body = [node for node in tree.body if getattr(node, "name", "") in FUNCTIONS]
    scope = {"__name__": __name__, "triton": triton, "tl": tl}
    exec(compile(tree, path, "exec"), scope)
    return scope["fused_moe_kernel"]


def build(w: Weights, tokens: int) -> Layer:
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
        kernel()[(blocks * b.shape[1] // n,)](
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
