"""A banded GEMM and the weighted sum beside it, in the barrier model.

The bands, their tiles and the count that the sum waits for are those of the layer's own plan. A
block's math warps take the same rising tiles, each at its own pace, and a store lands at any time
before its warp's next report. The sum must find each band whole.
"""

from types import SimpleNamespace

import torch
from barrier_model import Violation, Warps

from moefp8.kernels.config import tiles
from moefp8.kernels.config.arguments import Matrix
from moefp8.kernels.config.spec import LINE, SWIGLU, VECTOR, GemmSpec
from moefp8.kernels.extras import NO_EXTRAS
from moefp8.kernels.plans import grouped
from moefp8.kernels.plans.call import Addresses, Sizes
from moefp8.kernels.rowwise import NO_ROUTING
from moefp8.kernels.tuning.form import PLAIN
from moefp8.kernels.tuning.heuristics import Choice

GATE_UP = GemmSpec(8, 256, epilogue=SWIGLU, gather=True)


def planned(gate_up, down, rows, hidden, band, blocks):
    """The arguments of the sort, the two GEMMs and the sum."""
    first, second = Choice(gate_up, blocks, True, True), Choice(down, blocks, True, True, band=band)
    plan = grouped.plan(
        Sizes(sum(rows), 1, len(rows), hidden, 128), PLAIN, "bfloat16", first, second
    )
    weights = [Matrix(0, 0, 0)] * 2
    call = Addresses(0, 0, 0, 4, 0, torch.float32, *weights, 0, 0, NO_ROUTING, NO_EXTRAS)
    (_, (_, order, _)), *others = plan.steps(call)
    return order, *(records[0] for _, records in others)


def counters(order):
    """The addresses that the sort zeroes."""
    return [order.counters + line * LINE for line in range(order.lines)]


class Grid(Warps):
    """For experts with these `rows`."""

    def __init__(self, spec, rows, hidden, band, blocks, random):
        super().__init__(random)
        order, _, self.problem, self.total = planned(GATE_UP, spec, rows, hidden, band, blocks)
        self.each = spec.math_warps
        self.unwritten, self.running = [], blocks * self.each
        self.counts = dict.fromkeys(counters(order), 0)
        taken, width = [[] for _ in range(blocks)], 1 << self.problem.band_shift
        for first in range(0, hidden, width):
            n = min(width, hidden - first)
            for count in rows:
                for item in range(tiles.items(spec, count, n)):
                    column = first + tiles.place(spec, count, n, item, 0).column
                    random.choice(taken).append(column)
                    self.unwritten += [column] * self.each
        card = SimpleNamespace(running=0)
        for columns in taken:
            for _ in range(self.each):
                self.start(card, self.math(columns))
        for band in range(self.total.early_bands + 1):
            self.start(card, self.add_up(band))

    def math(self, columns):
        passed, own = 0, SimpleNamespace(stores=0)

        def land(column):
            self.unwritten.remove(column)
            own.stores -= 1

        for column in columns:
            band = column >> self.problem.band_shift
            yield from self.report(own, passed, band)
            passed, own.stores = band, own.stores + 1
            self.in_flight.append(lambda column=column: land(column))
            yield
        yield from self.report(own, passed, self.problem.n - 1 >> self.problem.band_shift)
        yield lambda: own.stores == 0  # the kernel's end
        self.running -= 1

    def report(self, own, passed, band):
        if band > passed:
            yield self.fence(own)
            for done in self.left_behind(passed, band):
                self.counts[self.problem.progress + done * LINE] += 1

    def fence(self, own):
        return lambda: own.stores == 0

    def left_behind(self, passed, band):
        return range(passed, band)

    def add_up(self, band):
        total = self.total
        if band == total.early_bands:
            yield lambda: not self.running
        else:
            yield lambda: self.counts[total.progress + band * LINE] >= total.warps
        if any(column // VECTOR // total.band == band for column in self.unwritten):
            raise Violation("a band was summed before it was written")
        self.finished.append(band)
