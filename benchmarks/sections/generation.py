"""Wall-clock speed of `model.generate` on Qwen3-30B-A3B's architecture, as a user calls it.

Weights are random. Experts are in FP8 and all else in BF16. The prompt's time is taken off.
"""

import time

import torch
from results import Row

from sections import Bench, Section

BATCHES, NEW = (1, 8, 64), 256
QWEN3_30B_A3B = {
    "num_hidden_layers": 48,
    "hidden_size": 2048,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "vocab_size": 151936,
    "max_position_embeddings": 40960,
}


def random_model() -> torch.nn.Module:
    from transformers import AutoConfig, AutoModelForCausalLM

    from moefp8 import replace_experts

    torch.manual_seed(0)
    config = AutoConfig.for_model("qwen3_moe", **QWEN3_30B_A3B)
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    model.get_input_embeddings().weight.normal_()  # so that tokens differ, and spread over experts
    return replace_experts(model)


def seconds(model: torch.nn.Module, batch: int, prompt: int, new: int) -> float:
    tokens = torch.randint(model.config.vocab_size, (batch, prompt), device="cuda")
    torch.cuda.synchronize()
    start = time.perf_counter()
    out = model.generate(
        tokens,
        attention_mask=torch.ones_like(tokens),
        min_new_tokens=new,
        max_new_tokens=new,
        do_sample=False,
        pad_token_id=0,
    ).cpu()
    assert out.shape == (batch, prompt + new)
    return time.perf_counter() - start


class Generation(Section):
    patience = 300

    @torch.no_grad()
    def measure(self, cell: Row, bench: Bench) -> Row:
        from moefp8 import optimize

        model = optimize(random_model())
        seconds(model, 1, 128, NEW)
        row = {"seconds for another prompt": seconds(model, 1, 301, NEW)}
        for batch in BATCHES:
            short, long = (
                min(seconds(model, batch, 128, new) for _ in range(3)) for new in (8, 8 + NEW)
            )
            row[f"tokens/s at batch {batch}"] = batch * NEW / (long - short)
        return row


SECTION = Generation()
