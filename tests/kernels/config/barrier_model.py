"""A model of one cluster's barrier protocol, run under random interleavings.

Each warp is a generator that yields a condition to wait for, or None where another may cut in.
Copies land, and arrivals from the other block come in, at any later time. The tiles come from the
real scheduler's arithmetic and the arrival counts from the real protocol.
"""

import itertools
from dataclasses import dataclass, field

from moefp8.kernels.config import protocol, tiles
from moefp8.kernels.config.spec import MMA_ROWS, WARP

HALVES = 2  # boxes in each operand of a stage


class Violation(Exception):
    pass


@dataclass
class Barrier:
    block: "Block"
    expected: int
    arrived: int = 0
    bytes: int = 0
    completed: int = 0

    def signal(self, arrivals=0, size=0):
        if self.block.running == 0:
            raise Violation("signalled a block that has exited")
        self.arrived += arrivals
        self.bytes += size
        if self.arrived > self.expected:
            raise Violation("too many arrivals in one phase")
        if self.arrived == self.expected and self.bytes == 0:
            self.arrived, self.completed = 0, self.completed + 1

    def passed(self, parity):
        return lambda: self.completed % 2 != parity


@dataclass
class Stage:
    full: Barrier
    empty: Barrier
    content: dict = field(default_factory=dict)
    readers: int = 0

    def write(self, part, value):
        if self.readers:
            raise Violation("a stage was overwritten while in use")
        self.content[part] = value


class Block:
    def __init__(self, rank, stages, counts):
        self.rank, self.running, self.mail = rank, 0, None
        self.stages = [
            Stage(Barrier(self, counts.stage_full), Barrier(self, counts.stage_empty))
            for _ in range(stages)
        ]
        self.mail_full = Barrier(self, counts.mail_full)
        self.mail_empty = Barrier(self, counts.mail_empty)

    def ring(self, parity):
        while True:
            for stage in self.stages:
                yield stage, parity
            parity ^= 1


class Warps:
    """Runs warps, and lands what they have in flight, in a random order."""

    def __init__(self, random):
        self.random = random
        self.in_flight, self.finished, self.warps, self.ended = [], [], [], 0

    def start(self, block, body):
        def warp():
            yield from body
            self.ended += 1
            yield self.may_exit
            block.running -= 1

        block.running += 1
        # Speeds differ widely, so that some warps run far ahead of others.
        self.warps.append([warp(), None, 10 ** self.random.uniform(-1, 1)])

    def may_exit(self):
        """The cluster's closing barrier, which earlier signals do not overtake."""
        return self.ended == len(self.warps) and not self.in_flight

    def run(self):
        live = list(self.warps)
        while live:
            ready = [warp for warp in live if warp[1] is None or warp[1]()]
            if self.in_flight and (not ready or self.random.random() < 0.3):
                self.in_flight.pop(self.random.randrange(len(self.in_flight)))()
            elif not ready:
                raise Violation("deadlock")
            else:
                (warp,) = self.random.choices(ready, [warp[2] for warp in ready])
                warp[1] = next(warp[0], StopIteration)
                if warp[1] is StopIteration:
                    live.remove(warp)
        return self.finished

    def copy(self, stage, part, value, arrivals=0, size=0):
        def land():
            stage.write(part, value)
            stage.full.signal(arrivals, -size)

        self.in_flight.append(land)

    def may_fill(self, stage, parity):
        return stage.empty.passed(parity)


class Cluster(Warps):
    """`items` lists, for each of this cluster's items, (expert, Place) for each block."""

    def __init__(self, spec, items, steps, random):
        super().__init__(random)
        self.spec, self.items, self.steps = spec, items, max(steps, spec.least_steps)
        self.blocks = [Block(r, spec.stages, self.arrivals()) for r in range(spec.cluster)]
        self.math_warps = spec.math_warps
        self.pairs = random.random() < 0.5  # the weight loader waits for two stages at once
        self.start(self.blocks[0], self.scheduler())
        for block in self.blocks:
            self.start(block, self.loader(block, self.load_weights))
            for warp in range(protocol.TOKEN_WARPS):
                self.start(block, self.loader(block, self.load_tokens, warp))
            for _ in range(self.math_warps):
                self.start(block, self.math(block))

    def arrivals(self):
        return protocol.arrivals(self.spec)

    def arrive(self, sender, barrier):
        if barrier.block is sender:
            barrier.signal(1)
        else:
            self.in_flight.append(lambda: barrier.signal(1))

    def scheduler(self):
        def post(block, tile):
            block.mail = tile
            block.mail_full.signal(1)

        for i, item in enumerate([*self.items, None]):
            for block in self.blocks:
                self.in_flight.append(lambda b=block, t=item and item[block.rank]: post(b, t))
            if item:
                yield self.blocks[0].mail_empty.passed(i % 2)

    def loader(self, block, load, *args):
        ring = block.ring(1)
        for i in range(len(self.items) + 1):
            yield block.mail_full.passed(i % 2)
            tile = block.mail
            for step in range(self.steps if tile else 1):
                if tile and step == max(self.steps - protocol.LOOKAHEAD, 0):
                    self.arrive(block, self.blocks[0].mail_empty)
                stage, parity = next(ring)
                yield self.may_fill(stage, parity)
                if self.pairs and tile and not args and step % 2 == 0 and step + 1 < self.steps:
                    following = next(ring)
                    ring = itertools.chain([following], ring)
                    yield self.may_fill(*following)
                yield from load(block, stage, tile, step, *args)

    def load_boxes(self, block, stage, operand, key, step, shared, more=0):
        stage.full.signal(1, HALVES + more)
        index = next(i for i, other in enumerate(block.stages) if other is stage)
        for box in range(HALVES):
            yield
            if not shared or (step + box) % 2 == block.rank:
                for target in self.blocks if shared else [block]:
                    self.copy(target.stages[index], (operand, box), (key, step), size=1)

    def load_weights(self, block, stage, tile, step):
        lanes = protocol.weight_copy_lanes(self.spec)
        by_tma = int(not lanes)  # the scales are one more box
        if step == 0:
            stage.write("tile", tile)
        if tile is None:
            stage.full.signal(1 + lanes)
            return
        expert, place = tile
        key, shared = (expert, place.column), place.shared == tiles.SHARED_WEIGHTS
        if self.spec.loop == "portable":  # each lane's arrival covers its weights and its scale
            stage.full.signal(1)
        else:
            yield from self.load_boxes(block, stage, "weights", key, step, shared, by_tma)
        self.copy(stage, ("weights", "scales"), (key, step), arrivals=lanes, size=by_tma)

    def load_tokens(self, block, stage, tile, step, warp):
        issues_tma = warp == 0 and protocol.tokens_by_tma(self.spec)
        if tile is None:
            stage.full.signal(WARP + issues_tma)
            return
        expert, place = tile
        key, shared = (expert, place.row), place.shared == tiles.SHARED_ACTIVATIONS
        if issues_tma:
            yield from self.load_boxes(block, stage, "tokens", key, step, shared)
        self.copy(stage, ("tokens", "copied", warp), (key, step), arrivals=WARP)

    def math(self, block):
        ring = block.ring(0)
        while True:
            held = []
            for step in range(self.steps):
                stage, parity = next(ring)
                yield stage.full.passed(parity)
                if step == 0 and (tile := stage.content["tile"]) is None:
                    return
                stage.readers += 1
                held.append((stage, step))
                while held and not self.keeps(tile, step):
                    yield
                    stage, its_step = held.pop(0)
                    self.check(stage, tile, its_step)
                    stage.readers -= 1
                    self.release(block, stage)
            self.finished.append(tile)

    def keeps(self, tile, step):
        """A wide tile's first pass takes its last steps before the second pass releases any."""
        return tile[1].rows > MMA_ROWS and 1 < self.steps - step <= self.spec.least_steps

    def check(self, stage, tile, step):
        expert, place = tile
        keys = {"weights": (expert, place.column), "tokens": (expert, place.row)}
        parts = {part: value for part, value in stage.content.items() if part != "tile"}
        by_tma = (self.spec.loop != "portable") + protocol.tokens_by_tma(self.spec)
        needed = HALVES * by_tma + 1 + protocol.TOKEN_WARPS
        if len(parts) < needed or any(v != (keys[part[0]], step) for part, v in parts.items()):
            raise Violation("a stage held the wrong data")

    def release(self, block, stage):
        index = next(i for i, other in enumerate(block.stages) if other is stage)
        for target in self.blocks:
            self.arrive(block, target.stages[index].empty)
