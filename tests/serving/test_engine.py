"""A whole vLLM engine on a GPU: each layer's result, as it was computed during generation."""

import itertools
import json

import pytest
import torch

pytest.importorskip("vllm", reason="vLLM is not installed: see `make test-vllm`")
from vllm import LLM, SamplingParams
from vllm_files import KINDS
from vllm_layers import (
    BOUNDS,
    Weights,
    assert_rows_close,
    clamped,
    in_float32,
    record_of,
    row_errors,
    swiglu,
)

from moefp8.serving import plugin
from moefp8.serving.experts import Moefp8StandardExperts

LAYERS, HIDDEN, TOP_K, BATCH, PROMPT = 3, 512, 4, 4, 48
CONFIG = {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "dtype": "bfloat16",
    "vocab_size": 1024,
    "num_hidden_layers": LAYERS,
    "hidden_size": HIDDEN,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 16,
    "num_experts_per_tok": TOP_K,
    "moe_intermediate_size": 384,
    "norm_topk_prob": True,
}
FLOATS = ["lm_head"] + [
    f"model.layers.{i}.{name}"
    for i in range(LAYERS)
    for name in ("mlp.gate", *(f"self_attn.{x}_proj" for x in "qkvo"))
]
FLOATS += [
    f"model.layers.2.mlp.experts.{e}.{name}_proj"
    for e in range(16)
    for name in ("gate", "up", "down")
]
QUANTIZATIONS = {
    "fp8": {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
        "ignored_layers": FLOATS,
    },
    **{name: KINDS[name].quantization | {"ignore": FLOATS} for name in ("int4", "nvfp4", "mxfp4")},
}
ENGINE = {
    "moe_backend": "moefp8",
    "load_format": "dummy",
    "skip_tokenizer_init": True,
    "enable_prefix_caching": False,
    "max_model_len": 128,
    "max_num_seqs": BATCH,
    "max_num_batched_tokens": 256,
    "gpu_memory_utilization": 0.05,
    "kv_cache_memory_bytes": 2**26,
    "enable_extensible_kv_cache": False,
    "compilation_config": {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"},
}


class Recorder:
    """A layer's last call. The copies are captured with it, so a replayed graph records too."""

    def __init__(self, device):
        rows = ENGINE["max_num_batched_tokens"]
        self.kept = [torch.zeros(rows, n, device=device) for n in (HIDDEN, TOP_K, TOP_K, HIDDEN)]
        self.state = torch.zeros(2, dtype=torch.int64, device=device)

    def keep(self, *tensors):
        for kept, tensor in zip(self.kept, tensors, strict=True):
            kept[: len(tensor)] = tensor
        self.state[0].fill_(len(tensors[0]))
        self.state[1].fill_(tensors[0].is_cuda and torch.cuda.is_current_stream_capturing())


def start(quantization, folder, monkeypatch):
    """The engine and our layers. The second is clamped, which no Qwen's config can say."""
    from vllm.model_executor.models import qwen3_moe

    factory, limits = qwen3_moe.FusedMoEFactory, itertools.cycle([None, 1.0])
    apply = Moefp8StandardExperts.apply

    def recorded(self, **call):
        apply(self, **call)
        if not hasattr(self, "recorder"):
            self.recorder = Recorder(call["output"].device)
        names = "hidden_states", "topk_ids", "topk_weights", "output"
        self.recorder.keep(*(call[name] for name in names))

    monkeypatch.setattr(Moefp8StandardExperts, "apply", recorded)
    monkeypatch.setattr(
        qwen3_moe, "FusedMoEFactory", lambda **given: factory(**given, swiglu_limit=next(limits))
    )
    (folder / "config.json").write_text(json.dumps(CONFIG | {"quantization_config": quantization}))
    plugin.register()
    llm = LLM(str(folder), **ENGINE)
    (model,) = llm.apply_model(lambda model: model)
    *layers, left = [module for module in model.modules() if hasattr(module, "w13_weight")]
    assert left.w13_weight.dtype == torch.bfloat16 and left.moefp8_declined
    redraw(model, layers)
    return llm, layers


@torch.inference_mode()
def redraw(model, layers):
    """vLLM's dummy weights are too small to reach a clamp, or to tell experts apart."""
    for name, weight in model.named_parameters():
        if "norm" in name:
            weight.fill_(1)
        elif "routed_experts" not in name:
            weight.normal_(std=HIDDEN**-0.5)
    for record in map(record_of, layers):
        for weight in (record.gate_up, record.down):
            floats = torch.randn(weight.dequantize().shape, device=weight.data.device)
            drawn = record.format.quantize(floats * 2 * HIDDEN**-0.5)
            for target, values in zip(*map(record.format.tensors, (weight, drawn)), strict=True):
                target.copy_(values)


def weights_of(layer):
    record = record_of(layer)
    gate, up = record.gate_up.dequantize().chunk(2, 1)
    return Weights({"w1": gate, "w3": up, "w2": record.down.dequantize()}, {})


@pytest.mark.gpu
@pytest.mark.parametrize("name", QUANTIZATIONS)
def test_each_layer_is_close_to_float32_eagerly_and_from_a_graph(name, tmp_path, monkeypatch):
    llm, layers = start(QUANTIZATIONS[name], tmp_path, monkeypatch)
    prompts = [{"prompt_token_ids": row} for row in torch.randint(1024, (BATCH, PROMPT)).tolist()]
    for new_tokens, from_a_graph in ((1, False), (4, True)):
        sampling = SamplingParams(
            temperature=0, max_tokens=new_tokens, ignore_eos=True, detokenize=False
        )
        llm.generate(prompts, sampling, use_tqdm=False)
        for layer, formula in zip(layers, (swiglu, clamped), strict=True):
            recorder = layer.quant_method.moe_kernel.fused_experts.recorder
            rows, captured = recorder.state.tolist()
            assert captured == from_a_graph
            real = recorder.kept[1][:rows, 0] >= 0
            *batch, got = (kept[:rows][real] for kept in recorder.kept)
            expected = in_float32(weights_of(layer), *batch, formula)
            worst = row_errors(got, expected).max()
            print(f"{formula.__name__}, graph={from_a_graph}: {len(got)} rows, worst {worst:.3f}")
            assert_rows_close(got, expected, BOUNDS[record_of(layer).precision])
            other = in_float32(weights_of(layer), *batch, clamped if formula is swiglu else swiglu)
            assert row_errors(got, other).min() > 0.3
