"""What `moefp8 convert` writes of fused experts, through vLLM's own model and loader."""

import pytest
import torch
from tiny_families import family_model

pytest.importorskip("vllm", reason="vLLM is not installed: see `make test-vllm`")
from vllm import ModelRegistry
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers.linear import LinearBase
from vllm_layers import (
    DEVICE,
    Weights,
    assert_rows_close,
    experts_of,
    in_float32,
    random_tokens,
    record_of,
    run,
)
from vllm_models import configure, expert_layers, load
from vllm_triton import triton_experts

import moefp8


@pytest.fixture(params=["granitemoe", "qwen3_5_moe"])
def family(request, monkeypatch):
    if request.param == "qwen3_5_moe":  # with its vision tower, which takes long to import
        from vllm.model_executor.models import qwen3_5, qwen3_next

        model = qwen3_5.Qwen3_5MoeForConditionalGeneration
        ModelRegistry.register_model(model.__name__, model)
        monkeypatch.setattr(qwen3_next, "Attention", torch.nn.Identity)
    return request.param


def convert(family, folder, **options):
    """Returns vLLM's config for the result, and our model of it in float32."""
    floats, converted = folder / "floats", folder / "converted"
    family_model(family).save_pretrained(floats)
    moefp8.convert(floats, converted, verbose=False, **options)
    ours = moefp8.from_pretrained(converted, device_map="cpu", use_kernels=False)
    ours = ours.dequantize(torch.float32).to(DEVICE, torch.float32).requires_grad_(False)
    no_flashinfer = {"gdn_prefill_backend": "triton"}
    return configure(converted, additional_config=no_flashinfer), ours


def pairs(ours, theirs):
    """Each layer's floats and vLLM's layer, once the rest of the model is seen to be intact."""
    for name, module in theirs.named_modules():
        if isinstance(module, LinearBase):  # it would cast BF16 to FP8 with no scale, and no error
            assert module.weight.element_size() > 1, name
    blocks = [module for module in ours.modules() if hasattr(module, "experts")]
    gates = [p for name, p in theirs.named_parameters() if name.endswith(".gate.weight")]
    for block, layer, gate in zip(blocks, expert_layers(theirs), gates, strict=True):
        assert torch.equal(gate.float(), (getattr(block, "router", None) or block.gate).weight)
        yield block.experts, layer


@pytest.mark.parametrize("name", ["fp8", "int4", "nvfp4", "mxfp4"])
def test_vllm_reads_the_same_weights_as_we_do(family, name, tmp_path):
    config, ours = convert(family, tmp_path, format=name)
    for experts, layer in pairs(ours, load(config)):
        got = record_of(layer)
        assert got.format.name == name
        for weight, expected in (
            (got.gate_up, experts.gate_up_proj),
            (got.down, experts.down_proj),
        ):
            torch.testing.assert_close(weight.dequantize(), expected, rtol=1e-6, atol=0)


@triton_experts()
def test_vllms_own_back_end_gives_the_right_rows_with_a_layer_excluded(family, tmp_path):
    config, ours = convert(family, tmp_path, exclude=["*.layers.0.*"])
    config.kernel_config.moe_backend = "triton"
    for index, (experts, layer) in enumerate(pairs(ours, load(config))):
        assert "Triton" in type(experts_of(layer)).__name__
        assert layer.w2_weight.dtype == (torch.float8_e4m3fn if index else torch.bfloat16)
        gate, up = experts.gate_up_proj.chunk(2, 1)
        weights = Weights({"w1": gate, "w3": up, "w2": experts.down_proj}, {})
        batch = random_tokens(weights, 37)
        with set_current_vllm_config(config):
            assert_rows_close(run(layer, *batch), in_float32(weights, *batch))
