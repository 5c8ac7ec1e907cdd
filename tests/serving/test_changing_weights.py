"""vLLM changes weights in place: it reloads them, drops them to sleep, and moves experts."""

import pytest
import torch
from safetensors.torch import load_file

pytest.importorskip("vllm", reason="vLLM is not installed: see `make test-vllm`")
from vllm.model_executor.model_loader.reload.direct import reloads_directly
from vllm.model_executor.model_loader.reload.inplace import reload_weights_from_iterator
from vllm_files import EXPERTS, FLOATS, KINDS, Kind, save
from vllm_layers import BOUNDS, assert_rows_close, in_float32, random_tokens, record_of, run
from vllm_models import as_rank, configure, expert_layers, load

import moefp8


def block_fp8(n, k):
    weight = moefp8.quantize_weight(torch.randn(n, k) * k**-0.5 * (1 + 2 * torch.rand(())))
    return weight.dequantize(), {"weight": weight.data, "weight_scale_inv": weight.scale}


def bf16(n, k):
    """Exact in FP8, so that quantising it on load changes nothing."""
    data, scale = moefp8.quantize_weight(block_fp8(n, k)[0])
    matrix = moefp8.FP8Tensor(data, scale.log2().round().exp2()).dequantize()
    return matrix, {"weight": matrix.bfloat16()}


FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
ALL = KINDS | {"fp8": Kind("Fp8", "fp8", block_fp8, FP8 | {"ignored_layers": FLOATS})}

ALL["on-load"] = Kind("Online", "fp8", bf16, None)


def addresses(layer):
    """Of all that a captured graph reads."""
    record = record_of(layer)
    tensors = *record.gate_up, *record.down, record.gate_up_bias, record.down_bias
    return [(t.data_ptr(), t.stride()) for t in tensors if t is not None]


def check(layers, weights, kind, order=None):
    x, ids, gates = random_tokens(weights, 37)
    moved = ids if order is None else order.to(ids)[ids]
    got = sum(run(layer, x, ids, gates).float() for layer in layers)
    assert_rows_close(got, in_float32(weights, x, moved, gates, kind.formula), BOUNDS["bf16"])


def move_experts(layers):
    """As EPLB does, through the views that it is given. Returns the expert now in each place."""
    order = torch.randperm(EXPERTS)
    for layer in layers:
        for view in layer.get_expert_weights():
            rows = view.data.view(torch.uint8)
            rows.copy_(rows[order])
    return order


@pytest.fixture(autouse=True)
def eager():
    with torch.compiler.set_stance("force_eager"):  # vLLM compiles its quantiser
        yield


@pytest.mark.parametrize("name", ALL)
@pytest.mark.parametrize("mode", ["direct", "layerwise"])
def test_weights_are_reloaded_after_a_deep_sleep_and_then_moved(name, mode, tmp_path, monkeypatch):
    """On 4 ranks, so that most formats have padding."""
    monkeypatch.setenv("VLLM_RELOAD_MODE", mode)
    kind, inter = ALL[name], {"gpt-oss": 288, "on-load": 1024}.get(name, 768)
    flags = {"quantization": "online", "on_load": {"moe": "fp8_per_block"}}
    weights = save(kind, tmp_path, inter)
    config = configure(tmp_path, "channels", 4, "bf16", **({} if kind.quantization else flags))
    models = [load(config, rank) for rank in range(4)]
    layers = [expert_layers(model)[0] for model in models]
    assert reloads_directly(models[0]) == (mode == "direct")
    assert layers[0].quant_method.supports_eplb
    check(layers, weights, kind, move_experts(layers))

    before, weights = list(map(addresses, layers)), save(kind, tmp_path, inter)
    for rank, model in enumerate(models):
        for parameter in layers[rank].parameters():
            parameter.untyped_storage().fill_(255)
        with as_rank(config, rank):
            tensors = load_file(tmp_path / "model.safetensors")
            reload_weights_from_iterator(config, model, iter(tensors.items()), True)
    assert list(map(addresses, layers)) == before
    check(layers, weights, kind)
    check(layers, weights, kind, move_experts(layers))
