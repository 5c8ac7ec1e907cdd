"""Writers of other people's 4-bit formats, which share no code with moefp8.

A writer takes a float matrix [N, K]. It returns its tensors by the last words of their names, and
the float32 values that they stand for.
"""

import functools

import torch
from foreign_formats import edit_config, is_projection, read_tensors, scaled, write_tensors

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
E4M3 = torch.float8_e4m3fn
AWQ_ORDER = (0, 2, 4, 6, 1, 3, 5, 7)


def words(codes, order=range(8)):
    """Along the last axis, with `order[j]` in nibble j."""
    eights = codes.long().unflatten(-1, (-1, 8))
    return sum(eights[..., at] << 4 * j for j, at in enumerate(order)).int()


def pairs(codes):
    return (codes[..., ::2] + 16 * codes[..., 1::2]).to(torch.uint8)


def integers(w, group, symmetric, dtype=torch.float16):
    """Codes, scales, zero points and values. Every zero point from 0 to 15 occurs."""
    index = torch.arange(w.shape[1]) // (group if group > 0 else w.shape[1])
    shape = (len(w), int(index[-1]) + 1)
    scale = (w.float().std() * (0.15 + 0.3 * torch.rand(shape))).to(dtype)
    zero = torch.full(shape, 8) if symmetric else torch.randint(16, shape)
    codes = ((w / scale[:, index].float()).round() + zero[:, index]).clamp(0, 15).long()
    return codes, scale, zero, (codes - zero[:, index]) * scale[:, index].float()


def gptq(w, group=128, sym=True, less=1, dtype=torch.float16):
    codes, scale, zero, values = integers(w, group, sym, dtype)
    index = torch.arange(w.shape[1]) // (group if group > 0 else w.shape[1])
    tensors = {"qweight": words(codes).T, "scales": scale.T, "g_idx": index.int()}
    bias = torch.zeros(len(w), dtype=dtype)  # as AutoGPTQ gives a layer that has none
    return tensors | {"qzeros": words((zero.T - less) % 16), "bias": bias}, values


def awq(w, group=128):
    codes, scale, zero, values = integers(w, group, False)
    tensors = {"qweight": words(codes.T, AWQ_ORDER), "qzeros": words(zero.T, AWQ_ORDER)}
    return tensors | {"scales": scale.T}, values


def pack_quantized(w, group=32, symmetric=True, packs_zero=True):
    codes, scale, zero, values = integers(w, group, symmetric, torch.bfloat16)
    tensors = {"weight_packed": words(codes), "weight_scale": scale}
    if not symmetric:
        tensors["weight_zero_point"] = words(zero.T).T if packs_zero else (zero - 8).to(torch.int8)
    return tensors, values


def w4afp8(w):
    codes, scale, _, values = integers(w, 128, True, torch.bfloat16)
    tensors = {
        "weight": pairs((codes - 8) % 16).view(torch.int8),
        "weight_scale_inv": scale.float(),
    }
    return tensors | {"input_scale": torch.rand(1).bfloat16()}, values


def _e2m1(w, steps):
    steps = steps.repeat_interleave(w.shape[1] // steps.shape[1], 1)
    codes = ((w / steps)[..., None] - E2M1).abs().argmin(-1)
    return pairs(codes), E2M1[codes]


def modelopt(w):
    """Gate and up get different global scales."""
    whole = w.float().abs().max() / (6 * 448) * (1 + torch.rand(()))
    scale = (w.float().unflatten(1, (-1, 16)).abs().amax(-1) / 6 / whole).to(E4M3)
    data, values = _e2m1(w, scale.float() * whole)
    tensors = {"weight": data, "weight_scale": scale, "weight_scale_2": whole}
    values = values * scale.float().repeat_interleave(16, 1) * whole
    return tensors | {"input_scale": torch.rand(())}, values


def mxfp8(w, word="weight_scale"):
    data, scale, values = scaled(w, (1, 32), lambda s: s.log2().ceil().exp2())
    return {"weight": data, word: (scale.log2() + 127).to(torch.uint8)}, values


def block_fp8(w):
    data, scale, values = scaled(w, (128, 128), lambda s: s)
    return {"weight": data, "weight_scale_inv": scale}, values


def by_the_package(preset, **changes):
    """compressed-tensors' own compression and decompression, with the config's group for them."""
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.compressors.format import infer_module_format
    from compressed_tensors.quantization import preset_name_to_scheme
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme = preset_name_to_scheme(preset, ["Linear"])
    args = scheme.weights = scheme.weights.model_copy(update=changes)
    scheme.format = infer_module_format(torch.nn.Linear, scheme)
    compressor = BaseCompressor.get_value_from_registry(scheme.format.value)

    def write(w):
        ends, state = w.unflatten(1, (-1, args.group_size)).aminmax(dim=-1), {"weight": w}
        if args.strategy == "tensor_group":
            state["weight_global_scale"] = generate_gparam(*(end[None] for end in w.aminmax()))
            state["input_global_scale"] = torch.rand(1)
        scale, zero = calculate_qparams(*ends, args, state.get("weight_global_scale"))
        state |= {"weight_scale": scale, "weight_zero_point": zero}
        tensors = compressor.compress(state, scheme)
        return tensors, compressor.decompress(tensors, scheme)["weight"].float()

    config = {"quant_method": "compressed-tensors", "format": scheme.format.value}
    return write, config | {"config_groups": {"group_0": scheme.model_dump(mode="json")}}


def rewrite(folder, write, config, others=None, shards=2):
    """Quantise a BF16 folder in place, and return the values of all of its tensors.

    `write` takes the routed experts, and `others` the other projections. Either may instead be a
    dict from a part of the names to a writer. With two shards, companions lie apart.
    """
    tensors = read_tensors(folder)
    values = {name: tensor.float() for name, tensor in tensors.items()}
    for name in [n for n, t in tensors.items() if is_projection(n, t) and t.dim() == 2]:
        own = write if ".experts." in name else others
        if isinstance(own, dict):
            own = next((writer for part, writer in own.items() if part in name), None)
        if own:
            made, values[name] = own(tensors.pop(name))
            module = name.removesuffix("weight")
            tensors = {module + word: tensor for word, tensor in made.items()} | tensors
    write_tensors(folder, tensors, shards)
    if config:
        edit_config(folder, quantization_config=config)
    return values


def gptq_config(**changes):
    return {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True} | changes


def compressed_config(format="pack-quantized", **changes):
    weights = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32} | changes
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": groups}


AWQ_CONFIG = {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "GEMM"}
MODELOPT_CONFIG = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
asymmetric = functools.partial(pack_quantized, symmetric=False)
