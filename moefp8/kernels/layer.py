"""The fused expert layer.

    quantise and sort -> gate/up GEMM + SwiGLU + requantise -> down GEMM -> weighted sum

Each token is quantised once, in place, and the gate/up GEMM gathers its rows. Every kernel starts
while the one before it is still running, and waits on the device for what it needs.
"""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moefp8.core.constants import SCALE_BLOCK, blocks, ceil_div, round_up
from moefp8.kernels import first_use
from moefp8.kernels.config.arguments import (
    CONTIGUOUS,
    Combine,
    Matrix,
    Problem,
    Routing,
    Rows,
    Sort,
)
from moefp8.kernels.config.spec import (
    MAX_EXPERTS,
    SMALL_BLOCK,
    VECTOR,
    WARP,
    CombineSpec,
    CountSpec,
    QuantizeSpec,
)
from moefp8.kernels.rowwise import NO_ROUTING, NO_SORT, route, routing_job
from moefp8.kernels.runtime import cache, launch, memory, support
from moefp8.kernels.runtime.cache import Kernel
from moefp8.kernels.tuning import heuristics
from moefp8.kernels.tuning.heuristics import Choice
from moefp8.reference import Pair

SCRATCH_LIMIT = 9 * 2**28  # bytes; longer batches run in chunks
SLICE = 2048  # slots that one block sorts, unless that takes more than MAX_SLICES blocks
MAX_SLICES = 64
ROUTED_TOKENS = SMALL_BLOCK // WARP  # the sorting block can route this many, a warp to each
ROUTED_EXPERTS = 1024  # for which those warps have room in shared memory


class Sizes(NamedTuple):
    tokens: int
    top_k: int
    experts: int
    hidden: int
    inter: int


class Scratch(NamedTuple):
    """The parts of the one allocation that a call makes: as sizes, offsets or addresses."""

    counters: int
    ends: int
    table: int
    source: int
    position: int
    x: int  # FP8 tokens
    x_scales: int  # row-major: a gathered row's scales share cache lines
    gate_up: int  # float32, only where SwiGLU has a kernel of its own
    h: int  # FP8 activations, sorted by expert
    h_scales: int  # column-major
    y: int  # BF16 expert outputs, sorted by expert


class Call(NamedTuple):
    """Where one call's tensors are."""

    x: int
    x_stride: int
    ids: int
    id_bytes: int
    gates: int
    gate_type: torch.dtype
    gate_up: Matrix
    down: Matrix
    scratch: int
    out: int
    routing: Routing


@dataclass(frozen=True, eq=False)
class Plan:
    """All that a call needs and that does not depend on addresses."""

    sizes: Sizes
    first: Choice
    second: Choice
    slices: int
    offsets: Scratch
    scratch_bytes: int
    kernels: tuple[Kernel, ...]


def _scratch(sizes: Sizes, slices: int, fused: bool) -> Scratch:
    tokens, top_k, experts, hidden, inter = sizes
    slots = tokens * top_k
    return Scratch(
        counters=8,
        ends=4 * experts,
        table=4 * experts * slices,
        source=4 * slots,
        position=4 * slots,
        x=tokens * blocks(hidden) * SCALE_BLOCK,
        x_scales=4 * tokens * blocks(hidden),
        gate_up=0 if fused else 8 * slots * inter,
        h=slots * blocks(inter) * SCALE_BLOCK,
        h_scales=4 * slots * blocks(inter),
        y=2 * slots * round_up(hidden, VECTOR),
    )


@functools.lru_cache(maxsize=1024)
def _chunk_tokens(sizes: Sizes, limit: int) -> int:
    """The size of equal chunks whose scratch is within the limit."""
    if sizes.experts > MAX_EXPERTS:
        raise ValueError(f"the kernels take at most {MAX_EXPERTS} experts, got {sizes.experts}")
    per_token = sum(_scratch(sizes._replace(tokens=1, experts=0), 0, fused=True))
    return ceil_div(sizes.tokens, ceil_div(sizes.tokens, max(1, limit // per_token)))


@functools.lru_cache(maxsize=1024)
def _plan(
    sizes: Sizes,
    x_type: torch.dtype,
    device: torch.device,
    choices: tuple[Choice, Choice] | None,
    routes: bool,
) -> Plan:
    dtype, sms = launch.FLOAT_NAMES[x_type], launch.multiprocessors(device)
    arch, loop = support.path(device)
    first, second = choices or heuristics.choose_layer(*sizes, sms, loop)
    first_use.check(second.spec, device)
    slots = sizes.tokens * sizes.top_k
    slices = 1 if slots <= 2 * SLICE else min(MAX_SLICES, ceil_div(slots, SLICE))
    parts = (round_up(size, 256) for size in _scratch(sizes, slices, first.spec.swiglu))
    *offsets, total = itertools.accumulate(parts, initial=0)
    specs = [
        CountSpec() if slices > 1 else None,
        QuantizeSpec(dtype, "route and sort" if routes else "sort"),
        first.spec,
        None if first.spec.swiglu else QuantizeSpec("float32", "swiglu"),
        second.spec,
        CombineSpec(dtype),
    ]
    kernels = tuple(cache.load(spec, arch) for spec in specs if spec)
    return Plan(sizes, first, second, slices, Scratch(*offsets), total, kernels)


def _records(plan: Plan, call: Call) -> Iterator[tuple]:
    """The arguments of each of the plan's kernels."""
    at = Scratch._make(call.scratch + offset for offset in plan.offsets)
    tokens, top_k, experts, hidden, inter = plan.sizes
    slots, first, second = tokens * top_k, plan.first, plan.second
    x_row, h_row = blocks(hidden) * SCALE_BLOCK, blocks(inter) * SCALE_BLOCK
    y_row = 2 * round_up(hidden, VECTOR)
    sorted_by = at.table, at.ends, at.source, at.position, at.counters
    order = Sort(slots, top_k, experts, plan.slices, call.id_bytes, call.ids, *sorted_by)
    if plan.slices > 1:
        yield (order,)
    yield (
        Rows(tokens, hidden, 1, call.x, call.x_stride, at.x, x_row, at.x_scales),
        order,
        call.routing,
    )

    def problem(choice: Choice, n: int, k: int, early: bool, counter: int) -> Problem:
        how = choice.blocks, choice.streamed, early, at.ends, at.source, counter * choice.counted
        sure = call.ids, top_k * (choice.streamed and not early), call.id_bytes
        return Problem(CONTIGUOUS, experts, slots, n, k, *how, *sure)

    a = Matrix(at.x, x_row, x_row, at.x_scales, 0, 4 * blocks(hidden), 4)
    h = Matrix(at.h, h_row, h_row, at.h_scales, 0, 4, 4 * slots)
    if first.spec.swiglu:
        yield problem(first, inter, hidden, False, at.counters), a, call.gate_up, h
    else:
        both = Matrix(at.gate_up, 0, 8 * inter)
        yield problem(first, 2 * inter, hidden, False, at.counters), a, call.gate_up, both
        yield (
            Rows(slots, inter, slots, at.gate_up, 8 * inter, at.h, h_row, at.h_scales),
            NO_SORT,
            NO_ROUTING,
        )
    y = Matrix(at.y, y_row, y_row)
    yield problem(second, hidden, inter, True, at.counters + 4), h, call.down, y
    vectors = ceil_div(hidden, VECTOR)
    rows = call.gates, at.position, at.y, call.out
    yield (Combine(tokens, top_k, vectors, launch.FLOAT_CODES[call.gate_type], *rows),)


@functools.lru_cache(maxsize=4096)
def _launches(plan: Plan, *call: Any) -> list[tuple[Kernel, Any]]:
    """Torch's allocator hands out the same addresses again, so in decoding this is a look-up."""
    records = map(launch.prepared, _records(plan, Call(*call)))
    return list(zip(plan.kernels, records, strict=True))


def _run_chunk(
    x: Tensor,
    ids: Tensor,
    gates: Tensor,
    out: Tensor,
    sizes: Sizes,
    weights: tuple[Matrix, Matrix],
    choices: tuple[Choice, Choice] | None,
    routing: Routing = NO_ROUTING,
) -> None:
    device = x.device
    plan = _plan(sizes, x.dtype, device, choices, routing is not NO_ROUTING)
    x, ids = memory.addressable(x), ids.contiguous()
    gates = (gates if gates.dtype in launch.FLOAT_CODES else gates.float()).contiguous()
    scratch = memory.scratch(plan.scratch_bytes, device)
    tokens = x.data_ptr(), x.stride(0) * x.element_size()
    chosen = ids.data_ptr(), ids.element_size(), gates.data_ptr(), gates.dtype
    places = scratch.data_ptr(), out.data_ptr()
    launch.run(device, _launches(plan, *tokens, *chosen, *weights, *places, routing))


def experts(
    x: Tensor,
    ids: Tensor,
    gates: Tensor,
    gate_up: Pair,
    down: Pair,
    choices: tuple[Choice, Choice] | None = None,
    routing: Routing = NO_ROUTING,
) -> Tensor:
    """The layer, for x [T, H]. `choices` overrides the heuristic, for tests and sweeps.

    With `routing`, which is for a few tokens, the first kernel fills `ids` and `gates` itself.
    """
    sizes = Sizes(*ids.shape, *down[0].shape)
    if 0 in sizes:
        return x.new_zeros(x.shape)
    data = memory.addressable(gate_up[0]), memory.addressable(down[0])
    weights = launch.matrix(data[0], gate_up[1]), launch.matrix(data[1], down[1])
    out = x.new_empty((sizes.tokens, round_up(sizes.hidden, VECTOR)))
    step = _chunk_tokens(sizes, SCRATCH_LIMIT)
    if step == sizes.tokens or routing is not NO_ROUTING:
        _run_chunk(x, ids, gates, out, sizes, weights, choices, routing)
    else:
        for start in range(0, sizes.tokens, step):
            part = slice(start, start + step)
            fewer = sizes._replace(tokens=min(step, sizes.tokens - start))
            _run_chunk(x[part], ids[part], gates[part], out[part], fewer, weights, choices)
    return out[:, : sizes.hidden].contiguous() if sizes.hidden % VECTOR else out


def routed_experts(
    x: Tensor, logits: Tensor, bias: Tensor | None, options: tuple, gate_up: Pair, down: Pair
) -> Tensor:
    """`route` and then `experts`. For a few tokens, routing needs no launch of its own."""
    if len(x) > ROUTED_TOKENS or logits.shape[1] > ROUTED_EXPERTS:
        return experts(x, *route(logits, bias, *options), gate_up, down)
    logits, bias = logits.contiguous(), None if bias is None else bias.contiguous()
    ids, gates, job = routing_job(logits, bias, *options)
    return experts(x, ids, gates, gate_up, down, routing=job)
