"""Each contender maps (weights, token count) to a layer `f(x, ids, gates) -> y`, or to None."""

import importlib
from collections.abc import Callable

import torch
from cases import Layer, Weights, dequantize, once_per_model

Contender = Callable[[Weights, int], Layer | None]


def peer(module: str, /, **options: object) -> Contender:
    def build(w: Weights, tokens: int) -> Layer | None:
        return importlib.import_module(f"peers.{module}").build(w, tokens, **options)

    return build


@once_per_model
def _moefp8_experts(w: Weights) -> Layer:
    from moefp8 import FP8Experts

    return FP8Experts.from_fp8(w.gate_up, w.gate_up_scale, w.down, w.down_scale)


def moefp8(w: Weights, tokens: int) -> Layer:
    return _moefp8_experts(w)


def _transformers_experts(w: Weights) -> torch.nn.Module:
    """Made anew for each cell, since it is twice the size of the FP8 weights."""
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


CONTENDERS: dict[str, Contender] = {
    "moefp8": moefp8,
    "dg_contig": peer("deepgemm", layout="contiguous"),
    "dg_psum": peer("deepgemm", layout="psum"),
    "dg_masked": peer("deepgemm", layout="masked"),
    "vllm": peer("vllm"),
    "colonels": peer("colonels"),
    "hum_idx": peer("humming", indexed=True),
    "hum_grp": peer("humming", indexed=False),
    "hf_bf16": transformers_bf16,
    "shim_contig": peer("deepgemm", layout="contiguous", module="moefp8.deep_gemm"),
    "shim_masked": peer("deepgemm", layout="masked", module="moefp8.deep_gemm"),
}
REPACKING = {"colonels", "hum_idx", "hum_grp"}  # these hold copies of the weights
