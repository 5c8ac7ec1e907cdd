"""What `moefp8 convert` writes, through vLLM's own model and loader."""

import pytest
import torch
from tiny_models import tiny_config
from transformers import AutoModelForCausalLM

pytest.importorskip("vllm", reason="vLLM is not installed: see `make test-vllm`")
from vllm_layers import record_of
from vllm_models import configure, expert_layers, load

import moefp8


@pytest.mark.parametrize("name", ["int4", "nvfp4", "mxfp4"])
def test_vllm_reads_the_same_granite_as_we_do(name, tmp_path):
    floats, converted = tmp_path / "floats", tmp_path / name
    AutoModelForCausalLM.from_config(
        tiny_config("granitemoe"), dtype=torch.bfloat16
    ).save_pretrained(floats)
    moefp8.convert(floats, converted, format=name, verbose=False)
    ours = moefp8.from_pretrained(converted, device_map="cpu", use_kernels=False).model.layers
    theirs = load(configure(converted))
    for layer, served, block in zip(ours, expert_layers(theirs), theirs.model.layers, strict=True):
        expected, got = layer.block_sparse_moe.experts.as_record(), record_of(served)
        assert got.format.name == name
        for side in ("gate_up", "down"):
            matrices = (getattr(record, side).dequantize().cpu() for record in (got, expected))
            torch.testing.assert_close(*matrices, rtol=1e-6, atol=0)
        assert torch.equal(
            block.block_sparse_moe.gate.weight.cpu(), layer.block_sparse_moe.router.weight
        )
