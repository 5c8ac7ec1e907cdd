"""Wall-clock speed of `model.generate` after `moefp8.optimize`, or on a CPU.

    python benchmarks/generation.py    # Qwen3-30B-A3B's architecture, random weights, 40 GB
    python benchmarks/generation.py --gpt-oss    # gpt-oss-120b's, with MXFP4 experts, 70 GB
    python benchmarks/generation.py --cpu ibm-granite/granite-3.1-1b-a400m-instruct

The experts are in FP8 and all else in BF16. Decoding is timed from the first new token to the last.
"""

import argparse
import statistics
import time
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM
from whole_model import QWEN3_30B_A3B, TINY, random_tokens

import moefp8
from moefp8.cli.devices import choose_device, describe_path
from moefp8.hf.random_weights import random_model

ROUNDS = 3


class Clock:
    """A streamer that notes when the prompt and each token arrive."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def answer(model: Any, batch: int, context: int, new: int) -> tuple[float, float]:
    """Seconds in all, and tokens a second while decoding."""
    tokens, clock = random_tokens(model, batch, context), Clock()
    options = {"min_new_tokens": new, "max_new_tokens": new, "do_sample": False, "pad_token_id": 0}
    start = time.perf_counter()
    model.generate(tokens, attention_mask=torch.ones_like(tokens), streamer=clock, **options)
    return time.perf_counter() - start, batch * (new - 1) / (clock.times[-1] - clock.times[1])


def beside_bf16(name: str) -> None:
    """The two take turns, so that other work on the machine slows both alike."""
    models = {kind: AutoModelForCausalLM.from_pretrained(name) for kind in ("BF16", "FP8")}
    moefp8.replace_experts(models["FP8"])
    rounds = [[answer(model, 1, 8, 9)[1] for model in models.values()] for _ in range(2 * ROUNDS)]
    bf16, fp8 = map(statistics.median, zip(*rounds, strict=True))
    print(f"{torch.get_num_threads()} threads: BF16 {bf16:.1f} tokens/s, FP8 {fp8:.1f}")
    print(f"FP8 decodes at {fp8 / bf16:.2f}x the speed of BF16")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--batches", nargs="*", type=int, default=[8, 64], help="besides 1")
    parser.add_argument("--contexts", nargs="*", type=int, default=[8192], help="besides 128")
    parser.add_argument("--new", type=int, default=256, help="tokens in each answer")
    parser.add_argument("--gpt-oss", action="store_true", help="that architecture, in MXFP4")
    parser.add_argument("--tiny", action="store_true", help="shrink the model, to try a CPU")
    parser.add_argument("--cpu", metavar="MODEL", help="instead, time it in FP8 and BF16 on a CPU")
    args = parser.parse_args()
    if args.cpu:
        return beside_bf16(args.cpu)
    device = choose_device(None)
    if device.type != "cuda" and not args.tiny:
        parser.error("the full-size model needs a GPU: --tiny tries the script without one")
    settings = QWEN3_30B_A3B | {"max_position_embeddings": 40960} | (TINY if args.tiny else {})
    if args.gpt_oss:
        config = AutoConfig.for_model("gpt_oss", **(TINY if args.tiny else {}))
        model = random_model(config, device, mxfp4=True)
    else:
        model = random_model(AutoConfig.for_model("qwen3_moe", **settings), device, fp8=True)
    if device.type == "cuda":
        now, peak = torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated()
        print(f"Weights: {now / 1e9:.1f} GB, and {peak / 1e9:.1f} GB at most while it was built")
    print(f"{describe_path(device)}\nWithout optimize: {answer(model, 1, 128, 16)[1]:.1f} tokens/s")

    moefp8.optimize(model)
    print(f"First answer: {answer(model, 1, 128, args.new)[0]:.1f} s", flush=True)
    cases = [(1, context) for context in (128, *args.contexts)]
    for batch, context in cases + [(batch, 128) for batch in args.batches]:
        speed = max(answer(model, batch, context, args.new)[1] for _ in range(ROUNDS))
        print(f"Batch {batch}, after {context:,} tokens: {speed:,.0f} tokens/s", flush=True)


if __name__ == "__main__":
    main()
