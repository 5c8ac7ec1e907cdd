"""What must hold of any quantised checkpoint, once it is loaded."""

import json
import shutil
import warnings

import torch
from foreign_formats import edit_config, read_tensors, write_tensors
from helpers import row_error, same_bits
from tiny_models import assert_same_model, expert_layers, logits, plain_load, typical_error

import moefp8

BF16_ROUNDING = 2**-8


def values_of(model):
    """The float32 weights under the float model's keys, with the experts' in the layer's order."""
    values = {key: tensor.float() for key, tensor in model.state_dict().items()}
    for name, module in model.named_modules():
        if isinstance(module, moefp8.FP8Linear):
            weight = moefp8.FP8Tensor(module.weight.data, module.weight_scale_inv.data)
            values[f"{name}.weight"] = weight.dequantize()
    for name, layer in expert_layers(model).items():
        gate_up, down = layer.weights()
        halves = gate_up.split(gate_up.data.shape[1] // layer.intermediate_size, 1)
        values[f"{name}.gate_up_proj"] = torch.cat([half.dequantize() for half in halves], 1)
        values[f"{name}.down_proj"] = down.dequantize()
    return values


def float_model(folder, values):
    """transformers' own model of these values."""
    plain = folder.with_name(f"{folder.name}-floats")
    shutil.copytree(folder, plain, ignore=shutil.ignore_patterns("*quant*.json"))
    write_tensors(plain, values)
    edit_config(plain, quantization_config=None)
    return plain_load(plain, dtype=torch.float32)


def load(folder, **options):
    with warnings.catch_warnings(action="error"):
        model, report = moefp8.from_pretrained(folder, output_loading_info=True, **options)
    assert not any(report.values())
    return model


def bits_a_weight(layer):
    held = sum(p.nbytes for name, p in layer.named_parameters() if "bias" not in name)
    rows = layer.gate_up_proj.shape[1] + layer.intermediate_size
    return 8 * held / (layer.num_experts * rows * layer.hidden_size)


def assert_matches(model, expanded, experts_bound=0.0):
    """The experts have the very values, and the rest has them to BF16's rounding."""
    got = values_of(model)
    for key, expected in expanded.state_dict().items():
        bound = experts_bound if ".experts." in key else BF16_ROUNDING + experts_bound
        own = got[key.replace(".experts.up_proj", ".experts.gate_up_proj")]
        assert row_error(own, expected) <= bound, key
    rounds_activations = any(
        isinstance(m, moefp8.FP8Linear | moefp8.FP8Experts) for m in model.modules()
    )
    bound = 0.08 if rounds_activations else 0.02
    assert typical_error(logits(model), logits(expanded)) < bound


def assert_written_back(model, folder, saved):
    with warnings.catch_warnings(action="error"):
        model.save_pretrained(saved, max_shard_size="200KB")
    before, after = read_tensors(folder), read_tensors(saved)
    assert after.keys() == before.keys()
    assert [
        n for n, t in before.items() if (t.dtype, t.shape) != (after[n].dtype, after[n].shape)
    ] == []
    assert [name for name in before if not same_bits(before[name], after[name])] == []
    for name in ("config.json", "hf_quant_config.json", "quantize_config.json"):
        if (folder / name).exists():
            assert json.loads((saved / name).read_text()) == json.loads((folder / name).read_text())
    assert not list(saved.glob("moefp8*"))
    assert_same_model(moefp8.from_pretrained(saved), model)
