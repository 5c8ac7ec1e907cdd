"""Every way into FP8 gives one model, and that model is the family's own."""

import json

import pytest
import torch
from helpers import random_routing, row_error
from tiny_models import (
    FAMILIES,
    assert_same_model,
    expert_layers,
    logits,
    plain_load,
    saved_model,
    typical_error,
)

import moefp8
from moefp8.checkpoint.reader import Checkpoint

VARIANTS = {family: (family, {}) for family in FAMILIES} | {
    "gelu": ("mixtral", {"hidden_act": "gelu"}),
    "ragged": ("qwen3_moe", {"hidden_size": 200, "moe_intermediate_size": 72}),
    "twelve_experts": ("mixtral", {"num_local_experts": 12, "num_hidden_layers": 1}),
}
FP8_COST = 0.15  # on one row of one layer: four roundings of 2.7% each give about 6.5%


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_route_gives_the_same_model(variant, device, tmp_path):
    family, changes = VARIANTS[variant]
    source = saved_model(tmp_path / "bf16", family, shard_size="1MB", **changes)
    exact = plain_load(source, device_map=device, experts_implementation="eager")
    swapped = moefp8.replace_experts(plain_load(source, device_map=device))

    layers = expert_layers(swapped)
    assert layers
    for name, layer in layers.items():
        sizes = torch.linspace(0.5, 8, 33, device=device)[:, None]  # up to where clamps bite
        x = (torch.randn(33, layer.hidden_size, device=device) * sizes).bfloat16()
        ids, gates = random_routing(33, layer.num_experts, 2, device)
        with torch.no_grad():
            expected = exact.get_submodule(name)(x, ids.long(), gates.bfloat16())
        assert row_error(layer(x, ids, gates), expected) < FP8_COST
        assert (layer.activation is None) == (variant not in ("gelu", "gpt_oss"))
    assert typical_error(logits(swapped), logits(exact)) < 0.06

    moefp8.convert(source, tmp_path / "converted", verbose=False)
    swapped.save_pretrained(tmp_path / "saved", max_shard_size="1MB")
    loaded = moefp8.from_pretrained(source, device_map=device)
    loaded.save_pretrained(tmp_path / "resaved")
    assert isinstance(loaded, type(exact))
    assert_same_model(loaded, swapped)
    config = moefp8.FP8ExpertsConfig()
    assert_same_model(plain_load(source, device_map=device, quantization_config=config), swapped)
    for folder in ("converted", "saved", "resaved"):
        assert_same_model(moefp8.from_pretrained(tmp_path / folder, device_map=device), swapped)
        assert describe(tmp_path / folder) == describe(tmp_path / "converted")


def describe(folder):
    """A checkpoint's format, apart from how it is cut into files."""
    tensors = {name: t.shape for name, t in Checkpoint(folder).tensors.items()}
    config = json.loads((folder / "config.json").read_text())
    return tensors, config["quantization_config"], (folder / "README.md").exists()
