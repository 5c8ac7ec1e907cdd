"""Writers of other people's FP8 formats, which share no code with moefp8.

Each rewrites a BF16 folder in place and returns the float32 values that its files stand for.
"""

import json

import torch
from helpers import same_bits
from safetensors.torch import load_file, save_file
from torch import nn

FP8 = torch.float8_e4m3fn
BLOCK_CONFIG = {
    "activation_scheme": "dynamic",
    "fmt": "e4m3",
    "quant_method": "fp8",
    "weight_block_size": [128, 128],
}


def read_tensors(folder):
    return {k: v.clone() for f in folder.glob("*.safetensors") for k, v in load_file(f).items()}


def write_tensors(folder, tensors, shards=1):
    """With several shards, a weight and its scale land in different files."""
    for file in folder.glob("*.safetensors*"):
        file.unlink()
    names = sorted(tensors)
    files = {
        f"model-{i + 1:05d}-of-{shards:05d}.safetensors": names[i::shards] for i in range(shards)
    }
    for file, held in (files if shards > 1 else {"model.safetensors": names}).items():
        save_file({k: tensors[k].contiguous() for k in held}, folder / file, {"format": "pt"})
    if shards > 1:
        index = {"metadata": {}, "weight_map": {k: f for f, held in files.items() for k in held}}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def files(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def assert_same_checkpoint(a, b):
    x, y = read_tensors(a), read_tensors(b)
    assert x.keys() == y.keys()
    assert all(same_bits(x[name], y[name]) for name in x)
    assert files(a).keys() == files(b).keys()
    assert files(a)["config.json"] == files(b)["config.json"]


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def is_projection(name, tensor):
    skipped = ("embed_tokens", "lm_head", ".gate.", ".router.", "bias")
    return tensor.dim() >= 2 and not any(part in name for part in skipped)


def spread(scale, shape, block):
    """A scale for each element."""
    rows, columns = (
        torch.arange(size) // side for size, side in zip(shape[-2:], block, strict=True)
    )
    return scale[..., rows, :][..., columns]


def scaled(weight, block, rounding):
    """FP8 data, a scale for each `block` (None: the whole axis), and their product."""
    block = [side or size for side, size in zip(block, weight.shape[-2:], strict=True)]
    w = weight.float()
    scale = nn.functional.max_pool2d(w.abs()[None], block, ceil_mode=True)[0] / 448
    # Headroom that differs from block to block makes a scale from the wrong block show.
    scale = rounding(scale * (1.01 + 7 * torch.rand_like(scale)))
    data = (w / spread(scale, w.shape, block)).to(FP8)
    return data, scale, data.float() * spread(scale, w.shape, block)


def rewrite(
    folder,
    config=BLOCK_CONFIG,
    *,
    block=(128, 128),
    suffix="_scale_inv",
    rounding=lambda scale: scale,
    stored=lambda scale: scale,
    input_scales=False,
    shards=1,
):
    tensors = read_tensors(folder)
    values = {name: tensor.float() for name, tensor in tensors.items()}
    for name in [name for name, tensor in tensors.items() if is_projection(name, tensor)]:
        tensors[name], scale, values[name] = scaled(tensors[name], block, rounding)
        tensors[name + suffix] = stored(scale)
        if input_scales:
            tensors[name.removesuffix("weight") + "input_scale"] = torch.tensor(0.02)
    write_tensors(folder, tensors, shards)
    if config:
        edit_config(folder, quantization_config=config)
    return values


def compressed_tensors(folder, scheme, shards=1):
    """The files that the compressed-tensors package writes for one of its preset schemes."""
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import (
        QuantizationConfig,
        apply_quantization_config,
        preset_name_to_scheme,
    )
    from compressed_tensors.quantization.lifecycle.forward import dequantize
    from compressed_tensors.quantization.utils import calculate_qparams

    # It quantises nn.Linear modules, so each stored projection becomes one, under its own name.
    tensors, model = read_tensors(folder), nn.Module()
    for name in [name for name, tensor in tensors.items() if is_projection(name, tensor)]:
        *path, last, _ = name.split(".")
        parent, weight = model, tensors.pop(name)
        for step in path:
            if not hasattr(parent, step):
                parent.add_module(step, nn.Module())
            parent = getattr(parent, step)
        parent.add_module(last, nn.Linear(*weight.shape[::-1], bias=False, dtype=weight.dtype))
        getattr(parent, last).weight.data = weight
    group = preset_name_to_scheme(scheme, ["Linear"])
    apply_quantization_config(model, QuantizationConfig(config_groups={"group_0": group}))
    block = {"block": (128, 128), "channel": (1, None), "tensor": (None, None)}
    linears = {name: m for name, m in model.named_modules() if isinstance(m, nn.Linear)}
    for linear in linears.values():
        largest = 448 * scaled(linear.weight.data, block[group.weights.strategy], lambda s: s)[1]
        scale, _ = calculate_qparams(-largest, largest, group.weights)
        linear.weight_scale.data.copy_(scale.view_as(linear.weight_scale))
        if hasattr(linear, "input_scale"):
            linear.input_scale.data.fill_(0.02)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    write_tensors(folder, tensors | model.state_dict(), shards)
    compressor.update_config(folder)

    values = {name: tensor.float() for name, tensor in tensors.items()}
    for name, linear in linears.items():
        scale = linear.weight_scale.float()
        values[f"{name}.weight"] = dequantize(linear.weight, scale, args=group.weights).detach()
    return values
