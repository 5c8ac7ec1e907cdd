"""How the layer's time and memory grow with the batch, and what each of its steps costs."""

import argparse
import bisect
import functools
import itertools
import statistics

import torch
from cases import MODELS, Weights, random_batch, random_weights
from contenders import moefp8 as fp8_layer
from timing import capture, quick_race
from torch.profiler import DeviceType, ProfilerActivity, profile

import moefp8
from moefp8.kernels.config.arguments import CONTIGUOUS, Problem
from moefp8.kernels.config.spec import SWIGLU
from moefp8.kernels.extras import NO_EXTRAS
from moefp8.kernels.runtime import launch
from moefp8.kernels.tuning import heuristics

TOKENS = (1, 2, 3, 4, 5, 6, 8, 9, 12, 16, 17, 24, 32, 33, 48, 64, 65, 80, 96, 128, 160, 192, 256)
TOKENS += (257, 320, 384, 448, 512, 513, 640, 768, 896, 1024, 1280, 1536, 2048, 2560, 3072, 4096)
MANY = 64  # tokens, below which one more brings experts of its own


def switches(w: Weights) -> list[int]:
    """Between each two of TOKENS that take other kernels, the last size before they change."""
    sms = launch.multiprocessors(w.down.device)

    def path(tokens: int) -> tuple:
        experts, top_k, hidden, inter = w.shape
        first, second = heuristics.choose_layer(tokens, top_k, experts, hidden, inter, sms)
        return first.spec, second.spec, second.drops

    return [
        a + bisect.bisect_left(range(a + 1, b), True, key=lambda t, a=a: path(t) != path(a))
        for a, b in itertools.pairwise(TOKENS)
        if a >= MANY and path(a) != path(b)
    ]


def cliffs(w: Weights) -> str:
    """The worst ratio of a batch's time to that of a larger one, and the costliest next token."""
    sizes = sorted({*TOKENS, *(last + more for last in switches(w) for more in (0, 1))})
    layer, batches = fp8_layer(w, 0), [random_batch(w.shape, sizes[-1], 0.0) for _ in range(8)]
    calls = {
        tokens: [
            functools.partial(layer, *(t[:tokens] for t in batch))
            for batch in batches[: 8 if tokens <= 16 else 2]
        ]
        for tokens in reversed(sizes)  # so that the graphs' pool need not grow
    }
    times = quick_race(calls)
    ratio, small, large = max(
        (times[a] / times[b], a, b) for a, b in itertools.combinations(sizes, 2)
    )
    rise, last = max((times[t + 1] / times[t], t) for t in sizes if t >= MANY and t + 1 in times)
    return (
        f"of {len(sizes)} sizes, {small} tokens take {ratio:.3f} of the time of {large}, "
        f"and {last + 1} take {rise:.3f} of that of {last}"
    )


def steps(w: Weights, tokens: int, repeats: int = 5) -> str:
    """Kernels overlap, so each is charged from the end of the one before it to its own."""
    call = functools.partial(fp8_layer(w, 0), *random_batch(w.shape, tokens, 0.0))
    graph, _ = capture([call] * repeats, lambda: None)
    graph.replay()
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        graph.replay()
        torch.cuda.synchronize()
    ends = sorted(e.time_range.end for e in trace.events() if e.device_type == DeviceType.CUDA)
    count = len(ends) // repeats
    # From the second call on, and from the end, since the quantiser may have a count before it.
    lasts = range(2 * count - 1, len(ends), count)
    spans = {"quantise and sort": (count, 3), "gate/up": (3, 2), "down": (2, 1), "sum": (1, 0)}
    times = [
        f"{name} {statistics.median(ends[last - to] - ends[last - start] for last in lasts):.0f} us"
        for name, (start, to) in spans.items()
    ]
    return f"{tokens} tokens: {', '.join(times)}"


def prefill_steps(w: Weights) -> str:
    return "; ".join(steps(w, tokens) for tokens in (1024, 4096, 16384))


def long_batches(w: Weights) -> str:
    layer, found = fp8_layer(w, 0), []
    batches = {tokens: random_batch(w.shape, tokens, 0.0) for tokens in (16384, 163840)}
    # Ten short calls against one long one, so that both heat the card for as long.
    calls = {t: [functools.partial(layer, *b)] * (163840 // t) for t, b in batches.items()}
    for tokens, batch in batches.items():
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated() + batch.x.nbytes
        layer(*batch)
        found.append(f"{(torch.cuda.max_memory_allocated() - before) / 2**30:.2f} GiB at {tokens}")
    short, long = quick_race(calls, 3).values()
    return f"scratch {' and '.join(found)} tokens, which take {long / short:.2f} times as long"


def gathering(w: Weights, tokens: int = 4096) -> str:
    """The gate/up GEMM gathering its rows, against TMA on a sorted copy and making that copy."""
    experts, top_k, hidden, inter = w.shape
    x, ids, _ = random_batch(w.shape, tokens, 0.0)
    source = (ids.flatten().argsort(stable=True) // top_k).int()
    ends = ids.flatten().bincount(minlength=experts).cumsum(0).int()
    data, scale = moefp8.quantize(x)
    operands = {True: (data, scale.contiguous()), False: moefp8.quantize(x[source])}
    h = moefp8.quantize(torch.zeros(len(source), inter, device="cuda"))
    sms = launch.multiprocessors(x.device)
    choice = heuristics.choose_layer(tokens, top_k, experts, hidden, inter, sms)[0]

    def gemm(gather: bool) -> None:
        counter = torch.zeros(1, dtype=torch.int32, device="cuda")
        addresses = (t.data_ptr() for t in (ends, source, counter))
        how = choice.blocks, choice.streamed, False, *addresses
        problem = Problem(CONTIGUOUS, experts, len(source), inter, hidden, *how)
        pairs = operands[gather], (w.gate_up, w.gate_up_scale), h
        spec = heuristics.wide(256, choice.spec.share, SWIGLU, gather)
        matrices = (launch.matrix(*pair) for pair in pairs)
        launch.one(x.device, spec, problem, *matrices, NO_EXTRAS.curve, NO_EXTRAS.gate_up_bias)

    copy = torch.empty_like(operands[False][0]).view(torch.int32)
    calls = {
        "gathering": [functools.partial(gemm, True)] * 2,
        "on sorted rows": [functools.partial(gemm, False)] * 2,
        "only writing those rows": [copy.zero_] * 2,
    }
    return ", ".join(f"{name} {us:.0f} us" for name, us in quick_race(calls).items())


def routing(w: Weights) -> str:
    """Eight tokens through FP8MoE, which folds its router in, and through the two in turn."""
    experts, top_k, hidden, _ = w.shape
    weight = torch.randn(experts, hidden, dtype=torch.bfloat16, device="cuda") / hidden**0.5
    moe = moefp8.FP8MoE(moefp8.Router(weight, top_k), fp8_layer(w, 1))
    ways = {"folded": moe, "apart": lambda x: moe.experts(x, *moe.router(x))}
    tokens = torch.randn(16, 8, hidden, dtype=torch.bfloat16, device="cuda")
    calls = {name: [functools.partial(way, x) for x in tokens] for name, way in ways.items()}
    return ", ".join(f"{name} {us:.1f} us" for name, us in quick_race(calls).items())


def main() -> None:
    parts = {"cliffs": cliffs, "long": long_batches, "gathering": gathering, "routing": routing}
    parts["steps"] = prefill_steps
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", default=list(parts), choices=parts)
    args = parser.parse_args()
    torch.set_grad_enabled(False)
    print(torch.cuda.get_device_name())
    for model, shape in MODELS.items():
        w = random_weights(shape)
        for part in args.parts:
            if part != "long" or model == "deepseek-v3":
                print(f"{model:<17}{part:<11}{parts[part](w)}", flush=True)
                torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
