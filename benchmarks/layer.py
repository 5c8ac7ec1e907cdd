"""Time the whole expert layer (BF16 tokens and a routing in, BF16 tokens out) beside its peers."""

import argparse
import functools
import gc
import json
import math
import subprocess
import sys
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch
from cases import (
    MODELS,
    TOKENS,
    Batch,
    Shape,
    Weights,
    least_work,
    random_batch,
    random_weights,
    reference,
    row_error,
)
from contenders import CONTENDERS, REPACKING, Contender
from score import is_right, report
from timing import ceilings, race

CHECKED_TOKENS = 64


class Race(NamedTuple):
    about: str = __doc__
    models: dict[str, Shape] = MODELS
    tokens: tuple[int, ...] = TOKENS
    contenders: dict[str, Contender] = CONTENDERS
    weights: Callable[[Shape], Weights] = random_weights
    bits: float = 8  # of a weight, for the floor


def heats(w: Weights, names: list[str]) -> list[list[str]]:
    """One heat, unless BF16's weights would not fit beside the peers' copies."""
    large = 10 * (w.gate_up.nbytes + w.down.nbytes) > torch.cuda.mem_get_info()[1]
    if large and "hf_bf16" in names and REPACKING.intersection(names):
        return [[name for name in names if name != "hf_bf16"], ["hf_bf16"]]
    return [names]


def prepare(
    w: Weights, batches: list[Batch], contenders: dict[str, Contender]
) -> tuple[dict, list]:
    """The calls of each contender that takes this cell, and the names of those that broke."""
    calls, broken, tokens = {}, [], len(batches[0].x)
    for name, build in contenders.items():
        try:
            if (layer := build(w, tokens)) is not None:
                layer(*batches[0])
                torch.cuda.synchronize()  # so that a fault is not blamed on the next one
                calls[name] = [functools.partial(layer, *batch) for batch in batches]
        except Exception:
            print(f"{name} failed at {tokens} tokens:", traceback.format_exc(limit=-2)[-600:])
            broken.append(name)
    return calls, broken


def measure(w: Weights, tokens: int, args: argparse.Namespace, rates: tuple[float, float]) -> dict:
    torch.manual_seed(tokens)
    # Small batches get many routings, so that no contender finds its weights in L2.
    batches = [random_batch(w.shape, tokens, args.skew) for _ in range(16 if tokens <= 8 else 3)]
    picked = torch.linspace(0, tokens - 1, min(tokens, CHECKED_TOKENS), device="cuda").long()
    checked = (torch.cat([t[picked] for t in ts]) for ts in zip(*batches[-3:], strict=True))
    expected = reference(w, Batch(*checked))

    def error(outs: list[torch.Tensor]) -> float:
        finite = all(out.isfinite().all() for out in outs)
        return row_error(torch.cat([out[picked] for out in outs]), expected) if finite else math.inf

    times, errors = {}, {}
    for heat in heats(w, args.contenders):
        calls, broken = prepare(w, batches, {name: args.race.contenders[name] for name in heat})
        heat_times, outputs = race(calls)
        times |= heat_times
        errors |= {name: error(outs) for name, outs in outputs.items()}
        errors |= dict.fromkeys(broken, math.inf)
        del calls, outputs
        gc.collect()
        torch.cuda.empty_cache()
    work = [least_work(w.shape, batch, args.race.bits) for batch in batches]
    floor = sum(max(size / rates[0], flop / rates[1]) for size, flop in work) / len(work)
    return {"tokens": tokens, "floor": floor, "us": times, "error": errors}


def warm_up(args: argparse.Namespace) -> None:
    """Fill the peers' on-disk JIT caches from one process per model and peer."""
    script = [sys.executable, sys.argv[0], "--warm", "--tokens", *map(str, args.tokens)]
    # More at once would not fit an 80 GB card. Humming's processes hold the weights twice.
    for prefixes, at_once in ((("dg_", "vllm"), 8), (("hum_",), 4)):
        names = [name for name in args.contenders if name.startswith(prefixes)]
        jobs = [[*script, "--models", m, "--contenders", n] for n in names for m in args.models]
        with ThreadPoolExecutor(at_once) as pool:
            list(pool.map(subprocess.run, jobs))


def warm(w: Weights, args: argparse.Namespace) -> None:
    contenders = {name: args.race.contenders[name] for name in args.contenders}
    for tokens in args.tokens:
        prepare(w, [random_batch(w.shape, tokens, args.skew)], contenders)
        torch.cuda.empty_cache()


def main(setup: Race) -> None:
    parser = argparse.ArgumentParser(description=setup.about)
    parser.set_defaults(race=setup)
    parser.add_argument("--models", nargs="+", default=list(setup.models), choices=setup.models)
    parser.add_argument("--tokens", nargs="+", default=setup.tokens, type=int)
    usual = [name for name in setup.contenders if not name.startswith("shim")]
    parser.add_argument("--contenders", nargs="+", default=usual, choices=setup.contenders)
    parser.add_argument("--skew", type=float, default=0.0)
    parser.add_argument("--json", help="also write the rows to this file")
    parser.add_argument("--no-warm-up", action="store_true", help="the JIT caches are full already")
    parser.add_argument("--warm", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    torch.set_grad_enabled(False)
    if args.warm:
        for model in args.models:
            warm(setup.weights(setup.models[model]), args)
        return
    if not args.no_warm_up:
        warm_up(args)
    rates = ceilings()
    card = torch.cuda.get_device_name()
    print(f"{card}: read {rates[0] / 1e6:.2f} TB/s, FP8 {rates[1] / 1e6:.0f} TFLOP/s; microseconds")
    print(f"{'model':<17}{'tokens':>6}{'floor':>9}" + "".join(f"{n:>12}" for n in args.contenders))
    rows = []
    for model in args.models:
        w = setup.weights(setup.models[model])
        for tokens in args.tokens:
            row = {"card": card, "model": model, "skew": args.skew} | measure(
                w, tokens, args, rates
            )
            rows.append(row)
            cells = [
                "-" if n not in row["error"]
                else f"{row['us'][n]:.1f}" if is_right(row, n)
                else "WRONG"
                for n in args.contenders
            ]  # fmt: skip
            line = "".join(f"{cell:>12}" for cell in cells)
            print(f"{model:<17}{tokens:>6}{row['floor']:>9.1f}{line}", flush=True)
            if args.json:
                with open(args.json, "w") as file:
                    json.dump(rows, file)
        del w
        torch.cuda.empty_cache()
    report(rows)


if __name__ == "__main__":
    main(Race())
