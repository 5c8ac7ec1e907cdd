"""The down GEMM that starts while gate/up ends, in the barrier model.

The count and the experts that it covers are those of the layer's own plan. Each block of either
GEMM takes rising experts, and a store lands at any time before its warp's next report or its end.
"""

from types import SimpleNamespace

from band_model import counters, planned
from barrier_model import Violation, Warps

from moefp8.kernels.config.spec import GemmSpec

END = None


class Relay(Warps):
    """Gate/up has a tile for each entry of `experts`, and so has the down GEMM."""

    def __init__(self, first, experts, blocks, random):
        super().__init__(random)
        rows = [experts.count(expert) for expert in range(max(experts) + 1)]
        order, self.first, self.second, _ = planned(first, GemmSpec(8, 256), rows, 256, 0, blocks)
        self.counts = dict.fromkeys(counters(order), 0)
        self.unwritten, self.running = experts * first.math_warps, blocks * first.math_warps
        card = SimpleNamespace(running=0)
        for own in self.dealt(experts, blocks):
            for _ in range(first.math_warps):
                self.start(card, self.math(own))
        for own in self.dealt(experts, blocks):
            self.start(card, self.load(own))

    def dealt(self, experts, blocks):
        taken = [[] for _ in range(blocks)]
        for expert in sorted(experts):
            self.random.choice(taken).append(expert)
        return taken

    def leaves_first(self, problem, before, expert):
        return before < problem.first_experts and (expert is END or expert >= problem.first_experts)

    def fence(self, own):
        return lambda: own.stores == 0

    def math(self, experts):
        own = SimpleNamespace(stores=0)

        def land(expert):
            self.unwritten.remove(expert)
            own.stores -= 1

        for before, expert in zip([0, *experts], [*experts, END], strict=True):
            if self.leaves_first(self.first, before, expert):
                yield self.fence(own)
                self.counts[self.first.relay] += 1
            if expert is not END:
                own.stores += 1
                self.in_flight.append(lambda expert=expert: land(expert))
                yield
        yield lambda: own.stores == 0  # the kernel's end
        self.running -= 1

    def load(self, experts):
        problem = self.second
        if problem.first_experts:
            yield lambda: self.counts[problem.relay] >= problem.relayed
        else:
            yield lambda: not self.running
        for before, expert in zip([0, *experts], [*experts, END], strict=True):
            if self.leaves_first(problem, before, expert):
                yield lambda: not self.running
            if expert in self.unwritten:
                raise Violation("an expert was read before it was written")
            if expert is not END:
                self.finished.append((expert, self.running > 0))
                yield
        if self.running:
            raise Violation("the sum started before gate/up had ended")
