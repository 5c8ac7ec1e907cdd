"""The fused expert layer.

    quantise and sort -> gate/up GEMM + activation + requantise -> down GEMM -> weighted sum

Each token is quantised once, and the gate/up GEMM gathers its rows. Every kernel starts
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
from moefp8.core.experts import Experts
from moefp8.core.routing import RoutingRule
from moefp8.kernels import first_use
from moefp8.kernels.config.arguments import (
    CONTIGUOUS,
    Combine,
    Finish,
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
    ActivateSpec,
    CombineSpec,
    CountSpec,
    Float,
    QuantizeSpec,
    Spec,
)
from moefp8.kernels.extras import NO_EXTRAS, Extras, extras_of
from moefp8.kernels.rowwise import NO_ROUTING, route, routing_job
from moefp8.kernels.runtime import cache, launch, memory, support
from moefp8.kernels.runtime.cache import Kernel
from moefp8.kernels.tuning import heuristics
from moefp8.kernels.tuning.form import PLAIN, Form, form_of
from moefp8.kernels.tuning.heuristics import Choice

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
    gate_up: int  # float32, only where the activation has a kernel of its own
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
    extras: Extras


@dataclass(frozen=True, eq=False)
class Plan:
    """All that a call needs and that does not depend on addresses."""

    sizes: Sizes
    form: Form
    dtype: Float
    arch: str
    first: Choice
    second: Choice
    slices: int
    offsets: Scratch
    scratch_bytes: int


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
    form: Form,
    x_type: torch.dtype,
    device: torch.device,
    sms: int,
    choices: tuple[Choice, Choice] | None,
) -> Plan:
    arch, loop = support.path(device)
    if form.packed and not support.reads_mxfp4(device):
        raise RuntimeError(
            f"the {loop} main loop has no MXFP4 kernel, and these weights were put on {device} "
            "without being re-encoded as FP8: move the module with .to(), or call its settle()"
        )
    first, second = choices or heuristics.choose_layer(*sizes, sms, loop, form)
    first_use.check(second.spec, device)
    slots = sizes.tokens * sizes.top_k
    slices = 1 if slots <= 2 * SLICE else min(MAX_SLICES, ceil_div(slots, SLICE))
    parts = (round_up(size, 256) for size in _scratch(sizes, slices, first.spec.activates))
    *offsets, total = itertools.accumulate(parts, initial=0)
    dtype = launch.FLOAT_NAMES[x_type]
    return Plan(sizes, form, dtype, arch, first, second, slices, Scratch(*offsets), total)


def _steps(plan: Plan, call: Call) -> Iterator[tuple[Spec, tuple]]:
    """The layer's launches, in order: each is a Spec and its arguments."""
    at = Scratch._make(call.scratch + offset for offset in plan.offsets)
    tokens, top_k, experts, hidden, inter = plan.sizes
    slots, form, extras = tokens * top_k, plan.form, call.extras
    x_row, h_row = blocks(hidden) * SCALE_BLOCK, blocks(inter) * SCALE_BLOCK
    y_row = 2 * round_up(hidden, VECTOR)
    x = Matrix(at.x, x_row, x_row, at.x_scales, 0, 4 * blocks(hidden), 4)
    h = Matrix(at.h, h_row, h_row, at.h_scales, 0, 4, 4 * slots)

    def problem(choice: Choice, n: int, k: int, second: bool) -> Problem:
        return Problem(
            layout=CONTIGUOUS,
            experts=experts,
            m=slots,
            n=n,
            k=k,
            blocks=choice.blocks,
            streamed=choice.streamed,
            early=second,
            sizes=at.ends,
            source=at.source,
            counter=at.counters + 4 * second if choice.counted else 0,
            sure_experts=call.ids,
            sure_count=top_k,
            sure_bytes=choice.prefetch,
            id_bytes=call.id_bytes,
        )

    order = Sort(
        slots=slots,
        top_k=top_k,
        experts=experts,
        slices=plan.slices,
        id_bytes=call.id_bytes,
        ids=call.ids,
        table=at.table,
        ends=at.ends,
        source=at.source,
        position=at.position,
        counters=at.counters,
    )
    if plan.slices > 1:
        yield CountSpec(), (order,)

    rows = Rows(tokens, hidden, 1, call.x, call.x_stride, at.x, x_row, at.x_scales, form.packed)
    quantize = QuantizeSpec(plan.dtype, "route and sort" if call.routing.tokens else "sort")
    yield quantize, (rows, order, call.routing)

    first, activation = plan.first, (extras.curve, extras.gate_up_bias)
    if first.spec.activates:
        yield first.spec, (problem(first, inter, hidden, False), x, call.gate_up, h, *activation)
    elif kind := form.epilogue.activation:
        width = inter if kind == "ungated" else 2 * inter
        sums = Matrix(at.gate_up, 0, 4 * width)
        yield first.spec, (problem(first, width, hidden, False), x, call.gate_up, sums)
        rows = Rows(
            slots, inter, slots, at.gate_up, 4 * width, at.h, h_row, at.h_scales, form.packed
        )
        yield ActivateSpec(kind), (rows, order, *activation)

    y = Matrix(at.y, y_row, y_row)
    yield plan.second.spec, (problem(plan.second, hidden, inter, second=True), h, call.down, y)

    total = Combine(
        tokens=tokens,
        top_k=top_k,
        vectors=ceil_div(hidden, VECTOR),
        gate_type=launch.FLOAT_CODES[call.gate_type],
        gates=call.gates,
        position=at.position,
        y=at.y,
        out=call.out,
    )
    finish = Finish(call.ids, call.id_bytes, hidden, extras.norm_first, extras.norm_eps)
    yield CombineSpec(plan.dtype, form.finish), (total, finish, extras.down_bias, extras.norm)


@functools.lru_cache(maxsize=4096)
def _launches(plan: Plan, *call: Any) -> list[tuple[Kernel, Any]]:
    """Torch's allocator hands out the same addresses again, so in decoding this is a look-up."""
    return [
        (cache.load(spec, plan.arch), launch.prepared(records))
        for spec, records in _steps(plan, Call(*call))
    ]


def _run_chunk(
    x: Tensor,
    ids: Tensor,
    gates: Tensor,
    out: Tensor,
    sizes: Sizes,
    layer: Experts,
    choices: tuple[Choice, Choice] | None,
    routing: Routing = NO_ROUTING,
) -> None:
    device, form = x.device, form_of(layer)
    plan = _plan(sizes, form, x.dtype, device, launch.multiprocessors(device), choices)
    # Temporaries stay referenced until the launch, so that no other thread is given their memory.
    x, ids = memory.addressable(x), ids.contiguous()
    gates = (gates if gates.dtype in launch.FLOAT_CODES else gates.float()).contiguous()
    gate_up, down = launch.weight_matrix(layer.gate_up), launch.weight_matrix(layer.down)
    extras, _kept = (NO_EXTRAS, None) if form is PLAIN else extras_of(layer)
    scratch = memory.scratch(plan.scratch_bytes, device)
    tokens = x.data_ptr(), x.stride(0) * x.element_size()
    chosen = ids.data_ptr(), ids.element_size(), gates.data_ptr(), gates.dtype
    places = scratch.data_ptr(), out.data_ptr()
    launch.run(
        device, _launches(plan, *tokens, *chosen, gate_up[0], down[0], *places, routing, extras)
    )


def _can_take(out: Tensor, x: Tensor) -> bool:
    """Whether the last kernel can write there. Chunks need an `out` that is x, or apart from it."""
    if out.dtype != x.dtype or x.shape[1] % VECTOR or not out.is_contiguous():
        return False
    start, size = out.data_ptr(), out.nbytes
    last = sum((n - 1) * stride for n, stride in zip(x.shape, x.stride(), strict=True))
    apart = start + size <= x.data_ptr() or x.data_ptr() + last * x.element_size() < start
    return not start % memory.ALIGNMENT and (apart or (start == x.data_ptr() and x.is_contiguous()))


def experts(
    x: Tensor,
    ids: Tensor,
    gates: Tensor,
    layer: Experts,
    choices: tuple[Choice, Choice] | None = None,
    routing: Routing = NO_ROUTING,
    out: Tensor | None = None,
) -> Tensor:
    """The layer, for x [T, H]. `choices` overrides the heuristic, for tests and sweeps.

    With `routing`, which is for a few tokens, the first kernel fills `ids` and `gates` itself.
    """
    (tokens, top_k), (count, hidden, width) = ids.shape, layer.down.data.shape
    sizes = Sizes(tokens, top_k, count, hidden, 2 * width if layer.packed else width)
    if 0 in sizes:
        return x.new_zeros(x.shape) if out is None else out.zero_()
    y = (
        out
        if out is not None and _can_take(out, x)
        else x.new_empty((tokens, round_up(hidden, VECTOR)))
    )
    step = _chunk_tokens(sizes, SCRATCH_LIMIT)
    if step == tokens or routing is not NO_ROUTING:
        _run_chunk(x, ids, gates, y, sizes, layer, choices, routing)
    else:
        for start in range(0, tokens, step):
            part = slice(start, start + step)
            fewer = sizes._replace(tokens=min(step, tokens - start))
            _run_chunk(x[part], ids[part], gates[part], y[part], fewer, layer, choices)
    if out is None:
        return y[:, :hidden].contiguous() if hidden % VECTOR else y
    return out if y is out else out.copy_(y[:, :hidden])


def routed_experts(
    x: Tensor, logits: Tensor, bias: Tensor | None, rule: RoutingRule, layer: Experts
) -> Tensor:
    """`route` and then `experts`. For a few tokens, routing needs no launch of its own."""
    if len(x) > ROUTED_TOKENS or logits.shape[1] > ROUTED_EXPERTS:
        return experts(x, *route(logits, bias, rule), layer)
    logits, bias = logits.contiguous(), None if bias is None else bias.contiguous()
    ids, gates, job = routing_job(logits, bias, rule)
    return experts(x, ids, gates, layer, routing=job)
