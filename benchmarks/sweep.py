"""Time every tile and multicast choice on random shapes, and score the heuristic's pick.

The heuristic was fitted to seeds 0 and 2; any other seed gives shapes that it has not seen.
"""

import argparse
import functools
import json
import math
import random
import statistics
from collections.abc import Iterator, Mapping, Sequence

import torch
from cases import BLOCK
from sections.gemm import L2_BUSTING_BYTES, Case, activations
from timing import Call, gap_and_time, replay_time

from moefp8 import FP8Tensor, kernels
from moefp8.core.constants import ceil_div
from moefp8.core.graphs import Graph, capture
from moefp8.kernels.config.spec import BF16
from moefp8.kernels.runtime import card
from moefp8.kernels.runtime.card import Card
from moefp8.kernels.tuning import heuristics
from moefp8.kernels.tuning.heuristics import NARROW, Choice, Shape

SHARES = ("none", "weights", "activations")
MAX_WEIGHT_BYTES = 1e9
# The least of many noisy times is too low, so the fastest few race the pick again, for longer.
ROUNDS, FINALISTS, FINAL_ROUNDS = 5, 4, 25

Graphs = dict[str, tuple[Graph, int]]  # each with its count of calls
_gap = functools.cache(gap_and_time)


def quick_graphs(contenders: Mapping[str, Sequence[Call]]) -> Graphs:
    """Unlike `timing.capture`, this frees no cached memory, which would take most of the time."""
    gap, pool = _gap()[0], torch.cuda.graph_pool_handle()

    def graph_of(calls: Sequence[Call]) -> Graph:
        def run() -> None:
            for call in calls:
                gap()
                call()

        return capture(run, pool=pool, warm_up=calls[0])[0]

    return {name: (graph_of(calls), len(calls)) for name, calls in contenders.items()}


def time_graphs(graphs: Graphs, rounds: int) -> dict[str, float]:
    """Median microseconds per call."""
    samples: dict[str, list[float]] = {name: [] for name in graphs}
    for _ in range(rounds):
        # The card slows as it heats, so no contender may always go first.
        for name, (graph, calls) in random.sample(list(graphs.items()), len(graphs)):
            samples[name].append(replay_time(graph) / calls - _gap()[1])
    return {name: statistics.median(times) for name, times in samples.items()}


def random_cases(seed: int, flop: tuple[float, float]) -> Iterator[Case]:
    rng = random.Random(seed)

    def between(low: int, high: int) -> int:
        return round(math.exp(rng.uniform(math.log(low), math.log(high))))

    while True:
        layout = rng.choice(["dense", "contiguous", "masked"])
        groups = 1 if layout == "dense" else between(2, 256)
        rows = between(128, 8192) if rng.random() < 0.6 else between(1, 128)
        n, k = BLOCK * between(4, 64), BLOCK * between(2, 64)
        if (
            4e6 < groups * n * k < MAX_WEIGHT_BYTES
            and flop[0] < 2 * groups * rows * n * k < flop[1]
        ):
            yield Case(layout, groups, rows, n, k)


def label(choice: Choice) -> str:
    spec = choice.spec
    return f"{spec.tile_m}x{spec.tile_n} {spec.share}" + " counted" * choice.counted


def choices(case: Case, pick: Choice, gpu: Card) -> dict[str, Choice]:
    specs = [heuristics.wide(n, share, BF16) for n in (128, 256) for share in SHARES]
    heights = [m for m in NARROW if case.rows / 8 <= m <= max(8, 4 * case.rows)]
    specs += [heuristics.narrow(m, n, BF16, False) for m in heights for n in (64, 128, 256)]
    specs = [s for s in specs if not s.swapped or s in heuristics.candidates(BF16)]
    found = [
        pick._replace(spec=spec, blocks=gpu.sms - gpu.sms % spec.cluster, counted=counted)
        for spec in specs
        for counted in (False, True)
    ]
    return {label(choice): choice for choice in [*found, pick]}


@functools.cache
def weight_bytes() -> torch.Tensor:
    block = torch.randn(1 << 27, device="cuda").mul_(100).clamp_(-448, 448)
    return block.to(torch.float8_e4m3fn).view(torch.uint8).repeat(16).view(torch.float8_e4m3fn)


def measure(case: Case, gpu: Card) -> dict:
    layout, groups, rows, n, k = case
    spread = 0.0 if layout == "dense" else 0.3
    sizes = (rows * (1 + spread * (2 * torch.rand(groups) - 1))).round().int()
    total = int(sizes.sum())
    lead = (groups, 2 * rows) if layout == "masked" else (total,)
    sets = max(2, ceil_div(int(L2_BUSTING_BYTES), groups * n * k))
    weights = weight_bytes()[: sets * groups * n * k].view(sets, groups, n, k)
    scales = torch.rand(groups, n // BLOCK, k // BLOCK, device="cuda") + 0.5
    a = FP8Tensor(*activations(lead, k))
    out = torch.empty(*lead, n, dtype=torch.bfloat16, device="cuda")
    sizes = (sizes if layout == "masked" else sizes.cumsum(0, dtype=torch.int32)).cuda()

    def call(b: torch.Tensor, choice: Choice) -> torch.Tensor:
        if layout == "dense":
            kernels.gemm(a, FP8Tensor(b[0], scales[0]), out, choice)
        elif layout == "masked":
            kernels.masked_gemm(a, FP8Tensor(b, scales), sizes, out, rows, choice)
        else:
            kernels.grouped_gemm(a, FP8Tensor(b, scales), sizes, out, choice)
        return out

    hinted = layout == "masked"
    shape = Shape(groups, groups * rows if hinted else total, lead[-1], n, k, hinted)
    pick = heuristics.choose(shape, "bfloat16", gpu)
    options = choices(case, pick, gpu)
    calls = {name: [functools.partial(call, b, c) for b in weights] for name, c in options.items()}
    graphs = quick_graphs(calls)
    times = time_graphs(graphs, ROUNDS)
    finalists = [*sorted(times, key=times.get)[:FINALISTS], label(pick)]
    final = time_graphs({name: graphs[name] for name in finalists}, FINAL_ROUNDS)
    return case._asdict() | {
        "card": gpu,
        "shape": shape,
        "pick": label(pick),
        "us": times,
        "final": final,
    }


def report(rows: list[dict]) -> None:
    losses = sorted(row["final"][row["pick"]] / min(row["final"].values()) for row in rows)
    close = sum(loss <= 1.05 for loss in losses)
    print(f"pick within 5% of the best: {close} of {len(rows)}; worst {losses[-1]:.2f}x")

    def best(row: dict, share: str) -> float:
        return min(us for name, us in row["us"].items() if name.startswith(f"128x256 {share}"))

    print("speed with multicast over speed without, for the 128x256 tile:")
    tall = [row for row in rows if row["rows"] >= 128]
    kinds = {
        "dense, even tile counts": lambda r: r["layout"] == "dense" and not is_odd(r),
        "dense, an odd tile count": lambda r: r["layout"] == "dense" and is_odd(r),
        "ragged contiguous": lambda r: r["layout"] == "contiguous",
        "ragged masked": lambda r: r["layout"] == "masked",
        "experts of 128 to 255 rows": lambda r: r["layout"] != "dense" and r["rows"] < 256,
        "rows >= 512": lambda r: r["rows"] >= 512,
        "rows < 512": lambda r: r["rows"] < 512,
        "n >= 2048": lambda r: r["n"] >= 2048,
        "n < 2048": lambda r: r["n"] < 2048,
    }
    for kind, belongs in kinds.items():
        if some := [row for row in tall if belongs(row)]:
            print(f"  {kind:<28}{len(some):>4} shapes", end="")
            for share in SHARES[1:]:
                gains = [best(row, "none") / best(row, share) for row in some]
                mean = statistics.geometric_mean(gains)
                print(f"  {share} {mean:.3f} ({min(gains):.2f} to {max(gains):.2f})", end="")
            print()


def is_odd(row: dict) -> bool:
    return bool(ceil_div(row["rows"], 128) % 2 or ceil_div(row["n"], 256) % 2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=3)
    parser.add_argument("--shapes", type=int, default=400)
    parser.add_argument("--flop", type=float, nargs=2, default=(0, 3e11), metavar=("FROM", "TO"))
    parser.add_argument("--json", help="also write the rows to this file")
    args = parser.parse_args()
    torch.manual_seed(args.seed)
    gpu = card.of(torch.device("cuda", 0))
    cases = random_cases(args.seed, args.flop)
    rows = [measure(next(cases), gpu) for _ in range(args.shapes)]
    if args.json:
        with open(args.json, "w") as file:
            json.dump(rows, file)
    print(torch.cuda.get_device_name())
    report(rows)


if __name__ == "__main__":
    main()
