"""The layer on block-scaled FP8 weights."""

import torch
from cases import Layer, Shape, Weights, dequantize, once_per_model, random_weights
from peers import Peer

from sections.race import Race

MODELS = {
    "deepseek-v3": Shape(256, 8, 7168, 2048),
    "deepseek-v3-tp8": Shape(256, 8, 7168, 256),
    "mixtral-8x7b": Shape(8, 2, 4096, 14336),
    "qwen3-30b-a3b": Shape(128, 8, 2048, 768),
}
TOKENS = (1, 8, 64, 256, 1024, 4096, 16384)


@once_per_model
def _fp8_experts(w: Weights) -> Layer:
    from moefp8 import FP8Experts

    return FP8Experts.from_fp8(w.gate_up, w.gate_up_scale, w.down, w.down_scale)


def ours(w: Weights, tokens: int) -> Layer:
    return _fp8_experts(w)


def transformers_bf16(w: Weights, tokens: int) -> Layer:
    """The layer that moefp8 replaces. It is made anew for each cell, being twice the size."""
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
    return lambda x, ids, gates: module(x, ids.long(), gates.to(x.dtype))


CONTENDERS = {
    "moefp8": ours,
    "dg_contig": Peer("deepgemm", layout="contiguous"),
    "dg_psum": Peer("deepgemm", layout="psum"),
    "dg_masked": Peer("deepgemm", layout="masked"),
    "vllm": Peer("vllm"),
    "colonels": Peer("colonels"),
    "hum_idx": Peer("humming", indexed=True),
    "hum_grp": Peer("humming", indexed=False),
    "hf_bf16": transformers_bf16,
}
SECTION = Race(MODELS, TOKENS, CONTENDERS, random_weights)
