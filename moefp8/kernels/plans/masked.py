"""The layer on a buffer of fixed capacity for each expert. The work follows the counts.

masked gate/up GEMM + activation + requantise -> masked down GEMM
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from moefp8.core.constants import SCALE_BLOCK, blocks
from moefp8.kernels.config.arguments import MASKED, Matrix, Problem
from moefp8.kernels.config.spec import LINE, Spec
from moefp8.kernels.extras import Extras
from moefp8.kernels.tuning.heuristics import Choice

COUNTER_BYTES = 2 * LINE  # at the scratch's start, which must be zeros if a GEMM is counted


class MaskedAddresses(NamedTuple):
    x: Matrix
    counts: int
    gate_up: Matrix
    down: Matrix
    scratch: int
    out: Matrix
    extras: Extras


@dataclass(frozen=True, eq=False)
class MaskedPlan:
    experts: int
    capacity: int
    hidden: int
    inter: int
    first: Choice
    second: Choice

    @property
    def scratch_bytes(self) -> int:
        """The counters, and the activations in whole scale blocks, each with its scale."""
        return COUNTER_BYTES + self.experts * self.capacity * blocks(self.inter) * (SCALE_BLOCK + 4)

    def steps(self, call: MaskedAddresses) -> Iterator[tuple[Spec, tuple]]:
        """The launches, in order: each is a Spec and its arguments."""
        rows, width = self.capacity, blocks(self.inter)
        data, each = call.scratch + COUNTER_BYTES, rows * width * SCALE_BLOCK
        scales = data + self.experts * each, 4 * rows * width, 4, 4 * rows
        h = Matrix(data, each, width * SCALE_BLOCK, *scales)

        def problem(choice: Choice, n: int, k: int, counter: int) -> Problem:
            return choice.problem(MASKED, self.experts, rows, n, k, call.counts, counter)

        first = problem(self.first, self.inter, self.hidden, call.scratch)
        activation = call.extras.curve, call.extras.gate_up_bias
        yield self.first.spec, (first, call.x, call.gate_up, h, *activation)
        second = problem(self.second, self.hidden, self.inter, call.scratch + LINE)
        yield self.second.spec, (second, h, call.down, call.out)
