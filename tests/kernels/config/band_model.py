"""A banded GEMM and the weighted sum beside it, in the barrier model.

A block's math warps take the same rising tiles, each at its own pace, and a store lands at any time
before its warp's next report. The sum must find each band whole.
"""

from types import SimpleNamespace

from barrier_model import Cluster, Violation

WARPS = 2  # in a block


class Grid(Cluster):
    """`bands` gives each band's count of tiles."""

    def __init__(self, bands, blocks, random):
        self.bands, self.random, self.reporters = bands, random, blocks * WARPS
        self.in_flight, self.finished, self.warps, self.ended = [], [], [], 0
        self.counts, self.written, self.done = [0] * len(bands), [0] * len(bands), 0
        taken = [[] for _ in range(blocks)]
        for band, tiles in enumerate(bands):
            for _ in range(tiles):
                random.choice(taken).append(band)
        card = SimpleNamespace(running=0)
        for tiles in taken:
            for _ in range(WARPS):
                self.start(card, self.math(tiles))
        for band in range(len(bands)):
            self.start(card, self.add_up(band))

    def math(self, tiles):
        passed, own = 0, SimpleNamespace(stores=0)

        def land(band):
            self.written[band] += 1
            own.stores -= 1

        for band in tiles:
            yield from self.report(own, passed, band)
            passed, own.stores = band, own.stores + 1
            self.in_flight.append(lambda band=band: land(band))
            yield
        yield from self.report(own, passed, len(self.bands) - 1)
        yield lambda: own.stores == 0  # the kernel's end
        self.done += 1

    def report(self, own, passed, band):
        if band > passed:
            yield self.fence(own)
            for done in self.left_behind(passed, band):
                self.counts[done] += 1

    def fence(self, own):
        return lambda: own.stores == 0

    def left_behind(self, passed, band):
        return range(passed, band)

    def add_up(self, band):
        last = band == len(self.bands) - 1
        yield lambda: (self.done if last else self.counts[band]) >= self.reporters
        if self.written[band] != WARPS * self.bands[band]:
            raise Violation("a band was summed before it was written")
        self.finished.append(band)
