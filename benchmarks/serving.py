"""Tokens a second of a whole Qwen3-30B-A3B in vLLM, with random weights and FP8 experts.

python benchmarks/serving.py moefp8    # or `auto`, for vLLM's own choice
"""

import argparse
import os
import statistics
import tempfile
import time

os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # so that the weights can be reached from here

import torch
from transformers import Qwen3MoeConfig
from vllm import LLM, SamplingParams

LAYERS, VOCABULARY = 48, 151936
PROMPT, STEPS = 128, 255
FP8_SPREAD = 64.0  # of the values that a weight's scale multiplies


def start(backend: str, folder: str) -> LLM:
    in_bf16 = ["mlp.gate", *(f"self_attn.{name}_proj" for name in "qkvo")]
    skipped = [f"model.layers.{i}.{name}" for i in range(LAYERS) for name in in_bf16]
    Qwen3MoeConfig(  # the experts' sizes are its defaults
        architectures=["Qwen3MoeForCausalLM"],
        dtype="bfloat16",
        vocab_size=VOCABULARY,
        num_hidden_layers=LAYERS,
        head_dim=128,
        norm_topk_prob=True,
        quantization_config={
            "quant_method": "fp8",
            "activation_scheme": "dynamic",
            "weight_block_size": [128, 128],
            "ignored_layers": ["lm_head", *skipped],
        },
    ).save_pretrained(folder)
    llm = LLM(
        folder,
        moe_backend=backend,
        load_format="dummy",
        skip_tokenizer_init=True,
        enable_prefix_caching=False,
        max_model_len=4096,
        max_num_seqs=64,
        max_num_batched_tokens=8192,
        gpu_memory_utilization=0.45,
        kv_cache_memory_bytes=3 * 2**30,
        enable_extensible_kv_cache=False,
    )
    llm.apply_model(draw_weights)
    return llm


@torch.inference_mode()
def draw_weights(model: torch.nn.Module) -> None:
    """With vLLM's dummy weights all tokens go to the same experts, which is unfairly quick.

    Attention adds little, so that a sequence's tokens stay different down to the last layer.
    """
    torch.manual_seed(0)
    for name, weight in model.named_parameters():
        if weight.dtype == torch.float8_e4m3fn:
            for expert in weight:
                expert.copy_(torch.randn_like(expert, dtype=torch.float32) * FP8_SPREAD)
        elif "scale" in name or "norm" in name:
            weight.fill_(0.02 / FP8_SPREAD if "scale" in name else 1)
        else:
            weight.normal_(std=1 if "embed" in name else 0.002 if "o_proj" in name else 0.02)


def seconds(llm: LLM, batch: int, prompt: int, new: int) -> float:
    """The median of three runs, after a short one to warm up."""
    prompts = [{"prompt_token_ids": p} for p in torch.randint(VOCABULARY, (batch, prompt)).tolist()]
    times = []
    for tokens in (min(new, 8), new, new, new):
        greedy = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False)
        begin = time.perf_counter()
        llm.generate(prompts, greedy, use_tqdm=False)
        times.append(time.perf_counter() - begin)
    return statistics.median(times[1:])


def measure(llm: LLM) -> None:
    print(f"Tokens a second on {torch.cuda.get_device_name()}")
    for batch in (1, 8, 64):
        decoding = seconds(llm, batch, PROMPT, 1 + STEPS) - seconds(llm, batch, PROMPT, 1)
        print(f"Decode, batch {batch}: {batch * STEPS / decoding:.1f}")
    print(f"Prefill, 4 x 2,048: {4 * 2048 / seconds(llm, 4, 2048, 1):.0f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("backend", help="vLLM's --moe-backend")
    with tempfile.TemporaryDirectory() as folder:
        measure(start(parser.parse_args().backend, folder))
