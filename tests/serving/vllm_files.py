"""Tiny checkpoints in each 4-bit spelling that vLLM loads, and the floats that they stand for.

The codes are packed here, from the formats' definitions and with none of moefp8's code.
"""

import json
from collections.abc import Callable
from typing import NamedTuple

import torch
from safetensors.torch import save_file
from vllm_layers import DEVICE, Weights, clamped, swiglu

EXPERTS, HIDDEN, VOCABULARY = 8, 256, 64
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
AWQ = [0, 2, 4, 6, 1, 3, 5, 7]  # the output in each nibble of a word
FLOATS = ["lm_head", "model.layers.0.mlp.gate"]


def pack(codes, dtype=torch.int32, order=None):
    """Along the last axis, with the first code in the lowest bits."""
    codes = codes.unflatten(-1, (-1, 2 * dtype.itemsize)).long()
    codes = codes[..., order] if order else codes
    return (codes << 4 * torch.arange(codes.shape[-1])).sum(-1).to(dtype).contiguous()


def scaled(values, scale):
    return values * scale.float().repeat_interleave(values.shape[1] // scale.shape[1], 1)


def draw_int4(n, k, group, symmetric=True):
    codes = torch.randint(16, (n, k))
    zero = torch.full((n, k // group), 8) if symmetric else torch.randint(5, 11, (n, k // group))
    scale = ((torch.rand(n, k // group) + 0.5) * 0.4 * k**-0.5).bfloat16()
    return scaled(codes - zero.repeat_interleave(group, 1), scale), codes, scale, zero


def draw_nvfp4(n, k):
    """Each matrix has a global scale of its own, so gate's is not up's."""
    codes = torch.randint(16, (n, k))
    scale = (torch.rand(n, k // 16) * 200 + 100).to(torch.float8_e4m3fn)
    whole = (torch.rand(()) + 0.5) * 0.003 * k**-0.5
    return scaled(E2M1[codes], scale) * whole, pack(codes, torch.uint8), scale, whole


def draw_mxfp4(n, k):
    codes, powers = torch.randint(16, (n, k)), torch.randint(-6, -3, (n, k // 32))
    return scaled(E2M1[codes], 2.0**powers), pack(codes, torch.uint8), (powers + 127).byte()


# Each of these gives a matrix [n, k], and its tensors by their last names.


def compressed_int4(group, symmetric=True):
    def write(n, k):
        matrix, codes, scale, zero = draw_int4(n, k, group, symmetric)
        tensors = {"weight_packed": pack(codes), "weight_scale": scale}
        tensors["weight_shape"] = torch.tensor([n, k])
        return matrix, tensors | ({} if symmetric else {"weight_zero_point": pack(zero.T).T})

    return write


def gptq(n, k):
    matrix, codes, scale, zero = draw_int4(n, k, 128)
    return matrix, {"qweight": pack(codes).T, "scales": scale.T.half(), "qzeros": pack(zero.T - 1)}


def awq(n, k):
    matrix, codes, scale, zero = draw_int4(n, k, 128, symmetric=False)
    words = {"qweight": pack(codes.T, order=AWQ), "qzeros": pack(zero.T, order=AWQ)}
    return matrix, words | {"scales": scale.T.half()}


def w4afp8(n, k):
    matrix, codes, scale, _ = draw_int4(n, k, 128)
    return matrix, {"weight": pack((codes - 8) % 16, torch.int8), "weight_scale_inv": scale}


def quark_int4(n, k):
    matrix, codes, scale, zero = draw_int4(n, k, 64, symmetric=False)
    words = {"weight": pack(codes.T, order=AWQ), "weight_zero_point": pack(zero.T, order=AWQ)}
    return matrix, words | {"weight_scale": scale.T}


def compressed_nvfp4(n, k):
    matrix, codes, scale, whole = draw_nvfp4(n, k)
    tensors = {"weight_packed": codes, "weight_scale": scale}
    return matrix, tensors | {"weight_global_scale": 1 / whole[None]}


def modelopt_nvfp4(input_scale):
    def write(n, k):
        matrix, codes, scale, whole = draw_nvfp4(n, k)
        tensors = {"weight": codes, "weight_scale": scale, "weight_scale_2": whole}
        return matrix, tensors | {input_scale: torch.tensor(0.01)}

    return write


def mxfp4(codes_name, scale_name="weight_scale", dtype=torch.uint8, scale_type=torch.uint8):
    def write(n, k):
        matrix, codes, scale = draw_mxfp4(n, k)
        return matrix, {codes_name: codes.view(dtype), scale_name: scale.view(scale_type)}

    return write


def compressed(form, kind, group, activations=None, strategy="group", **more):
    weights = {"num_bits": 4, "type": kind, "strategy": strategy, "group_size": group, **more}
    scheme = {"targets": ["Linear"], "weights": weights, "input_activations": activations}
    return {
        "quant_method": "compressed-tensors",
        "format": f"{form}pack-quantized",
        "config_groups": {"all": scheme},
        "ignore": FLOATS,
    }


def quark(weight, inputs=None):
    return {
        "quant_method": "quark",
        "export": {"kv_cache_group": [], "pack_method": "reorder"},
        "global_quant_config": {"weight": weight, "input_tensors": inputs},
        "layer_quant_config": {},
        "layer_type_quant_config": {},
        "exclude": FLOATS,
    }


def quark_group(dtype, group, **more):
    return {"dtype": dtype, "qscheme": "per_group", "group_size": group, **more}


PER_TENSOR = {"dtype": "fp8_e4m3", "qscheme": "per_tensor"}
PER_TOKEN = {"num_bits": 8, "type": "float", "strategy": "token", "dynamic": True}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": False, "sym": True}
AUTO_ROUND = {"quant_method": "auto-round", "bits": 4, "group_size": 32, "data_type": "mx_fp"}
AUTO_ROUND["extra_config"] = {name: {"bits": 16, "data_type": "float"} for name in FLOATS}


def qwen(write, inter, gated=True, biased=False):
    """Its config, its experts' floats, and their tensors."""
    config = {"architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe"}
    config |= {"num_experts": EXPERTS, "moe_intermediate_size": inter}
    names = {"w1": "gate_proj", "w2": "down_proj"} | ({"w3": "up_proj"} if gated else {})
    return config, *one_by_one(write, inter, "model.layers.0.mlp.experts", names, biased)


def deepseek_v4(write, inter):
    config = {"architectures": ["DeepseekV4ForCausalLM"], "model_type": "deepseek_v4"}
    config |= {"n_routed_experts": EXPERTS, "moe_intermediate_size": inter, "expert_dtype": "fp4"}
    config |= {"swiglu_limit": 1.0, "norm_topk_prob": True}
    names = {name: name for name in ("w1", "w3", "w2")}
    return config, *one_by_one(write, inter, "layers.0.ffn.experts", names)


def one_by_one(write, inter, place, names, biased=False):
    matrices, biases, tensors = {}, {}, {}
    for shard, name in names.items():
        drawn = [
            write(*((HIDDEN, inter) if shard == "w2" else (inter, HIDDEN))) for _ in range(EXPERTS)
        ]
        matrices[shard] = torch.stack([matrix for matrix, _ in drawn]).to(DEVICE)
        if biased:
            biases[shard] = (
                (3 * torch.randn(matrices[shard].shape[:2])).bfloat16().float().to(DEVICE)
            )
        for e, (_, own) in enumerate(drawn):
            own |= {"bias": biases[shard][e].bfloat16().cpu()} if biased else {}
            tensors |= {f"{place}.{e}.{name}.{leaf}": t for leaf, t in own.items()}
    return Weights(matrices, biases), tensors


def gpt_oss(write, inter):
    """All experts are in one tensor, in which gate and up rows alternate."""
    config = {"architectures": ["GptOssForCausalLM"], "model_type": "gpt_oss"}
    config |= {"num_local_experts": EXPERTS, "intermediate_size": inter}
    floats, tensors = {}, {}
    for name, (n, k) in {"gate_up": (2 * inter, HIDDEN), "down": (HIDDEN, inter)}.items():
        matrix, codes, scale = (t.unflatten(0, (EXPERTS, n)) for t in write(EXPERTS * n, k))
        bias = (3 * torch.randn(EXPERTS, n)).bfloat16()
        floats[name] = matrix.to(DEVICE), bias.float().to(DEVICE)
        own = {"blocks": codes.unflatten(-1, (-1, 16)), "scales": scale, "bias": bias}
        tensors |= {f"model.layers.0.mlp.experts.{name}_proj_{leaf}": t for leaf, t in own.items()}
    pairs = zip(floats["gate_up"], floats["down"], strict=True)
    parts = ({"w1": both[:, ::2], "w3": both[:, 1::2], "w2": down} for both, down in pairs)
    return config, Weights(*parts), tensors


def gpt_oss_activation(gate, up):
    gate = gate.clamp(max=7)
    return gate * torch.sigmoid(1.702 * gate) * (up.clamp(-7, 7) + 1)


class Kind(NamedTuple):
    method: str  # a part of the name of the class that vLLM loads it with
    format: str
    write: Callable
    quantization: dict
    model: Callable = qwen
    formula: Callable = swiglu


KINDS = {
    "int4": Kind("WNA16", "int4", compressed_int4(32), compressed("", "int", 32)),
    "int4-zeros": Kind(
        "WNA16",
        "int4-g128-zero",
        compressed_int4(128, False),
        compressed("", "int", 128, symmetric=False),
    ),
    "int4-a8": Kind(
        "W4A8", "int4-g128", compressed_int4(128), compressed("", "int", 128, PER_TOKEN)
    ),
    "w4afp8": Kind(
        "W4A8", "int4-g128", w4afp8, {"quant_method": "w4afp8", "ignored_layers": FLOATS}
    ),
    "gptq": Kind("GPTQ", "int4-g128", gptq, GPTQ),
    "awq": Kind(
        "AWQ",
        "int4-g128-zero",
        awq,
        {
            "quant_method": "awq",
            "bits": 4,
            "group_size": 128,
            "zero_point": True,
            "modules_to_not_convert": FLOATS,
        },
    ),
    "quark-int4": Kind(
        "Quark", "int4-g64-zero", quark_int4, quark(quark_group("uint4", 64, symmetric=False))
    ),
    "nvfp4": Kind(
        "Nvfp4",
        "nvfp4",
        compressed_nvfp4,
        compressed("nvfp4-", "float", 16, strategy="tensor_group"),
    ),
    "modelopt": Kind(
        "ModelOpt",
        "nvfp4",
        modelopt_nvfp4("input_scale"),
        {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": FLOATS},
    ),
    "quark-nvfp4": Kind(
        "Quark",
        "nvfp4",
        modelopt_nvfp4("input_scale_2"),
        quark(
            [quark_group("fp4", 16), PER_TENSOR],
            [quark_group("fp4", 16, is_dynamic=True), PER_TENSOR],
        ),
    ),
    "mxfp4": Kind("Mxfp4", "mxfp4", mxfp4("weight_packed"), compressed("mxfp4-", "float", 32)),
    "mxfp4-a8": Kind(
        "W4A8Mxfp4", "mxfp4", mxfp4("weight_packed"), compressed("mxfp4-", "float", 32, PER_TOKEN)
    ),
    "auto-round": Kind("INC", "mxfp4", mxfp4("weight_packed"), AUTO_ROUND),
    "quark-mxfp4": Kind(
        "Quark", "mxfp4", mxfp4("weight"), quark(quark_group("fp4", 32, scale_format="e8m0"))
    ),
    "gpt-oss": Kind(
        "GptOss", "mxfp4", draw_mxfp4, {"quant_method": "mxfp4"}, gpt_oss, gpt_oss_activation
    ),
    "deepseek-v4": Kind(
        "Mxfp4",
        "mxfp4",
        mxfp4("weight", "scale", torch.int8, torch.float8_e8m0fnu),
        {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
        deepseek_v4,
        clamped,
    ),
}


def save(kind, folder, inter=256, **changes):
    """A model of one layer, whose file has the experts alone. Returns their floats."""
    config, weights, tensors = kind.model(kind.write, inter)
    config |= {"dtype": "bfloat16", "num_hidden_layers": 1, "hidden_size": HIDDEN}
    config |= {"vocab_size": VOCABULARY, "num_experts_per_tok": 2}
    config |= {"quantization_config": kind.quantization} if kind.quantization else {}
    config |= changes
    (folder / "config.json").write_text(json.dumps(config))
    save_file({name: t.contiguous() for name, t in tensors.items()}, folder / "model.safetensors")
    return weights
