"""`generate` after `optimize` on six architectures, beside the time that reading weights takes.

Weights are random. The floor counts every weight but the embeddings and the experts that a token
does not choose. Models compile together, as far as memory allows, and are timed alone.
"""

import math
import time
import warnings
from typing import Any

import jobs
import torch
from results import Row

from sections import Bench, Section
from sections.generation import QWEN3_30B_A3B

LONG = 8192
DEEPSEEK_V2_LITE = {
    "num_hidden_layers": 27,
    "hidden_size": 2048,
    "intermediate_size": 10944,
    "moe_intermediate_size": 1408,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "q_lora_rank": None,
    "num_experts_per_tok": 6,
    "first_k_dense_replace": 1,
    "n_group": 1,
    "topk_group": 1,
}
# The type, its settings, whether experts are in MXFP4, and the GB that it needs.
MODELS = {
    "qwen3-30b-a3b": ("qwen3_moe", QWEN3_30B_A3B, False, 38),
    "deepseek-v2-lite": ("deepseek_v2", DEEPSEEK_V2_LITE, False, 32),
    "qwen3.5-35b-a3b": ("qwen3_5_moe_text", {}, False, 44),
    "gpt-oss-20b": ("gpt_oss", {"num_hidden_layers": 24, "num_local_experts": 32}, True, 42),
    "deepseek-v4-flash-8": ("deepseek_v4", {"num_hidden_layers": 8}, True, 68),
    "mixtral-8x7b": ("mixtral", {}, False, 56),
}


class Clock:
    """A streamer that notes when the prompt and each token arrive."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def answer(model: Any, prompt: int, new: int) -> tuple[float, float]:
    """Milliseconds to the first token, and tokens a second after the first few."""
    tokens, clock = torch.randint(1000, 30000, (1, prompt), device=model.device), Clock()
    options = {"min_new_tokens": new, "max_new_tokens": new, "do_sample": False, "pad_token_id": 0}
    model.generate(tokens, attention_mask=torch.ones_like(tokens), streamer=clock, **options)
    times = clock.times
    return 1e3 * (times[1] - times[0]), (new - 4) / (times[-1] - times[4])


def build(name: str, device: str = "cuda") -> Any:
    from transformers import AutoConfig

    from moefp8.hf.random_weights import random_model

    kind, settings, mxfp4, _ = MODELS[name]
    config = AutoConfig.for_model(kind, **settings | {"max_position_embeddings": 4 * LONG})
    torch.manual_seed(0)
    model = random_model(config, device, fp8=not mxfp4, mxfp4=mxfp4)
    for table_name, table in model.state_dict().items():
        if table_name.endswith("tid2eid"):  # DeepSeek-V4's first layers look their experts up
            scores = torch.rand(len(table), config.n_routed_experts, device=table.device)
            table.copy_(scores.topk(table.shape[1])[1])
    return model


def bytes_for_a_token(model: Any) -> float:
    total = 0.0
    for name, weight in model.named_parameters():
        if ".experts." in name:
            total += weight.nbytes * model.config.num_experts_per_tok / len(weight)
        elif "embed_tokens" not in name:
            total += weight.nbytes
    return total


class Models(Section):
    apart, patience = True, 300

    def cells(self) -> list[Row]:
        return [{"model": name} for name in MODELS]

    def gigabytes(self, cell: Row) -> float:
        return MODELS[cell["model"]][3]

    @torch.no_grad()
    def measure(self, cell: Row, bench: Bench) -> Row:
        from moefp8 import optimize

        with jobs.sharing() as be_alone, warnings.catch_warnings(record=True) as said:
            model = build(cell["model"])
            row = {"GB a token": bytes_for_a_token(model) / 1e9}
            torch.cuda.reset_peak_memory_stats()
            weights, began = torch.cuda.memory_allocated(), time.perf_counter()
            answer(optimize(model), 128, 8)
            row["first answer, s"] = time.perf_counter() - began
            be_alone()
            new = 128 if answer(model, 128, 12)[1] > 50 else 16
            waits, speeds = zip(*(answer(model, 128, new) for _ in range(3)), strict=True)
            row |= {"first token, ms": min(waits), "tokens/s": max(speeds)}
            try:
                long = [answer(model, LONG, new) for _ in range(2)][-1]
            except torch.OutOfMemoryError:
                long = math.nan, 0.0
            row["long first token, ms"], row["long tokens/s"] = long
            row["GB beside the weights"] = (torch.cuda.max_memory_allocated() - weights) / 1e9
        row["% of floor"] = 1e5 * row["tokens/s"] * row["GB a token"] / bench.rates[0]
        return row | {
            "warnings": [str(w.message)[:200] for w in said if "moefp8" in str(w.message)]
        }


SECTION = Models()
