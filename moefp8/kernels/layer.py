"""The fused expert layer.

    quantise and sort -> gate/up GEMM + SwiGLU + requantise -> down GEMM -> weighted sum

Each token is quantised once, in place, and the gate/up GEMM gathers its rows. Every kernel starts
while the one before it is still running, and waits on the device for what it needs.
"""

import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from moefp8.constants import SCALE_BLOCK, blocks, ceil_div, round_up
from moefp8.kernels import cache, heuristics, launch, memory
from moefp8.kernels.arguments import CONTIGUOUS, Combine, Matrix, Problem, Rows, Sort
from moefp8.kernels.cache import Kernel
from moefp8.kernels.heuristics import Choice
from moefp8.kernels.product import Pair
from moefp8.kernels.rowwise import NO_SORT
from moefp8.kernels.spec import MAX_EXPERTS, CombineSpec, CountSpec, Float, QuantizeSpec

SCRATCH_LIMIT = 9 * 2**28  # bytes; longer batches run in chunks
SLICE = 2048  # slots that one block sorts, unless that takes more than MAX_SLICES blocks
MAX_SLICES = 64
VECTOR = 8  # BF16 values in 16 bytes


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


class Plan(NamedTuple):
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
def _plan(sizes: Sizes, dtype: Float, sms: int, choices: tuple[Choice, Choice] | None) -> Plan:
    first, second = choices or heuristics.choose_layer(*sizes, sms)
    slots = sizes.tokens * sizes.top_k
    slices = 1 if slots <= 2 * SLICE else min(MAX_SLICES, ceil_div(slots, SLICE))
    parts = (round_up(size, 256) for size in _scratch(sizes, slices, first.spec.swiglu))
    *offsets, total = itertools.accumulate(parts, initial=0)
    specs = [
        CountSpec() if slices > 1 else None,
        QuantizeSpec(dtype, "sort"),
        first.spec,
        None if first.spec.swiglu else QuantizeSpec("float32", "swiglu"),
        second.spec,
        CombineSpec(dtype),
    ]
    kernels = tuple(cache.load(spec) for spec in specs if spec)
    return Plan(sizes, first, second, slices, Scratch(*offsets), total, kernels)


def _records(
    plan: Plan, at: Scratch, x: Tensor, ids: Tensor, gates: Tensor, weights: list[Matrix], out: int
) -> Iterator[tuple]:
    """The arguments of each of the plan's kernels."""
    tokens, top_k, experts, hidden, inter = plan.sizes
    slots, first, second = tokens * top_k, plan.first, plan.second
    x_row, h_row = blocks(hidden) * SCALE_BLOCK, blocks(inter) * SCALE_BLOCK
    y_row = 2 * round_up(hidden, VECTOR)
    sorted_by = at.table, at.ends, at.source, at.position, at.counters
    order = Sort(slots, top_k, experts, plan.slices, ids.element_size(), ids.data_ptr(), *sorted_by)
    if plan.slices > 1:
        yield (order,)
    stride = x.stride(0) * x.element_size()
    yield Rows(tokens, hidden, 1, x.data_ptr(), stride, at.x, x_row, at.x_scales), order

    def problem(choice: Choice, n: int, k: int, early: bool, counter: int) -> Problem:
        how = choice.blocks, choice.streamed, early, at.ends, at.source, counter * choice.counted
        return Problem(CONTIGUOUS, experts, slots, n, k, *how)

    a = Matrix(at.x, x_row, x_row, at.x_scales, 0, 4 * blocks(hidden), 4)
    h = Matrix(at.h, h_row, h_row, at.h_scales, 0, 4, 4 * slots)
    if first.spec.swiglu:
        yield problem(first, inter, hidden, False, at.counters), a, weights[0], h
    else:
        both = Matrix(at.gate_up, 0, 8 * inter)
        yield problem(first, 2 * inter, hidden, False, at.counters), a, weights[0], both
        yield Rows(slots, inter, slots, at.gate_up, 8 * inter, at.h, h_row, at.h_scales), NO_SORT
    y = Matrix(at.y, y_row, y_row)
    yield problem(second, hidden, inter, True, at.counters + 4), h, weights[1], y
    gate_type, vectors = launch.FLOAT_CODES[gates.dtype], ceil_div(hidden, VECTOR)
    yield (Combine(tokens, top_k, vectors, gate_type, gates.data_ptr(), at.position, at.y, out),)


def _run_chunk(
    x: Tensor,
    ids: Tensor,
    gates: Tensor,
    out: Tensor,
    sizes: Sizes,
    weights: list[Matrix],
    choices: tuple[Choice, Choice] | None,
) -> None:
    device = x.device
    plan = _plan(sizes, launch.FLOAT_NAMES[x.dtype], launch.multiprocessors(device), choices)
    x, ids = memory.addressable(x), ids.contiguous()
    gates = (gates if gates.dtype in launch.FLOAT_CODES else gates.float()).contiguous()
    scratch = memory.scratch(plan.scratch_bytes, device)
    base = scratch.data_ptr()
    at = Scratch._make([base + offset for offset in plan.offsets])
    records = _records(plan, at, x, ids, gates, weights, out.data_ptr())
    launch.run(device, zip(plan.kernels, records, strict=True))


def experts(
    x: Tensor,
    ids: Tensor,
    gates: Tensor,
    gate_up: Pair,
    down: Pair,
    choices: tuple[Choice, Choice] | None = None,
) -> Tensor:
    """The layer, for x [T, H]. `choices` overrides the heuristic, for tests and sweeps."""
    sizes = Sizes(*ids.shape, *down[0].shape)
    if 0 in sizes:
        return x.new_zeros(x.shape)
    data = memory.addressable(gate_up[0]), memory.addressable(down[0])
    weights = [launch.matrix(data[0], gate_up[1]), launch.matrix(data[1], down[1])]
    out = x.new_empty((sizes.tokens, round_up(sizes.hidden, VECTOR)))
    step = _chunk_tokens(sizes, SCRATCH_LIMIT)
    if step == sizes.tokens:
        _run_chunk(x, ids, gates, out, sizes, weights, choices)
    else:
        for chunk in zip(*(t.split(step) for t in (x, ids, gates, out)), strict=True):
            _run_chunk(*chunk, sizes._replace(tokens=len(chunk[0])), weights, choices)
    return out[:, : sizes.hidden].contiguous() if sizes.hidden % VECTOR else out
