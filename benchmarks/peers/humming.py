"""Humming's GEMMs, quantiser, activation and heuristics, as vLLM 0.35 calls them.

Humming has no sort and no weighted sum, so those are glue. `indexed` gathers rows itself (vLLM's
default); otherwise they are contiguous (its choice under expert parallelism).
"""

import functools
import json
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
from cases import BLOCK, Layer, Shape, Weights, random_batch, zeros
from humming import dtypes, ops
from humming.config import LayerConfig
from humming.forward import humming_forward, may_process_input
from humming.kernel.humming import HummingKernel
from humming.schema import HummingInputSchema, HummingWeightSchema
from humming.transform import prepare_layer_config, transform_humming_tensors
from humming.tune import get_heuristics_config
from triton import cdiv

from peers import glue
from peers.sorting import Sort

FP8 = dtypes.float8e4m3
INT4 = {"b_dtype": "uint4", "bs_dtype": "bfloat16"}
GROUP = "weight_scale_group_size"
FORMATS = {
    "fp8": {"b_dtype": FP8, GROUP: BLOCK, "weight_scale_group_size_n": BLOCK},
    "mxfp4": {"b_dtype": dtypes.float4e2m1, "bs_dtype": dtypes.float8e8m0, GROUP: 32},
    "int4-32": INT4 | {GROUP: 32},
    "int4-128": INT4 | {GROUP: 128},
    "awq-128": INT4 | {GROUP: 128, "has_zero_point": True},
    "nvfp4": {
        "b_dtype": "float4e2m1",
        "bs_dtype": "float8e4m3",
        GROUP: 16,
        "weight_scale_2_type": "tensor",
    },
}
# vLLM's expression, which asks for the fast exponential and division.
SWIGLU = {
    "activation_type": "binary_split",
    "activation_impl": "(__fdividef(a, 1.f + [](float x) { float y; "
    'asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x * 1.4426950408889634f)); '
    "return y; }(-a))) * b",
}


def layer_configs(shape: Shape, form: str, bf16: bool) -> list[LayerConfig]:
    experts, _, hidden, inter = shape
    quantized = {"a_dtype": FP8, "input_scale_group_size": BLOCK}
    inputs = {"a_dtype": dtypes.bfloat16} if bf16 else quantized
    schemas = HummingWeightSchema(**FORMATS[form]), HummingInputSchema(**inputs)
    return [
        prepare_layer_config(n, k, *schemas, num_experts=experts, torch_dtype=torch.bfloat16)
        for n, k in ((2 * inter, hidden), (hidden, inter))
    ]


def compute_config(indexed: bool) -> dict:
    return {
        "gemm_type": "indexed" if indexed else "grouped_contiguous",
        "use_m_major_input_scale": False,
    }


def named(
    form: str, values: torch.Tensor, scales: torch.Tensor, third: torch.Tensor | None = None
) -> dict:
    tensors = {"weight": values.view(torch.int32), "weight_scale": scales}
    if form == "mxfp4":
        tensors["weight_scale"] = scales.view(torch.float8_e8m0fnu)
    elif form == "nvfp4":
        tensors["weight_scale_2"] = third[:, 0].contiguous()
    elif form == "awq-128":  # eight rows' zero points to a word
        pairs = third.mT[..., ::2] | third.mT[..., 1::2] << 4
        tensors["zero_point"] = pairs.contiguous().view(torch.int32).mT
    return {name: tensor.contiguous() for name, tensor in tensors.items()}


def packed(w: Weights, form: str, bf16: bool) -> list[dict[str, torch.Tensor]]:
    """Both matrices in Humming's layout, made once per model and shared by both contenders."""
    if "humming" not in vars(w):
        if bf16:
            stored = w.stored
        elif form == "mxfp4":
            stored = w.mxfp4
        else:
            stored = (w.gate_up, w.gate_up_scale), (w.down, w.down_scale)
        vars(w)["humming"] = [
            transform_humming_tensors(config, named(form, *tensors))
            for config, tensors in zip(layer_configs(w.shape, form, bf16), stored, strict=True)
        ]
        torch.cuda.empty_cache()
    return vars(w)["humming"]


def prepared(config: LayerConfig, x: torch.Tensor, **steps: object) -> dict:
    values, scales, _ = may_process_input(config, x, m_major_scale=False, **steps)
    return {"inputs": values, "input_scale": scales}


def build(w: Weights, tokens: int, indexed: bool, form: str = "fp8", bf16: bool = False) -> Layer:
    experts, top_k, hidden, inter = w.shape
    slots = tokens * top_k
    configs, compute = layer_configs(w.shape, form, bf16), compute_config(indexed)
    tensors = packed(w, form, bf16)
    tunings = [get_heuristics_config(config, shape_m=slots, **compute) for config in configs]
    heights = [tuning["block_shape"][0] if indexed else None for tuning in tunings]
    sorts = {m: Sort(experts, tokens, top_k, m) for m in heights}
    both, y = (zeros(slots, width, dtype=torch.bfloat16) for width in (2 * inter, hidden))
    locks = zeros(ops.get_stream_k_locks_numel())
    in_order = torch.arange(slots, device="cuda", dtype=torch.int32)
    gate_up, down = (
        functools.partial(
            humming_forward, config, **weights, outputs=out, locks=locks, valid_shape_m=slots,
            compute_config=json.dumps(compute), tuning_config=json.dumps(tuning),
        )
        for config, weights, tuning, out in zip(configs, tensors, tunings, (both, y), strict=True)
    )  # fmt: skip

    def layer(x: torch.Tensor, ids: torch.Tensor, gates: torch.Tensor) -> torch.Tensor:
        sorted_by = {m: sort(ids) for m, sort in sorts.items()}
        if indexed:
            names = "sorted_ids", "expert_ids", "num_tokens_padded"
            first, second = (dict(zip(names, sorted_by[m], strict=True)) for m in heights)
            rows, scatter, first["top_k"] = in_order, {}, top_k
        else:
            first = second = {"expert_layout": sorts[None].starts}
            rows = sorts[None].places
            scatter = {"layout": "scatter", "scatter_idx": rows.view(tokens, top_k)}
        gate_up(**prepared(configs[0], x, **scatter), **first)
        down(**prepared(configs[1], both, **SWIGLU), **second)
        out = torch.empty_like(x)
        glue.combine[(tokens, cdiv(hidden, 1024))](y, rows, gates, out, locks, 0, hidden, top_k)
        return out

    return layer


def precompile(
    shape: Shape, token_counts: Sequence[int], indexed: bool, form: str = "fp8", bf16: bool = False
) -> None:
    experts, top_k, hidden, inter = shape
    x, both = (zeros(4, width, dtype=torch.bfloat16) for width in (hidden, 2 * inter))
    rows = torch.arange(4 * top_k, device="cuda", dtype=torch.int32).view(4, -1)
    scatter = {} if indexed else {"layout": "scatter", "scatter_idx": rows}
    configs, compute = layer_configs(shape, form, bf16), compute_config(indexed)
    tune = functools.partial(get_heuristics_config, **compute)
    gemms = {
        (config.to_str(), json.dumps(compute), json.dumps(tune(config, shape_m=tokens * top_k)))
        for config in configs
        for tokens in token_counts
    }
    with ThreadPoolExecutor(4, initializer=torch.cuda.set_device, initargs=(0,)) as pool:
        jobs = [pool.submit(HummingKernel.prepare_kernels, *gemm, 0) for gemm in gemms]
        jobs.append(pool.submit(prepared, configs[0], x, **scatter))
        jobs.append(pool.submit(prepared, configs[1], both, **SWIGLU))
        for tokens in token_counts:
            Sort(experts, tokens, top_k, 16 if indexed else None)(random_batch(shape, tokens).ids)
    for job in jobs:
        job.result()
