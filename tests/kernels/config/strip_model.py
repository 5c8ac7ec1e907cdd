"""One block of a strip kernel in the barrier model: its ring of stages, and its board."""

import itertools
from types import SimpleNamespace

from barrier_model import Barrier, Block, Violation, Warps

from moefp8.kernels.config import pieces, strips
from moefp8.kernels.config.protocol import Arrivals
from moefp8.kernels.config.strips import SCALE_LANES, UNITS


class StripBlock(Warps):
    """`count` strips of `units` units each. Warp 0 finishes each, from what all warps added up."""

    def __init__(self, stages, count, units, random):
        super().__init__(random)
        self.count, self.units = count, units
        self.block = Block(0, stages, self.arrivals())
        self.everyone, self.shared = Barrier(self.block, UNITS), SimpleNamespace(board={}, rows={})
        self.start(self.block, self.loader())
        for warp in range(UNITS):
            self.start(self.block, self.math(warp))

    def arrivals(self):
        return Arrivals(strips.FULL_ARRIVALS, strips.EMPTY_ARRIVALS, 0, 0)

    def loader(self):
        ring = self.block.ring(1)
        for strip in range(self.count):
            for first in range(0, self.units, UNITS):
                stage, parity = next(ring)
                yield self.may_fill(stage, parity)
                boxes = min(self.units - first, UNITS)
                stage.full.signal(1, boxes)
                for box in range(boxes):
                    yield
                    self.copy(stage, box, (strip, first + box), size=1)
                self.copy(stage, "scales", (strip, first), arrivals=SCALE_LANES)

    def sync(self, _which):
        passed = self.everyone.completed
        self.everyone.signal(1)
        return lambda: self.everyone.completed > passed

    def math(self, warp):
        ring, board, rows = self.block.ring(0), self.shared.board, self.shared.rows
        for strip in range(self.count):
            for first in range(0, self.units, UNITS):
                stage, parity = next(ring)
                yield stage.full.passed(parity)
                stage.readers += 1
                yield
                unit = first + warp
                if stage.content.get("scales") != (strip, first) or (
                    unit < self.units and stage.content.get(warp) != (strip, unit)
                ):
                    raise Violation("a stage held the wrong data")
                stage.readers -= 1
                stage.empty.signal(1)
                yield
                board[unit] = strip
            yield self.sync("written")
            if any(board.get(unit) != strip for unit in range(self.units)):
                raise Violation("the board held the wrong data")
            rows[warp] = strip
            yield self.sync("read")
            if warp == 0:
                if any(rows.get(other) != strip for other in range(UNITS)):
                    raise Violation("the rows held the wrong data")
                self.finished.append(strip)


class PieceBlock(StripBlock):
    """Where weights are expanded: `count` pieces of `units` stages, in rounds of `slots`."""

    def __init__(self, spec, stages, slots, count, units, random):
        self.spec, self.slots = spec, slots
        super().__init__(stages, count, units, random)

    def arrivals(self):
        return super().arrivals()._replace(stage_full=pieces.full_arrivals(self.spec))

    def loader(self):
        ring, planes = self.block.ring(1), len(self.spec.staging.planes)
        for first in range(0, self.count, self.slots):
            own = range(first, min(first + self.slots, self.count))
            for step in range(self.units):
                stage, parity = next(ring)
                yield self.may_fill(stage, parity)
                stage.full.signal(1, len(own) * (1 + planes))
                for piece, box in itertools.product(own, range(1 + planes)):
                    yield
                    self.copy(stage, (piece - first, box), (piece, step), size=1)
                if not planes:
                    self.copy(stage, "scales", (first, step), arrivals=UNITS)

    def math(self, warp):
        ring, boxes = self.block.ring(0), range(1 + len(self.spec.staging.planes))
        for first in range(0, self.count, self.slots):
            piece = first + warp
            is_real = warp < self.slots and piece < self.count
            for step in range(self.units):
                stage, parity = next(ring)
                yield stage.full.passed(parity)
                stage.readers += 1
                yield
                held = [stage.content.get((warp, box)) == (piece, step) for box in boxes]
                held += [stage.content.get("scales") == (first, step)] * (len(boxes) == 1)
                if is_real and not all(held):
                    raise Violation("a stage held the wrong data")
                stage.readers -= 1
                stage.empty.signal(1)
            if is_real:
                self.finished.append(piece)
