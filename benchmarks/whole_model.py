"""Qwen3-30B-A3B's architecture with random weights: FP8 experts beside the same model in BF16.

    python benchmarks/whole_model.py                 # 4 layers, each decoding step compiled whole
    python benchmarks/whole_model.py --mode blocks   # all 48 layers, compiled block by block
    python benchmarks/whole_model.py --mode graph    # all 48 layers, captured with no compiler
    python benchmarks/whole_model.py --mixtral       # all of Mixtral-8x7B in FP8, on one card

BF16 runs with each `experts_implementation` that works, and the fastest at each size counts.
FP8 runs with the model's own routers, and then again after `replace_routers`.
"""

import argparse
import functools
import gc
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import AutoConfig, CompileConfig, DynamicCache, StaticCache
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

import moefp8
from moefp8.cli.devices import choose_device, describe_path
from moefp8.diagnostics import timing
from moefp8.hf.random_weights import random_model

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
}
TINY = {"num_hidden_layers": 2, "hidden_size": 128, "head_dim": 8, "vocab_size": 256}
COMPILED_LAYERS = 4  # compiling a whole step takes time in proportion to the depth
CONTEXT = 128  # tokens in the cache when decoding starts
WARM_UP, ROUNDS = 3, 3
PARTS = ("decode", "prompt", "eager", "host")


def random_tokens(model: Any, batch: int, length: int) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(model.config.vocab_size, (batch, length), generator=generator)
    return tokens.to(model.device)


def use(model: Any, implementation: str | None) -> None:
    if implementation:
        model.set_experts_implementation(implementation)


def prefill(model: Any, batch: int, cache: Any, implementation: str | None) -> Tensor:
    """Fill the cache and return the next tokens. batched_mm has no memory for a prompt."""
    use(model, implementation and "grouped_mm")
    logits = model(random_tokens(model, batch, CONTEXT), past_key_values=cache, logits_to_keep=1)
    use(model, implementation)
    return logits.logits.argmax(-1)


def graph_decode(
    model: Any, implementation: str | None, batch: int, mode: str, steps: int
) -> float:
    """Seconds a step of greedy decoding, with a static cache."""
    if implementation == "eager":
        raise NotImplementedError("it reads the routing on the host, which no graph can hold")
    device, length = model.device, CONTEXT + 128
    cache = StaticCache(config=model.config, max_cache_len=length)
    tokens = prefill(model, batch, cache, implementation)
    position = torch.full((1, 1), CONTEXT, device=device)
    slots = torch.arange(length, device=device).expand(batch, 1, 1, length)
    torch.compiler.reset()
    forward, blocks = model, []
    if mode == "compile":  # what `generate` calls when it has a static cache
        forward = torch.compile(model.__call__, **CompileConfig(fullgraph=True).to_dict())
    elif mode == "blocks":  # every layer reuses the first one's code
        blocks = [m for name, m in model.named_modules() if name.endswith(("mlp", "norm"))]

    def step() -> None:
        output = forward(
            input_ids=tokens,
            position_ids=position,
            attention_mask=slots <= position,
            past_key_values=cache,
        )
        tokens.copy_(output.logits.argmax(-1))
        position.add_(1)

    try:
        for block in blocks:
            block.forward = torch.compile(block.forward, fullgraph=True, dynamic=False)
        run = step if mode == "compile" else timing.captured(step, device)
        timing.seconds(run, device, WARM_UP, rounds=1)
        return timing.seconds(run, device, steps, ROUNDS)
    finally:
        for block in blocks:
            vars(block).pop("forward", None)


def eager_decode(model: Any, implementation: str | None, steps: int) -> float:
    cache = DynamicCache(config=model.config)
    tokens = prefill(model, 1, cache, implementation)

    def step() -> None:
        tokens.copy_(model(tokens, past_key_values=cache).logits.argmax(-1))

    step()
    return timing.seconds(step, model.device, max(1, steps // 8), ROUNDS)


def prompt(model: Any, implementation: str | None, length: int) -> float:
    use(model, implementation)
    work = functools.partial(model, random_tokens(model, 1, length), logits_to_keep=1)
    work()
    return timing.seconds(work, model.device, 1, ROUNDS)


def host_time(model: Any, implementation: str | None) -> float:
    """Seconds until one call of the experts returns, with the GPU idle before it."""
    use(model, implementation)
    block, times = model.model.layers[0].mlp, []
    x = torch.randn(1, model.config.hidden_size, dtype=model.dtype, device=model.device)
    _, gates, ids = block.gate(x)
    experts = block.experts
    for _ in range(200 if x.is_cuda else 3):
        timing.wait(model.device)
        start = time.perf_counter()
        experts(x, ids, gates)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def experts_in_use(model: Any, batch: int) -> float:
    """How many experts a layer reads for the last tokens of a batch of prompts, on average."""
    counts = []

    def count(experts: Any, inputs: tuple[Tensor, ...]) -> None:
        counts.append(len(inputs[1].unflatten(0, (batch, -1))[:, -1].unique()))

    hooks = [layer.mlp.experts.register_forward_pre_hook(count) for layer in model.model.layers]
    model(random_tokens(model, batch, 32), logits_to_keep=1)
    for hook in hooks:
        hook.remove()
    return statistics.mean(counts)


def installed(model: Any, implementation: str) -> bool:
    try:
        use(model, implementation)
        model(random_tokens(model, 1, 1))
    except Exception as error:
        print(f"BF16 {implementation} does not run here: {summary(error)}", flush=True)
        return False
    return True


def summary(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


def attempt(label: str, measure: Callable[[], float], tokens: int | None) -> float | None:
    """Print one result as it comes. An implementation that fails does not stop the others."""
    start, result = time.perf_counter(), None
    try:
        result = measure()
        text = f"{result * 1e3:9.3f} ms" + (f" {tokens / result:10,.1f} tokens/s" if tokens else "")
    except Exception as error:
        text = f"does not run: {summary(error)}"
    print(f"{label:<56} {text}  [{time.perf_counter() - start:.0f} s]", flush=True)
    return result


def compare(args: argparse.Namespace, device: torch.device) -> bool:
    settings = QWEN3_30B_A3B | ({**TINY, "moe_intermediate_size": 128} if args.tiny else {})
    depth = COMPILED_LAYERS if args.mode == "compile" else settings["num_hidden_layers"]
    settings["num_hidden_layers"] = args.layers or min(depth, settings["num_hidden_layers"])
    model = random_model(AutoConfig.for_model("qwen3_moe", **settings), device)
    batch, experts = max(args.batches), settings["num_experts"]
    even = experts * (1 - (1 - settings["num_experts_per_tok"] / experts) ** batch)
    print(
        f"Qwen3-30B-A3B{' shrunk' * args.tiny}, random weights, {settings['num_hidden_layers']} of "
        f"48 layers. A batch of {batch} takes {experts_in_use(model, batch):.0f} of {experts} "
        f"experts a layer (even routing: {even:.0f})",
        flush=True,
    )

    cases: dict[str, tuple[Callable[..., float], int | None]] = {}
    for batch in args.batches if "decode" in args.parts else ():
        decode = functools.partial(graph_decode, batch=batch, mode=args.mode, steps=args.steps)
        cases[f"decode ({args.mode}), batch {batch}"] = decode, batch
    if "prompt" in args.parts:
        read = functools.partial(prompt, length=args.prompt)
        cases[f"prompt of {args.prompt}, eager"] = read, args.prompt
    if "eager" in args.parts:
        cases["decode (eager), batch 1"] = functools.partial(eager_decode, steps=args.steps), 1
    routed = list(cases)  # the experts' host time does not include the router
    if "host" in args.parts:
        cases["host time of the experts, 1 token"] = host_time, None

    best, names = {}, [name for name in args.implementations if installed(model, name)]
    for case, (measure, tokens) in cases.items():
        runs = {name: functools.partial(measure, model, name) for name in names}
        times = [(attempt(f"{case}: BF16 {n}", run, tokens), n) for n, run in runs.items()]
        best[case] = min(((t, name) for t, name in times if t), default=None)
    use(model, "grouped_mm")
    torch.compiler.reset()
    gc.collect()

    def time_fp8(label: str, case: str) -> bool:
        measure, tokens = cases[case]
        ours = attempt(f"{case}: {label}", functools.partial(measure, model, None), tokens)
        if not ours or not (theirs := best[case]):
            return False
        print(f"  => {label}: {theirs[0] / ours:.2f}x as fast as BF16 with {theirs[1]}", flush=True)
        return True

    moefp8.replace_experts(model)
    complete = [time_fp8("FP8", case) for case in cases]
    moefp8.replace_routers(model)
    complete += [time_fp8("FP8 + replace_routers", case) for case in routed]
    return all(complete)


def mixtral(args: argparse.Namespace, device: torch.device) -> bool:
    """The defaults of transformers' config are Mixtral-8x7B's."""
    settings = {**TINY, "intermediate_size": 128} if args.tiny else {}
    settings |= {"num_hidden_layers": args.layers} if args.layers else {}
    model = random_model(AutoConfig.for_model("mixtral", **settings), device, fp8=True)
    bf16_bytes = 2 * sum(weight.numel() for weight in model.parameters())
    print(
        f"Mixtral-8x7B{' shrunk' * args.tiny}, random weights, {model.config.num_hidden_layers} of "
        f"32 layers: {model.get_memory_footprint() / 1e9:.1f} GB, "
        f"from {bf16_bytes / 1e9:.1f} GB in BF16",
        flush=True,
    )
    tokens = random_tokens(model, 1, CONTEXT)
    options = {"min_new_tokens": args.steps, "max_new_tokens": args.steps, "pad_token_id": 0}
    output = model.generate(
        tokens,
        attention_mask=torch.ones_like(tokens),
        output_logits=True,
        return_dict_in_generate=True,
        **options,
    )
    finite = bool(torch.stack(output.logits).isfinite().all())
    print(f"generate gave {output.sequences[0, CONTEXT:].tolist()}, with finite logits: {finite}")
    eager = functools.partial(eager_decode, model, None, args.steps)
    graph = functools.partial(graph_decode, model, None, 1, "graph", args.steps)
    times = [attempt("decode (eager), batch 1: FP8", eager, 1)]
    times.append(attempt("decode (graph), batch 1: FP8", graph, 1))
    return finite and all(times)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--mode", choices=("compile", "blocks", "graph"), default="compile")
    parser.add_argument("--layers", type=int, help="cut the depth to this")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 32])
    parser.add_argument("--prompt", type=int, default=4096, help="the long prompt's tokens")
    parser.add_argument("--steps", type=int, choices=range(1, 41), default=24, metavar="1..40")
    parser.add_argument("--implementations", nargs="+", default=["eager", *ALL_EXPERTS_FUNCTIONS])
    parser.add_argument("--mixtral", action="store_true")
    parser.add_argument(
        "--tiny", action="store_true", help="shrink the model, to try this on a CPU"
    )
    args = parser.parse_args()

    device = choose_device(None)
    if device.type != "cuda" and not args.tiny:
        parser.error("the full-size models need a GPU: --tiny tries the script without one")
    torch.manual_seed(0)
    versions = f"torch {torch.__version__}, transformers {transformers.__version__}"
    print(f"{describe_path(device)}; {versions}", flush=True)
    with torch.no_grad():
        complete = (mixtral if args.mixtral else compare)(args, device)
    if device.type == "cuda":
        print(f"Peak GPU memory: {torch.cuda.max_memory_allocated() / 1e9:.1f} GB")
    return 0 if complete else 1


if __name__ == "__main__":
    raise SystemExit(main())
