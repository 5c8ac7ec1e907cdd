"""Random cases across all kernel variants, and many graph replays on a busy card.

With MOEFP8_LONG_TESTS=1 there are 5,500 cases and 100,000 replays.
"""

import os
import random

import pytest
import torch
from helpers import Guarded, random_batch, random_experts, random_routing
from launches import (
    check_layer,
    check_product,
    downs,
    guard_scratch,
    operands,
    random_module,
    random_strips,
)
from variants import GATHERING, LAYER_PATHS, LOOP, PLAIN, STRIPS, forced

from moefp8.core import graphs

pytestmark = pytest.mark.gpu
LONG = os.environ.get("MOEFP8_LONG_TESTS") == "1"
SHARDS, CASES, REPLAYS = (20, 250, 20_000) if LONG else (1, 200, 2000)


def size(rng, most):
    """Often small, and often next to a multiple of 64."""
    near = 64 * rng.randint(0, most // 64) + rng.randint(-1, 1)
    return max(1, rng.choice([near, rng.randint(1, most), rng.randint(1, 20)]))


def grid(rng, spec):
    return forced(spec, rng.choice([2, 6, 20, 132]), rng.random() < 0.5, rng.choice([1, 2]))


def random_product(rng, spec):
    layout = rng.choice(["dense", "contiguous", "masked"])
    experts = 1 if layout == "dense" else rng.randint(1, 5)
    sizes = [size(rng, 400) * (layout == "dense" or rng.random() < 0.8) for _ in range(experts)]
    n, k, exact = max(16, size(rng, 900)), max(16, size(rng, 1400)), rng.random() < 0.5
    # A few columns under a scale of their own can dominate a row. Where their sums cancel, the
    # row's relative error says nothing, so such shapes must be exact.
    exact |= 0 < n % 128 < 8
    a, b, real = operands(layout, sizes, n, k, exact, spare=rng.randint(1, 70))
    dtype = getattr(torch, spec.out)
    guarded = Guarded(*real.shape, n, dtype=dtype, device="cuda", columns=16 - n % 8)
    check_product(layout, a, b, sizes, real, guarded, grid(rng, spec), exact)


def random_layer(rng, first):
    experts, hidden = rng.randint(1, 6), max(64, size(rng, 700))
    module = random_module(first, rng, experts, hidden, max(128, size(rng, 500)))
    dtype = rng.choice([torch.bfloat16, torch.float16, torch.float32])
    batch = random_batch(module, size(rng, 400), rng.randint(1, experts), dtype, rng.uniform(0, 3))
    second = rng.choice(downs(first))
    check_layer(module, batch, (grid(rng, first), grid(rng, second)))


@pytest.mark.parametrize("shard", range(SHARDS))
def test_random_cases_agree_with_the_twin(shard, monkeypatch):
    rng, specs = random.Random(shard), PLAIN + GATHERING
    torch.manual_seed(shard)
    for case in range(CASES):
        spec = specs[(shard * CASES + case) % len(specs)]
        if spec.gather:
            with guard_scratch(monkeypatch):
                random_layer(rng, spec)
        else:
            random_product(rng, spec)
        if LOOP == "hopper" and case % 10 == 0:
            with guard_scratch(monkeypatch):
                random_strips(rng, rng.choice(STRIPS))


@pytest.mark.parametrize("case", LAYER_PATHS)
def test_replays_on_a_busy_card_keep_every_bit_and_no_memory(case):
    tokens, top_k, experts, hidden, inter = LAYER_PATHS[case]
    module = random_experts(experts, hidden, inter, "cuda")
    x, _, gates = random_batch(module, tokens, top_k)
    routings = [random_routing(tokens, experts, top_k, "cuda", skew=i % 4)[0] for i in range(31)]
    routings = torch.stack(routings)
    expected = torch.stack([module(x, routing, gates) for routing in routings]).view(torch.int16)
    turn = torch.zeros(1, dtype=torch.int64, device="cuda")
    changed = torch.zeros((), dtype=torch.int64, device="cuda")

    def step():
        which = turn % len(routings)
        y = module(x, routings.index_select(0, which)[0], gates)
        changed.add_((y.view(torch.int16) != expected.index_select(0, which)[0]).sum())
        turn.add_(1)

    graph, _ = graphs.capture(step)
    noise = torch.randn(4096, 4096, dtype=torch.bfloat16, device="cuda")
    product, other = torch.empty_like(noise), torch.cuda.Stream()
    other.wait_stream(torch.cuda.current_stream())
    for i in range(REPLAYS):
        if i % 4 == 0:
            with torch.cuda.stream(other):
                torch.mm(noise, noise, out=product)
        graph.replay()
        if i == 100:
            reserved = torch.cuda.memory_reserved()
    torch.cuda.synchronize()
    assert turn.item() == REPLAYS + 1 and changed.item() == 0
    assert torch.cuda.memory_reserved() == reserved
