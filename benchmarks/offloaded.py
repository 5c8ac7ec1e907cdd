"""All of DeepSeek-V4-Flash on one GPU, with random weights and its experts in host memory.

Random tokens are forced through `generate`, so that routing is even: the worst case for a cache.
"""

import argparse
import time

import torch
from transformers import AutoConfig

import moefp8
from moefp8.hf.random_weights import random_model
from moefp8.layers.offloading import Offloader, hit_counts
from moefp8.offload.budget import free_host_memory, size_of

PROMPT, NEW, WARM = 64, 128, 16


@torch.no_grad()
def build(config: AutoConfig, device: torch.device, gpu: int, host: int) -> torch.nn.Module:
    offloader = Offloader(random_model(config, "meta", mxfp4=True), device, gpu, host)
    print(offloader.plan, flush=True)
    model = random_model(config, device, mxfp4=True, offloader=offloader)
    for name, table in [*model.named_parameters(), *model.named_buffers()]:
        if name.endswith("tid2eid"):  # the first layers look their experts up
            liking = torch.rand(len(table), config.n_routed_experts, device=device)
            table.copy_(liking.topk(table.shape[1]).indices)
    return moefp8.optimize(model)


def decode(model: torch.nn.Module) -> tuple[float, float]:
    """Tokens a second, and the share of their experts that were on the GPU."""
    text = torch.randint(3, model.config.vocab_size, (1, PROMPT + NEW), device=model.device)
    marks = []

    def force(tokens: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        if tokens.shape[1] - PROMPT in (WARM, NEW - 1):
            assert scores.isfinite().all()  # which also waits for the step
            marks.append((time.perf_counter(), *hit_counts(model)))
        return torch.full_like(scores, -torch.inf).scatter_(1, text[:, tokens.shape[1], None], 0.0)

    prompt = text[:, :PROMPT]
    options = {"max_new_tokens": NEW, "do_sample": False, "pad_token_id": 0}
    model.generate(
        prompt, attention_mask=torch.ones_like(prompt), logits_processor=[force], **options
    )
    seconds, needed, hits = (last - first for first, last in zip(*marks, strict=True))
    return (NEW - 1 - WARM) / seconds, hits / needed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=43)
    parser.add_argument("--expert-memory", default="58GB")
    parser.add_argument("--host-memory", default="108GiB", help="at most nine tenths of the free")
    args = parser.parse_args()
    gpu = size_of("--expert-memory", args.expert_memory)
    host = min(size_of("--host-memory", args.host_memory), free_host_memory())
    config = AutoConfig.for_model("deepseek_v4", num_hidden_layers=args.layers)
    torch.manual_seed(0)
    start = time.perf_counter()
    model = build(config, torch.device("cuda"), gpu, host)
    print(f"{torch.cuda.get_device_name()}: built in {time.perf_counter() - start:.0f} s")
    decode(model)
    speed, hits = decode(model)
    print(f"{speed:.1f} tokens/s, with {hits:.0%} of their experts on the GPU")
    print(f"at most {torch.cuda.max_memory_allocated() / 1e9:.1f} GB of GPU memory")


if __name__ == "__main__":
    main()
