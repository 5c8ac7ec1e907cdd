"""The time and scratch memory of `update_weights`, for all of Qwen3-30B-A3B's experts on a GPU.

python benchmarks/updates.py [FORMAT ...]

Weights are random. The trainer's tensors are two layers', used in turn, which no cache can hold.
"""

import argparse
import time

import torch
from sections.generation import QWEN3_30B_A3B
from transformers import AutoConfig

import moefp8
from moefp8.hf.experts import WEIGHTS
from moefp8.hf.random_weights import random_model


def measure(format: str, layers: int) -> str:
    config = AutoConfig.for_model("qwen3_moe", **QWEN3_30B_A3B | {"num_hidden_layers": layers})
    model = random_model(config, "cuda", format=format)
    shapes = [w.format.shape(w) for w in model.model.layers[0].mlp.experts.weights()]
    floats = [torch.randn(s, dtype=torch.bfloat16, device="cuda").div_(50) for s in shapes * 2]
    names = [f"model.layers.{i}.mlp.experts.{leaf}" for i in range(layers) for leaf in WEIGHTS]
    tensors = {name: floats[i % len(floats)] for i, name in enumerate(names)}
    torch.cuda.reset_peak_memory_stats()
    held, seconds = torch.cuda.memory_allocated(), []
    for _ in range(2):
        torch.cuda.synchronize()
        start = time.perf_counter()
        moefp8.update_weights(model, tensors)
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    scratch = (torch.cuda.max_memory_allocated() - held) / 1e9
    return (
        f"{format}: {seconds[0]:.2f} s, then {seconds[1]:.2f} s, with {scratch:.2f} GB of scratch"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("formats", nargs="*", default=["fp8", "mxfp4", "nvfp4", "int4"])
    parser.add_argument("--layers", type=int, default=QWEN3_30B_A3B["num_hidden_layers"])
    args = parser.parse_args()
    for format in args.formats:
        print(measure(format, args.layers), flush=True)


if __name__ == "__main__":
    main()
