"""Tokens a second of a whole Qwen3-30B-A3B in vLLM, with random weights and quantised experts.

Engines start together, as far as memory allows, and are timed alone.
"""

import importlib.util
import os
import statistics
import tempfile
import time
from typing import Any

import jobs
import torch
from results import Row

from sections import Bench, Section

# Back ends that vLLM could pick, and the modules that it would need for them.
OPTIONAL = {"DeepGEMM": ("deep_gemm", "vllm.third_party.deep_gemm"), "FlashInfer": ("flashinfer",)}
LAYERS, VOCABULARY = 48, 151936
PROMPT, STEPS = 128, 255
SPREAD = 0.02
# Of the values that a weight's scale multiplies.
CODE_SPREADS = {"fp8": 64.0, "int4": 4.32, "nvfp4": 3.02}
GIGABYTES = {"fp8": 42, "int4": 28, "nvfp4": 28}  # of an engine
FOUR_BITS = {  # as compressed-tensors has them
    "int4": ("pack-quantized", {"type": "int", "strategy": "group", "group_size": 32}),
    "nvfp4": (
        "nvfp4-pack-quantized",
        {"type": "float", "strategy": "tensor_group", "group_size": 16},
    ),
}


def quantization(format: str) -> dict[str, Any]:
    in_bf16 = ["mlp.gate", *(f"self_attn.{name}_proj" for name in "qkvo")]
    skipped = ["lm_head", *(f"model.layers.{i}.{name}" for i in range(LAYERS) for name in in_bf16)]
    if format == "fp8":
        return {
            "quant_method": "fp8",
            "activation_scheme": "dynamic",
            "weight_block_size": [128, 128],
            "ignored_layers": skipped,
        }
    layout, weights = FOUR_BITS[format]
    return {
        "quant_method": "compressed-tensors",
        "format": layout,
        "config_groups": {"all": {"targets": ["Linear"], "weights": {"num_bits": 4, **weights}}},
        "ignore": skipped,
    }


def register_loader(format: str) -> str:
    """Weights are drawn while they load, since vLLM's back ends then repack them."""
    from vllm.model_executor.model_loader import DummyModelLoader, register_model_loader

    @register_model_loader("drawn")
    class Drawn(DummyModelLoader):
        def load_weights(self, model: torch.nn.Module, *args: Any, **options: Any) -> None:
            draw_weights(model, format)

    return "drawn"


def start(backend: str, format: str, folder: str) -> Any:
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # so that it finds the loader
    from transformers import Qwen3MoeConfig
    from vllm import LLM

    Qwen3MoeConfig(  # the experts' sizes are its defaults
        architectures=["Qwen3MoeForCausalLM"],
        dtype="bfloat16",
        vocab_size=VOCABULARY,
        num_hidden_layers=LAYERS,
        head_dim=128,
        norm_topk_prob=True,
        quantization_config=quantization(format),
    ).save_pretrained(folder)
    return LLM(
        folder,
        moe_backend="auto" if backend == "stock" else backend,
        load_format=register_loader(format),
        skip_tokenizer_init=True,
        enable_prefix_caching=False,
        max_model_len=4096,
        max_num_seqs=64,
        max_num_batched_tokens=8192,
        gpu_memory_utilization=1e9 * GIGABYTES[format] / torch.cuda.mem_get_info()[1],
        kv_cache_memory_bytes=3 * 2**30,  # free memory changes while another engine starts
        enable_extensible_kv_cache=False,
    )


@torch.no_grad()
def draw_weights(model: torch.nn.Module, format: str) -> None:
    """With vLLM's dummy weights all tokens go to the same experts, which is unfairly quick.

    Attention adds little, so that a sequence's tokens stay different down to the last layer.
    """
    torch.manual_seed(0)
    scale = SPREAD / CODE_SPREADS[format]
    for name, parameter in model.named_parameters():
        weight = parameter.data
        if "global_scale" in name:  # which divides
            weight.fill_(1 / scale)
        elif "scale" in name or "norm" in name:
            weight.fill_(scale if "scale" in name and format != "nvfp4" else 1)
        elif "packed" in name:  # no code 0, which as INT4's -8 would give the weights a mean
            pairs = weight.view(torch.uint8).random_(1, 16)
            pairs += 16 * torch.randint_like(pairs, 1, 16)
        elif weight.dtype == torch.float8_e4m3fn:
            for expert in weight:
                expert.copy_(torch.randn_like(expert, dtype=torch.float32) * CODE_SPREADS[format])
        elif "shape" not in name and weight.is_floating_point():
            weight.normal_(std=1 if "embed" in name else SPREAD / (10 if "o_proj" in name else 1))


def seconds(llm: Any, batch: int, prompt: int, new: int) -> float:
    """The median of three runs, after a short one to warm up."""
    from vllm import SamplingParams

    prompts = [{"prompt_token_ids": p} for p in torch.randint(VOCABULARY, (batch, prompt)).tolist()]
    times = []
    for tokens in (min(new, 8), new, new, new):
        greedy = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False)
        begin = time.perf_counter()
        llm.generate(prompts, greedy, use_tqdm=False)
        times.append(time.perf_counter() - begin)
    return statistics.median(times[1:])


def experts_of(model: Any) -> str:
    method = model.model.layers[0].mlp.experts.routed_experts.quant_method
    return type(method.moe_kernel.fused_experts).__name__.removesuffix("Experts")


class Serving(Section):
    apart, patience = True, 900

    def cells(self) -> list[Row]:
        return [{"backend": b, "format": f} for f in CODE_SPREADS for b in ("stock", "moefp8")]

    def gigabytes(self, cell: Row) -> float:
        return GIGABYTES[cell["format"]]

    def measure(self, cell: Row, bench: Bench) -> Row:
        with jobs.sharing() as be_alone, tempfile.TemporaryDirectory() as folder:
            llm = start(cell["backend"], cell["format"], folder)
            row = {"experts": llm.apply_model(experts_of)[0]}
            be_alone()
            for batch in (1, 8, 64):
                decoding = seconds(llm, batch, PROMPT, 1 + STEPS) - seconds(llm, batch, PROMPT, 1)
                row[f"batch {batch}"] = batch * STEPS / decoding
            row["prefill"] = 4 * 2048 / seconds(llm, 4, 2048, 1)
        find = importlib.util.find_spec
        return row | {"absent": [name for name in OPTIONAL if not any(map(find, OPTIONAL[name]))]}


SECTION = Serving()
