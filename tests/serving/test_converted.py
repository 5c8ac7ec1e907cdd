"""What `moefp8 convert` writes, through vLLM's own model and loader."""

import pytest
import torch
from tiny_models import saved_model

pytest.importorskip("vllm", reason="vLLM is not installed: see `make test-vllm`")
from vllm.config import set_current_vllm_config
from vllm_layers import Weights, assert_rows_close, in_float32, random_tokens, record_of, run
from vllm_models import configure, expert_layers, load

import moefp8


@pytest.mark.parametrize("name", ["fp8", "int4", "nvfp4", "mxfp4"])
def test_vllm_reads_the_same_granite_as_we_do(name, tmp_path):
    floats, converted = saved_model(tmp_path / "floats", "granitemoe"), tmp_path / name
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


@pytest.mark.gpu
def test_vllms_own_back_end_gives_the_right_rows_with_a_layer_excluded(tmp_path):
    floats, converted = saved_model(tmp_path / "floats", "granitemoe"), tmp_path / "fp8"
    moefp8.convert(floats, converted, exclude=["*.layers.0.*"], verbose=False)
    config = configure(converted)
    config.kernel_config.moe_backend = "triton"
    ours = moefp8.from_pretrained(converted, device_map="cuda").dequantize(torch.float32)
    for layer, served in zip(ours.model.layers, expert_layers(load(config)), strict=True):
        experts = layer.block_sparse_moe.experts.requires_grad_(False)
        gate, up = experts.gate_up_proj.chunk(2, 1)
        weights = Weights({"w1": gate, "w3": up, "w2": experts.down_proj}, {})
        batch = random_tokens(weights, 37)
        with set_current_vllm_config(config):
            assert_rows_close(run(served, *batch), in_float32(weights, *batch))
        assert "Triton" in type(served.quant_method.moe_kernel.fused_experts).__name__
