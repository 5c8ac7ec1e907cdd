"""The layer on grouped GEMMs.

    quantise and sort -> gate/up GEMM + activation + requantise -> down GEMM -> weighted sum

Each token is quantised once, and the gate/up GEMM gathers its rows. Every kernel starts
while the one before it is still running, and waits on the device for what it needs.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from moefp8.core.constants import SCALE_BLOCK, blocks, ceil_div, round_up
from moefp8.kernels.config.arguments import (
    CONTIGUOUS,
    DEALT,
    IN_ORDER,
    MIXED,
    Combine,
    Finish,
    Matrix,
    Problem,
    Rows,
    Sort,
)
from moefp8.kernels.config.spec import (
    LINE,
    VECTOR,
    ActivateSpec,
    CombineSpec,
    CountSpec,
    Float,
    QuantizeSpec,
    Spec,
)
from moefp8.kernels.config.staging import OPERAND_BYTES, STAGINGS
from moefp8.kernels.plans.call import Addresses, Sizes
from moefp8.kernels.runtime import launch
from moefp8.kernels.tuning.form import Form
from moefp8.kernels.tuning.heuristics import Choice

SLICE = 2048  # slots that one block sorts, unless that takes more than MAX_SLICES blocks
MAX_SLICES = 64
FIRST_EXPERTS = 0.7  # the part of them on which the down GEMM starts while gate/up ends


class Scratch(NamedTuple):
    """The parts of the one allocation that a call makes: as sizes, offsets or addresses."""

    counters: int
    ends: int
    table: int
    source: int
    position: int
    x: int  # tokens, as an operand
    x_scales: int  # row-major: a gathered row's scales share cache lines
    gate_up: int  # float32, only where the activation has a kernel of its own
    h: int  # activations, sorted by expert
    h_scales: int  # column-major
    y: int  # BF16 expert outputs, sorted by expert


@dataclass(frozen=True, eq=False)
class GroupedPlan:
    """All that a call needs and that does not depend on addresses."""

    adds: ClassVar[bool] = False

    sizes: Sizes
    form: Form
    dtype: Float
    first: Choice
    second: Choice
    slices: int
    band: int  # columns; the whole row, unless the down GEMM is banded
    offsets: Scratch
    scratch_bytes: int

    def steps(self, call: Addresses) -> Iterator[tuple[Spec, tuple]]:
        """The launches, in order: each is a Spec and its arguments."""
        at = Scratch._make(call.scratch + offset for offset in self.offsets)
        yield from _products(self, call, at)
        yield _weighted_sum(self, call, at)


def _scratch(sizes: Sizes, slices: int, lines: int, operand: str, activates: bool) -> Scratch:
    tokens, top_k, experts, hidden, inter = sizes
    slots, size = tokens * top_k, OPERAND_BYTES[operand]
    scale = 4 * (operand == "fp8")
    return Scratch(
        counters=lines * LINE,
        ends=4 * experts,
        table=4 * experts * slices,
        source=4 * slots,
        position=4 * slots,
        x=tokens * blocks(hidden) * SCALE_BLOCK * size,
        x_scales=scale * tokens * blocks(hidden),
        gate_up=0 if activates else 8 * slots * inter,
        h=slots * blocks(inter) * SCALE_BLOCK * size,
        h_scales=scale * slots * blocks(inter),
        y=2 * slots * round_up(hidden, VECTOR),
    )


def bytes_per_token(sizes: Sizes, operand: str) -> int:
    return sum(_scratch(sizes._replace(tokens=1, experts=0), 0, 0, operand, activates=True))


def plan(sizes: Sizes, form: Form, dtype: Float, first: Choice, second: Choice) -> GroupedPlan:
    slots = sizes.tokens * sizes.top_k
    slices = 1 if slots <= 2 * SLICE else min(MAX_SLICES, ceil_div(slots, SLICE))
    band = second.band or round_up(sizes.hidden, LINE // 2)
    parts = _scratch(sizes, slices, _lines(sizes, band), form.operand, first.spec.activates)
    *offsets, total = itertools.accumulate((round_up(size, 256) for size in parts), initial=0)
    return GroupedPlan(sizes, form, dtype, first, second, slices, band, Scratch(*offsets), total)


def _lines(sizes: Sizes, band: int) -> int:
    """Of counters: one for each GEMM's tiles, the relay, and one for each band but the last."""
    return 2 + ceil_div(sizes.hidden, band)


def _products(plan: GroupedPlan, call: Addresses, at: Scratch) -> Iterator[tuple[Spec, tuple]]:
    """From the tokens to each expert's rows."""
    tokens, top_k, experts, hidden, inter = plan.sizes
    slots, form, extras = tokens * top_k, plan.form, call.extras
    x_row, h_row = (blocks(k) * SCALE_BLOCK * OPERAND_BYTES[form.operand] for k in (hidden, inter))
    dealing = (MIXED if STAGINGS[form.weights].mixed else DEALT) if form.expands else IN_ORDER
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
            counter=at.counters + LINE * second if choice.counted else 0,
            sure_experts=call.ids,
            sure_count=top_k,
            sure_bytes=choice.prefetch,
            id_bytes=call.id_bytes,
            band_shift=plan.band.bit_length() - 1,
            progress=at.counters + 3 * LINE,
            paired=choice.paired,
            relay=at.counters + 2 * LINE,
            first_experts=int(FIRST_EXPERTS * experts) * plan.first.spec.activates,
            relayed=plan.first.blocks * plan.first.spec.math_warps,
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
        lines=_lines(plan.sizes, plan.band),
    )
    if plan.slices > 1:
        yield CountSpec(), (order,)

    rows = Rows(tokens, hidden, 1, call.x, call.x_stride, at.x, x_row, at.x_scales, dealing)
    quantize = QuantizeSpec(
        plan.dtype, "route and sort" if call.routing.tokens else "sort", form.operand
    )
    yield quantize, (rows, order, call.routing)

    first, activation = plan.first, (extras.curve, extras.gate_up_bias)
    if first.spec.activates:
        yield first.spec, (problem(first, inter, hidden, False), x, call.gate_up, h, *activation)
    elif kind := form.epilogue.activation:
        width = inter if kind == "ungated" else 2 * inter
        sums = Matrix(at.gate_up, 0, 4 * width)
        yield first.spec, (problem(first, width, hidden, False), x, call.gate_up, sums)
        rows = Rows(slots, inter, slots, at.gate_up, 4 * width, at.h, h_row, at.h_scales, dealing)
        yield ActivateSpec(kind), (rows, order, *activation)

    y = Matrix(at.y, y_row, y_row)
    yield plan.second.spec, (problem(plan.second, hidden, inter, second=True), h, call.down, y)


def _weighted_sum(plan: GroupedPlan, call: Addresses, at: Scratch) -> tuple[Spec, tuple]:
    (tokens, top_k, _, hidden, _), down, extras = plan.sizes, plan.second, call.extras
    total = Combine(
        tokens=tokens,
        top_k=top_k,
        vectors=ceil_div(hidden, VECTOR),
        gate_type=launch.FLOAT_CODES[call.gate_type],
        gates=call.gates,
        position=at.position,
        y=at.y,
        out=call.out,
        band=plan.band // VECTOR,
        early_bands=ceil_div(hidden, plan.band) - 1,
        width=down.width or plan.band // VECTOR,
        progress=at.counters + 3 * LINE,
        warps=down.blocks * down.spec.math_warps,
        streamed=down.spares,
        drops=down.drops and not 2 * hidden % LINE,
        x=at.x,
        x_lines=down.drops * (at.h - at.x) // LINE,
        h=at.h,
        h_lines=down.drops * (at.y - at.h) // LINE,
    )
    finish = Finish(call.ids, call.id_bytes, hidden, extras.norm_first, extras.norm_eps)
    return CombineSpec(plan.dtype, plan.form.finish), (total, finish, extras.down_bias, extras.norm)
